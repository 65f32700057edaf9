"""A matrix divided among devices. Each part is padded, and laid out for the kernel, on its own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxq.kernels.bits import WORD_BITS, word_count
from jaxq.kernels.mesh import by_token, partition
from jaxq.kernels.packed import SUPER_GROUP_SIZE, PackedWeight
from jaxq.kernels.tiles import cdiv


@dataclass(frozen=True)
class Split:
    """A matrix's rows (`"out"`) or columns (`"in"`), along an axis of the mesh.

    A matrix that holds several layers side by side has `sections`, their widths along that dimension.
    """

    dimension: Literal["out", "in"]
    mesh: Mesh
    axis: str
    sections: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return self.mesh.shape[self.axis]

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, P(self.axis))

    def describe(self, whole: Any) -> Any:
        """The description of one part, neutral if packed. Columns divide between groups and words."""
        rows, columns = whole.shape
        if self.dimension == "out":
            rows = cdiv(rows, self.count)
        else:
            unit = _column_unit(whole)
            columns = cdiv(columns, self.count * unit) * unit
        return _resized(whole, rows, columns)

    def shares(self, whole: Any) -> list[int]:
        """Each part's width in each section. Empty unless all divide evenly: parts are then contiguous."""
        unit = self.count * (1 if self.dimension == "out" else _column_unit(whole))
        is_even = not any(width % unit for width in self.sections)
        return [width // self.count for width in self.sections if is_even]

    def each_part(self, function: Callable[[Any], Any], parts: Any) -> Any:
        def on_device(parts: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf[None], function(_own(parts)))

        spec = P(self.axis)
        return jax.shard_map(on_device, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False)(parts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplitWeight:
    """`parts`, packed or dense, has one part's shape. Its arrays have a leading axis, of devices."""

    parts: Any
    whole: Any = field(metadata={"static": True})  # The description of the matrix, neutral if packed.
    split: Split = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.shape

    def multiply(self, x: jax.Array, multiply: Callable[[jax.Array, Any], jax.Array]) -> jax.Array:
        """`[..., in]` to `[..., out]`, with `multiply` run on each device's part."""
        split, by_rows = self.split, self.split.dimension == "out"
        if split.shares(self.whole):
            inputs = [x] if by_rows else _cut(x, split.sections, -1)
            return jnp.concatenate(self.multiply_sections(inputs, multiply), axis=-1)
        if by_rows:
            return multiply_each(x, [self], lambda x, parts: [multiply(x, *parts)])[0]

        def on_device(x: jax.Array, parts: Any) -> jax.Array:
            return jax.lax.psum(multiply(x, _own(parts)), split.axis)

        padding = split.describe(self.whole).shape[1] * split.count - x.shape[-1]
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])
        whole = self._by_token(x.shape[:-1])
        return self._on_each_device(on_device, x, P(*whole, split.axis), whole)

    def multiply_sections(
        self, inputs: Sequence[jax.Array], multiply: Callable[[jax.Array, Any], jax.Array]
    ) -> list[jax.Array]:
        """As `multiply`, with an array for each section. Joining them would move them between devices."""
        split, by_rows = self.split, self.split.dimension == "out"

        def on_device(inputs: Sequence[jax.Array], parts: Any) -> list[jax.Array]:
            product = multiply(jnp.concatenate(inputs, axis=-1), _own(parts))
            return (
                _cut(product, split.shares(self.whole), -1)
                if by_rows
                else [jax.lax.psum(product, split.axis)]
            )

        whole = self._by_token(inputs[0].shape[:-1])
        divided = P(*whole, split.axis)
        return self._on_each_device(on_device, inputs, *((whole, divided) if by_rows else (divided, whole)))

    def look_up(self, ids: jax.Array, look_up: Callable[[jax.Array, Any], jax.Array]) -> jax.Array:
        """The rows `ids` of a matrix that is divided by rows. Each comes from the device that has it."""
        rows, axis = self.split.describe(self.whole).shape[0], self.split.axis

        def on_device(ids: jax.Array, parts: Any) -> jax.Array:
            own = ids // rows == jax.lax.axis_index(axis)
            return jax.lax.psum(jnp.where(own[..., None], look_up(ids % rows, _own(parts)), 0), axis)

        spec = self._by_token(ids.shape)
        return self._on_each_device(on_device, ids, spec, spec)

    def neutral(self) -> Any:
        """The whole matrix, on every device."""
        is_packed = isinstance(self.parts, PackedWeight)
        parts = self.split.each_part(PackedWeight.neutral, self.parts) if is_packed else self.parts
        parts = jax.lax.with_sharding_constraint(parts, NamedSharding(self.split.mesh, P()))
        axis, (likes, structure) = int(self.split.dimension == "in"), jax.tree.flatten(self.whole)

        def in_order(leaf: jax.Array) -> list[jax.Array]:
            sections = _cut(leaf, self.split.shares(self.whole), axis + 1)
            return [part for section in sections for part in section]

        leaves = [
            jnp.concatenate(in_order(leaf), axis)[: like.shape[0], : like.shape[1]]
            for leaf, like in zip(jax.tree.leaves(parts), likes, strict=True)
        ]
        return jax.tree.unflatten(structure, leaves)

    def _by_token(self, shape: tuple[int, ...]) -> P:
        return partition(self.split.mesh, by_token(len(shape)), shape)

    def _on_each_device(self, function: Callable[..., Any], x: Any, spec: P, result: P) -> Any:
        specs = (spec, P(self.split.axis))
        return jax.shard_map(
            function, mesh=self.split.mesh, in_specs=specs, out_specs=result, check_vma=False
        )(x, self.parts)


