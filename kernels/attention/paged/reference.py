"""The definition of paged attention, and the path on devices that have no kernel."""

import jax
import jax.numpy as jnp

from jaxq.kernels.attention.levels import Precision, to_levels
from jaxq.kernels.attention.paged.cache import PagedCache
from jaxq.kernels.attention.paged.queries import Queries
from jaxq.kernels.attention.reference import product, product_operand
from jaxq.kernels.tiles import cdiv

ROW_MULTIPLE = 1

_BLOCK_KEYS = 256

# For each row: the largest logit so far, the sum of weights, and the weighted sum of values.
State = tuple[jax.Array, jax.Array, jax.Array]


def why_unsupported(q: jax.Array, cache: PagedCache, precision: Precision) -> str | None:
    return None


def attend(queries: Queries, cache: PagedCache) -> jax.Array:
    """Takes the keys a block at a time, as far as the longest sequence reaches."""
    count, kv_heads, row_count, _ = queries.rows.shape
    page_size, rows = cache.keys.shape[2], product_operand(queries.rows)
    block_pages = min(cdiv(_BLOCK_KEYS, page_size), queries.page_table.shape[1])
    block = block_pages * page_size
    lengths = queries.lengths[:, None, None, None]
    ends = queries.starts[:, None, None, None] + jnp.arange(row_count)[:, None] // queries.group + 1

    def step(index: jax.Array, state: State) -> State:
        pages = queries.page_table.take(index * block_pages + jnp.arange(block_pages), axis=1, mode="clip")
        positions = index * block + jnp.arange(block)

        def read(array: jax.Array) -> jax.Array:
            by_page = array.take(pages, axis=0, mode="clip").reshape(*pages.shape, kv_heads, page_size, -1)
            slots = by_page.swapaxes(1, 2).reshape(count, kv_heads, block, -1)
            return jnp.where(positions[:, None] < lengths, slots, 0)

        keys, values = read(cache.keys), product_operand(read(cache.values))
        key_scales = jnp.ones((1, 1, 1, 1)) if cache.key_scales is None else read(cache.key_scales)
        if cache.key_scales is None and queries.precision != "float":
            keys, key_scales = to_levels(keys.astype(jnp.float32), queries.precision)
        logits = product("shrd,shkd->shrk", rows, product_operand(keys)) * queries.scales * key_scales.mT
        logits = jnp.where(positions < jnp.minimum(ends, lengths), logits, -jnp.inf)
        if queries.window:
            logits = jnp.where(positions >= ends - queries.window, logits, -jnp.inf)

        peak, total, mixed = state
        new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        if cache.value_scales is not None:
            weights *= read(cache.value_scales).mT
        weights = weights.astype(jnp.result_type(rows, values))
        return new_peak, total, mixed * decay + product("shrk,shkd->shrd", weights, values)

    zeros = jnp.zeros_like(queries.scales)
    state = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros(rows.shape, jnp.float32))
    _, total, mixed = jax.lax.fori_loop(0, cdiv(queries.lengths.max(), block), step, state)
    return mixed / jnp.where(total == 0, 1, total)
