"""What the two GPU kernels of fused attention put around paged attention's walk through the pages.

Before the walk, a thread block normalises and turns its head's queries and the new key. The walk covers the
earlier tokens. The block that has the last page then adds the new token from shared memory, and writes it to
the cache. So no block reads what another writes.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.kernels.attention.gpu_softmax import GpuSoftmax
from jaxq.kernels.attention.operands import LARGEST
from jaxq.kernels.backends import mma, warps
from jaxq.kernels.backends.warps import FEW_ROWS_COLUMNS, load_rows, spread
from jaxq.kernels.fused_attention.rotary import Rotary
from jaxq.kernels.fused_attention.step import AttentionStep
from jaxq.kernels.norm import Norm
from jaxq.kernels.paged_attention.cache import PagedCache
from jaxq.kernels.paged_attention.gpu_tiles import (
    NOTHING,
    ROWS,
    LaunchShape,
    Partials,
    Work,
    join,
    log_totals,
    page_arrays,
    valid_pages,
)
from jaxq.kernels.paged_attention.queries import Queries

_WIDEST_HEAD = 256  # The queries of a wider one do not fit in Ada's shared memory.
_LOG2_E = math.log2(math.e)
_KEY, _VALUE = 0, 1


class PageWalk(NamedTuple):
    """A back end's own part: `run(work, pages, buffers, barriers, queries)` gives the softmax over the pages.

    It starts its first loads, and then calls `queries()` for their rows in shared memory.
    """

    step_keys: int
    buffers: Any
    barriers: Any
    run: Callable[..., GpuSoftmax]


class _Inputs(NamedTuple):
    q: Any  # [tokens, kv_heads, group, head_dim]
    k: Any  # [tokens, kv_heads, 1, head_dim]
    v: Any
    rotary: Rotary
    sinks: Any  # [kv_heads, group]
    tiles: Any
    page_table: Any
    key_offset: Any
    key_spread: Any


class _NewEntry(NamedTuple):
    """In shared memory, the step's key and value as the cache will hold them."""

    levels: Any  # float32 [2, head_dim]
    scales: Any  # float32 [2]; only for int8


def why_unsupported(step: AttentionStep, cache: PagedCache) -> str | None:
    pairs = step.rotary.cos.shape[-1]
    if not step.sequences.decoding or step.precision != "float":
        return "it takes only decoding, with queries that are not rounded"
    if cache.head_dim != cache.keys.shape[-1] or cache.head_dim > _WIDEST_HEAD:
        return f"it does not take heads of {cache.head_dim}"
    if pairs % FEW_ROWS_COLUMNS:
        return f"it turns pairs in multiples of {FEW_ROWS_COLUMNS}, not {pairs}"
    return None


def attend(
    step: AttentionStep, cache: PagedCache, name: str, walk_for: Callable[[LaunchShape], PageWalk]
) -> tuple[jax.Array, PagedCache]:
    tokens, kv_heads, width = step.k.shape
    q, k, v = (heads.reshape(tokens, kv_heads, -1, width) for heads in (step.q, step.k, step.v))
    queries = Queries(q, None, None, q.dtype, step.scale, step.precision, step.window)
    layout = LaunchShape.of(queries, cache, step.sequences)
    walk, pages = walk_for(layout), jax.tree.map(jax.new_ref, page_arrays(cache))
    sinks = None if step.sinks is None else step.sinks.reshape(kv_heads, -1)
    tiles, table = layout.cut(queries, step.sequences), valid_pages(step.sequences, cache)
    inputs = _Inputs(q, k, v, step.rotary, sinks, tiles, table, cache.key_offset, cache.key_spread)

    mixed = layout.partials(layout.group, q.dtype).mixed
    out = Partials(mixed, jax.ShapeDtypeStruct(mixed.shape[:-1], jnp.float32))
    results = Partials(_padded_rows(layout.strip_width, jnp.float32), plgpu.SMEM((ROWS,), jnp.float32))
    scratch = [
        plgpu.RefUnion([_padded_rows(width, q.dtype), walk.buffers], results),
        walk.barriers,
        _NewEntry(plgpu.SMEM((2, width), jnp.float32), plgpu.SMEM((2,), jnp.float32)),
    ]
    [partials] = mma.launch(partial(_block, layout, walk), name, [out], layout.grid, scratch)(inputs, pages)
    output = partials.mixed if layout.splits == 1 else _joined(partials, q.dtype)
    return output.reshape(step.q.shape), dataclasses.replace(cache, **jax.tree.map(jax.freeze, pages))


