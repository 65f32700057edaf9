"""The definition of the int8 matmul, and the path on devices that have no kernel."""

import jax
import jax.numpy as jnp


def tiles(rows: int, columns: int, depth: int) -> tuple[int, int, int]:
    return 1, 1, 1


def matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("rd,cd->rc", x, weight, preferred_element_type=jnp.int32)
