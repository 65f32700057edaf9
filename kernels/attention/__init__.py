"""Attention in float, int8 or fp8."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq.kernels.attention import reference
from jaxq.kernels.attention.inputs import checked_inputs, within_lengths
from jaxq.kernels.attention.levels import Precision, check_precision
from jaxq.kernels.attention.operands import prepare
from jaxq.kernels.dispatch import Implementation

__all__ = ["Precision", "attention"]


@partial(jax.jit, static_argnames=("is_causal", "precision", "implementation"))
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    precision: Precision = "int8",
    implementation: Implementation | None = None,
) -> jax.Array:
    """Attention over `[batch, tokens, heads, head_dim]`, called like `jax.nn.dot_product_attention`."""
    check_precision(precision)
    q, k, v = map(jnp.asarray, (query, key, value))
    inputs = checked_inputs(q, k, v, bias, mask, scale, is_causal, key_value_seq_lengths)
    output = reference.attend(prepare(inputs, precision), q.dtype).swapaxes(1, 2)
    if query_seq_lengths is None:
        return output
    live = within_lengths("query_seq_lengths", query_seq_lengths, *q.shape[:2])
    return jnp.where(live[..., None, None], output, 0)