def _padded_rows(columns: int, dtype: Any) -> Any:
    return plgpu.SMEM((ROWS, columns + warps.BANK_PADDING), dtype)


def _block(
    layout: LaunchShape,
    walk: PageWalk,
    inputs: _Inputs,
    pages: dict[str, Any],
    partials: Partials,
    shared: Any,
    barriers: Any,
    entry: _NewEntry,
) -> None:
    (rows, buffers), results = shared
    work = Work(layout, inputs.tiles, inputs.page_table, walk.step_keys, unwritten=1)
    width = inputs.q.shape[-1]
    own_rows = rows.at[: layout.group, :width]

    def queries() -> Any:
        """The rows past the group's are left as they are. Each row's results depend on it alone."""
        mma.store(own_rows, _queries(inputs, work).astype(rows.dtype))
        _prepare_entry(inputs, work, pages["keys"].dtype, entry)
        return rows.at[:, :width]

    softmax = walk.run(work, pages, buffers, barriers, queries)
    q, shape = load_rows(own_rows), (layout.group, layout.strip_width)
    mma.store(results.mixed.at[:, : layout.strip_width], softmax.result())
    mma.store(results.log_totals, log_totals(softmax, work.rates(None)))
    mixed = load_rows(results.mixed.at[: layout.group, : layout.strip_width])
    result = mixed, spread(results.log_totals.at[: layout.group], shape, 0)

    for values, logits in _last_terms(inputs, work, q, entry, "key_scales" in pages, shape):
        result = join(
            result, (values, jnp.where(work.has_last_key, spread(logits * _LOG2_E, shape, 0), NOTHING))
        )
    pl.when(work.has_last_key & (work.strip == 0))(partial(_write, entry, pages, work, layout.page_size))

    place, (mixed, log_total) = (work.split, work.index, work.head), result
    mixed = jnp.where(work.tile.end > 0, mixed, 0).astype(partials.mixed.dtype)
    mma.store(partials.mixed.at[*place, :, work.columns], mixed)
    if layout.splits > 1:
        per_row = warps.few_rows(layout.group).reduce(1)
        log_total = log_total[:, :FEW_ROWS_COLUMNS].max(1)
        pl.when(work.strip == 0)(
            lambda: warps.store_vector(partials.log_totals.at[place], log_total, per_row)
        )


def _queries(inputs: _Inputs, work: Work) -> jax.Array:
    rotary = inputs.rotary
    q = _turned(inputs.q, rotary.q_norm, inputs, work)
    if rotary.query_scales is not None:
        q *= rotary.query_scales[work.index].astype(jnp.float32)
    return q if inputs.key_spread is None else q * spread(inputs.key_spread.at[work.head], q.shape, 1)


def _turned(heads: Any, norm: Norm | None, inputs: _Inputs, work: Work) -> jax.Array:
    """This block's rows of `heads` after their norm and RoPE, in float32."""
    x, rotary = load_rows(heads.at[work.index, work.head]), inputs.rotary
    (rows, width), pairs = x.shape, rotary.cos.shape[-1]
    if norm is not None:
        x *= spread(jax.lax.rsqrt((x * x).sum(1) * (1 / width) + norm.epsilon), x.shape, 0)
        x *= spread(norm.weight, x.shape, 1) + norm.offset
    cos, sin = (spread(table.at[work.index], (rows, pairs), 1) for table in (rotary.cos, rotary.sin))
    first, second = x[:, :pairs], x[:, pairs : 2 * pairs]
    rest = [x[:, 2 * pairs :]] if 2 * pairs < width else []
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=1)


