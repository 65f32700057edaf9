"""Round-to-nearest (RTN) that searches each group's clipping range, for types with no published rule."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels.weights.packed import PackedWeight
from jaxq.quantize.grid import (
    TERNARY,
    Grid,
    Unrounded,
    for_each_group,
    level_range,
    level_spacing,
    nearest_levels,
    storable,
    upper_level,
)

# So many groups, with all their candidates, stay in a CPU's cache.
_GROUPS_AT_ONCE = 2048


@partial(jax.jit, static_argnames="spec")
def round_by_search(dense: jax.Array, spec: PackedWeight) -> PackedWeight:
    """`dense` `[out, in]` in the format of `spec`."""
    dense = jnp.asarray(dense, jnp.float32)
    grid = best_grid(dense, spec)
    upper = upper_level(grid, spec)
    grid = storable(grid, for_each_group(upper, spec), spec)
    by_group = jax.tree.map(lambda array: array[..., None], grid)
    units = by_group.units(dense.reshape(*grid.scales.shape, -1))
    return Unrounded(units.reshape(dense.shape), grid, upper, spec).packed()


def best_grid(dense: jax.Array, spec: PackedWeight) -> Grid:
    """`[out, groups]`, before the format rounds it."""
    groups = dense.reshape(-1, spec.group_size)
    at_once = min(len(groups), _GROUPS_AT_ONCE)
    runs = jnp.pad(groups, [(0, -len(groups) % at_once), (0, 0)]).reshape(-1, at_once, spec.group_size)
    best = jax.lax.map(lambda run: _best_candidates(run.T, spec), runs)
    return jax.tree.map(lambda array: array.reshape(-1)[: len(groups)].reshape(len(dense), -1), best)


def candidates(groups: jax.Array, spec: PackedWeight) -> Grid:
    """The grids to try, `[candidates, n]`, for `groups` `[size, n]`. The numbers set the search's range.

    The first is the plainest. The others clip the group's range, and clip more where there are fewer bits.
    """
    code, (lowest, highest) = spec.code, level_range(spec.code)
    low, high = groups.min(0), groups.max(0)
    if code.is_unsigned:
        middle, shares = groups.mean(0), np.linspace(1, 1 - 2.4 / 2**code.bits, 4)[:, None]
        lows = _allowed_biases(middle + (low - middle) * shares.repeat(4, axis=0), spec)
        highs = middle + (high - middle) * np.tile(shares, (4, 1))
        return Grid((highs - lows) / highest, lows)
    if code.is_sign:
        return Grid(jnp.abs(groups).mean(0) * np.array([1, 0.75, 0.87, 1.15])[:, None])
    if code == TERNARY:
        return Grid(jnp.abs(groups).mean(0) * np.array([1.5, 1.1, 1.25, 1.4, 1.6, 1.75, 2, 2.5])[:, None])
    if spec.scale_code:
        # FP4's levels are far apart at the top, so the extreme may do better at 4 than at 6.
        scales = jnp.maximum(high, -low) / np.array([6, 7, 6.5, 5.5, 5, 4.5, 4.2, 3.9])[:, None]
        return Grid(jax.lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=3))
    if code.bits == 8:
        return Grid(jnp.maximum(high, -low) / (highest * np.array([1, 0.995, 0.99, 0.985]))[:, None])
    # The lowest level has no opposite, so the extreme is tried at both ends, with scales of either sign.
    at_low, at_high = (level_spacing(code) * np.linspace(*span) for span in [(0.9, -1.3, 17), (-0.2, 0.7, 7)])
    ends = np.concatenate([lowest + at_low, highest + at_high])
    return Grid(jnp.where(high > -low, high, low) / ends[:, None])


def _best_candidates(groups: jax.Array, spec: PackedWeight) -> Grid:
    # Large weights count for more, since plain least squares would shrink them.
    importance = jnp.abs(groups) + jnp.sqrt(jnp.square(groups).mean(0)) + 1e-30
    importance /= importance.sum(0)

    def refitted(candidate: Grid) -> tuple[jax.Array, Grid]:
        levels = nearest_levels(candidate.units(groups), spec.code)
        # An 8-bit scale is too coarse to follow a fit.
        grid = candidate if spec.scale_code else _least_squares(groups, levels, importance, spec)
        return (importance * jnp.square(grid.values(levels) - groups)).sum(0), grid

    losses, grids = jax.lax.map(refitted, candidates(groups, spec))
    return jax.tree.map(lambda array: jnp.take_along_axis(array, losses.argmin(0)[None], axis=0)[0], grids)


def _least_squares(groups: jax.Array, levels: jax.Array, importance: jax.Array, spec: PackedWeight) -> Grid:
    def mean(values: jax.Array) -> jax.Array:
        return (importance * values).sum(0)

    product, square = mean(levels * groups), mean(levels * levels)
    if not spec.code.is_unsigned:
        return Grid(product / jnp.maximum(square, 1e-30))
    level, value = mean(levels), mean(groups)
    slopes = jnp.maximum(product - level * value, 0) / jnp.maximum(square - level * level, 1e-3)
    biases = _allowed_biases(value - slopes * level, spec)
    return Grid((product - biases * level) / jnp.maximum(square, 1e-30), biases)


def _allowed_biases(biases: jax.Array, spec: PackedWeight) -> jax.Array:
    return jnp.minimum(biases, 0) if spec.scaling == "two-level" else biases
