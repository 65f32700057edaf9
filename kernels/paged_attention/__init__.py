"""Causal attention over a paged cache, for a flat batch of tokens from many sequences.

Each back end is a module with these functions, for one device's share of a call:

- `attend(queries, new, cache, sequences)`: writes the `new` entries, if any, and gives floats shaped like
  `queries.values`, and the cache. The rows of padding tokens may hold anything;
- in a kernel, `why_unsupported(q, cache, precision)`: why its `ACCEPTS` leave the call out, or None.

Only the CPU's `attend` and the reference's also take `sees_ahead`.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxq.kernels.attention.operands import Precision, check_precision
from jaxq.kernels.backends.dispatch import Backend, Implementation, Operation
from jaxq.kernels.backends.mesh import on_each_device
from jaxq.kernels.paged_attention.cache import BY_HEAD, PAGE_SIZE, PagedCache
from jaxq.kernels.paged_attention.lanes import in_own_lane
from jaxq.kernels.paged_attention.queries import prepare
from jaxq.kernels.sequences import Sequences

__all__ = [
    "PAGE_SIZE",
    "PagedCache",
    "Sequences",
    "check_step",
    "paged_attention",
    "write_and_attend",
]

OPERATION = Operation(
    "paged_attention",
    __name__,
    [
        Backend("cpu", needs="cpu"),
        Backend("tpu", needs="tpu"),
        Backend("gpu", needs="wgmma"),
        Backend("gpu_mma", needs="mma"),
    ],
)

_KeysAndValues = tuple[jax.Array, jax.Array]


class _Options(NamedTuple):
    precision: Precision
    implementation: Implementation | None
    scale: float | None
    window: int | None


def paged_attention(
    q: jax.Array,
    cache: PagedCache,
    sequences: Sequences,
    precision: Precision = "float",
    implementation: Implementation | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: jax.Array | None = None,
    sees_ahead: jax.Array | None = None,
) -> jax.Array:
    """Attends `q` `[replicas, tokens, heads, head_dim]` over a cache that already holds this step's tokens.

    `"int8"` and `"fp8"` round the queries, and the keys of a float cache. Padding tokens give zeros.
    With a `window`, a query sees so many keys at most, its own included, and earlier pages are not read.
    `sinks` `[heads]` are one more logit in each softmax's denominator.
    With `sees_ahead` `[replicas, tokens]`, a query also sees so many of the step's next keys.
    """
    options = _Options(precision, implementation, scale, window)
    return _step(q, None, cache, sequences, sinks, sees_ahead, options)[0]


def write_and_attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: PagedCache,
    sequences: Sequences,
    precision: Precision = "float",
    implementation: Implementation | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: jax.Array | None = None,
    sees_ahead: jax.Array | None = None,
) -> tuple[jax.Array, PagedCache]:
    """Writes `k` and `v` to the cache, and does `paged_attention`. Gives the output and the new cache."""
    cache.check(k, v)
    if k.shape[:2] != q.shape[:2]:
        raise ValueError(f"q is {list(q.shape)} and k is {list(k.shape)}, but they must have the same tokens")
    new = cache.heads.keys(k), cache.heads.keys(v)
    return _step(
        q, new, cache, sequences, sinks, sees_ahead, _Options(precision, implementation, scale, window)
    )


def _choose(
    q: jax.Array,
    cache: PagedCache,
    precision: Precision,
    requested: Implementation | None,
    is_causal: bool = True,
) -> Backend:
    def why_unsupported(backend: Backend) -> str | None:
        if not is_causal and backend.needs != "cpu":
            return "it takes only causal attention"
        return backend.module.why_unsupported(q, cache, precision)

    variant = f"{precision}, {cache.keys.dtype} cache, heads of {cache.head_dim}"
    return OPERATION.choose(requested, why_unsupported, variant)


def check_step(
    q: jax.Array,
    cache: PagedCache,
    sequences: Sequences,
    precision: Precision,
    scale: float | None,
    window: int | None,
    sinks: jax.Array | None,
) -> None:
    check_precision(precision)
    kv_heads = cache.heads.kv_heads
    if q.ndim != 4 or q.shape[2] % kv_heads or q.shape[3] != cache.head_dim:
        raise ValueError(
            f"q is {list(q.shape)}, but the cache takes "
            f"[replicas, tokens, a multiple of {kv_heads} heads, {cache.head_dim}]"
        )
    if window is not None and window < 1:
        raise ValueError(f"window is {window}, but a query sees its own key: pass 1 or more, or None")
    if scale is not None and not scale > 0:
        raise ValueError(f"scale is {scale}: pass a number above 0, or None")
    if sinks is not None and sinks.shape != q.shape[2:3]:
        raise ValueError(f"sinks is {list(sinks.shape)}, not one for each of {q.shape[2]} heads")
    sequences.check("q", q, cache)


def _step(
    q: jax.Array,
    new: _KeysAndValues | None,
    cache: PagedCache,
    sequences: Sequences,
    sinks: jax.Array | None,
    sees_ahead: jax.Array | None,
    options: _Options,
) -> tuple[jax.Array, Any]:
    """The output and, if there are `new` keys and values, the cache with them."""
    check_step(q, cache, sequences, options.precision, options.scale, options.window, sinks)
    if sinks is not None:
        sinks = cache.heads.queries(sinks[:, None])[:, 0]

    def on_device(
        q: jax.Array,
        new: _KeysAndValues | None,
        cache: PagedCache,
        sequences: Sequences,
        sinks: Any,
        sees_ahead: Any,
    ) -> tuple[jax.Array, PagedCache | None]:
        backend = _choose(q, cache, options.precision, options.implementation, is_causal=sees_ahead is None)
        OPERATION.record_call(
            q=q,
            cache=cache,
            sequences=sequences,
            precision=options.precision,
            window=options.window,
            sinks=sinks,
            writes=new is not None,
        )

        def attend(by_token: Any, sequences: Sequences) -> tuple[jax.Array, PagedCache | None]:
            q, new, sees_ahead = by_token
            return _attend(q, new, cache, sequences, sinks, sees_ahead, options, backend)

        return in_own_lane(attend, (q, new, sees_ahead), cache, sequences)

    operands = (cache.heads.queries(q), new, cache, sequences, sinks, sees_ahead)
    by_head, by_replica = None if sinks is None else P("heads"), None if sees_ahead is None else P("batch")
    axes = (BY_HEAD, new and BY_HEAD, cache.axes(), P("batch"), by_head, by_replica)
    mixed, written = on_each_device(on_device, operands, axes, (BY_HEAD, new and cache.axes()))
    return cache.heads.outputs(mixed, q.shape[2]), written


@partial(jax.jit, static_argnames=("options", "backend"))
def _attend(
    q: jax.Array,
    new: _KeysAndValues | None,
    cache: PagedCache,
    sequences: Sequences,
    sinks: jax.Array | None,
    sees_ahead: jax.Array | None,
    options: _Options,
    backend: Backend,
) -> tuple[jax.Array, PagedCache | None]:
    tokens, scale = q.shape[1], float(options.scale or cache.head_dim**-0.5)
    if sequences.decoding:
        sequences = sequences.resized(tokens)
    window = cache.effective_window(options.window, sequences)
    queries = prepare(q[0], cache, sinks, options.precision, scale, window)
    entries = None if new is None else cache.entries(new[0][0], new[1][0])
    ahead = {} if sees_ahead is None else {"sees_ahead": sees_ahead[0]}
    mixed, cache = backend.module.attend(queries, entries, cache, sequences, **ahead)
    mixed = mixed[..., : cache.head_dim].reshape(q.shape)
    output = jnp.where(cache.holds(sequences, tokens)[:, None, None], mixed, 0).astype(q.dtype)
    return output, None if new is None else cache
