"""Split plans, their descriptions, and when `PlanReporter` logs and prints them."""

import logging
from types import SimpleNamespace

import pytest

from accumshim.microbatching.config import SplitConfig
from accumshim.microbatching.plan import (
    PlanReporter,
    SplitPlan,
    StrategyDecision,
    create_split_plan,
    create_unsplit_plan,
    describe_full_batch_layers,
    describe_plan,
    get_reporter,
    report_plan,
)

BATCH_SIZE = 32
CACHING_PLAN = SplitPlan(4, "gradient_caching", "it has a custom loss")
SINGLE_PASS_PLAN = SplitPlan(4, "single_pass", "`weight` is given")
SEGMENTS_PLAN = SplitPlan(4, "full_batch_segments", "'head' needs the full batch", ("head",))


def create_model():
    return SimpleNamespace(name="encoder", train_function=object())


def create_config(model=None, is_standalone=False, **overrides):
    keras = SimpleNamespace(is_standalone=is_standalone)
    return SplitConfig(model, keras, micro_batch_size=4, weight=None, exact=True)._replace(**overrides)


def create_fitting_plan(batch_size):
    return SplitPlan(batch_size, "unsplit", "the batch fits in memory")


@pytest.fixture
def model():
    model = create_model()
    PlanReporter.install(model, create_config(model))
    return model


@pytest.mark.parametrize(
    "overrides, expected_reason",
    [
        ({}, "its losses and metrics treat samples separately"),
        ({"weight": len}, "`weight` is given"),
        ({"exact": False}, "exact=False is given"),
    ],
)
def test_single_pass_plan_names_what_allows_it(overrides, expected_reason):
    plan = create_split_plan(create_config(**overrides), StrategyDecision(fallback_reason=None), batch_size=10)
    assert plan == SplitPlan(4, "single_pass", expected_reason)


def test_fallback_reason_selects_gradient_caching_even_with_weight():
    assert create_split_plan(create_config(weight=len), StrategyDecision("it has a custom loss"), 10) == CACHING_PLAN


@pytest.mark.parametrize(
    "batch_size, micro_batch_size, avoids_single_sample, expected_size",
    [(8, 4, False, 4), (10, 4, False, 3), (3, 8, False, 3), (7, 2, False, 1), (7, 2, True, 2)],
)
def test_batch_norm_size_is_the_smallest_micro_batch(batch_size, micro_batch_size, avoids_single_sample, expected_size):
    decision = StrategyDecision(None, has_micro_batch_norm=True, avoids_single_sample=avoids_single_sample)
    plan = create_split_plan(create_config(micro_batch_size=micro_batch_size), decision, batch_size)
    assert plan.batch_norm_size == expected_size


def test_full_batch_layers_select_segments():
    decision = StrategyDecision(SEGMENTS_PLAN.reason, full_batch_layers=("head",))
    assert create_split_plan(create_config(), decision, 10) == SEGMENTS_PLAN


@pytest.mark.parametrize("has_micro_batch_norm, expected_size", [(False, 10), (True, 3)])
def test_batch_norm_size_is_the_batch_size_only_if_no_such_layer_is_split(has_micro_batch_norm, expected_size):
    decision = StrategyDecision("reason", has_micro_batch_norm=has_micro_batch_norm, has_full_batch_norm=True)
    assert create_split_plan(create_config(), decision, 10).batch_norm_size == expected_size


@pytest.mark.parametrize(
    "layer_names, expected_text",
    [
        (["a"], "'a' needs the full batch"),
        (["a", "b"], "'a' and 'b' need the full batch"),
        (["a", "b", "c"], "'a' and 2 other layers need the full batch"),
    ],
)
def test_reason_names_at_most_two_layers(layer_names, expected_text):
    assert describe_full_batch_layers(layer_names) == expected_text


@pytest.mark.parametrize("has_batch_norm, expected_size", [(True, 10), (False, None)])
def test_unsplit_plan_has_the_batch_size(has_batch_norm, expected_size):
    config = SimpleNamespace(has_trainable_batch_norm=lambda: has_batch_norm)
    assert create_unsplit_plan(config, 10) == create_fitting_plan(10)._replace(batch_norm_size=expected_size)


def test_plan_prints_as_a_table():
    plan = CACHING_PLAN._replace(full_batch_layers=("head", "mixer"), peak_bytes=9999, budget_bytes=8 * 10**9)
    assert str(plan).splitlines() == [
        "micro_batch_size   4",
        "strategy           gradient_caching",
        "reason             it has a custom loss",
        "full_batch_layers  head, mixer",
        "batch_norm_size    -",
        "peak_bytes         9,999 bytes",
        "budget_bytes       8,000 MB",
    ]
    assert "full_batch_layers  -" in str(CACHING_PLAN).splitlines()


@pytest.mark.parametrize("layer_count, expected_suffix", [(5, ""), (6, " and 1 more"), (8, " and 3 more")])
def test_table_lists_at_most_five_layers(layer_count, expected_suffix):
    plan = SEGMENTS_PLAN._replace(full_batch_layers=tuple("abcdefgh"[:layer_count]))
    assert f"full_batch_layers  a, b, c, d, e{expected_suffix}" in str(plan).splitlines()


