"""The layers that all models share. Each takes dense or packed weights.

A module is built without memory: its parameters are descriptions, named as in its checkpoint, until
`parameters.assign` gives them values. Layers compute in the type of their input.
"""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxq.kernels.attention import Precision, attention
from jaxq.kernels.backends.mesh import Axis, by_token, on_each_device
from jaxq.kernels.grouped_matmul import grouped_matmul
from jaxq.kernels.matmul import Activations, quantized_matmul
from jaxq.kernels.matmul.reference import dense_matmul
from jaxq.kernels.norm import Norm
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.split import SplitWeight
from jaxq.models.parameters import abstract, named_modules, value_of

Axes = tuple[tuple[Literal["out", "in"], Axis], ...]


class Linear(nnx.Module):
    """`out_axis` or `in_axis` names the logical axis by which a mesh divides the weight.

    `sections` are the widths, along that axis, of the layers that it holds side by side. A recipe leaves a
    layer that is not `roundable` as it is stored.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = False,
        in_axis: Axis | None = None,
        out_axis: Axis | None = None,
        sections: tuple[int, ...] = (),
        roundable: bool = True,
    ) -> None:
        self.sections, self.roundable = sections, roundable
        self.axes: Axes = (("out", out_axis),) if out_axis else (("in", in_axis),) if in_axis else ()
        self.weight = abstract(out_features, in_features)
        self.bias = abstract(out_features) if bias else None
        self.activations: Activations | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.add_bias(project(x, value_of(self.weight), self.activations))

    def add_bias(self, y: jax.Array) -> jax.Array:
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class ExpertLinear(Linear):
    """A linear layer for each of `experts`, stacked by rows in one matrix. Each token takes a few of them.

    A mesh divides the experts along its `expert` axis, and each of them as `out_axis` or `in_axis` says.
    """

    def __init__(
        self,
        experts: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = False,
        in_axis: Axis | None = None,
        out_axis: Axis | None = None,
    ) -> None:
        super().__init__(in_features, experts * out_features, bias=bias, in_axis=in_axis, out_axis=out_axis)
        self.experts = experts

    def __call__(  # type: ignore[override]
        self, x: jax.Array, chosen: jax.Array, shares: jax.Array | None = None
    ) -> jax.Array:
        """`[..., k or 1, in]` to `[..., k, out]`. An index in `chosen` `[..., k]` that is -1 gives zeros.

        With `shares` `[..., k]` it gives their weighted sum `[..., 1, out]`, and a mesh exchanges only that.
        """

        def multiply(x: jax.Array, weight: Any, chosen: jax.Array, shares: Any, experts: int) -> jax.Array:
            return _mixed(grouped_matmul(x, weight, chosen, experts, self.activations), shares)

        weight = value_of(self.weight)
        if isinstance(weight, SplitWeight):
            y = weight.multiply_experts(x, chosen, shares, multiply)
        else:
            y = multiply(x, weight, chosen, shares, self.experts)
        if self.bias is None:
            return y
        biases = self.bias[...].reshape(self.experts, -1).astype(y.dtype)
        return y + _mixed(
            biases.at[chosen].get(mode="fill", fill_value=0, wrap_negative_indices=False), shares
        )


class Embedding(nnx.Module):
    def __init__(self, rows: int, features: int) -> None:
        self.axes: Axes = (("out", "vocabulary"),)
        self.sections, self.roundable = (), True
        self.weight = abstract(rows, features)
        self.activations: Activations | None = None

    def __call__(self, ids: jax.Array, dtype: DTypeLike) -> jax.Array:
        return _look_up(ids, value_of(self.weight), dtype)

    def attend(self, x: jax.Array) -> jax.Array:
        """The table as a tied output layer."""
        return project(x, value_of(self.weight), self.activations)


class RMSNorm(nnx.Module):
    """The gain is `offset + weight`: some families store its distance from one."""

    def __init__(self, features: int, epsilon: float, offset: float = 0.0) -> None:
        self.weight = abstract(features)
        self.epsilon, self.offset = epsilon, offset

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.operands()(x)

    def operands(self) -> Norm:
        """The norm as a fused kernel takes it."""
        return Norm(self.weight[...], self.epsilon, self.offset)


def standardize(x: jax.Array, epsilon: float, axis: int | tuple[int, ...] = -1) -> jax.Array:
    """Zero mean and unit variance, in float32."""
    centered = x.astype(jnp.float32) - x.mean(axis, jnp.float32, keepdims=True)
    return centered * jax.lax.rsqrt(jnp.square(centered).mean(axis, keepdims=True) + epsilon)


class LayerNorm(nnx.Module):
    def __init__(self, features: int, epsilon: float) -> None:
        self.weight = abstract(features)
        self.bias = abstract(features)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return (standardize(x, self.epsilon) * self.weight[...] + self.bias[...]).astype(x.dtype)


class Attention(nnx.Module):
    """Attention over `[batch, tokens, heads, head_dim]`, in the precision that loading chose."""

    def __init__(self) -> None:
        self.precision: Precision = "float"

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
        return attention(q, k, v, precision=self.precision, **options)


def packable_layers(module: nnx.Module) -> list[str]:
    """The names of the layers whose `weight` a recipe may round."""
    return [
        name
        for name, layer in named_modules(module)
        if isinstance(layer, Linear | Embedding) and layer.roundable
    ]


def _mixed(outputs: jax.Array, shares: jax.Array | None) -> jax.Array:
    if shares is None:
        return outputs
    return (outputs * shares[..., None]).sum(-2, keepdims=True).astype(outputs.dtype)


def project(x: jax.Array, weight: Any, activations: Activations | None) -> jax.Array:
    if isinstance(weight, SplitWeight):
        return weight.multiply(x, partial(project, activations=activations))
    if isinstance(weight, PackedWeight):
        return quantized_matmul(x, weight, activations)
    return dense_matmul(x, weight)


def _look_up(ids: jax.Array, table: Any, dtype: DTypeLike) -> jax.Array:
    if isinstance(table, SplitWeight):
        return table.look_up(ids, _look_up, dtype)
    if not isinstance(table, PackedWeight):
        return table[ids].astype(dtype)

    def unpacked(ids: jax.Array, table: PackedWeight) -> jax.Array:
        return table.take(ids.reshape(-1)).unpack(dtype).reshape(*ids.shape, table.shape[1])

    axes = by_token(ids.ndim)
    return on_each_device(unpacked, (ids, table), (axes, P()), axes)
