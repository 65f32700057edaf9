"""Paged attention on Hopper, for decoding and for chunks of a prompt.

A block takes 64 rows of one sequence and key head past its share of the keys. Decoding fills only a few of
those rows, but the tensor cores still outrun the memory that the keys come from.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.kernels import hopper
from jaxq.kernels.attention.gpu_softmax import Softmax, exponent_rates
from jaxq.kernels.attention.levels import LARGEST, Precision
from jaxq.kernels.attention.paged.cache import PagedCache
from jaxq.kernels.attention.paged.queries import Queries
from jaxq.kernels.tiles import padded_to_tiles

ROW_MULTIPLE = 8

_ROWS = hopper.WGMMA_ROWS
_STEP_KEYS = 64
_SLOTS = 2
_BLOCKS_PER_MULTIPROCESSOR = 2
_FEWEST_SPLIT_KEYS = 256
_WIDEST_HEAD = 128


def why_unsupported(q: jax.Array, cache: PagedCache, precision: Precision) -> str | None:
    _, _, page_size, width = cache.keys.shape
    if page_size not in (_STEP_KEYS // 2, _STEP_KEYS):
        return f"it takes pages of {_STEP_KEYS // 2} or {_STEP_KEYS} tokens, not {page_size}"
    if width > _WIDEST_HEAD:
        return f"it takes heads of up to {_WIDEST_HEAD}, not {cache.head_dim}"
    if q.dtype.itemsize != 2 or cache.keys.dtype not in (q.dtype, jnp.int8):
        return (
            f"it takes 16-bit queries and a cache of their type or int8, not {q.dtype} and {cache.keys.dtype}"
        )
    return None


def attend(queries: Queries, cache: PagedCache) -> jax.Array:
    count, kv_heads, rows, width = queries.rows.shape
    row_blocks, capacity = pl.cdiv(rows, _ROWS), queries.page_table.shape[1] * cache.keys.shape[2]
    room = hopper.MULTIPROCESSORS * _BLOCKS_PER_MULTIPROCESSOR
    splits = max(1, min(room // (count * kv_heads * row_blocks), capacity // _FEWEST_SPLIT_KEYS))

    pages = {"keys": cache.keys, "values": cache.values}
    slots = {name: hopper.swizzled((_SLOTS, _STEP_KEYS, width), cache.keys.dtype) for name in pages}
    if cache.keys.dtype == jnp.int8:
        for name in ("key_scales", "value_scales"):
            pages[name] = getattr(cache, name).reshape(cache.keys.shape[:3])
            slots[name] = plgpu.SMEM((_SLOTS, _STEP_KEYS), jnp.float32)
        if queries.precision == "fp8":  # wgmma does not mix the two, and bfloat16 holds both.
            queries = dataclasses.replace(queries, rows=queries.rows.astype(jnp.bfloat16))
    queries = dataclasses.replace(queries, scales=padded_to_tiles(queries.scales[..., 0], _ROWS))

    # wgmma reads its right operand only from shared memory, so what needs converting goes back there.
    converted = {}
    if queries.rows.dtype != cache.keys.dtype:
        converted["keys"] = hopper.swizzled((_STEP_KEYS, width), queries.rows.dtype)
    if cache.keys.dtype == jnp.int8:
        converted["values"] = hopper.swizzled((_STEP_KEYS, width), jnp.bfloat16)
    elif queries.precision != "float":
        converted["key_scales"] = plgpu.SMEM((_STEP_KEYS,), jnp.float32)
    scratch = [
        hopper.swizzled((_ROWS, width), queries.rows.dtype),
        plgpu.RefUnion(slots, hopper.swizzled((_ROWS, width), jnp.float32)),
        converted,
        plgpu.Barrier(),
        hopper.Pipeline.scratch(_SLOTS, len(pages) * _STEP_KEYS // cache.keys.shape[2], consumers=1),
    ]
    out = (
        jax.ShapeDtypeStruct((splits, count, kv_heads, rows, width), jnp.float32),
        *[jax.ShapeDtypeStruct((splits, count, kv_heads, row_blocks * _ROWS), jnp.float32)] * 2,
    )
    grid = {"sequence": count, "head": kv_heads, "split": splits, "rows": row_blocks}
    mixed, peaks, totals = hopper.launch(_block, "paged_attention", out, scratch, grid, consumers=1)(
        queries, pages
    )
    if splits == 1:
        return mixed[0]
    shares = (totals * jnp.exp2((peaks - peaks.max(0)) * exponent_rates(queries.scales)))[..., :rows, None]
    return (mixed * shares).sum(0) / jnp.maximum(shares.sum(0), 1e-30)


def _block(
    queries: Any,
    pages: dict[str, Any],
    out: Any,
    peaks: Any,
    totals: Any,
    q: Any,
    shared: Any,
    converted: dict[str, Any],
    q_landed: Any,
    pipeline: hopper.Pipeline,
) -> None:
    slots, staging = shared
    sequence, head, split = (jax.lax.axis_index(name) for name in ("sequence", "head", "split"))
    first_row, page_size = jax.lax.axis_index("rows") * _ROWS, pages["keys"].shape[2]
    rows, shape = pl.ds(first_row, _ROWS), (_ROWS, _STEP_KEYS)
    plgpu.copy_gmem_to_smem(queries.rows.at[sequence, head, rows], q, q_landed)

    start, length = queries.starts[sequence], queries.lengths[sequence]

    def end_of(row: Any) -> Any:
        return jnp.minimum(start + jax.lax.div(row, queries.group) + 1, length)

    # The splits share the keys that are in use, however large the cache is.
    all_steps = pl.cdiv(end_of(first_row + _ROWS - 1), _STEP_KEYS)
    share = pl.cdiv(all_steps, jax.lax.axis_size("split"))
    first_key, steps = split * share * _STEP_KEYS, jnp.clip(all_steps - split * share, 0, share)

    def copies(step: Any, slot: Any) -> list[hopper.Copy]:
        found = []
        for offset in range(0, _STEP_KEYS, page_size):
            entry = jax.lax.div(first_key + step * _STEP_KEYS + offset, page_size)
            page = queries.page_table[sequence, jnp.minimum(entry, queries.page_table.shape[1] - 1)]
            found += [
                hopper.Copy(pages[name].at[page, head], slots[name].at[slot, pl.ds(offset, page_size)])
                for name in pages
            ]
        return found

    def consume(_: Any, loop: hopper.Loop) -> None:
        rates = exponent_rates(hopper.per_row(queries.scales.at[sequence, head, rows]))
        ends = end_of(first_row + hopper.indices(shape, 0))
        plgpu.barrier_wait(q_landed)

        def step(index: Any, slot: Any, softmax: Softmax) -> Softmax:
            position = first_key + index * _STEP_KEYS
            block = _convert(
                {name: ref.at[slot] for name, ref in slots.items()}, converted, length - position
            )
            visible = position + hopper.indices(shape, 1) < ends
            logits = hopper.product(q, block["keys"].transpose((1, 0)))
            if "key_scales" in block:
                logits *= hopper.per_column(block["key_scales"])
            return softmax.add(jnp.where(visible, logits, -jnp.inf), rates, partial(_mix, block, visible))

        softmax = loop(step, Softmax.empty(q.shape[1]))
        place = split, sequence, head, rows
        peaks[place], totals[place] = softmax.peak, softmax.total
        staging[...] = softmax.result()
        hopper.store(staging, out.at[place])

    pipeline.run(steps, copies, consume)


def _convert(block: dict[str, Any], converted: dict[str, Any], in_use: jax.Array) -> dict[str, Any]:
    """A step's keys and values as wgmma's operands. Only the first `in_use` of them can be trusted."""
    values = block["values"]
    if values.dtype == jnp.int8:
        for name, ref in converted.items():
            # Mosaic has a quick way from int8 only to bfloat16, which holds every level.
            ref[...] = plgpu.load(block[name], layout=hopper.MATRIX).astype(jnp.bfloat16).astype(ref.dtype)
    else:
        if converted:
            _round_keys(block["keys"], converted["keys"], converted["key_scales"])

        @pl.when(in_use < _STEP_KEYS)
        def _() -> None:  # A weight of zero does not cancel a NaN.
            stale = hopper.indices(values.shape, 0) >= in_use
            values[...] = jnp.where(stale, 0, plgpu.load(values, layout=hopper.MATRIX))
            plgpu.commit_smem()

    if converted:
        plgpu.commit_smem()
    return block | converted


def _round_keys(keys: Any, levels: Any, scales: Any) -> None:
    """`to_levels`, in registers."""
    largest = LARGEST["int8" if levels.dtype == jnp.int8 else "fp8"]
    values = plgpu.load(keys, layout=hopper.MATRIX).astype(jnp.float32)
    steps = jnp.abs(values).max(1) * (1 / largest)
    values *= hopper.along_rows(1 / jnp.maximum(steps, 1e-30), values.shape[1])
    values = jnp.clip(values, -largest, largest)
    levels[...] = (jnp.round(values) if levels.dtype == jnp.int8 else values).astype(levels.dtype)
    scales[...] = steps


def _mix(block: dict[str, Any], visible: jax.Array, weights: jax.Array) -> jax.Array:
    if "value_scales" in block:
        weights = jnp.where(visible, weights * hopper.per_column(block["value_scales"]), 0)
    return hopper.product(weights.astype(block["values"].dtype), block["values"])