@pytest.mark.parametrize(
    "step_name, plan, expected_text",
    [
        (
            "train",
            SINGLE_PASS_PLAN,
            "at most 4 samples. Its train step takes a single pass, because `weight` is given.",
        ),
        ("train", CACHING_PLAN, "Its train step uses gradient caching, because it has a custom loss."),
        ("test", CACHING_PLAN, "Its test step concatenates the model's outputs, because it has a custom loss."),
        ("train", SEGMENTS_PLAN, "Its train step uses full-batch segments, because 'head' needs the full batch."),
        ("test", SEGMENTS_PLAN, "Its test step uses full-batch segments, because 'head' needs the full batch."),
        ("train", create_fitting_plan(10), "runs its train step on all 10 samples."),
        ("train", CACHING_PLAN._replace(peak_bytes=2 * 10**7, budget_bytes=10**9), "peak at 20 MB of 1,000 MB."),
    ],
)
def test_description_is_one_line_about_the_model(step_name, plan, expected_text):
    [line] = describe_plan(create_model(), step_name, plan).splitlines()
    assert line.startswith("'encoder' runs ") and line.endswith(expected_text)


def test_installing_a_reporter_discards_the_old_plan(model):
    report_plan(model, "train", CACHING_PLAN, BATCH_SIZE)
    PlanReporter.install(model, create_config(model))
    assert get_reporter(model).train_plan is None


def test_model_without_a_reporter_logs_nothing(model, caplog):
    caplog.set_level(logging.INFO, "accumshim")
    PlanReporter.install(model, None)
    report_plan(model, "train", CACHING_PLAN, BATCH_SIZE)
    assert set(vars(model)) == set(vars(create_model()))
    assert caplog.messages == []


@pytest.mark.parametrize(
    "step_name, peak_bytes, is_logged",
    [("train", None, True), ("test", None, True), ("predict", None, False), ("predict", 100, True)],
)
def test_plan_is_logged_except_for_predict_with_a_fixed_size(model, caplog, capsys, step_name, peak_bytes, is_logged):
    caplog.set_level(logging.INFO, "accumshim")
    plan = CACHING_PLAN._replace(peak_bytes=peak_bytes, budget_bytes=peak_bytes)
    report_plan(model, step_name, plan, BATCH_SIZE)
    assert caplog.messages == ([describe_plan(model, step_name, plan)] if is_logged else [])
    assert capsys.readouterr().out == ""


def test_verbose_fit_prints_only_the_train_plan(model, capsys):
    get_reporter(model).set_verbose(True)
    report_plan(model, "train", CACHING_PLAN, BATCH_SIZE)
    report_plan(model, "test", SINGLE_PASS_PLAN, BATCH_SIZE)
    get_reporter(model).set_verbose(False)
    assert capsys.readouterr().out == f"accumshim: {describe_plan(model, 'train', CACHING_PLAN)}\n"
    assert get_reporter(model).train_plan == CACHING_PLAN


@pytest.mark.parametrize("is_recompiled, expected_line_count", [(False, 1), (True, 0)])
def test_later_fit_prints_the_plan_unless_the_model_is_recompiled(model, capsys, is_recompiled, expected_line_count):
    report_plan(model, "train", CACHING_PLAN, BATCH_SIZE)
    if is_recompiled:
        model.train_function = None
    get_reporter(model).set_verbose(True)
    assert len(capsys.readouterr().out.splitlines()) == expected_line_count


@pytest.mark.parametrize("batch_size, is_replaced", [(3, False), (4, False), (5, True)])
def test_short_last_batch_does_not_replace_the_plan(model, batch_size, is_replaced):
    report_plan(model, "train", CACHING_PLAN, BATCH_SIZE)
    report_plan(model, "train", create_fitting_plan(batch_size), batch_size)
    assert get_reporter(model).train_plan == (create_fitting_plan(batch_size) if is_replaced else CACHING_PLAN)


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    "step_name, batch_norm_size, batch_size, expected_count",
    [
        pytest.param("train", 7, 32, 1, id="below_minimum"),
        pytest.param("train", 8, 32, 0, id="at_minimum"),
        pytest.param("train", 4, 4, 0, id="small_full_batch"),
        pytest.param("train", None, 32, 0, id="no_batch_norm"),
        pytest.param("test", 4, 32, 0, id="test_step"),
    ],
)
def test_batch_norm_warning_needs_training_on_micro_batches_below_eight_samples(
    model, caplog, step_name, batch_norm_size, batch_size, expected_count
):
    report_plan(model, step_name, CACHING_PLAN._replace(batch_norm_size=batch_norm_size), batch_size)
    assert len(get_warnings(caplog)) == expected_count


def test_batch_norm_warning_is_logged_once_with_the_sample_count(model, caplog):
    for batch_norm_size in (8, 4, 4, 2):
        report_plan(model, "train", CACHING_PLAN._replace(batch_norm_size=batch_norm_size), BATCH_SIZE)
    [message] = get_warnings(caplog)
    assert message.startswith("BatchNormalization in 'encoder' normalizes over only 4 samples")


FULL_BATCH_FIX = 'pass batch_norm="full_batch"'
FREEZE_FIX = "set trainable=False on those layers"


@pytest.mark.parametrize(
    "overrides, expected_fixes",
    [
        pytest.param({}, [FULL_BATCH_FIX, "use larger micro-batches", FREEZE_FIX], id="fixed_size"),
        pytest.param({"micro_batch_size": 0}, ["make more memory available", FREEZE_FIX], id="automatic_size"),
        pytest.param(
            {"micro_batch_size": 0, "batch_norm": "micro_batch"},
            [FULL_BATCH_FIX, "make more memory available", FREEZE_FIX],
            id="full_batch_not_tried",
        ),
        pytest.param({"is_standalone": True}, ["use larger micro-batches"], id="standalone_keras"),
    ],
)
def test_batch_norm_warning_suggests_only_applicable_fixes(caplog, overrides, expected_fixes):
    PlanReporter(create_config(create_model(), **overrides)).warn_of_small_batch_norm(2)
    [message] = get_warnings(caplog)
    assert message.endswith(f"To avoid that, {', '.join(expected_fixes)}, or use GroupNormalization.")
