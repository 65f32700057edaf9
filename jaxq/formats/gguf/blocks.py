"""GGUF's block types, to and from the neutral layout. Both ways only move bits."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from jaxq.formats.host_bits import pack_bytes, unpack_bytes
from jaxq.kernels.bits import word_count
from jaxq.kernels.packed import SUPER_GROUP_SIZE, Code, PackedWeight

FLOAT_TYPES = {0: np.dtype("float32"), 1: np.dtype("float16"), 30: np.dtype(ml_dtypes.bfloat16)}


class Plane(NamedTuple):
    """A field that holds `width` bits of each value.

    Of every `run` bytes, the lowest bits belong to `run` values in a row, the next bits to the next `run`.
    """

    field: str
    width: int
    run: int


class SmallScales(NamedTuple):
    """How a K type keeps its int8 scales and biases in a field of bytes."""

    decode: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]
    encode: Callable[[Any, Any], np.ndarray]


@dataclass(frozen=True)
class BlockType:
    """`fields` gives each field's bytes, in order. `d` is a float16 scale and `m` a float16 bias.

    `planes` go from a code's lowest bits to its highest. With none, `codes` is already a bit stream.
    """

    name: str
    id: int
    file_type: int
    code: Code
    group_size: int
    fields: dict[str, int]
    planes: tuple[Plane, ...] = ()
    small_scales: SmallScales | None = None

    @property
    def block_size(self) -> int:
        return SUPER_GROUP_SIZE if self.small_scales else self.group_size

    @property
    def dtype(self) -> np.dtype:
        return np.dtype([(name, f"V{size}") for name, size in self.fields.items()])

    def describe(self, rows: int, columns: int) -> PackedWeight:
        codes = jax.ShapeDtypeStruct((rows, word_count(columns, self.code.bits)), np.uint32)
        per_block = jax.ShapeDtypeStruct((rows, columns // self.block_size), np.float16)
        per_group = jax.ShapeDtypeStruct((rows, columns // self.group_size), np.int8)
        has_bias = "m" in self.fields
        return self._weight(codes, per_block, per_block if has_bias else None, per_group, per_group, columns)

    def decode(self, blocks: np.ndarray) -> PackedWeight:
        """`blocks` is `[rows, blocks in a row]` of `dtype`."""
        part = {name: np.ascontiguousarray(blocks[name]).view(np.uint8) for name in self.fields}
        if self.planes:
            codes = pack_bytes(_gather(part, self.planes), self.code.bits)
        else:
            codes = (part["codes"] ^ self._top_bit).view(np.uint32)
        scales, biases = self.small_scales.decode(part["scales"]) if self.small_scales else (None, None)
        d, m = (part[name].view(np.float16) if name in part else None for name in ("d", "m"))
        return self._weight(codes, d, m, scales, biases, blocks.shape[1] * self.block_size)

    def encode(self, weight: PackedWeight) -> np.ndarray:
        """The inverse of `decode`, for a weight that this type `holds`."""
        if self.planes:
            part = _scatter(unpack_bytes(weight.codes, self.code.bits), self.planes)
        else:
            part = {"codes": np.ascontiguousarray(weight.codes).view(np.uint8) ^ self._top_bit}
        if self.small_scales:
            part["scales"] = self.small_scales.encode(weight.scales, weight.biases)
            weight = dataclasses.replace(weight, scales=weight.super_scales, biases=weight.super_biases)
        part |= {"d": weight.scales, "m": weight.biases}
        blocks = np.empty(weight.scales.shape, self.dtype)
        for name in self.fields:
            blocks[name] = np.ascontiguousarray(part[name]).view(self.dtype[name])
        return blocks

    def holds(self, weight: PackedWeight) -> bool:
        rows, columns = weight.shape
        described = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), weight)
        if columns % self.block_size or described != self.describe(rows, columns):
            return False
        if not self.small_scales:
            return True
        small = weight.scales, weight.biases
        return jax.tree.all(
            jax.tree.map(np.array_equal, self.small_scales.decode(self.small_scales.encode(*small)), small)
        )

    @property
    def _top_bit(self) -> int:
        """Q8_0's two's complement differs from a centered code in this bit alone."""
        return 0x80 if self.code.bits == 8 else 0

    def _weight(self, codes: Any, d: Any, m: Any, scales: Any, biases: Any, columns: int) -> PackedWeight:
        weight = PackedWeight(
            codes=codes,
            scales=d,
            biases=m,
            shape=(codes.shape[0], columns),
            code=self.code,
            group_size=self.group_size,
        )
        if not self.small_scales:
            return weight
        biases = None if m is None else biases
        return dataclasses.replace(weight, scales=scales, biases=biases, super_scales=d, super_biases=m)


def _gather(part: dict[str, np.ndarray], planes: tuple[Plane, ...]) -> np.ndarray:
    """A byte for each value, from the bytes `[rows, n]` of its planes."""
    values, *higher = (_spread(part[plane.field], plane) for plane in planes)
    for bits in higher:
        values |= bits * np.uint8(2 ** planes[0].width)
    return values


def _spread(data: np.ndarray, plane: Plane) -> np.ndarray:
    if plane.width == plane.run == 1:
        return np.unpackbits(data, axis=-1, bitorder="little")
    # Shifting whole words and moving whole runs is several times faster than going by bytes.
    words, mask = np.ascontiguousarray(data).view(np.uint32), (2**plane.width - 1) * 0x01010101
    runs = [(words >> shift & mask).view(f"V{plane.run}") for shift in range(0, 8, plane.width)]
    return np.stack(runs, axis=-1).reshape(len(data), -1).view(np.uint8)


def _scatter(values: np.ndarray, planes: tuple[Plane, ...]) -> dict[str, np.ndarray]:
    part = {}
    for field, width, run in planes:
        runs = (values & 2**width - 1).reshape(len(values), -1, 8 // width, run)
        part[field] = sum(runs[:, :, i] << i * width for i in range(8 // width)).reshape(len(values), -1)  # type: ignore[union-attr]
        values = values >> width
    return part


# K types subtract their biases, so those are negated here.


def _decode_q2_k(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (data & 15).view(np.int8), -(data >> 4).view(np.int8)


def _encode_q2_k(scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
    return scales.view(np.uint8) & 15 | (-biases).view(np.uint8) << 4


_Q3_K_PLANES = Plane("low", 4, 8), Plane("high", 2, 4)


def _decode_q3_k(data: np.ndarray) -> tuple[np.ndarray, None]:
    low, high = np.split(data.reshape(-1, 12), [8], axis=1)
    return _gather({"low": low, "high": high}, _Q3_K_PLANES).view(np.int8).reshape(len(data), -1) - 32, None


def _encode_q3_k(scales: np.ndarray, biases: None) -> np.ndarray:
    part = _scatter((scales + 32).view(np.uint8).reshape(-1, 16), _Q3_K_PLANES)
    return np.concatenate([part["low"], part["high"]], axis=1).reshape(len(scales), -1)


def _decode_q4_k(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Three words. Each of the first two has four 6-bit values and the tops of four more, whose nibbles
    are in the third."""
    *sixes, nibbles = np.moveaxis(data.view(np.uint32).reshape(len(data), -1, 3), -1, 0)
    scales, biases = (
        np.stack([word & 0x3F3F3F3F, word >> 2 & 0x30303030 | nibbles >> shift & 0x0F0F0F0F], axis=-1)
        .reshape(len(data), -1)
        .view(np.int8)
        for word, shift in zip(sixes, (0, 4), strict=True)
    )
    return scales, -biases


