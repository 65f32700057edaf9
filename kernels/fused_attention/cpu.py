"""Fused attention on the CPU: one native call, which writes the cache in place."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels.backends import native
from jaxq.kernels.fused_attention.step import AttentionStep
from jaxq.kernels.paged_attention import PagedCache
from jaxq.kernels.paged_attention import cpu as paged

_ABSENT = np.zeros(0, np.float32)


def why_unsupported(step: AttentionStep, cache: PagedCache) -> str | None:
    if any(heads.dtype != jnp.float32 for heads in (step.q, step.k, step.v)) or step.precision != "float":
        return "it takes float32 heads, and does not round the queries"
    if cache.keys.dtype == jnp.float16 or cache.keys.shape[-1] != cache.head_dim:
        return "it writes neither float16 nor padded heads"
    return paged.why_unsupported(step.q[None], cache, step.precision)


def attend(
    step: AttentionStep, cache: PagedCache, instruction_set: str | None = None
) -> tuple[jax.Array, PagedCache]:
    """`instruction_set` is the best that this CPU has, unless a test names another."""
    rotary, sequences = step.rotary, step.sequences
    norms = rotary.q_norm, rotary.k_norm
    gains = [norm.weight if norm else None for norm in norms]
    optional = [*gains, rotary.query_scales, step.sinks, cache.key_offset, cache.key_spread]
    operands: list[Any] = [step.q, step.k, step.v, rotary.cos, rotary.sin]
    operands += [_ABSENT if array is None else array for array in optional]
    operands += [sequences.page_table, sequences.offsets(), sequences.starts, sequences.counts]
    names = (
        ("keys", "values") if cache.key_scales is None else ("keys", "values", "key_scales", "value_scales")
    )
    pages = [getattr(cache, name) for name in names]
    call = jax.ffi.ffi_call(
        native.ffi_target("jaxq_fused_attention"),
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (step.q, *pages)],
        vmap_method="sequential",
        input_output_aliases={len(operands) + index: 1 + index for index in range(len(pages))},
    )
    mixed, *written = call(
        *operands,
        *pages,
        norms=np.array(
            [(norm.epsilon, norm.offset) if norm else (0, 0) for norm in norms], np.float32
        ).ravel(),
        scale=np.float32(step.scale),
        window=step.window or 0,
        instruction_set=native.INSTRUCTION_SETS.index(instruction_set or native.instruction_sets()[-1]),
    )
    arrays: dict[str, Any] = dict(zip(names, written, strict=True))
    return mixed, dataclasses.replace(cache, **arrays)
