"""From what a step loads of a weight to the tensor cores' left operand, within each thread's registers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxq.kernels.backends import hopper
from jaxq.kernels.backends.tiles import cdiv
from jaxq.kernels.matmul import gpu_table
from jaxq.kernels.matmul.gpu_layout import (
    PLANES,
    RUN_PAIRS,
    SLAB_COLUMNS,
    TILE_ROWS,
    in_both_halves,
    pair,
    streams_of,
)
from jaxq.kernels.weights.packed import Code, PackedWeight
from jaxq.kernels.weights.small_floats import decode_scales

# From 128 to 255 bfloat16's last place is 1, so a code of 7 bits ORed into 128 is added to it.
_BFLOAT16_128 = 0x4300
_BFLOAT16_256 = 0x4380
_BFLOAT16_MINUS_ONE = 0xBF80
_SIGN = 0x8000


class WeightStream(NamedTuple):
    """A step reads `entries` of an array, as do `steps` steps in a row."""

    entries: int
    steps: int

    def first(self, step: Any) -> Any:
        return jax.lax.div(step, self.steps) * self.entries

    def windows(self, step: Any, length: int) -> list[Any]:
        """A step's slices of an array of `length` entries. Past its end, they repeat the last entries."""
        size, first = math.gcd(self.entries, length), self.first(step)
        return [pl.ds(jnp.minimum(first + at, length - size), size) for at in range(0, self.entries, size)]


def scales_whole_rows(weight: PackedWeight) -> bool:
    """Whether scaling can wait until the sums are complete."""
    one_factor = weight.scaling == "float" and weight.biases is None and not weight.code.is_unsigned
    return one_factor and weight.group_size == weight.shape[1]


