"""Named tensors into a module on the device, and back out."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq import progress
from jaxq.formats.checkpoint import StoredTensor
from jaxq.kernels.matmul import arrange
from jaxq.kernels.packed import PackedWeight
from jaxq.loading.memory import require_memory
from jaxq.loading.options import LoadOptions
from jaxq.models.layers import Attention, Embedding, Linear, packable_layers
from jaxq.models.parameters import assign, named_parameters


def quantized(
    module: nnx.Module, tensors: Mapping[str, StoredTensor], options: LoadOptions
) -> Mapping[str, StoredTensor]:
    """`tensors` as the options' recipe rounds them."""
    return options.recipe.apply(tensors, packable_layers(module)) if options.recipe else tensors


def fill(module: nnx.Module, tensors: Mapping[str, StoredTensor], options: LoadOptions, source: str) -> None:
    """Streams `tensors`, which have been checked against `module`, into it and onto the device."""
    sizes = {name: device_bytes(tensor.spec, options) for name, tensor in tensors.items()}
    require_memory(sum(sizes.values()), source, "choose a smaller model, or fewer bits with --quantize")
    configure(module, options)
    values = {}
    with progress.task("Loading", sum(sizes.values())) as advance:
        # The largest go first, while there is most room for their temporary copies.
        for name in sorted(tensors, key=sizes.__getitem__, reverse=True):
            values[name] = jax.block_until_ready(to_device(tensors[name].read(), options))
            advance(sizes[name])
    assign(module, values)


def configure(module: nnx.Module, options: LoadOptions) -> None:
    """Sets the precision of every layer's arithmetic."""
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, Linear | Embedding):
            layer.activations = options.activations
        elif isinstance(layer, Attention):
            layer.precision = options.attention


def to_device(value: Any, options: LoadOptions) -> jax.Array | PackedWeight:
    """A stored value in the form that the device computes with. `jax.eval_shape` gives its description."""
    if isinstance(value, PackedWeight):
        return arrange(value, options.activations)
    return jnp.asarray(value, _device_dtype(value, options))


def device_bytes(spec: jax.ShapeDtypeStruct | PackedWeight, options: LoadOptions) -> int:
    return (
        spec.nbytes if isinstance(spec, PackedWeight) else spec.size * _device_dtype(spec, options).itemsize
    )


def stored_tensors(module: nnx.Module, like: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The module's present weights, as a checkpoint holds them: in the types of `like` if that is exact."""
    tensors = {}
    for name, value in named_parameters(module).items():
        spec, original = _neutral.eval_shape(value), like[name].spec
        dense = not isinstance(value, PackedWeight) and not isinstance(original, PackedWeight)
        if dense and _fits(value, original.dtype):
            spec = original
        tensors[name] = StoredTensor(spec, partial(_to_host, value, spec), "the model")
    return tensors


def _device_dtype(dense: Any, options: LoadOptions) -> jnp.dtype:
    """Matrices take the type of the arithmetic. Norms and biases are small, and keep all their bits."""
    return options.compute_dtype if dense.ndim > 1 else jnp.dtype(dense.dtype)


def _to_host(value: Any, spec: Any) -> Any:
    return (
        jax.device_get(_neutral(value)) if isinstance(value, PackedWeight) else np.asarray(value, spec.dtype)
    )


def _fits(value: jax.Array, dtype: jnp.dtype) -> bool:
    # Not under one jit, where XLA may drop a cast to a narrower type and back.
    return value.dtype == dtype or bool((value.astype(dtype) == value).all())


@jax.jit
def _neutral(value: jax.Array | PackedWeight) -> jax.Array | PackedWeight:
    return value.neutral() if isinstance(value, PackedWeight) else value
