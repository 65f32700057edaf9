"""The named schemes, each of which rounds one matrix to the nearest levels (RTN), with no data."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Spec, StoredTensor, empty_rows
from jaxq.formats.tensors.views import dense_blocks
from jaxq.kernels.weights.codes import E2M1, Code
from jaxq.kernels.weights.packed import SUPER_GROUP_SIZE, PackedWeight, ScaleCode
from jaxq.kernels.weights.rounding import Rule, round_weight
from jaxq.kernels.weights.rows import take_rows
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES, WeightType
from jaxq.quantize.grid import TERNARY
from jaxq.quantize.search import round_by_search

# At two bits and fewer, ordinary weights move by over a third of their size. `int4` moves them by this.
_ON_GRID_ERROR = 0.1


@dataclass(frozen=True)
class Scheme:
    """`group_sizes` are tried in order, and None is a whole row. A `scale_dtype` of None is the tensor's.

    Without a `rule`, each group's range is searched for. The `fallback` takes rows that this cannot divide.
    One that is `only_on_grid` refuses weights that were not made for its few levels.
    """

    code: Code
    group_sizes: tuple[int | None, ...]
    scale_dtype: str | None
    rule: Rule | None = None
    two_levels: bool = False
    fallback: "Scheme | None" = None
    only_on_grid: bool = False
    scale_code: ScaleCode | None = None

    @property
    def bits(self) -> int:
        return self.code.bits

    def describe(self, tensor: Spec) -> PackedWeight | None:
        """The description of `tensor` once rounded, or None if no group size divides its rows."""
        columns = tensor.shape[1]
        if self.two_levels and columns % SUPER_GROUP_SIZE:
            return self.fallback.describe(tensor) if self.fallback else None
        for group_size in self.group_sizes:
            if group_size is not None and columns % group_size:
                continue
            if self.scale_code:
                return WeightType(self.code, group_size, "float32", self.scale_code).describe(tensor.shape)
            scale_dtype = self.with_scales_of(tensor).scale_dtype
            return _described(tensor.shape, self.code, group_size or columns, scale_dtype, self.two_levels)
        return None

    def with_scales_of(self, tensor: Spec) -> "Scheme":
        """This scheme, with the type of scales that it would give `tensor`."""
        like = tensor.scales if isinstance(tensor, PackedWeight) else tensor
        is_float = jnp.issubdtype(like.dtype, jnp.floating) and like.dtype.itemsize > 1
        return replace(self, scale_dtype=self.scale_dtype or (like.dtype.name if is_float else "float16"))

    def apply(self, name: str, tensor: StoredTensor) -> StoredTensor | None:
        """`tensor`, rounded when it is read. One that is already of this kind keeps its codes."""
        spec = self.describe(tensor.spec)
        if spec is None:
            return None
        if self.fallback and spec.super_scales is None:
            return self.fallback.apply(name, tensor)
        convert = self._round
        takes_any_scale = self.rule != "fp8-unscaled"
        if takes_any_scale and isinstance(tensor.spec, PackedWeight) and _kind(tensor.spec) == _kind(spec):
            spec = replace(spec, compact=tensor.spec.compact)
            # The formats with float16 scales hold no others, and training may have widened them.
            if self.scale_dtype != "float16" or tensor.spec == spec:
                return tensor
            convert = _round_scales

        def read(*span: int) -> PackedWeight:
            stored = tensor.read_rows(*span) if span and tensor.read_rows else tensor.read()
            rounded = convert(stored, spec)
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(replace(rounded, codes=None))):
                raise JaxqError(
                    f"{tensor.file}: {name} has values that are not finite, or too large to round"
                )
            if self.only_on_grid and (error := relative_error(rounded, stored)) > _ON_GRID_ERROR:
                raise JaxqError(
                    f"{tensor.file}: so few bits would move {name} by {error:.0%} and leave the model making "
                    "noise: learn them with `jaxq calibrate`, or use --quantize int4. For weights that were "
                    "trained at such a width, name theirs: 1bit, ternary or int2"
                )
            return rounded

        return StoredTensor(spec, read, tensor.file, read if tensor.read_rows else None)

    def _round(self, stored: Any, spec: PackedWeight) -> PackedWeight:
        rounded = empty_rows(spec, stored.shape[0])
        for block, dense in dense_blocks(stored):
            part = self._round_block(dense, take_rows(spec, block))
            for whole, leaf in zip(jax.tree.leaves(rounded), jax.tree.leaves(part), strict=True):
                whole[block] = leaf
        return rounded

    def _round_block(self, dense: Any, spec: PackedWeight) -> PackedWeight:
        if self.rule is None:
            return round_by_search(dense, spec)
        return round_weight(
            dense, rule=self.rule, bits=self.bits, group_size=spec.group_size, scale_dtype=spec.scales.dtype
        )


def _gguf(name: str, rule: Rule | None = None, fallback: Scheme | None = None) -> Scheme:
    kind = WEIGHT_TYPES[name]
    return Scheme(kind.code, (kind.group_size,), "float16", rule, kind.scaling == "two-level", fallback)


SCHEMES = {
    "int8": Scheme(Code("centered", 8), (None,), "float32", "symmetric"),
    "fp8": Scheme(Code("float8_e4m3fn", 8), (None,), "float32", "fp8"),
    "fp8-unscaled": Scheme(Code("float8_e4m3fn", 8), (None,), "float32", "fp8-unscaled"),
    "fp8-fnuz": Scheme(Code("float8_e4m3fnuz", 8), (None,), "float32", "fp8-fnuz"),
    **{f"int{bits}": Scheme(Code("unsigned", bits), (64, 32), None, "affine") for bits in (6, 5, 4, 3, 2)},
    "ternary": Scheme(TERNARY, (128, 64, 32), "float16"),
    "1bit": Scheme(Code("sign", 1), (128, 64, 32), "float16", "sign"),
    "q8_0": _gguf("q8_0", "symmetric"),
    "q4_0": _gguf("q4_0", "q4_0"),
    **{name: _gguf(name) for name in ("q5_1", "q5_0", "iq4_nl")},
}
# The fallbacks are llama.cpp's own.
_FALLBACKS = {
    "q6_k": "q8_0",
    "q5_k": "q5_1",
    "q4_k": "q5_0",
    "iq4_xs": "iq4_nl",
    "q3_k": "q4_0",
    "q2_k": "q4_0",
}
SCHEMES |= {name: _gguf(name, fallback=SCHEMES[fallback]) for name, fallback in _FALLBACKS.items()}
# The names are compressed-tensors'. Its runtimes hold scales in the model's type, which is mostly bfloat16.
SCHEMES |= {
    "w8a16": Scheme(Code("centered", 8), (128, 64, 32), "bfloat16"),
    "w4a16": Scheme(Code("centered", 4), (128, 64, 32), "bfloat16"),
    "nvfp4": Scheme(E2M1, (16,), "float32", scale_code="e4m3"),
}
# These unpack a weight, where the others pack it.
FLOAT_SCHEMES = {"bf16": "bfloat16", "f16": "float16"}

_described = cache(PackedWeight.abstract)


def scheme_like(weight: PackedWeight) -> Scheme | None:
    """The one that rounds to this weight's own type, if jaxq writes that."""
    for scheme in SCHEMES.values():
        if (scheme.code, scheme.two_levels) == (weight.code, weight.scaling == "two-level"):
            own = scheme
            if not scheme.two_levels:
                own = replace(own, group_sizes=(weight.group_size,), scale_dtype=None).with_scales_of(weight)
            if own.describe(weight) == weight.not_compact():
                return own
    return None


