"""Fused attention on a TPU, for decoding: paged attention's kernel, with all that surrounds it.

The heads arrive and leave as the projections have them, side by side in a token's row. A block of tokens is
normed and rotated at once, a head at a time. A grid step then takes one token. Its key and value go into the
last of its pages, which attention has copied to VMEM anyway, and those slots are copied back meanwhile.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.attention.operands import to_levels
from jaxq.kernels.backends.tiles import padded_to_tiles, round_up
from jaxq.kernels.backends.tpu_chip import LANES, PACKED_ROWS, SUBLANES
from jaxq.kernels.backends.tpu_norm import normalized, with_loadable_gain
from jaxq.kernels.fused_attention.step import AttentionStep
from jaxq.kernels.norm import Norm
from jaxq.kernels.paged_attention import tpu as paged
from jaxq.kernels.paged_attention.cache import PagedCache
from jaxq.kernels.paged_attention.queries import Queries
from jaxq.kernels.paged_attention.tiles import QueryTiles, cut_into_tiles
from jaxq.kernels.paged_attention.tpu_write import write_token


class _ByToken(NamedTuple):
    """A block of tokens. A head `x` turns into `x * cos + (x rolled up) * up + (x rolled down) * down`."""

    q: Any  # [tokens, heads * width]
    k: Any
    v: Any
    cos: Any  # float32 [tokens, width]
    up: Any
    down: Any
    query_scales: Any  # float32 [tokens, 1], or None


class _ForAll(NamedTuple):
    """Each may be None."""

    q_norm: Norm | None
    k_norm: Norm | None
    sinks: Any  # float32 [kv_heads, rows, 1]
    key_offset: Any  # float32 [kv_heads, 1, width]
    key_spread: Any


class _Heads(NamedTuple):
    """Float32 scratch, since only such rows can be loaded and stored singly."""

    q: Any  # [heads, tokens, width]
    k: Any
    v: Any
    mixed: Any
    grouped: Any  # one token's queries, [kv_heads, rows, width]


def why_unsupported(step: AttentionStep, cache: PagedCache) -> str | None:
    if not step.sequences.decoding:
        return "it takes only steps of decoding"
    if {step.k.dtype, step.v.dtype} != {step.q.dtype}:
        return "it takes queries, keys and values of one type"
    return paged.why_unsupported(step.q, cache, step.precision)


def attend(step: AttentionStep, cache: PagedCache) -> tuple[jax.Array, PagedCache]:
    (tokens, heads, head_dim), (_, kv_heads, _, width) = step.q.shape, cache.keys.shape
    block_tokens, rows = min(tokens, PACKED_ROWS), round_up(heads // kv_heads, SUBLANES)
    tiles = cut_into_tiles(step.sequences, tokens, 1, cache.page_size, step.window)
    launch = paged.PagedLaunch(cache, step.sequences, tokens, rows, step.window)
    by_token, for_all = _by_token(step, width), _for_all(step, cache)

    def of_block(array: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec((block_tokens, array.shape[1]), lambda t, _: (jax.lax.div(t, block_tokens), 0))

    def whole(array: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec(array.shape, lambda t, _: (0,) * array.ndim)

    by_head = [(count, block_tokens, width) for count in (heads, kv_heads, kv_heads, heads)]
    scratch = _Heads(*(pltpu.VMEM(shape, jnp.float32) for shape in (*by_head, (kv_heads, rows, width))))
    first_paged = len(jax.tree.leaves((tiles, launch.tables, by_token, for_all)))
    mixed, written = pl.pallas_call(
        partial(_kernel, like=jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), step)),
        out_shape=jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), [by_token.q, launch.paged]),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(tokens,),
            in_specs=[
                launch.table_specs,
                jax.tree.map(of_block, by_token),
                jax.tree.map(whole, for_all),
                launch.paged_specs,
            ],
            out_specs=[of_block(by_token.q), launch.paged_specs],
            scratch_shapes=[launch.scratch, scratch, pltpu.SemaphoreType.DMA(())],
        ),
        input_output_aliases={first_paged + index: 1 + index for index in range(len(launch.paged))},
        compiler_params=launch.compiler_params,
        cost_estimate=launch.cost,
        name="fused_attention",
    )(tiles, launch.tables, by_token, for_all, launch.paged)
    cache = dataclasses.replace(cache, **dict(zip(paged.PAGED_FIELDS, written, strict=False)))
    return mixed.reshape(tokens, heads, width)[..., :head_dim], cache


def _by_token(step: AttentionStep, width: int) -> _ByToken:
    """All layers make the same tables of RoPE, so XLA makes them once for a step."""
    rotary = step.rotary
    q, k, v = (padded_to_tiles(x, width).reshape(len(x), -1) for x in (step.q, step.k, step.v))
    pairs = rotary.cos.shape[-1]
    cos = jnp.pad(jnp.tile(rotary.cos, 2), [(0, 0), (0, width - 2 * pairs)], constant_values=1)
    up = jnp.pad(rotary.sin, [(0, 0), (pairs, width - 2 * pairs)])
    down = jnp.pad(-rotary.sin, [(0, 0), (0, width - pairs)])
    scales = None if rotary.query_scales is None else rotary.query_scales[:, None].astype(jnp.float32)
    return _ByToken(q, k, v, cos, up, down, scales)


def _for_all(step: AttentionStep, cache: PagedCache) -> _ForAll:
    _, kv_heads, _, width = cache.keys.shape
    norms = (norm and with_loadable_gain(norm, width) for norm in (step.rotary.q_norm, step.rotary.k_norm))
    sinks = offset = spread = None
    if step.sinks is not None:
        sinks = padded_to_tiles(step.sinks.astype(jnp.float32).reshape(kv_heads, -1, 1), SUBLANES, 1)
    if cache.key_offset is not None and cache.key_spread is not None:
        offset = padded_to_tiles(cache.key_offset[:, None], width)
        padding = [(0, 0), (0, 0), (0, width - cache.head_dim)]
        spread = jnp.pad(cache.key_spread[:, None], padding, constant_values=1)
    return _ForAll(*norms, sinks, offset, spread)  # type: ignore[call-arg]


def _kernel(
    tiles: QueryTiles,
    table_refs: list[Any],
    by_token: _ByToken,
    for_all: _ForAll,
    _: list[Any],
    out_ref: Any,
    paged_refs: list[Any],
    scratch: paged.PagedScratch,
    heads: _Heads,
    semaphore: Any,
    *,
    like: AttentionStep,
) -> None:
    token, last = pl.program_id(0), pl.num_programs(0) - 1
    (count, block_tokens, width), kv_heads = heads.q.shape, heads.k.shape[0]
    in_block, group = jax.lax.rem(token, block_tokens), count // kv_heads
    row = pl.ds(in_block, 1)
    pl.when(in_block == 0)(partial(_start_block, by_token, for_all, heads, like))

    for head in range(count):
        heads.grouped[head // group, pl.ds(head % group, 1), :] = heads.q[head, row, :]
    queries = _queries(heads.grouped[...], for_all, like)

    def write(slot: jax.Array, block_start: jax.Array, *, wait: bool) -> None:
        k, v = heads.k[:, row, :], heads.v[:, row, :]
        if for_all.key_offset is not None:
            k = (k - for_all.key_offset[...]) / for_all.key_spread[...]
        position = tiles.first[token]
        page = table_refs[0][0, jax.lax.div(position, paged_refs[0].shape[2])]
        buffers = [buffer.at[slot] for buffer in scratch.buffers]
        write_token(k, v, buffers, position - block_start, paged_refs, page, semaphore, wait=wait)

    def finish(result: jax.Array) -> None:
        heads.grouped[...] = result
        for head in range(count):
            heads.mixed[head, row, :] = heads.grouped[head // group, pl.ds(head % group, 1), :]

    paged.attend_tile(tiles, table_refs, queries, paged_refs, scratch, group, finish, with_last_block=write)

    @pl.when((in_block == block_tokens - 1) | (token == last))
    def finish_block() -> None:
        @pl.loop(0, count)
        def store(head: jax.Array) -> None:
            out_ref[:, _lanes(head, width)] = heads.mixed[head].astype(out_ref.dtype)


def _start_block(by_token: _ByToken, for_all: _ForAll, heads: _Heads, like: AttentionStep) -> None:
    width, head_dim, pairs = heads.q.shape[2], like.q.shape[2], like.rotary.cos.shape[-1]

    def turned(source: Any, head: jax.Array, norm: Norm | None) -> jax.Array:
        x = source[:, _lanes(head, width)].astype(jnp.float32)
        x = x if norm is None else normalized(x, norm, head_dim)
        if not pairs:
            return x
        up, down = pltpu.roll(x, pairs, 1), pltpu.roll(x, width - pairs, 1)
        return x * by_token.cos[...] + up * by_token.up[...] + down * by_token.down[...]

    @pl.loop(0, heads.q.shape[0])
    def store_query(head: jax.Array) -> None:
        q = turned(by_token.q, head, for_all.q_norm)
        heads.q[head] = q if by_token.query_scales is None else q * by_token.query_scales[...]
        heads.mixed[head] = jnp.zeros_like(q)  # Padding tokens keep these.

    @pl.loop(0, heads.k.shape[0])
    def store_key_and_value(head: jax.Array) -> None:
        heads.k[head] = turned(by_token.k, head, for_all.k_norm)
        heads.v[head] = by_token.v[:, _lanes(head, width)].astype(jnp.float32)

    heads.grouped[...] = jnp.zeros_like(heads.grouped)


def _queries(q: jax.Array, for_all: _ForAll, like: AttentionStep) -> Queries:
    """What `paged_attention.queries.prepare` makes of one token's heads."""
    sinks = None if for_all.sinks is None else for_all.sinks[...]
    if for_all.key_offset is not None:
        if sinks is not None:
            sinks -= like.scale * (q * for_all.key_offset[...]).sum(-1, keepdims=True)
        q *= for_all.key_spread[...]
    values, scales = (
        (q.astype(like.q.dtype), None) if like.precision == "float" else to_levels(q, like.precision)
    )
    return Queries(values, scales, sinks, like.q.dtype, like.scale, like.precision, like.window)


def _lanes(head: jax.Array, width: int) -> pl.Slice:
    return pl.ds(pl.multiple_of(head * width, LANES), width)