def _encode_q4_k(scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
    pairs = [np.ascontiguousarray(values).view(np.uint32) for values in (scales, -biases)]
    sixes = [words[:, ::2] & 0x3F3F3F3F | (words[:, 1::2] & 0x30303030) << 2 for words in pairs]
    nibbles = pairs[0][:, 1::2] & 0x0F0F0F0F | (pairs[1][:, 1::2] & 0x0F0F0F0F) << 4
    return np.stack([*sixes, nibbles], axis=-1).reshape(len(scales), -1).view(np.uint8)


_Q2_K = SmallScales(_decode_q2_k, _encode_q2_k)
_Q3_K = SmallScales(_decode_q3_k, _encode_q3_k)
_Q4_K = SmallScales(_decode_q4_k, _encode_q4_k)
_Q6_K = SmallScales(lambda data: (data.view(np.int8), None), lambda scales, _: scales.view(np.uint8))
_FOUR = (Plane("low", 4, 16),)
_FIVE = (*_FOUR, Plane("high", 1, 1))

# Within each level of scale, the narrowest come first: a writer takes the first that fits.
# fmt: off
BLOCK_TYPES = {kind.id: kind for kind in (
    BlockType("Q1_0", 41, 40, Code("sign", 1), 128, {"d": 2, "codes": 16}),
    BlockType("Q4_0", 2, 2, Code("centered", 4), 32, {"d": 2, "low": 16}, _FOUR),
    BlockType("Q4_1", 3, 3, Code("unsigned", 4), 32, {"d": 2, "m": 2, "low": 16}, _FOUR),
    BlockType("Q5_0", 6, 8, Code("centered", 5), 32, {"d": 2, "high": 4, "low": 16}, _FIVE),
    BlockType("Q5_1", 7, 9, Code("unsigned", 5), 32, {"d": 2, "m": 2, "high": 4, "low": 16}, _FIVE),
    BlockType("Q8_0", 8, 7, Code("centered", 8), 32, {"d": 2, "codes": 32}),
    BlockType("Q2_K", 10, 10, Code("unsigned", 2), 16, {"scales": 16, "low": 64, "d": 2, "m": 2},
              (Plane("low", 2, 32),), _Q2_K),
    BlockType("Q3_K", 11, 12, Code("centered", 3), 16, {"high": 32, "low": 64, "scales": 12, "d": 2},
              (Plane("low", 2, 32), Plane("high", 1, 32)), _Q3_K),
    BlockType("Q4_K", 12, 15, Code("unsigned", 4), 32, {"d": 2, "m": 2, "scales": 12, "low": 128},
              (Plane("low", 4, 32),), _Q4_K),
    BlockType("Q5_K", 13, 17, Code("unsigned", 5), 32, {"d": 2, "m": 2, "scales": 12, "high": 32, "low": 128},
              (Plane("low", 4, 32), Plane("high", 1, 32)), _Q4_K),
    BlockType("Q6_K", 14, 18, Code("centered", 6), 16, {"low": 128, "high": 64, "scales": 16, "d": 2},
              (Plane("low", 4, 64), Plane("high", 2, 32)), _Q6_K),
)}
# fmt: on
