"""Calls of the public operations at real models' sizes, as a function and its arguments' shapes."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp

from jaxq.kernels import attention, quantized_matmul
from jaxq.kernels.backends import dispatch
from jaxq.kernels.delta_rule import gated_delta_rule
from jaxq.kernels.fused_attention import fused_attention
from jaxq.kernels.fused_attention.rotary import Rotary
from jaxq.kernels.fused_matmul import fused_matmuls
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.grouped_matmul import grouped_matmul
from jaxq.kernels.int8_matmul import int8_matmul
from jaxq.kernels.matmul import arrange
from jaxq.kernels.norm import Norm
from jaxq.kernels.paged_attention import PAGE_SIZE, PagedCache, Sequences, paged_attention, write_and_attend
from jaxq.kernels.weights.packed import Code, PackedWeight
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES

# The code, the group size (None: a row), the type of the scales, and whether they have two levels.
FORMATS = {
    "1bit": (Code("sign", 1), 128, jnp.float16, False),
    "int8": (Code("centered", 8), None, jnp.float32, False),
    "q8_0": (Code("centered", 8), 32, jnp.float16, False),
    "q4_k": (Code("unsigned", 4), 32, jnp.float16, True),
    "q6_k": (Code("centered", 6), 16, jnp.float16, True),
    **{f"affine{bits}": (Code("unsigned", bits), 64, jnp.bfloat16, False) for bits in range(2, 8)},
    "affine8": (Code("unsigned", 8), 32, jnp.bfloat16, False),
}

# Bonsai-8B's weights.
QKV, MLP_UP, MLP_DOWN, VOCABULARY = (6144, 4096), (24576, 4096), (4096, 12288), (151669, 4096)

# Heads, and heads of keys.
FLUX_HEADS, BONSAI_HEADS = (24, 24), (32, 8)


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def matmul(name, shape, tokens, activations=None, dtype=jnp.bfloat16):
    code, group_size, *scales = FORMATS[name]
    neutral = PackedWeight.abstract(shape, code, group_size or shape[1], *scales)
    weight = jax.eval_shape(partial(arrange, implementation="tpu"), neutral)
    return partial(quantized_matmul, activations=activations), shaped(tokens, shape[1], dtype=dtype), weight


def flash(precision, heads, tokens, is_causal=False):
    q, k = (shaped(1, tokens, count, 128) for count in heads)
    return partial(attention, precision=precision, is_causal=is_causal), q, k, k


def paged(dtype, sequences, tokens, precision="float", heads=(*BONSAI_HEADS, 128), window=None, writes=False):
    """A step with room for 8,192 tokens in each sequence. A window brings sinks with it."""
    pages = 8192 // PAGE_SIZE
    with dispatch.assume_device(dispatch.assume_device.value or "tpu"):
        cache = jax.eval_shape(lambda: PagedCache.empty(sequences * pages, PAGE_SIZE, *heads[1:], dtype))
    table, lengths = shaped(sequences, pages, dtype=jnp.int32), shaped(sequences, dtype=jnp.int32)
    q, k = (shaped(1, sequences * tokens, count, heads[2]) for count in heads[:2])
    operation = write_and_attend if writes else paged_attention

    def step(sinks, *operands):
        return operation(*operands, precision=precision, window=window, sinks=sinks)

    sinks, new = window and shaped(heads[0], dtype=jnp.float32), (k, k) if writes else ()
    return step, sinks, q, *new, cache, Sequences(table, lengths, lengths, tokens == 1)


def typed_matmul(name, tokens, shape=MLP_DOWN):
    return quantized_matmul, shaped(tokens, shape[1]), _weight(name, shape)


def fused(names, tokens, rows, columns=4096, gating=None):
    """A norm before several weights, of which the first has a bias, or else a residual after one."""
    weights = [_weight(name, (count, columns)) for name, count in zip(names, rows, strict=True)]
    fusion = Fusion((shaped(tokens, rows[0]),))
    if len(weights) > 1:
        fusion = Fusion((shaped(rows[0]), *[None] * len(rows[1:])), Norm(shaped(columns), 1e-6), gating)
    return fused_matmuls, shaped(tokens, columns), weights, fusion


def fused_decoding(dtype, sequences, precision="float", heads=(*BONSAI_HEADS, 128), window=None, pairs=None):
    """As `paged`, with norms. Rounded keys are centred."""
    _, sinks, q, k, v, cache, table = paged(dtype, sequences, 1, precision, heads, window, writes=True)
    if dtype == "int8" or precision != "float":
        by_channel = shaped(*heads[1:], dtype=jnp.float32)
        cache = dataclasses.replace(cache, key_offset=by_channel, key_spread=by_channel)
    angles, norm = (
        shaped(1, sequences, pairs or heads[2] // 2, dtype=jnp.float32),
        Norm(shaped(heads[2]), 1e-6),
    )

    def step(sinks, *operands):
        return fused_attention(*operands, precision, window=window, sinks=sinks)

    return step, sinks, q, k, v, Rotary(angles, angles, norm, norm), cache, table


def experts(name, tokens, count=128, chosen=8, shape=(768, 2048)):
    """By default, those of Qwen3-30B-A3B."""
    x, weight = shaped(tokens, 1, shape[1]), _weight(name, (count * shape[0], shape[1]))
    return partial(grouped_matmul, experts=count), x, weight, shaped(tokens, chosen, dtype=jnp.int32)


def _weight(name, shape):
    """Of an entry of `WEIGHT_TYPES`, laid out for the target chip, or of a type of float."""
    if name in WEIGHT_TYPES:
        return jax.eval_shape(arrange, WEIGHT_TYPES[name].describe(shape))
    return shaped(*shape, dtype=name)


def delta_rule(sequences=64):
    """A decoding step of Qwen3-Next."""
    qk, v = shaped(1, sequences, 16, 128), shaped(1, sequences, 32, 128)
    gate, pool = shaped(1, sequences, 32, dtype=jnp.float32), shaped(256, 32, 128, 128, dtype=jnp.float32)
    table, lengths = shaped(sequences, 2, dtype=jnp.int32), shaped(sequences, dtype=jnp.int32)
    return gated_delta_rule, qk, qk, v, gate, gate, pool, Sequences(table, lengths, lengths, decoding=True)


def projection(tokens, inputs, outputs):
    x, weight = shaped(tokens, inputs, dtype=jnp.uint8), shaped(inputs, outputs, dtype=jnp.int8)
    project = partial(_project, "gpu" if dispatch.target_chip().platform == "gpu" else "tpu")
    return project, x, shaped(dtype=x.dtype), weight, shaped(outputs, dtype=weight.dtype)


def _project(implementation, *operands):
    return int8_matmul(*operands, implementation)
