"""From a compact weight's neutral arrays to its fewest bits, and back. Nothing is rounded.

The arrays here are transposed, `[width, rows]`, so that all work is on vectors of rows. A row's narrow codes
are uint32 words. A word has a byte for each of four streams, the quarters of a block of 32 columns:

- Plain codes fill `bits` words for each block.
- Of ternary codes, every five such words become four. A byte holds five base-3 digits, as the leading digits
  of the fraction `byte / 256`: its own four, and one of the fifth word's. The words left over stay.
- With a codebook, 256 columns have fields: the low byte of an index and its higher bits, for each vector in
  eight columns, and then the flips. A field of `n` bits fills `n` words, with a value for each block.

Two small scales share a byte. The first half of the row has the low four bits.
"""

import dataclasses
import operator
from collections.abc import Iterable
from functools import cache, reduce

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels.backends.tiles import cdiv
from jaxq.kernels.weights.bits import WORD_BITS
from jaxq.kernels.weights.compact import COMPACT_FORMS, Codebook, CompactForm
from jaxq.kernels.weights.packed import SUPER_GROUP_SIZE, PackedWeight

# The codes, the small scales and the small biases, by their names in a weight.
Arrays = dict[str, jax.Array]

_STREAMS = 4
_OCTET = 8
_BLOCKS = SUPER_GROUP_SIZE // (_STREAMS * _OCTET)
_DIGITS = 5
# Where eight flips lie in their byte: those of even places are low, and those of odd ones high.
_FLIP_SHIFTS = (0, 4, 1, 5, 2, 6, 3, 7)


def narrow(arrays: Arrays, form: CompactForm) -> Arrays:
    if form.codebook:
        codes = _to_fields(arrays["codes"], arrays["scales"], form.codebook, form.bits)
    else:
        streams = _to_streams(arrays["codes"], form.bits)
        codes = _recut(_to_fractions(streams) if form.is_ternary else streams, 8, WORD_BITS)[:, 0]
    small = {name: _to_nibbles(arrays[name], values) for name, values in _small_values(form).items()}
    return {"codes": codes, **small}


