"""Paged attention in Pallas for TPU, for decoding and for chunks of a prompt.

A grid step takes a block of one sequence's rows, for all heads at once, since a page holds them side by side.
It copies only the pages in use, a block ahead of the arithmetic, even into the next step.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.attention.levels import Precision, to_levels
from jaxq.kernels.attention.paged.cache import PagedCache
from jaxq.kernels.attention.paged.queries import Queries
from jaxq.kernels.attention.tpu_softmax import Softmax, product
from jaxq.kernels.tiles import padded_to_tiles
from jaxq.kernels.tpu_chip import LANES, SUBLANES, VMEM_BYTES, block_size

ROW_MULTIPLE = SUBLANES

BLOCK_KEYS = 256
# Summed over the heads.
BLOCK_ROWS = 2048

# A block of keys and one of values, each twice, take at most half of VMEM.
_MOST_TOKEN_BYTES = VMEM_BYTES // (8 * BLOCK_KEYS)


def why_unsupported(q: jax.Array, cache: PagedCache, precision: Precision) -> str | None:
    _, kv_heads, page_size, width = cache.keys.shape
    if cache.keys.dtype == jnp.float16:
        return "the TPU has no float16: keep the cache in bfloat16"
    if BLOCK_KEYS % page_size or page_size * cache.keys.dtype.itemsize % 32:
        return f"a page of {page_size} {cache.keys.dtype} keys is not whole tiles that divide {BLOCK_KEYS}"
    if kv_heads * width * cache.keys.dtype.itemsize > _MOST_TOKEN_BYTES:
        return f"{kv_heads} heads of {width} do not fit on one chip"
    return None


def attend(queries: Queries, cache: PagedCache) -> jax.Array:
    rows = queries.rows.astype(jnp.float32) if queries.rows.dtype == jnp.float16 else queries.rows
    count, heads, row_count, width = rows.shape
    page_size = cache.keys.shape[2]
    block_rows = min(row_count, block_size(row_count, BLOCK_ROWS // heads, 32))
    paged = [cache.keys, cache.values]
    buffers = [pltpu.VMEM((2, heads, BLOCK_KEYS, width), cache.keys.dtype)] * 2
    for scales in (cache.key_scales, cache.value_scales):
        if scales is not None:
            paged.append(padded_to_tiles(scales, LANES))
            buffers.append(pltpu.VMEM((2, BLOCK_KEYS // page_size, paged[-1].shape[1]), jnp.float32))

    def of_rows(lanes: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, heads, block_rows, lanes), lambda s, i, *scalars: (s, 0, i, 0))

    # The lengths are unknown here, so the estimate is for a table that is half full.
    keys = queries.page_table.size * page_size // 2
    return pl.pallas_call(
        partial(_kernel, group=queries.group, precision=queries.precision),
        out_shape=jax.ShapeDtypeStruct(
            rows.shape, jnp.bfloat16 if rows.dtype == jnp.bfloat16 else jnp.float32
        ),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(count, pl.cdiv(row_count, block_rows)),
            in_specs=[of_rows(width), of_rows(1), [pl.BlockSpec(memory_space=pl.ANY)] * len(paged)],
            out_specs=of_rows(width),
            scratch_shapes=[
                buffers,
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SMEM((1,), jnp.int32),
                Softmax.scratch(heads, block_rows, keys=BLOCK_KEYS, width=width),
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary", "arbitrary"), vmem_limit_bytes=VMEM_BYTES
        ),
        cost_estimate=pl.CostEstimate(
            flops=4 * keys * heads * row_count * width,
            transcendentals=keys * heads * row_count,
            bytes_accessed=2 * keys * heads * width * cache.keys.dtype.itemsize,
        ),
        name="paged_attention",
    )(queries.page_table, queries.starts, queries.lengths, rows, queries.scales, paged)


@dataclass(frozen=True)
class _Pages:
    """Copies of blocks of pages into two slots, which take turns."""

    table_ref: Any
    paged_refs: list[Any]
    buffers: list[Any]
    semaphores: Any

    def copy(self, sequence: Any, block: Any, end: Any, slot: Any, *, wait: bool) -> None:
        """Starts, or waits for, the block's pages that hold keys before `end`."""
        page_size = self.paged_refs[0].shape[2]
        block_pages = BLOCK_KEYS // page_size

        @pl.loop(0, jnp.minimum(pl.cdiv(end, page_size) - block * block_pages, block_pages))
        def copy_page(index: jax.Array) -> None:
            page = self.table_ref[sequence, block * block_pages + index]
            for paged, buffer in zip(self.paged_refs, self.buffers, strict=True):
                if paged.ndim == 4:
                    slots = pl.ds(pl.multiple_of(index * page_size, page_size), page_size)
                    ends = paged.at[page], buffer.at[slot, :, slots]
                else:
                    ends = paged.at[pl.ds(page, 1)], buffer.at[slot, pl.ds(index, 1)]
                transfer = pltpu.make_async_copy(*ends, self.semaphores.at[slot])
                transfer.wait() if wait else transfer.start()


