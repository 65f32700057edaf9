"""The IQ1, IQ2 and IQ3 types, whose blocks hold indices into a grid of vectors.

The vectors have only a few distinct levels, so each weight is widened, exactly, to an index into those. The
work is done on octets: eight codes in the low bits of a uint32.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxq.formats.gguf.codecs import Arrays, Parts, Plane, gather, scatter
from jaxq.formats.tensors.host_bits import join_octets, split_octets
from jaxq.kernels.weights.codes import Code
from jaxq.kernels.weights.compact import COMPACT_FORMS
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES

_NIBBLES = Plane("scales", 4, 1)
_ALL_BYTES = np.arange(256, dtype=np.uint8)
# Where a block stores seven signs, the eighth makes the number of negative weights even.
_WITH_PARITY = _ALL_BYTES[:128] | (np.bitwise_count(_ALL_BYTES[:128]) & 1) << 7


@dataclass(frozen=True)
class VectorGrid:
    """The codebook of the weight type `name`, on the host."""

    name: str

    @property
    def code(self) -> Code:
        return WEIGHT_TYPES[self.name].code

    @cached_property
    def vectors(self) -> np.ndarray:
        """Each vector's codes in one integer: a uint32 for eight, and a uint16 for four."""
        codebook = COMPACT_FORMS[self.name].codebook
        assert codebook
        codes = np.take(codebook.plain, codebook.ranks)
        return self._joined(codes).astype(np.uint32 if codes.shape[1] == 8 else np.uint16)

    @cached_property
    def masks(self) -> np.ndarray:
        """For each byte of signs, the bits of the codes whose signs are set."""
        signs = np.unpackbits(_ALL_BYTES[:, None], axis=1, bitorder="little")
        return self._joined(signs * (2**self.code.bits - 1))

    @cached_property
    def top(self) -> int:
        """The code of the highest level. Code `top - c` mirrors code `c`."""
        return int(np.argmax(self.code.level_table()))

    def repeated(self, code: int) -> np.ndarray:
        return self._joined(np.full(8, code))

    def octets(self, indices: np.ndarray) -> np.ndarray:
        return self.vectors.take(indices).view(np.uint32)

    def indices(self, octets: np.ndarray) -> np.ndarray:
        """The inverse of `octets`. Codes that are not on the grid give some other vector's index."""
        order = np.argsort(self.vectors).astype(np.uint16)
        places = np.searchsorted(self.vectors[order], octets.view(self.vectors.dtype))
        return order.take(places, mode="clip")

    def mirrored(self, octets: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """`octets` with each code mirrored whose bit is set in `signs`."""
        opposite = self.repeated(self.top) - octets
        return octets ^ (octets ^ opposite) & self.masks.take(signs)

    def widen(self, indices: np.ndarray, signs: np.ndarray) -> np.ndarray:
        return join_octets(self.mirrored(self.octets(indices), signs), self.code.bits)

    def narrow(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `widen`, for a grid of positive vectors."""
        bits = self.code.bits
        octets = split_octets(words, bits)
        signs = np.zeros(octets.shape, np.uint8)
        for i in range(8):
            signs |= (octets >> i * bits & 2**bits - 1 <= self.top // 2).view(np.uint8) << i
        return self.indices(self.mirrored(octets, signs)), signs

    def _joined(self, codes: np.ndarray) -> np.ndarray:
        shifts = self.code.bits * np.arange(codes.shape[-1], dtype=np.uint32)
        return (codes.astype(np.uint32) << shifts).sum(axis=-1, dtype=np.uint32)


@dataclass(frozen=True)
class SevenSigns:
    """IQ2_XXS and IQ3_XXS: a byte for each index, and for 32 weights a word of 28 signs and a scale.

    IQ2_XXS has no field for either: in its `pairs`, a word of indices comes before each word of signs.
    """

    grid: VectorGrid
    paired: bool

    def decode(self, fields: Parts) -> Arrays:
        if self.paired:
            pairs = fields["pairs"].view(np.uint32)
            indices, words = pairs[:, ::2].copy().view(np.uint8), pairs[:, 1::2]
        else:
            indices, words = fields["indices"], fields["signs"].view(np.uint32)
        signs = _WITH_PARITY.take(_split(words, 7))
        return _arrays(self.grid.widen(indices, signs), words >> 28, fields["d"])

    def encode(self, weight: PackedWeight) -> Parts:
        indices, signs = self.grid.narrow(weight.codes)
        indices = indices.astype(np.uint8)
        words = _join(signs.astype(np.uint32) & 127, 7) | _steps(weight).astype(np.uint32) << 28
        if self.paired:
            return {"pairs": _interleaved([indices.view(np.uint32), words]), "d": weight.super_scales}
        return {"indices": indices, "signs": words, "d": weight.super_scales}


@dataclass(frozen=True)
class NineBitIndices:
    """IQ2_XS: for eight weights, a uint16 of an index and seven signs."""

    grid: VectorGrid

    def decode(self, fields: Parts) -> Arrays:
        entries = fields["entries"].view(np.uint16)
        codes = self.grid.widen(entries & 511, _WITH_PARITY.take(entries >> 9))
        return _arrays(codes, gather(fields, _NIBBLES), fields["d"])

    def encode(self, weight: PackedWeight) -> Parts:
        indices, signs = self.grid.narrow(weight.codes)
        entries = indices | signs.astype(np.uint16) << 9
        return {"entries": entries, "d": weight.super_scales} | scatter(_steps(weight), _NIBBLES)


@dataclass(frozen=True)
class EightSigns:
    """IQ2_S and IQ3_S: every sign is stored, and an index has `high_bits` above its byte."""

    grid: VectorGrid
    high_bits: int

    def decode(self, fields: Parts) -> Arrays:
        high = gather(fields, Plane("high", self.high_bits, 1)).astype(np.uint16)
        codes = self.grid.widen(fields["low"] | high << 8, fields["signs"])
        return _arrays(codes, gather(fields, _NIBBLES), fields["d"])

    def encode(self, weight: PackedWeight) -> Parts:
        indices, signs = self.grid.narrow(weight.codes)
        fields = {"low": indices.astype(np.uint8), "signs": signs, "d": weight.super_scales}
        fields |= scatter((indices >> 8).astype(np.uint8), Plane("high", self.high_bits, 1))
        return fields | scatter(_steps(weight), _NIBBLES)


@dataclass(frozen=True)
class ShiftByGroup:
    """IQ1_S: -1, 0 or 1, shifted by an eighth. For 32 weights, a uint16 holds the tops of four indices, a
    scale and the shift's sign. A shift downwards is one upwards with the vector and the scale negated."""

    grid: VectorGrid

    def decode(self, fields: Parts) -> Arrays:
        high = fields["high"].view(np.uint16)
        downwards = high >> 15
        arrays = _arrays(
            self.grid.widen(fields["low"] | _split(high, 3) << 8, self._signs(downwards)),
            high >> 12 & 7,
            fields["d"],
        )
        return arrays | {"scales": np.where(downwards, -arrays["scales"], arrays["scales"])}

    def encode(self, weight: PackedWeight) -> Parts:
        downwards = (weight.scales < 0).astype(np.uint16)
        indices = self.grid.indices(self.grid.mirrored(split_octets(weight.codes, 2), self._signs(downwards)))
        steps = (np.abs(weight.scales) // 2).astype(np.uint16)
        high = _join(indices >> 8, 3) | steps << 12 | downwards << 15
        return {"low": indices.astype(np.uint8), "high": high, "d": weight.super_scales}

    @staticmethod
    def _signs(downwards: np.ndarray) -> np.ndarray:
        """Four bytes of equal signs for each group."""
        return (downwards * np.uint32(0xFFFFFFFF)).view(np.uint8)


@dataclass(frozen=True)
class ShiftByVector:
    """IQ1_M: as IQ1_S, but each vector has a nibble with its index's top and its own shift's sign.

    Each uint16 of `scales` holds four 3-bit scales and a quarter of the block's float16. The grid's codes are
    those shifted downwards, and the next code up is shifted upwards.
    """

    grid: VectorGrid

    def decode(self, fields: Parts) -> Arrays:
        high, scales = gather(fields, Plane("high", 4, 1)), fields["scales"].view(np.uint16)
        octets = self.grid.octets(fields["low"] | (high & 7).astype(np.uint16) << 8)
        octets += (high < 8) * self.grid.repeated(1)
        return _arrays(join_octets(octets, 3), _split(scales, 3), _join(scales >> 12, 4))

    def encode(self, weight: PackedWeight) -> Parts:
        octets = split_octets(weight.codes, 3)
        indices = self.grid.indices(octets & ~self.grid.repeated(1))
        high = (indices >> 8 | (~octets & 1) << 3).astype(np.uint8)
        quarters = _split(weight.super_scales.view(np.uint16), 4)
        scales = _join(_steps(weight).astype(np.uint16), 3) | quarters << 12
        return {"low": indices.astype(np.uint8), "scales": scales} | scatter(high, Plane("high", 4, 1))


def _arrays(codes: np.ndarray, steps: np.ndarray, d: np.ndarray) -> Arrays:
    """Every grid type's scales are odd multiples of `d`."""
    return {"codes": codes, "scales": 2 * steps.astype(np.int8) + 1, "super_scales": d.view(np.float16)}


def _steps(weight: PackedWeight) -> np.ndarray:
    return (weight.scales // 2).view(np.uint8)


def _split(words: np.ndarray, width: int) -> np.ndarray:
    """The four lowest fields of each word, in a row four times as long."""
    return _interleaved([words >> i * width & 2**width - 1 for i in range(4)])


def _join(fields: np.ndarray, width: int) -> np.ndarray:
    return np.bitwise_or.reduce([fields[:, i::4] << i * width for i in range(4)])


def _interleaved(arrays: list[np.ndarray]) -> np.ndarray:
    return np.stack(arrays, axis=-1).reshape(len(arrays[0]), -1)
