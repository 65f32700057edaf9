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

from jaxq.kernels.backends.tpu_chip import LANES, SUBLANES, has_bfloat16_arithmetic, matrix_depth
from jaxq.kernels.matmul.tpu_layout import as_floats, byte_to_level, load_floats, unpack_bytes, word_rows
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.small_floats import decode_scales

DIGITS = 4

# How many registers of scales are converted at once.
_AFFINE_REGISTERS = 16


def groups_in_a_pass(weight: PackedWeight) -> int:
    """How many groups the matrix unit would sum together."""
    return max(matrix_depth() // weight.group_size, 1) if _is_grouped(weight) else 1


def prefill(x_ref: Any, weight: PackedWeight, out_ref: Any, affine_refs: list[Any], *, chunk: int) -> None:
    """Multiplies in the type of `x`. Scales the weights first, unless a row has only one scale."""
    dtype, lanes = x_ref.dtype, out_ref.shape[1]
    precision = "highest" if dtype == jnp.float32 else "default"
    dot = partial(jnp.dot, precision=precision, preferred_element_type=jnp.float32)
    scale_in = dtype if has_bfloat16_arithmetic() else jnp.float32

    def with_scaled_weights(x: jax.Array, codes: jax.Array, groups: pl.Slice) -> jax.Array:
        size = weight.group_size if _is_grouped(weight) else len(codes)

        def per_weight(ref: Any) -> jax.Array:
            # A load can broadcast one row at no extra cost.
            rows = [ref[pl.ds(groups.start + i, 1), :] for i in range(groups.size)]
            return jnp.concatenate([jnp.broadcast_to(row, (size, lanes)) for row in rows]).astype(scale_in)

        scales, *biases = map(per_weight, affine_refs)
        dense = sum(biases, as_floats(codes, weight.code, scale_in)[: len(scales)] * scales).astype(dtype)
        return dot(x[:, : len(dense)], dense)

    def with_levels(x: jax.Array, codes: jax.Array, groups: pl.Slice) -> jax.Array:
        return dot(x, as_floats(codes, weight.code, dtype))

    _store_affine(weight, *affine_refs)
    if _is_grouped(weight) or len(affine_refs) > 1:
        total = _sum_chunks(with_scaled_weights, x_ref, weight, chunk)
    else:
        total = _sum_chunks(with_levels, x_ref, weight, chunk)
        total *= affine_refs[0][...]
    out_ref[...] = total.astype(out_ref.dtype)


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
    _store_affine(weight, *affine_refs)
    total = _sum_chunks(partial(_integer_product, weight, affine_refs), levels_ref, weight, chunk)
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
    pl.when(pl.program_id(1) == 0)(partial(store_digits, x_ref, weight, digits_ref, units_ref, chunk))
    multiply_digits(weight, out_ref, affine_refs, digits_ref, units_ref, chunk=chunk)


def multiply_digits(
    weight: PackedWeight, out_ref: Any, affine_refs: list[Any], digits_ref: Any, units_ref: Any, *, chunk: int
) -> None:
    """The decode form, once `store_digits` has run for a weight with groups of this size."""
    tokens = out_ref.shape[0]

    def product(words: jax.Array, codes: jax.Array, groups: pl.Slice) -> jax.Array:
        return _integer_product(weight, affine_refs, pltpu.bitcast(words, jnp.int8), codes, groups)

    _store_affine(weight, *affine_refs)
    by_digit = _sum_chunks(product, digits_ref, weight, chunk)
    place = jax.lax.broadcasted_iota(jnp.int32, by_digit.shape, 0) & (DIGITS - 1)
    by_digit *= (1 << 8 * place).astype(jnp.float32)
    total = by_digit.reshape(-1, DIGITS, by_digit.shape[1]).sum(1)
    out_ref[...] = (total[:tokens] * units_ref[...]).astype(out_ref.dtype)


def _is_grouped(weight: PackedWeight) -> bool:
    return weight.group_size < weight.shape[1]


def store_digits(x_ref: Any, weight: PackedWeight, digits_ref: Any, units_ref: Any, chunk: int) -> None:
    """Stores a copy of the tokens for each group of a pass, zero outside it, which keeps their sums apart."""
    sharing = groups_in_a_pass(weight)

    def widen_unit(inputs: pl.Slice) -> None:
        largest = jnp.abs(x_ref[:, inputs].astype(jnp.float32)).max(1, keepdims=True)
        units_ref[...] = jnp.maximum(units_ref[...], largest * 2.0**-30)

    def store(inputs: pl.Slice) -> None:
        per_unit = 1 / jnp.where(units_ref[...] == 0, 1, units_ref[...])
        whole = jnp.round(x_ref[:, inputs].astype(jnp.float32) * per_unit).astype(jnp.int32)
        # The matrix unit reads bytes as signed: one of 128 or more borrows from the next.
        digits = (whole + 0x808080) ^ 0x808080
        place = jax.lax.broadcasted_iota(jnp.int32, digits.shape, 1) & ((sharing - 1) * weight.group_size)
        for group in range(sharing):
            rows = pl.ds(group * digits_ref.shape[0] // sharing, len(digits))
            digits_ref[rows, inputs] = jnp.where(place == group * weight.group_size, digits, 0)

    units_ref[...], digits_ref[...] = jnp.zeros_like(units_ref), jnp.zeros_like(digits_ref)
    in_pieces(widen_unit, x_ref.shape[1], chunk)
    in_pieces(store, x_ref.shape[1], chunk)


def in_pieces(work: Callable[[pl.Slice], None], size: int, piece: int) -> None:
    """A loop keeps the compiler from starting more than the registers hold."""
    pieces, rest = divmod(size, piece) if size > piece else (0, size)
    if pieces:
        pl.loop(0, pieces)(lambda index: work(pl.ds(pl.multiple_of(index * piece, piece), piece)))
    if rest:
        work(pl.ds(pieces * piece, rest))


def _integer_product(
    weight: PackedWeight, affine_refs: list[Any], x: jax.Array, codes: jax.Array, groups: pl.Slice
) -> jax.Array:
    """`x` is int8, with one copy of its rows for each group of a pass."""
    sharing = groups_in_a_pass(weight)
    scales, *biases = (ref[groups, :] for ref in affine_refs)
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


def _sum_chunks(product: Callable[..., jax.Array], x_ref: Any, weight: PackedWeight, chunk: int) -> jax.Array:
    """The sum of `product(x, bytes, groups)` over the chunks of a row."""
    bits, group_size = weight.code.bits, weight.group_size

    def of_chunk(index: Any, inputs: int, groups: int) -> jax.Array:
        def part(stride: int, size: int) -> Any:
            start = index * stride
            return pl.ds(start if isinstance(start, int) else pl.multiple_of(start, stride), size)

        words = weight.codes[part(word_rows(chunk, bits), word_rows(inputs, bits)), :]
        in_chunk = part(chunk // group_size, groups) if _is_grouped(weight) else pl.Slice(0, 1)
        return product(x_ref[:, part(chunk, inputs)], unpack_bytes(words, weight.code, inputs), in_chunk)

    whole = (x_ref.shape[1] - 1) // chunk
    last = of_chunk(whole, x_ref.shape[1] - whole * chunk, (weight.shape[1] - whole * chunk) // group_size)
    if not whole:
        return last
    return jax.lax.fori_loop(0, whole, lambda i, total: total + of_chunk(i, chunk, chunk // group_size), last)


def _store_affine(weight: PackedWeight, scales_ref: Any, biases_ref: Any = None) -> None:
    """Stores what turns each group's unpacked bytes into weights."""
    factor, addend = byte_to_level(weight.code)

    def per_group(ref: Any, super_ref: Any, lanes: pl.Slice) -> jax.Array:
        stored = ref[:, lanes]
        values = decode_scales(stored, weight.scale_code) if weight.scale_code else load_floats(stored)
        if super_ref is None:
            return values
        multipliers = load_floats(super_ref[:, lanes])
        if len(multipliers) == 1:
            return values * multipliers
        by_super_group = values.reshape(len(multipliers), -1, values.shape[1])
        return (by_super_group * multipliers[:, None]).reshape(values.shape)

    def store(lanes: pl.Slice) -> None:
        scales = per_group(weight.scales, weight.super_scales, lanes)
        scales_ref[:, lanes] = scales * factor
        if biases_ref is not None:
            biases = 0 if weight.biases is None else per_group(weight.biases, weight.super_biases, lanes)
            zeros = 0 if weight.zeros is None else load_floats(weight.zeros[:, lanes])
            biases_ref[:, lanes] = biases + scales * (addend - zeros)

    groups, outputs = scales_ref.shape
    in_pieces(store, outputs, LANES * max(_AFFINE_REGISTERS * SUBLANES // groups, 1))
