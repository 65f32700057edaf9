"""The layers that all models share. Each takes dense or packed weights.

A module is built without memory: its parameters are descriptions, named as in its checkpoint, until
`parameters.assign` gives them values. Layers compute in the type of their input.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxq.kernels.attention import Precision, attention
from jaxq.kernels.matmul import Activations, quantized_matmul
from jaxq.kernels.matmul.reference import dense_matmul
from jaxq.kernels.packed import PackedWeight
from jaxq.models.parameters import described, value_of


class Linear(nnx.Module):
    def __init__(self, in_features: int, out_features: int, *, bias: bool = False) -> None:
        self.weight = described(out_features, in_features)
        self.bias = described(out_features) if bias else None
        self.activations: Activations | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _project(x, value_of(self.weight), self.activations)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Embedding(nnx.Module):
    def __init__(self, rows: int, features: int) -> None:
        self.weight = described(rows, features)
        self.activations: Activations | None = None

    def __call__(self, ids: jax.Array, dtype: DTypeLike) -> jax.Array:
        table = value_of(self.weight)
        if isinstance(table, PackedWeight):
            return table.take(ids.reshape(-1)).unpack(dtype).reshape(*ids.shape, table.shape[1])
        return table[ids].astype(dtype)

    def attend(self, x: jax.Array) -> jax.Array:
        """The table as a tied output layer."""
        return _project(x, value_of(self.weight), self.activations)


class RMSNorm(nnx.Module):
    def __init__(self, features: int, epsilon: float) -> None:
        self.weight = described(features)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return (normed * self.weight[...].astype(jnp.float32)).astype(x.dtype)


class Attention(nnx.Module):
    """Attention over `[batch, tokens, heads, head_dim]`, in the precision that loading chose."""

    def __init__(self) -> None:
        self.precision: Precision = "float"

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
        return attention(q, k, v, precision=self.precision, **options)


def packable_layers(module: nnx.Module) -> list[str]:
    """The names of the layers whose `weight` may be packed."""
    layers = nnx.iter_modules(module)
    return [".".join(map(str, path)) for path, layer in layers if isinstance(layer, Linear | Embedding)]


def _project(x: jax.Array, weight: Any, activations: Activations | None) -> jax.Array:
    if isinstance(weight, jax.Array):
        return dense_matmul(x, weight)
    return quantized_matmul(x, weight, activations)
