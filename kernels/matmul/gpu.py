"""The packed matmul on Hopper, and its tile sizes. The kernel itself is in `gpu_kernel`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxq.kernels.backends import dispatch, hopper
from jaxq.kernels.backends.tiles import cdiv, padded_to_tiles
from jaxq.kernels.matmul import Activations, gpu_inputs
from jaxq.kernels.matmul.gpu_inputs import ACCEPTS, TokenOperand, first_tiles, layout, why_unsupported
from jaxq.kernels.matmul.gpu_kernel import HopperTiles, copied_entries, multiply
from jaxq.kernels.matmul.gpu_layout import SLAB_COLUMNS
from jaxq.kernels.weights.packed import PackedWeight

__all__ = ["ACCEPTS", "layout", "matmul", "matmuls", "why_unsupported"]


class _Form(NamedTuple):
    most_tokens: int
    columns: int
    consumers: int
    blocks_per_multiprocessor: int


# Decoding hides latency behind several small blocks on each multiprocessor. In prefill two warpgroups share
# each tile of x, and one unpacks while the other multiplies.
_FORMS = (_Form(16, 256, 1, 4), _Form(64, 128, 1, 3), _Form(256, 128, 2, 1))
# An unrounded weight takes three times the registers, which leaves no room for the widest accumulator.
_EXACT_FORMS = (_Form(64, 128, 1, 2),)
_MOST_SLOTS = 6  # This many steps are in flight, if shared memory holds them.
_MOST_STEP_BITS = 1024  # Of one row, in a step that is widened.


def matmul(x: jax.Array, weight: PackedWeight, activations: Activations | None) -> jax.Array:
    [product] = matmuls(x, [weight], activations)
    return product


def matmuls(
    x: jax.Array, weights: Sequence[PackedWeight], activations: Activations | None
) -> list[jax.Array]:
    return gpu_inputs.matmuls(_product, x, weights, activations)


def choose_tiles(x: jax.Array, weights: Sequence[PackedWeight], exact: bool) -> HopperTiles:
    (tokens, width), chip = x.shape, dispatch.target_chip()
    forms = _EXACT_FORMS if exact else _FORMS
    form = next((form for form in forms if tokens <= form.most_tokens), forms[-1])
    token_blocks = cdiv(tokens, form.most_tokens)
    block_tokens = cdiv(tokens, 8 * token_blocks) * 8
    if x.dtype == jnp.int8 and block_tokens > 32:  # Past 32, integer wgmma has only multiples of 16.
        block_tokens += block_tokens % 16
    columns = form.columns if width > SLAB_COLUMNS else SLAB_COLUMNS

    blocks = token_blocks * cdiv(first_tiles(weights)[-1], form.consumers)
    room = chip.multiprocessors * form.blocks_per_multiprocessor
    steps = gpu_inputs.steps_of_a_split(width, columns, room // blocks)

    def slots_that_fit(columns: int) -> int:
        slot_bytes = block_tokens * columns * x.dtype.itemsize
        for name, entries in copied_entries(weights[0], columns).items():
            leaf = getattr(weights[0], name)
            slot_bytes += form.consumers * entries * leaf.shape[-1] * leaf.dtype.itemsize
        return hopper.SHARED_BYTES // form.blocks_per_multiprocessor // slot_bytes

    # A refill takes a hundred instructions, whatever its size. With few bits, wider steps must share them.
    while form == _FORMS[0] and steps % 2 == 0 and min(steps // 2, slots_that_fit(2 * columns)) >= 2:
        if 2 * columns * weights[0].code.bits > _MOST_STEP_BITS:
            break
        columns, steps = 2 * columns, steps // 2
    slots = min(max(slots_that_fit(columns), 2), _MOST_SLOTS, steps)
    return HopperTiles(
        block_tokens, columns, form.consumers, slots, steps, splits=cdiv(width, columns * steps)
    )


def _product(x: TokenOperand, weights: Sequence[PackedWeight]) -> jax.Array:
    tiles = choose_tiles(x.values, weights, x.exact)
    scales = None if x.scales is None else padded_to_tiles(x.scales, tiles.tokens)
    partials = multiply(x.values, scales, weights, tiles, x.exact, x.partial_dtype(tiles.splits))
    return partials.sum(0).astype(x.dtype)
