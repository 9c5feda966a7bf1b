"""What users see of a split: `get_split_plan`, the line under a verbose `fit`, and the fixes that errors suggest."""

import numpy as np
import pytest
from reference import assert_close, assert_identical
from splitting import (
    X,
    Y,
    assert_same_training_in_segments,
    build_model,
    build_model_pair,
    capture_logs,
    create_lambda_layer,
    create_sgd,
    dice_loss,
    fit_and_get_history,
    layers,
    ops,
    requires_splitting,
    requires_train_step,
    set_seeded_weights,
)
from stack import IS_KERAS3, IS_STANDALONE, keras, requires_feature, to_numpy

from accumshim import SplitError, SplitPlan, get_split_plan, in_pieces, split_batches

pytestmark = requires_splitting


def create_centering_layer():
    return create_lambda_layer(lambda x: x - ops.mean(x, 0), "centering")


@pytest.mark.essential
def test_plan_for_batch_trains_nothing():
    model = split_batches(
        build_model(layers.BatchNormalization(), layers.Dense(2), loss=dice_loss), 4, batch_norm="micro_batch"
    )
    weights = model.get_weights()

    plan = get_split_plan(model, X[:11], Y[:11])

    assert plan == SplitPlan(4, "gradient_caching", "the loss dice_loss may compare samples", (), 3, None, None)
    assert_identical(model.get_weights(), weights)
    assert to_numpy(model.optimizer.iterations) == 0


def test_plan_without_data_is_that_of_latest_training():
    model = split_batches(build_model(layers.Dense(2)), 4)
    assert get_split_plan(model)[:2] == (4, None)
    model.train_on_batch(X, Y)
    assert get_split_plan(model)[:2] == (4, "single_pass")


def test_plan_for_batch_that_fits_has_memory_figures():
    plan = get_split_plan(build_model(layers.Dense(2)), X, Y)
    assert plan[:2] == (27, "unsplit")
    assert "single_pass" in plan.reason
    assert 0 < plan.peak_bytes < plan.budget_bytes


def test_plan_names_dependent_layer_although_batch_fits():
    model = split_batches(build_model(create_centering_layer(), layers.Dense(2)))
    plan = get_split_plan(model, X, Y)
    assert plan.strategy == "unsplit"
    assert plan.reason.endswith("would be full_batch_segments, because 'centering' needs the full batch")
    model.train_on_batch(X, Y)
    assert get_split_plan(model).strategy == "unsplit"


@requires_train_step
def test_plan_checks_models_that_custom_step_calls():
    class CustomStepModel(keras.Sequential):
        def train_step(self, *arguments):
            return super().train_step(*arguments)

    model = CustomStepModel([keras.Input((3,)), create_centering_layer(), layers.Dense(2)])
    model.compile(create_sgd(), "mse")
    weights = model.get_weights()
    assert "'centering' needs the full batch" in get_split_plan(model, X, Y).reason
    assert_identical(model.get_weights(), weights)


