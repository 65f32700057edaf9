"""Stored tensors that are cut, joined or reshaped as they are read."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.checkpoint import StoredTensor, Tensor
from jaxq.kernels.packed import PackedWeight
from jaxq.kernels.rows import join_rows, take_rows


def unpacked(tensor: StoredTensor) -> StoredTensor:
    """The tensor's values, for a layer that cannot take a packed weight."""
    if not isinstance(tensor.spec, PackedWeight):
        return tensor
    spec = jax.ShapeDtypeStruct(tensor.spec.shape, jnp.float32)
    return StoredTensor(spec, lambda: np.asarray(_unpack(tensor.read())), tensor.file)


def rearranged(tensor: StoredTensor, rearrange: Callable[[np.ndarray], np.ndarray]) -> StoredTensor:
    """The dense tensor, sliced or reshaped."""
    dense = unpacked(tensor)
    shape = rearrange(np.broadcast_to(False, dense.spec.shape)).shape
    spec = jax.ShapeDtypeStruct(shape, dense.spec.dtype)  # type: ignore[union-attr]
    return StoredTensor(spec, lambda: np.ascontiguousarray(rearrange(np.asarray(dense.read()))), tensor.file)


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
