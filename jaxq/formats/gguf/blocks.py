"""GGUF's block types, one entry each, to and from the neutral layout."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jaxq.formats.gguf import codecs, grids
from jaxq.formats.gguf.codecs import BitStream, Codec, Halves, Plane, Planes, ScaleBytes, Ternary, Trits
from jaxq.formats.gguf.grids import VectorGrid
from jaxq.formats.tensors.host_bits import described, slabs
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.rows import take_rows
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES, WeightType

FLOAT_TYPES = {0: np.dtype("float32"), 1: np.dtype("float16"), 30: np.dtype(ml_dtypes.bfloat16)}


@dataclass(frozen=True)
class BlockType:
    """A block holds `block_size` weights. `fields` gives its fields' bytes, in order, and `codecs` read them.

    `held_as` names the weight type in memory.
    `file_type` is llama.cpp's label for a file of mostly this type. A type with none is never written.
    """

    name: str
    id: int
    file_type: int | None
    held_as: str
    block_size: int
    fields: dict[str, int]
    codecs: tuple[Codec, ...]

    @property
    def weight_type(self) -> WeightType:
        return WEIGHT_TYPES[self.held_as]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype([(name, f"V{size}") for name, size in self.fields.items()])

    @property
    def is_widened(self) -> bool:
        """Whether only a CPU keeps it as small as it is in a file."""
        return self.weight_type.compact is not None

    def stored_bytes(self, weights: int) -> int:
        return weights // self.block_size * sum(self.fields.values())

    def describe(self, rows: int, columns: int) -> PackedWeight:
        return self.weight_type.describe((rows, columns))

    def decode(self, blocks: np.ndarray) -> PackedWeight:
        """`blocks` is `[rows, blocks in a row]` of `dtype`."""
        fields = {name: np.ascontiguousarray(blocks[name]).view(np.uint8) for name in self.fields}
        arrays: dict[str, Any] = {}
        for codec in self.codecs:
            arrays |= codec.decode(fields)
        shape = len(blocks), blocks.shape[1] * self.block_size
        held = self.weight_type
        return PackedWeight(
            **arrays,
            shape=shape,
            code=held.code,
            group_size=held.group_size or shape[1],
            compact=held.compact,
        )

    def encode(self, weight: PackedWeight) -> np.ndarray | None:
        """The inverse of `decode`, or None if no blocks decode to exactly this weight's arrays."""
        rows, columns = weight.shape
        # Whatever form it came in, the blocks are decoded again below, which shows whether it fits this one.
        weight = replace(weight, compact=self.weight_type.compact)
        if columns % self.block_size or described(weight) != self.describe(rows, columns):
            return None
        blocks = np.empty((rows, columns // self.block_size), self.dtype)
        for span in slabs(weight.shape, weight.code.bits):
            slab = take_rows(weight, span)
            fields: codecs.Parts = {}
            for codec in self.codecs:
                fields |= codec.encode(slab)
            for name in self.fields:
                blocks[span][name] = np.ascontiguousarray(fields[name]).view(self.dtype[name])
            if not jax.tree.all(jax.tree.map(_same_bits, self.decode(blocks[span]), slab)):
                return None
        return blocks


def _same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    return first.tobytes() == second.tobytes()


_FOUR = Planes(Plane("low", 4, 16))
_FIVE = Planes(Plane("low", 4, 16), Plane("high", 1, 1))

# A writer takes the first that fits, so of types that could hold a weight the narrowest comes first.
# fmt: off
BLOCK_TYPES = {kind.id: kind for kind in (
    BlockType("Q1_0", 41, 40, "q1_0", 128, {"d": 2, "codes": 16}, (BitStream(), Halves())),
    BlockType("Q2_0", 42, 41, "q2_0", 64, {"d": 2, "codes": 16}, (Ternary(BitStream()),)),
    BlockType("Q4_0", 2, 2, "q4_0", 32, {"d": 2, "low": 16}, (_FOUR, Halves())),
    BlockType("IQ4_NL", 20, 25, "iq4_nl", 32, {"d": 2, "low": 16}, (_FOUR, Halves())),
    BlockType("Q4_1", 3, 3, "q4_1", 32, {"d": 2, "m": 2, "low": 16}, (_FOUR, Halves())),
    BlockType("Q5_0", 6, 8, "q5_0", 32, {"d": 2, "high": 4, "low": 16}, (_FIVE, Halves())),
    BlockType("Q5_1", 7, 9, "q5_1", 32, {"d": 2, "m": 2, "high": 4, "low": 16}, (_FIVE, Halves())),
    # Two's complement differs from a centered code in the top bit alone.
    BlockType("Q8_0", 8, 7, "q8_0", 32, {"d": 2, "codes": 32}, (BitStream(0x80), Halves())),

    BlockType("Q2_K", 10, 10, "q2_k", 256, {"scales": 16, "low": 64, "d": 2, "m": 2},
              (Planes(Plane("low", 2, 32)), codecs.Q2_K_SCALES)),
    BlockType("Q3_K", 11, 12, "q3_k", 256, {"high": 32, "low": 64, "scales": 12, "d": 2},
              (Planes(Plane("low", 2, 32), Plane("high", 1, 32)), codecs.Q3_K_SCALES)),
    BlockType("Q4_K", 12, 15, "q4_k", 256, {"d": 2, "m": 2, "scales": 12, "low": 128},
              (Planes(Plane("low", 4, 32)), codecs.Q4_K_SCALES)),
    BlockType("Q5_K", 13, 17, "q5_k", 256, {"d": 2, "m": 2, "scales": 12, "high": 32, "low": 128},
              (Planes(Plane("low", 4, 32), Plane("high", 1, 32)), codecs.Q4_K_SCALES)),
    BlockType("Q6_K", 14, 18, "q6_k", 256, {"low": 128, "high": 64, "scales": 16, "d": 2},
              (Planes(Plane("low", 4, 64), Plane("high", 2, 32)), codecs.Q6_K_SCALES)),
    BlockType("IQ4_XS", 23, 30, "iq4_xs", 256, {"d": 2, "scales": 6, "low": 128},
              (_FOUR, codecs.IQ4_XS_SCALES)),

    BlockType("MXFP4", 39, 38, "mxfp4", 32, {"scales": 1, "low": 16}, (_FOUR, ScaleBytes("e8m0"))),
    BlockType("NVFP4", 40, 39, "nvfp4", 64, {"scales": 4, "low": 32},
              (Planes(Plane("low", 4, 8)), ScaleBytes("e4m3"))),

    BlockType("TQ1_0", 34, 36, "tq1_0", 256, {"first": 32, "second": 16, "last": 4, "d": 2},
              (Ternary(Trits(first=(32, 5), second=(16, 5), last=(4, 4))),)),
    BlockType("TQ2_0", 35, 37, "tq2_0", 256, {"low": 64, "d": 2}, (Ternary(Planes(Plane("low", 2, 32))),)),
    # Only PrismML's fork of llama.cpp reads these two.
    BlockType("PQ2_0", 142, None, "pq2_0", 128, {"d": 2, "codes": 32}, (Ternary(BitStream()),)),
    BlockType("PTQ1_0", 143, None, "ptq1_0", 128, {"first": 16, "second": 8, "last": 2, "d": 2},
              (Ternary(Trits(first=(16, 5), second=(8, 5), last=(2, 4))),)),

    BlockType("IQ1_S", 19, 24, "iq1_s", 256, {"d": 2, "low": 32, "high": 16},
              (grids.ShiftByGroup(VectorGrid("iq1_s")),)),
    BlockType("IQ1_M", 29, 31, "iq1_m", 256, {"low": 32, "high": 16, "scales": 8},
              (grids.ShiftByVector(VectorGrid("iq1_m")),)),
    BlockType("IQ2_XXS", 16, 19, "iq2_xxs", 256, {"d": 2, "pairs": 64},
              (grids.SevenSigns(VectorGrid("iq2_xxs"), paired=True),)),
    BlockType("IQ2_XS", 17, 20, "iq2_xs", 256, {"d": 2, "entries": 64, "scales": 8},
              (grids.NineBitIndices(VectorGrid("iq2_xs")),)),
    BlockType("IQ2_S", 22, 29, "iq2_s", 256, {"d": 2, "low": 32, "signs": 32, "high": 8, "scales": 8},
              (grids.EightSigns(VectorGrid("iq2_s"), high_bits=2),)),
    BlockType("IQ3_XXS", 18, 23, "iq3_xxs", 256, {"d": 2, "indices": 64, "signs": 32},
              (grids.SevenSigns(VectorGrid("iq3_xxs"), paired=False),)),
    BlockType("IQ3_S", 21, 26, "iq3_s", 256, {"d": 2, "low": 64, "high": 8, "signs": 32, "scales": 4},
              (grids.EightSigns(VectorGrid("iq3_s"), high_bits=1),)),

    # ggml's blocks are of one weight. These are of four, which fill a word.
    BlockType("F8_E4M3", 43, 42, "fp8", 4, {"codes": 4}, (BitStream(), codecs.Unscaled())),
)}
# fmt: on

# Older files give Q2_0's number to PQ2_0's blocks. Only the tensors' sizes tell them apart.
OLDER_Q2_0 = replace(BLOCK_TYPES[142], name="Q2_0 in blocks of 128", id=42)
