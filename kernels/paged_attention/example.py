"""Random calls of paged attention, for checking its kernels on a device."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxq.kernels.attention.operands import Precision
from jaxq.kernels.backends.dispatch import Implementation
from jaxq.kernels.backends.tiles import cdiv
from jaxq.kernels.paged_attention import PAGE_SIZE, PagedCache, Sequences, paged_attention, write_and_attend
from jaxq.kernels.paged_attention.heads import HeadSpread

_USED_ENTRIES = 5  # Only this many sequences have tokens, which keeps the pool small.
# A past this long gives keys to every split of the context.
_LONGEST_PAST = 2500


def example(
    rng: np.random.Generator,
    *,
    q: Any,
    cache: PagedCache,
    sequences: Sequences,
    precision: Precision,
    window: int | None,
    sinks: Any,
    writes: bool,
) -> Callable[[Implementation | None], jax.Array]:
    """A call with the recorded tokens and page table, which set the tiles and splits, and a small pool."""
    step, pages = random_step(rng, sequences, q.shape[1], cache.page_size)
    kv_heads = cache.keys.shape[1]

    def normal(shape: tuple[int, ...], dtype: DTypeLike, deviation: float = 1) -> Any:
        return (rng.standard_normal(shape, np.float32) * deviation).astype(dtype)

    pool = random_pool(rng, cache, pages)
    k, v = (normal((*q.shape[:2], kv_heads, cache.head_dim), q.dtype) for _ in "kv")
    options: dict[str, Any] = {
        "window": window,
        "sinks": None if sinks is None else normal(sinks.shape, sinks.dtype, 3),
    }

    @partial(jax.jit, static_argnums=0)
    def run(implementation: Implementation | None, operands: Any) -> jax.Array:
        q, k, v, pool, step = operands
        if not writes:
            return paged_attention(q, pool, step, precision, implementation, **options)
        output, pool = write_and_attend(q, k, v, pool, step, precision, implementation, **options)
        # What was written shows in a second call.
        return jnp.stack([output, paged_attention(q, pool, step, precision, "xla", **options)])

    return partial(run, operands=(normal(q.shape, q.dtype, 2), k, v, pool, step))


def tolerance(*, precision: Precision, **_: Any) -> float:
    return 0.08 if precision == "fp8" else 0.02


def cases(dtype: DTypeLike) -> Iterator[tuple[str, dict[str, Any]]]:
    per_entry = ShapeDtypeStruct((4,), jnp.int32)
    for cache_dtype in (dtype, jnp.int8):
        cache = jax.eval_shape(partial(PagedCache.empty, 1, PAGE_SIZE, 2, 128, cache_dtype))
        for label, tokens, window in [("decoding", 4, None), ("mixed step, window and sinks", 128, 100)]:
            table: Any = (ShapeDtypeStruct((4, 32), jnp.int32), per_entry, per_entry, window is None)
            arguments = {
                "q": ShapeDtypeStruct((1, tokens, 8, 128), dtype),
                "cache": cache,
                "sequences": Sequences(*table),
                "precision": "float",
                "window": window,
                "sinks": window and ShapeDtypeStruct((8,), jnp.float32),
                "writes": True,
            }
            yield f"{label}, {cache.keys.dtype} cache", arguments


def random_pool(rng: np.random.Generator, like: PagedCache, pages: int) -> PagedCache:
    """A cache of so many full pages, whose keys are not centred."""

    def random_pages(array: Any) -> Any:
        shape = (pages, *array.shape[1:])
        if array.ndim == 3:
            return rng.uniform(0.01, 0.02, shape).astype(np.float32)
        if array.dtype == jnp.int8:
            return rng.integers(-127, 128, shape, np.int8)
        return rng.standard_normal(shape, np.float32).astype(array.dtype)

    plain = dataclasses.replace(like, key_offset=None, key_spread=None, heads=HeadSpread(like.keys.shape[1]))
    return jax.tree.map(random_pages, plain)


def random_step(
    rng: np.random.Generator, like: Sequences, tokens: int, page_size: int
) -> tuple[Sequences, int]:
    """A few sequences, the first with the longest past and the last perhaps a prompt, and their pages."""
    entries, width = like.page_table.shape
    used, capacity = min(_USED_ENTRIES, entries, tokens), width * page_size
    starts, counts = np.zeros((2, entries), np.int32)
    counts[:used] = 1
    if not like.decoding:
        counts[used - 1] = min(tokens - used + 1, capacity)
    starts[:used] = np.minimum(_LONGEST_PAST // 3 ** np.arange(used), capacity - counts[:used])
    owned = np.arange(width) < cdiv(starts + counts, page_size)[:, None]
    table = np.zeros((entries, width), np.int32)
    table[owned] = rng.permutation(owned.sum())
    return Sequences(jnp.asarray(table), jnp.asarray(starts), jnp.asarray(counts), like.decoding), int(
        owned.sum()
    )
