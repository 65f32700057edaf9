"""The layers that Canter's refiner, denoiser and autoencoder share."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxq.kernels.attention import attention
from jaxq.kernels.backends.mesh import constrain
from jaxq.models.layers.basic import Attention, Linear, RMSNorm
from jaxq.models.layers.projections import in_sections

EPSILON = 1e-6
TIME_FREQUENCIES = 128

Rotate = Callable[[jax.Array], jax.Array]


class MLP(nnx.Module):
    def __init__(self, width: int, inner: int) -> None:
        self.up = Linear(width, inner, out_axis="mlp")
        self.down = Linear(inner, width, in_axis="mlp")

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.gelu(self.up(x), approximate=False))


class CanterAttention(nnx.Module):
    def __init__(self, width: int, head_dim: int, *, roundable: bool) -> None:
        """Only `roundable` attention takes the precision that loading chose."""
        self.qkv = Linear(width, 3 * width, out_axis="heads", sections=(width,) * 3)
        self.q_norm = RMSNorm(head_dim, EPSILON)
        self.k_norm = RMSNorm(head_dim, EPSILON)
        self.proj_out = Linear(width, width, in_axis="heads")
        self.attention = Attention() if roundable else None
        self.head_dim = head_dim

    def __call__(
        self, x: jax.Array, rotate: Rotate, *, gain: ArrayLike = 0.0, lengths: jax.Array | None = None
    ) -> jax.Array:
        """`gain` is the logarithm of a factor on the scores. Keys past `lengths` are hidden."""
        q, k, v = (by_head(part, self.head_dim) for part in in_sections(self.qkv, x, outputs=3))
        # In bfloat16 the factor itself would be off by a tenth of the default gain.
        q = rotate(self.q_norm(q.astype(jnp.float32)) * jnp.exp(gain)).astype(x.dtype)
        attend = self.attention or partial(attention, precision="float")
        mixed = attend(q, rotate(self.k_norm(k)), v, key_value_seq_lengths=lengths)
        return self.proj_out(constrain(mixed, "batch", "tokens", "heads").reshape(x.shape))


class TimeEmbedding(nnx.Module):
    def __init__(self, width: int) -> None:
        self.proj_in = Linear(2 * TIME_FREQUENCIES, width, bias=True)
        self.proj_out = Linear(width, width, bias=True)

    def __call__(self, angles: jax.Array, dtype: DTypeLike) -> jax.Array:
        features = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1).astype(dtype)
        return jax.nn.silu(self.proj_out(jax.nn.silu(self.proj_in(features))))


class Projection(nnx.Module):
    """Wraps a linear layer, because the checkpoint nests its name one level deeper."""

    def __init__(self, layer: nnx.Module) -> None:
        self.proj = layer

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.proj(x)


class ModulationDelta(nnx.Module):
    """One layer's low-rank addition to the modulation that all layers share."""

    def __init__(self, width: int, rank: int, out_features: int) -> None:
        self.down = Linear(width, rank)
        self.up = Linear(rank, out_features)

    def __call__(self, embedding: jax.Array, shared: jax.Array) -> jax.Array:
        return shared.astype(jnp.float32) + self.up(self.down(embedding))


def by_head(x: jax.Array, head_dim: int) -> jax.Array:
    return constrain(x.reshape(*x.shape[:-1], -1, head_dim), "batch", "tokens", "heads")


def scaled(x: jax.Array, factor: jax.Array) -> jax.Array:
    """The product with a float32 `factor`, rounded once."""
    return (x * factor).astype(x.dtype)


def grid_angles(rows: int, columns: int, frequencies: ArrayLike) -> jax.Array:
    """`[tokens, 2 * frequencies]`: a head's first pairs turn with the row, the others with the column."""
    places = jnp.indices((rows, columns), jnp.float32).reshape(2, -1).T
    return (places[..., None] * frequencies).reshape(rows * columns, -1)
