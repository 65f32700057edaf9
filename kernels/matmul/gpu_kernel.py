"""The Hopper kernel: `weight @ x.T`, since only wgmma's left operand can come from registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxq.kernels import hopper
from jaxq.kernels.matmul import gpu_unpack as unpack
from jaxq.kernels.matmul.gpu_layout import SLAB_COLUMNS, TILE_ROWS
from jaxq.kernels.packed import SUPER_GROUP_SIZE, Code, PackedWeight
from jaxq.kernels.tiles import cdiv


@dataclass(frozen=True)
class Tiles:
    """A block multiplies `consumers` tiles of 64 rows by `tokens` tokens, `columns` columns at each step."""

    tokens: int
    columns: int
    consumers: int
    slots: int
    steps: int
    splits: int  # Blocks that share the same outputs, each with `steps` steps of its own.


def scales_whole_rows(weight: PackedWeight) -> bool:
    """Whether scaling can wait until the sums are complete."""
    one_factor = weight.biases is None and weight.super_scales is None and not unpack.centre(weight.code)
    return one_factor and weight.group_size == weight.shape[1]


def streamed(weight: PackedWeight, columns: int) -> dict[str, tuple[int, int]]:
    """For each array that a step of `columns` reads: its entries in a step, and the steps that share them."""
    arrays = {"codes": (columns // SLAB_COLUMNS * weight.code.bits, 1)}
    for name in () if scales_whole_rows(weight) else ("scales", "biases", "super_scales", "super_biases"):
        if getattr(weight, name) is not None:
            size = SUPER_GROUP_SIZE if name.startswith("super") else weight.group_size
            whole_row = size == weight.shape[1]
            arrays[name] = (1, size) if whole_row else (cdiv(columns, size), cdiv(size, columns))
    return arrays


def first_tiles(weights: Sequence[PackedWeight]) -> list[int]:
    """Where each weight starts among the tiles of them all, and then where the last one ends."""
    return list(accumulate((weight.codes.shape[0] for weight in weights), initial=0))


def in_pieces(values: jax.Array) -> list[jax.Array]:
    """Three bfloat16 arrays whose sum is float32 `values`."""
    pieces = []
    for _ in range(3):
        # Masked, since a compiler may drop a cast to bfloat16 and back.
        leading = jax.lax.bitcast_convert_type(values, jnp.int32) & -(2**16)
        piece = jax.lax.bitcast_convert_type(leading, jnp.float32)
        pieces.append(piece.astype(jnp.bfloat16))
        values -= piece
    return pieces


def multiply(
    x: jax.Array,
    token_scales: jax.Array | None,
    weights: Sequence[PackedWeight],
    tiles: Tiles,
    exact: bool,
    dtype: DTypeLike,
) -> jax.Array:
    """The splits' partial sums, `[splits, tokens, each weight's rows padded to tiles]`.

    The weights differ only in their rows. TMA reads zeros past the edges of `x` and of their arrays, so none
    is padded to whole blocks. If `exact`, they are not rounded to bfloat16.
    """
    assert len(weights) == 1 or tiles.consumers == 1, "a block reads one weight"
    weight, row_tiles = weights[0], first_tiles(weights)[-1]
    arrays = streamed(weight, tiles.columns)

    def slots(name: str) -> Any:
        leaf = getattr(weight, name)
        return plgpu.SMEM((tiles.slots, tiles.consumers, arrays[name][0], leaf.shape[-1]), leaf.dtype)

    scratch = [
        plgpu.RefUnion(
            hopper.swizzled((tiles.slots, tiles.tokens, tiles.columns), x.dtype),
            hopper.swizzled((tiles.consumers, tiles.tokens, TILE_ROWS), dtype),
        ),
        {name: slots(name) for name in arrays},
        hopper.Pipeline.scratch(tiles.slots, 1 + len(arrays), tiles.consumers),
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
    tiles: Tiles,
    exact: bool,
    x: Any,
    token_scales: Any,
    weights: Sequence[PackedWeight],
    out: Any,
    shared: Any,
    weight_slots: dict[str, Any],
    pipeline: hopper.Pipeline,
    finished: Any,
) -> None:
    x_slots, staging = shared
    split = jax.lax.axis_index("split")
    first_tile = jax.lax.axis_index("rows") * tiles.consumers
    tokens = pl.ds(jax.lax.axis_index("tokens") * tiles.tokens, tiles.tokens)
    weight, (*starts, row_tiles) = weights[0], first_tiles(weights)

    def copies(step: Any, slot: Any) -> list[hopper.Copy]:
        step += split * tiles.steps
        found = [hopper.Copy(x.at[tokens, pl.ds(step * tiles.columns, tiles.columns)], x_slots.at[slot])]
        for each, start in zip(weights, starts, strict=True):
            tile = first_tile - start
            is_own = len(weights) == 1 or (tile >= 0) & (tile < each.codes.shape[0])
            for name, (entries, steps) in streamed(each, tiles.columns).items():
                window = pl.ds(tile, tiles.consumers), pl.ds(jax.lax.div(step, steps) * entries, entries)
                found.append(hopper.Copy(getattr(each, name).at[window], weight_slots[name].at[slot], is_own))
        return found

    def consume(consumer: Any, loop: hopper.Loop) -> None:
        def sums(accumulator: Any) -> jax.Array:
            def step(_: Any, slot: Any, carry: None) -> None:
                refs = {name: ref.at[slot, consumer] for name, ref in weight_slots.items()}
                _accumulate(accumulator, weight, refs, x_slots.at[slot], exact)

            loop(step, None)
            return accumulator[...]

        tile = first_tile + consumer
        accumulator = hopper.accumulator_for(TILE_ROWS, tiles.tokens, x.dtype)
        product = pl.run_scoped(sums, accumulator).astype(jnp.float32)
        if scales_whole_rows(weight):
            product *= hopper.along_rows(_row_scales(weights, tile), tiles.tokens)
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


def _row_scales(weights: Sequence[PackedWeight], tile: Any) -> jax.Array:
    """Those of one tile, among the tiles of all the weights."""
    first, *others = weights
    count = first.codes.shape[0]
    scales = hopper.per_row(first.scales.at[jnp.clip(tile, 0, count - 1), 0])
    return jnp.where(tile < count, scales, _row_scales(others, tile - count)) if others else scales


def _accumulate(accumulator: Any, weight: PackedWeight, refs: dict[str, Any], x: Any, exact: bool) -> None:
    """Adds one step's product. Each slab is unpacked while the one before it is on the tensor cores."""
    code, slabs = weight.code, x.shape[1] // SLAB_COLUMNS
    planes = plgpu.load(refs["codes"], layout=unpack.PLANES, optimized=False)
    scales, biases = _per_group(refs, "scales"), _per_group(refs, "biases")
    if unpack.centre(code):
        offsets = [scale * unpack.centre(code) for scale in scales]
        biases = [bias + offset for bias, offset in zip(biases, offsets, strict=True)] if biases else offsets

    for slab in range(slabs):
        words = planes[slab * code.bits : (slab + 1) * code.bits]
        groups = slice(slab * len(scales) // slabs, pl.cdiv((slab + 1) * len(scales), slabs))
        if x.dtype.itemsize == 1:
            operands = [unpack.bytes_of(words, code)]
        elif not scales:
            operands = [unpack.levels(words, code)]
        elif exact:
            operands = in_pieces(_dequantized(words, code, scales[groups], biases[groups], jnp.float32))
        else:
            operands = [_dequantized(words, code, scales[groups], biases[groups], jnp.bfloat16)]
        for operand in operands:
            hopper.wgmma(
                accumulator, operand, x.at[:, pl.ds(slab * SLAB_COLUMNS, SLAB_COLUMNS)].transpose((1, 0))
            )
    # The next step writes the registers that these read, and TMA the slot.
    plgpu.wgmma_wait(0)


def _dequantized(
    words: jax.Array, code: Code, scales: list[jax.Array], biases: list[jax.Array], dtype: DTypeLike
) -> jax.Array:
    factors = unpack.spread([scale.astype(dtype) for scale in scales])
    if code.kind == "sign" and dtype == jnp.bfloat16:
        values = unpack.signed(words, factors)
    else:
        values = unpack.levels(words, code).astype(dtype) * factors
    return values + unpack.spread([bias.astype(dtype) for bias in biases]) if biases else values


def _per_group(refs: dict[str, Any], name: str) -> list[jax.Array]:
    """A step's scales or biases, float32 `[64]` for each group, with both levels multiplied out."""
    if name not in refs:
        return []
    values = hopper.per_row(refs[name])
    groups = [values[group] for group in range(len(values))]
    if f"super_{name}" not in refs:
        return groups
    multiplier = hopper.per_row(refs[f"super_{name}"].at[0])
    return [group * multiplier for group in groups]
