"""Round-to-nearest (RTN) quantization of a dense matrix, by each format's own rule."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxq.kernels.weights.bits import pack_bits
from jaxq.kernels.weights.codes import Code
from jaxq.kernels.weights.packed import PackedWeight

Rule = Literal["affine", "symmetric", "sign", "q4_0", "fp8", "fp8-fnuz", "fp8-unscaled"]

# Codes [out, groups, group_size], then scales and biases [out, groups, 1].
Rounded = tuple[jax.Array, jax.Array, jax.Array | None]


@partial(jax.jit, static_argnames=("rule", "bits", "group_size", "scale_dtype"))
def round_weight(
    dense: ArrayLike, *, rule: Rule, bits: int, group_size: int | None, scale_dtype: DTypeLike
) -> PackedWeight:
    """`dense` `[out, in]` in the neutral layout. A `group_size` of None gives one group a row."""
    dense = jnp.asarray(dense, jnp.float32)
    if dense.ndim != 2 or dense.size == 0:
        raise ValueError(f"only an [out, in] matrix can be packed, not shape {list(dense.shape)}")
    if rule not in _RULES:
        raise ValueError(f"unknown rounding rule {rule!r}: choose from {', '.join(_RULES)}")
    rows, columns = dense.shape
    group_size = columns if group_size is None else group_size
    if group_size < 1 or columns % group_size:
        raise ValueError(f"groups of {group_size} do not divide a row of {columns}: choose a divisor")
    make_code, round_groups = _RULES[rule]
    code = make_code(bits)
    codes, scales, biases = round_groups(dense.reshape(rows, -1, group_size), code)
    return PackedWeight(
        codes=pack_bits(codes.reshape(rows, columns), bits),
        scales=scales[..., 0].astype(scale_dtype),
        biases=None if biases is None else biases[..., 0].astype(scale_dtype),
        shape=(rows, columns),
        code=code,
        group_size=group_size,
    )


def _affine(groups: jax.Array, code: Code) -> Rounded:
    """MLX's rule: the extreme of larger magnitude is code 0, and zero is a level."""
    top = 2**code.bits - 1
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    step = jnp.maximum(divide(high - low, top), 1e-7)
    from_low = jnp.abs(low) > jnp.abs(high)
    edge, step = jnp.where(from_low, low, high), jnp.where(from_low, step, -step)
    steps_to_zero = jnp.round(edge / step)
    scales = jnp.where(steps_to_zero == 0, step, edge / steps_to_zero)
    biases = jnp.where(steps_to_zero == 0, 0, edge)
    return jnp.clip(jnp.round(divide(groups - biases, scales)), 0, top), scales, biases


def _symmetric(groups: jax.Array, code: Code) -> Rounded:
    """The largest magnitude is the top level and halves round away from zero: GGUF's rule for Q8_0."""
    scales = divide(jnp.abs(groups).max(-1, keepdims=True), code.offset - 1)
    return jax.lax.round(groups * _reciprocal(scales)) + code.offset, scales, None


def _q4_0(groups: jax.Array, code: Code) -> Rounded:
    """The first value of largest magnitude is the lowest level, which has no opposite."""
    extreme = jnp.take_along_axis(groups, jnp.abs(groups).argmax(-1, keepdims=True), axis=-1)
    scales = extreme / -code.offset
    # The clip keeps the product from fusing with the sum, which would move ties.
    levels = jnp.clip(groups * _reciprocal(scales), -code.offset, code.offset - 1)
    return jnp.floor(levels + (code.offset + 0.5)), scales, None


def _sign(groups: jax.Array, code: Code) -> Rounded:
    return groups >= 0, jnp.abs(groups).mean(-1, keepdims=True), None


def _float8(groups: jax.Array, code: Code) -> Rounded:
    largest = float(jnp.finfo(code.dtype).max)
    scales = divide(jnp.abs(groups).max(-1, keepdims=True), largest)
    # These types have no infinity: a cast that overflows gives NaN.
    levels = jnp.clip(groups * _reciprocal(scales), -largest, largest).astype(code.dtype)
    return jax.lax.bitcast_convert_type(levels, jnp.uint8), scales, None


def _unscaled_float8(groups: jax.Array, code: Code) -> Rounded:
    """A plain cast, for readers that know no scale. Weights under 1/64 lose bits to it."""
    largest = float(jnp.finfo(code.dtype).max)
    levels = jnp.clip(groups, -largest, largest).astype(code.dtype)
    # The scale is 1, or NaN where a weight is not finite, so that it is refused.
    scales = jnp.where(jnp.isfinite(groups).all(-1, keepdims=True), 1.0, jnp.nan)
    return jax.lax.bitcast_convert_type(levels, jnp.uint8), scales, None


def divide(values: jax.Array, divisor: ArrayLike) -> jax.Array:
    """True division. XLA would multiply by the reciprocal of a constant or broadcast, and move ties."""
    return values / jax.lax.optimization_barrier(jnp.full_like(values, divisor))


def _reciprocal(scales: jax.Array) -> jax.Array:
    return jnp.where(scales == 0, 0, 1 / jax.lax.optimization_barrier(scales))


_RULES: dict[Rule, tuple[Callable[[int], Code], Callable[[jax.Array, Code], Rounded]]] = {
    "affine": (partial(Code, "unsigned"), _affine),
    "symmetric": (partial(Code, "centered"), _symmetric),
    "sign": (partial(Code, "sign"), _sign),
    "q4_0": (partial(Code, "centered"), _q4_0),
    "fp8": (partial(Code, "float8_e4m3fn"), _float8),
    "fp8-unscaled": (partial(Code, "float8_e4m3fn"), _unscaled_float8),
    "fp8-fnuz": (partial(Code, "float8_e4m3fnuz"), _float8),
}
