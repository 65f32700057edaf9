"""Paged attention by the `mma` instruction: for Ampere, Ada and Blackwell, and for Hopper's widest heads.

Each step loads the next page into registers while it multiplies the present one. On its way into shared
memory a page becomes 16-bit floats, whatever it was stored as or is rounded to.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.kernels.attention.gpu_softmax import GpuSoftmax
from jaxq.kernels.attention.operands import LARGEST, Precision
from jaxq.kernels.backends import hopper, mma
from jaxq.kernels.paged_attention.accepts import PagedSupport
from jaxq.kernels.paged_attention.cache import PAGE_SIZE, Entries, PagedCache
from jaxq.kernels.paged_attention.gpu_tiles import ROWS, LaunchShape, Partials, Work, page_arrays, valid_pages
from jaxq.kernels.paged_attention.queries import Queries
from jaxq.kernels.paged_attention.tiles import to_blocks
from jaxq.kernels.sequences import Sequences

ACCEPTS = PagedSupport(
    types=[(q, cache) for q in ("bfloat16", "float16") for cache in (q, "int8")],
    precisions=("float", "int8", "fp8"),
    page_sizes=(PAGE_SIZE,),
    widths=(64, 128, 256, 512),
    groups=range(1, ROWS + 1),
)
why_unsupported = ACCEPTS.why_not

# For copies: each warp takes four rows, and each of its lanes eight neighbours in one of them.
_ROW_MULTIPLE = 16
_COPYING = plgpu.Layout.TILED(
    plgpu.Tiling(((_ROW_MULTIPLE, 64), (4, 64), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
# Queries are loaded again for each page, so many columns at a time: registers are scarcer than cache hits.
_QUERY_COLUMNS = 64
# A page of wider heads does not fit in the registers beside the products, and is loaded after them.
_WIDEST_PREFETCH = 256


def attend(
    queries: Queries, new: Entries | None, cache: PagedCache, sequences: Sequences
) -> tuple[jax.Array, PagedCache]:
    cache = cache.scattered(new, sequences)
    layout, dtype, width = LaunchShape.of(queries, cache, sequences), queries.dtype, cache.keys.shape[-1]
    blocks = to_blocks(queries.values.astype(dtype), layout.block_tokens, _ROW_MULTIPLE)
    # A thread block always loads 64 rows. Those past its own are the next head's, or this padding.
    rows = jnp.pad(blocks.reshape(-1, width), [(0, ROWS - blocks.shape[2]), (0, 0)])
    out = layout.partials(blocks.shape[2], dtype)
    staging = plgpu.SMEM((ROWS, layout.strip_width), out.mixed.dtype)
    scratch = [plgpu.RefUnion(walk_scratch(layout, dtype), staging)]
    body = partial(_block, layout, queries.precision)
    kernel = mma.launch(body, "paged_attention_mma", [out], layout.grid, scratch)
    tiles, table = layout.cut(queries, sequences), valid_pages(sequences, cache)
    [partials] = kernel(tiles, table, rows, layout.row_scales(queries), page_arrays(cache))
    return layout.joined(partials, queries, sequences), cache


def walk_scratch(layout: LaunchShape, dtype: Any) -> list[Any]:
    """The `buffers` of `walk`: a page's keys, and this block's strip of its values."""
    widths = layout.strips * layout.strip_width, layout.strip_width
    return [hopper.swizzled((PAGE_SIZE, width), dtype) for width in widths]


def walk(
    work: Work,
    pages: dict[str, Any],
    buffers: list[Any],
    rates: jax.Array,
    precision: Precision,
    queries: Callable[[], Any],
) -> GpuSoftmax:
    """The softmax over this block's keys. `queries` gives their rows while the first page is in flight."""
    (keys, values), strip_width = buffers, work.layout.strip_width

    def fetch(step: Any) -> dict[str, jax.Array]:
        page = work.page_of(work.first_key(step))
        refs = {name: array.at[page, work.head] for name, array in pages.items()}
        refs["values"] = refs["values"].at[:, work.columns]
        layouts = {1: _COPYING.reduce(1), 2: _COPYING}
        return {name: _load(ref, layouts[len(ref.shape)]) for name, ref in refs.items()}

    def one_step(q: Any, step: Any, carry: tuple[GpuSoftmax, Any]) -> tuple[GpuSoftmax, Any]:
        softmax, page = carry
        if "key_scales" in page:
            page = {name: _scaled(page[name], page[f"{name[:-1]}_scales"]) for name in ("keys", "values")}
        elif precision != "float":
            page = page | {"keys": _rounded(page["keys"], precision)}
        in_use = plgpu.broadcasted_iota(jnp.int32, values.shape, 0, layout=_COPYING) < work.in_use(step)
        keys[...] = page["keys"].astype(keys.dtype)
        values[...] = jnp.where(in_use, page["values"].astype(values.dtype), 0)  # Zero times NaN is NaN.
        following = fetch(step + 1) if keys.shape[1] <= _WIDEST_PREFETCH else None

        logits = _zeros(PAGE_SIZE)
        for first in range(0, keys.shape[1], _QUERY_COLUMNS):
            columns = pl.ds(first, _QUERY_COLUMNS)
            right = _right_operand(keys.at[:, columns].transpose((1, 0)))
            logits = mma.accumulate(logits, _load(q.at[:, columns], hopper.MATRIX), right)
        softmax = softmax.add(jnp.where(work.visible(step), logits, -jnp.inf), rates, mix)
        return softmax, following or fetch(step + 1)

    def mix(weights: jax.Array) -> jax.Array:
        return mma.accumulate(_zeros(strip_width), weights.astype(values.dtype), _right_operand(values))

    carry = GpuSoftmax.empty(strip_width), fetch(0)
    return jax.lax.fori_loop(0, work.steps, partial(one_step, queries()), carry)[0]


