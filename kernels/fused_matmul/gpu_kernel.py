"""The fused GPU kernel. A block takes a strip of 16 rows, and its four warps divide the columns.

So even a small matrix fills the card, while every sum ends inside one block, where the epilogue can follow.
The weights' layout and their unpacking are the matmul's: a tile's 64 rows are here one strip four times,
each time with another warp's columns.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.kernels.backends import hopper, mma, warps
from jaxq.kernels.backends.warps import WARPS
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.matmul import gpu_unpack as unpack
from jaxq.kernels.matmul.gpu_layout import SLAB_COLUMNS, TILE_ROWS
from jaxq.kernels.norm import Norm
from jaxq.kernels.weights.packed import PackedWeight

STRIP_ROWS = TILE_ROWS // WARPS

# A slab for each warp, side by side. A lane holds four neighbouring columns of every token.
_SLABS_COLUMNS = WARPS * SLAB_COLUMNS
SLABS = plgpu.Layout.TILED(
    plgpu.Tiling(((1, _SLABS_COLUMNS), (SLAB_COLUMNS,), (4,))),
    warp_dims=(-3,),
    lane_dims=(-2,),
    vector_dim=-1,
)
_OPERANDS = jnp.dtype(jnp.bfloat16)


class _Shared(NamedTuple):
    """A block's shared memory."""

    x: Any  # [a step's slabs times the tokens, the warps' slabs and padding]
    sums: Any  # [weights, each warp's strip, 8 tokens]
    squares: Any  # [tokens]


class _Loaded(NamedTuple):
    """What one step reads from memory."""

    arrays: list[dict[str, jax.Array]]  # of each weight
    slabs: list[jax.Array]  # of x
    gains: list[jax.Array]  # for each slab


def weights_of_results[T](each_weights: Sequence[T], fusion: Fusion) -> list[Sequence[T]]:
    return [each_weights] if fusion.gating else [[each] for each in each_weights]


