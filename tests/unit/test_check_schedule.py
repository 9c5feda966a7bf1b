"""The steps before which `CheckSchedule` has the checks run."""

import pytest

from accumshim.microbatching.analysis.schedule import CheckSchedule


class CustomLayer:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class BuiltinLayer(CustomLayer):
    __module__ = "keras.layers"


def find_due_steps(step_count, must_repeat, layers=(), before_step=lambda step: None):
    """Return the steps, counted from 1, before which the checks are due. They always pass."""
    schedule = CheckSchedule()
    due_steps = []
    for step in range(1, step_count + 1):
        before_step(step)
        if schedule.count_step():
            due_steps.append(step)
            schedule.record_checks(list(layers), must_repeat)
    return due_steps


def find_due_steps_with_change(layer, name, values_by_step, must_repeat=False):
    def set_attribute(step):
        if step in values_by_step:
            setattr(layer, name, values_by_step[step])

    return find_due_steps(20, must_repeat, [layer], set_attribute)


def test_proved_checks_run_once():
    assert find_due_steps(100, must_repeat=False) == [1]


def test_unproved_checks_run_at_powers_of_two():
    assert find_due_steps(100, must_repeat=True) == [1, 2, 4, 8, 16, 32, 64]


def test_checks_stay_due_until_they_have_passed():
    schedule = CheckSchedule()
    assert [schedule.count_step() for _ in range(5)] == [True] * 5
    schedule.record_checks([], must_repeat=True)
    assert {step: schedule.count_step() for step in (6, 7, 8)} == {6: False, 7: False, 8: True}


@pytest.mark.parametrize(
    "old_value, new_value", [(False, True), (True, False), (0.0, 1e-6), (0.5, 0), (0, -1), (0.5, None), (0, "linear")]
)
def test_switching_an_option_makes_the_checks_due_once(old_value, new_value):
    assert find_due_steps_with_change(CustomLayer(option=old_value), "option", {5: new_value}) == [1, 5]


def test_warm_up_is_checked_only_when_it_leaves_zero():
    values_by_step = {step: step / 20 for step in range(3, 21)}
    assert find_due_steps_with_change(CustomLayer(beta=0.0), "beta", values_by_step) == [1, 3]


def test_switching_an_option_keeps_the_powers_of_two():
    due_steps = find_due_steps_with_change(CustomLayer(beta=0), "beta", {5: 1, 11: 0}, must_repeat=True)
    assert due_steps == [1, 2, 4, 5, 8, 11, 16]


@pytest.mark.parametrize("name", ["_is_called", "built", "stop_training", "stop_evaluating", "stop_predicting"])
def test_attribute_that_keras_sets_is_not_an_option(name):
    assert find_due_steps_with_change(CustomLayer(**{name: False}), name, {5: True}) == [1]


def test_option_of_a_builtin_layer_is_ignored():
    assert find_due_steps_with_change(BuiltinLayer(rate=0.0), "rate", {5: 0.5}) == [1]
