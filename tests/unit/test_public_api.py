"""The public names, and the signatures of the optimizer classes."""

import inspect

import accumshim


def get_parameter_names(optimizer_class):
    return list(inspect.signature(optimizer_class).parameters)


def test_all_lists_exactly_the_public_names():
    assert sorted(accumshim.__all__) == [
        "AdamAccumulate",
        "SGDAccumulate",
        "SplitError",
        "SplitPlan",
        "accumulate",
        "adjust_batch_norm",
        "adopt_checkpoint",
        "custom_objects",
        "detect",
        "get_split_plan",
        "in_pieces",
        "split_batches",
        "stop_accumulating",
    ]


def test_parameter_order_matches_copy_pasted_classes():
    """Code written for the widely copy-pasted classes of the same names may pass these arguments by position."""
    adam_names = ["lr", "beta_1", "beta_2", "epsilon", "decay", "amsgrad", "accum_iters", "options"]
    sgd_names = ["lr", "momentum", "decay", "nesterov", "accum_iters", "options"]
    assert get_parameter_names(accumshim.AdamAccumulate) == adam_names
    assert get_parameter_names(accumshim.SGDAccumulate) == sgd_names
