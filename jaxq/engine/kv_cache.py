"""The KV cache of a whole decoder: how large it is, and its first contents."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jaxq.errors import JaxqError
from jaxq.kernels import dispatch
from jaxq.kernels.attention.paged import PAGE_SIZE, PagedCache
from jaxq.kernels.mesh import devices_along, partition
from jaxq.kernels.tiles import cdiv
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.trunk import Trunk, run_block
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.placement import bytes_per_device, with_sharding

MAX_BATCH = 16

# A CPU's memory is shared with everything else that the user runs, so the cache takes little of it.
_CPU_CONTEXT_BYTES = 2**30
_CPU_SHARED_BYTES = 2**28
_SAMPLE_TOKENS = 64


@dataclass(frozen=True)
class CachePlan:
    """`context` is the most tokens in one request. The requests of each replica share its `pages`."""

    context: int
    pages: int
    dtype: jnp.dtype
    centres_keys: bool
    mesh: Mesh | None = None

    @property
    def replicas(self) -> int:
        return devices_along(self.mesh, "batch")


def plan_cache(config: DecoderConfig, options: LoadOptions, spare: int, source: str) -> CachePlan:
    """The cache for `spare` bytes on each device, or the least that holds the context asked for."""
    longest = config.longest_context
    if options.context and options.context > longest:
        raise JaxqError(f"context is {options.context}, but {source} was made for at most {longest} tokens")
    centres_keys = options.kv_cache == "int8" or options.attention != "float"
    plan = CachePlan(PAGE_SIZE, 1, options.cache_dtype, False, options.mesh)
    page_bytes = bytes_per_device(described_caches(config, plan))
    # The other half is for the steps' temporaries.
    spare = max(spare, 0) // 2
    on_cpu = dispatch.target_device_kind() == "cpu"
    context_bytes = min(spare, _CPU_CONTEXT_BYTES) if on_cpu else spare
    context = options.context or min(longest, max(context_bytes // page_bytes, 1) * PAGE_SIZE)
    context_pages = cdiv(context, PAGE_SIZE)
    shared_bytes = min(spare, _CPU_SHARED_BYTES) if on_cpu else spare
    pages = max(context_pages, min(MAX_BATCH * context_pages, shared_bytes // page_bytes))
    return replace(plan, context=context, pages=pages, centres_keys=centres_keys)


def described_caches(config: DecoderConfig, plan: CachePlan) -> list[PagedCache]:
    """What `empty_caches` gives, without memory."""
    keys = jax.ShapeDtypeStruct((_SAMPLE_TOKENS, config.num_key_value_heads, config.head_dim), jnp.float32)
    layer = jax.eval_shape(partial(_empty, config, plan), keys if plan.centres_keys else None)
    if mesh := plan.mesh:
        layer = jax.tree.map(
            lambda a, axes: with_sharding(a, NamedSharding(mesh, partition(mesh, axes, a.shape))),
            layer,
            layer.axes(),
        )
    return [layer] * config.num_hidden_layers


def empty_caches(trunk: Trunk, plan: CachePlan, sample_ids: list[int]) -> list[PagedCache]:
    """One for each layer. Where keys get rounded, their usual offsets are measured on `sample_ids` first."""
    samples = (
        _sample_keys(trunk, plan.context, sample_ids) if plan.centres_keys else [None] * len(trunk.layers)
    )
    return list(map(_cache_maker(trunk.config, plan), samples))


@cache
def _cache_maker(config: DecoderConfig, plan: CachePlan) -> Callable[[jax.Array | None], PagedCache]:
    shardings = jax.tree.map(lambda leaf: leaf.sharding, described_caches(config, plan)[0])
    return jax.jit(partial(_empty, config, plan), out_shardings=shardings if plan.mesh else None)


def _empty(config: DecoderConfig, plan: CachePlan, sample: jax.Array | None) -> PagedCache:
    shape = (plan.replicas * plan.pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
    return PagedCache.empty(*shape, plan.dtype, sample, devices_along(plan.mesh, "heads"))


def _sample_keys(trunk: Trunk, context: int, ids: list[int]) -> list[jax.Array | None]:
    tokens, positions = jnp.resize(jnp.asarray(ids), (1, _SAMPLE_TOKENS)), jnp.arange(_SAMPLE_TOKENS)
    # The model reads the text as it is. Its keys are then turned as if spread over the context, so that the
    # channels that RoPE turns average out.
    x, natural = trunk.begin(tokens)
    _, spread = trunk.begin(tokens, positions * context // _SAMPLE_TOKENS)
    samples: list[jax.Array | None] = []
    for block in trunk.layers:
        samples.append(run_block(block, x, spread)[1].keys[0])
        x, _ = run_block(block, x, natural)
    return samples
