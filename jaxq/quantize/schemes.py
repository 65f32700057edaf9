"""The named ways to round one matrix."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import StoredTensor, empty_rows
from jaxq.kernels.packed import PackedWeight
from jaxq.kernels.rounding import Rule, round_weight

# Rounding holds several float32 copies of its input, so a vocabulary's matrix goes a block at a time.
_BLOCK_WEIGHTS = 2**24


@dataclass(frozen=True)
class Scheme:
    """`group_sizes` are tried in order, and None is a whole row. A `scale_dtype` of None is the tensor's."""

    rule: Rule
    bits: int
    group_sizes: tuple[int | None, ...]
    scale_dtype: str | None

    def describe(self, tensor: jax.ShapeDtypeStruct | PackedWeight) -> PackedWeight | None:
        """The description of `tensor` once rounded, or None if no group size divides its rows."""
        for group_size in self.group_sizes:
            if group_size is None or tensor.shape[1] % group_size == 0:
                like = tensor.scales if isinstance(tensor, PackedWeight) else tensor
                is_float = jnp.issubdtype(like.dtype, jnp.floating) and like.dtype.itemsize > 1
                scale_dtype = self.scale_dtype or (like.dtype if is_float else "float16")
                return _described(tensor.shape, self.rule, self.bits, group_size, scale_dtype)
        return None

    def apply(self, name: str, tensor: StoredTensor) -> StoredTensor | None:
        """`tensor`, rounded when it is read. One that is already of this kind keeps its codes."""
        spec = self.describe(tensor.spec)
        if spec is None:
            return None
        convert = self._round
        if isinstance(tensor.spec, PackedWeight) and _kind(tensor.spec) == _kind(spec):
            # The formats with float16 scales hold no others, and training may have widened them.
            if self.scale_dtype != "float16" or tensor.spec.scales.dtype == np.float16:
                return tensor
            convert = _round_scales

        def read(*span: int) -> PackedWeight:
            rounded = convert(tensor.read_rows(*span) if span and tensor.read_rows else tensor.read(), spec)
            if not np.isfinite(rounded.scales).all():
                raise JaxqError(
                    f"{tensor.file}: {name} has values that are not finite, or too large to round"
                )
            return rounded

        return StoredTensor(spec, read, tensor.file, read if tensor.read_rows else None)

    def _round(self, stored: Any, spec: PackedWeight) -> PackedWeight:
        rows, columns = stored.shape
        rounded = empty_rows(spec, rows)
        block_rows = min(rows, max(1, _BLOCK_WEIGHTS // columns))
        for start in range(0, rows, block_rows):
            # The last block overlaps the one before, so that all share a compilation.
            first = min(start, rows - block_rows)
            block = slice(first, first + block_rows)
            dense = _unpack_rows(stored, np.r_[block]) if isinstance(stored, PackedWeight) else stored[block]
            part = round_weight(
                dense,
                rule=self.rule,
                bits=self.bits,
                group_size=spec.group_size,
                scale_dtype=spec.scales.dtype,
            )
            for whole, leaf in zip(jax.tree.leaves(rounded), jax.tree.leaves(part), strict=True):
                whole[block] = leaf
        return rounded


SCHEMES = {
    "int8": Scheme("symmetric", 8, (None,), "float32"),
    "fp8": Scheme("fp8", 8, (None,), "float32"),
    "fp8-fnuz": Scheme("fp8-fnuz", 8, (None,), "float32"),
    "int4": Scheme("affine", 4, (64, 32), None),
    "int3": Scheme("affine", 3, (64, 32), None),
    "int2": Scheme("affine", 2, (64, 32), None),
    "1bit": Scheme("sign", 1, (128, 64, 32), "float16"),
    "q8_0": Scheme("symmetric", 8, (32,), "float16"),
    "q4_0": Scheme("q4_0", 4, (32,), "float16"),
}


@cache
def _described(
    shape: tuple[int, ...], rule: Rule, bits: int, group_size: int | None, scale_dtype: DTypeLike
) -> PackedWeight:
    dense = jax.ShapeDtypeStruct(shape, jnp.float32)
    return round_weight.eval_shape(
        dense, rule=rule, bits=bits, group_size=group_size, scale_dtype=scale_dtype
    )


def _kind(weight: PackedWeight) -> tuple[object, ...]:
    return weight.code, weight.group_size, weight.scaling, weight.biases is None, weight.is_transformed


def _round_scales(stored: Any, spec: PackedWeight) -> PackedWeight:
    with np.errstate(over="ignore"):
        return replace(stored, scales=np.asarray(stored.scales).astype(spec.scales.dtype))


@jax.jit
def _unpack_rows(weight: PackedWeight, rows: jax.Array) -> jax.Array:
    return weight.take(rows).unpack()
