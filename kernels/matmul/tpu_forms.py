"""The three kernel bodies of the TPU's packed matmul.

Each takes references to a block of tokens, to a block of the weight (a `PackedWeight` of references) and to
the output, then scratch for the block's float32 scales and biases. It walks a row `chunk` inputs at a time.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.matmul.tpu_layout import byte_to_level, load_floats, unpack_bytes, word_rows
from jaxq.kernels.packed import PackedWeight
from jaxq.kernels.tpu_chip import has_bfloat16_arithmetic, matrix_depth

DIGITS = 4


def groups_in_a_pass(weight: PackedWeight) -> int:
    """How many groups the matrix unit would sum together."""
    return max(matrix_depth() // weight.group_size, 1) if _is_grouped(weight) else 1


def prefill(x_ref: Any, weight: PackedWeight, out_ref: Any, affine_refs: list[Any], *, chunk: int) -> None:
    """Scales the weights, and multiplies in the type of `x`."""
    dtype = x_ref.dtype
    # A sign times a rounded scale is the rounded weight, so nothing is lost in the narrow type.
    scale_in = dtype if weight.code.kind == "sign" and len(affine_refs) == 1 else jnp.float32
    scale_in = scale_in if has_bfloat16_arithmetic() else jnp.float32

    def product(x: jax.Array, codes: jax.Array, scales: jax.Array, *biases: jax.Array) -> jax.Array:
        size = weight.group_size if _is_grouped(weight) else len(codes)
        inputs = len(scales) * size
        values = codes.astype(scale_in)[:inputs].reshape(len(scales), size, -1)
        values = sum((bias[:, None] for bias in biases), values * scales[:, None].astype(scale_in))
        dense = values.reshape(inputs, -1).astype(dtype)
        precision = "highest" if dtype == jnp.float32 else "default"
        return jnp.dot(x[:, :inputs], dense, precision=precision, preferred_element_type=jnp.float32)

    out_ref[...] = _sum_chunks(product, x_ref, weight, affine_refs, chunk).astype(dtype)


def int8(
    levels_ref: Any,
    scales_ref: Any,
    weight: PackedWeight,
    out_ref: Any,
    affine_refs: list[Any],
    *,
    chunk: int,
) -> None:
    """Multiplies int8 tokens by the codes, and scales the sums. For groups that fill the matrix unit."""
    total = _sum_chunks(partial(_integer_product, weight), levels_ref, weight, affine_refs, chunk)
    out_ref[...] = (total * scales_ref[...]).astype(out_ref.dtype)


def decode(
    x_ref: Any,
    weight: PackedWeight,
    out_ref: Any,
    affine_refs: list[Any],
    digits_ref: Any,
    units_ref: Any,
    *,
    chunk: int,
) -> None:
    """A few float tokens become 32-bit fixed point, whose four bytes are multiplied as four int8 tokens.

    The matrix unit has rows to spare, and a weight costs the vector unit only a shift and a mask.
    """
    tokens = x_ref.shape[0]
    pl.when(pl.program_id(1) == 0)(partial(_store_digits, x_ref, weight, digits_ref, units_ref))

    def product(words: jax.Array, *operands: jax.Array) -> jax.Array:
        return _integer_product(weight, pltpu.bitcast(words, jnp.int8), *operands)

    by_digit = _sum_chunks(product, digits_ref, weight, affine_refs, chunk)
    place = jax.lax.broadcasted_iota(jnp.int32, by_digit.shape, 0) & (DIGITS - 1)
    by_digit *= (1 << 8 * place).astype(jnp.float32)
    total = by_digit.reshape(-1, DIGITS, by_digit.shape[1]).sum(1)
    out_ref[...] = (total[:tokens] * units_ref[...]).astype(out_ref.dtype)


def _is_grouped(weight: PackedWeight) -> bool:
    return weight.group_size < weight.shape[1]


def _store_digits(x_ref: Any, weight: PackedWeight, digits_ref: Any, units_ref: Any) -> None:
    """Stores a copy of the tokens for each group of a pass, zero outside it, which keeps their sums apart."""
    x = x_ref[...].astype(jnp.float32)
    units_ref[...] = unit = jnp.abs(x).max(1, keepdims=True) * 2.0**-30
    whole = jnp.round(x * (1 / jnp.where(unit == 0, 1, unit))).astype(jnp.int32)
    # The matrix unit reads bytes as signed: one of 128 or more borrows from the next.
    digits = (whole + 0x808080) ^ 0x808080
    sharing = groups_in_a_pass(weight)
    place = jax.lax.broadcasted_iota(jnp.int32, x.shape, 1) & ((sharing - 1) * weight.group_size)
    digits_ref[...] = jnp.zeros_like(digits_ref)
    for group in range(sharing):
        rows = pl.ds(group * digits_ref.shape[0] // sharing, len(x))
        digits_ref[rows, :] = jnp.where(place == group * weight.group_size, digits, 0)


def _integer_product(
    weight: PackedWeight, x: jax.Array, codes: jax.Array, scales: jax.Array, *biases: jax.Array
) -> jax.Array:
    """`x` is int8, with one copy of its rows for each group of a pass."""
    sharing = groups_in_a_pass(weight)
    rows = len(x) // sharing
    span = sharing * weight.group_size if _is_grouped(weight) else len(codes)

    def of_pass(index: int) -> jax.Array:
        def scaled(sums: jax.Array, per_group: jax.Array) -> jax.Array:
            # The last pass of a row may have fewer groups.
            factors = per_group[index * sharing : (index + 1) * sharing, None]
            return sums[: len(factors) * rows].astype(jnp.float32).reshape(len(factors), rows, -1) * factors

        inputs = slice(index * span, (index + 1) * span)
        terms = scaled(jnp.dot(x[:, inputs], codes[inputs], preferred_element_type=jnp.int32), scales)
        for bias in biases:
            terms += scaled(x[:, inputs].astype(jnp.float32).sum(1, keepdims=True), bias)
        return terms.sum(0)

    return reduce(operator.add, map(of_pass, range(pl.cdiv(len(scales), sharing))))


def _sum_chunks(
    product: Callable[..., jax.Array], x_ref: Any, weight: PackedWeight, affine_refs: list[Any], chunk: int
) -> jax.Array:
    """The sum of `product(x, bytes, scales[, biases])` over the chunks of a row."""
    _store_affine(weight, *affine_refs)
    bits, group_size = weight.code.bits, weight.group_size

    def of_chunk(index: Any, inputs: int, groups: int) -> jax.Array:
        def part(stride: int, size: int) -> Any:
            start = index * stride
            return pl.ds(start if isinstance(start, int) else pl.multiple_of(start, stride), size)

        words = weight.codes[part(word_rows(chunk, bits), word_rows(inputs, bits)), :]
        in_chunk = part(chunk // group_size, groups) if _is_grouped(weight) else slice(None)
        affine = [ref[in_chunk, :] for ref in affine_refs]
        return product(x_ref[:, part(chunk, inputs)], unpack_bytes(words, weight.code, inputs), *affine)

    whole = (x_ref.shape[1] - 1) // chunk
    last = of_chunk(whole, x_ref.shape[1] - whole * chunk, (weight.shape[1] - whole * chunk) // group_size)
    if not whole:
        return last
    return jax.lax.fori_loop(0, whole, lambda i, total: total + of_chunk(i, chunk, chunk // group_size), last)


def _store_affine(weight: PackedWeight, scales_ref: Any, biases_ref: Any = None) -> None:
    """Stores what turns each group's unpacked bytes into weights."""

    def per_group(ref: Any, super_ref: Any) -> jax.Array:
        values = load_floats(ref[...])
        if super_ref is None:
            return values
        multipliers = load_floats(super_ref[...])[:, None]
        return (values.reshape(len(multipliers), -1, values.shape[1]) * multipliers).reshape(values.shape)

    factor, addend = byte_to_level(weight.code)
    scales = per_group(weight.scales, weight.super_scales)
    scales_ref[...] = scales * factor
    if biases_ref is not None:
        biases = 0 if weight.biases is None else per_group(weight.biases, weight.super_biases)
        biases_ref[...] = biases + scales * addend
