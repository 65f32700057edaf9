"""Paged attention in Pallas for TPU.

A grid step takes one tile of queries, for all heads at once, since a page holds them side by side. It copies
the pages in use in blocks of some megabytes, and works through a block in chunks while the next one arrives,
which may be the next tile's first. Only those two tiles' rows of the page table are in scalar memory.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.attention.operands import Precision, to_levels
from jaxq.kernels.attention.tpu_softmax import TpuSoftmax, product
from jaxq.kernels.backends.tpu_chip import LANES, SUBLANES, vmem_bytes
from jaxq.kernels.paged_attention import tpu_write
from jaxq.kernels.paged_attention.accepts import PagedSupport
from jaxq.kernels.paged_attention.cache import Entries, PagedCache
from jaxq.kernels.paged_attention.queries import Queries
from jaxq.kernels.paged_attention.tiles import QueryTiles, cut_into_tiles, from_blocks, to_blocks
from jaxq.kernels.sequences import Sequences

# The arithmetic takes this many keys at a time, so that its code and its scores stay small.
CHUNK_KEYS = 256
# A prompt's tile has about this many rows of queries, summed over heads that are 128 wide.
_TILE_ROWS = 2048
# A block holds this much of keys and values. A copy takes about a microsecond to begin, in which memory could
# deliver 1 to 2 MB, so less would leave it idle.
_BLOCK_BYTES = 4 * 2**20

PAGED_FIELDS = ("keys", "values", "key_scales", "value_scales")

ACCEPTS = PagedSupport(
    types=[(q, cache) for q in ("bfloat16", "float32") for cache in ("bfloat16", "float32", "int8")],
    precisions=("float", "int8", "fp8"),
    page_sizes=(32, 64, 128, CHUNK_KEYS),
    widths=(128, 256, 384, 512),
    groups=range(1, 129),
)


def why_unsupported(q: jax.Array, cache: PagedCache, precision: Precision) -> str | None:
    _, kv_heads, _, width = cache.keys.shape
    # Two blocks of at least one chunk must leave half of VMEM to the queries and the scores.
    if 2 * _chunk_bytes(cache) > vmem_bytes() // 2:
        return f"{kv_heads} heads of {width} do not fit on one chip"
    if reason := ACCEPTS.why_not(q, cache, precision):
        return reason
    if cache.key_scales is not None and cache.key_scales.shape[2] != LANES:
        return "the cache's scales were laid out for another device"
    return None


def _chunk_bytes(cache: PagedCache) -> int:
    _, kv_heads, _, width = cache.keys.shape
    return 2 * CHUNK_KEYS * kv_heads * width * cache.keys.dtype.itemsize


def _block_keys(cache: PagedCache, capacity: int) -> int:
    """How many keys are copied at once. Two blocks take a third of VMEM at most."""
    chunks = min(_BLOCK_BYTES, vmem_bytes() // 6) // _chunk_bytes(cache)
    return CHUNK_KEYS * max(1, min(chunks, pl.cdiv(capacity, CHUNK_KEYS)))


def attend(
    queries: Queries, new: Entries | None, cache: PagedCache, sequences: Sequences
) -> tuple[jax.Array, PagedCache]:
    if new is not None:
        cache = tpu_write.write(cache, new, sequences)
    tokens, kv_heads, group, width = queries.values.shape
    if sequences.decoding:
        return _attend(queries, cache, sequences, block_tokens=1), cache
    # A tile costs as much however few of its rows are real, so single tokens get a launch with small tiles.
    is_single = sequences.counts == 1
    singles = dataclasses.replace(sequences, counts=is_single.astype(jnp.int32), decoding=True)
    decoded = _attend(jax.tree.map(lambda array: array[sequences.offsets()], queries), cache, singles, 1)
    block_tokens = max(1, min(tokens, _TILE_ROWS * LANES // (kv_heads * group * width)))
    prompts = _attend(queries, cache, sequences, block_tokens, left_out=is_single)
    sequence = sequences.locate(tokens).sequence
    return jnp.where(is_single[sequence, None, None, None], decoded[sequence], prompts), cache


def _attend(
    queries: Queries,
    cache: PagedCache,
    sequences: Sequences,
    block_tokens: int,
    left_out: jax.Array | None = None,
) -> jax.Array:
    tiles = cut_into_tiles(sequences, queries.tokens, block_tokens, cache.page_size, queries.window)
    if left_out is not None:
        tiles = tiles._replace(end=jnp.where(left_out[tiles.sequence], 0, tiles.end))
    blocks = jax.tree.map(lambda array: to_blocks(array, block_tokens, SUBLANES), queries)
    launch = PagedLaunch(cache, sequences, len(tiles.end), blocks.values.shape[2], queries.window)

    def of_block(array: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *array.shape[1:]), lambda tile, tiles: (tiles.block[tile], 0, 0, 0))

    mixed = pl.pallas_call(
        partial(_kernel, group=queries.group),
        out_shape=jax.ShapeDtypeStruct(blocks.values.shape, queries.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(launch.tiles,),
            in_specs=[launch.table_specs, jax.tree.map(of_block, blocks), launch.paged_specs],
            out_specs=of_block(blocks.values),
            scratch_shapes=[launch.scratch],
        ),
        compiler_params=launch.compiler_params,
        cost_estimate=launch.cost,
        name="paged_attention",
    )(tiles, launch.tables, blocks, launch.paged)
    return from_blocks(mixed, queries.tokens, block_tokens, queries.group)


class PagedScratch(NamedTuple):
    buffers: list[Any]  # two blocks of each of the `PAGED_FIELDS`
    semaphores: Any
    slot: Any  # which of the two the next block is in
    softmax: TpuSoftmax


class PagedLaunch:
    """What `attend_tile` needs of a launch of so many `tiles`, each with `rows` of queries to a head."""

    def __init__(
        self, cache: PagedCache, sequences: Sequences, tiles: int, rows: int, window: int | None
    ) -> None:
        _, heads, page_size, width = cache.keys.shape
        table = sequences.page_table[:, None]
        capacity = table.shape[2] * page_size
        block_keys = _block_keys(cache, capacity)

        def table_row(ahead: int) -> pl.BlockSpec:
            def index(tile: jax.Array, all_tiles: QueryTiles) -> tuple[Any, ...]:
                return all_tiles.sequence[jnp.minimum(tile + ahead, tiles - 1)], 0, 0

            return pl.BlockSpec((None, *table.shape[1:]), index, memory_space=pltpu.SMEM)

        self.tiles = tiles
        self.tables, self.table_specs = [table, table], [table_row(0), table_row(1)]
        self.paged = [array for name in PAGED_FIELDS if (array := getattr(cache, name)) is not None]
        self.paged_specs = [pl.BlockSpec(memory_space=pl.ANY)] * len(self.paged)
        buffers = [pltpu.VMEM((2, heads, block_keys, width), cache.keys.dtype)] * 2
        for scales in self.paged[2:]:
            buffers.append(pltpu.VMEM((2, block_keys // page_size, *scales.shape[1:]), jnp.float32))
        softmax = TpuSoftmax.scratch(heads, rows, keys=CHUNK_KEYS, width=width)
        self.scratch = PagedScratch(
            buffers, pltpu.SemaphoreType.DMA((2,)), pltpu.SMEM((1,), jnp.int32), softmax
        )
        self.compiler_params = pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=vmem_bytes()
        )
        # The lengths are unknown here, so the estimate is for contexts that are half full.
        keys = tiles * (window or capacity // 2)
        self.cost = pl.CostEstimate(
            flops=4 * keys * heads * rows * width,
            transcendentals=keys * heads * rows,
            bytes_accessed=2 * keys * heads * width * cache.keys.dtype.itemsize,
        )


class _Span(NamedTuple):
    """A tile's row of the page table, and the entries of it that the tile reads."""

    table_ref: Any
    first: jax.Array
    pages: jax.Array


