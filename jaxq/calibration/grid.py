"""A packed weight before its last rounding, and the values that its format can hold."""

import dataclasses
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq.kernels.bits import pack_bits
from jaxq.kernels.packed import Code, PackedWeight


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unrounded:
    """`units` `[out, in]` round to the levels. `scales` and `biases` are float32 `[out, groups]`."""

    units: jax.Array
    scales: jax.Array
    biases: jax.Array | None
    spec: PackedWeight = field(metadata={"static": True})

    def dense(self) -> jax.Array:
        """What `packed().unpack()` gives, with gradients that pass straight through every rounding."""
        code, dtype = self.spec.code, self.spec.scales.dtype
        levels = _straight_through(self.units, nearest_levels(self.units, code))
        values = levels.reshape(*self.scales.shape, -1) * as_stored(self.scales, dtype)[..., None]
        if self.biases is not None:
            values += as_stored(self.biases, dtype)[..., None]
        return values.reshape(self.units.shape)

    def packed(self) -> PackedWeight:
        code, dtype = self.spec.code, self.spec.scales.dtype
        levels = nearest_levels(self.units, code)
        if code.is_float:
            codes = jax.lax.bitcast_convert_type(levels.astype(code.dtype), jnp.uint8)
        else:
            codes = (levels + code.offset) / code.step
        return dataclasses.replace(
            self.spec,
            codes=pack_bits(codes, code.bits),
            scales=self.scales.astype(dtype),
            biases=None if self.biases is None else self.biases.astype(dtype),
        )


def level_range(code: Code) -> tuple[float, float]:
    if code.is_float:
        largest = float(jnp.finfo(code.dtype).max)
        return -largest, largest
    return -code.offset, code.step * (2**code.bits - 1) - code.offset


def nearest_levels(units: jax.Array, code: Code) -> jax.Array:
    if code.is_sign:
        return jnp.where(units >= 0, 1.0, -1.0)
    clipped = jnp.clip(units, *level_range(code))
    return _through(clipped, code.dtype) if code.is_float else jnp.round(clipped)


def as_stored(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """float32 `values` as `dtype` would hold them, with the gradient of the identity."""
    return _straight_through(values, _through(values, dtype))


def _through(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    # The barrier keeps XLA from dropping the two casts.
    return jax.lax.optimization_barrier(values.astype(dtype)).astype(jnp.float32)


def _straight_through(values: jax.Array, rounded: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(rounded) + (values - jax.lax.stop_gradient(values))
