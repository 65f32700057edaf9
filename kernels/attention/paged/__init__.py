"""Causal attention over a paged cache.

Each back end (`reference`, `cpu`, `tpu`, `gpu`) is a module with:

- `why_unsupported(q, cache, precision)`: why it cannot take the call, or None.
  It looks only at shapes and types;
- `ROW_MULTIPLE`: the multiple to which the rows of `Queries` are padded;
- `attend(queries, cache)`: floats shaped like `queries.rows`, on one device. Rows of padding, whether of
  tokens or of sequences, may hold anything.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxq.kernels import dispatch
from jaxq.kernels.attention.levels import Precision, check_precision
from jaxq.kernels.attention.paged.cache import HEAD_MULTIPLES, PAGE_SIZE, PagedCache, Sequences
from jaxq.kernels.attention.paged.queries import prepare
from jaxq.kernels.dispatch import Implementation
from jaxq.kernels.mesh import on_each_device

__all__ = ["PAGE_SIZE", "PagedCache", "Sequences", "paged_attention", "paged_implementation"]


def paged_attention(
    q: jax.Array,
    cache: PagedCache,
    sequences: Sequences,
    precision: Precision = "float",
    implementation: Implementation | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
) -> jax.Array:
    """`q` `[sequences, tokens, heads, head_dim]` over a cache that already holds this step's tokens.

    `"int8"` and `"fp8"` round the queries, and the keys of a float cache. Padding tokens give zeros.
    With a `window`, a query sees so many keys at most, its own included.
    """
    if not len(q) == len(sequences.page_table) == len(sequences.starts) == len(sequences.counts):
        raise ValueError(f"q has {len(q)} sequences, and so must page_table, starts and counts")
    chosen = paged_implementation(q, cache, precision, implementation, window)
    return _attend(q, cache, sequences, precision, chosen, scale or cache.head_dim**-0.5, window)


def paged_implementation(
    q: jax.Array,
    cache: PagedCache,
    precision: Precision = "float",
    implementation: Implementation | None = None,
    window: int | None = None,
) -> Implementation:
    """The implementation that `paged_attention` takes for these arrays, or their shapes."""
    kv_heads, width = cache.heads.kv_heads, cache.keys.shape[-1]

    def why_unsupported(name: Implementation) -> str | None:
        if window:
            return "it takes no sliding window"
        if width % HEAD_MULTIPLES[name]:
            return f"the cache's heads of {width} were laid out for another device"
        return dispatch.backend(__name__, name).why_unsupported(q, cache, precision)

    check_precision(precision)
    if q.ndim != 4 or q.shape[2] % kv_heads or q.shape[3] != cache.head_dim:
        raise ValueError(
            f"q is {list(q.shape)}, but the cache takes "
            f"[sequences, tokens, a multiple of {kv_heads} heads, {cache.head_dim}]"
        )
    return dispatch.choose("paged_attention", implementation, why_unsupported)


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _attend(
    q: jax.Array,
    cache: PagedCache,
    sequences: Sequences,
    precision: Precision,
    implementation: Implementation,
    scale: float,
    window: int | None,
) -> jax.Array:
    backend = dispatch.backend(__name__, implementation)

    def on_device(q: jax.Array, cache: PagedCache, sequences: Sequences) -> jax.Array:
        count, tokens, _, head_dim = q.shape
        queries = prepare(q, cache, sequences, precision, backend.ROW_MULTIPLE, scale, window)
        rows = backend.attend(queries, cache)[:, :, : tokens * queries.group, :head_dim]
        mixed = rows.reshape(count, -1, tokens, queries.group, head_dim).swapaxes(1, 2).reshape(q.shape)
        real = jnp.arange(tokens) < sequences.counts[:, None]
        return jnp.where(real[..., None, None], mixed, 0).astype(q.dtype)

    operands = (cache.heads.queries(q), cache, sequences)
    by_head = P("batch", None, "heads")
    mixed = on_each_device(on_device, operands, (by_head, cache.axes(), P("batch")), by_head)
    return cache.heads.outputs(mixed, q.shape[2])
