"""How the logical axes of arrays lie on a mesh of devices, and running a kernel on each device."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

MESH_AXES = ("data", "sequence", "tensor")

# The one map from logical axes to the mesh's. An axis stays whole where it does not divide evenly.
# In strings each goes by its initial, and `.` is an axis that is always whole.
Axis = Literal["batch", "tokens", "heads", "mlp", "vocabulary"]
_MESH_AXIS: dict[Axis, str] = {
    "batch": "data",
    "tokens": "sequence",
    "heads": "tensor",
    "mlp": "tensor",
    "vocabulary": "tensor",
}
_BY_INITIAL = {axis[0]: mesh_axis for axis, mesh_axis in _MESH_AXIS.items()}


def mesh_axis(axis: Axis) -> str:
    return _MESH_AXIS[axis]


def devices_along(mesh: Mesh | AbstractMesh | None, axis: Axis) -> int:
    return mesh.shape.get(_MESH_AXIS[axis], 1) if mesh else 1


def mesh_of(*operands: Any) -> AbstractMesh | None:
    """The mesh that the operands lie on. None on one device, and so inside `on_each_device`."""
    arrays = jax.tree.leaves(operands)
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None or mesh.size == 1 or mesh.manual_axes else mesh


def partition(mesh: Mesh | AbstractMesh, axes: str, shape: Sequence[int]) -> P:
    """How an array lies on `mesh`. `axes` names its leading axes, as in `"bth"`."""
    names = map(_BY_INITIAL.get, axes)
    return P(
        *(name if _divides(mesh, name, size) else None for name, size in zip(names, shape, strict=False))
    )


def constrain(x: jax.Array, axes: str) -> jax.Array:
    """`x`, lying on its mesh as `axes` says."""
    if (mesh := mesh_of(x)) is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, partition(mesh, axes, x.shape)))


def on_each_device[T](function: Callable[..., T], operands: tuple[Any, ...], axes: Any, result: Any) -> T:
    """`function(*operands)`, on each device's part. XLA cannot divide a kernel, and would gather for it.

    `axes` and `result` are tree prefixes, whose strings name the leading axes of the arrays below them.
    """
    if (mesh := mesh_of(operands)) is None:
        return function(*operands)
    divided, arrays = dict(_BY_INITIAL), jax.tree.leaves(operands)
    for initials, array in zip(jax.tree.leaves(jax.tree.broadcast(axes, operands)), arrays, strict=True):
        for initial, size in zip(initials, array.shape, strict=False):
            if not _divides(mesh, divided.get(initial), size):
                divided.pop(initial, None)
    in_specs, out_specs = jax.tree.map(lambda initials: P(*map(divided.get, initials)), (axes, result))
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(
        *operands
    )


def _divides(mesh: Mesh | AbstractMesh, name: str | None, size: int) -> bool:
    return name in mesh.shape and size % mesh.shape[name] == 0
