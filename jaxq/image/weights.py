"""A checkpoint's separate tensors into a pipeline's stacked blocks, and back out."""

import dataclasses
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq import progress
from jaxq.formats.checkpoint import StoredTensor
from jaxq.image.pipeline import Pipeline
from jaxq.kernels.packed import PackedWeight
from jaxq.loading.memory import require_memory
from jaxq.loading.options import LoadOptions
from jaxq.loading.self_check import vet_kernels
from jaxq.loading.weights import configure, device_bytes, to_device
from jaxq.models.blocks import stack_blocks, stacked_names
from jaxq.models.parameters import assign, named_parameters


def describe(pipeline: Pipeline, tensors: Mapping[str, StoredTensor], options: LoadOptions) -> None:
    """Gives the module its final form, with descriptions for arrays: enough to compile it."""

    @cache
    def on_device(spec: Any, options: LoadOptions) -> Any:
        return jax.eval_shape(partial(to_device, options=options), spec)

    module = pipeline.module
    # Encoders and decoders run once a picture, so rounding their attention would gain nothing.
    configure(module, dataclasses.replace(options, attention="float"))
    configure(getattr(module, pipeline.denoiser), options)
    own = _options_by_tensor(pipeline, tensors, options)
    assign(module, {name: on_device(tensor.spec, own[name]) for name, tensor in tensors.items()})
    stack_blocks(module)


def fill(pipeline: Pipeline, tensors: Mapping[str, StoredTensor], options: LoadOptions, source: str) -> None:
    """Streams `tensors` into the described module. One stack at a time exists twice."""
    own = _options_by_tensor(pipeline, tensors, options)
    stacks = stacked_names(pipeline.module)
    members = {name: stacks.get(name, [name]) for name in named_parameters(pipeline.module)}
    sizes = {name: device_bytes(tensor.spec, own[name]) for name, tensor in tensors.items()}
    require_memory(sum(sizes.values()), source, "choose fewer bits with --quantize")
    vet_kernels(tensors, options)
    values = {}
    with progress.task("Loading", sum(sizes.values())) as advance:

        def read(name: str) -> Any:
            value = jax.block_until_ready(to_device(tensors[name].read(), own[name]))
            advance(sizes[name])
            return value

        # The largest go first, while there is most room for their second copy.
        for name in sorted(members, key=lambda name: -sum(sizes[member] for member in members[name])):
            values[name] = _stack(*map(read, members[name])) if name in stacks else read(name)
            jax.block_until_ready(values[name])
    assign(pipeline.module, values)


def stored_tensors(module: nnx.Module, like: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The module's present weights, unstacked and in the neutral layout: in the types of `like` if exact."""
    tensors, stacks = {}, stacked_names(module)
    for name, value in named_parameters(module).items():
        indices = {member: i for i, member in enumerate(stacks[name])} if name in stacks else {name: None}
        spec = _neutral_item.eval_shape(value, 0 if name in stacks else None)
        for member, index in indices.items():
            read = partial(_to_host, value, index)
            tensors[member] = _narrowed(StoredTensor(spec, read, "the model"), like[member].spec)
    return tensors


def offload_to_host(module: nnx.Module, network: str) -> None:
    """The network's arrays become NumPy's, which jit lends to the device for the length of a call."""
    setattr(module, network, jax.device_get(getattr(module, network)))


def _narrowed(tensor: StoredTensor, original: Any) -> StoredTensor:
    """Loading widens dense weights to the type of the arithmetic. That is undone if no bit is lost."""
    if isinstance(tensor.spec, PackedWeight) or isinstance(original, PackedWeight):
        return tensor

    def read() -> np.ndarray:
        return np.asarray(tensor.read(), original.dtype)

    is_exact = tensor.spec.dtype == original.dtype or np.array_equal(read(), np.asarray(tensor.read()))
    return StoredTensor(original, read, tensor.file) if is_exact else tensor


def _options_by_tensor(
    pipeline: Pipeline, tensors: Mapping[str, StoredTensor], options: LoadOptions
) -> dict[str, LoadOptions]:
    wide = dataclasses.replace(options, dtype="float32")

    def is_kept(name: str) -> bool:
        is_dense = not isinstance(tensors[name].spec, PackedWeight)
        return is_dense and any(fnmatchcase(name, pattern) for pattern in pipeline.kept_in_float32)

    return {name: wide if is_kept(name) else options for name in tensors}


@jax.jit
def _stack(*values: Any) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *values)


@jax.jit
def _neutral_item(value: Any, index: int | None) -> Any:
    item = value if index is None else jax.tree.map(lambda leaf: leaf[index], value)
    return item.neutral() if isinstance(item, PackedWeight) else item


def _to_host(value: Any, index: int | None) -> Any:
    return jax.device_get(_neutral_item(value, index))
