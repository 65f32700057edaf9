"""Attention in float, int8 or fp8.

`reference` is the definition. Each kernel (`tpu` and `gpu`; in float also `splash` and `cudnn`) is a module
with three functions:

- `why_unsupported(inputs, precision)`: why it cannot take the call, or None. It looks only at shapes and
  types, and is not asked about a bias, a mask that differs by query or head, or heads wider than 128;
- `tiles(inputs, precision)`: the multiples to which its operands are padded;
- `attend(operands, dtype)`: `[batch, heads, queries, head_dim]` of `dtype`, as padded, on one device.
"""

import dataclasses
import importlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq.kernels import dispatch
from jaxq.kernels.attention import cudnn, reference
from jaxq.kernels.attention.devices import divided
from jaxq.kernels.attention.inputs import Inputs, checked_inputs, within_lengths
from jaxq.kernels.attention.levels import Precision, check_precision
from jaxq.kernels.attention.operands import padded, prepare
from jaxq.kernels.dispatch import Implementation

__all__ = ["Precision", "attention", "attention_implementation"]

_WIDEST_KERNEL_HEAD = 128


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    precision: Precision = "int8",
    implementation: Implementation | None = None,
) -> jax.Array:
    """Attention over `[batch, tokens, heads, head_dim]`, called like `jax.nn.dot_product_attention`.

    `"int8"` rounds queries and keys to 8 bits, and `"fp8"` the values and weights too. A query that sees no
    key gives zeros. Gradients pass straight through the rounding: they are those of `"float"`.
    """
    inputs = checked_inputs(query, key, value, bias, mask, scale, is_causal, key_value_seq_lengths)
    chosen = _choose(inputs, precision, implementation)
    if query_seq_lengths is None:
        return _attend(inputs, precision, chosen).reshape(np.shape(query))
    live = within_lengths("query_seq_lengths", query_seq_lengths, *inputs.q.shape[:2])[..., None, None]
    inputs = dataclasses.replace(inputs, q=jnp.where(live, inputs.q, 0))
    return jnp.where(live, _attend(inputs, precision, chosen), 0).reshape(np.shape(query))


def attention_implementation(
    query: Any,
    key: Any,
    *,
    precision: Precision = "int8",
    implementation: Implementation | None = None,
    bias: Any = None,
    mask: Any = None,
) -> Implementation:
    """The implementation that `attention` takes for these arrays, or their shapes, on the target device."""
    return _choose(jax.eval_shape(checked_inputs, query, key, key, bias, mask), precision, implementation)


def _choose(inputs: Inputs, precision: Precision, requested: Implementation | None) -> Implementation:
    def why_unsupported(name: Implementation) -> str | None:
        if name == "cpu":
            return "the CPU runs it on the XLA path"
        if inputs.bias is not None or inputs.mask is not None:
            return "its kernels take no bias, and no mask but one of keys, [batch, 1, 1, keys]"
        if inputs.q.shape[-1] > _WIDEST_KERNEL_HEAD:
            return f"its kernels take heads of up to {_WIDEST_KERNEL_HEAD}, not {inputs.q.shape[-1]}"
        return _kernel(inputs, precision, name).why_unsupported(inputs, precision)

    check_precision(precision)
    return dispatch.choose("attention", requested, why_unsupported)


def _kernel(inputs: Inputs, precision: Precision, name: Implementation) -> Any:
    if precision == "float" and name == "tpu":
        return importlib.import_module(f"{__name__}.splash")
    if precision == "float" and cudnn.why_unsupported(inputs, precision) is None:
        return cudnn
    return dispatch.backend(__name__, name)


@partial(jax.jit, static_argnums=(1, 2))
def _attend(inputs: Inputs, precision: Precision, implementation: Implementation) -> jax.Array:
    if inputs.q.size == 0 or inputs.k.size == 0:
        return _by_reference(inputs, "float")
    if precision == "float" and implementation == "xla":
        return divided(partial(_by_reference, precision=precision), inputs)
    return divided(lambda part: _with_float_gradient(part, precision, implementation), inputs)


def _by_reference(inputs: Inputs, precision: Precision) -> jax.Array:
    return reference.attend(prepare(inputs, precision), inputs.q.dtype).swapaxes(1, 2)


def _by_kernel(inputs: Inputs, precision: Precision, implementation: Implementation) -> jax.Array:
    kernel = _kernel(inputs, precision, implementation)
    operands = padded(prepare(inputs, precision), kernel.tiles(inputs, precision))
    _, queries, _, head_dim = inputs.q.shape
    return kernel.attend(operands, inputs.q.dtype)[:, :, :queries, :head_dim].swapaxes(1, 2)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _with_float_gradient(inputs: Inputs, precision: Precision, implementation: Implementation) -> jax.Array:
    if implementation == "xla":
        return _by_reference(inputs, precision)
    return _by_kernel(inputs, precision, implementation)


def _forward(
    inputs: Inputs, precision: Precision, implementation: Implementation
) -> tuple[jax.Array, Inputs]:
    return _with_float_gradient(inputs, precision, implementation), inputs


def _backward(
    precision: Precision, implementation: Implementation, inputs: Inputs, cotangent: jax.Array
) -> tuple[Inputs]:
    return jax.vjp(partial(_by_reference, precision="float"), inputs)[1](cotangent)


_with_float_gradient.defvjp(_forward, _backward)
