"""Moves a stored tensor onto the devices, in the form that they compute with, and back."""

import dataclasses
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxq.formats.checkpoint import Spec, StoredTensor
from jaxq.kernels.backends.mesh import devices_along, mesh_axis
from jaxq.kernels.matmul import arrange, arranged_bytes
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.rows import take_rows
from jaxq.kernels.weights.split import Split, SplitWeight, divide
from jaxq.models.layers.basic import Embedding, ExpertLinear, Linear
from jaxq.models.parameters import joined_name, named_modules
from jaxq.runtime.options import LoadOptions


def splits(module: nnx.Module, options: LoadOptions) -> dict[str, Split]:
    """How the matrices are divided, by their layers' logical axes. The others are whole on each device."""
    found = {}
    for name, layer in named_modules(module):
        if options.mesh and isinstance(layer, Linear | Embedding):
            split = _split_of(layer, options.mesh)
            if split.count > 1:
                found[joined_name(name, "weight")] = split
    return found


def _split_of(layer: Linear | Embedding, mesh: Mesh) -> Split:
    split = Split("out", mesh, None)
    for dimension, axis in layer.axes:
        if devices_along(mesh, axis) > 1:
            split = Split(dimension, mesh, mesh_axis(axis), layer.sections)
    if not isinstance(layer, ExpertLinear):
        return split
    expert_axis = mesh_axis("experts") if devices_along(mesh, "experts") > 1 else None
    return dataclasses.replace(split, experts=layer.experts, expert_axis=expert_axis)


def place(tensor: StoredTensor, options: LoadOptions, split: Split | None = None) -> Any:
    if split is None:
        return to_device(tensor.read(), options)
    read_rows = tensor.read_rows or partial(_rows_of, cache(tensor.read))
    return _arranged(divide(tensor.spec, read_rows, split), options)


def to_device(value: Any, options: LoadOptions) -> Any:
    """Copies a stored value, whole, to each device."""
    if options.mesh:
        # `device_put` would first compare the hosts' values, by gathering them.
        whole = NamedSharding(options.mesh, P())
        value = jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, whole, lambda _: np.asarray(a)), value
        )
    return _computable(value, options)


@cache
def description(spec: Spec, options: LoadOptions, split: Split | None = None) -> Any:
    """Describes the result of `place`, and takes no memory. On a mesh its leaves carry their shardings."""
    if split is None:
        described = jax.eval_shape(partial(_computable, options=options), spec)
        return with_sharding(described, NamedSharding(options.mesh, P()) if options.mesh else None)
    part = description(split.describe(spec), options)
    parts = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((split.count, *leaf.shape), leaf.dtype), part)
    order = spec.order if isinstance(spec, PackedWeight) else None
    order = with_sharding(order, NamedSharding(split.mesh, P()))
    return SplitWeight(with_sharding(parts, split.sharding), spec, split, order)


def with_sharding(described: Any, sharding: NamedSharding | None) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), described)


def bytes_per_device(tree: Any) -> int:
    """The bytes that a tree of arrays, or of their descriptions, takes on each device."""
    return sum(
        int(np.prod(leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape))
        * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def device_bytes(spec: Spec, options: LoadOptions, split: Split | None = None) -> int:
    """A tensor's bytes on each device, without a kernel's padding. Unlike `description`, it is not traced."""
    spec = split.describe(spec) if split else spec
    if isinstance(spec, PackedWeight):
        return arranged_bytes(spec, options.activations)
    return spec.size * _device_dtype(spec, options).itemsize


@jax.jit
def neutral(value: Any) -> jax.Array | PackedWeight:
    """Converts a placed value back to a checkpoint's layout, whole on each device."""
    return value.neutral() if isinstance(value, PackedWeight | SplitWeight) else value


def _computable(value: Any, options: LoadOptions) -> jax.Array | PackedWeight:
    if isinstance(value, PackedWeight):
        return arrange(value, options.activations)
    return jnp.asarray(value, _device_dtype(value, options))


@partial(jax.jit, static_argnums=1)
def _arranged(weight: SplitWeight, options: LoadOptions) -> SplitWeight:
    parts = weight.split.each_part(partial(_computable, options=options), weight.parts)
    return dataclasses.replace(weight, parts=parts)


def _device_dtype(dense: Any, options: LoadOptions) -> jnp.dtype:
    """Matrices take the type of the arithmetic. Norms and biases are small, and keep all their bits."""
    return options.compute_dtype if dense.ndim > 1 else jnp.dtype(dense.dtype)


def _rows_of(read: Any, start: int, stop: int) -> Any:
    return take_rows(read(), slice(start, stop))
