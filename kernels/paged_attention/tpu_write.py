"""Writes the cache on a TPU, where XLA's scatter would move one head of one token at a time.

A copy moves whole tiles of memory, which hold 8 to 32 slots. So the kernel reads each such run of slots that
the step touches, with all its heads, replaces the new ones, and writes it back. Many are in flight at once.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.attention.operands import to_levels
from jaxq.kernels.backends.tiles import cdiv, padded_to_tiles
from jaxq.kernels.backends.tpu_chip import SUBLANES, vmem_bytes
from jaxq.kernels.paged_attention.cache import Entries, PagedCache
from jaxq.kernels.sequences import Sequences, last_at_most

# One grid step updates about this many bytes of keys.
_STEP_BYTES = 2**20


class _Runs(NamedTuple):
    """Int32 `[runs]`. A run begins at `slot` of `page`, and its slots from `begin` to `end` are new."""

    page: jax.Array
    slot: jax.Array
    begin: jax.Array
    end: jax.Array  # 0 for a run that is not used


def write(cache: PagedCache, new: Entries, sequences: Sequences) -> PagedCache:
    tokens, heads, width = new.keys.shape
    itemsize = cache.keys.dtype.itemsize
    run_slots = _run_slots(cache.keys)
    runs, first_tokens = _find_runs(cache, sequences, tokens, run_slots)
    if sequences.decoding:
        fresh = [array[:, :, None].astype(jnp.float32) for array in (new.keys, new.values)]
    else:
        own = jnp.clip(first_tokens[:, None] + jnp.arange(run_slots), 0, tokens - 1)
        fresh = [array[own].swapaxes(1, 2) for array in (new.keys, new.values)]
    at_once = max(1, min(len(runs.end), _STEP_BYTES // (heads * run_slots * width * itemsize)))
    runs = jax.tree.map(lambda array: padded_to_tiles(array, at_once), runs)

    paged, anywhere = [cache.keys, cache.values], [pl.BlockSpec(memory_space=pl.ANY)] * 2
    of_step = pl.BlockSpec((at_once, *fresh[0].shape[1:]), lambda step, runs: (step, 0, 0, 0))
    first_paged = len(runs) + len(fresh)
    keys, values = pl.pallas_call(
        _kernel,
        out_shape=[jax.ShapeDtypeStruct(array.shape, array.dtype) for array in paged],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(cdiv(len(runs.end), at_once),),
            in_specs=[[of_step] * 2, anywhere],
            out_specs=anywhere,
            scratch_shapes=[
                [pltpu.VMEM((at_once, heads, run_slots, width), cache.keys.dtype)] * 2,
                pltpu.SemaphoreType.DMA(()),
            ],
        ),
        input_output_aliases={first_paged: 0, first_paged + 1: 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=vmem_bytes()
        ),
        name="paged_write",
    )(runs, fresh, paged)
    return dataclasses.replace(cache, keys=keys, values=values).with_scales(new, sequences)


def write_token(
    k: jax.Array,
    v: jax.Array,
    buffers: list[Any],
    index: jax.Array,
    paged_refs: list[Any],
    page: jax.Array,
    semaphore: Any,
    *,
    wait: bool,
) -> None:
    """In a kernel: puts float32 `[heads, 1, width]` at `index` of a block of pages that is in VMEM.

    It then starts to copy what changed back to `page`. A second call must `wait` for that.
    """
    (pages, _, page_size, _), run_slots = paged_refs[0].shape, _run_slots(paged_refs[0])
    in_block = pl.multiple_of(jax.lax.div(index, run_slots) * run_slots, run_slots)
    in_page = pl.multiple_of(jax.lax.rem(in_block, page_size), run_slots)
    runs = [buffer.at[:, pl.ds(in_block, run_slots)] for buffer in buffers[:2]]
    scales = [buffer.at[jax.lax.div(index, page_size)] for buffer in buffers[2:]]
    targets = [paged.at[page, :, pl.ds(in_page, run_slots)] for paged in paged_refs[:2]]
    targets += [paged.at[page] for paged in paged_refs[2:]]

    if not wait:
        for which, (new, run) in enumerate(zip((k, v), runs, strict=True)):
            if scales:
                new, new_scales = to_levels(new, "int8")
                _put_scales(scales[which], new_scales, jax.lax.rem(index, page_size), page_size)
            is_new = jax.lax.broadcasted_iota(jnp.int32, run.shape, 1) == index - in_block
            run[...] = jnp.where(is_new, new.astype(jnp.float32), run[...].astype(jnp.float32)).astype(
                run.dtype
            )

    @pl.when((page >= 0) & (page < pages))
    def copy_back() -> None:
        for source, target in zip(runs + scales, targets, strict=True):
            transfer = pltpu.make_async_copy(source, target, semaphore)
            transfer.wait() if wait else transfer.start()


def _put_scales(page_ref: Any, scales: jax.Array, slot: jax.Array, page_size: int) -> None:
    """A page's scales lie head after head, through its rows."""
    row, lane = (jax.lax.broadcasted_iota(jnp.int32, page_ref.shape, axis) for axis in (0, 1))
    place, merged = row * page_ref.shape[1] + lane - slot, page_ref[...]
    for head in range(len(scales)):
        merged = jnp.where(place == head * page_size, scales[head], merged)
    page_ref[...] = merged