def _prepare_entry(inputs: _Inputs, work: Work, dtype: Any, entry: _NewEntry) -> None:
    """Centres and rounds the new key and value, as `PagedCache.entries` does."""
    key = _turned(inputs.k, inputs.rotary.k_norm, inputs, work)
    if inputs.key_offset is not None:
        key -= spread(inputs.key_offset.at[work.head], key.shape, 1)
        key /= spread(inputs.key_spread.at[work.head], key.shape, 1)
    for index, values in [(_KEY, key), (_VALUE, load_rows(inputs.v.at[work.index, work.head]))]:
        if dtype == jnp.int8:
            scale = jnp.abs(values).max(1) * (1 / LARGEST["int8"])
            warps.store_vector(entry.scales.at[pl.ds(index, 1)], scale, warps.few_rows(1).reduce(1))
            levels = jnp.round(values * spread(1 / jnp.maximum(scale, 1e-30), values.shape, 0))
        else:
            levels = values.astype(dtype).astype(jnp.float32)
        mma.store(entry.levels.at[pl.ds(index, 1)], levels)


def _last_terms(
    inputs: _Inputs, work: Work, q: jax.Array, entry: _NewEntry, is_int8: bool, shape: tuple[int, int]
) -> list[tuple[Any, jax.Array]]:
    """What the softmax takes besides the pages, as values and each row's logit: the new token, and a sink."""
    scale = work.layout.scale
    logits = (q * spread(entry.levels.at[_KEY], q.shape, 1)).sum(1) * scale
    values = spread(entry.levels.at[_VALUE, work.columns], shape, 1)
    terms = [(values * entry.scales[_VALUE], logits * entry.scales[_KEY]) if is_int8 else (values, logits)]
    if inputs.sinks is None:
        return terms
    sinks = plgpu.load(inputs.sinks.at[work.head], layout=warps.few_rows(len(q)).reduce(1), optimized=False)
    if inputs.key_offset is not None:  # The keys' offset takes one constant from the other logits.
        offset = spread(inputs.key_offset.at[work.head], q.shape, 1)
        sinks -= (q * offset / spread(inputs.key_spread.at[work.head], q.shape, 1)).sum(1) * scale
    return [*terms, (0.0, sinks)]


def _write(entry: _NewEntry, pages: dict[str, Any], work: Work, page_size: int) -> None:
    last = work.tile.end - 1
    page, slot = work.page_of(last), jax.lax.rem(last, page_size)
    for index, name, scales in [(_KEY, "keys", "key_scales"), (_VALUE, "values", "value_scales")]:
        levels = load_rows(entry.levels.at[pl.ds(index, 1)])
        mma.store(pages[name].at[page, work.head, pl.ds(slot, 1)], levels.astype(pages[name].dtype))
        if scales in pages:
            pages[scales][page, work.head, slot] = entry.scales[index]


def _joined(partials: Partials, dtype: Any) -> jax.Array:
    """The splits' results as one, `[tokens * heads, head_dim]`. XLA would take two launches for it."""
    splits, *_, width = partials.mixed.shape
    flat = Partials(partials.mixed.reshape(splits, -1, width), partials.log_totals.reshape(splits, -1))
    out = jax.ShapeDtypeStruct(flat.mixed.shape[1:], dtype)
    shape = (math.gcd(out.shape[0], warps.WARPS), FEW_ROWS_COLUMNS)
    grid = {"rows": out.shape[0] // shape[0], "columns": width // shape[1]}

    def block(partials: Partials, out: Any) -> None:
        rows, columns = (pl.ds(jax.lax.axis_index(axis) * n, n) for axis, n in zip(grid, shape, strict=True))

        def tree(splits: range) -> tuple[jax.Array, jax.Array]:
            if len(splits) > 1:
                return join(tree(splits[::2]), tree(splits[1::2]))
            log_total = spread(partials.log_totals.at[splits[0], rows], shape, 0)
            return load_rows(partials.mixed.at[splits[0], rows, columns]), log_total

        mma.store(out.at[rows, columns], tree(range(splits))[0].astype(dtype))

    return mma.launch(block, "join_attention_splits", out, grid)(flat)
