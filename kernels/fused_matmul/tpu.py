"""The fused matmul on a TPU: the packed matmul's forms, between a norm and an epilogue.

One launch takes one block of tokens, and walks the blocks of each weight in turn. A gated pair is walked side
by side. While a weight waits for its turn its block's index stands still, so nothing is copied twice.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.backends.tiles import padded_to_tiles
from jaxq.kernels.backends.tpu_chip import LANES, PACKED_ROWS, block_size, has_two_cores, vmem_bytes
from jaxq.kernels.backends.tpu_norm import normalized, with_loadable_gain
from jaxq.kernels.fused_matmul.fusion import GATINGS, Fusion, Gating
from jaxq.kernels.matmul import Activations, tpu_forms
from jaxq.kernels.matmul import tpu as packed
from jaxq.kernels.matmul.tpu_layout import SLAB
from jaxq.kernels.norm import Norm
from jaxq.kernels.weights.packed import PackedWeight

# `jax.nn.silu` lowers to an operation that is newer than the layout passes with which kernels are checked.
_GATINGS = GATINGS | {"silu": lambda x: x / (1 + jnp.exp(-x))}


class _Stage(NamedTuple):
    """The grid's steps from `first` on give one result, `width` columns at a time, from these weights."""

    weights: range
    first: int
    blocks: int
    width: int

    def block(self, step: Any) -> tuple[Any, Any]:
        return 0, jnp.clip(step - self.first, 0, self.blocks - 1)

    def spec(self, rows: int) -> pl.BlockSpec:
        return pl.BlockSpec((rows, self.width), self.block)


class _FusedScratch(NamedTuple):
    normed: Any  # the tokens after the prologue, if there is one
    digits: dict[int, list[Any]]  # for the decode form, by the groups in a pass
    affine: list[list[Any]]  # for each weight
    products: list[Any]  # for each weight, float32


def why_unsupported(
    x: jax.Array, weights: Sequence[PackedWeight], fusion: Fusion, activations: Activations | None
) -> str | None:
    if activations in ("int8", "fp8"):
        return f"it does not round the tokens to {activations}"
    if x.dtype not in (jnp.bfloat16, jnp.float32):
        return f"it does not take {x.dtype} tokens"
    # The norm's output is a third copy of the tokens, beside the pipeline's two.
    if len(x) > packed.PREFILL_TILES.tokens or x.size * x.dtype.itemsize > packed.block_bytes() // 2:
        return f"{len(x)} tokens are more than one block"
    if has_two_cores() and not all(packed.takes_decode_form(weight, len(x)) for weight in weights):
        return "its steps run in order, and would leave one of the chip's cores idle"
    return None


def matmuls(
    x: jax.Array, weights: Sequence[PackedWeight], fusion: Fusion, activations: Activations | None
) -> list[jax.Array]:
    x = padded_to_tiles(x, SLAB)
    tokens, inputs = x.shape
    stages = _stages(weights, is_gated=fusion.gating is not None)
    stage_of = [stage for stage in stages for _ in stage.weights]
    norm = fusion.norm and with_loadable_gain(fusion.norm, inputs)
    addends = [None if addend is None else _loadable(addend) for addend in fusion.addends]

    def in_blocks(operands: Sequence[Any]) -> list[Any]:
        return [
            jax.tree.map(lambda leaf, stage=stage: stage.spec(len(leaf)), operand)
            for operand, stage in zip(operands, stage_of, strict=True)
        ]

    def whole(array: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec(array.shape, lambda step: (0, 0))

    outputs = sum(weight.shape[0] for weight in weights)
    is_cast = [leaf.dtype == jnp.float16 for leaf in jax.tree.leaves((x, norm, addends, weights))]
    results = [jax.ShapeDtypeStruct((tokens, weights[each.weights[0]].shape[0]), x.dtype) for each in stages]
    scratch: Any = _scratch(x, weights, stage_of, has_norm=norm is not None)
    return pl.pallas_call(
        partial(_kernel, stages=stages, gating=fusion.gating),
        out_shape=[results],
        grid=(sum(stage.blocks for stage in stages),),
        in_specs=[whole(x), jax.tree.map(whole, norm), in_blocks(addends), in_blocks(weights)],
        out_specs=[[stage.spec(tokens) for stage in stages]],
        scratch_shapes=[scratch],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), allow_input_fusion=is_cast, vmem_limit_bytes=vmem_bytes()
        ),
        cost_estimate=pl.CostEstimate(
            flops=2 * tokens * inputs * outputs,
            bytes_accessed=sum(w.nbytes for w in weights) + tokens * (inputs + outputs) * x.dtype.itemsize,
            transcendentals=tokens * outputs // 2 if fusion.gating else 0,
        ),
        name="fused_matmul",
    )(x, norm, addends, list(map(packed.loadable, weights)))[0]


