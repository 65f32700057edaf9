"""The one quantized weight type: `level(code) * scale + bias`, in groups along each row."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq.kernels.weights.bits import WORD_BITS, unpack_bits, word_count
from jaxq.kernels.weights.codes import Code
from jaxq.kernels.weights.compact import COMPACT_FORMS
from jaxq.kernels.weights.rotation import Rotation

SUPER_GROUP_SIZE = 256

ScaleCode = Literal["e8m0", "e4m3"]
Scaling = Literal["float", "zero-point", "two-level", "e8m0", "e4m3"]

# The arrays that have a row for each of the matrix's, in the order of the tree's leaves.
ROW_ARRAYS = ("codes", "scales", "biases", "super_scales", "super_biases", "zeros")


@dataclass(frozen=True)
class Layout:
    """An order of a weight's arrays in memory. This one is device-neutral; each kernel subclasses it.

    A layout moves and pads values and never rounds them. Its methods can be jitted and differentiated.
    They are given untransformed weights, in which every array has a row for each of the matrix's.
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

    def nbytes(self, neutral: PackedWeight) -> int:
        """What the neutral weight would take in this layout, padding aside. Nothing is traced."""
        return neutral.nbytes


NEUTRAL = Layout()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PackedWeight:
    """A quantized `[out, in]` matrix. Its leaves are JAX or NumPy arrays, or descriptions of arrays.

    In the neutral layout, which checkpoints hold:

    - `codes` is uint32 `[out, word_count(in, bits)]`, each row one bit stream (`bits.py`);
    - `scales` and the optional `biases` are `[out, in / group_size]`, of any float type;
    - with two levels of scale (GGUF's K types) those two are int8, and are multiplied by `super_scales`
      and `super_biases`, floats of `[out, in / 256]`;
    - with a `scale_code` (MXFP4, NVFP4) `scales` are uint8 that hold 8-bit floats, and are multiplied by
      `super_scales`, floats of `[out, 1]`;
    - `zeros`, uint8 of the shape of `scales`, are subtracted from the levels, in place of biases.

    Those arrays are the stored matrix. In a transformed weight it multiplies `rotation(x[order])`, not `x`.
    `order` is an int32 permutation `[in]`.

    `compact` names a form of `compact.py`, and promises that the codes and the int8 scales and biases hold
    only what that form can. Whoever gives them other values must set it to None.
    """

    codes: Any
    scales: Any
    biases: Any = None
    super_scales: Any = None
    super_biases: Any = None
    zeros: Any = None
    order: Any = None
    shape: tuple[int, int] = field(metadata={"static": True})
    code: Code = field(metadata={"static": True})
    group_size: int = field(metadata={"static": True})
    layout: Layout = field(default=NEUTRAL, metadata={"static": True})
    scale_code: ScaleCode | None = field(default=None, metadata={"static": True})
    rotation: Rotation | None = field(default=None, metadata={"static": True})
    compact: str | None = field(default=None, metadata={"static": True})

    @classmethod
    def abstract(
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
        affine = code.is_unsigned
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

    @property
    def scaling(self) -> Scaling:
        """The form in which its scales are stored."""
        if self.scale_code:
            return self.scale_code
        if self.super_scales is not None:
            return "two-level"
        return "float" if self.zeros is None else "zero-point"

    @property
    def super_group_size(self) -> int:
        """The columns that share a super scale."""
        return self.shape[1] if self.scale_code else SUPER_GROUP_SIZE

    @property
    def has_one_group(self) -> bool:
        return self.group_size == self.shape[1] and self.super_scales is None

    @property
    def column_unit(self) -> int:
        """The fewest columns that can be cut from a row: whole words, and whole groups unless it has one."""
        if self.has_one_group:
            return WORD_BITS
        return math.lcm(WORD_BITS, self.group_size, SUPER_GROUP_SIZE if self.scaling == "two-level" else 1)

    @property
    def is_transformed(self) -> bool:
        return self.order is not None or self.rotation is not None

    def untransformed(self) -> PackedWeight:
        """The stored matrix alone, which multiplies what `transform_inputs` gives."""
        return dataclasses.replace(self, order=None, rotation=None) if self.is_transformed else self

    def not_compact(self) -> PackedWeight:
        """This neutral weight, without the promise."""
        return dataclasses.replace(self, compact=None)

    def neutral(self) -> PackedWeight:
        return self._with_transform(self.layout.restore(self.untransformed()))

    def with_layout(self, layout: Layout) -> PackedWeight:
        if layout == self.layout:
            return self
        return self._with_transform(layout.arrange(self.untransformed().neutral()))

    def take(self, rows: jax.Array) -> PackedWeight:
        """The rows `[n]`, still packed."""
        return self._with_transform(self.layout.take(self.untransformed(), rows))

    def unpack(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The dense `[out, in]` matrix that multiplies `x` itself, computed in float32."""
        weight = jax.tree.map(jnp.asarray, self.neutral())
        rows, columns = self.shape
        codes = unpack_bits(weight.codes, self.code.bits, columns)
        values = self.code.levels(codes).reshape(rows, columns // self.group_size, self.group_size)
        if weight.zeros is not None:
            values -= weight.zeros.astype(jnp.float32)[..., None]
        values *= weight.group_scales()[..., None]
        if weight.biases is not None:
            values += weight.group_biases()[..., None]
        return restore_columns(values.reshape(self.shape), self.order, self.rotation).astype(dtype)

    def group_scales(self) -> Any:
        """The float32 scales `[out, groups]` of a neutral weight, with NumPy or JAX as its arrays are."""
        scales = self.scales
        if self.scale_code == "e8m0":
            # The byte is a float32's exponent. Zero stands for 2 ** -127, which is subnormal.
            scales = (scales.astype(jnp.uint32) << 23).clip(min=1 << 22).view(jnp.float32)
        elif self.scale_code == "e4m3":
            scales = scales.view(jnp.float8_e4m3fn)
        return _per_group(scales, self.super_scales)

    def group_biases(self) -> Any:
        """As `group_scales`, for the biases or for those that the zeros amount to. None without either."""
        if self.zeros is not None:
            return -self.zeros.astype(jnp.float32) * self.group_scales()
        return None if self.biases is None else _per_group(self.biases, self.super_biases)

    def check(self) -> None:
        """Raises ValueError unless the arrays of this neutral weight agree with its static fields."""
        self._check_form()
        rows, columns = self.shape
        small = jnp.uint8 if self.scale_code else jnp.floating if self.super_scales is None else jnp.int8
        groups, super_groups = columns // self.group_size, columns // self.super_group_size
        expected: dict[str, tuple[tuple[int, ...], Any]] = {
            "codes": ((rows, word_count(columns, self.code.bits)), jnp.uint32),
            "scales": ((rows, groups), small),
            "biases": ((rows, groups), small),
            "super_scales": ((rows, super_groups), jnp.floating),
            "super_biases": ((rows, super_groups), jnp.floating),
            "zeros": ((rows, groups), jnp.uint8),
            "order": ((columns,), jnp.int32),
        }
        for name, (shape, dtype) in expected.items():
            leaf = getattr(self, name)
            if leaf is not None and (leaf.shape != shape or not jnp.issubdtype(leaf.dtype, dtype)):
                raise ValueError(
                    f"{name} should be {dtype.__name__} {list(shape)}, not {leaf.dtype} {list(leaf.shape)}"
                )

    def _check_form(self) -> None:
        columns, two_levels = self.shape[1], self.super_scales is not None
        for size in (self.group_size, self.super_group_size if two_levels else 1):
            if size < 1 or columns % size:
                raise ValueError(f"groups of {size} do not divide a row of {columns}")
        if (self.super_biases is not None) != (two_levels and self.biases is not None):
            raise ValueError("scales and biases must have the same number of levels")
        if self.scale_code not in (None, *get_args(ScaleCode)):
            raise ValueError(f"unknown scale code {self.scale_code!r}: choose from {get_args(ScaleCode)}")
        if self.scale_code and (not two_levels or self.biases is not None):
            raise ValueError(f"{self.scale_code} scales come with super scales, and without biases")
        if self.zeros is not None and (two_levels or self.biases is not None):
            raise ValueError("zeros come with one level of scale, and without biases")
        if self.rotation:
            self.rotation.check(columns)
        if self.compact and not self._fits(self.compact):
            raise ValueError(f"these codes and scales have no compact form {self.compact!r}")

    def _fits(self, compact: str) -> bool:
        form = COMPACT_FORMS.get(compact)
        if not form or form.bits != self.code.bits or self.shape[1] % WORD_BITS:
            return False
        if not form.scales:
            return self.scaling == "float"
        own = self.scaling, self.group_size, self.biases is None
        return own == ("two-level", form.group_size, form.biases is None)

    def _with_transform(self, stored: PackedWeight) -> PackedWeight:
        return dataclasses.replace(stored, order=self.order, rotation=self.rotation)


def transform_inputs(x: jax.Array, order: jax.Array | None, rotation: Rotation | None) -> jax.Array:
    """`x` `[..., in]` as the stored matrix of a transformed weight expects it."""
    if order is not None:
        x = jnp.take(x, order, axis=-1, mode="clip", unique_indices=True)
    return rotation.apply(x).astype(x.dtype) if rotation else x


def restore_columns(rows: jax.Array, order: jax.Array | None, rotation: Rotation | None) -> jax.Array:
    """Rows `[..., in]` of the stored matrix as those of the true one: the transpose of `transform_inputs`."""
    if rotation:
        rows = rotation.undo(rows)
    return rows if order is None else jnp.take(rows, jnp.argsort(order), axis=-1, mode="clip")


def _per_group(values: Any, multipliers: Any) -> Any:
    values = values.astype(jnp.float32)
    if multipliers is None:
        return values
    return values * multipliers.astype(jnp.float32).repeat(values.shape[1] // multipliers.shape[1], axis=1)
