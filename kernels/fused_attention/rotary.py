"""What turns projected heads into queries and keys: their norms, and RoPE."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxq.kernels.norm import Norm


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotary:
    cos: jax.Array  # float32 [..., tokens, pairs]
    sin: jax.Array
    q_norm: Norm | None = None  # over each head
    k_norm: Norm | None = None
    query_scales: jax.Array | None = None  # [..., tokens], where queries grow with their position

    def queries(self, q: jax.Array) -> jax.Array:
        if self.q_norm is not None:
            q = self.q_norm(q)
        if self.query_scales is not None:
            q = (q * self.query_scales[..., None, None]).astype(q.dtype)
        return rotate_halves(q, self.cos, self.sin)

    def keys(self, k: jax.Array) -> jax.Array:
        return rotate_halves(k if self.k_norm is None else self.k_norm(k), self.cos, self.sin)


def rotate_halves(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Turns element `i` of `x` `[..., heads, d]` with element `i + pairs`, by angles `[..., pairs]`.

    Elements from `2 * pairs` on stay as they are.
    """
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate([*turned, rest], axis=-1).astype(x.dtype)