def _block(
    layout: LaunchShape,
    precision: Precision,
    tiles: Any,
    page_table: Any,
    rows: Any,
    row_scales: Any,
    pages: dict[str, Any],
    partials: Partials,
    shared: Any,
) -> None:
    buffers, staging = shared
    work = Work(layout, tiles, page_table, PAGE_SIZE)
    own_rows = partials.mixed.shape[3]
    q = rows.at[pl.ds((work.tile.block * layout.kv_heads + work.head) * own_rows, ROWS)]

    @pl.when(work.tile.end > 0)
    def _() -> None:
        rates = work.rates(row_scales)
        softmax = walk(work, pages, buffers, rates, precision, lambda: q)
        result, destination = work.finish(softmax, rates, partials)
        if own_rows < ROWS:  # Registers cannot be stored in part.
            mma.store(staging, result)
            result = _load(staging.at[:own_rows], _COPYING)
        mma.store(destination, result)


def _load(ref: Any, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _right_operand(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=plgpu.Layout.MMA_RHS(ref.dtype))


def _zeros(columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), hopper.MATRIX)


def _scaled(levels: jax.Array, scales: jax.Array) -> jax.Array:
    per_row = plgpu.layout_cast(jax.lax.broadcast_in_dim(scales, levels.shape, (0,)), _COPYING)
    return levels.astype(jnp.float32) * per_row


def _rounded(keys: jax.Array, precision: Precision) -> jax.Array:
    """Rounds the keys as `to_levels` does."""
    keys = keys.astype(jnp.float32)
    scales = jnp.abs(keys).max(1) * (1 / LARGEST[precision])
    units = _scaled(keys, 1 / jnp.maximum(scales, 1e-30))
    if precision == "int8":
        return _scaled(jnp.round(units), scales)
    # Ampere cannot convert to fp8. Its step is an eighth of the power of two below, and at least 2 ** -9.
    powers = jax.lax.bitcast_convert_type(units, jnp.int32) & 0x7F800000
    steps = jnp.maximum(jax.lax.bitcast_convert_type(powers, jnp.float32) / 8, 2**-9)
    return _scaled(jnp.round(units / steps) * steps, scales)