def _run_slots(keys: Any) -> int:
    return SUBLANES * 4 // keys.dtype.itemsize


def _find_runs(
    cache: PagedCache, sequences: Sequences, tokens: int, run_slots: int
) -> tuple[_Runs, jax.Array]:
    """The runs, and for each the index of the token that would lie in its first slot."""
    starts, counts, table = sequences.starts, sequences.counts, sequences.page_table
    if sequences.decoding:
        sequence, number = jnp.arange(tokens), jnp.zeros(tokens, jnp.int32)
    else:
        spans = jnp.where(counts > 0, cdiv(starts + counts, run_slots) - starts // run_slots, 0)
        firsts = jnp.cumsum(spans) - spans
        indices = jnp.arange(min(tokens, (tokens + 2 * (run_slots - 1) * len(counts)) // run_slots))
        sequence = last_at_most(firsts, indices)
        number = indices - firsts[sequence]
    start, count = starts[sequence], counts[sequence]
    position = (start // run_slots + number) * run_slots
    entry, slot = jnp.divmod(position, cache.page_size)
    page = table.at[sequence, entry].get(mode="clip")
    is_used = (count > 0) & (entry < table.shape[1]) & (page >= 0) & (page < len(cache.keys))
    end = jnp.where(is_used, jnp.clip(start + count - position, 0, run_slots), 0)
    return _Runs(page, slot, start - position, end), sequences.offsets()[sequence] + position - start


def _kernel(
    runs: _Runs, fresh: list[Any], _: list[Any], keys: Any, values: Any, buffers: list[Any], semaphore: Any
) -> None:
    at_once, heads, run_slots, width = buffers[0].shape
    first = pl.program_id(0) * at_once

    def for_used_runs(action: Any) -> None:
        pl.loop(0, at_once)(lambda i: pl.when(runs.end[first + i] > 0)(lambda: action(i)))

    def copy_all(*, back: bool) -> None:
        def transfers(i: jax.Array) -> list[Any]:
            slots = pl.ds(pl.multiple_of(runs.slot[first + i], run_slots), run_slots)
            pairs = [
                (paged.at[runs.page[first + i], :, slots], buffer.at[i])
                for paged, buffer in zip((keys, values), buffers, strict=True)
            ]
            return [pltpu.make_async_copy(*(pair[::-1] if back else pair), semaphore) for pair in pairs]

        def start(i: jax.Array) -> None:
            for transfer in transfers(i):
                transfer.start()

        def wait(i: jax.Array) -> None:
            for transfer in transfers(i):
                transfer.wait()

        for_used_runs(start)
        for_used_runs(wait)

    def replace(i: jax.Array) -> None:
        slots = jax.lax.broadcasted_iota(jnp.int32, (heads, run_slots, width), 1)
        is_new = (runs.begin[first + i] <= slots) & (slots < runs.end[first + i])
        for new, buffer in zip(fresh, buffers, strict=True):
            merged = jnp.where(is_new, new[i].astype(jnp.float32), buffer[i].astype(jnp.float32))
            buffer[i] = merged.astype(buffer.dtype)

    copy_all(back=False)
    for_used_runs(replace)
    copy_all(back=True)
