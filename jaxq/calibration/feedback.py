"""Rounding with error feedback: each column makes up for the errors of those before it.

For a Hessian `H = R Rᵀ` with `R` upper triangular, the loss `|(W - Q) R|²` is a sum over columns, and column
`j`'s term depends on the columns up to `j` alone. Groups are taken one at a time. Each is rounded in full
with several clipping ranges, and each row keeps the range that gave it the least loss.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.calibration.grid import Unrounded, as_stored, level_range, nearest_levels
from jaxq.kernels import dispatch
from jaxq.kernels.packed import Code, PackedWeight

_WIDEST_GROUP = 128

# Scales and biases `[candidates, rows]`.
Grids = tuple[jax.Array, jax.Array]


class Tile(NamedTuple):
    """A run of columns that are rounded together, and its part of `R`, with a diagonal of ones."""

    start: jax.Array
    feedback: jax.Array  # [size, in]: what each of its columns owes for the error of each column
    inner: jax.Array  # [size, size]: the same, within the tile
    settling: jax.Array  # [size, size]: from what is owed, to the change that pays it if nothing is rounded
    pivots: jax.Array


@partial(jax.jit, static_argnames="spec")
def round_with_feedback(dense: jax.Array, hessian: jax.Array, spec: PackedWeight) -> Unrounded:
    """`dense` `[out, in]` in the format of `spec`. `hessian` `[in, in]` is positive definite."""
    rows, columns = dense.shape
    tile = spec.group_size if spec.group_size <= _WIDEST_GROUP else math.gcd(columns, 32)
    order = _column_order(jnp.diag(hessian), tile)
    backwards = order[::-1]
    tiles = _tiles(jnp.linalg.cholesky(hessian[backwards][:, backwards])[::-1, ::-1], tile)
    # On the CPU, all the candidates for a run of rows should stay in the cache.
    at_once = min(rows, 64 if dispatch.target_device_kind() == "cpu" else 4096)
    runs = jnp.pad(dense[:, order], [(0, -rows % at_once), (0, 0)]).reshape(-1, at_once, columns)
    with jax.default_matmul_precision("highest"):
        rounded = jax.lax.map(lambda run: _round_rows(run.T, tiles, spec), runs)
    units, scales, biases = (part.swapaxes(1, 2).reshape(-1, part.shape[1])[:rows] for part in rounded)
    groups = jnp.argsort(order[::tile])[:: spec.group_size // tile]
    return Unrounded(
        units[:, jnp.argsort(order)],
        scales[:, groups],
        None if spec.biases is None else biases[:, groups],
        spec,
    )


def _column_order(energy: jax.Array, tile: int) -> jax.Array:
    """The strongest inputs go first, while most columns are left to make up for them. Tiles stay whole."""
    tiles = energy.reshape(-1, tile)
    within = jnp.argsort(-tiles, axis=1) + tile * jnp.arange(len(tiles))[:, None]
    return within[jnp.argsort(-tiles.sum(1))].reshape(-1)


def _tiles(factor: jax.Array, size: int) -> Tile:
    pivots = jnp.diag(factor)
    count = len(factor) // size
    feedback = jnp.triu(factor / pivots, 1).T.reshape(count, size, -1)
    inner = feedback.reshape(count, size, count, size)[np.arange(count), :, np.arange(count)]
    identity = jnp.broadcast_to(jnp.eye(size), inner.shape)
    settling = jax.scipy.linalg.solve_triangular(inner + identity, identity, lower=True)
    return Tile(size * jnp.arange(count), feedback, inner, settling, pivots.reshape(count, size))


def _round_rows(weights: jax.Array, tiles: Tile, spec: PackedWeight) -> tuple[jax.Array, ...]:
    """Units `[in, rows]`, and scales and biases `[tiles, rows]`, for `weights` `[in, rows]`."""
    size = tiles.pivots.shape[1]

    def candidates(group: jax.Array) -> Grids:
        return jax.tree.map(partial(as_stored, dtype=spec.scales.dtype), _grids(group, spec.code))

    # A row that is one group must have its scale before any of it is rounded.
    of_whole_rows = None if size == spec.group_size else jax.tree.map(lambda x: x[:1], candidates(weights))

    def round_tile(errors: jax.Array, tile: Tile) -> tuple[jax.Array, Any]:
        original = jax.lax.dynamic_slice_in_dim(weights, tile.start, size)
        owed = tile.feedback @ errors
        grids = of_whole_rows or candidates(original + tile.settling @ owed)
        losses, tried = _try_grids(original, original + owed, tile, grids, spec.code)
        is_best = jnp.arange(len(losses))[:, None] == losses.argmin(0)
        scales, biases, error = (jnp.where(is_best, values, 0).sum(-2) for values in (*grids, tried))
        levels = nearest_levels(_units(original - error, scales, biases), spec.code)
        units = _units(original + owed + tile.inner @ error, scales, biases)
        # Summed in another order, a value at a tie could now fall on its other side.
        units = jnp.where(nearest_levels(units, spec.code) == levels, units, levels)
        return jax.lax.dynamic_update_slice_in_dim(errors, error, tile.start, 0), (units, scales, biases)

    _, rounded = jax.lax.scan(round_tile, jnp.zeros_like(weights), tiles)
    units, scales, biases = rounded
    return units.reshape(weights.shape), scales, biases


def _try_grids(
    original: jax.Array, wanted: jax.Array, tile: Tile, grids: Grids, code: Code
) -> tuple[jax.Array, jax.Array]:
    """The losses `[candidates, rows]` and the errors `[size, candidates, rows]` of one tile."""
    scales, biases = grids

    def round_column(j: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        losses, errors = state
        target = wanted[j] + (tile.inner[j] @ errors).reshape(scales.shape)
        value = nearest_levels(_units(target, scales, biases), code) * scales + biases
        losses += jnp.square(tile.pivots[j] * (target - value))
        return losses, jax.lax.dynamic_update_index_in_dim(errors, (original[j] - value).reshape(-1), j, 0)

    start = jnp.zeros_like(scales), jnp.zeros((len(original), scales.size))
    losses, errors = jax.lax.fori_loop(0, len(original), round_column, start)
    return losses, errors.reshape(-1, *scales.shape)


def _units(values: jax.Array, scales: jax.Array, biases: jax.Array) -> jax.Array:
    return (values - biases) / jnp.where(scales == 0, 1, scales)


def _grids(group: jax.Array, code: Code) -> Grids:
    """Candidates for `group` `[size, rows]`, the plainest first. The fewer the bits, the more they clip."""
    lowest, highest = level_range(code)
    low, high = group.min(0), group.max(0)
    tightest = 1 - 2.4 / 2**code.bits
    if code.is_unsigned:
        middle, shares = group.mean(0), np.linspace(1, tightest, 4)[:, None]
        lows = middle + (low - middle) * shares.repeat(4, axis=0)
        highs = middle + (high - middle) * np.tile(shares, (4, 1))
        return (highs - lows) / highest, lows
    if code.is_sign:
        scales = jnp.abs(group).mean(0) * np.array([1, 0.75, 0.87, 1.15])[:, None]
    elif code.bits == 8:
        scales = jnp.maximum(high, -low) / (highest * np.array([1, 0.995, 0.99, 0.985]))[:, None]
    else:
        # The lowest level has no opposite, so the extreme is tried at both ends, with scales of either sign.
        ends = np.concatenate([lowest + np.linspace(0.9, -1.3, 17), highest + np.linspace(-0.2, 0.7, 7)])
        scales = jnp.where(high > -low, high, low) / ends[:, None]
    return scales, jnp.zeros_like(scales)
