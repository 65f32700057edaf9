"""Random calls of fused attention, for checking its kernels on a device."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxq.kernels.backends.dispatch import Implementation
from jaxq.kernels.fused_attention import fused_attention
from jaxq.kernels.fused_attention.rotary import Rotary
from jaxq.kernels.fused_attention.step import AttentionStep
from jaxq.kernels.norm import Norm
from jaxq.kernels.paged_attention import PagedCache, paged_attention
from jaxq.kernels.paged_attention import example as paged


def example(
    rng: np.random.Generator, *, step: AttentionStep, cache: PagedCache
) -> Callable[[Implementation | None], jax.Array]:
    sequences, pages = paged.random_step(rng, step.sequences, len(step.q), cache.page_size)
    pool = paged.random_pool(rng, cache, pages)
    if (like := cache.key_offset) is not None:
        offset, spread = rng.standard_normal(like.shape), 2.0 ** rng.integers(2, size=like.shape)
        pool = dataclasses.replace(pool, key_offset=jnp.float32(offset), key_spread=jnp.float32(spread))
    q, k, v = (
        rng.standard_normal((1, *x.shape), np.float32).astype(x.dtype) for x in (step.q, step.k, step.v)
    )
    angles = rng.uniform(-np.pi, np.pi, step.rotary.cos.shape).astype(np.float32)
    rotary = jax.tree.map(lambda like: rng.uniform(0.5, 1.5, like.shape).astype(like.dtype), step.rotary)
    rotary = dataclasses.replace(rotary, cos=np.cos(angles), sin=np.sin(angles))
    sinks = None if step.sinks is None else 3 * rng.standard_normal(step.sinks.shape, np.float32)
    options: dict[str, Any] = {"window": step.window, "sinks": sinks}

    @partial(jax.jit, static_argnums=0)
    def run(implementation: Implementation | None, operands: Any) -> jax.Array:
        q, k, v, rotary, pool, sequences = operands
        output, pool = fused_attention(
            q, k, v, rotary, pool, sequences, step.precision, implementation, **options
        )
        # What was written shows in a second call.
        return jnp.stack([output, paged_attention(q, pool, sequences, step.precision, "xla", **options)])

    return partial(run, operands=(q, k, v, rotary, pool, sequences))


def tolerance(*, step: AttentionStep, **_: Any) -> float:
    return paged.tolerance(precision=step.precision)


def cases(dtype: DTypeLike) -> Iterator[tuple[str, dict[str, Any]]]:
    """Paged attention's, with norms."""
    for label, call in paged.cases(dtype):
        cache, (_, tokens, heads, head_dim) = call["cache"], call["q"].shape
        q: Any = ShapeDtypeStruct((tokens, heads, head_dim), dtype)
        k: Any = ShapeDtypeStruct((tokens, cache.heads.kv_heads, head_dim), dtype)
        angles: Any = ShapeDtypeStruct((tokens, head_dim // 2), jnp.float32)
        gain: Any = ShapeDtypeStruct((head_dim,), dtype)
        rotary = Rotary(angles, angles, Norm(gain, 1e-6), Norm(gain, 1e-6))
        step = AttentionStep(
            q, k, k, rotary, call["sequences"], call["sinks"], "float", head_dim**-0.5, call["window"]
        )
        yield label, {"step": step, "cache": cache}