def widen(arrays: Arrays, form: CompactForm, columns: int) -> Arrays:
    """The inverse of `narrow`. Any bits give a weight of this form."""
    small = {name: _from_nibbles(arrays[name], values) for name, values in _small_values(form).items()}
    if form.codebook:
        return {"codes": _from_fields(arrays["codes"], small["scales"], form.codebook, form.bits), **small}
    streams = _recut(arrays["codes"][:, None], WORD_BITS, 8)
    if form.is_ternary:
        streams = _from_fractions(streams, columns * form.bits // WORD_BITS)
    return {"codes": _from_streams(streams, form.bits), **small}


def narrowed_names(form: CompactForm) -> list[str]:
    """The arrays that `narrow` takes. The others are floats, and stay as they are."""
    return ["codes", *_small_values(form)]


def describe_narrow(neutral: PackedWeight) -> PackedWeight:
    """The weight with a description of each narrow array, as `[rows, width]`."""
    assert neutral.compact
    form, (rows, columns) = COMPACT_FORMS[neutral.compact], neutral.shape
    words = columns * form.bits // WORD_BITS
    if form.codebook:
        words = columns // SUPER_GROUP_SIZE * sum(_field_bits(form.codebook))
    elif form.is_ternary:
        words -= words // _DIGITS
    nibbles = jax.ShapeDtypeStruct((rows, columns // neutral.group_size // 2), jnp.uint8)
    arrays = {"codes": jax.ShapeDtypeStruct((rows, words), jnp.uint32)}
    arrays |= dict.fromkeys(_small_values(form), nibbles)
    return dataclasses.replace(neutral, **arrays)  # type: ignore[arg-type]


@cache
def entries(codebook: Codebook) -> np.ndarray:
    """Each vector's ranks in a uint16."""
    return (codebook.ranks << _rank_shifts(codebook)).sum(axis=1).astype(np.uint16)


def _rank_shifts(codebook: Codebook) -> tuple[int, ...]:
    """Where a vector's ranks lie in its entry, so that the CPU's kernel places them in the fewest steps."""
    if codebook.size == 4:
        return 0, 4, 8, 12
    return (0, 4, 2, 6, 8, 12, 10, 14) if codebook.flip_bits else (0, 2, 4, 6, 8, 10, 12, 14)


@cache
def _index_of_entry(codebook: Codebook) -> np.ndarray:
    """What is no entry gives index 0. Only padding is, and its scales are zero."""
    indices = np.zeros(2**16, np.uint16)
    indices[entries(codebook)] = np.arange(2**codebook.index_bits)
    return indices


def _field_bits(codebook: Codebook) -> list[int]:
    return [8, codebook.index_bits - 8] * (_OCTET // codebook.size) + [codebook.flip_bits]


def _to_fields(words: jax.Array, scales: jax.Array, codebook: Codebook, bits: int) -> jax.Array:
    rows = words.shape[1]
    octets = _recut(words.reshape(-1, _BLOCKS, bits, rows), WORD_BITS, _OCTET * bits)
    codes = [octets >> place * bits & 2**bits - 1 for place in range(_OCTET)]
    if codebook.flip_bits:
        flipped_codes = np.uint32(sum(1 << code for code in codebook.flipped))
        flips = [flipped_codes >> code & 1 for code in codes]
    else:
        flips = [_is_negative(scales)] * _OCTET
    ranks = [
        jnp.where(flip, _rank_of(code, codebook.flipped), _rank_of(code, codebook.plain))
        for code, flip in zip(codes, flips, strict=True)
    ]
    fields = []
    for first in range(0, _OCTET, codebook.size):
        entry = _joined(ranks[first : first + codebook.size], _rank_shifts(codebook))
        index = jnp.take(_index_of_entry(codebook), entry, mode="clip").astype(jnp.uint32)
        fields += [index & 0xFF, index >> 8]
    fields.append(_joined(flips, _FLIP_SHIFTS) & 2**codebook.flip_bits - 1)
    pairs = zip(fields, _field_bits(codebook), strict=True)
    streams = jnp.concatenate([_recut(field, width, 8, axis=1) for field, width in pairs if width], axis=1)
    return _recut(streams, 8, WORD_BITS).reshape(-1, rows)


def _from_fields(words: jax.Array, scales: jax.Array, codebook: Codebook, bits: int) -> jax.Array:
    rows, widths = words.shape[1], _field_bits(codebook)
    streams = _recut(words.reshape(-1, sum(widths), 1, rows), WORD_BITS, 8)
    *halves, flips = (
        _recut(field, 8, width, axis=1) if width else jnp.uint32(0)
        for field, width in zip(jnp.split(streams, np.cumsum(widths[:-1]), axis=1), widths, strict=True)
    )
    if codebook.flip_bits == 7:
        flips |= (jax.lax.population_count(flips) & 1) << 7
    elif codebook.flip_bits < 7:
        flips = 0xFF * (flips if codebook.flip_bits else _is_negative(scales))
    ranks = []
    for low, high in zip(halves[::2], halves[1::2], strict=True):
        entry = jnp.take(entries(codebook), low | high << 8, mode="clip").astype(jnp.uint32)
        ranks += [entry >> shift & 2 ** (16 // codebook.size) - 1 for shift in _rank_shifts(codebook)]
    codes = [
        jnp.where(flips >> shift & 1, _value_of(rank, codebook.flipped), _value_of(rank, codebook.plain))
        for rank, shift in zip(ranks, _FLIP_SHIFTS, strict=True)
    ]
    octets = _joined(codes, range(0, _OCTET * bits, bits))
    return _recut(octets, _OCTET * bits, WORD_BITS).reshape(-1, rows)


def _is_negative(scales: jax.Array) -> jax.Array:
    """For scales of a block each."""
    return (scales < 0).astype(jnp.uint32).reshape(-1, _BLOCKS, 1, scales.shape[1])


def _to_streams(words: jax.Array, bits: int) -> jax.Array:
    """Bytes `[words, streams, rows]`."""
    rows = words.shape[1]
    by_stream = _recut(words[:, None], WORD_BITS, 8).reshape(-1, _STREAMS, bits, rows)
    return by_stream.swapaxes(1, 2).reshape(-1, _STREAMS, rows)


def _from_streams(streams: jax.Array, bits: int) -> jax.Array:
    by_stream = streams.reshape(-1, bits, *streams.shape[1:]).swapaxes(1, 2)
    return _recut(by_stream.reshape(streams.shape), 8, WORD_BITS)[:, 0]


def _to_fractions(streams: jax.Array) -> jax.Array:
    fives, rest = jnp.split(streams, [len(streams) // _DIGITS * _DIGITS])
    own, fifth = jnp.split(fives.reshape(-1, _DIGITS, *streams.shape[1:]), [_DIGITS - 1], axis=1)
    codes = [*(own >> shift & 3 for shift in range(0, 8, 2)), _recut(fifth, 8, 2, axis=1)]
    # Only padding has the code 0.
    digits = [jnp.maximum(code, 1) - 1 for code in codes]
    number = reduce(lambda number, digit: 3 * number + digit, digits)
    fractions = (number * 256 + 3**_DIGITS - 1) // 3**_DIGITS
    return jnp.concatenate([fractions.reshape(-1, *streams.shape[1:]), rest])


def _from_fractions(streams: jax.Array, words: int) -> jax.Array:
    fours, rest = jnp.split(streams, [words // _DIGITS * (_DIGITS - 1)])
    fractions = fours.reshape(-1, _DIGITS - 1, *streams.shape[1:])
    *own, fifth = (((fractions * 3**digit & 0xFF) * 3 >> 8) + 1 for digit in range(_DIGITS))
    fives = jnp.concatenate([_joined(own, range(0, 8, 2)), _recut(fifth, 2, 8, axis=1)], axis=1)
    return jnp.concatenate([fives.reshape(-1, *streams.shape[1:]), rest])


def _small_values(form: CompactForm) -> dict[str, range]:
    return {name: values for name, values in (("scales", form.scales), ("biases", form.biases)) if values}


def _to_nibbles(small: jax.Array, values: range) -> jax.Array:
    low, high = jnp.split(((small - values.start) // values.step & 15).astype(jnp.uint8), 2)
    return low | high << 4


def _from_nibbles(nibbles: jax.Array, values: range) -> jax.Array:
    return _value_of(jnp.concatenate([nibbles & 15, nibbles >> 4]).astype(jnp.int8), values)


def _rank_of(codes: jax.Array, values: range) -> jax.Array:
    return (codes - values.start if values.step > 0 else values.start - codes) // abs(values.step)


def _value_of(ranks: jax.Array, values: range) -> jax.Array:
    distance = ranks * abs(values.step)
    return values.start + distance if values.step > 0 else values.start - distance


def _joined(values: Iterable[jax.Array], shifts: Iterable[int]) -> jax.Array:
    pairs = zip(values, shifts, strict=True)
    return reduce(operator.or_, (value << shift if shift >= 0 else value >> -shift for value, shift in pairs))


def _recut(values: jax.Array, bits: int, new_bits: int, axis: int = -2) -> jax.Array:
    """The little-endian stream of `bits` for each value along this axis, as values of `new_bits`."""
    old, new = jnp.unstack(values, axis=axis), []
    for start in range(0, len(old) * bits, new_bits):
        overlapping = range(start // bits, cdiv(start + new_bits, bits))
        joined = _joined((old[i] for i in overlapping), (i * bits - start for i in overlapping))
        new.append(joined & np.uint32(2**new_bits - 1))
    return jnp.stack(new, axis)