def _kernel(
    table_ref: Any,
    starts_ref: Any,
    lengths_ref: Any,
    rows_ref: Any,
    scales_ref: Any,
    paged_refs: list[Any],
    out_ref: Any,
    buffers: list[Any],
    semaphores: Any,
    slot_ref: Any,
    softmax: Softmax,
    *,
    group: int,
    precision: Precision,
) -> None:
    pages = _Pages(table_ref, paged_refs, buffers, semaphores)
    block_rows = rows_ref.shape[1]
    sequence, row_block = pl.program_id(0), pl.program_id(1)
    sequences, row_blocks = pl.num_programs(0), pl.num_programs(1)

    def end_of(sequence: jax.Array, row_block: jax.Array) -> jax.Array:
        """How many keys a grid step needs: none after the last, or for rows that are all padding."""
        within = jnp.minimum(sequence, sequences - 1)
        start, length = starts_ref[within], lengths_ref[within]
        is_live = (sequence < sequences) & (start + row_block * block_rows // group < length)
        return jnp.where(
            is_live, jnp.minimum(start + pl.cdiv((row_block + 1) * block_rows, group), length), 0
        )

    end = end_of(sequence, row_block)
    is_last = row_block == row_blocks - 1
    following = jnp.where(is_last, sequence + 1, sequence)
    following_end = end_of(following, jnp.where(is_last, 0, row_block + 1))
    # A step with no keys still has to start the copies of the next.
    blocks = jnp.maximum(pl.cdiv(end, BLOCK_KEYS), 1)

    @pl.when((sequence == 0) & (row_block == 0))
    def start_first() -> None:
        slot_ref[0] = 0
        pages.copy(0, 0, end, 0, wait=False)

    softmax.start(scales_ref[...])

    @pl.loop(0, blocks)
    def add_block(block: jax.Array) -> None:
        slot, more = slot_ref[0], block + 1 < blocks
        slot_ref[0] = 1 - slot
        next_sequence, next_end = jnp.where(more, sequence, following), jnp.where(more, end, following_end)
        pages.copy(next_sequence, jnp.where(more, block + 1, 0), next_end, 1 - slot, wait=False)
        pages.copy(sequence, block, end, slot, wait=True)
        first = block * BLOCK_KEYS
        lead = row_block * block_rows + (starts_ref[sequence] - first) * group
        in_slot = [buffer.at[slot] for buffer in buffers]
        pl.when(end > 0)(partial(_add_keys, softmax, rows_ref, in_slot, end - first, lead, group, precision))

    out_ref[...] = softmax.result().astype(out_ref.dtype)


def _add_keys(
    softmax: Softmax, rows_ref: Any, refs: list[Any], used: Any, lead: Any, group: int, precision: Precision
) -> None:
    """Row `r` sees the keys `j < used` with `j * group <= r + lead`. Other slots may hold anything."""
    rows, keys, values = rows_ref[...], refs[0][...], refs[1][...]
    heads = len(keys)
    row, key = (jax.lax.broadcasted_iota(jnp.int32, (1, rows.shape[1], BLOCK_KEYS), axis) for axis in (1, 2))
    weight_dtype = jnp.float32 if jnp.float32 in (rows.dtype, values.dtype) else jnp.bfloat16
    if keys.dtype == jnp.int8:
        key_scales, value_scales = (_by_head(ref[...], heads) for ref in refs[2:])
        scores = product("hrd,hkd->hrk", rows, keys) * key_scales
    else:
        values = jnp.where(jax.lax.broadcasted_iota(jnp.int32, values.shape, 1) < used, values, 0)
        if precision == "float":
            scores = product("hrd,hkd->hrk", rows, keys)
        else:
            levels, key_scales = to_levels(keys.astype(jnp.float32).mT, precision, axis=1)
            scores = product("hrd,hdk->hrk", rows, levels) * key_scales

    def mix(weights: jax.Array) -> jax.Array:
        if values.dtype == jnp.int8:
            weights = jnp.where(key < used, weights * value_scales, 0)
        return product("hrk,hkd->hrd", weights.astype(weight_dtype), values)

    softmax.add(jnp.where((key < used) & (key * group <= row + lead), scores, -jnp.inf), mix)


def _by_head(scales: jax.Array, heads: int) -> jax.Array:
    """`[pages, heads * page_size]`, perhaps padded, to `[heads, 1, keys]`."""
    size = BLOCK_KEYS // len(scales)
    split = jnp.stack([scales[:, head * size : (head + 1) * size] for head in range(heads)])
    return jnp.concatenate(jnp.split(split, len(scales), axis=1), axis=2)
