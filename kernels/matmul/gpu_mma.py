"""The packed matmul for Ampere, Ada and Blackwell: `weight @ x.T` by the warp-wide `mma` instruction.

Both operands are stored in the order of the threads' registers, and go there straight from memory. There is
no shared memory and no barrier. Each step loads the next one's weights before it unpacks its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.kernels.backends import dispatch, hopper, mma
from jaxq.kernels.backends.tiles import cdiv, padded_to_tiles, round_up
from jaxq.kernels.matmul import Activations, gpu_inputs
from jaxq.kernels.matmul import gpu_unpack as unpack
from jaxq.kernels.matmul.gpu_inputs import ACCEPTS, TokenOperand, first_tiles, layout, why_unsupported
from jaxq.kernels.matmul.gpu_layout import SLAB_COLUMNS, TILE_ROWS
from jaxq.kernels.weights.packed import PackedWeight

__all__ = ["ACCEPTS", "layout", "matmul", "matmuls", "why_unsupported"]

MOST_TOKENS = 64
# With up to this many tokens, reading the weights takes longer than multiplying them.
_MOST_DECODING_TOKENS = 16
# A decoding step loads this many planes of 1 KiB, and this many blocks run on a multiprocessor. That keeps
# more bytes in flight than the memory delivers within its latency.
_DECODING_PLANES = 4
_DECODING_BLOCKS = 4
_PREFILL_BLOCKS = 2


@dataclass(frozen=True)
class MmaTiles:
    """A block multiplies `row_tiles` tiles of 64 rows by `tokens` tokens, `columns` columns at each step."""

    tokens: int
    columns: int
    row_tiles: int
    steps: int
    splits: int  # Blocks that share the same outputs, each with `steps` steps of its own.


def matmul(x: jax.Array, weight: PackedWeight, activations: Activations | None) -> jax.Array:
    [product] = matmuls(x, [weight], activations)
    return product


def matmuls(
    x: jax.Array, weights: Sequence[PackedWeight], activations: Activations | None
) -> list[jax.Array]:
    return gpu_inputs.matmuls(_product, x, weights, activations)


def choose_tiles(
    x: TokenOperand, weight: PackedWeight, row_tiles: int, block_tokens: int, may_pair: bool
) -> MmaTiles:
    """With `may_pair`, a block may take two tiles of rows, which halves the loads of `x`."""
    tokens, width = x.values.shape
    decoding = block_tokens <= _MOST_DECODING_TOKENS
    slabs = max(_DECODING_PLANES // weight.code.bits, 1) if decoding and not x.exact else 1
    columns = min(slabs, cdiv(width, SLAB_COLUMNS)) * SLAB_COLUMNS
    if columns % (2 * SLAB_COLUMNS):  # A step holds whole groups, or lies within one.
        columns = SLAB_COLUMNS
    block_row_tiles = 2 if may_pair and not decoding and not x.exact else 1

    blocks = cdiv(tokens, block_tokens) * cdiv(row_tiles, block_row_tiles)
    room = dispatch.target_chip().multiprocessors * (_DECODING_BLOCKS if decoding else _PREFILL_BLOCKS)
    steps = gpu_inputs.steps_of_a_split(width, columns, room // blocks)
    return MmaTiles(block_tokens, columns, block_row_tiles, steps, splits=cdiv(width, columns * steps))


def multiply(
    x: TokenOperand,
    weights: Sequence[PackedWeight],
    tiles: MmaTiles,
    row_tiles: int,
    starts: jax.Array | None = None,
) -> jax.Array:
    """The products with `row_tiles` tiles of rows, `[tokens in whole blocks, rows]`.

    With `starts`, each block of tokens has its own first tile, or is left unwritten if that is negative.
    """
    assert len(weights) == 1 or tiles.row_tiles == 1, "a block reads one weight"
    values = padded_to_tiles(x.values, tiles.tokens, tiles.splits * tiles.steps * tiles.columns)
    token_scales = None if x.scales is None else padded_to_tiles(x.scales, len(values))
    # Blocks that run together take the same rows, so that a weight is read from memory once.
    grid = {
        "split": tiles.splits,
        "rows": cdiv(row_tiles, tiles.row_tiles),
        "tokens": len(values) // tiles.tokens,
    }
    shape = (tiles.splits, len(values), grid["rows"] * tiles.row_tiles * TILE_ROWS)
    out = jax.ShapeDtypeStruct(shape, x.partial_dtype(tiles.splits))
    kernel = mma.launch(partial(_block, tiles, values.dtype, x.exact), "quantized_matmul_mma", out, grid)
    partials = kernel(mma.in_fragments(values), token_scales, weights, starts)
    return partials.sum(0).astype(x.dtype)


def _product(x: TokenOperand, weights: Sequence[PackedWeight]) -> jax.Array:
    tokens, row_tiles = len(x.values), first_tiles(weights)[-1]
    block_tokens = round_up(cdiv(tokens, cdiv(tokens, MOST_TOKENS)), mma.TILE_TOKENS)
    tiles = choose_tiles(x, weights[0], row_tiles, block_tokens, may_pair=tokens > MOST_TOKENS)
    return multiply(x, weights, tiles, row_tiles)


def _block(
    tiles: MmaTiles,
    dtype: Any,
    exact: bool,
    fragments: Any,
    token_scales: Any,
    weights: Sequence[PackedWeight],
    starts: Any,
    out: Any,
) -> None:
    split, rows, block = (jax.lax.axis_index(axis) for axis in ("split", "rows", "tokens"))
    start = 0 if starts is None else starts[block]
    out_tiles = [rows * tiles.row_tiles + index for index in range(tiles.row_tiles)]
    tokens = pl.ds(block * tiles.tokens, tiles.tokens)
    token_tiles = pl.ds(block * (tiles.tokens // mma.TILE_TOKENS), tiles.tokens // mma.TILE_TOKENS)
    fragment_columns = mma.FRAGMENT_BYTES // dtype.itemsize
    weight, first_step = weights[0], split * tiles.steps

    def fetch(step: Any) -> list[dict[str, jax.Array]]:
        return [_fetch(weights, start + tile, step, tiles.columns) for tile in out_tiles]

    def one_step(index: Any, carry: tuple[list[jax.Array], Any]) -> tuple[list[jax.Array], Any]:
        (sums, loaded), step = carry, first_step + index
        following = fetch(first_step + jnp.minimum(index + 1, tiles.steps - 1))
        by_slab = zip(*(unpack.operands(weight, arrays, dtype, exact) for arrays in loaded), strict=True)
        for slab, operands in enumerate(by_slab):
            for column in range(0, SLAB_COLUMNS, fragment_columns):
                fragment = step * (tiles.columns // fragment_columns)
                fragment += (slab * SLAB_COLUMNS + column) // fragment_columns
                words = plgpu.load(fragments.at[fragment, token_tiles], layout=mma.FRAGMENTS, optimized=False)
                right = mma.right_operand(words, dtype)
                for tile, pieces in enumerate(operands):
                    for piece in pieces:
                        left = piece[:, column : column + fragment_columns]
                        sums[tile] = mma.accumulate(sums[tile], left, right)
        return sums, following

    @pl.when(start >= 0)
    def _() -> None:
        zeros = jnp.zeros((TILE_ROWS, tiles.tokens), jnp.int32 if dtype == jnp.int8 else jnp.float32)
        initial = [plgpu.layout_cast(zeros, hopper.MATRIX)] * tiles.row_tiles
        sums, _ = jax.lax.fori_loop(0, tiles.steps, one_step, (initial, fetch(first_step)))
        for tile, total in zip(out_tiles, sums, strict=True):
            product = total.astype(jnp.float32)
            if unpack.scales_whole_rows(weight):
                product *= hopper.along_rows(unpack.row_scales(weights, start + tile), tiles.tokens)
            if token_scales is not None:
                product *= hopper.per_column(token_scales.at[tokens])
            product = plgpu.layout_cast(product.astype(out.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            mma.store(out.at[split, tokens, pl.ds(tile * TILE_ROWS, TILE_ROWS)].transpose((1, 0)), product)


def _fetch(weights: Sequence[PackedWeight], tile: Any, step: Any, columns: int) -> dict[str, jax.Array]:
    """What one step reads of one tile, among the tiles of all the weights.

    Past an array's end it reads the last entries again. They meet zeros in `x`, or give unused rows.
    """
    weight, *others = weights
    count = weight.codes.shape[0]

    def load(name: str, stream: unpack.WeightStream) -> jax.Array:
        ref = getattr(weight, name)
        windows, row_tile = stream.windows(step, ref.shape[1]), jnp.minimum(tile, count - 1)
        return jnp.concatenate([unpack.load(name, ref.at[row_tile, window]) for window in windows])

    def own() -> dict[str, jax.Array]:
        return {name: load(name, stream) for name, stream in unpack.streams(weight, columns).items()}

    if not others:
        return own()
    return jax.lax.cond(tile < count, own, lambda: _fetch(others, tile - count, step, columns))
