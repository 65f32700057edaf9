"""`x @ weight.T` for a packed weight.

Each back end (`reference`, `cpu`, `tpu`, `gpu`) is a module with three functions:

- `objection(weight, activations)`: why it cannot multiply by this weight, or None. It looks only at static
  fields and types, and the weight may be in any layout;
- `layout(weight)`: the layout that its kernel reads;
- `matmul(x, weight, activations)`: `[tokens, in]` to `[tokens, out]` of the same type, the weight in that
  layout.
"""

import math
from functools import partial
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq.kernels import dispatch
from jaxq.kernels.dispatch import Implementation
from jaxq.kernels.mesh import on_each_device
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
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"x is {x.dtype}: cast it to a float type")
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"x is {list(x.shape)}, but the weight takes {weight.shape[1]} inputs")
    if activations not in (None, *get_args(Activations)):
        raise ValueError(f"unknown activations {activations!r}: choose from {get_args(Activations)}")
    chosen = matmul_implementation(weight, activations, implementation)

    def on_device(x: jax.Array, weight: PackedWeight) -> jax.Array:
        tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        product = _multiply(tokens, weight, activations, chosen if len(tokens) else "xla")
        return product.reshape(*x.shape[:-1], weight.shape[0])

    by_token = "bt"[: x.ndim - 1]
    return on_each_device(on_device, (x, weight), (by_token, ""), by_token)


def matmul_implementation(
    weight: PackedWeight, activations: Activations | None = None, implementation: Implementation | None = None
) -> Implementation:
    """The implementation that `quantized_matmul` takes for these arguments on the target device."""
    return dispatch.choose(
        "matmul", implementation, lambda name: dispatch.backend(__name__, name).objection(weight, activations)
    )


def arrange(
    weight: PackedWeight, activations: Activations | None = None, implementation: Implementation | None = None
) -> PackedWeight:
    """`weight` in the layout of the kernel that will read it. Any other is re-laid at every product."""
    backend = dispatch.backend(__name__, matmul_implementation(weight, activations, implementation))
    return _with_layout(weight, backend.layout(weight))


_with_layout = jax.jit(PackedWeight.with_layout, static_argnums=1)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _product(
    x: jax.Array, weight: PackedWeight, activations: Activations | None, implementation: Implementation
) -> jax.Array:
    backend = dispatch.backend(__name__, implementation)
    return backend.matmul(x, weight.with_layout(backend.layout(weight)), activations)


def _forward(
    x: jax.Array, weight: PackedWeight, activations: Activations | None, implementation: Implementation
) -> tuple[jax.Array, tuple[jax.Array, PackedWeight]]:
    return _product(x, weight, activations, implementation), (x, weight)


def _backward(
    activations: Activations | None,
    implementation: Implementation,
    operands: tuple[jax.Array, PackedWeight],
    cotangent: jax.Array,
) -> tuple[jax.Array, PackedWeight]:
    exact = partial(dispatch.backend(__name__, "xla").matmul, activations="float")
    return jax.vjp(exact, *operands)[1](cotangent)


_product.defvjp(_forward, _backward)
_multiply = jax.jit(_product, static_argnums=(2, 3))
