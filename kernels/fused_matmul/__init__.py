"""Packed matmuls with a norm as their prologue, and with addends and a gated activation as their epilogue.

A back end is asked only about weights that a kernel of the matmul would multiply on its device. It is a
module with:

- `why_unsupported(x, weights, fusion, activations)`: why it declines the call, or None. It looks only at
  shapes, types and static fields;
- `matmuls(x, weights, fusion, activations)`: `[tokens, in]` to the results, in the type of `x`. The weights
  are in the matmul's layout, and each addend is None, `[out]` or `[tokens, out]`, of any float type.

The reference takes what they decline, and all gradients.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxq.kernels.backends import dispatch
from jaxq.kernels.backends.dispatch import Backend, Implementation, Operation
from jaxq.kernels.backends.mesh import by_token, on_each_device
from jaxq.kernels.fused_matmul import reference
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.matmul import Activations, matmul_backend, matmul_variant
from jaxq.kernels.weights.packed import PackedWeight, transform_inputs

OPERATION = Operation(
    "fused_matmul",
    __name__,
    [Backend("cpu", needs="cpu"), Backend("tpu", needs="tpu"), Backend("gpu", needs="mma")],
)


def fused_matmuls(
    x: jax.Array,
    weights: Sequence[PackedWeight],
    fusion: Fusion,
    activations: Activations | None = None,
    implementation: Implementation | None = None,
) -> list[jax.Array]:
    """`fusion.epilogue` of `fusion.prologue(x)` `[..., in]` times the transpose of each weight."""
    _check(x, weights, fusion)
    first = weights[0]
    shares_input = all(w.order is None and w.rotation == first.rotation for w in weights) or len(weights) == 1
    if fusion.is_empty or not shares_input or not x.size:
        return reference.matmuls(x, weights, fusion, activations, implementation)
    if first.is_transformed:
        # A permutation or a rotation comes between the norm and the products.
        x = transform_inputs(fusion.prologue(x), first.order, first.rotation)
        stored, epilogue = [w.untransformed() for w in weights], dataclasses.replace(fusion, norm=None)
        return fused_matmuls(x, stored, epilogue, activations, implementation)

    axes = by_token(x.ndim - 1)
    fusion_axes = jax.tree.map(lambda array: P() if array.ndim == 1 else axes, fusion)
    on_device = partial(_on_device, activations=activations, implementation=implementation)
    return on_each_device(on_device, (x, list(weights), fusion), (axes, P(), fusion_axes), axes)


def _check(x: jax.Array, weights: Sequence[PackedWeight], fusion: Fusion) -> None:
    for weight, addend in zip(weights, fusion.addends, strict=True):
        rows, columns = weight.shape
        if x.shape[-1] != columns:
            raise ValueError(f"x is {list(x.shape)}, but the weight takes {columns} inputs")
        if addend is not None and addend.shape not in ((rows,), (*x.shape[:-1], rows)):
            raise ValueError(f"an addend is {list(addend.shape)}, but the product has {rows} outputs a token")
    if fusion.gating and (len(weights) != 2 or weights[0].shape != weights[1].shape):
        raise ValueError(f"gating takes two weights of one shape, not {[list(w.shape) for w in weights]}")


def _on_device(
    x: jax.Array,
    weights: list[PackedWeight],
    fusion: Fusion,
    activations: Activations | None,
    implementation: Implementation | None,
) -> list[jax.Array]:
    leading = x.shape[:-1]
    x = x.reshape(math.prod(leading), -1)
    fusion = jax.tree.map(lambda array: array if array.ndim == 1 else array.reshape(len(x), -1), fusion)
    with dispatch.unrecorded():
        matmuls = [matmul_backend(weight, activations, implementation) for weight in weights]

    def why_unsupported(backend: Backend) -> str | None:
        if any(matmul.implementation != backend.implementation for matmul in matmuls):
            return "another kernel multiplies these weights"
        return backend.module.why_unsupported(x, weights, fusion, activations)

    variant = " and ".join(dict.fromkeys(matmul_variant(weight, activations) for weight in weights))
    backend = OPERATION.choose(implementation, why_unsupported, variant)
    if backend == OPERATION.reference:
        results = reference.matmuls(x, weights, fusion, activations, implementation)
    else:
        OPERATION.record_call(x=x, weights=weights, fusion=fusion, activations=activations)
        results = _multiply(x, weights, fusion, activations, backend, matmuls[0])
    return [y.reshape(*leading, -1) for y in results]


@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _results(
    x: jax.Array,
    weights: list[PackedWeight],
    fusion: Fusion,
    activations: Activations | None,
    backend: Backend,
    matmul: Backend,
) -> list[jax.Array]:
    arranged = [weight.with_layout(matmul.module.layout(weight)) for weight in weights]
    return backend.module.matmuls(x, arranged, fusion, activations)


def _forward(
    x: jax.Array, weights: list[PackedWeight], fusion: Fusion, activations: Activations | None, *_: Backend
) -> tuple[list[jax.Array], Callable[..., Any]]:
    return jax.vjp(partial(reference.matmuls, activations=activations), x, weights, fusion)


def _backward(activations: Any, backend: Any, matmul: Any, pull_back: Callable[..., Any], y: Any) -> Any:
    return pull_back(y)


_results.defvjp(_forward, _backward)
_multiply = jax.jit(_results, static_argnums=(3, 4, 5))
