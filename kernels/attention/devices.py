"""Running a kernel on each device of a mesh. XLA cannot divide a kernel, and would gather its operands."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

# The mesh axis that divides each dimension, where it can do so evenly.
_MESH_AXES = {"b": "data", "h": "tensor"}


def on_each_device[T](
    function: Callable[..., T], operands: tuple[Any, ...], dimensions: tuple[Any, ...], result: Any
) -> T:
    """`function(*operands)`, with batches and heads divided over the operands' mesh, if they have one.

    `dimensions` and `result` are tree prefixes. Their strings name the leading dimensions of the arrays
    below them: `b` for the batch, `h` for heads and `.` for one that stays whole.
    """
    arrays = jax.tree.leaves(operands)
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh.size == 1 or mesh.manual_axes:
        return function(*operands)
    axes = {letter: axis for letter, axis in _MESH_AXES.items() if axis in mesh.shape}
    for letters, array in zip(jax.tree.leaves(jax.tree.broadcast(dimensions, operands)), arrays, strict=True):
        for letter, size in zip(letters, array.shape, strict=False):
            if letter in axes and size % mesh.shape[axes[letter]]:
                del axes[letter]
    in_specs, out_specs = jax.tree.map(lambda letters: P(*map(axes.get, letters)), (dimensions, result))
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(
        *operands
    )
