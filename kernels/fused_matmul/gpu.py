"""The fused matmul on GPUs since Ampere, for a few tokens. The kernel itself is in `gpu_kernel`."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxq.kernels.backends import dispatch, mma, warps
from jaxq.kernels.backends.tiles import cdiv, padded_to_tiles, round_up
from jaxq.kernels.fused_matmul import gpu_kernel
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.fused_matmul.gpu_kernel import STRIP_ROWS
from jaxq.kernels.matmul import Activations, gpu_unpack
from jaxq.kernels.matmul.gpu_layout import SLAB_COLUMNS
from jaxq.kernels.weights.packed import PackedWeight

_WARP_COLUMNS = (1024, 512, 256, SLAB_COLUMNS)
# Each thread of a multiprocessor's only block could have this many registers.
_REGISTERS = 512
_WORKING_REGISTERS = 56  # For unpacking, sums and addresses.
# With fewer blocks a thread has no more registers. With more, steps are too narrow to be worth it.
_FEWEST_BLOCKS, _MOST_BLOCKS = 2, 3
_MOST_PADDING = 1.125


def why_unsupported(
    x: jax.Array, weights: Sequence[PackedWeight], fusion: Fusion, activations: Activations | None
) -> str | None:
    if len(x) > mma.TILE_TOKENS:
        return f"it takes up to {mma.TILE_TOKENS} tokens, not {len(x)}"
    if activations is not None and (activations, x.dtype) != ("float", jnp.bfloat16):
        return f"it multiplies in bfloat16, and not {x.dtype} as {activations}"
    if any(weight.shape[0] % STRIP_ROWS for weight in weights):
        return f"it takes rows in multiples of {STRIP_ROWS}, not {[weight.shape[0] for weight in weights]}"
    return None


def matmuls(
    x: jax.Array, weights: Sequence[PackedWeight], fusion: Fusion, activations: Activations | None
) -> list[jax.Array]:
    columns = choose_columns(x, weights, fusion)
    if fusion.norm is not None:
        gains = padded_to_tiles(fusion.norm.weight[None], SLAB_COLUMNS)
        fusion = dataclasses.replace(fusion, norm=dataclasses.replace(fusion.norm, weight=gains))
    return gpu_kernel.multiply(padded_to_tiles(x, SLAB_COLUMNS), weights, fusion, columns)


def choose_columns(x: jax.Array, weights: Sequence[PackedWeight], fusion: Fusion) -> int:
    """How many columns a warp takes at each step. The wider a step, the more bytes are in flight."""
    (tokens, width), results = x.shape, gpu_kernel.weights_of_results(weights, fusion)
    strips = sum(own[0].shape[0] for own in results) // STRIP_ROWS
    blocks = cdiv(strips, dispatch.target_chip().multiprocessors)
    room = _REGISTERS // min(max(blocks, _FEWEST_BLOCKS), _MOST_BLOCKS) - _WORKING_REGISTERS

    def registers(columns: int, own: Sequence[PackedWeight]) -> int:
        """A thread holds two words of each entry, for this step and the next, and the next step's inputs."""
        entries = sum(stream.entries for each in own for stream in gpu_unpack.streams(each, columns).values())
        column_bytes = tokens * x.dtype.itemsize + (fusion.norm.weight.dtype.itemsize if fusion.norm else 0)
        squares = tokens * SLAB_COLUMNS // warps.LANES if fusion.norm else 0
        return 4 * entries + columns // warps.LANES * column_bytes // 4 + squares

    def fits(columns: int) -> bool:
        padded, least = (round_up(width, warps.WARPS * each) for each in (columns, SLAB_COLUMNS))
        return padded <= least * _MOST_PADDING and all(registers(columns, own) <= room for own in results)

    return next(filter(fits, _WARP_COLUMNS), SLAB_COLUMNS)