@dataclass(frozen=True)
class _Pages:
    """Copies of blocks of pages into two slots, which take turns."""

    paged_refs: list[Any]
    buffers: list[Any]
    semaphores: Any

    @property
    def page_size(self) -> int:
        return self.paged_refs[0].shape[2]

    @property
    def block_keys(self) -> int:
        return self.buffers[0].shape[2]

    def chunk(self, slot: Any, index: Any) -> list[Any]:
        """The keys, the values and any scales of one chunk of the block in `slot`."""
        keys = pl.ds(pl.multiple_of(index * CHUNK_KEYS, CHUNK_KEYS), CHUNK_KEYS)
        pages = pl.ds(index * (CHUNK_KEYS // self.page_size), CHUNK_KEYS // self.page_size)
        scales = [_by_head(buffer[slot, pages], self.buffers[0].shape[1]) for buffer in self.buffers[2:]]
        return [buffer[slot, :, keys] for buffer in self.buffers[:2]] + scales

    def copy(self, span: _Span, block: Any, slot: Any, *, wait: bool) -> None:
        """Starts, or waits for, the copies of one block of the span's pages."""
        pages, _, page_size, _ = self.paged_refs[0].shape
        block_pages = self.block_keys // page_size

        @pl.loop(0, jnp.minimum(span.pages - block * block_pages, block_pages))
        def copy_page(index: jax.Array) -> None:
            page = jnp.clip(span.table_ref[0, span.first + block * block_pages + index], 0, pages - 1)
            for paged, buffer in zip(self.paged_refs, self.buffers, strict=True):
                if paged.ndim == 4:
                    slots = pl.ds(pl.multiple_of(index * page_size, page_size), page_size)
                    ends = paged.at[page], buffer.at[slot, :, slots]
                else:
                    ends = paged.at[page], buffer.at[slot, index]
                transfer = pltpu.make_async_copy(*ends, self.semaphores.at[slot])
                transfer.wait() if wait else transfer.start()


class _Visible(NamedTuple):
    """Which keys of a chunk each row of queries sees."""

    used: jax.Array  # The slots from here on may hold anything.
    lead: jax.Array  # Row 0 is this many rows ahead of key 0.
    group: int  # A token has this many rows.
    window: int | None

    def slots(self, shape: tuple[int, ...], axis: int) -> jax.Array:
        return jax.lax.broadcasted_iota(jnp.int32, shape, axis) < self.used

    def scores(self, rows: int) -> jax.Array:
        row, key = (jax.lax.broadcasted_iota(jnp.int32, (1, rows, CHUNK_KEYS), axis) for axis in (1, 2))
        ahead = row + self.lead - key * self.group
        seen = (key < self.used) & (ahead >= 0)
        return seen & (ahead < self.window * self.group) if self.window else seen


def _kernel(
    tiles: QueryTiles,
    table_refs: list[Any],
    queries: Queries,
    paged_refs: list[Any],
    out_ref: Any,
    scratch: PagedScratch,
    *,
    group: int,
) -> None:
    index = pl.program_id(0)

    def finish(result: jax.Array) -> None:
        # Tiles share a block of output, which stays in VMEM. The rows of earlier tiles must be kept.
        done = (tiles.first[index] - tiles.position[index]) * group
        is_done = jax.lax.broadcasted_iota(jnp.int32, result.shape, 1) < done
        out_ref[...] = jnp.where(is_done, out_ref[...].astype(jnp.float32), result).astype(out_ref.dtype)

    attend_tile(tiles, table_refs, queries, paged_refs, scratch, group, finish)


def attend_tile(
    tiles: QueryTiles,
    table_refs: list[Any],
    queries: Queries,
    paged_refs: list[Any],
    scratch: PagedScratch,
    group: int,
    finish: Callable[[jax.Array], None],
    with_last_block: Callable[..., None] | None = None,
) -> None:
    """In a kernel: one grid step. Unless its tile is empty, `finish` gets the float32 result.

    `with_last_block(slot, first key, wait=...)` is called before that block is read, and with `wait` after.
    """
    (table_ref, next_table_ref), (buffers, semaphores, slot_ref, softmax) = table_refs, scratch
    pages = _Pages(paged_refs, buffers, semaphores)
    page_size, block_keys = pages.page_size, pages.block_keys
    index, last = pl.program_id(0), pl.num_programs(0) - 1
    tile = QueryTiles(*(array[index] for array in tiles))

    def span_of(table_ref: Any, begin: jax.Array, end: jax.Array) -> _Span:
        first = jax.lax.div(begin, page_size)
        return _Span(table_ref, first, pl.cdiv(end, page_size) - first)

    span, after = span_of(table_ref, tile.begin, tile.end), jnp.minimum(index + 1, last)
    next_span = span_of(next_table_ref, tiles.begin[after], jnp.where(index < last, tiles.end[after], 0))
    # An empty tile still has to start the copies of the next.
    blocks, is_live = jnp.maximum(pl.cdiv(span.pages * page_size, block_keys), 1), tile.end > 0

    @pl.when(index == 0)
    def start_first() -> None:
        slot_ref[0] = 0
        pages.copy(span, 0, 0, wait=False)

    @pl.when(is_live)
    def start() -> None:
        ones = jnp.ones((*queries.values.shape[:2], 1), jnp.float32)
        softmax.start((ones if queries.scales is None else queries.scales[...]) * queries.scale)

    def add_chunk(slot: jax.Array, block_start: jax.Array, chunk: jax.Array) -> None:
        first_key = block_start + chunk * CHUNK_KEYS

        def add(visible: _Visible | None) -> None:
            _add_keys(softmax, queries, pages.chunk(slot, chunk), visible)

        # Only the chunks at the two ends of the context hold keys that some of the tile's tokens do not see.
        is_all_seen = first_key + CHUNK_KEYS <= tile.first + 1
        if queries.window:
            is_all_seen &= first_key >= tile.end - queries.window
        visible = _Visible(tile.end - first_key, (tile.position - first_key) * group, group, queries.window)
        jax.lax.cond(is_all_seen, partial(add, None), partial(add, visible))

    @pl.loop(0, blocks)
    def add_block(block: jax.Array) -> None:
        slot = slot_ref[0]
        slot_ref[0] = 1 - slot
        pl.when(block + 1 < blocks)(partial(pages.copy, span, block + 1, 1 - slot, wait=False))
        pl.when(block + 1 == blocks)(partial(pages.copy, next_span, 0, 1 - slot, wait=False))
        pages.copy(span, block, slot, wait=True)
        block_start = span.first * page_size + block * block_keys
        chunks = pl.cdiv(jnp.clip(tile.end - block_start, 0, block_keys), CHUNK_KEYS)
        if with_last_block:
            pl.when(is_live & (block + 1 == blocks))(partial(with_last_block, slot, block_start, wait=False))
        pl.loop(0, chunks)(partial(add_chunk, slot, block_start))
        if with_last_block:
            pl.when(is_live & (block + 1 == blocks))(partial(with_last_block, slot, block_start, wait=True))

    pl.when(is_live)(lambda: finish(softmax.result(None if queries.sinks is None else queries.sinks[...])))


def _add_keys(softmax: TpuSoftmax, queries: Queries, chunk: list[Any], visible: _Visible | None) -> None:
    """Takes one chunk into the softmax. Without `visible`, every row sees every key."""
    rows, (keys, values, *scales) = queries.values[...], chunk
    weight_dtype = jnp.float32 if jnp.float32 in (rows.dtype, values.dtype) else jnp.bfloat16
    if scales:
        scores = product("hrd,hkd->hrk", rows, keys) * scales[0]
    elif queries.precision == "float":
        scores = product("hrd,hkd->hrk", rows, keys)
    else:
        levels, key_scales = to_levels(keys.astype(jnp.float32).mT, queries.precision, axis=1)
        scores = product("hrd,hdk->hrk", rows, levels) * key_scales
    if visible is not None:
        scores = jnp.where(visible.scores(rows.shape[1]), scores, -jnp.inf)
        # A weight of zero does not cancel the NaN that an unused slot may hold.
        if scales:
            scales[1] = jnp.where(visible.slots(scales[1].shape, 2), scales[1], 0)
        else:
            values = jnp.where(visible.slots(values.shape, 1), values, 0)

    def mix(weights: jax.Array) -> jax.Array:
        scaled = weights * scales[1] if scales else weights
        return product("hrk,hkd->hrd", scaled.astype(weight_dtype), values)

    softmax.add(scores, mix)


def _by_head(scales: jax.Array, heads: int) -> jax.Array:
    """A chunk's scales `[pages, rows, LANES]`, as the cache stores them, to `[heads, 1, keys]`."""
    pages, size = len(scales), CHUNK_KEYS // len(scales)
    by_page = jnp.concatenate([scales[:, row] for row in range(scales.shape[1])], axis=1)
    split = jnp.stack([by_page[:, head * size : (head + 1) * size] for head in range(heads)])
    return jnp.concatenate(jnp.split(split, pages, axis=1), axis=2)
