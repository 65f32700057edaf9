"""Paged attention that takes in the norms of the queries and keys, RoPE, and the cache's write.

A back end is a module with these functions, for one device's share of a call:

- `why_unsupported(step, cache)`: why it declines the call, or None. It looks only at shapes, types and static
  fields;
- `attend(step, cache)`: the output, which is like `step.q` and zero for padding, and the cache with the
  step's keys and values. Those are centred and rounded as by `PagedCache.entries`.

The reference takes what they decline.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxq.kernels.attention.operands import Precision
from jaxq.kernels.backends.dispatch import Backend, Implementation, Operation
from jaxq.kernels.backends.mesh import on_each_device
from jaxq.kernels.fused_attention import reference
from jaxq.kernels.fused_attention.rotary import Rotary
from jaxq.kernels.fused_attention.step import AttentionStep
from jaxq.kernels.paged_attention import PagedCache, Sequences, check_step, write_and_attend
from jaxq.kernels.paged_attention.cache import BY_HEAD
from jaxq.kernels.paged_attention.heads import HeadSpread

OPERATION = Operation(
    "fused_attention",
    __name__,
    [
        Backend("cpu", needs="cpu"),
        Backend("tpu", needs="tpu"),
        Backend("gpu", needs="wgmma"),
        Backend("gpu_mma", needs="mma"),
    ],
)


def fused_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    rotary: Rotary,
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
    """`write_and_attend` of `rotary.queries(q)`, `rotary.keys(k)` and `v`."""
    heads = cache.heads
    if sees_ahead is not None or heads.lanes > 1:
        operands = rotary.queries(q), rotary.keys(k), v, cache, sequences, precision, implementation
        return write_and_attend(*operands, scale=scale, window=window, sinks=sinks, sees_ahead=sees_ahead)
    cache.check(k, v)
    check_step(q, cache, sequences, precision, scale, window, sinks)
    step = AttentionStep(
        heads.queries(q),
        heads.keys(k),
        heads.keys(v),
        _for_each_token(rotary, q.shape[:2]),
        sequences,
        None if sinks is None else heads.queries(sinks[:, None])[:, 0],
        precision,
        float(scale or cache.head_dim**-0.5),
        cache.effective_window(window, sequences),
    )
    on_device = partial(_on_device, implementation=implementation)
    mixed, written = on_each_device(
        on_device, (step, cache), (_axes(step), cache.axes()), (BY_HEAD, cache.axes())
    )
    return heads.outputs(mixed, q.shape[2]), written


def _for_each_token(rotary: Rotary, tokens: tuple[int, ...]) -> Rotary:
    cos, sin = (jnp.broadcast_to(array, (*tokens, array.shape[-1])) for array in (rotary.cos, rotary.sin))
    scales = None if rotary.query_scales is None else jnp.broadcast_to(rotary.query_scales, tokens)
    return dataclasses.replace(rotary, cos=cos, sin=sin, query_scales=scales)


def _axes(step: AttentionStep) -> AttentionStep:
    by_field = {
        **dict.fromkeys("qkv", BY_HEAD),
        "rotary": jax.tree.map(lambda array: P() if array.ndim == 1 else P("batch"), step.rotary),
        "sequences": P("batch"),
        "sinks": None if step.sinks is None else P("heads"),
    }
    return dataclasses.replace(step, **by_field)


def _on_device(
    step: AttentionStep, cache: PagedCache, implementation: Implementation | None
) -> tuple[jax.Array, PagedCache]:
    sequences, tokens = step.sequences, step.q.shape[1]
    step = dataclasses.replace(
        step,
        q=step.q[0],
        k=step.k[0],
        v=step.v[0],
        rotary=jax.tree.map(lambda array: array if array.ndim == 1 else array[0], step.rotary),
        sequences=sequences.resized(tokens) if sequences.decoding else sequences,
    )
    own = dataclasses.replace(cache, heads=HeadSpread(cache.keys.shape[1]))
    variant = f"{step.precision}, {cache.keys.dtype} cache, heads of {cache.head_dim}"
    backend = OPERATION.choose(implementation, lambda each: each.module.why_unsupported(step, own), variant)
    if backend == OPERATION.reference:
        mixed, own = reference.attend(step, own, implementation)
    else:
        OPERATION.record_call(step=step, cache=own)
        mixed, own = _attend(step, own, backend)
    return mixed[None], dataclasses.replace(own, heads=cache.heads)


@partial(jax.jit, static_argnames="backend")
def _attend(step: AttentionStep, cache: PagedCache, backend: Backend) -> tuple[jax.Array, PagedCache]:
    return backend.module.attend(step, cache)
