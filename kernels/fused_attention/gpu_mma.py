"""Fused attention for Ampere, Ada and Blackwell: `gpu_kernel` around paged attention's walk by `mma`."""

from collections.abc import Callable
from typing import Any

import jax

from jaxq.kernels.attention.gpu_softmax import GpuSoftmax
from jaxq.kernels.fused_attention import gpu_kernel
from jaxq.kernels.fused_attention.step import AttentionStep
from jaxq.kernels.paged_attention import gpu_mma as paged
from jaxq.kernels.paged_attention.cache import PAGE_SIZE, PagedCache
from jaxq.kernels.paged_attention.gpu_tiles import LaunchShape, Work


def why_unsupported(step: AttentionStep, cache: PagedCache) -> str | None:
    return gpu_kernel.why_unsupported(step, cache) or paged.why_unsupported(step.q, cache, step.precision)


def attend(step: AttentionStep, cache: PagedCache) -> tuple[jax.Array, PagedCache]:
    def walk_for(layout: LaunchShape) -> gpu_kernel.PageWalk:
        return gpu_kernel.PageWalk(PAGE_SIZE, paged.walk_scratch(layout, step.q.dtype), None, _walk)

    return gpu_kernel.attend(step, cache, "fused_attention_mma", walk_for)


def _walk(work: Work, pages: dict[str, Any], buffers: Any, _: None, queries: Callable[[], Any]) -> GpuSoftmax:
    return paged.walk(work, pages, buffers, work.rates(None), "float", queries)
