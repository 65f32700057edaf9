"""Paged attention on Hopper: TMA copies the pages, and wgmma multiplies them where they land.

In decoding the kernel also writes the cache, which saves two launches a layer.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.kernels.attention.gpu_softmax import GpuSoftmax
from jaxq.kernels.attention.operands import LARGEST
from jaxq.kernels.backends import hopper, mma
from jaxq.kernels.paged_attention.accepts import PagedSupport
from jaxq.kernels.paged_attention.cache import Entries, PagedCache
from jaxq.kernels.paged_attention.gpu_tiles import ROWS, LaunchShape, Partials, Work, page_arrays, valid_pages
from jaxq.kernels.paged_attention.queries import Queries
from jaxq.kernels.paged_attention.tiles import to_blocks
from jaxq.kernels.sequences import Sequences

STEP_KEYS = 64
_SLOTS = 2  # One step's keys arrive while another's are multiplied.
_ROW_MULTIPLE = 8  # TMA copies tiles of 8 rows.

ACCEPTS = PagedSupport(
    types=[(q, cache) for q in ("bfloat16", "float16") for cache in (q, "int8")],
    precisions=("float", "int8", "fp8"),
    page_sizes=(STEP_KEYS // 2, STEP_KEYS),
    widths=(64, 128, 256),
    groups=range(1, ROWS + 1),
)
why_unsupported = ACCEPTS.why_not


def attend(
    queries: Queries, new: Entries | None, cache: PagedCache, sequences: Sequences
) -> tuple[jax.Array, PagedCache]:
    layout, values = LaunchShape.of(queries, cache, sequences), queries.values
    is_int8 = cache.keys.dtype == jnp.int8
    if is_int8 and queries.precision == "fp8":  # wgmma does not mix the two, and bfloat16 holds both.
        values = values.astype(jnp.bfloat16)
    writes = new is not None and sequences.decoding and not is_int8 and values.dtype == cache.keys.dtype
    if new is not None and writes:
        # The new key and value become two more rows of queries, so XLA prepares all three in one launch.
        values = jnp.concatenate([values, new.keys[:, :, None], new.values[:, :, None]], axis=2)
    else:
        cache = cache.scattered(new, sequences)
    rows = to_blocks(values, layout.block_tokens, _ROW_MULTIPLE)

    pages = page_arrays(cache)
    if writes:
        pages = jax.tree.map(jax.new_ref, pages)
    out = layout.partials(min(rows.shape[2], ROWS), queries.dtype)
    slots, converted, pipeline = walk_scratch(layout, rows.dtype, cache)
    scratch = [
        hopper.swizzled((ROWS, rows.shape[-1]), rows.dtype),
        plgpu.RefUnion(slots, hopper.swizzled((ROWS, layout.strip_width), out.mixed.dtype)),
        converted,
        plgpu.Barrier(),
        pipeline,
    ]
    kernel = hopper.launch(partial(_block, layout, writes), "paged_attention", [out], scratch, layout.grid, 1)
    tiles, table = layout.cut(queries, sequences), valid_pages(sequences, cache)
    [partials] = kernel(tiles, table, rows, layout.row_scales(queries), pages)
    if writes:
        cache = dataclasses.replace(cache, **jax.tree.map(jax.freeze, pages))
    return layout.joined(partials, queries, sequences), cache


def walk_scratch(layout: LaunchShape, q_dtype: Any, cache: PagedCache) -> tuple[Any, Any, hopper.TmaPipeline]:
    """The `slots`, `converted` and `pipeline` of `walk`."""
    keys, values = (STEP_KEYS, cache.keys.shape[-1]), (STEP_KEYS, layout.strip_width)
    slots = {
        "keys": hopper.swizzled((_SLOTS, *keys), cache.keys.dtype),
        "values": hopper.swizzled((_SLOTS, *values), cache.keys.dtype),
    }
    # wgmma reads its right operand only from shared memory, so what needs converting goes back there.
    converted = {}
    if q_dtype != cache.keys.dtype:
        converted["keys"] = hopper.swizzled(keys, q_dtype)
    if cache.keys.dtype == jnp.int8:
        converted["values"] = hopper.swizzled(values, jnp.bfloat16)
        for name in ("key_scales", "value_scales"):
            slots[name] = plgpu.SMEM((_SLOTS, STEP_KEYS), jnp.float32)
    elif converted:
        converted["key_scales"] = plgpu.SMEM((STEP_KEYS,), jnp.float32)
    copies = len(slots) * STEP_KEYS // cache.page_size
    return slots, converted, hopper.TmaPipeline.scratch(_SLOTS, copies, consumers=1)


def walk(
    work: Work,
    pages: dict[str, Any],
    q: Any,
    slots: dict[str, Any],
    converted: dict[str, Any],
    pipeline: hopper.TmaPipeline,
    start: Callable[[], None],
    rates: jax.Array,
    amend: Callable[[dict[str, Any], jax.Array], None] | None = None,
) -> GpuSoftmax:
    """The softmax of `q` over this block's keys. `start` makes `q` ready while the first pages are in flight.

    `amend(block, in_use)` may change a step's keys and values once they have landed.
    """
    page_size = work.layout.page_size

    def copies(step: Any, slot: Any) -> list[hopper.Copy]:
        found = []
        for offset in range(0, STEP_KEYS, page_size):
            page, place = work.page_of(work.first_key(step) + offset), pl.ds(offset, page_size)
            for name, array in pages.items():
                columns = (work.columns,) if name == "values" else ()
                found.append(hopper.Copy(array.at[page, work.head, :, *columns], slots[name].at[slot, place]))
        return found

    def step(index: Any, slot: Any, softmax: GpuSoftmax) -> GpuSoftmax:
        block, in_use = {name: ref.at[slot] for name, ref in slots.items()}, work.in_use(index)
        if amend is not None:
            amend(block, in_use)
        block = _convert(block, converted, in_use)
        logits = hopper.product(q, block["keys"].transpose((1, 0)))
        if "key_scales" in block:
            logits *= hopper.per_column(block["key_scales"])
        visible = work.visible(index)
        return softmax.add(jnp.where(visible, logits, -jnp.inf), rates, partial(_mix, block, visible))

    def consume(_: Any, loop: hopper.Loop) -> GpuSoftmax:
        start()
        return loop(step, GpuSoftmax.empty(work.layout.strip_width))

    return pipeline.run(work.steps, copies, consume)


def _block(
    layout: LaunchShape,
    writes: bool,
    tiles: Any,
    page_table: Any,
    rows: Any,
    row_scales: Any,
    pages: dict[str, Any],
    partials: Partials,
    q: Any,
    shared: Any,
    converted: dict[str, Any],
    q_landed: Any,
    pipeline: hopper.TmaPipeline,
) -> None:
    slots, staging = shared
    work = Work(layout, tiles, page_table, STEP_KEYS)
    own_rows = rows.at[work.tile.block, work.head]

    def add_new_entry(block: dict[str, Any], index: jax.Array) -> None:
        """Writes the new token to the cache and to its copy in shared memory. Only this block uses it."""
        last = work.tile.end - 1
        place = work.page_of(last), work.head, jax.lax.rem(last, layout.page_size)
        key, value = own_rows.at[layout.group], own_rows.at[layout.group + 1, work.columns]
        for name, entry in [("keys", key), ("values", value)]:
            old = plgpu.load(block[name], layout=hopper.MATRIX)
            block[name][...] = jnp.where(hopper.indices(old.shape, 0) == index, hopper.per_column(entry), old)
        plgpu.commit_smem()
        _copy_vector(value, pages["values"].at[*place, work.columns])
        pl.when(work.strip == 0)(lambda: _copy_vector(key, pages["keys"].at[place]))

    def amend(block: dict[str, Any], in_use: jax.Array) -> None:
        pl.when(in_use <= STEP_KEYS)(partial(add_new_entry, block, in_use - 1))

    @pl.when(work.tile.end > 0)
    def _() -> None:
        # TMA fills the rows past the edge with zeros. Pallas allows that only from a traced start.
        plgpu.copy_gmem_to_smem(own_rows.at[pl.ds(jnp.int32(0) * work.head, ROWS)], q, q_landed)
        rates, start = work.rates(row_scales), partial(plgpu.barrier_wait, q_landed)
        softmax = walk(work, pages, q, slots, converted, pipeline, start, rates, amend if writes else None)
        staging[...], destination = work.finish(softmax, rates, partials)
        hopper.store(staging.at[: destination.shape[0]], destination)


def _copy_vector(source: Any, destination: Any) -> None:
    mma.store(destination, plgpu.load(source, layout=hopper.MATRIX.reduce(0), optimized=False))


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

        @pl.when(in_use < STEP_KEYS)
        def _() -> None:  # A weight of zero does not cancel a NaN.
            stale = hopper.indices(values.shape, 0) >= in_use
            values[...] = jnp.where(stale, 0, plgpu.load(values, layout=hopper.MATRIX))
            plgpu.commit_smem()

    if converted:
        plgpu.commit_smem()
    return block | converted


def _round_keys(keys: Any, levels: Any, scales: Any) -> None:
    """Rounds the keys as `to_levels` does, in registers."""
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