def in_floats(name: str, tensor: StoredTensor, scheme: str) -> StoredTensor:
    """`tensor`, packed or dense, in one of the `FLOAT_SCHEMES` when it is read."""
    spec = jax.ShapeDtypeStruct(tensor.spec.shape, jnp.dtype(FLOAT_SCHEMES[scheme]))
    if not isinstance(tensor.spec, PackedWeight) and tensor.spec.dtype == spec.dtype:
        return tensor

    def read(*span: int) -> np.ndarray:
        stored = tensor.read_rows(*span) if span and tensor.read_rows else tensor.read()
        floats = np.empty(stored.shape, spec.dtype)
        for block, dense in dense_blocks(stored):
            with np.errstate(over="ignore"):
                floats[block] = np.asarray(dense)
        if scheme == "f16" and np.isinf(floats).any():
            raise JaxqError(f"{tensor.file}: {name} has values too large for f16: use bf16")
        return floats

    return StoredTensor(spec, read, tensor.file, read if tensor.read_rows else None)


def relative_error(rounded: PackedWeight, stored: Any) -> float:
    """The norm of their difference, over that of `stored`."""
    lost = whole = 0.0
    for (_, near), (_, exact) in zip(dense_blocks(rounded), dense_blocks(stored), strict=True):
        exact = np.asarray(exact, np.float32)
        lost += float(np.square(np.asarray(near) - exact).sum())
        whole += float(np.square(exact).sum())
    return math.sqrt(lost / whole) if whole else 0.0


def _kind(weight: PackedWeight) -> tuple[object, ...]:
    return weight.code, weight.group_size, weight.scaling, weight.biases is None, weight.is_transformed


def _round_scales(stored: Any, spec: PackedWeight) -> PackedWeight:
    with np.errstate(over="ignore"):
        return jax.tree.map(lambda leaf, like: np.asarray(leaf).astype(like.dtype, copy=False), stored, spec)
