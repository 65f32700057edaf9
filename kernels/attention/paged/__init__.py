"""Causal attention over a paged cache."""

import jax
import jax.numpy as jnp

from jaxq.kernels.attention.levels import Precision
from jaxq.kernels.attention.paged.cache import PAGE_SIZE, PagedCache, Sequences
from jaxq.kernels.attention.reference import product
from jaxq.kernels.dispatch import Implementation

__all__ = ["PAGE_SIZE", "PagedCache", "Sequences", "paged_attention"]

_BLOCK_TOKENS = 128


def paged_attention(
    q: jax.Array,
    cache: PagedCache,
    sequences: Sequences,
    precision: Precision = "float",
    implementation: Implementation | None = None,
) -> jax.Array:
    """`q` `[sequences, tokens, heads, head_dim]` over a cache that already holds this step's tokens."""
    count, tokens, heads, head_dim = q.shape
    _, kv_heads, page_size, _ = cache.keys.shape
    block_pages = -(-_BLOCK_TOKENS // page_size)
    block = block_pages * page_size
    rows = q.astype(jnp.float32).reshape(count, tokens, kv_heads, -1, head_dim) * head_dim**-0.5
    steps = jnp.arange(tokens)
    ends = jnp.where(steps < sequences.counts[:, None], sequences.starts[:, None] + steps + 1, 0)

    def step(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, mixed = state
        pages = sequences.page_table.take(index * block_pages + jnp.arange(block_pages), axis=1, mode="clip")
        positions = index * block + jnp.arange(block)

        def read(array: jax.Array, scales: jax.Array | None) -> jax.Array:
            x = array.take(pages, axis=0, mode="clip").astype(jnp.float32)
            if scales is not None:
                x *= scales.take(pages, axis=0, mode="clip")[..., None]
            x = x.swapaxes(1, 2).reshape(count, kv_heads, block, head_dim)
            return jnp.where((positions < ends.max(1, keepdims=True))[:, None, :, None], x, 0)

        logits = product("sthgd,shkd->sthgk", rows, read(cache.keys, cache.key_scales))
        logits = jnp.where((positions < ends[..., None])[:, :, None, None], logits, -jnp.inf)
        new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
        update = product("sthgk,shkd->sthgd", weights, read(cache.values, cache.value_scales))
        return new_peak, total * decay + weights.sum(-1, keepdims=True), mixed * decay + update

    zeros = jnp.zeros_like(rows[..., :1])
    state = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(rows))
    _, total, mixed = jax.lax.fori_loop(0, -(-ends.max() // block), step, state)
    return (mixed / jnp.where(total == 0, 1, total)).reshape(count, tokens, heads, head_dim).astype(q.dtype)
