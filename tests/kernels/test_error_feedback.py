"""GPTQ's inner loop, on every back end, against a loop over single numbers in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq.kernels.backends import native
from jaxq.kernels.error_feedback import ColumnGroup, LevelSet, cpu, reference, round_group

LOWEST, HIGHEST = -4, 3
LEVELS = LevelSet(lambda units: jnp.round(jnp.clip(units, LOWEST, HIGHEST)), (LOWEST, HIGHEST))
BACK_ENDS = {"reference": reference.round_group} | {
    name: partial(cpu.round_group, instruction_set=name) for name in native.instruction_sets()
}


def random_group(columns, rows, grids):
    rng = np.random.default_rng(rows)
    original = rng.normal(size=(columns, rows))
    inner, scales = np.tril(rng.normal(0, 0.1, (columns, columns)), -1), rng.normal(0, 0.6, (grids, rows))
    scales[0, 0] = 0
    wanted, biases = original + rng.normal(0, 0.1, original.shape), rng.normal(0, 0.2, scales.shape)
    return ColumnGroup(
        *map(np.float32, (original, wanted, inner, rng.uniform(0.5, 2, columns), scales, biases))
    )


def loss_and_errors(group, grid, row):
    scale, bias = float(group.scales[grid, row]), float(group.biases[grid, row])
    loss, errors = 0, np.zeros(len(group.pivots))
    for j, pivot in enumerate(group.pivots):
        aim = group.wanted[j, row] + group.inner[j] @ errors
        value = min(
            (level * scale + bias for level in range(LOWEST, HIGHEST + 1)), key=lambda v: abs(v - aim)
        )
        loss, errors[j] = loss + (pivot * (aim - value)) ** 2, group.original[j, row] - value
    return loss, errors


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize(("columns", "rows", "grids"), [(16, 19, 11), (5, 1, 2)])
def test_each_row_keeps_its_best_grid(back_end, columns, rows, grids):
    group = random_group(columns, rows, grids)
    best, errors = jax.device_get(jax.jit(partial(BACK_ENDS[back_end], levels=LEVELS))(group))
    for row in range(rows):
        losses, tried = zip(*(loss_and_errors(group, grid, row) for grid in range(grids)), strict=True)
        assert best[row] == np.argmin(losses)
        np.testing.assert_allclose(errors[:, row], tried[best[row]], atol=1e-5)


def test_the_kernel_declines_other_levels():
    with pytest.raises(NotImplementedError, match="only to integers"):
        round_group(random_group(4, 1, 1), LevelSet(jnp.sign, None), "cpu")
