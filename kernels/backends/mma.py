"""The tensor cores' warp-wide `mma` instruction, which every NVIDIA GPU since Ampere has.

Both operands come from registers. A thread holds the same entries of the left one and of the sums as it does
for Hopper's wgmma, so the kernels of both share their weights' layout and their unpacking.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxq.kernels.backends import hopper
from jaxq.kernels.backends.warps import WARPS

TILE_TOKENS = 8
# A fragment is 64 bytes of each of 8 tokens: one 16-byte load for each lane of a warp, and two instructions.
FRAGMENT_BYTES = 64
_FRAGMENT_WORDS = 128

# Fragments `[..., 128]`: lane `i` of every warp holds words `4i` to `4i + 3` of each.
FRAGMENTS = plgpu.Layout.TILED(
    plgpu.Tiling(((_FRAGMENT_WORDS,), (4,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)


def launch(
    body: Callable[..., None], name: str, out: Any, grid: dict[str, int], scratch: Sequence[Any] = ()
) -> Callable[..., Any]:
    """A kernel whose blocks have four warps. The grid's last axis varies fastest."""
    return plgpu.kernel(
        body,
        kernel_name=name,
        out_type=out,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True
        ),
    )


def store(destination: Any, values: jax.Array) -> None:
    """Writes registers straight to global memory, even where a warp's share is less than a cache line."""
    if jax.__version_info__ < (0, 12):
        destination[...] = values
    else:
        plgpu.store(destination, values, optimized=False)


def in_fragments(x: jax.Array) -> jax.Array:
    """`[tokens, columns]` as uint32 `[fragments of a row, tiles of tokens, 128]`, so that loads coalesce."""
    words = jax.lax.bitcast_convert_type(x.reshape(len(x), -1, 4 // x.dtype.itemsize), jnp.uint32)
    # Of each four words of a token, one goes to each of its four lanes.
    tile, token, fragment, register, lane = range(5)
    words = words.reshape(len(x) // TILE_TOKENS, TILE_TOKENS, -1, 4, 4)
    words = words.transpose(fragment, tile, token, lane, register)
    return words.reshape(*words.shape[:2], _FRAGMENT_WORDS)


def right_operand(fragments: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Reads `[tiles of tokens, 128]` as `[columns, tokens]`. It takes no instruction."""
    shape = (FRAGMENT_BYTES // jnp.dtype(dtype).itemsize, len(fragments) * TILE_TOKENS)
    if hopper.is_interpreted():
        words = fragments.reshape(-1, 4, 4).swapaxes(1, 2)
        return jax.lax.bitcast_convert_type(words, dtype).reshape(shape[::-1]).T
    layout = plgpu.Layout.MMA_RHS(jnp.dtype(dtype))

    @plgpu.inline_mgpu(
        arg_types=(FRAGMENTS,), return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout)
    )
    def rename(_: Any, words: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        fours = list(words.registers.flat)
        registers = [
            mgpu.utils.vector_slice(fours[tile], slice(word, word + 1))
            for tile, word in register_order(len(fours))
        ]
        return hopper.from_registers(registers, shape, layout, dtype)

    return rename(fragments)


def register_order(tiles: int) -> list[tuple[int, int]]:
    """For each register of the right operand: its tile of tokens, and its word among the lane's four."""
    return [(tile, first + word) for first in (0, 2) for tile in range(tiles) for word in (0, 1)]


def accumulate(sums: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """`sums + left @ right`, where `left` is laid out as for wgmma. `right` may be `warps.right_operands`."""
    if hopper.is_interpreted():
        by_warp = left.astype(sums.dtype).reshape(WARPS, -1, left.shape[1])
        return sums + jnp.matmul(by_warp, right.astype(sums.dtype), precision="highest").reshape(sums.shape)
    layout = plgpu.Layout.MMA_LHS(left.dtype)

    @plgpu.inline_mgpu(
        arg_types=(hopper.operand_layout(left.dtype),),
        return_type=plgpu.ShapeDtypeStruct(left.shape, left.dtype, layout),
    )
    def rename(_: Any, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return hopper.from_registers(list(values.registers.flat), left.shape, layout, left.dtype)

    return plgpu.mma(sums, rename(left), right)
