"""The packed matmul in Pallas for TPU: which form runs, and on what blocks.

A grid step takes whole rows of the weight. The forms themselves are in `tpu_forms`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.matmul import Activations, tpu_forms
from jaxq.kernels.matmul.reference import round_tokens
from jaxq.kernels.matmul.tpu_layout import SLAB, SlabLayout
from jaxq.kernels.packed import Layout, PackedWeight
from jaxq.kernels.tiles import round_up
from jaxq.kernels.tpu_chip import LANES, VMEM_BYTES, block_size, matrix_depth
from jaxq.kernels.weight_types import INTEGER_CODES, Accepts

ACCEPTS = Accepts(codes=INTEGER_CODES, scalings=("float", "two-level"))


@dataclass(frozen=True)
class Tiles:
    """The most tokens and outputs in a grid step, and the inputs in a turn of its loop."""

    tokens: int
    outputs: int
    inputs: int


DECODE_TILES = Tiles(tokens=32, outputs=512, inputs=2048)
PREFILL_TILES = Tiles(tokens=512, outputs=512, inputs=1024)

_GROUP_SIZES = (16, 32, 64, 128, 256)
_MOST_INPUTS = 2**15


def why_unsupported(weight: PackedWeight, activations: Activations | None) -> str | None:
    inputs = weight.shape[1]
    if weight.code.is_float or activations == "fp8":
        return "the kernel takes integer codes, and float or int8 activations"
    if weight.group_size not in (*_GROUP_SIZES, inputs):
        return f"groups must be whole rows or one of {_GROUP_SIZES}, not {weight.group_size}"
    if inputs > _MOST_INPUTS:
        return f"a row of {inputs} does not fit on the chip: the most is {_MOST_INPUTS}"
    for leaf in jax.tree.leaves(replace(weight, codes=None)):
        if leaf.dtype.name not in ("int8", "float16", "bfloat16", "float32"):
            return f"scales must be float16, bfloat16 or float32, not {leaf.dtype}"
    return None


def layout(weight: PackedWeight) -> Layout:
    return SlabLayout()


def matmul(x: jax.Array, weight: PackedWeight, activations: Activations | None) -> jax.Array:
    if x.dtype not in (jnp.bfloat16, jnp.float32):
        return matmul(x.astype(jnp.float32), weight, activations).astype(x.dtype)
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % SLAB)])
    sharing = tpu_forms.groups_in_a_pass(weight)
    if activations == "int8":
        levels, scales = round_tokens(x, "int8")
        if sharing == 1:
            return _call(tpu_forms.int8, [levels, scales], weight, x.dtype, PREFILL_TILES)
        # Small groups would leave most of the int8 unit idle.
        x = (levels * scales).astype(x.dtype)
    tokens = round_up(len(x), 2)
    # With more rows of digits, scaling the sums costs more than scaling the weights.
    if tpu_forms.DIGITS * sharing * tokens > matrix_depth() // 2:
        return _call(tpu_forms.prefill, [x], weight, x.dtype, PREFILL_TILES)
    kept = [pltpu.VMEM((sharing * tokens, x.shape[1]), jnp.int32), pltpu.VMEM((len(x), 1), jnp.float32)]
    return _call(tpu_forms.decode, [x], weight, x.dtype, DECODE_TILES, kept)


def _call(
    form: Callable[..., None],
    by_token: list[jax.Array],
    weight: PackedWeight,
    dtype: jnp.dtype,
    tiles: Tiles,
    kept: Sequence[Any] = (),
) -> jax.Array:
    """`by_token` is `x`, or its levels and scales. `kept` is scratch memory that lasts through the grid."""
    x, outputs = by_token[0], weight.shape[0]
    (tokens, inputs), (groups, lanes) = x.shape, weight.scales.shape
    # The pipeline holds the blocks of `x` and of the weight twice. A third is left for all else.
    room = VMEM_BYTES // 6
    block_tokens = min(tokens, block_size(tokens, min(tiles.tokens, room // (x.nbytes // tokens)), SLAB))
    block_outputs = block_size(
        lanes, min(tiles.outputs, room // (weight.nbytes // lanes + 4 * groups)), LANES
    )
    grid = (pl.cdiv(tokens, block_tokens), pl.cdiv(outputs, block_outputs))
    has_biases = weight.biases is not None or weight.code.kind == "unsigned"
    # The chip cannot load float16. Fused into the kernel, the cast to bits copies nothing.
    fused = [False] * len(by_token) + [leaf.dtype == jnp.float16 for leaf in jax.tree.leaves(weight)]
    weight = jax.tree.map(lambda leaf: leaf.view(jnp.int16) if leaf.dtype == jnp.float16 else leaf, weight)
    return pl.pallas_call(
        partial(form, chunk=tiles.inputs),
        out_shape=jax.ShapeDtypeStruct((tokens, outputs), dtype),
        grid=grid,
        in_specs=[
            *(pl.BlockSpec((block_tokens, array.shape[1]), lambda i, j: (i, 0)) for array in by_token),
            jax.tree.map(lambda leaf: pl.BlockSpec((len(leaf), block_outputs), lambda i, j: (0, j)), weight),
        ],
        out_specs=pl.BlockSpec((block_tokens, block_outputs), lambda i, j: (i, j)),
        scratch_shapes=[[pltpu.VMEM((groups, block_outputs), jnp.float32)] * (1 + has_biases), *kept],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary" if kept else "parallel"),
            allow_input_fusion=fused,
            vmem_limit_bytes=VMEM_BYTES,
        ),
        cost_estimate=pl.CostEstimate(
            flops=2 * tokens * inputs * outputs,
            bytes_accessed=grid[0] * weight.nbytes + x.nbytes + tokens * outputs * dtype.itemsize,
            transcendentals=0,
        ),
        name=f"packed_matmul_{form.__name__}",
    )(*by_token, weight)
