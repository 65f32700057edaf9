"""Fused attention on Hopper: `gpu_kernel` around paged attention's walk by TMA and wgmma."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.kernels.attention.gpu_softmax import GpuSoftmax
from jaxq.kernels.backends import hopper
from jaxq.kernels.fused_attention import gpu_kernel
from jaxq.kernels.fused_attention.step import AttentionStep
from jaxq.kernels.paged_attention import gpu as paged
from jaxq.kernels.paged_attention.cache import PagedCache
from jaxq.kernels.paged_attention.gpu_tiles import ROWS, LaunchShape, Work


def why_unsupported(step: AttentionStep, cache: PagedCache) -> str | None:
    return gpu_kernel.why_unsupported(step, cache) or paged.why_unsupported(step.q, cache, step.precision)


def attend(step: AttentionStep, cache: PagedCache) -> tuple[jax.Array, PagedCache]:
    def walk_for(layout: LaunchShape) -> gpu_kernel.PageWalk:
        slots, converted, pipeline = paged.walk_scratch(layout, step.q.dtype, cache)
        q = hopper.swizzled((ROWS, cache.head_dim), step.q.dtype)
        return gpu_kernel.PageWalk(paged.STEP_KEYS, [q, slots, converted], pipeline, _walk)

    return gpu_kernel.attend(step, cache, "fused_attention", walk_for)


def _walk(
    work: Work, pages: dict[str, Any], buffers: Any, pipeline: hopper.TmaPipeline, queries: Callable[[], Any]
) -> GpuSoftmax:
    q, slots, converted = buffers

    def start() -> None:
        q[...] = plgpu.load(queries(), layout=hopper.MATRIX, optimized=False)  # wgmma reads it swizzled.
        plgpu.commit_smem()

    return paged.walk(work, pages, q, slots, converted, pipeline, start, work.rates(None))
