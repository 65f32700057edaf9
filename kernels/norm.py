"""RMSNorm as an operand, which a fused kernel applies to its input."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    """The gain is `offset + weight`."""

    weight: jax.Array  # [features], of any float type
    epsilon: float = field(metadata={"static": True})
    offset: float = field(default=0.0, metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return (normed * (self.offset + self.weight.astype(jnp.float32))).astype(x.dtype)
