"""The KV cache of a whole decoder: how large it is, and its first contents."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxq.errors import JaxqError
from jaxq.kernels import dispatch
from jaxq.kernels.attention.paged import PAGE_SIZE, PagedCache
from jaxq.loading.memory import free_bytes, require_memory
from jaxq.loading.options import LoadOptions
from jaxq.models.decoder import Block, Rotation, Trunk
from jaxq.models.decoder_config import DecoderConfig

MAX_BATCH = 16

# A CPU's memory is shared with everything else that the user runs, so the cache takes little of it.
_CPU_CONTEXT_BYTES = 2**30
_CPU_SHARED_BYTES = 2**28
_SAMPLE_TOKENS = 64


@dataclass(frozen=True)
class CachePlan:
    """`context` is the most tokens in one request. All requests share the `pages`."""

    context: int
    pages: int
    dtype: jnp.dtype
    centres_keys: bool


def plan_cache(config: DecoderConfig, options: LoadOptions, weight_bytes: int, source: str) -> CachePlan:
    """The cache that fits beside weights that are still to be loaded."""
    longest = config.max_position_embeddings
    if options.context and options.context > longest:
        raise JaxqError(f"context is {options.context}, but {source} was made for at most {longest} tokens")
    page_bytes = _page_bytes(config, options.cache_dtype)
    # The other half is for the steps' temporaries.
    spare = max(free_bytes() - weight_bytes, 0) // 2
    on_cpu = dispatch.target_device_kind() == "cpu"
    context_bytes = min(spare, _CPU_CONTEXT_BYTES) if on_cpu else spare
    context = options.context or min(longest, max(context_bytes // page_bytes, 1) * PAGE_SIZE)
    context_pages = -(-context // PAGE_SIZE)
    shared_bytes = min(spare, _CPU_SHARED_BYTES) if on_cpu else spare
    pages = max(context_pages, min(MAX_BATCH * context_pages, shared_bytes // page_bytes))
    require_memory(
        weight_bytes + pages * page_bytes,
        f"{source} with a context of {context} tokens",
        "choose fewer bits with --quantize, a shorter --context, or a smaller model",
    )
    centres_keys = options.kv_cache == "int8" or options.attention != "float"
    return CachePlan(context, pages, options.cache_dtype, centres_keys)


def empty_caches(trunk: Trunk, plan: CachePlan, sample_ids: list[int]) -> list[PagedCache]:
    """One for each layer. Where keys get rounded, their usual offsets are measured on `sample_ids` first."""
    config = trunk.config
    samples = (
        _sample_keys(trunk, plan.context, sample_ids) if plan.centres_keys else [None] * len(trunk.layers)
    )
    return [
        _empty(plan.pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim, plan.dtype, sample)
        for sample in samples
    ]


_empty = jax.jit(PagedCache.empty, static_argnums=range(5))


def _page_bytes(config: DecoderConfig, dtype: jnp.dtype) -> int:
    layer = _empty.eval_shape(1, PAGE_SIZE, config.num_key_value_heads, config.head_dim, dtype)
    return config.num_hidden_layers * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(layer))


def _sample_keys(trunk: Trunk, context: int, ids: list[int]) -> list[jax.Array | None]:
    x = trunk.embed(jnp.resize(jnp.asarray(ids), (1, _SAMPLE_TOKENS)))
    # The model reads the text as it is. Its keys are then turned as if spread over the context, so that the
    # channels that RoPE turns average out.
    positions = jnp.arange(_SAMPLE_TOKENS)
    natural, spread = trunk.rotation(positions), trunk.rotation(positions * context // _SAMPLE_TOKENS)
    samples: list[jax.Array | None] = []
    for block in trunk.layers:
        samples.append(_keys(block, x, spread)[0])
        x, _ = block(x, natural)
    return samples


@jax.jit
def _keys(block: Block, x: jax.Array, rotation: Rotation) -> jax.Array:
    return block.self_attn.project(block.input_layernorm(x), rotation)[1]
