"""The TPU's order of a packed weight, and how a kernel reads it.

Every array is transposed, so that a row of the weight lies in one lane and its scales broadcast along
sublanes. A register of 8 x 128 words is also 32 x 128 bytes: a *slab*, 32 consecutive inputs of 128 rows.
The codes of successive slabs form a bit stream through the same byte of successive registers, so one shift
and one mask unpack 4,096 weights, already in the order that the matrix unit takes.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.bits import pack_bits, unpack_bits
from jaxq.kernels.packed import NEUTRAL, Code, Layout, PackedWeight
from jaxq.kernels.tiles import cdiv
from jaxq.kernels.tpu_chip import LANES, SUBLANES

SLAB = 32
# After this many inputs a code starts at bit 0 again, whatever its width.
PERIOD = 8 * SLAB

# Re-laying spends a word on every code, so a large weight is done in parts.
_RELAID_AT_ONCE = 2**24


@dataclass(frozen=True)
class SlabLayout(Layout):
    def arrange(self, neutral: PackedWeight) -> PackedWeight:
        relaid = _with_rows_mapped(_to_slabs, neutral)
        padding = [(0, 0), (0, -neutral.shape[0] % LANES)]
        return dataclasses.replace(jax.tree.map(lambda leaf: jnp.pad(leaf.T, padding), relaid), layout=self)

    def restore(self, weight: PackedWeight) -> PackedWeight:
        return _neutral(jax.tree.map(lambda leaf: leaf.T[: weight.shape[0]], weight))

    def take(self, weight: PackedWeight, rows: jax.Array) -> PackedWeight:
        return _neutral(jax.tree.map(lambda leaf: _lanes(jnp.asarray(leaf), rows), weight))


def word_rows(inputs: int, bits: int) -> int:
    """How many rows of `codes` hold that many inputs."""
    slabs = cdiv(inputs, SLAB)
    return cdiv(slabs * bits, 8) * SUBLANES


def unpack_bytes(words: jax.Array, code: Code, inputs: int) -> jax.Array:
    """In a kernel: the int8 `[inputs, lanes]` of the words that start a period. See `byte_to_level`."""
    bits, lanes = code.bits, words.shape[1]
    if bits == 8:
        return pltpu.bitcast(words, jnp.int8)
    periods = cdiv(inputs, PERIOD)
    if missing := word_rows(periods * PERIOD, bits) - len(words):
        words = jnp.concatenate([words, jnp.zeros((missing, lanes), words.dtype)])
    registers = words.reshape(periods, bits, SUBLANES, lanes)
    slabs = []
    for start in range(0, 8 * bits, bits):
        register, bit = divmod(start, 8)
        beyond = max(bit + bits - 8, 0)
        slab = _moved_bits(registers[:, register], bit, bits - beyond, to=8 - bits)
        if beyond:
            slab |= _moved_bits(registers[:, register + 1], 0, beyond, to=8 - beyond)
        slabs.append(slab | _in_each_byte(0x40) if code.kind == "sign" else slab)
    return pltpu.bitcast(jnp.concatenate(slabs, axis=1).reshape(-1, lanes)[: inputs // 4], jnp.int8)


def byte_to_level(code: Code) -> tuple[float, int]:
    """The factor and the addend that make a level of an unpacked byte, whose top bits are the signed code."""
    return code.step / 2 ** (8 - code.bits), 2 ** (code.bits - 1) if code.kind == "unsigned" else 0


def load_floats(stored: jax.Array) -> jax.Array:
    """In a kernel: float32 values, exactly. The chip cannot load float16, which comes as its int16 bits."""
    if stored.dtype != jnp.int16:
        return stored.astype(jnp.float32)
    bits = stored.astype(jnp.int32)
    magnitude = bits & 0x7FFF
    rebiased = (magnitude << 13) + jnp.where(magnitude < 0x7C00, 112 << 23, 224 << 23)
    # Shifted into place, a subnormal would be flushed to zero.
    subnormal = magnitude.astype(jnp.float32) * 2.0**-24
    value = jnp.where(magnitude < 0x400, subnormal, jax.lax.bitcast_convert_type(rebiased, jnp.float32))
    return jnp.where(bits < 0, -value, value)


def _lanes(leaf: jax.Array, indices: jax.Array) -> jax.Array:
    """`leaf[:, indices].T`. For that XLA transposes all of `leaf`, so a few are cut from their registers."""
    if len(indices) * LANES < leaf.shape[1]:
        starts = indices // LANES * LANES
        registers = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(leaf, start, LANES, 1))(starts)
        return registers[jnp.arange(len(indices)), :, indices % LANES]
    return leaf[:, indices].T


def _in_each_byte(byte: int) -> np.uint32:
    return np.uint32(byte * 0x01010101)


def _moved_bits(words: jax.Array, start: int, count: int, *, to: int) -> jax.Array:
    if to != start:
        words = words << (to - start) if to > start else words >> (start - to)
    return words & _in_each_byte((2**count - 1) << to)


def _to_slabs(words: jax.Array, bits: int, inputs: int) -> jax.Array:
    signed = unpack_bits(words, bits, inputs) ^ (1 << (bits - 1))
    by_byte = jnp.pad(signed, (0, -inputs % SLAB)).reshape(-1, SLAB).T
    streams = unpack_bits(pack_bits(by_byte, bits), 8, word_rows(inputs, bits) // SUBLANES)
    return pack_bits(streams.T.reshape(-1), 8)


def _from_slabs(words: jax.Array, bits: int, inputs: int) -> jax.Array:
    streams = unpack_bits(words, 8, 4 * len(words)).reshape(-1, SLAB).T
    by_byte = unpack_bits(pack_bits(streams, 8), bits, cdiv(inputs, SLAB))
    return pack_bits(by_byte.T.reshape(-1)[:inputs] ^ (1 << (bits - 1)), bits)


def _with_rows_mapped(relay: Callable[..., jax.Array], weight: PackedWeight) -> PackedWeight:
    inputs = weight.shape[1]
    relay_row = partial(relay, bits=weight.code.bits, inputs=inputs)
    codes = jax.lax.map(relay_row, jnp.asarray(weight.codes), batch_size=cdiv(_RELAID_AT_ONCE, inputs))
    return dataclasses.replace(weight, codes=codes)


def _neutral(by_row: PackedWeight) -> PackedWeight:
    shape = (len(by_row.codes), by_row.shape[1])
    return dataclasses.replace(_with_rows_mapped(_from_slabs, by_row), shape=shape, layout=NEUTRAL)
