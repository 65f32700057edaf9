"""One layer's keys and values, in pages that sequences own."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxq.kernels.attention.levels import to_levels

# One TPU tile of int8 rows, and one int8 wgmma step on Hopper.
PAGE_SIZE = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sequences:
    """Where one step's tokens lie in the cache. All are int32."""

    page_table: jax.Array  # [sequences, pages]; entries past a sequence's end may hold anything
    starts: jax.Array  # [sequences]: the position of the step's first token
    counts: jax.Array  # [sequences]: how many of the step's tokens are real; 0 for a padding row


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedCache:
    keys: jax.Array  # [pages, kv_heads, page_size, head_dim]
    values: jax.Array  # like keys
    key_scales: jax.Array | None  # float32 [pages, kv_heads, page_size], for int8
    value_scales: jax.Array | None  # likewise
    key_offset: jax.Array | None  # float32 [kv_heads, head_dim]

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        key_sample: ArrayLike | None = None,
    ) -> Self:
        shape, rounded = (pages, kv_heads, page_size, head_dim), jnp.dtype(dtype) == jnp.int8
        return cls(
            keys=jnp.zeros(shape, dtype),
            values=jnp.zeros(shape, dtype),
            key_scales=jnp.zeros(shape[:-1], jnp.float32) if rounded else None,
            value_scales=jnp.zeros(shape[:-1], jnp.float32) if rounded else None,
            key_offset=None if key_sample is None else jnp.asarray(key_sample, jnp.float32).mean(0),
        )

    def write(self, k: jax.Array, v: jax.Array, sequences: Sequences) -> Self:
        """The cache with `k` and `v` `[sequences, tokens, kv_heads, head_dim]`. Padding writes nothing."""
        page_count, _, page_size, _ = self.keys.shape
        steps = jnp.arange(k.shape[1])
        positions = sequences.starts[:, None] + steps
        pages = jnp.take_along_axis(sequences.page_table, positions // page_size, axis=1, mode="clip")
        pages = jnp.where(steps < sequences.counts[:, None], pages, page_count)
        if self.key_offset is not None:
            k = k - self.key_offset
        rows = {"keys": k, "values": v}
        if self.key_scales is not None:
            (k, k_scales), (v, v_scales) = (to_levels(x.astype(jnp.float32), "int8") for x in (k, v))
            rows = {"keys": k, "values": v, "key_scales": k_scales[..., 0], "value_scales": v_scales[..., 0]}
        written = {}
        for name, new in rows.items():
            old = getattr(self, name)
            written[name] = old.at[pages, :, positions % page_size].set(new.astype(old.dtype), mode="drop")
        return dataclasses.replace(self, **written)