@requires_feature(IS_KERAS3, "steps_per_execution on JAX")
def test_plan_from_callback_does_not_change_training():
    def build():
        return set_seeded_weights(build_model(layers.Dense(2), metrics=["mae"], steps_per_execution=2))

    class PlanCallback(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            assert get_split_plan(self.model, X, Y).strategy == "single_pass"

    expected_model, model = split_batches(build(), 4), split_batches(build(), 4)
    expected_history = fit_and_get_history(expected_model, X[:24], Y[:24], 6)
    assert fit_and_get_history(model, X[:24], Y[:24], 6, callbacks=[PlanCallback()]) == expected_history
    assert_identical(model.get_weights(), expected_model.get_weights())


def test_plan_for_uncompiled_model_or_without_inputs_raises():
    with pytest.raises(ValueError, match="compile"):
        get_split_plan(keras.Sequential([layers.Dense(2)]))
    with pytest.raises(ValueError, match="`y` without `x`"):
        get_split_plan(build_model(layers.Dense(2)), y=Y)


def test_only_verbose_fit_prints_plan_once(capsys):
    model = split_batches(build_model(layers.Dense(2)), 4)
    for verbose, expected_count in [(1, 1), (0, 0), (2, 1)]:
        model.fit(X, Y, batch_size=11, epochs=2, verbose=verbose)
        assert capsys.readouterr().out.count("runs in micro-batches of at most 4 samples") == expected_count

    split_batches(model, None).fit(X, Y, batch_size=11, verbose=1)
    assert "micro-batches" not in capsys.readouterr().out
    assert "fit" not in vars(model)


@pytest.mark.parametrize("batch_size, expected_count", [(11, 1), (16, 0)])
def test_micro_batch_norm_below_eight_samples_warns_once(batch_size, expected_count):
    model = split_batches(build_model(layers.BatchNormalization(), layers.Dense(2)), 8, batch_norm="micro_batch")
    with capture_logs() as messages:
        model.fit(X[:batch_size], Y[:batch_size], batch_size, epochs=2, verbose=0)
    assert sum("normalizes over only 5 samples" in message for message in messages) == expected_count
    assert sum("normalizes over" in message for message in messages) == expected_count


@pytest.mark.parametrize("batch_norm", ["full", None, True])
def test_invalid_batch_norm_raises_and_leaves_model_unsplit(batch_norm):
    model = build_model(layers.Dense(2))
    for split_function in [split_batches] if IS_STANDALONE else [split_batches, in_pieces]:
        with pytest.raises(ValueError, match=f"`batch_norm` must be .*Received: batch_norm={batch_norm!r}"):
            split_function(model, 4, batch_norm=batch_norm)
    assert not hasattr(model, "micro_batch_size")


@pytest.mark.parametrize("exact", [True, False])
def test_similarity_head_matches_plain_fit_even_if_inexact(exact):
    def build():
        head = layers.Lambda(lambda x: ops.sum(x[:, None] * x[None], -1), output_shape=(None,), name="similarity")
        return build_model(layers.Dense(2), head)

    assert_same_training_in_segments(build, "similarity", X[:11], np.eye(11, dtype="float32"), exact=exact)


def test_flattened_output_matches_plain_predict_even_if_inexact():
    def build():
        return build_model(layers.Dense(2), layers.Lambda(lambda x: ops.reshape(x, (-1, 1)), output_shape=(1,)))

    plain_model, split_model = build_model_pair(build, exact=False)
    assert_close([split_model.predict_on_batch(X)], [plain_model.predict_on_batch(X)])


@requires_train_step
def test_in_pieces_matches_plain_call_for_dependent_layer():
    model = build_model(layers.Dense(3), create_centering_layer(), layers.Dense(2))
    assert_close([np.asarray(ops.stop_gradient(in_pieces(model, 4)(X)))], [model.predict_on_batch(X)])


def count_positive_inputs(x, *_):
    return ops.sum(ops.cast(x > 0, "float32"))


def create_masked_mean_model():
    class MaskedMeanModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3)

        def call(self, x):
            self.add_loss(ops.sum(ops.relu(x) * ops.square(self.dense(x))) / count_positive_inputs(x))
            return x * 1.0

    model = MaskedMeanModel()
    model(X)
    model.compile(create_sgd())
    return set_seeded_weights(model)


@requires_train_step
def test_added_ratio_takes_single_pass_with_weight_and_wrong_weight_raises():
    assert get_split_plan(split_batches(create_masked_mean_model(), 4), X).strategy == "full_batch_segments"

    model = split_batches(create_masked_mean_model(), 4, weight=lambda data: count_positive_inputs(*data))
    assert get_split_plan(model, X).strategy == "single_pass"

    model = split_batches(create_masked_mean_model(), 4, weight=lambda data: ops.sum(data[0][:, 0] * 0 + 1))
    with pytest.raises(SplitError, match="not what the loss divides by") as exception_info:
        get_split_plan(model, X)
    assert "omit it" in str(exception_info.value)
