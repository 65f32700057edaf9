"""Named tensors into a module on the device, and back out."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxq import progress
from jaxq.formats.checkpoint import Spec, StoredTensor
from jaxq.kernels.packed import PackedWeight
from jaxq.models.layers import Attention, Embedding, Linear, packable_layers
from jaxq.models.parameters import assign, named_parameters
from jaxq.runtime.memory import require_memory
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.placement import description, device_bytes, neutral, place, splits, with_sharding


def quantized(
    module: nnx.Module, tensors: Mapping[str, StoredTensor], options: LoadOptions
) -> Mapping[str, StoredTensor]:
    """`tensors` as the options' recipe rounds them."""
    return options.recipe.apply(tensors, packable_layers(module)) if options.recipe else tensors


def fill(module: nnx.Module, tensors: Mapping[str, StoredTensor], options: LoadOptions, source: str) -> None:
    """Streams `tensors`, which have been checked against `module`, into it and onto the devices."""
    divided = splits(module, options)
    sizes = {name: device_bytes(tensor.spec, options, divided.get(name)) for name, tensor in tensors.items()}
    remedy = "choose a smaller model, or fewer bits with --quantize"
    require_memory(sum(sizes.values()), source, remedy, options.mesh)
    configure(module, options)
    values = {}
    with progress.task("Loading", sum(sizes.values())) as advance:
        # The largest go first, while there is most room for their temporary copies.
        for name in sorted(tensors, key=sizes.__getitem__, reverse=True):
            values[name] = jax.block_until_ready(place(tensors[name], options, divided.get(name)))
            advance(sizes[name])
    assign(module, values)


def describe(module: nnx.Module, tensors: Mapping[str, StoredTensor], options: LoadOptions) -> None:
    """What `fill` does, with descriptions for arrays: enough to compile the module."""
    divided = splits(module, options)
    configure(module, options)
    assign(module, {name: description(t.spec, options, divided.get(name)) for name, t in tensors.items()})


def configure(module: nnx.Module, options: LoadOptions) -> None:
    """Sets the precision of every layer's arithmetic."""
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, Linear | Embedding):
            layer.activations = options.activations
        elif isinstance(layer, Attention):
            layer.precision = options.attention


def stored_tensors(module: nnx.Module, like: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The module's present weights, as a checkpoint holds them."""
    return {name: stored_tensor(value, like[name].spec) for name, value in named_parameters(module).items()}


def stored_tensor(value: Any, original: Spec) -> StoredTensor:
    """Loading widens dense weights to the type of the arithmetic. That is undone if no bit is lost."""
    spec = with_sharding(neutral.eval_shape(value), None)
    if not isinstance(spec, PackedWeight) and not isinstance(original, PackedWeight):
        [array] = jax.tree.leaves(value)
        # Not under one jit, where XLA may drop a cast to a narrower type and back.
        if array.dtype == original.dtype or (array.astype(original.dtype) == array).all():
            spec = original
    return StoredTensor(spec, partial(_to_host, value, spec), "the model")


def _to_host(value: Any, spec: Spec) -> Any:
    return jax.tree.map(lambda leaf, like: np.asarray(leaf, like.dtype), neutral(value), spec)
