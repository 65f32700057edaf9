"""One layer's keys and values, in pages that sequences own."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from jaxq.kernels import dispatch
from jaxq.kernels.attention.levels import to_levels
from jaxq.kernels.attention.paged.heads import HeadSpread
from jaxq.kernels.mesh import on_each_device
from jaxq.kernels.tiles import padded_to_tiles

# One TPU tile of int8 rows, and one int8 wgmma step on Hopper.
PAGE_SIZE = 32

# Heads are padded to what each kernel loads at once. Given narrower ones, XLA would store the cache in
# another order on the TPU and copy it at every call.
HEAD_MULTIPLES = {"xla": 1, "cpu": 32, "gpu": 64, "tpu": 128}

_TYPES = ("float32", "bfloat16", "float16", "int8")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sequences:
    """Where one step's tokens lie in the cache. All are int32.

    On a mesh's data axis each device has an equal share of the sequences and of the pages, and its
    sequences count pages within that share.
    """

    page_table: jax.Array  # [sequences, pages]; entries past a sequence's end may hold anything
    starts: jax.Array  # [sequences]: the position of the step's first token
    counts: jax.Array  # [sequences]: how many of the step's tokens are real; 0 for a padding row


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedCache:
    """A key is stored as `(key - key_offset) / key_spread`, and in int8 with one scale a token and head."""

    keys: jax.Array  # [pages, heads.slots, page_size, width], where width is head_dim padded with zeros
    values: jax.Array  # like keys
    key_scales: jax.Array | None  # float32 [pages, slots * page_size]; only for int8
    value_scales: jax.Array | None  # likewise
    key_offset: jax.Array | None  # float32 [slots, head_dim]
    key_spread: jax.Array | None  # likewise; powers of two
    head_dim: int = field(metadata={"static": True})
    heads: HeadSpread = field(metadata={"static": True})

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        key_sample: ArrayLike | None = None,
        devices: int = 1,
    ) -> Self:
        """A cache for the target device, whose heads divide among so many `devices`.

        `key_sample` `[tokens, kv_heads, head_dim]` holds typical keys, rotated to positions all over the
        context. Keys that are to be rounded to 8 bits need it if some channels are far larger than others.
        """
        dtype = jnp.dtype(dtype)
        if dtype.name not in _TYPES:
            raise ValueError(f"a cache cannot hold {dtype}: choose from {', '.join(_TYPES)}")
        width = head_dim + -head_dim % HEAD_MULTIPLES[dispatch.target_implementation()]
        heads = HeadSpread(kv_heads, devices)
        shape = (pages, heads.slots, page_size, width)
        # Flat within a page: XLA would copy an array with so short a last axis at every call on the TPU.
        scales_shape = (pages, heads.slots * page_size)
        offset = spread = None
        if key_sample is not None:
            sample = jnp.asarray(key_sample)
            if sample.shape[1:] != (kv_heads, head_dim) or sample.size == 0:
                raise ValueError(f"key_sample is {list(sample.shape)}, not [tokens, {kv_heads}, {head_dim}]")
            offset, spread = _offset_and_spread(heads.keys(sample))
        return cls(
            keys=jnp.zeros(shape, dtype),
            values=jnp.zeros(shape, dtype),
            key_scales=jnp.zeros(scales_shape, jnp.float32) if dtype == jnp.int8 else None,
            value_scales=jnp.zeros(scales_shape, jnp.float32) if dtype == jnp.int8 else None,
            key_offset=offset,
            key_spread=spread,
            head_dim=head_dim,
            heads=heads,
        )

    def write(self, k: jax.Array, v: jax.Array, sequences: Sequences) -> Self:
        """The cache with `k` and `v` `[sequences, tokens, kv_heads, head_dim]`. Padding writes nothing."""
        kv_heads = self.heads.kv_heads
        if k.shape != v.shape or k.shape[2:] != (kv_heads, self.head_dim):
            raise ValueError(
                f"k is {list(k.shape)} and v is {list(v.shape)}, "
                f"but the cache takes [sequences, tokens, {kv_heads}, {self.head_dim}]"
            )
        own, operands = self.axes(), (self, self.heads.keys(k), self.heads.keys(v), sequences)
        by_head = P("batch", None, "heads")
        return on_each_device(type(self)._write, operands, (own, by_head, by_head, P("batch")), own)

    def axes(self) -> Self:
        """The logical axes of each array."""
        by_channel: Any = None if self.key_offset is None else P("heads")
        by_page = jax.tree.map(lambda _: P("batch", "heads"), self)
        return dataclasses.replace(by_page, key_offset=by_channel, key_spread=by_channel)

    def _write(self, k: jax.Array, v: jax.Array, sequences: Sequences) -> Self:
        page_count, kv_heads, page_size, width = self.keys.shape
        steps, heads = jnp.arange(k.shape[1]), jnp.arange(kv_heads)
        entries, slots = jnp.divmod(sequences.starts[:, None] + steps, page_size)
        pages = jnp.take_along_axis(sequences.page_table, entries, axis=1, fill_value=page_count)
        pages = jnp.where(steps < sequences.counts[:, None], pages, page_count)

        def put(old: jax.Array, new: jax.Array, *place: jax.Array) -> jax.Array:
            at = old.at[pages[..., None], *place]
            return at.set(new.astype(old.dtype), mode="drop", wrap_negative_indices=False)

        if self.key_offset is not None and self.key_spread is not None:
            k = (k - self.key_offset) / self.key_spread
        k, v = padded_to_tiles(k, width), padded_to_tiles(v, width)
        key_scales, value_scales = self.key_scales, self.value_scales
        if key_scales is not None and value_scales is not None:
            (k, v), scales = to_levels(jnp.stack([k, v]).astype(jnp.float32), "int8")
            columns = heads * page_size + slots[..., None]
            key_scales = put(key_scales, scales[0, ..., 0], columns)
            value_scales = put(value_scales, scales[1, ..., 0], columns)
        return dataclasses.replace(
            self,
            keys=put(self.keys, k, heads, slots[..., None]),
            values=put(self.values, v, heads, slots[..., None]),
            key_scales=key_scales,
            value_scales=value_scales,
        )


@jax.jit
def _offset_and_spread(sample: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each channel's mean, and a divisor that moves half of its excess range over to the queries."""
    sample = sample.astype(jnp.float32)
    deviation = sample.std(0)
    excess = deviation / jnp.maximum(jnp.median(deviation, axis=-1, keepdims=True), 1e-30)
    return sample.mean(0), jnp.ldexp(
        1.0, jnp.round(jnp.log2(jnp.clip(excess, 1, 2**16)) / 2).astype(jnp.int32)
    )
