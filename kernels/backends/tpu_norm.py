"""RMSNorm inside a TPU kernel, whose rows may be padded with zeros."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxq.kernels.backends.tiles import padded_to_tiles
from jaxq.kernels.norm import Norm


def with_loadable_gain(norm: Norm, width: int) -> Norm:
    """The norm as a kernel's operand: its weight is `[1, width]`, and not float16."""
    weight = norm.weight if norm.weight.dtype == jnp.bfloat16 else norm.weight.astype(jnp.float32)
    return dataclasses.replace(norm, weight=padded_to_tiles(weight[None], width))


def normalized(x: jax.Array, norm: Norm, features: int) -> jax.Array:
    """In a kernel: the float32 norm of rows that have so many `features` before their padding."""
    x = x.astype(jnp.float32)
    mean_square = jnp.square(x).sum(-1, keepdims=True) * (1 / features)
    return (
        x * jax.lax.rsqrt(mean_square + norm.epsilon) * (norm.offset + norm.weight[...].astype(jnp.float32))
    )
