"""The grouped matmul on a TPU: the packed matmul's forms, with an expert for each tile of tokens."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.backends.tpu_chip import LANES
from jaxq.kernels.grouped_matmul.tiling import Windows, tile_by_expert, tile_size
from jaxq.kernels.matmul import Activations
from jaxq.kernels.matmul import tpu as packed
from jaxq.kernels.weights.packed import PackedWeight

ACCEPTS = packed.ACCEPTS
layout = packed.layout

_MOST_TOKENS = 256  # A tile this tall fills the widest matrix unit.


def why_unsupported(weight: PackedWeight, experts: int, activations: Activations | None) -> str | None:
    return packed.why_unsupported(weight, activations)


def matmul(
    x: jax.Array, weight: PackedWeight, chosen: jax.Array, experts: int, activations: Activations | None
) -> jax.Array:
    # Rounding the size up to a power of two may double it.
    fitting = packed.block_bytes() // (2 * x.shape[-1] * jnp.float32.dtype.itemsize)
    tiling = tile_by_expert(chosen, experts, tile_size(chosen, experts, min(fitting, _MOST_TOKENS)))
    launch = partial(_launch, tiling.experts, weight.shape[0] // experts)
    return tiling.scatter(packed.in_best_form(launch, tiling.gather(x), weight, activations), chosen.shape)


def _launch(
    experts: jax.Array,
    rows: int,
    form: Callable[..., None],
    by_token: list[jax.Array],
    weight: PackedWeight,
    dtype: jnp.dtype,
    tiles: packed.TpuTiles,
    kept: Sequence[Any],
) -> jax.Array:
    """Multiplies each tile of `by_token` by the `rows` rows of its entry of `experts`."""
    count, tokens, inputs = by_token[0].shape
    dividing = (
        unit for unit in range(LANES, packed.most_outputs(weight, tiles) + 1, LANES) if rows % unit == 0
    )
    windows = Windows(rows, max(dividing, default=LANES))
    last_block = pl.cdiv(weight.scales.shape[1], windows.unit) - 1

    def weight_block(tile: Any, block: Any, starts: Any) -> tuple[Any, Any]:
        # Empty tiles come last, and all name one block, which is therefore copied once at most.
        return 0, jnp.where(starts[tile] < 0, 0, jnp.minimum(starts[tile] + block, last_block))

    def kernel(starts: Any, *refs: Any) -> None:
        pl.when(starts[pl.program_id(0)] >= 0)(partial(form, *refs, chunk=tiles.inputs))

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(count, windows.blocks),
        in_specs=[
            *(pl.BlockSpec((None, *array.shape[1:]), lambda i, j, _: (i, 0, 0)) for array in by_token),
            jax.tree.map(lambda leaf: pl.BlockSpec((len(leaf), windows.unit), weight_block), weight),
        ],
        out_specs=pl.BlockSpec((None, tokens, windows.unit), lambda i, j, _: (i, 0, j)),
        scratch_shapes=[packed.affine_scratch(weight, windows.unit), *kept],
    )
    shape = (count, tokens, windows.blocks * windows.unit)
    products = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(shape, dtype),
        grid_spec=grid,
        compiler_params=packed.compiler_params(1 + len(by_token), weight, kept),
        cost_estimate=pl.CostEstimate(
            flops=2 * math.prod(shape) * inputs,
            bytes_accessed=count * weight.nbytes * rows // weight.shape[0] + by_token[0].nbytes,
            transcendentals=0,
        ),
        name=f"grouped_matmul_{form.__name__}",
    )(windows.starts(experts), *by_token, packed.loadable(weight))
    return windows.cut(products, experts)
