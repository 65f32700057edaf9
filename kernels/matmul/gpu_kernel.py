"""The Hopper kernel: `weight @ x.T`, since only wgmma's left operand can come from registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxq.kernels.backends import hopper
from jaxq.kernels.matmul import gpu_unpack as unpack
from jaxq.kernels.matmul.gpu_inputs import first_tiles
from jaxq.kernels.matmul.gpu_layout import SLAB_COLUMNS, TILE_ROWS
from jaxq.kernels.weights.packed import PackedWeight

# Mosaic has each thread of a warpgroup await an equal share of a copy.
_FEWEST_COPIED_BYTES = 128
# A wider step is multiplied in parts, so that four blocks' registers fit on a multiprocessor.
_UNPACKED_COLUMNS = 256


@dataclass(frozen=True)
class HopperTiles:
    """A block multiplies `consumers` tiles of 64 rows by `tokens` tokens, `columns` columns at each step."""

    tokens: int
    columns: int
    consumers: int
    slots: int
    steps: int
    splits: int  # Blocks that share the same outputs, each with `steps` steps of its own.


def copied_entries(weight: PackedWeight, columns: int) -> dict[str, int]:
    """How many entries of each array a step copies: more than it reads, where those are too few bytes."""
    found = {}
    for name, stream in unpack.streams(weight, columns).items():
        leaf = getattr(weight, name)
        found[name] = max(stream.entries, _FEWEST_COPIED_BYTES // (leaf.shape[-1] * leaf.dtype.itemsize))
    return found


def multiply(
    x: jax.Array,
    token_scales: jax.Array | None,
    weights: Sequence[PackedWeight],
    tiles: HopperTiles,
    exact: bool,
    dtype: DTypeLike,
) -> jax.Array:
    """The splits' partial sums, `[splits, tokens, each weight's rows padded to tiles]`.

    The weights differ only in their rows. TMA reads zeros past the edges of `x` and of their arrays, so none
    is padded to whole blocks. If `exact`, they are not rounded to bfloat16.
    """
    assert len(weights) == 1 or tiles.consumers == 1, "a block reads one weight"
    weight, row_tiles = weights[0], first_tiles(weights)[-1]
    arrays = copied_entries(weight, tiles.columns)

    def slots(name: str) -> Any:
        leaf = getattr(weight, name)
        return plgpu.SMEM((tiles.slots, tiles.consumers, arrays[name], leaf.shape[-1]), leaf.dtype)

    scratch = [
        plgpu.RefUnion(
            hopper.swizzled((tiles.slots, tiles.tokens, tiles.columns), x.dtype),
            hopper.swizzled((tiles.consumers, tiles.tokens, TILE_ROWS), dtype),
        ),
        {name: slots(name) for name in arrays},
        hopper.TmaPipeline.scratch(tiles.slots, 1 + len(arrays), tiles.consumers),
        plgpu.Barrier(num_arrivals=tiles.consumers) if tiles.consumers > 1 else None,
    ]
    # Blocks that run together take the same rows, so that a weight is read from memory once.
    grid = {
        "split": tiles.splits,
        "rows": pl.cdiv(row_tiles, tiles.consumers),
        "tokens": pl.cdiv(len(x), tiles.tokens),
    }
    out = jax.ShapeDtypeStruct((tiles.splits, len(x), row_tiles * TILE_ROWS), dtype)
    kernel = hopper.launch(
        partial(_block, tiles, exact), "quantized_matmul", out, scratch, grid, tiles.consumers
    )
    return kernel(x, token_scales, weights)


def _block(
    tiles: HopperTiles,
    exact: bool,
    x: Any,
    token_scales: Any,
    weights: Sequence[PackedWeight],
    out: Any,
    shared: Any,
    weight_slots: dict[str, Any],
    pipeline: hopper.TmaPipeline,
    finished: Any,
) -> None:
    x_slots, staging = shared
    split = jax.lax.axis_index("split")
    first_tile = jax.lax.axis_index("rows") * tiles.consumers
    tokens = pl.ds(jax.lax.axis_index("tokens") * tiles.tokens, tiles.tokens)
    weight, (*starts, row_tiles) = weights[0], first_tiles(weights)
    streams, copied = unpack.streams(weight, tiles.columns), copied_entries(weight, tiles.columns)

    def place(name: str, step: Any) -> tuple[Any, Any]:
        """Where a step's copy of an array starts, and where in that copy its own entries do."""
        first = streams[name].first(step + split * tiles.steps)
        within = 0 if copied[name] == streams[name].entries else jax.lax.rem(first, copied[name])
        return first - within, within

    def copies(step: Any, slot: Any) -> list[hopper.Copy]:
        columns = pl.ds((step + split * tiles.steps) * tiles.columns, tiles.columns)
        found = [hopper.Copy(x.at[tokens, columns], x_slots.at[slot])]
        for each, start in zip(weights, starts, strict=True):
            tile = first_tile - start
            is_own = len(weights) == 1 or (tile >= 0) & (tile < each.codes.shape[0])
            for name, entries in copied.items():
                window = pl.ds(tile, tiles.consumers), pl.ds(place(name, step)[0], entries)
                found.append(hopper.Copy(getattr(each, name).at[window], weight_slots[name].at[slot], is_own))
        return found

    def consume(consumer: Any, loop: hopper.Loop) -> None:
        def sums(accumulator: Any) -> jax.Array:
            def step(index: Any, slot: Any, carry: None) -> None:
                columns = min(tiles.columns, _UNPACKED_COLUMNS)
                for part in range(tiles.columns // columns):
                    arrays = {}
                    for name, stream in unpack.streams(weight, columns).items():
                        own = pl.ds(place(name, index)[1] + stream.first(part), stream.entries)
                        arrays[name] = unpack.load(name, weight_slots[name].at[slot, consumer, own])
                    x_part = x_slots.at[slot, :, pl.ds(part * columns, columns)]
                    _accumulate(accumulator, weight, arrays, x_part, exact)

            loop(step, None)
            return accumulator[...]

        tile = first_tile + consumer
        accumulator = hopper.accumulator_for(TILE_ROWS, tiles.tokens, x.dtype)
        product = pl.run_scoped(sums, accumulator).astype(jnp.float32)
        if unpack.scales_whole_rows(weight):
            product *= hopper.along_rows(unpack.row_scales(weights, tile), tiles.tokens)
        if token_scales is not None:
            product *= hopper.per_column(token_scales.at[tokens])
        if finished is not None:  # The output overwrites x, which another consumer may still be reading.
            plgpu.barrier_arrive(finished)
            plgpu.barrier_wait(finished)
        product = plgpu.layout_cast(product.astype(out.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        staging.at[consumer].transpose((1, 0))[...] = product
        destination = out.at[split, tokens, pl.ds(tile * TILE_ROWS, TILE_ROWS)]
        pl.when(tile < row_tiles)(lambda: hopper.store(staging.at[consumer], destination))

    pipeline.run(tiles.steps, copies, consume)


def _accumulate(accumulator: Any, weight: PackedWeight, arrays: dict[str, Any], x: Any, exact: bool) -> None:
    """Adds one part's product. Each slab is unpacked while the one before it is on the tensor cores."""
    for slab, pieces in enumerate(unpack.operands(weight, arrays, x.dtype, exact)):
        columns = pl.ds(slab * SLAB_COLUMNS, SLAB_COLUMNS)
        for piece in pieces:
            hopper.wgmma(accumulator, piece, x.at[:, columns].transpose((1, 0)))
    # The next part writes the registers that these read, and TMA the slot.
    plgpu.wgmma_wait(0)