def _stages(weights: Sequence[PackedWeight], is_gated: bool) -> list[_Stage]:
    together, stages, first = 2 if is_gated else 1, [], 0
    for index in range(0, len(weights), together):
        own = weights[index : index + together]
        most = min(packed.most_outputs(weight, packed.DECODE_TILES, len(weights)) for weight in own)
        width = block_size(own[0].scales.shape[1], most, LANES)
        stages.append(_Stage(range(index, index + together), first, pl.cdiv(own[0].shape[0], width), width))
        first += stages[-1].blocks
    return stages


def _loadable(addend: jax.Array) -> jax.Array:
    """The chip cannot load float16."""
    return jnp.atleast_2d(addend if addend.dtype == jnp.bfloat16 else addend.astype(jnp.float32))


def _scratch(
    x: jax.Array, weights: Sequence[PackedWeight], stage_of: Sequence[_Stage], has_norm: bool
) -> _FusedScratch:
    decoding = [weight for weight in weights if packed.takes_decode_form(weight, len(x))]
    return _FusedScratch(
        normed=pltpu.VMEM(x.shape, x.dtype) if has_norm else None,
        digits={tpu_forms.groups_in_a_pass(w): packed.digit_scratch(w, *x.shape) for w in decoding},
        affine=[packed.affine_scratch(w, stage.width) for w, stage in zip(weights, stage_of, strict=True)],
        products=[pltpu.VMEM((len(x), stage.width), jnp.float32) for stage in stage_of],
    )


def _kernel(
    x_ref: Any,
    norm: Norm | None,
    addends: list[Any],
    weights: list[PackedWeight],
    out_refs: list[Any],
    scratch: _FusedScratch,
    *,
    stages: Sequence[_Stage],
    gating: Gating | None,
) -> None:
    step, tokens = pl.program_id(0), x_ref.shape[0]
    tokens_ref = x_ref if norm is None else scratch.normed
    decode_chunk, prefill_chunk = packed.DECODE_TILES.inputs, packed.PREFILL_TILES.inputs

    def store_normed(rows: pl.Slice) -> None:
        assert norm
        tokens_ref[rows, :] = normalized(x_ref[rows, :], norm, weights[0].shape[1]).astype(x_ref.dtype)

    @pl.when(step == 0)
    def prologue() -> None:
        if norm is not None:
            tpu_forms.in_pieces(store_normed, tokens, PACKED_ROWS)
        decoding = [weight for weight in weights if packed.takes_decode_form(weight, tokens)]
        for sharing, weight in {tpu_forms.groups_in_a_pass(each): each for each in decoding}.items():
            digits_ref, units_ref = scratch.digits[sharing]
            tpu_forms.store_digits(tokens_ref, weight, digits_ref, units_ref, decode_chunk)

    def product(index: int) -> jax.Array:
        operands = weights[index], scratch.products[index], scratch.affine[index]
        if packed.takes_decode_form(weights[index], tokens):
            digits = scratch.digits[tpu_forms.groups_in_a_pass(weights[index])]
            tpu_forms.multiply_digits(*operands, *digits, chunk=decode_chunk)
        else:
            tpu_forms.prefill(tokens_ref, *operands, chunk=prefill_chunk)
        return scratch.products[index][...]

    def run(stage: _Stage, out_ref: Any) -> None:
        products = list(map(product, stage.weights))
        own = jax.tree.map(lambda ref: ref[...].astype(jnp.float32), [addends[i] for i in stage.weights])
        sums = Fusion(tuple(own)).epilogue(products)
        result = sums[0] if gating is None else _GATINGS[gating](sums[0]) * sums[1]
        out_ref[...] = result.astype(out_ref.dtype)

    for stage, out_ref in zip(stages, out_refs, strict=True):
        pl.when((stage.first <= step) & (step < stage.first + stage.blocks))(partial(run, stage, out_ref))
