"""The packed matmul in Pallas for TPU: which form runs, and on what blocks.

A grid step takes whole rows of the weight. The forms themselves are in `tpu_forms`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.backends.tiles import padded_to_tiles, round_up
from jaxq.kernels.backends.tpu_chip import LANES, block_size, matrix_depth, vmem_bytes
from jaxq.kernels.matmul import Activations, tpu_forms
from jaxq.kernels.matmul.reference import round_tokens
from jaxq.kernels.matmul.tpu_layout import SLAB, SlabLayout, has_byte_levels
from jaxq.kernels.weights.packed import Layout, PackedWeight
from jaxq.kernels.weights.weight_types import INTEGER_CODES, Accepts

ACCEPTS = Accepts(
    codes={
        **INTEGER_CODES,
        "table": range(1, 5),
        "float8_e4m3fn": [8],
        "float8_e4m3fnuz": [8],
        "float8_e5m2": [8],
    },
    scalings=("float", "zero-point", "two-level", "e8m0", "e4m3"),
)


@dataclass(frozen=True)
class TpuTiles:
    """The most tokens and outputs in a grid step, and the inputs in a turn of its loop."""

    tokens: int
    outputs: int
    inputs: int


DECODE_TILES = TpuTiles(tokens=32, outputs=512, inputs=2048)
PREFILL_TILES = TpuTiles(tokens=512, outputs=512, inputs=1024)
# The pipeline holds the blocks of `x` and of the weight twice. A third is left for all else.
_BLOCKS_IN_VMEM = 6

_GROUP_SIZES = (16, 32, 64, 128, 256)
_MOST_INPUTS = 2**15


# Runs a form: `by_token` is `x`, or its levels and scales, and `kept` is scratch that lasts through the grid.
Launch = Callable[
    [Callable[..., None], list[jax.Array], PackedWeight, jnp.dtype, TpuTiles, Sequence[Any]], jax.Array
]


def why_unsupported(weight: PackedWeight, activations: Activations | None) -> str | None:
    inputs = weight.shape[1]
    if weight.group_size not in (*_GROUP_SIZES, inputs):
        return f"groups must be whole rows or one of {_GROUP_SIZES}, not {weight.group_size}"
    if inputs > _MOST_INPUTS:
        return f"a row of {inputs} does not fit on the chip: the most is {_MOST_INPUTS}"
    return None


def layout(weight: PackedWeight) -> Layout:
    return SlabLayout()


def matmul(x: jax.Array, weight: PackedWeight, activations: Activations | None) -> jax.Array:
    return in_best_form(_launch, x, weight, activations)


def in_best_form(
    launch: Launch, x: jax.Array, weight: PackedWeight, activations: Activations | None
) -> jax.Array:
    """`launch` of the form that suits `x` `[..., tokens, in]`."""
    if x.dtype not in (jnp.bfloat16, jnp.float32):
        return in_best_form(launch, x.astype(jnp.float32), weight, activations).astype(x.dtype)
    x = padded_to_tiles(x, SLAB)
    if activations in ("int8", "fp8"):
        levels, scales = round_tokens(x, activations)
        # Small groups would leave most of the int8 unit idle.
        if activations == "int8" and has_byte_levels(weight.code) and tpu_forms.groups_in_a_pass(weight) == 1:
            return launch(tpu_forms.int8, [levels, scales], weight, x.dtype, PREFILL_TILES, ())
        x = (levels.astype(jnp.float32) * scales).astype(x.dtype)
    if not takes_decode_form(weight, x.shape[-2]):
        return launch(tpu_forms.prefill, [x], weight, x.dtype, PREFILL_TILES, ())
    return launch(tpu_forms.decode, [x], weight, x.dtype, DECODE_TILES, digit_scratch(weight, *x.shape[-2:]))


def takes_decode_form(weight: PackedWeight, tokens: int) -> bool:
    """With more rows of digits, scaling the sums costs more than scaling the weights."""
    return (
        has_byte_levels(weight.code) and tpu_forms.DIGITS * _digit_rows(weight, tokens) <= matrix_depth() // 2
    )


def digit_scratch(weight: PackedWeight, tokens: int, inputs: int) -> list[Any]:
    return [
        pltpu.VMEM((_digit_rows(weight, tokens), inputs), jnp.int32),
        pltpu.VMEM((tokens, 1), jnp.float32),
    ]


def _digit_rows(weight: PackedWeight, tokens: int) -> int:
    return tpu_forms.groups_in_a_pass(weight) * round_up(tokens, 2)


def block_bytes() -> int:
    return vmem_bytes() // _BLOCKS_IN_VMEM


def most_outputs(weight: PackedWeight, tiles: TpuTiles, weights: int = 1) -> int:
    """How many of the weight's rows a grid step has room for, if it holds blocks of so many `weights`."""
    groups, lanes = weight.scales.shape
    return min(tiles.outputs, block_bytes() // weights // (weight.nbytes // lanes + 4 * groups))


def affine_scratch(weight: PackedWeight, block_outputs: int) -> list[Any]:
    has_biases = weight.biases is not None or weight.zeros is not None or weight.code.is_unsigned
    return [pltpu.VMEM((len(weight.scales), block_outputs), jnp.float32)] * (1 + has_biases)


def loadable(weight: PackedWeight) -> PackedWeight:
    """The chip cannot load float16. Fused into the kernel, the cast to bits copies nothing."""
    return jax.tree.map(lambda leaf: leaf.view(jnp.int16) if leaf.dtype == jnp.float16 else leaf, weight)


def compiler_params(operands_before: int, weight: PackedWeight, kept: Sequence[Any]) -> pltpu.CompilerParams:
    is_cast = [leaf.dtype == jnp.float16 for leaf in jax.tree.leaves(weight)]
    return pltpu.CompilerParams(
        dimension_semantics=("parallel", "arbitrary" if kept else "parallel"),
        allow_input_fusion=[False] * operands_before + is_cast,
        vmem_limit_bytes=vmem_bytes(),
    )


def _launch(
    form: Callable[..., None],
    by_token: list[jax.Array],
    weight: PackedWeight,
    dtype: jnp.dtype,
    tiles: TpuTiles,
    kept: Sequence[Any],
) -> jax.Array:
    x, outputs = by_token[0], weight.shape[0]
    tokens, inputs = x.shape
    most_tokens = min(tiles.tokens, block_bytes() // (x.nbytes // tokens))
    block_tokens = min(tokens, block_size(tokens, most_tokens, SLAB))
    block_outputs = block_size(weight.scales.shape[1], most_outputs(weight, tiles), LANES)
    grid = (pl.cdiv(tokens, block_tokens), pl.cdiv(outputs, block_outputs))
    return pl.pallas_call(
        partial(form, chunk=tiles.inputs),
        out_shape=jax.ShapeDtypeStruct((tokens, outputs), dtype),
        grid=grid,
        in_specs=[
            *(pl.BlockSpec((block_tokens, array.shape[1]), lambda i, j: (i, 0)) for array in by_token),
            jax.tree.map(lambda leaf: pl.BlockSpec((len(leaf), block_outputs), lambda i, j: (0, j)), weight),
        ],
        out_specs=pl.BlockSpec((block_tokens, block_outputs), lambda i, j: (i, j)),
        scratch_shapes=[affine_scratch(weight, block_outputs), *kept],
        compiler_params=compiler_params(len(by_token), weight, kept),
        cost_estimate=pl.CostEstimate(
            flops=2 * tokens * inputs * outputs,
            bytes_accessed=grid[0] * weight.nbytes + x.nbytes + tokens * outputs * dtype.itemsize,
            transcendentals=0,
        ),
        name=f"packed_matmul_{form.__name__}",
    )(*by_token, loadable(weight))
