"""A stored tensor whose layer rotates its input, as GGUF and MLX both describe one."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.checkpoint import Spec, StoredTensor, Tensor
from jaxq.kernels.packed import PackedWeight
from jaxq.kernels.rotation import Rotation


def rotated(name: str, tensor: StoredTensor, block: int, signs: ArrayLike | None) -> StoredTensor:
    """A packed weight keeps the rotation, for its kernel's input. A dense one is turned back, in float32."""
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
