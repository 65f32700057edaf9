"""From a slab's words to the left operand of wgmma, without leaving a thread's registers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxq.kernels import hopper
from jaxq.kernels.matmul.gpu_layout import (
    RUN_PAIRS,
    SLAB_COLUMNS,
    TILE_ROWS,
    in_both_halves,
    pair,
    streams_of,
)
from jaxq.kernels.packed import Code

# Planes `[n, 256]`: thread `t` holds words `2t` and `2t + 1` of each.
PLANES = plgpu.Layout.TILED(
    plgpu.Tiling(((256,), (64,), (2,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)

# From 128 to 255 bfloat16's last place is 1, so a code of 7 bits ORed into 128 is added to it.
_BFLOAT16_128 = 0x4300
_BFLOAT16_256 = 0x4380
_BFLOAT16_MINUS_ONE = 0xBF80
_SIGN = 0x8000
# What an 8-bit float is multiplied by when its exponent and mantissa are read as a float16's.
_FLOAT16_GAIN = {"float8_e4m3fn": 2.0**-8, "float8_e4m3fnuz": 2.0**-7}


def levels(planes: jax.Array, code: Code) -> jax.Array:
    """A slab's levels, exactly, as bfloat16 `[64, 128]`. Those of unsigned codes are less `centre(code)`."""
    if code.kind == "sign":
        return as_operand(_signs(planes) ^ in_both_halves(_BFLOAT16_MINUS_ONE), jnp.bfloat16)
    words = _each(planes)
    pairs = jnp.concatenate([pair(words, index, code.bits) for index in range(RUN_PAIRS)])
    if code.is_float:
        halves = (pairs & in_both_halves(0x7F)) << 7 | (pairs & in_both_halves(0x80)) << 8
        values = as_operand(halves, jnp.float16).astype(jnp.float32)
        return (values * (1 / _FLOAT16_GAIN[code.kind])).astype(jnp.bfloat16)
    low_bits = in_both_halves(2 ** min(code.bits, 7) - 1)
    raised = as_operand(pairs & low_bits | in_both_halves(_BFLOAT16_128), jnp.bfloat16)
    if code.bits < 8:
        return raised - (128 + 2 ** (code.bits - 1))
    # The eighth bit lands on the exponent, and chooses between subtracting 256 and 128.
    return raised - as_operand(pairs & in_both_halves(0x80) ^ in_both_halves(_BFLOAT16_256), jnp.bfloat16)


def centre(code: Code) -> int:
    """Centring keeps a weight from being the small difference of two terms that were rounded to bfloat16."""
    return 2 ** (code.bits - 1) if code.kind == "unsigned" else 0


def signed(planes: jax.Array, magnitudes: jax.Array) -> jax.Array:
    """Sign codes times bfloat16 `magnitudes`, at one shift and one logical instruction for two weights."""
    flipped = as_operand(_signs(planes) ^ in_both_halves(_SIGN), jnp.uint16)
    return jax.lax.bitcast_convert_type(
        flipped ^ jax.lax.bitcast_convert_type(magnitudes, jnp.uint16), jnp.bfloat16
    )


def bytes_of(planes: jax.Array, code: Code) -> jax.Array:
    """The levels of 8-bit codes as int8 or e4m3fn, their columns in the order of `hopper.interleaved`."""
    if code.is_float:
        return as_operand(planes, jnp.float8_e4m3fn)
    return as_operand(planes ^ in_both_halves(0x8080), jnp.int8)


def spread(per_group: Sequence[jax.Array]) -> jax.Array:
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
