"""GPTQ: each column is rounded so as to make up for the errors of those before it, and so may each row.

For a Hessian `H = R Rᵀ` with `R` upper triangular, the loss `|(W - Q) R|²` is a sum over columns, and column
`j`'s term depends on the columns up to `j` alone. Groups are taken one at a time. Each is rounded in full
with several clipping ranges, and each row keeps the range that gave it the least loss.

With the Fisher information `F = S Sᵀ` of the layer's outputs, the loss is `|Sᵀ (W - Q) R|²`, which stands for
the whole model's KL divergence. The same argument then holds for runs of rows.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels.backends import dispatch
from jaxq.kernels.backends.tiles import cdiv
from jaxq.kernels.error_feedback import ColumnGroup, LevelSet, round_group
from jaxq.kernels.weights.packed import Code, PackedWeight
from jaxq.quantize.grid import (
    Grid,
    Unrounded,
    for_each_group,
    level_range,
    nearest_levels,
    storable,
    upper_level,
)
from jaxq.quantize.search import best_grid, candidates

_WIDEST_GROUP = 128
# Rows that are rounded together cannot correct each other, so with Fisher information there are many runs.
_RUNS_OF_ROWS = 32
# A longer run has whole vectors of so many rows.
_LANES = 16
# Super scales are fixed first, with this margin, since error feedback then widens some groups.
_HEADROOM = 1.1


class ColumnBlock(NamedTuple):
    """A run of columns that are rounded together, and its part of `R`, with a diagonal of ones."""

    start: jax.Array
    feedback: jax.Array  # [size, in]: the share of each column's error that is carried to each of its columns
    inner: jax.Array  # [size, size]: the same, within the tile
    compensation: jax.Array  # [size, size]: maps the carried errors to the change that would cancel them
    pivots: jax.Array


@partial(jax.jit, static_argnames="spec")
def gptq_round(
    dense: jax.Array, hessian: jax.Array, spec: PackedWeight, fisher: jax.Array | None = None
) -> Unrounded:
    """`dense` `[out, in]` in the format of `spec`.

    `hessian` `[in, in]` and `fisher` `[out, out]` are positive definite. With a rotation, the result is
    the stored matrix, which multiplies rotated inputs.
    """
    rows, columns = dense.shape
    if rotation := spec.rotation:
        dense, hessian = rotation.apply(dense), rotation.apply(rotation.apply(hessian).T)
    tile = spec.group_size if spec.group_size <= _WIDEST_GROUP else math.gcd(columns, 32)
    order = _column_order(jnp.diag(hessian), tile)
    tiles = _tiles(upper_factor(hessian, order), tile)
    upper = None
    if spec.super_scales is not None:
        upper = jax.tree.map(lambda array: array * _HEADROOM, upper_level(best_grid(dense, spec), spec))
    tile_uppers = jax.tree.map(lambda array: array[:, order[::tile] // tile], for_each_group(upper, spec))
    # On the CPU, all the candidates for a run of rows should stay in the cache.
    at_once = min(rows, 64 if dispatch.target_device_kind() == "cpu" else 4096)
    round_run = partial(_round_run, tiles=tiles, spec=spec)
    with jax.default_matmul_precision("highest"):
        if fisher is None:
            runs = _in_runs((dense[:, order], tile_uppers), at_once)
            rounded = _joined(jax.lax.map(lambda run: round_run(*run)[1], runs), rows)
        else:
            at_once = min(at_once, cdiv(rows, _RUNS_OF_ROWS))
            at_once = at_once // _LANES * _LANES or at_once
            rounded = _round_runs_in_turn(dense[:, order], tile_uppers, fisher, at_once, round_run)
    units, grid = rounded
    groups = jnp.argsort(order[::tile])[:: spec.group_size // tile]
    return Unrounded(units[:, jnp.argsort(order)], jax.tree.map(lambda a: a[:, groups], grid), upper, spec)


def upper_factor(moments: jax.Array, order: jax.Array) -> jax.Array:
    """The upper triangular `R` whose `R Rᵀ` is `moments`, with its rows and columns in this order."""
    backwards = order[::-1]
    return jax.lax.linalg.cholesky(moments[backwards][:, backwards], symmetrize_input=False)[::-1, ::-1]


def _in_runs[T](arrays: T, size: int) -> T:
    return jax.tree.map(
        lambda a: jnp.pad(a, [(0, -len(a) % size), (0, 0)]).reshape(-1, size, a.shape[1]), arrays
    )


def _joined[T](runs: T, rows: int) -> T:
    return jax.tree.map(lambda array: array.reshape(-1, array.shape[2])[:rows], runs)


def _round_runs_in_turn(
    dense: jax.Array, uppers: Grid | None, fisher: jax.Array, size: int, round_run: Any
) -> tuple[jax.Array, Grid]:
    """The rows that matter most go first, and each run makes up for the errors of those before it."""
    order, count = jnp.argsort(-jnp.diag(fisher)), cdiv(len(dense), size)
    factor = jnp.eye(count * size).at[: len(dense), : len(dense)].set(upper_factor(fisher, order))
    by_run = factor.T.reshape(count, size, -1)
    own = by_run.reshape(count, size, count, size)[np.arange(count), :, np.arange(count)]
    # Rows that are still to come have no error yet, so their part of this does nothing.
    feedback = jax.scipy.linalg.solve_triangular(own, by_run, lower=True)

    def round_next(errors: jax.Array, run: Any) -> tuple[jax.Array, Any]:
        start, from_earlier, (weights, upper) = run
        values, rounded = round_run(weights + from_earlier @ errors, upper)
        return jax.lax.dynamic_update_slice_in_dim(errors, weights - values, start, 0), rounded

    runs = _in_runs(jax.tree.map(lambda array: array[order], (dense, uppers)), size)
    no_errors = jnp.zeros((count * size, dense.shape[1]))
    _, rounded = jax.lax.scan(round_next, no_errors, (size * jnp.arange(count), feedback, runs))
    return jax.tree.map(lambda array: array[jnp.argsort(order)], _joined(rounded, len(dense)))


def _column_order(energy: jax.Array, tile: int) -> jax.Array:
    """Act-order: the largest inputs go first, while many columns can correct them. Tiles stay whole."""
    tiles = energy.reshape(-1, tile)
    within = jnp.argsort(-tiles, axis=1) + tile * jnp.arange(len(tiles))[:, None]
    return within[jnp.argsort(-tiles.sum(1))].reshape(-1)


def _tiles(factor: jax.Array, size: int) -> ColumnBlock:
    pivots = jnp.diag(factor)
    count = len(factor) // size
    feedback = jnp.triu(factor / pivots, 1).T.reshape(count, size, -1)
    inner = feedback.reshape(count, size, count, size)[np.arange(count), :, np.arange(count)]
    identity = jnp.broadcast_to(jnp.eye(size), inner.shape)
    compensation = jax.scipy.linalg.solve_triangular(inner + identity, identity, lower=True)
    return ColumnBlock(size * jnp.arange(count), feedback, inner, compensation, pivots.reshape(count, size))


def _round_run(
    run: jax.Array, uppers: Grid | None, tiles: ColumnBlock, spec: PackedWeight
) -> tuple[jax.Array, tuple[jax.Array, Grid]]:
    """The rounded values of `run` `[rows, in]`, with their units and their grid `[rows, tiles]`."""
    weights, size = run.T, tiles.pivots.shape[1]
    # A row that is one group must have its scale before any of it is rounded.
    of_whole_rows = None
    if size != spec.group_size:
        of_whole_rows = jax.tree.map(lambda array: array[:1], candidates(weights, spec))

    def round_tile(
        errors: jax.Array, tile_and_upper: tuple[ColumnBlock, Grid | None]
    ) -> tuple[jax.Array, Any]:
        tile, upper = tile_and_upper
        original = jax.lax.dynamic_slice_in_dim(weights, tile.start, size)
        carried = tile.feedback @ errors
        grids = storable(
            of_whole_rows or candidates(original + tile.compensation @ carried, spec), upper, spec
        )
        biases = jnp.zeros_like(grids.scales) if grids.biases is None else grids.biases
        group = ColumnGroup(original, original + carried, tile.inner, tile.pivots, grids.scales, biases)
        best, error = round_group(group, _level_set(spec.code))
        is_best = jnp.arange(len(biases))[:, None] == best
        grid = jax.tree.map(lambda values: jnp.where(is_best, values, 0).sum(0), grids)
        levels = nearest_levels(grid.units(original - error), spec.code)
        units = grid.units(original + carried + tile.inner @ error)
        # Summed in another order, a value at a tie could now fall on its other side.
        units = jnp.where(nearest_levels(units, spec.code) == levels, units, levels)
        return jax.lax.dynamic_update_slice_in_dim(errors, error, tile.start, 0), (units, grid)

    by_tile = tiles, jax.tree.map(jnp.transpose, uppers)
    errors, (units, grid) = jax.lax.scan(round_tile, jnp.zeros_like(weights), by_tile)
    return jax.tree.map(jnp.transpose, (weights - errors, (units.reshape(weights.shape), grid)))


def _level_set(code: Code) -> LevelSet:
    are_integers = code.is_integer and code.step == 1
    return LevelSet(partial(nearest_levels, code=code), level_range(code) if are_integers else None)
