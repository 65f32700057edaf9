"""A packed weight before its last rounding, and the values that its format can hold."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxq.kernels.weights.bits import pack_bits
from jaxq.kernels.weights.packed import Code, PackedWeight

# The formats keep ternary weights in this code, and have no use for its fourth level.
TERNARY = Code("centered", 2)

# With two levels of scale, GGUF gives the lower one six bits, but in Q2_K and Q6_K.
_LOWER_SCALE_BITS = {Code("unsigned", 2): 4, Code("centered", 6): 8}
_LARGEST_E4M3 = 448


class Grid(NamedTuple):
    """A float32 scale for each group, and perhaps a bias. Super scales and biases are a `Grid` too."""

    scales: Any
    biases: Any = None

    def units(self, values: jax.Array) -> jax.Array:
        """Where `values` lie among the levels."""
        shifted = values if self.biases is None else values - self.biases
        return shifted / jnp.where(self.scales == 0, 1, self.scales)

    def values(self, levels: jax.Array) -> jax.Array:
        return levels * self.scales if self.biases is None else levels * self.scales + self.biases


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unrounded:
    """`units` `[out, in]` round to the levels, on a `grid` of `[out, groups]`.

    In a type with two levels, the grid rounds to whole multiples of `upper`, which is `[out, super groups]`.
    NVFP4's multiples are 8-bit floats, and its `upper` rounds up to a power of two.
    """

    units: jax.Array
    grid: Grid
    upper: Grid | None
    spec: PackedWeight = field(metadata={"static": True})

    def dense(self) -> jax.Array:
        """Fake quantization: the values of `packed().unpack()`, with straight-through gradients."""
        levels = _straight_through(self.units, nearest_levels(self.units, self.spec.code))
        grid = storable(self.grid, for_each_group(self.upper, self.spec), self.spec)
        by_group = jax.tree.map(lambda array: array[..., None], grid)
        return by_group.values(levels.reshape(*grid.scales.shape, -1)).reshape(self.units.shape)

    def packed(self) -> PackedWeight:
        spec, upper = self.spec, _stored_upper(self.upper, self.spec)
        grid = self.grid if upper is None else _multiples(self.grid, for_each_group(upper, spec), spec)
        if spec.scale_code:
            grid = Grid(jax.lax.bitcast_convert_type(grid.scales.astype(jnp.float8_e4m3fn), jnp.uint8))
        super_scales, super_biases = upper or (None, None)
        wide = dataclasses.replace(
            spec,
            codes=pack_bits(_codes(nearest_levels(self.units, spec.code), spec.code), spec.code.bits),
            scales=grid.scales,
            biases=grid.biases,
            super_scales=super_scales,
            super_biases=super_biases,
        )
        return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), wide, spec)

    def with_rows_divided(self, divisors: jax.Array) -> "Unrounded":
        grid, upper = jax.tree.map(lambda array: array / divisors[:, None], (self.grid, self.upper))
        return dataclasses.replace(self, grid=grid, upper=upper)


def storable(grid: Grid, upper: Grid | None, spec: PackedWeight) -> Grid:
    """`grid` as `spec` would hold it, with the gradient of the identity. `upper` broadcasts to it."""
    if upper is None:
        return jax.tree.map(lambda array: as_stored(array, spec.scales.dtype), grid)
    upper = _stored_upper(upper, spec)
    held = jax.tree.map(jnp.multiply, _multiples(grid, upper, spec), upper)
    return jax.tree.map(_straight_through, grid, held)


def upper_level(grid: Grid, spec: PackedWeight) -> Grid | None:
    """The least super scales that reach all of `grid` `[out, groups]`. None in a type with one level."""
    if spec.super_scales is None:
        return None
    shape = (len(grid.scales), spec.super_scales.shape[1], -1)
    scales, biases = jax.tree.map(lambda array: array.reshape(shape), grid)
    if spec.scale_code:
        return Grid(scales.max(-1) / _LARGEST_E4M3)
    lowest, highest = _multiples_range(spec.code)
    if biases is not None:
        return Grid(scales.max(-1) / highest, jnp.maximum(-biases.min(-1), 0) / highest)
    low, high = scales.min(-1), scales.max(-1)
    return Grid(jnp.where(high > -low, high, low) / lowest)


def for_each_group(upper: Grid | None, spec: PackedWeight) -> Grid | None:
    return jax.tree.map(lambda array: array.repeat(spec.super_group_size // spec.group_size, axis=1), upper)


def level_range(code: Code) -> tuple[float, float]:
    if code.is_float:
        largest = float(jnp.finfo(code.dtype).max)
        return -largest, largest
    levels = sorted(code.level_table().tolist())
    return -1 if code == TERNARY else levels[0], levels[-1]


def level_spacing(code: Code) -> float:
    """The usual distance between neighbouring levels."""
    return float(np.diff(np.unique(code.level_table())).mean()) if code.is_table else code.step


def nearest_levels(units: jax.Array, code: Code) -> jax.Array:
    """Rounds `units` to the code's nearest levels."""
    if code.is_sign:
        return jnp.where(units >= 0, 1.0, -1.0)
    if code.is_table:
        table = np.unique(code.level_table())
        steps = zip((table[1:] + table[:-1]) / 2, np.diff(table), strict=True)
        return table[0] + sum(jnp.where(units > middle, rise, 0) for middle, rise in steps)
    clipped = jnp.clip(units, *level_range(code))
    return _through(clipped, code.dtype) if code.is_float else jnp.round(clipped)


def as_stored(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """float32 `values` as `dtype` would hold them, with the gradient of the identity."""
    return _straight_through(values, _through(values, dtype))


def _codes(levels: jax.Array, code: Code) -> jax.Array:
    if code.is_float:
        return jax.lax.bitcast_convert_type(levels.astype(code.dtype), jnp.uint8)
    if code.is_table:
        table, codes = np.unique(code.level_table(), return_index=True)
        return jnp.asarray(codes)[jnp.searchsorted(table, levels, method="compare_all")]
    return (levels + code.offset) / code.step


def _stored_upper(upper: Any, spec: PackedWeight) -> Any:
    if spec.scale_code:
        # Rows whose scales differ by powers of two can later share one, as NVFP4's files ask.
        _, exponents = jnp.frexp(jnp.maximum(upper.scales, 2.0**-100))
        return Grid(jnp.ldexp(jnp.ones_like(upper.scales), exponents))
    return jax.tree.map(lambda array: _through(array, spec.super_scales.dtype), upper)


def _multiples(grid: Grid, upper: Any, spec: PackedWeight) -> Grid:
    """The grid as multiples of `upper`. GGUF subtracts these types' biases, so none is positive."""
    if spec.scale_code:
        return Grid(_through(jnp.clip(grid.scales / upper.scales, 0, _LARGEST_E4M3), jnp.float8_e4m3fn))
    lowest, highest = _multiples_range(spec.code)
    scales, biases = jax.tree.map(lambda own, unit: jnp.round(Grid(unit).units(own)), grid, upper)
    return Grid(scales.clip(lowest, highest), None if biases is None else biases.clip(-highest, 0))


def _multiples_range(code: Code) -> tuple[int, int]:
    count = 2 ** _LOWER_SCALE_BITS.get(code, 6)
    return (0, count - 1) if code.is_unsigned else (-count // 2, count // 2 - 1)


def _through(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    # The barrier keeps XLA from dropping the two casts.
    return jax.lax.optimization_barrier(values.astype(dtype)).astype(jnp.float32)


def _straight_through(values: jax.Array, rounded: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(rounded) + (values - jax.lax.stop_gradient(values))
