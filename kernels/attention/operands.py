"""Attention's operands as the back ends take them: head-major, rounded, and with padding cleared."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxq.kernels.attention.levels import Precision, to_levels


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operands:
    """Query head `h` reads key head `h // (heads // kv_heads)`. The logit of query `i` and key `j` is

        (q[i] . k[j]) * q_scales[i] * k_scales[j] + bias[i, j]

    where `keep[j]` and `mask[i, j]` hold and, if causal, `j <= i`. A row with no such key gives zeros.

    | precision | `q`, `k`          | `v`, and the weights that multiply it             |
    |-----------|-------------------|---------------------------------------------------|
    | float     | the caller's type | the caller's type                                 |
    | int8      | int8              | bfloat16                                          |
    | fp8       | e4m3fn            | e4m3fn; the weights are `448 * exp(logit - peak)` |
    """

    q: jax.Array  # [batch, heads, queries, head_dim]
    k: jax.Array  # [batch, kv_heads, keys, head_dim], zero where not kept
    v: jax.Array  # [batch, kv_heads, keys, head_dim], zero where not kept
    q_scales: jax.Array  # float32 [batch, heads, queries, 1], with the softmax's scale
    k_scales: jax.Array | None  # float32 [batch, kv_heads, 1, keys]; not in float
    v_scales: jax.Array | None  # float32 [batch, kv_heads, 1, head_dim], a factor of the output; only in fp8
    keep: jax.Array | None  # bool [batch, keys]
    mask: jax.Array | None  # bool, broadcasts to [batch, heads, queries, keys]
    bias: jax.Array | None  # broadcasts likewise
    is_causal: bool = field(metadata={"static": True})
    precision: Precision = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inputs:
    """A checked call. `q`, `k` and `v` are `[batch, tokens, heads, head_dim]`; the rest is as in `Operands`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    scale: jax.Array
    keep: jax.Array | None
    mask: jax.Array | None
    bias: jax.Array | None
    is_causal: bool = field(metadata={"static": True})


def prepare(inputs: Inputs, precision: Precision) -> Operands:
    q, k, v = (x.swapaxes(1, 2) for x in (inputs.q, inputs.k, inputs.v))
    kept = jnp.ones((1, 1, k.shape[2], 1), bool) if inputs.keep is None else inputs.keep[:, None, :, None]
    if inputs.keep is not None:
        k, v = jnp.where(kept, k, 0), jnp.where(kept, v, 0)
    q_scales, k_scales, v_scales = jnp.full((*q.shape[:-1], 1), inputs.scale), None, None
    if precision != "float":
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
        # The mean adds one constant to each row of logits, which the softmax ignores.
        mean = k.sum(2, keepdims=True) / jnp.maximum(kept.sum(2, keepdims=True), 1)
        q, q_scales = to_levels(q, precision)
        k, k_scales = to_levels(jnp.where(kept, k - mean, 0), precision)
        q_scales, k_scales = q_scales * inputs.scale, k_scales.swapaxes(2, 3)
        v, v_scales = to_levels(v, "fp8", axis=2) if precision == "fp8" else (v.astype(jnp.bfloat16), None)
    return Operands(
        q,
        k,
        v,
        q_scales,
        k_scales,
        v_scales,
        inputs.keep,
        inputs.mask,
        inputs.bias,
        inputs.is_causal,
        precision,
    )
