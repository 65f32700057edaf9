"""The registry of weight types, and how a kernel says which of them it accepts.

A new type is one entry in `WEIGHT_TYPES`. The XLA reference runs any, and the tests and `jaxq doctor` try
each on every back end that accepts it.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq.kernels.weights import codes
from jaxq.kernels.weights.bits import word_count
from jaxq.kernels.weights.codes import Code, CodeKind
from jaxq.kernels.weights.packed import SUPER_GROUP_SIZE, PackedWeight, Scaling


@dataclass(frozen=True)
class WeightType:
    """A `group_size` of None is a whole row. `scale_dtype` is that of the level of scales that are floats.

    `compact` names the form, if any, in which a CPU keeps it in fewer bits than its arrays have.
    """

    code: Code
    group_size: int | None
    scale_dtype: DTypeLike = "float16"
    scaling: Scaling = "float"
    has_biases: bool = False
    compact: str | None = None

    @property
    def column_unit(self) -> int:
        """What the width of a matrix must be a multiple of."""
        return SUPER_GROUP_SIZE if self.scaling == "two-level" else self.group_size or 1

    def describe(self, shape: tuple[int, int]) -> PackedWeight:
        """A neutral weight of this type, without memory."""
        rows, columns = shape
        group_size = self.group_size or columns
        scale_code = self.scaling if self.scaling in ("e8m0", "e4m3") else None

        def array(width: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, width), jnp.dtype(dtype))

        scales, super_scales = array(columns // group_size, self.scale_dtype), None
        if scale_code:
            scales, super_scales = array(columns // group_size, jnp.uint8), array(1, self.scale_dtype)
        elif self.scaling == "two-level":
            scales = array(columns // group_size, jnp.int8)
            super_scales = array(columns // SUPER_GROUP_SIZE, self.scale_dtype)
        return PackedWeight(
            codes=array(word_count(columns, self.code.bits), jnp.uint32),
            scales=scales,
            biases=scales if self.has_biases else None,
            super_scales=super_scales,
            super_biases=super_scales if self.has_biases else None,
            zeros=array(columns // group_size, jnp.uint8) if self.scaling == "zero-point" else None,
            shape=shape,
            code=self.code,
            group_size=group_size,
            scale_code=scale_code,
            compact=self.compact,
        )


def _affine(bits: int, group_size: int, dtype: str = "float16", scaling: Scaling = "float") -> WeightType:
    return WeightType(Code("unsigned", bits), group_size, dtype, scaling, has_biases=True)


WEIGHT_TYPES: dict[str, WeightType] = {
    # MLX, and jaxq's own schemes.
    **{f"affine{bits}": _affine(bits, 64, "bfloat16") for bits in range(1, 9)},
    "int8": WeightType(Code("centered", 8), None, "float32"),
    "fp8": WeightType(Code("float8_e4m3fn", 8), None, "float32"),
    "fp8-fnuz": WeightType(Code("float8_e4m3fnuz", 8), None, "float32"),
    # GGUF. A ternary weight `d * (c - 1)` is held as the centered code `3 - c` with the scale `-d`.
    "q1_0": WeightType(Code("sign", 1), 128),
    "q2_0": WeightType(Code("centered", 2), 64),
    "pq2_0": WeightType(Code("centered", 2), 128),
    "tq2_0": WeightType(Code("centered", 2), 256),
    "ptq1_0": WeightType(Code("centered", 2), 128, compact="ternary"),
    "tq1_0": WeightType(Code("centered", 2), 256, compact="ternary"),
    "q4_0": WeightType(Code("centered", 4), 32),
    "q4_1": _affine(4, 32),
    "q5_0": WeightType(Code("centered", 5), 32),
    "q5_1": _affine(5, 32),
    "q8_0": WeightType(Code("centered", 8), 32),
    "q2_k": WeightType(Code("unsigned", 2), 16, scaling="two-level", has_biases=True, compact="q2_k"),
    "q3_k": WeightType(Code("centered", 3), 16, scaling="two-level"),
    "q4_k": _affine(4, 32, scaling="two-level"),
    "q5_k": _affine(5, 32, scaling="two-level"),
    "q6_k": WeightType(Code("centered", 6), 16, scaling="two-level"),
    "iq4_nl": WeightType(codes.IQ4_NL, 32),
    "iq4_xs": WeightType(codes.IQ4_NL, 32, scaling="two-level"),
    # GGUF's grid types. Their neutral arrays have a code for each weight.
    "iq1_s": WeightType(codes.IQ1_S, 32, scaling="two-level", compact="iq1_s"),
    "iq1_m": WeightType(codes.IQ1_M, 16, scaling="two-level", compact="iq1_m"),
    "iq2_xxs": WeightType(codes.IQ2, 32, scaling="two-level", compact="iq2_xxs"),
    "iq2_xs": WeightType(codes.IQ2, 16, scaling="two-level", compact="iq2_xs"),
    "iq2_s": WeightType(codes.IQ2, 16, scaling="two-level", compact="iq2_s"),
    "iq3_xxs": WeightType(codes.IQ3_XXS, 32, scaling="two-level", compact="iq3_xxs"),
    "iq3_s": WeightType(codes.IQ3_S, 32, scaling="two-level", compact="iq3_s"),
    # GPTQ, AWQ and compressed-tensors.
    **{f"gptq{bits}": WeightType(Code("unsigned", bits), 128, scaling="zero-point") for bits in (2, 3, 4, 8)},
    "w4a16": WeightType(Code("centered", 4), 128, "bfloat16"),
    # Small floats, and bitsandbytes.
    "fp8-block": WeightType(Code("float8_e4m3fn", 8), 128, "float32"),
    "fp8-e5m2": WeightType(Code("float8_e5m2", 8), None, "float32"),
    "mxfp8": WeightType(Code("float8_e4m3fn", 8), 32, "float32", "e8m0"),
    "mxfp4": WeightType(codes.E2M1, 32, "float32", "e8m0"),
    "nvfp4": WeightType(codes.E2M1, 16, "float32", "e4m3"),
    "nf4": WeightType(codes.NF4, 64, "float32"),
}


@dataclass(frozen=True)
class Accepts:
    """What a back end reads: the bits of each kind of code, the forms of scale, and their float types."""

    codes: Mapping[CodeKind, Collection[int]]
    scalings: Collection[Scaling]
    float_types: Collection[str] = ("float32", "float16", "bfloat16")

    def why_not(self, weight: PackedWeight) -> str | None:
        """What this weight has that is not listed, or None."""
        if weight.code.bits not in self.codes.get(weight.code.kind, ()):
            return f"the kernel reads no {weight.code.description} codes"
        if weight.scaling not in self.scalings:
            return f"the kernel reads no {weight.scaling} scales"
        for leaf in jax.tree.leaves(weight):
            if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.name not in self.float_types:
                return f"the kernel reads no {leaf.dtype} scales or biases"
        return None


INTEGER_CODES: dict[CodeKind, range] = {"unsigned": range(1, 9), "centered": range(2, 9), "sign": range(1, 2)}