def multiply(x: jax.Array, weights: Sequence[PackedWeight], fusion: Fusion, columns: int) -> list[jax.Array]:
    """Each warp takes `columns` at a step. `x` and the norm's weight `[1, in]` have whole slabs."""
    tokens, results = len(x), weights_of_results(weights, fusion)
    outs = [jax.ShapeDtypeStruct((tokens, own[0].shape[0]), x.dtype) for own in results]
    shared = _Shared(
        plgpu.SMEM((columns // SLAB_COLUMNS * tokens, _SLABS_COLUMNS + warps.BANK_PADDING), _OPERANDS),
        plgpu.SMEM((len(results[0]), TILE_ROWS, mma.TILE_TOKENS), jnp.float32),
        plgpu.SMEM((tokens,), jnp.float32),
    )
    grid = {"strip": sum(out.shape[1] for out in outs) // STRIP_ROWS}
    [products] = mma.launch(partial(_block, columns), "fused_matmul", [outs], grid, [shared])(
        x, weights, fusion
    )
    return products


def _block(
    columns: int, x: Any, weights: Sequence[PackedWeight], fusion: Fusion, outs: list[Any], shared: _Shared
) -> None:
    """Each result has its own branch, so the weights' types may differ."""
    strip, (*starts, _) = (
        jax.lax.axis_index("strip"),
        accumulate((o.shape[1] // STRIP_ROWS for o in outs), initial=0),
    )
    parts = weights_of_results(weights, fusion), weights_of_results(fusion.addends, fusion), outs, starts
    for own, addends, out, start in zip(*parts, strict=True):
        is_own = len(outs) == 1 or (strip >= start) & (strip < start + out.shape[1] // STRIP_ROWS)
        own_fusion = dataclasses.replace(fusion, addends=tuple(addends))
        pl.when(is_own)(partial(_strip, columns, x, own, own_fusion, out, shared, strip - start))


def _strip(
    columns: int,
    x: Any,
    weights: Sequence[PackedWeight],
    fusion: Fusion,
    out: Any,
    shared: _Shared,
    strip: Any,
) -> None:
    norm, shape = fusion.norm, (x.shape[0], STRIP_ROWS)
    _sum_products(columns, x, weights, norm, shared, strip)
    products = []
    for index, weight in enumerate(weights):
        of_warps = (
            shared.sums.at[index, pl.ds(warp * STRIP_ROWS, STRIP_ROWS), : shape[0]] for warp in range(WARPS)
        )
        first, *others = (warps.load_rows(ref.transpose((1, 0))) for ref in of_warps)
        product = sum(others, first)
        if unpack.scales_whole_rows(weight):
            product *= warps.spread(_of_strip(weight.scales, strip, 0), shape, 1)
        if norm is not None:  # The norm's factor for a token is the same in every column, so it can wait.
            mean_squares = warps.spread(shared.squares, shape, 0) * (1 / weight.shape[1])
            product *= jax.lax.rsqrt(mean_squares + norm.epsilon)
        products.append(product)

    rows = pl.ds(strip * STRIP_ROWS, STRIP_ROWS)

    def load_addend(ref: Any) -> jax.Array:
        return (
            warps.spread(ref.at[rows], shape, 1) if len(ref.shape) == 1 else warps.load_rows(ref.at[:, rows])
        )

    addends = tuple(None if ref is None else load_addend(ref) for ref in fusion.addends)
    [result] = dataclasses.replace(fusion, addends=addends).epilogue(products)
    mma.store(out.at[:, rows], result.astype(out.dtype))


def _sum_products(
    columns: int, x: Any, weights: Sequence[PackedWeight], norm: Norm | None, shared: _Shared, strip: Any
) -> None:
    """Leaves each warp's sums in `shared`, and with a norm the sums of the squares of `x`."""
    tokens, width = x.shape
    steps = pl.cdiv(width, WARPS * columns)

    def fetch(step: Any) -> _Loaded:
        arrays = [_fetch_weight(weight, strip, step, columns) for weight in weights]
        gains = _fetch_slabs(norm.weight, step, columns) if norm else []
        return _Loaded(arrays, _fetch_slabs(x, step, columns), gains)

    def one_step(step: Any, carry: tuple[list[jax.Array], Any, _Loaded]) -> tuple[Any, ...]:
        sums, squares, (arrays, slabs, gains) = carry
        if norm is not None:
            slabs = [slab.astype(jnp.float32) for slab in slabs]
            squares = sum((slab * slab for slab in slabs), squares)
            slabs = [slab * _gains(norm, gain, tokens) for slab, gain in zip(slabs, gains, strict=True)]
        mma.store(shared.x.at[:, :_SLABS_COLUMNS], jnp.concatenate(slabs).astype(_OPERANDS))
        following = fetch(jnp.minimum(step + 1, steps - 1))
        warps.barrier()  # Without it the assembler saves registers, by loading only after the products.
        operands = map(partial(unpack.operands, dtype=_OPERANDS, exact=False), weights, arrays)
        for slab, lefts in enumerate(zip(*operands, strict=True)):
            right = warps.right_operands(shared.x.at[pl.ds(slab * tokens, tokens)], SLAB_COLUMNS)
            sums = [mma.accumulate(total, left, right) for total, [left] in zip(sums, lefts, strict=True)]
        return sums, squares, following

    zeros = plgpu.layout_cast(jnp.zeros((TILE_ROWS, mma.TILE_TOKENS), jnp.float32), hopper.MATRIX)
    squares = plgpu.layout_cast(jnp.zeros((tokens, _SLABS_COLUMNS), jnp.float32), SLABS) if norm else None
    sums, squares, _ = jax.lax.fori_loop(0, steps, one_step, ([zeros] * len(weights), squares, fetch(0)))
    for index, total in enumerate(sums):
        mma.store(shared.sums.at[index], total)
    if squares is not None:
        warps.store_vector(shared.squares, squares.sum(1), SLABS.reduce(1))


def _gains(norm: Norm, weight: jax.Array, tokens: int) -> jax.Array:
    gains = weight.astype(jnp.float32)
    return jnp.concatenate([gains + norm.offset if norm.offset else gains] * tokens)


def _fetch_weight(weight: PackedWeight, strip: Any, step: Any, columns: int) -> dict[str, jax.Array]:
    def quarter(ref: Any, stream: unpack.WeightStream, warp: Any, layout: Any) -> jax.Array:
        windows = stream.windows(step * WARPS + warp, ref.shape[1])
        refs = (_of_strip(ref, strip, window) for window in windows)
        return jnp.concatenate([plgpu.load(each, layout=layout, optimized=False) for each in refs])

    return {
        name: warps.by_warp(partial(quarter, getattr(weight, name), stream), unpack.layout_of(name))
        for name, stream in unpack.streams(weight, columns).items()
    }


def _of_strip(ref: Any, strip: Any, entries: Any) -> Any:
    """A strip is a quarter of each entry of a tile."""
    size = ref.shape[-1] // WARPS
    return ref.at[jax.lax.div(strip, WARPS), entries, pl.ds(jax.lax.rem(strip, WARPS) * size, size)]


def _fetch_slabs(ref: Any, step: Any, columns: int) -> list[jax.Array]:
    """Each warp's slabs of a step. Those past the end are zeros."""
    width = ref.shape[1]

    def quarter(offset: int, warp: Any, layout: Any) -> jax.Array:
        first = (step * WARPS + warp) * columns + offset
        if width % (WARPS * columns) == 0:
            return plgpu.load(ref.at[:, pl.ds(first, SLAB_COLUMNS)], layout=layout, optimized=False)
        inside = pl.ds(jnp.minimum(first, width - SLAB_COLUMNS), SLAB_COLUMNS)
        return jnp.where(first < width, plgpu.load(ref.at[:, inside], layout=layout, optimized=False), 0)

    return [warps.by_warp(partial(quarter, offset), SLABS) for offset in range(0, columns, SLAB_COLUMNS)]
