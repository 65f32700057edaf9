"""`x @ weight.T` for a packed weight.

Each back end (`reference`, `cpu`, `tpu`, `gpu`) is a module with:

- `ACCEPTS`: the codes and the forms of scale that it reads. It is never given another. Only the
  reference, which reads any, has no such list;
- `why_unsupported(weight, activations)`: why it still cannot multiply by this weight, or None. It looks only
  at static fields and types, and the weight may be in any layout;
- `layout(weight)`: the layout that its kernel reads;
- `matmul(x, weight, activations)`: `[tokens, in]` to `[tokens, out]` of the same type, the weight in that
  layout.

One may also have `matmuls`, for several weights in one launch, and `transposed_matmul(y, weight)`, for
gradients. No back end sees a weight's permutation or rotation, which are applied to `x` here.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jaxq.kernels.backends.dispatch import Backend, Implementation, Operation
from jaxq.kernels.backends.mesh import by_token, on_each_device
from jaxq.kernels.weights.packed import PackedWeight, transform_inputs

Activations = Literal["float", "int8", "fp8"]

OPERATION = Operation(
    "matmul",
    __name__,
    [
        Backend("cpu", needs="cpu"),
        Backend("tpu", needs="tpu"),
        Backend("gpu", needs="wgmma"),
        Backend("gpu_mma", needs="mma"),
    ],
)


def quantized_matmul(
    x: ArrayLike,
    weight: PackedWeight,
    activations: Activations | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`x` `[..., in]` times the transpose of `weight` `[out, in]`, in the type of `x`.

    `activations="float"` leaves `x` as it is. `"int8"` and `"fp8"` round it, with one scale a token or
    finer. None takes the fastest form that keeps a model's accuracy. Gradients reach `x`, the scales and the
    biases, and pass straight through the rounding.
    """
    [product] = quantized_matmuls(x, [weight], activations, implementation)
    return product


def quantized_matmuls(
    x: ArrayLike,
    weights: Sequence[PackedWeight],
    activations: Activations | None = None,
    implementation: Implementation | None = None,
) -> list[jax.Array]:
    """`quantized_matmul` by each of `weights`, in as few launches as the back end can."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"x is {x.dtype}: cast it to a float type")
    for weight in weights:
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(f"x is {list(x.shape)}, but the weight takes {weight.shape[1]} inputs")
    if activations not in (None, *get_args(Activations)):
        raise ValueError(f"unknown activations {activations!r}: choose from {get_args(Activations)}")
    backends = [matmul_backend(weight, activations, implementation) for weight in weights]

    def on_device(x: jax.Array, weights: list[PackedWeight]) -> list[jax.Array]:
        def launch_of(index: int) -> tuple[Any, ...]:
            """Adjacent weights share an input. Permuted ones do not: a trace cannot compare orders."""
            return backends[index], weights[index].rotation, None if weights[index].order is None else index

        tokens, products = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), []
        for (backend, *_), indices in groupby(range(len(weights)), launch_of):
            alike = [weights[index] for index in indices]
            inputs = transform_inputs(tokens, alike[0].order, alike[0].rotation)
            stored = [weight.untransformed() for weight in alike]
            OPERATION.record_call(x=inputs, weights=stored, activations=activations)
            products += _multiply(
                inputs, stored, activations, backend if len(tokens) else OPERATION.reference
            )
        return [product.reshape(*x.shape[:-1], product.shape[1]) for product in products]

    axes = by_token(x.ndim - 1)
    return on_each_device(on_device, (x, list(weights)), (axes, P()), axes)


def matmul_implementation(
    weight: PackedWeight, activations: Activations | None = None, implementation: Implementation | None = None
) -> Implementation:
    """The implementation that `quantized_matmul` takes for these arguments on the target device."""
    return matmul_backend(weight, activations, implementation).implementation


def matmul_backend(
    weight: PackedWeight, activations: Activations | None = None, implementation: Implementation | None = None
) -> Backend:
    def why_unsupported(backend: Backend) -> str | None:
        module, stored = backend.module, weight.untransformed()
        return module.ACCEPTS.why_not(stored) or module.why_unsupported(stored, activations)

    return OPERATION.choose(implementation, why_unsupported, matmul_variant(weight, activations))


def matmul_variant(weight: PackedWeight, activations: Activations | None) -> str:
    """Names the code that a kernel generates for this weight, whatever its shape."""
    groups = "whole rows" if weight.group_size == weight.shape[1] else f"groups of {weight.group_size}"
    return (
        f"{weight.code.description}, {groups}, {weight.scaling} scales, {activations or 'open'} activations"
    )


def arrange(
    weight: PackedWeight, activations: Activations | None = None, implementation: Implementation | None = None
) -> PackedWeight:
    """`weight` in the layout of the kernel that will read it. Any other is re-laid at every product."""
    backend = matmul_backend(weight, activations, implementation)
    return _with_layout(weight, backend.module.layout(weight.untransformed()))


def arranged_bytes(neutral: PackedWeight, activations: Activations | None = None) -> int:
    """The size of what `arrange` gives, without a kernel's padding. Nothing is traced."""
    if not neutral.compact:
        return neutral.nbytes
    return matmul_backend(neutral, activations).module.layout(neutral.untransformed()).nbytes(neutral)


_with_layout = jax.jit(PackedWeight.with_layout, static_argnums=1)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _products(
    x: jax.Array, weights: list[PackedWeight], activations: Activations | None, backend: Backend
) -> list[jax.Array]:
    module = backend.module
    arranged = [weight.with_layout(module.layout(weight)) for weight in weights]
    if hasattr(module, "matmuls"):
        return module.matmuls(x, arranged, activations)
    return [module.matmul(x, weight, activations) for weight in arranged]


def _forward(
    x: jax.Array, weights: list[PackedWeight], activations: Activations | None, backend: Backend
) -> tuple[list[jax.Array], tuple[jax.Array, list[PackedWeight]]]:
    return _products(x, weights, activations, backend), (x, weights)


def _backward(
    activations: Activations | None,
    backend: Backend,
    operands: tuple[jax.Array, list[PackedWeight]],
    cotangents: list[jax.Array],
) -> tuple[jax.Array, list[PackedWeight]]:
    x, weights = operands

    def exact(weights: list[PackedWeight]) -> list[jax.Array]:
        return [OPERATION.reference.module.matmul(x, weight, "float") for weight in weights]

    # Where the scales are not trained, XLA drops their part.
    [of_weights] = jax.vjp(exact, weights)[1](cotangents)
    return reduce(jnp.add, map(partial(_transposed_product, backend), cotangents, weights)), of_weights


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _transposed_product(backend: Backend, y: jax.Array, weight: PackedWeight) -> jax.Array:
    module = backend.module
    if hasattr(module, "transposed_matmul"):
        return module.transposed_matmul(y, weight.with_layout(module.layout(weight)))
    return OPERATION.reference.module.transposed_matmul(y, weight)


def _transposed_forward(backend: Backend, y: jax.Array, weight: PackedWeight) -> tuple[jax.Array, Any]:
    return _transposed_product(backend, y, weight), (y, weight)


def _transposed_backward(backend: Backend, operands: Any, cotangent: jax.Array) -> Any:
    """Second derivatives need this rule."""
    return jax.vjp(OPERATION.reference.module.transposed_matmul, *operands)[1](cotangent)


_transposed_product.defvjp(_transposed_forward, _transposed_backward)
_products.defvjp(_forward, _backward)
_multiply = jax.jit(_products, static_argnums=(2, 3))
