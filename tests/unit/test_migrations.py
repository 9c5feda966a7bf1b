"""Migrating the buffers of an incomplete cycle between optimizer generations."""

from types import SimpleNamespace

import numpy as np
import pytest

from accumshim.saving.migrations import _migrate_cycle_values


@pytest.mark.parametrize("needs_row_mask", [False, True])
@pytest.mark.parametrize("has_row_mask", [False, True])
def test_real_and_imaginary_parts_are_kept_when_row_mask_is_added_or_removed(has_row_mask, needs_row_mask):
    state = SimpleNamespace(
        cycle=SimpleNamespace(trained_variables=[np.zeros(2, "complex64")]),
        updater=SimpleNamespace(has_sparse_updates=needs_row_mask),
    )
    counter, total_weight, real_part, imaginary_part = 1.0, 2.0, [3.0, 4.0], [5.0, 6.0]
    saved_masks = [[1.0, 0.0]] if has_row_mask else []
    saved_values = [np.array(value) for value in [counter, total_weight, real_part, *saved_masks, imaginary_part]]

    actual = [value.tolist() for value in _migrate_cycle_values(saved_values, has_row_mask, state)]

    expected_masks = (saved_masks or [[0.0, 0.0]]) if needs_row_mask else []
    assert actual == [counter, total_weight, real_part, *expected_masks, imaginary_part]