def streams(weight: PackedWeight, columns: int) -> dict[str, WeightStream]:
    """The arrays that a step of `columns` reads, by name."""
    found = {"codes": WeightStream(columns // SLAB_COLUMNS * weight.code.bits, 1)}
    if scales_whole_rows(weight):
        return found
    for name in ("scales", "biases", "zeros", "super_scales", "super_biases"):
        if getattr(weight, name) is not None:
            size = weight.super_group_size if name.startswith("super") else weight.group_size
            whole_row = size == weight.shape[1]  # Then even the steps past its end read the one entry.
            found[name] = (
                WeightStream(1, size) if whole_row else WeightStream(cdiv(columns, size), cdiv(size, columns))
            )
    return found


def layout_of(name: str) -> Any:
    return PLANES if name == "codes" else hopper.PER_ROW


def load(name: str, ref: Any) -> jax.Array:
    """Some entries of one tile of an array, into the threads that need them."""
    return plgpu.load(ref, layout=layout_of(name), optimized=False)


def row_scales(weights: Sequence[PackedWeight], tile: Any) -> jax.Array:
    """Loads the scales of one tile's rows. Tiles are counted through all the weights."""
    first, *others = weights
    count = first.codes.shape[0]
    scales = hopper.per_row(first.scales.at[jnp.clip(tile, 0, count - 1), 0])
    return jnp.where(tile < count, scales, row_scales(others, tile - count)) if others else scales


def operands(
    weight: PackedWeight, arrays: Mapping[str, jax.Array], dtype: Any, exact: bool
) -> Iterator[list[jax.Array]]:
    """For each slab of a step's `arrays`, the `[64, 128]` matrices of `dtype` whose sum it is.

    There is one unless `exact`. Where `scales_whole_rows`, they are not scaled.
    """
    code, planes = weight.code, arrays["codes"]
    slabs = len(planes) // code.bits
    scales, biases = _affine(weight, arrays)
    for slab in range(slabs):
        words = planes[slab * code.bits : (slab + 1) * code.bits]
        groups = slice(slab * len(scales) // slabs, cdiv((slab + 1) * len(scales), slabs))
        if dtype.itemsize == 1:
            yield [_bytes(words, code)]
        elif not scales:
            yield _levels(words, code, exact)
        elif exact:
            yield in_pieces(_dequantized(words, code, scales[groups], biases[groups], jnp.float32))
        else:
            yield [_dequantized(words, code, scales[groups], biases[groups], jnp.bfloat16)]


def in_pieces(values: jax.Array) -> list[jax.Array]:
    """Three bfloat16 arrays whose sum is float32 `values`."""
    pieces = []
    for _ in range(3):
        # Masked, since a compiler may drop a cast to bfloat16 and back.
        leading = jax.lax.bitcast_convert_type(values, jnp.int32) & -(2**16)
        piece = jax.lax.bitcast_convert_type(leading, jnp.float32)
        pieces.append(piece.astype(jnp.bfloat16))
        values -= piece
    return pieces


def _affine(weight: PackedWeight, arrays: Mapping[str, jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
    """The factor and the addend of each group's `_levels`, as float32 `[64]`. Either list may be empty."""

    def floats(name: str) -> list[jax.Array]:
        if name not in arrays:
            return []
        scale_code = weight.scale_code if name == "scales" else None
        values = decode_scales(arrays[name], scale_code) if scale_code else arrays[name].astype(jnp.float32)
        groups, supers = [values[group] for group in range(len(values))], floats(f"super_{name}")
        if not supers:
            return groups
        return [group * supers[index * len(supers) // len(groups)] for index, group in enumerate(groups)]

    scales, biases, zeros = floats("scales"), floats("biases"), floats("zeros")
    if not weight.code.is_unsigned and not zeros:
        return scales, biases
    # Centring keeps a weight from being the small difference of two terms that were rounded to bfloat16.
    centre = 2.0 ** (weight.code.bits - 1) if weight.code.is_unsigned else 0.0
    shifts: list[Any] = [centre - zero for zero in zeros] or [centre] * len(scales)
    offsets = [scale * shift for scale, shift in zip(scales, shifts, strict=True)]
    return scales, [
        bias + offset for bias, offset in zip(biases, offsets, strict=True)
    ] if biases else offsets


def _dequantized(
    words: jax.Array, code: Code, scales: list[jax.Array], biases: list[jax.Array], dtype: DTypeLike
) -> jax.Array:
    factors = _spread([scale.astype(dtype) for scale in scales])
    if code.is_sign and dtype == jnp.bfloat16:
        values = _signed(words, factors)
    else:
        first, *rest = (piece.astype(dtype) for piece in _levels(words, code, exact=dtype == jnp.float32))
        values = sum(rest, first) * factors
    return values + _spread([bias.astype(dtype) for bias in biases]) if biases else values


def _levels(planes: jax.Array, code: Code, exact: bool) -> list[jax.Array]:
    """bfloat16 `[64, 128]` matrices whose sum is a slab's levels, with those of unsigned codes centred.

    Only a table can hold levels that bfloat16 does not. Unless `exact`, those are rounded.
    """
    if code.is_sign:
        return [as_operand(_signs(planes) ^ in_both_halves(_BFLOAT16_MINUS_ONE), jnp.bfloat16)]
    words = _each(planes)
    pairs = [pair(words, index, code.bits) for index in range(RUN_PAIRS)]
    if code.is_table:
        tables = _table_in_pieces(code.level_table())[: None if exact else 1]
        return [as_operand(gpu_table.look_up(pairs, table), jnp.bfloat16) for table in tables]
    return [(_float_levels if code.is_float else _integer_levels)(jnp.concatenate(pairs), code)]


def _table_in_pieces(table: np.ndarray) -> list[np.ndarray]:
    piece = table.astype(jnp.bfloat16)
    rest = table - piece.astype(np.float32)
    return [piece, *_table_in_pieces(rest)][:3] if np.abs(rest).max() > 2.0**-100 else [piece]


def _float_levels(pairs: jax.Array, code: Code) -> jax.Array:
    """An 8-bit float's exponent and mantissa are read as a float16's, which scales it by a power of two."""
    info, half = jnp.finfo(code.dtype), jnp.finfo(jnp.float16)
    halves = (pairs & in_both_halves(0x7F)) << half.nmant - info.nmant | (pairs & in_both_halves(0x80)) << 8
    values = as_operand(halves, jnp.float16).astype(jnp.float32)
    return (values * 2.0 ** (info.minexp - half.minexp)).astype(jnp.bfloat16)


def _integer_levels(pairs: jax.Array, code: Code) -> jax.Array:
    low_bits = in_both_halves(2 ** min(code.bits, 7) - 1)
    raised = as_operand(pairs & low_bits | in_both_halves(_BFLOAT16_128), jnp.bfloat16)
    if code.bits < 8:
        return raised - (128 + 2 ** (code.bits - 1))
    # The eighth bit lands on the exponent, and chooses between subtracting 256 and 128.
    return raised - as_operand(pairs & in_both_halves(0x80) ^ in_both_halves(_BFLOAT16_256), jnp.bfloat16)


def _signed(planes: jax.Array, magnitudes: jax.Array) -> jax.Array:
    """Sign codes times bfloat16 `magnitudes`, at one shift and one logical instruction for two weights."""
    flipped = as_operand(_signs(planes) ^ in_both_halves(_SIGN), jnp.uint16)
    return jax.lax.bitcast_convert_type(
        flipped ^ jax.lax.bitcast_convert_type(magnitudes, jnp.uint16), jnp.bfloat16
    )


def _bytes(planes: jax.Array, code: Code) -> jax.Array:
    """The levels of 8-bit codes as int8 or e4m3fn, their columns in the order of `hopper.interleaved`."""
    if code.is_float:
        return as_operand(planes, jnp.float8_e4m3fn)
    return as_operand(planes ^ in_both_halves(0x8080), jnp.int8)


def _spread(per_group: Sequence[jax.Array]) -> jax.Array:
    """Each of a slab's groups' `[64]` values, over that group's columns."""
    return jnp.concatenate([hopper.along_rows(x, SLAB_COLUMNS // len(per_group)) for x in per_group], axis=1)


def as_operand(planes: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Reads each word of `[n, 256]` as 2 or 4 neighbouring columns of 64 rows. It takes no instruction."""
    lanes = 4 // jnp.dtype(dtype).itemsize
    shape = (TILE_ROWS, len(planes) * 4 * lanes)
    if hopper.is_interpreted():
        return jax.lax.bitcast_convert_type(streams_of(planes[None]), dtype).reshape(shape)
    layout = hopper.operand_layout(dtype)

    @plgpu.inline_mgpu(
        arg_types=(PLANES,), return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout)
    )
    def rename(_: Any, words: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = [
            mgpu.utils.vector_slice(two, slice(i, i + 1)) for two in words.registers.flat for i in (0, 1)
        ]
        return hopper.from_registers(registers, shape, layout, dtype)

    return rename(planes)


def _signs(planes: jax.Array) -> jax.Array:
    """Each code as the sign bit of its half."""
    shifted = [planes << np.uint32(RUN_PAIRS - 1 - index) for index in range(RUN_PAIRS)]
    return jnp.concatenate(shifted) & in_both_halves(_SIGN)


def _each(planes: jax.Array) -> list[jax.Array]:
    return [planes[index : index + 1] for index in range(len(planes))]
