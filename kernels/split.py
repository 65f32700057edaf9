"""A packed weight divided among devices, each part laid out for the kernel on its own."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxq.kernels.bits import WORD_BITS
from jaxq.kernels.packed import SUPER_GROUP_SIZE, PackedWeight

Dimension = Literal["out", "in"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplitWeight:
    """`parts` has one part's shape, and its arrays have a leading axis that lies along the mesh's `axis`."""

    parts: PackedWeight
    shape: tuple[int, int] = field(metadata={"static": True})
    dimension: Dimension = field(metadata={"static": True})
    mesh: Mesh = field(metadata={"static": True})
    axis: str = field(metadata={"static": True})

    def multiply(self, x: jax.Array, multiply: Callable[[jax.Array, PackedWeight], jax.Array]) -> jax.Array:
        """`[tokens, in]` to `[tokens, out]`, with `multiply` run on each device's part."""
        by_rows = self.dimension == "out"

        def on_device(x: jax.Array, parts: PackedWeight) -> jax.Array:
            product = multiply(x, jax.tree.map(lambda leaf: leaf[0], parts))
            return product if by_rows else jax.lax.psum(product, self.axis)

        if not by_rows:
            x = _padded(x, 1, self.parts.shape[1] * self.mesh.shape[self.axis])
        whole, divided = P(), P(None, self.axis)
        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(whole if by_rows else divided, P(self.axis)),
            out_specs=divided if by_rows else whole,
            check_vma=False,
        )(x, self.parts)[:, : self.shape[0]]


def split_weight(
    weight: PackedWeight,
    mesh: Mesh,
    axis: str,
    dimension: Dimension,
    arrange: Callable[[PackedWeight], PackedWeight],
) -> SplitWeight:
    """Divides `weight` on the boundaries of groups and words. Zero scales fill up the last part."""
    weight, count = weight.neutral(), mesh.shape[axis]
    divide = _divide_rows if dimension == "out" else _divide_columns
    parts = jax.device_put(jax.vmap(arrange)(divide(weight, count)), NamedSharding(mesh, P(axis)))
    return SplitWeight(parts, weight.shape, dimension, mesh, axis)


def _divide_rows(weight: PackedWeight, count: int) -> PackedWeight:
    rows = -(-weight.shape[0] // count)
    parts = jax.tree.map(lambda leaf: _padded(leaf, 0, count * rows).reshape(count, rows, -1), weight)
    return dataclasses.replace(parts, shape=(rows, weight.shape[1]))


def _divide_columns(weight: PackedWeight, count: int) -> PackedWeight:
    rows, columns = weight.shape
    one_group = weight.group_size == columns and weight.super_scales is None
    group_size = 1 if one_group else weight.group_size
    unit = math.lcm(WORD_BITS, group_size, 1 if weight.super_scales is None else SUPER_GROUP_SIZE)
    width = -(-columns // (count * unit)) * unit

    def divide(leaf: jax.Array | None, part_width: int) -> jax.Array | None:
        if leaf is None:
            return None
        return _padded(leaf, 1, count * part_width).reshape(rows, count, part_width).swapaxes(0, 1)

    def divide_groups(leaf: jax.Array | None) -> jax.Array | None:
        if one_group and leaf is not None:
            return jnp.broadcast_to(leaf, (count, rows, 1))
        return divide(leaf, width // group_size)

    return PackedWeight(
        codes=divide(weight.codes, width * weight.code.bits // WORD_BITS),
        scales=divide_groups(weight.scales),
        biases=divide_groups(weight.biases),
        super_scales=divide(weight.super_scales, width // SUPER_GROUP_SIZE),
        super_biases=divide(weight.super_biases, width // SUPER_GROUP_SIZE),
        shape=(rows, width),
        code=weight.code,
        group_size=width if one_group else group_size,
    )


def _padded(array: jax.Array, axis: int, size: int) -> jax.Array:
    return jnp.pad(array, [(0, size - length if i == axis else 0) for i, length in enumerate(array.shape)])
