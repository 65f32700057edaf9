"""The packed matmul on Hopper: which weights it takes, its tile sizes, and the form that `x` is given."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxq.kernels import hopper
from jaxq.kernels.matmul import Activations
from jaxq.kernels.matmul.gpu_kernel import (
    Tiles,
    first_tiles,
    in_pieces,
    multiply,
    scales_whole_rows,
    streamed,
)
from jaxq.kernels.matmul.gpu_layout import PAIR_COLUMNS, SLAB_COLUMNS, TILE_ROWS, HopperLayout
from jaxq.kernels.matmul.reference import round_tokens
from jaxq.kernels.packed import Code, Layout, PackedWeight
from jaxq.kernels.weight_types import INTEGER_CODES, Accepts

ACCEPTS = Accepts(
    codes={**INTEGER_CODES, "float8_e4m3fn": [8], "float8_e4m3fnuz": [8]}, scalings=("float", "two-level")
)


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
# With more tokens a launch costs little beside the work, and a block has tiles that could span two weights.
_MOST_JOINT_TOKENS = max(form.most_tokens for form in _FORMS if form.consumers == 1)
_MOST_SLOTS = 6
# A split with less work would not pay for writing and adding its partial sums.
_FEWEST_SPLIT_COLUMNS = 512

_EIGHT_BIT_CODES = {"int8": Code("centered", 8), "fp8": Code("float8_e4m3fn", 8)}


def why_unsupported(weight: PackedWeight, activations: Activations | None) -> str | None:
    size, two_levels = weight.group_size, weight.super_scales is not None
    if size != weight.shape[1] and (size < PAIR_COLUMNS or size.bit_count() > 1):
        return f"groups are whole rows or a power of two from {PAIR_COLUMNS}, not {size}"
    if two_levels and size > 64:
        return f"with two levels of scale, groups are at most 64, not {size}"
    floats = (weight.super_scales, weight.super_biases) if two_levels else (weight.scales, weight.biases)
    if any(leaf.dtype.itemsize not in (2, 4) for leaf in jax.tree.leaves(floats)):
        return "scales and biases are floats of 16 or 32 bits"
    return None


def layout(weight: PackedWeight) -> Layout:
    return HopperLayout()


def matmul(x: jax.Array, weight: PackedWeight, activations: Activations | None) -> jax.Array:
    [product] = matmuls(x, [weight], activations)
    return product


def matmuls(
    x: jax.Array, weights: Sequence[PackedWeight], activations: Activations | None
) -> list[jax.Array]:
    """For a few tokens, neighbours that differ only in their rows share a launch."""
    if len(x) <= _MOST_JOINT_TOKENS:
        launches = [list(alike) for _, alike in groupby(weights, _format)]
    else:
        launches = [[weight] for weight in weights]
    products = []
    for alike in launches:
        joint = _side_by_side(x, alike, activations)
        for weight, tile in zip(alike, first_tiles(alike), strict=False):
            products.append(joint[:, tile * TILE_ROWS : tile * TILE_ROWS + weight.shape[0]])
    return products


def _format(weight: PackedWeight) -> tuple[Any, ...]:
    return weight.code, weight.group_size, [leaf.dtype for leaf in jax.tree.leaves(weight)]


def _side_by_side(
    x: jax.Array, weights: Sequence[PackedWeight], activations: Activations | None
) -> jax.Array:
    if activations in ("int8", "fp8"):
        levels, scales = round_tokens(x, activations)
        if scales_whole_rows(weights[0]) and weights[0].code == _EIGHT_BIT_CODES[activations]:
            return _product(hopper.interleaved(_in_whole_tiles(levels)), weights, x, scales[:, 0])
        x = (levels.astype(jnp.float32) * scales).astype(x.dtype)
    if activations is None or x.dtype == jnp.bfloat16:
        return _product(_in_whole_tiles(x.astype(jnp.bfloat16)), weights, x)
    # The tensor cores take no float32, but the product of two bfloat16 numbers is exact in their sums.
    pieces = jnp.stack(in_pieces(x.astype(jnp.float32)))
    stacked = pieces.reshape(-1, x.shape[1])
    products = _product(
        _in_whole_tiles(stacked), weights, jax.ShapeDtypeStruct(stacked.shape, jnp.float32), exact=True
    )
    return products.reshape(len(pieces), len(x), -1).sum(0).astype(x.dtype)


def choose_tiles(x: jax.Array, weights: Sequence[PackedWeight], exact: bool) -> Tiles:
    (tokens, width), forms = x.shape, _EXACT_FORMS if exact else _FORMS
    form = next((form for form in forms if tokens <= form.most_tokens), forms[-1])
    token_blocks = pl.cdiv(tokens, form.most_tokens)
    block_tokens = pl.cdiv(tokens, 8 * token_blocks) * 8
    if x.dtype == jnp.int8 and block_tokens > 32:  # LayerCache 32, integer wgmma has only multiples of 16.
        block_tokens += block_tokens % 16
    columns = form.columns if width > SLAB_COLUMNS else SLAB_COLUMNS

    blocks = token_blocks * pl.cdiv(first_tiles(weights)[-1], form.consumers)
    room = hopper.MULTIPROCESSORS * form.blocks_per_multiprocessor
    steps = pl.cdiv(width, columns * max(1, min(room // blocks, width // _FEWEST_SPLIT_COLUMNS)))

    slot_bytes = block_tokens * columns * x.dtype.itemsize
    for name, (entries, _) in streamed(weights[0], columns).items():
        leaf = getattr(weights[0], name)
        slot_bytes += form.consumers * entries * leaf.shape[-1] * leaf.dtype.itemsize
    fitting = hopper.SHARED_BYTES // form.blocks_per_multiprocessor // slot_bytes
    slots = min(max(fitting, 2), _MOST_SLOTS, steps)
    return Tiles(block_tokens, columns, form.consumers, slots, steps, splits=pl.cdiv(width, columns * steps))


def _product(
    x: jax.Array,
    weights: Sequence[PackedWeight],
    like: jax.Array | jax.ShapeDtypeStruct,
    token_scales: jax.Array | None = None,
    exact: bool = False,
) -> jax.Array:
    """`x`'s products, side by side in whole tiles, with as many tokens as `like` and in its type."""
    tiles = choose_tiles(x, weights, exact)
    if token_scales is not None:
        token_scales = jnp.pad(
            token_scales, (0, pl.cdiv(len(x), tiles.tokens) * tiles.tokens - len(token_scales))
        )
    is_final = tiles.splits == 1 and like.dtype.itemsize == 2
    partials = multiply(x, token_scales, weights, tiles, exact, like.dtype if is_final else jnp.float32)
    return partials[:, : like.shape[0]].sum(0).astype(like.dtype)


def _in_whole_tiles(x: jax.Array) -> jax.Array:
    """TMA addresses `x` in tiles of 8 tokens by 128 bytes, or of all the tokens if there are fewer."""
    tokens, width = x.shape
    missing = 0 if tokens < 8 else -tokens % 8
    return jnp.pad(x, [(0, missing), (0, -width % (hopper.SWIZZLE_BYTES // x.dtype.itemsize))])
