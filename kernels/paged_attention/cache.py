"""One layer's keys and values, in pages that sequences own."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from jaxq.kernels.attention.operands import to_levels
from jaxq.kernels.backends import dispatch
from jaxq.kernels.backends.tiles import cdiv, padded_to_tiles, round_up
from jaxq.kernels.paged_attention.heads import HeadSpread
from jaxq.kernels.sequences import Sequences

# A page is one TPU tile of int8 rows, and one int8 wgmma step on Hopper.
PAGE_SIZE = 32

# Heads are padded to what each kernel loads at once. Given narrower ones, XLA would store the cache in
# another order on the TPU and copy it at every call.
_HEAD_MULTIPLES = {"cpu": 32, "gpu": 64, "tpu": 128}

# The logical axes of queries, keys and values.
BY_HEAD = P("batch", None, "heads")

_TYPES = ("float32", "bfloat16", "float16", "int8")


class Entries(NamedTuple):
    """A step's keys and values as the cache stores them."""

    keys: jax.Array  # [tokens, kv_heads, width]
    values: jax.Array
    key_scales: jax.Array | None  # float32 [tokens, kv_heads]; only for int8
    value_scales: jax.Array | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedCache:
    """A key is stored as `(key - key_offset) / key_spread`, and in int8 with one scale a token and head."""

    keys: jax.Array  # [pages, heads.slots, page_size, width], where width is head_dim padded with zeros
    values: jax.Array  # like keys
    key_scales: jax.Array | None  # float32 [pages, *_page_of_scales]; only for int8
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
        lanes: int = 1,
    ) -> Self:
        """A cache for the target device, whose heads divide among so many `devices`.

        `key_sample` `[tokens, kv_heads, head_dim]` holds typical keys, rotated to positions all over the
        context. Keys that are to be rounded to 8 bits need it if some channels are far larger than others.
        """
        dtype = jnp.dtype(dtype)
        if dtype.name not in _TYPES:
            raise ValueError(f"a cache cannot hold {dtype}: choose from {', '.join(_TYPES)}")
        platform = dispatch.target_chip().platform
        width = round_up(head_dim, _HEAD_MULTIPLES.get(platform, 1))
        heads = HeadSpread(kv_heads, devices, lanes)
        shape = (pages, heads.slots, page_size, width)
        scales_shape = (pages, *_page_of_scales(heads, page_size, platform))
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

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    def check(self, k: jax.Array, v: jax.Array) -> None:
        kv_heads = self.heads.kv_heads
        if k.shape != v.shape or k.shape[2:] != (kv_heads, self.head_dim):
            raise ValueError(
                f"k is {list(k.shape)} and v is {list(v.shape)}, "
                f"but the cache takes [replicas, tokens, {kv_heads}, {self.head_dim}]"
            )

    def effective_window(self, window: int | None, sequences: Sequences) -> int | None:
        """A window that holds the whole context changes nothing, and so shares the kernel that has none."""
        capacity = sequences.page_table.shape[1] * self.page_size
        return window if window and window < capacity else None

    def axes(self) -> Self:
        """The logical axes of each array."""
        by_channel: Any = None if self.key_offset is None else P("heads")
        by_page = jax.tree.map(lambda _: P("batch", "heads"), self)
        return dataclasses.replace(by_page, key_offset=by_channel, key_spread=by_channel)

    # The methods below are for one device's share.

    def entries(self, k: jax.Array, v: jax.Array) -> Entries:
        """`k` and `v` `[tokens, kv_heads, head_dim]`, centred, padded and rounded."""
        if self.key_offset is not None and self.key_spread is not None:
            k = (k - self.key_offset) / self.key_spread
        k, v = (padded_to_tiles(array, self.keys.shape[-1]) for array in (k, v))
        if self.key_scales is None:
            return Entries(k.astype(self.keys.dtype), v.astype(self.values.dtype), None, None)
        levels, scales = to_levels(jnp.stack([k, v]).astype(jnp.float32), "int8")
        return Entries(levels[0], levels[1], scales[0, ..., 0], scales[1, ..., 0])

    def scattered(self, new: Entries | None, sequences: Sequences) -> Self:
        """The cache with `new` written by XLA's scatters."""
        if new is None:
            return self
        pages, slots = self._places(sequences, len(new.keys))
        heads = jnp.arange(self.keys.shape[1])
        keys = _put(self.keys, new.keys, pages, heads, slots)
        values = _put(self.values, new.values, pages, heads, slots)
        return dataclasses.replace(self, keys=keys, values=values).with_scales(new, sequences)

    def with_scales(self, new: Entries, sequences: Sequences) -> Self:
        """The cache with only the scales of `new` written."""
        if self.key_scales is None or self.value_scales is None:
            return self
        pages, slots = self._places(sequences, len(new.keys))
        place = jnp.divmod(jnp.arange(self.keys.shape[1]) * self.page_size + slots, self.key_scales.shape[2])
        key_scales = _put(self.key_scales, new.key_scales, pages, *place)
        value_scales = _put(self.value_scales, new.value_scales, pages, *place)
        return dataclasses.replace(self, key_scales=key_scales, value_scales=value_scales)

    def holds(self, sequences: Sequences, tokens: int) -> jax.Array:
        """Whether each token has a slot. Padding has none, nor has a position past the page table."""
        sequence, step, real = sequences.locate(tokens)
        return real & (sequences.starts[sequence] + step < sequences.page_table.shape[1] * self.page_size)

    def _places(self, sequences: Sequences, tokens: int) -> tuple[jax.Array, jax.Array]:
        """Each token's page and slot, as `[tokens, 1]`. One with no slot gets a page past the last."""
        sequence, step, _ = sequences.locate(tokens)
        entries, slots = jnp.divmod(sequences.starts[sequence] + step, self.page_size)
        pages = sequences.page_table.at[sequence, entries].get(mode="clip")
        return jnp.where(self.holds(sequences, tokens), pages, len(self.keys))[:, None], slots[:, None]


def _page_of_scales(heads: HeadSpread, page_size: int, platform: str) -> tuple[int, int]:
    """The shape of one page's scales. Each device's rows hold its own, head after head, and then padding."""
    if platform != "tpu":
        return heads.slots, page_size
    # A TPU copies only whole tiles, so each page has rows of its own that are as wide as a tile.
    width = _HEAD_MULTIPLES["tpu"]
    return heads.devices * cdiv(heads.slots // heads.devices * page_size, width), width


def _put(array: jax.Array, new: Any, *place: jax.Array) -> jax.Array:
    return array.at[place].set(new, mode="drop", wrap_negative_indices=False)


@jax.jit
def _offset_and_spread(sample: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each channel's mean, and the square root of how much wider it is than the median channel.

    The keys are divided by that root and the queries multiplied, so both share an outlier's rounding error.
    """
    sample = sample.astype(jnp.float32)
    deviation = sample.std(0)
    excess = deviation / jnp.maximum(jnp.median(deviation, axis=-1, keepdims=True), 1e-30)
    return sample.mean(0), jnp.ldexp(
        1.0, jnp.round(jnp.log2(jnp.clip(excess, 1, 2**16)) / 2).astype(jnp.int32)
    )
