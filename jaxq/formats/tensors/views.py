"""Stored tensors that are cut, joined, reshaped or given a rotation as they are read."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.checkpoint import Spec, StoredTensor, Tensor
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.rotation import Rotation
from jaxq.kernels.weights.rows import join_rows, take_rows

_BLOCK_WEIGHTS = 2**24


def dense_blocks(matrix: Tensor) -> Iterator[tuple[slice, Any]]:
    """Yields a matrix as dense blocks of rows, since float32 copies of a whole embedding may not fit.

    The last block overlaps the one before it, so that all have one shape and compile once.
    """
    rows, columns = matrix.shape
    block_rows = min(rows, max(1, _BLOCK_WEIGHTS // columns))
    for start in range(0, rows, block_rows):
        first = min(start, rows - block_rows)
        block = slice(first, first + block_rows)
        yield block, _unpack_rows(matrix, np.r_[block]) if isinstance(matrix, PackedWeight) else matrix[block]


@jax.jit
def _unpack_rows(weight: PackedWeight, rows: jax.Array) -> jax.Array:
    return weight.take(rows).unpack()


def rotated(name: str, tensor: StoredTensor, block: int, signs: ArrayLike | None) -> StoredTensor:
    """Marks a packed weight with the rotation of its input. A dense weight is rotated back, in float32."""
    try:
        rotation = Rotation.of(block, signs)
        rotation.check(tensor.spec.shape[-1])
    except ValueError as error:
        raise JaxqError(f"{tensor.file}: tensor {brief(name)}: {error}") from None

    def read(stored: Callable[..., Tensor], *rows: int) -> Tensor:
        if isinstance(values := stored(*rows), PackedWeight):
            return dataclasses.replace(values, rotation=rotation)
        return np.asarray(rotation.undo(jnp.asarray(values)))

    spec: Spec
    if isinstance(tensor.spec, PackedWeight):
        spec = dataclasses.replace(tensor.spec, rotation=rotation)
    else:
        spec = jax.ShapeDtypeStruct(tensor.spec.shape, np.float32)
    read_rows = partial(read, tensor.read_rows) if tensor.read_rows else None
    return StoredTensor(spec, partial(read, tensor.read), tensor.file, read_rows)


def unpacked(tensor: StoredTensor) -> StoredTensor:
    """Dequantizes a packed tensor to float32 when it is read. A dense one keeps its type."""
    if not isinstance(tensor.spec, PackedWeight):
        return tensor
    spec = jax.ShapeDtypeStruct(tensor.spec.shape, jnp.float32)
    return StoredTensor(spec, lambda: np.asarray(_unpack(tensor.read())), tensor.file)


def unpacked_unless(
    tensors: Mapping[str, StoredTensor], can_hold: Callable[[PackedWeight], bool]
) -> dict[str, StoredTensor]:
    """For writing: the packed tensors that a format cannot hold become floats."""

    def stays(tensor: StoredTensor) -> bool:
        if not isinstance(tensor.spec, PackedWeight):
            return True
        return can_hold(jax.tree.map(np.asarray, tensor.read().neutral()))  # type: ignore[union-attr]

    return {name: tensor if stays(tensor) else unpacked(tensor) for name, tensor in tensors.items()}


def changed(
    tensor: StoredTensor, shape: Sequence[int], change: Callable[[Any], Any], dtype: Any = None
) -> StoredTensor:
    """A dense tensor to which `change` is applied when it is read. The result has this shape and type."""
    assert not isinstance(tensor.spec, PackedWeight)
    spec = jax.ShapeDtypeStruct(tuple(shape), dtype or tensor.spec.dtype)
    return StoredTensor(spec, lambda: change(tensor.read()), tensor.file)


def cast(tensor: StoredTensor, dtype: DTypeLike) -> StoredTensor:
    return changed(tensor, tensor.spec.shape, lambda values: values.astype(dtype), dtype)


def in_float32(tensor: StoredTensor) -> StoredTensor:
    """The tensor's values in float32, whether it is packed or dense."""
    return unpacked(tensor) if isinstance(tensor.spec, PackedWeight) else cast(tensor, np.float32)


def transposed(tensor: StoredTensor) -> StoredTensor:
    """A dense tensor with its last two axes swapped. One with fewer stays as it is."""
    return tensor if len(tensor.spec.shape) < 2 else rearranged(tensor, lambda values: values.mT)


def rearranged(tensor: StoredTensor, rearrange: Callable[[np.ndarray], np.ndarray]) -> StoredTensor:
    """The dense tensor, sliced or reshaped."""
    dense = unpacked(tensor)
    shape = rearrange(np.broadcast_to(False, dense.spec.shape)).shape
    return changed(dense, shape, lambda values: np.ascontiguousarray(rearrange(np.asarray(values))))


def row_spans(tensor: StoredTensor, spans: Sequence[range]) -> StoredTensor:
    """These runs of the tensor's rows, one after the other. Packed rows stay packed."""
    if list(spans) == [range(tensor.spec.shape[0])]:
        return tensor
    return joined_rows([_span(tensor, span) for span in spans])


def joined_rows(tensors: Sequence[StoredTensor]) -> StoredTensor:
    """Tensors of one type and width, one below the other."""
    if len(tensors) == 1:
        return tensors[0]
    spec = join_rows([tensor.spec for tensor in tensors])
    return StoredTensor(spec, lambda: join_rows([tensor.read() for tensor in tensors]), tensors[0].file)


def _span(tensor: StoredTensor, span: range) -> StoredTensor:
    rows = slice(span.start, span.stop)

    def read() -> Tensor:
        return tensor.read_rows(span.start, span.stop) if tensor.read_rows else take_rows(tensor.read(), rows)

    return StoredTensor(take_rows(tensor.spec, rows), read, tensor.file)


_unpack = jax.jit(PackedWeight.unpack)
