"""The one quantized weight type: `level(code) * scale + bias`, in groups along each row."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq.kernels.bits import unpack_bits, word_count

CodeKind = Literal["unsigned", "centered", "sign", "float8_e4m3fn", "float8_e4m3fnuz"]

SUPER_GROUP_SIZE = 256


@dataclass(frozen=True)
class Code:
    """How a stored code `c` becomes a level.

    `unsigned` is `c`, `centered` is `c - 2 ** (bits - 1)`, `sign` is `2 * c - 1`, and the float kinds
    read the byte as that `ml_dtypes` type.
    """

    kind: CodeKind
    bits: int

    def __post_init__(self) -> None:
        widths = {"unsigned": range(1, 9), "centered": range(2, 9), "sign": [1]}.get(self.kind, [8])
        if self.bits not in widths:
            raise ValueError(f"{self.kind} codes have {list(widths)} bits, not {self.bits}")

    @property
    def is_float(self) -> bool:
        return self.kind.startswith("float")

    @property
    def step(self) -> int:
        """An integer code's level is `step * c - offset`."""
        return 2 if self.kind == "sign" else 1

    @property
    def offset(self) -> int:
        return 0 if self.kind == "unsigned" else 2 ** (self.bits - 1)

    def levels(self, codes: jax.Array) -> jax.Array:
        """uint8 codes to float32 levels."""
        if self.is_float:
            return jax.lax.bitcast_convert_type(codes, jnp.dtype(self.kind)).astype(jnp.float32)
        return codes.astype(jnp.float32) * self.step - self.offset


@dataclass(frozen=True)
class Layout:
    """An order of a weight's arrays in memory. This one is device-neutral; each kernel subclasses it.

    A layout moves and pads values and never rounds them. Its methods can be jitted and differentiated.
    """

    def arrange(self, neutral: PackedWeight) -> PackedWeight:
        """The neutral weight in this layout."""
        return neutral

    def restore(self, weight: PackedWeight) -> PackedWeight:
        """The inverse of `arrange`."""
        return weight

    def take(self, weight: PackedWeight, rows: jax.Array) -> PackedWeight:
        """The rows `[n]` as a neutral weight, at a cost that follows `n`."""
        taken = jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], weight)
        return dataclasses.replace(taken, shape=(len(rows), weight.shape[1]))


NEUTRAL = Layout()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PackedWeight:
    """A quantized `[out, in]` matrix. Its leaves are JAX or NumPy arrays, or descriptions of arrays.

    In the neutral layout, which checkpoints hold:

    - `codes` is uint32 `[out, word_count(in, bits)]`, each row one bit stream (`bits.py`);
    - `scales` and the optional `biases` are `[out, in / group_size]`, of any float type;
    - with two levels of scale (GGUF's K types) those two are int8, and are multiplied by `super_scales`
      and `super_biases`, floats of `[out, in / 256]`.
    """

    codes: Any
    scales: Any
    biases: Any = None
    super_scales: Any = None
    super_biases: Any = None
    shape: tuple[int, int] = field(metadata={"static": True})
    code: Code = field(metadata={"static": True})
    group_size: int = field(metadata={"static": True})
    layout: Layout = field(default=NEUTRAL, metadata={"static": True})

    @classmethod
    def described(
        cls,
        shape: tuple[int, int],
        code: Code,
        group_size: int,
        scale_dtype: DTypeLike,
        two_levels: bool = False,
    ) -> PackedWeight:
        """A neutral weight without memory. Unsigned codes come with biases."""
        rows, columns = shape
        groups = jax.ShapeDtypeStruct((rows, columns // group_size), jnp.int8 if two_levels else scale_dtype)
        supers = (
            jax.ShapeDtypeStruct((rows, columns // SUPER_GROUP_SIZE), scale_dtype) if two_levels else None
        )
        affine = code.kind == "unsigned"
        return cls(
            codes=jax.ShapeDtypeStruct((rows, word_count(columns, code.bits)), jnp.uint32),
            scales=groups,
            biases=groups if affine else None,
            super_scales=supers,
            super_biases=supers if affine else None,
            shape=shape,
            code=code,
            group_size=group_size,
        )

    @property
    def nbytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def neutral(self) -> PackedWeight:
        return self.layout.restore(self)

    def with_layout(self, layout: Layout) -> PackedWeight:
        return self if layout == self.layout else layout.arrange(self.neutral())

    def take(self, rows: jax.Array) -> PackedWeight:
        """The rows `[n]`, still packed."""
        return self.layout.take(self, rows)

    def unpack(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The dense `[out, in]` matrix, computed in float32."""
        weight = self.neutral()
        rows, columns = self.shape
        codes = unpack_bits(jnp.asarray(weight.codes), self.code.bits, columns)
        values = self.code.levels(codes).reshape(rows, columns // self.group_size, self.group_size)
        values *= _per_group(weight.scales, weight.super_scales)[..., None]
        if weight.biases is not None:
            values += _per_group(weight.biases, weight.super_biases)[..., None]
        return values.reshape(self.shape).astype(dtype)

    def check(self) -> None:
        """Raises ValueError unless the arrays of this neutral weight agree with its static fields."""
        rows, columns = self.shape
        two_levels = self.super_scales is not None
        for size in (self.group_size, SUPER_GROUP_SIZE if two_levels else 1):
            if size < 1 or columns % size:
                raise ValueError(f"groups of {size} do not divide a row of {columns}")
        if (self.super_biases is not None) != (two_levels and self.biases is not None):
            raise ValueError("scales and biases must have the same number of levels")
        per_group = (columns // self.group_size, jnp.int8 if two_levels else jnp.floating)
        per_super_group = (columns // SUPER_GROUP_SIZE, jnp.floating)
        expected: dict[str, tuple[int, Any]] = {
            "codes": (word_count(columns, self.code.bits), jnp.uint32),
            "scales": per_group,
            "biases": per_group,
            "super_scales": per_super_group,
            "super_biases": per_super_group,
        }
        for name, (width, dtype) in expected.items():
            leaf = getattr(self, name)
            if leaf is not None and (leaf.shape != (rows, width) or not jnp.issubdtype(leaf.dtype, dtype)):
                raise ValueError(
                    f"{name} should be {dtype.__name__} {[rows, width]}, not {leaf.dtype} {list(leaf.shape)}"
                )


def _per_group(values: jax.Array, multipliers: jax.Array | None) -> jax.Array:
    values = jnp.asarray(values, jnp.float32)
    if multipliers is None:
        return values
    groups = values.shape[1] // multipliers.shape[1]
    return values * jnp.repeat(jnp.asarray(multipliers, jnp.float32), groups, axis=1)