def multiply_each(
    x: jax.Array, weights: Sequence[SplitWeight], multiply: Callable[[jax.Array, list[Any]], list[jax.Array]]
) -> list[jax.Array]:
    """`x` by several weights that share a split of their rows, with `multiply` given a part of each."""
    split = weights[0].split
    whole = weights[0]._by_token(x.shape[:-1])
    products = jax.shard_map(
        lambda x, parts: multiply(x, _own(parts)),
        mesh=split.mesh,
        in_specs=(whole, P(split.axis)),
        out_specs=P(*whole, split.axis),
        check_vma=False,
    )(x, [weight.parts for weight in weights])
    return [product[..., : weight.shape[0]] for product, weight in zip(products, weights, strict=True)]


def divide(whole: Any, read_rows: Callable[[int, int], Any], split: Split) -> SplitWeight:
    """The matrix that `whole` describes, still neutral. A host asks only for the rows that it will hold."""
    if split.shares(whole):
        read_rows = functools.partial(_interleaved_rows, functools.cache(read_rows), whole.shape[0], split)
    part, read = split.describe(whole), functools.cache(read_rows)
    likes, structure = jax.tree.flatten(part)

    def array(leaf: int, index: tuple[slice, ...]) -> np.ndarray:
        number, like = index[0].start or 0, likes[leaf]
        values, (rows, width) = np.zeros((1, *like.shape), like.dtype), like.shape
        if split.dimension == "in":
            stored = np.asarray(jax.tree.leaves(read(0, rows))[leaf])
            # The first leaf is the codes. Where a row has one scale, each part of it has the same.
            shared = leaf > 0 and _has_one_group(whole)
            stored = stored if shared else stored[:, number * width : (number + 1) * width]
        elif (start := number * rows) < whole.shape[0]:
            stored = np.asarray(jax.tree.leaves(read(start, min(start + rows, whole.shape[0])))[leaf])
        else:
            return values
        values[0, : len(stored), : stored.shape[1]] = stored
        return values

    leaves = [
        jax.make_array_from_callback((split.count, *like.shape), split.sharding, functools.partial(array, i))
        for i, like in enumerate(likes)
    ]
    return SplitWeight(jax.tree.unflatten(structure, leaves), whole, split)


def _interleaved_rows(read_rows: Callable[..., Any], rows: int, split: Split, start: int, stop: int) -> Any:
    """Some rows of the matrix in which each part's shares of the sections lie together."""
    axis = int(split.dimension == "in")

    def interleaved(leaf: Any) -> np.ndarray:
        sections = _cut(np.asarray(leaf), split.sections, axis)
        if len(sections) == 1:
            return sections[0][start:stop]
        by_part = zip(*(np.split(section, split.count, axis) for section in sections), strict=True)
        return np.concatenate([share for part in by_part for share in part], axis)[start:stop]

    return jax.tree.map(interleaved, read_rows(0, rows))


def _cut(array: Any, widths: Sequence[int], axis: int) -> list[Any]:
    """In the proportions of `widths`. A scale that a whole row shares stays as it is."""
    if not widths or (size := array.shape[axis]) == 1:
        return [array]
    ends = np.cumsum(widths)[:-1] * size // sum(widths)
    return list((np if isinstance(array, np.ndarray) else jnp).split(array, ends, axis))


def _own(parts: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], parts)


def _has_one_group(whole: PackedWeight) -> bool:
    return whole.group_size == whole.shape[1] and whole.super_scales is None


def _column_unit(whole: Any) -> int:
    if not isinstance(whole, PackedWeight):
        return 1
    if _has_one_group(whole):
        return WORD_BITS
    return math.lcm(WORD_BITS, whole.group_size, 1 if whole.super_scales is None else SUPER_GROUP_SIZE)


def _resized(whole: Any, rows: int, columns: int) -> Any:
    if not isinstance(whole, PackedWeight):
        return jax.ShapeDtypeStruct((rows, columns), whole.dtype)
    group_size = columns if _has_one_group(whole) else whole.group_size
    widths = {"codes": word_count(columns, whole.code.bits)}
    widths |= dict.fromkeys(["scales", "biases"], columns // group_size)
    widths |= dict.fromkeys(["super_scales", "super_biases"], columns // SUPER_GROUP_SIZE)
    arrays: Any = {
        name: jax.ShapeDtypeStruct((rows, width), like.dtype)
        for name, width in widths.items()
        if (like := getattr(whole, name)) is not None
    }
    return dataclasses.replace(whole, shape=(rows, columns), group_size=group_size, **arrays)
