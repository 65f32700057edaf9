"""A checkpoint's separate tensors into a pipeline's stacked blocks, and back out."""

import dataclasses
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxq import progress
from jaxq.formats.checkpoint import Spec, StoredTensor
from jaxq.image.pipeline import Pipeline
from jaxq.kernels.packed import PackedWeight
from jaxq.models.parameters import assign, named_parameters
from jaxq.models.stacking import stack_blocks, stacked_names
from jaxq.runtime import placement
from jaxq.runtime.memory import require_memory
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.self_check import vet_kernels
from jaxq.runtime.weights import configure, stored_tensor

_HOST_MEMORY = "pinned_host"


def describe(pipeline: Pipeline, tensors: Mapping[str, StoredTensor], options: LoadOptions) -> None:
    """Gives the module its final form, with descriptions for arrays: enough to compile it."""
    module, how = pipeline.module, _placements(pipeline, tensors, options)
    # Encoders and decoders run once a picture, so rounding their attention would gain nothing.
    configure(module, dataclasses.replace(options, attention="float"))
    configure(getattr(module, pipeline.denoiser), options)
    assign(module, {name: placement.description(tensor.spec, *how[name]) for name, tensor in tensors.items()})
    stack_blocks(module)


def fill(pipeline: Pipeline, tensors: Mapping[str, StoredTensor], options: LoadOptions, source: str) -> None:
    """Streams `tensors` into the module. One stack at a time exists twice."""
    how = _placements(pipeline, tensors, options)
    sizes = {name: placement.device_bytes(tensor.spec, *how[name]) for name, tensor in tensors.items()}
    require_memory(sum(sizes.values()), source, "choose fewer bits with --quantize", options.mesh)
    vet_kernels(tensors, options)
    describe(pipeline, tensors, options)
    stacks, values = stacked_names(pipeline.module), {}
    members = {name: stacks.get(name, [name]) for name in named_parameters(pipeline.module)}
    with progress.task("Loading", sum(sizes.values())) as advance:

        def read(name: str) -> Any:
            value = jax.block_until_ready(placement.place(tensors[name], *how[name]))
            advance(sizes[name])
            return value

        # The largest go first, while there is most room for their second copy.
        for name in sorted(members, key=lambda name: -sum(sizes[member] for member in members[name])):
            values[name] = _stack(*map(read, members[name])) if name in stacks else read(name)
            jax.block_until_ready(values[name])
    assign(pipeline.module, values)


def stored_tensors(module: nnx.Module, like: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The module's present weights, unstacked, as a checkpoint holds them."""
    tensors, stacks = {}, stacked_names(module)
    for name, value in named_parameters(module).items():
        if name not in stacks:
            tensors[name] = stored_tensor(value, like[name].spec)
        for index, member in enumerate(stacks.get(name, ())):
            tensors[member] = _stored_member(value, index, like[member].spec)
    return tensors


def offload_text_encoders(pipeline: Pipeline, options: LoadOptions) -> None:
    """Moves them to host memory. On a mesh each host keeps its own shards."""
    for name in pipeline.text_encoders:
        encoder = getattr(pipeline.module, name)
        moved = (
            jax.tree.map(partial(_in_memory, _HOST_MEMORY), encoder)
            if options.mesh
            else jax.device_get(encoder)
        )
        setattr(pipeline.module, name, moved)


def recall_text_encoders(pipeline: Pipeline, options: LoadOptions) -> None:
    """Without a mesh they are NumPy's arrays, which jit itself lends to the device."""
    for name in pipeline.text_encoders if options.mesh else ():
        encoder = getattr(pipeline.module, name)
        setattr(pipeline.module, name, jax.tree.map(partial(_in_memory, "device"), encoder))


def _placements(
    pipeline: Pipeline, tensors: Mapping[str, StoredTensor], options: LoadOptions
) -> dict[str, tuple[LoadOptions, Any]]:
    """Each tensor's options and split. The module must not be stacked yet."""
    wide, splits = dataclasses.replace(options, dtype="float32"), placement.splits(pipeline.module, options)

    def is_kept(name: str) -> bool:
        is_dense = not isinstance(tensors[name].spec, PackedWeight)
        return is_dense and any(fnmatchcase(name, pattern) for pattern in pipeline.kept_in_float32)

    return {name: (wide if is_kept(name) else options, splits.get(name)) for name in tensors}


def _stored_member(stack: Any, index: int, original: Spec) -> StoredTensor:
    """It is cut from the stack again when it is read, or the whole model would exist twice."""

    def stored() -> StoredTensor:
        return stored_tensor(_member(stack, index), original)

    return dataclasses.replace(stored(), read=lambda: stored().read())


def _in_memory(kind: str, array: jax.Array) -> jax.Array:
    return jax.device_put(array, array.sharding.with_memory_kind(kind))


@jax.jit
def _stack(*values: Any) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *values)


@jax.jit
def _member(stack: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], stack)
