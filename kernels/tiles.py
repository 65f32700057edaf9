"""Padding operands to the tiles that kernels read."""

import jax
import jax.numpy as jnp


def padded_to_tiles(array: jax.Array, *tile: int) -> jax.Array:
    """`array` with zeros after its last dimensions, up to multiples of `tile`."""
    tile = (1,) * (array.ndim - len(tile)) + tile
    widths = [(0, -size % multiple) for size, multiple in zip(array.shape, tile, strict=True)]
    return jnp.pad(array, widths) if any(after for _, after in widths) else array
