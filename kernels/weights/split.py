"""A matrix divided among devices. Each part is padded, and laid out for the kernel, on its own."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxq.kernels.backends.mesh import by_token, partition
from jaxq.kernels.backends.tiles import cdiv, padded_to_tiles
from jaxq.kernels.weights.bits import word_count
from jaxq.kernels.weights.packed import ROW_ARRAYS, PackedWeight, restore_columns, transform_inputs
from jaxq.kernels.weights.rotation import Rotation


@dataclass(frozen=True)
class Split:
    """A matrix's rows (`"out"`) or columns (`"in"`), in shards along an axis of the mesh.

    A matrix that holds several layers side by side has `sections`, their widths along that dimension. In one
    that stacks `experts` by rows, each is sharded alike, and they are dealt out along `expert_axis`.
    """

    dimension: Literal["out", "in"]
    mesh: Mesh
    axis: str | None
    sections: tuple[int, ...] = ()
    experts: int = 1
    expert_axis: str | None = None

    @property
    def shards(self) -> int:
        return self.mesh.shape[self.axis] if self.axis else 1

    @property
    def count(self) -> int:
        """The number of parts."""
        return self.shards * (self.mesh.shape[self.expert_axis] if self.expert_axis else 1)

    @property
    def part_experts(self) -> int:
        return cdiv(self.experts, self.count // self.shards)

    @property
    def spec(self) -> P:
        return P(tuple(axis for axis in (self.expert_axis, self.axis) if axis))

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec)

    def describe(self, whole: Any) -> Any:
        """The description of one part, neutral if packed. Columns divide between groups and words."""
        rows, columns = whole.shape[0] // self.experts, whole.shape[1]
        if self.dimension == "out":
            rows = cdiv(rows, self.shards)
        else:
            unit = _column_unit(whole)
            columns = cdiv(columns, self.shards * unit) * unit
        return _resized(whole, self.part_experts * rows, columns)

    def shares(self, whole: Any) -> list[int]:
        """Each part's width in each section. Empty unless all divide evenly: parts are then contiguous."""
        unit = self.shards * (1 if self.dimension == "out" else _column_unit(whole))
        is_even = not any(width % unit for width in self.sections)
        return [width // self.shards for width in self.sections if is_even]

    def each_part(self, function: Callable[[Any], Any], parts: Any) -> Any:
        def on_device(parts: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf[None], function(_own(parts)))

        return _shard_map(on_device, self.mesh, self.spec, self.spec)(parts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplitWeight:
    """`parts`, packed or dense, has one part's shape. Its arrays have a leading axis, of devices.

    Parts are untransformed, since a permutation or a rotation may cross them: both apply to the whole input.
    """

    parts: Any
    whole: Any = field(metadata={"static": True})  # The description of the matrix, neutral if packed.
    split: Split = field(metadata={"static": True})
    order: Any = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.shape

    @property
    def rotation(self) -> Rotation | None:
        return self.whole.rotation if isinstance(self.whole, PackedWeight) else None

    @property
    def is_transformed(self) -> bool:
        return self.order is not None or self.rotation is not None

    def multiply(self, x: jax.Array, multiply: Callable[[jax.Array, Any], jax.Array]) -> jax.Array:
        """`[..., in]` to `[..., out]`, with `multiply` run on each device's part."""
        split, by_rows = self.split, self.split.dimension == "out"
        if split.shares(self.whole):
            inputs = [x] if by_rows else _cut(x, split.sections, -1)
            return jnp.concatenate(self.multiply_sections(inputs, multiply), axis=-1)
        if by_rows:
            return multiply_each(x, [self], (None,), lambda x, parts, _: [multiply(x, *parts)])[0]

        def on_device(x: jax.Array, part: Any) -> jax.Array:
            return jax.lax.psum(multiply(x, part), split.axis)

        whole = self._by_token(x.shape[:-1])
        return self._on_each_device(on_device, self._stored_inputs(x), P(*whole, split.axis), whole)

    def multiply_sections(
        self, inputs: Sequence[jax.Array], multiply: Callable[[jax.Array, Any], jax.Array]
    ) -> list[jax.Array]:
        """As `multiply`, with an array for each section. Joining them would move them between devices."""
        split, by_rows = self.split, self.split.dimension == "out"
        if self.is_transformed:
            joined = self._stored_inputs(jnp.concatenate(inputs, axis=-1))
            inputs = [joined] if by_rows else _cut(joined, split.sections, -1)

        def on_device(inputs: Sequence[jax.Array], part: Any) -> list[jax.Array]:
            product = multiply(jnp.concatenate(inputs, axis=-1), part)
            if by_rows:
                return _cut(product, split.shares(self.whole), -1)
            return [jax.lax.psum(product, split.axis)]

        whole = self._by_token(inputs[0].shape[:-1])
        divided = P(*whole, split.axis)
        return self._on_each_device(on_device, inputs, *((whole, divided) if by_rows else (divided, whole)))

    def multiply_experts(
        self, x: jax.Array, chosen: jax.Array, shares: jax.Array | None, multiply: Callable[..., jax.Array]
    ) -> jax.Array:
        """The grouped matmul, with `multiply` run on each device's part. Others' experts give it zeros."""
        split, by_rows = self.split, self.split.dimension == "out"
        summed = tuple(axis for axis in (split.expert_axis, None if by_rows else split.axis) if axis)

        def on_device(inputs: tuple[jax.Array, jax.Array, jax.Array | None], part: Any) -> jax.Array:
            x, chosen, shares = inputs
            if split.expert_axis:
                chosen -= jax.lax.axis_index(split.expert_axis) * split.part_experts
            return jax.lax.psum(multiply(x, part, chosen, shares, split.part_experts), summed)

        whole = self._by_token(chosen.shape[:-1])
        divided = P(*whole, None, split.axis)
        x_spec, result = (whole, divided) if by_rows else (divided, whole)
        inputs = self._stored_inputs(x), chosen, shares
        y = self._on_each_device(on_device, inputs, (x_spec, whole, whole), result)
        return y[..., : self.shape[0] // split.experts]

    def look_up(self, ids: jax.Array, look_up: Callable[..., jax.Array], dtype: DTypeLike) -> jax.Array:
        """The rows `ids` of a matrix that is divided by rows. Each comes from the device that has it."""
        rows, axis = self.split.describe(self.whole).shape[0], self.split.axis
        stored_dtype = jnp.float32 if self.rotation else dtype

        def on_device(ids: jax.Array, part: Any) -> jax.Array:
            own = ids // rows == jax.lax.axis_index(axis)
            return jax.lax.psum(jnp.where(own[..., None], look_up(ids % rows, part, stored_dtype), 0), axis)

        spec = self._by_token(ids.shape)
        stored = self._on_each_device(on_device, ids, spec, spec)
        return restore_columns(stored, self.order, self.rotation).astype(dtype)

    def neutral(self) -> Any:
        """The whole matrix, on every device."""
        split, is_packed = self.split, isinstance(self.parts, PackedWeight)
        parts = split.each_part(PackedWeight.neutral, self.parts) if is_packed else self.parts
        parts = jax.lax.with_sharding_constraint(parts, NamedSharding(split.mesh, P()))
        axis = -2 if split.dimension == "out" else -1

        def joined(leaf: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            rows, width = leaf.shape[1] // split.part_experts, leaf.shape[2]
            by_shard = leaf.reshape(-1, split.shards, split.part_experts, rows, width).swapaxes(0, 1)
            sections = _cut(by_shard.reshape(split.shards, -1, rows, width), split.shares(self.whole), axis)
            padded = jnp.concatenate([shard for section in sections for shard in section], axis)
            by_expert = padded[: split.experts, : like.shape[0] // split.experts, : like.shape[1]]
            return by_expert.reshape(like.shape)

        arrays = {name: joined(array, _arrays(self.whole)[name]) for name, array in _arrays(parts).items()}
        return dataclasses.replace(self.whole, **arrays, order=self.order) if is_packed else arrays["values"]

    def _stored_inputs(self, x: jax.Array) -> jax.Array:
        """`x` as the parts expect it: transformed, and padded as their columns are."""
        x = transform_inputs(x, self.order, self.rotation)
        if self.split.dimension == "out":
            return x
        padding = self.split.describe(self.whole).shape[1] * self.split.shards - x.shape[-1]
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])

    def _by_token(self, shape: tuple[int, ...]) -> P:
        return partition(self.split.mesh, by_token(len(shape)), shape)

    def _on_each_device(self, function: Callable[[Any, Any], Any], x: Any, spec: Any, result: P) -> Any:
        split, parts = self.split, self.parts
        if shared := _shared_arrays(self.whole, split):
            parts = dataclasses.replace(parts, **_tied({n: getattr(parts, n) for n in shared}, split.shards))
        on_device = _shard_map(
            lambda x, parts: function(x, _own(parts)), split.mesh, (spec, split.spec), result
        )
        return on_device(x, parts)


def multiply_each(
    x: jax.Array,
    weights: Sequence[SplitWeight],
    addends: tuple[jax.Array | None, ...],
    multiply: Callable[[jax.Array, list[Any], Any], list[jax.Array]],
) -> list[jax.Array]:
    """`x` by weights that share a split of their rows and a transform of their input.

    `multiply` is given a part of each, and of each one's addend, which is None, `[out]` or `[..., out]`.
    """
    first, split = weights[0], weights[0].split
    whole = first._by_token(x.shape[:-1])
    divided = P(*whole, split.axis)
    padded = jax.tree.map(lambda addend: padded_to_tiles(addend, split.shards), addends)
    addend_specs = jax.tree.map(lambda addend: P(split.axis) if addend.ndim == 1 else divided, addends)
    on_device = _shard_map(
        lambda x, parts, addends: multiply(x, _own(parts), addends),
        split.mesh,
        (whole, split.spec, addend_specs),
        divided,
    )
    results = on_device(first._stored_inputs(x), [weight.parts for weight in weights], padded)
    # A gated pair gives one result.
    return [y[..., : weight.shape[0]] for y, weight in zip(results, weights, strict=False)]


def divide(whole: Any, read_rows: Callable[[int, int], Any], split: Split) -> SplitWeight:
    """The matrix that `whole` describes, still neutral. A host asks only for the rows that it will hold."""
    part, read = split.describe(whole), functools.cache(read_rows)

    def array(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        def on_device(index: Any) -> np.ndarray:
            return _read_part(whole, read, split, name, index[0].start or 0)[None]

        return jax.make_array_from_callback((split.count, *like.shape), split.sharding, on_device)

    arrays: Any = {name: array(name, like) for name, like in _arrays(part).items()}
    if not isinstance(whole, PackedWeight):
        return SplitWeight(arrays["values"], whole, split)
    order = None
    if whole.order is not None:
        everywhere = NamedSharding(split.mesh, P())
        order = jax.make_array_from_callback(whole.order.shape, everywhere, lambda _: read(0, 1).order)
    return SplitWeight(dataclasses.replace(part, **arrays), whole, split, order)


def _read_part(
    whole: Any, read: Callable[[int, int], Any], split: Split, name: str, number: int
) -> np.ndarray:
    """One array of one part, padded with zeros."""
    like, shares = _arrays(split.describe(whole))[name], split.shares(whole)
    values = np.zeros((split.part_experts, like.shape[0] // split.part_experts, like.shape[1]), like.dtype)
    stack, shard = divmod(number, split.shards)
    axis = 1 if split.dimension == "out" else 2
    rows, size = whole.shape[0] // split.experts, values.shape[axis]

    span = split.part_experts * rows
    is_one_run = axis == 1 and split.experts == 1 and not shares
    if is_one_run:
        span, stack, shard = size, shard, 0
    start, stop = stack * span, min((stack + 1) * span, whole.shape[0])
    if start >= stop:
        return values.reshape(like.shape)
    stored = np.asarray(_arrays(read(start, stop))[name])
    stored = stored.reshape(-1, min(rows, len(stored)), stored.shape[1])

    if name not in _shared_arrays(whole, split):
        sections = _cut(stored, shares, axis)
        widths = [section.shape[axis] // split.shards for section in sections] if shares else [size]
        pieces = [
            np.split(section, [shard * width, (shard + 1) * width], axis)[1]
            for section, width in zip(sections, widths, strict=True)
        ]
        stored = np.concatenate(pieces, axis) if shares else pieces[0]
    values[tuple(map(slice, stored.shape))] = stored
    return values.reshape(like.shape)


def _cut(array: Any, widths: Sequence[int], axis: int) -> list[Any]:
    """In the proportions of `widths`. A scale that a whole row shares stays as it is."""
    if not widths or (size := array.shape[axis]) == 1:
        return [array]
    ends = [end * size // sum(widths) for end in itertools.accumulate(widths[:-1])]
    return list((np if isinstance(array, np.ndarray) else jnp).split(array, ends, axis))


def _shard_map(function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _own(parts: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], parts)


def _arrays(matrix: Any) -> dict[str, Any]:
    if not isinstance(matrix, PackedWeight):
        return {"values": matrix}
    return {name: array for name in ROW_ARRAYS if (array := getattr(matrix, name)) is not None}


def _shared_arrays(whole: Any, split: Split) -> list[str]:
    """Those with one value for a whole row, of which each shard of the columns has a copy."""
    if split.dimension == "out" or not isinstance(whole, PackedWeight):
        return []
    if whole.scale_code:
        return ["super_scales"]
    return [name for name in _arrays(whole) if name != "codes"] if whole.has_one_group else []


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _tied(copies: dict[str, jax.Array], shards: int) -> dict[str, jax.Array]:
    """Each copy gets the gradient of them all, so that training keeps them equal."""
    return copies


def _sum_over_shards(shards: int, _: None, cotangents: dict[str, jax.Array]) -> tuple[dict[str, jax.Array]]:
    def summed(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return leaf.reshape(-1, shards, *leaf.shape[1:]).sum(1).repeat(shards, axis=0)

    return (jax.tree.map(summed, cotangents),)


_tied.defvjp(lambda copies, shards: (copies, None), _sum_over_shards)


def _column_unit(whole: Any) -> int:
    return whole.column_unit if isinstance(whole, PackedWeight) else 1


def _resized(whole: Any, rows: int, columns: int) -> Any:
    if not isinstance(whole, PackedWeight):
        return jax.ShapeDtypeStruct((rows, columns), whole.dtype)
    group_size = columns if whole.has_one_group else whole.group_size
    part = dataclasses.replace(whole.untransformed(), shape=(rows, columns), group_size=group_size)
    widths = {"codes": word_count(columns, whole.code.bits)}
    widths |= dict.fromkeys(["scales", "biases", "zeros"], columns // group_size)
    widths |= dict.fromkeys(["super_scales", "super_biases"], columns // part.super_group_size)
    arrays: Any = {
        name: jax.ShapeDtypeStruct((rows, widths[name]), like.dtype) for name, like in _arrays(whole).items()
    }
    return dataclasses.replace(part, **arrays)
