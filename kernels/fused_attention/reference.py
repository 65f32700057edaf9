"""The definition of fused attention: the norms and RoPE by XLA, then paged attention on its own kernel."""

import jax

from jaxq.kernels.backends.dispatch import Implementation
from jaxq.kernels.fused_attention.step import AttentionStep
from jaxq.kernels.paged_attention import PagedCache, write_and_attend


def attend(
    step: AttentionStep, cache: PagedCache, implementation: Implementation | None = None
) -> tuple[jax.Array, PagedCache]:
    q, k = step.rotary.queries(step.q), step.rotary.keys(step.k)
    mixed, cache = write_and_attend(
        q[None],
        k[None],
        step.v[None],
        cache,
        step.sequences,
        step.precision,
        implementation,
        scale=step.scale,
        window=step.window,
        sinks=step.sinks,
    )
    return mixed[0], cache
