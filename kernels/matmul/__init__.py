"""`x @ weight.T` for a packed weight.

Each back end (`reference`, `cpu`, `tpu`, `gpu`) is a module with three functions:

- `why_unsupported(weight, activations)`: why it cannot multiply by this weight, or None.
  It looks only at static
  fields and types, and the weight may be in any layout;
- `layout(weight)`: the layout that its kernel reads;
- `matmul(x, weight, activations)`: `[tokens, in]` to `[tokens, out]` of the same type, the weight in that
  layout.

The GPU's also has `matmuls`, for several weights in one launch.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jaxq.kernels import dispatch
from jaxq.kernels.dispatch import Implementation
from jaxq.kernels.mesh import by_token, on_each_device
from jaxq.kernels.packed import PackedWeight

Activations = Literal["float", "int8", "fp8"]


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
    chosen = [matmul_implementation(weight, activations, implementation) for weight in weights]

    def on_device(x: jax.Array, weights: list[PackedWeight]) -> list[jax.Array]:
        tokens, products = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), []
        for name, group in groupby(zip(chosen, weights, strict=True), key=itemgetter(0)):
            products += _multiply(
                tokens, [weight for _, weight in group], activations, name if len(tokens) else "xla"
            )
        return [product.reshape(*x.shape[:-1], product.shape[1]) for product in products]

    axes = by_token(x.ndim - 1)
    return on_each_device(on_device, (x, list(weights)), (axes, P()), axes)


def matmul_implementation(
    weight: PackedWeight, activations: Activations | None = None, implementation: Implementation | None = None
) -> Implementation:
    """The implementation that `quantized_matmul` takes for these arguments on the target device."""
    return dispatch.choose(
        "matmul",
        implementation,
        lambda name: dispatch.backend(__name__, name).why_unsupported(weight, activations),
    )


def arrange(
    weight: PackedWeight, activations: Activations | None = None, implementation: Implementation | None = None
) -> PackedWeight:
    """`weight` in the layout of the kernel that will read it. Any other is re-laid at every product."""
    backend = dispatch.backend(__name__, matmul_implementation(weight, activations, implementation))
    return _with_layout(weight, backend.layout(weight))


_with_layout = jax.jit(PackedWeight.with_layout, static_argnums=1)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _products(
    x: jax.Array, weights: list[PackedWeight], activations: Activations | None, implementation: Implementation
) -> list[jax.Array]:
    backend = dispatch.backend(__name__, implementation)
    arranged = [weight.with_layout(backend.layout(weight)) for weight in weights]
    if implementation == "gpu":
        return backend.matmuls(x, arranged, activations)
    return [backend.matmul(x, weight, activations) for weight in arranged]


def _forward(
    x: jax.Array, weights: list[PackedWeight], activations: Activations | None, implementation: Implementation
) -> tuple[list[jax.Array], tuple[jax.Array, list[PackedWeight]]]:
    return _products(x, weights, activations, implementation), (x, weights)


def _backward(
    activations: Activations | None,
    implementation: Implementation,
    operands: tuple[jax.Array, list[PackedWeight]],
    cotangents: list[jax.Array],
) -> tuple[jax.Array, list[PackedWeight]]:
    def exact(x: jax.Array, weights: list[PackedWeight]) -> list[jax.Array]:
        return [dispatch.backend(__name__, "xla").matmul(x, weight, "float") for weight in weights]

    return jax.vjp(exact, *operands)[1](cotangents)


_products.defvjp(_forward, _backward)
_multiply = jax.jit(_products, static_argnums=(2, 3))
