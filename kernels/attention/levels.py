"""Rounding attention's operands to 8 bits."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp

Precision = Literal["float", "int8", "fp8"]

LARGEST = {"int8": 127.0, "fp8": 448.0}


def check_precision(precision: str) -> None:
    if precision not in get_args(Precision):
        raise ValueError(f"unknown precision {precision!r}: choose from {get_args(Precision)}")


def to_levels(x: jax.Array, precision: Precision, axis: int = -1) -> tuple[jax.Array, jax.Array]:
    """Float32 `x` as int8 or e4m3fn levels, and scales that span `axis` and keep it with a size of 1."""
    largest = LARGEST[precision]
    scales = jnp.abs(x).max(axis, keepdims=True) * (1 / largest)
    # e4m3fn has no infinity: a cast that overflows gives NaN.
    levels = jnp.clip(x * (1 / jnp.maximum(scales, 1e-30)), -largest, largest)
    if precision == "int8":
        return jnp.round(levels).astype(jnp.int8), scales
    return levels.astype(jnp.float8_e4m3fn), scales
