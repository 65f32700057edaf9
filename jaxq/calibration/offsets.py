"""What is learned: offsets from the closed form, in units that let one learning rate serve them all."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxq.calibration.grid import Unrounded, as_stored, level_range, nearest_levels
from jaxq.kernels.packed import Code, PackedWeight

# For each parameter's name, an array for each of its fields that moves.
Offsets = dict[str, dict[str, jax.Array]]

# How far Adam's first step moves a scale, as a share of itself, times the number of levels.
_SCALE_RATE = 0.03
# And a weight that is still to be rounded, as a share of the distance between levels.
_ROUNDING_RATE = 0.02
# It starts nearer to its level than the closed form left it. Noise would otherwise flip every weight near a
# tie, and undo the error feedback: only a steady gradient should change a code.
_KEPT_REMAINDER = 0.5

_ADAM = optax.scale_by_adam(b1=0.8, b2=0.95)


def no_offsets(values: Mapping[str, Any]) -> Offsets:
    def fields(value: Any) -> dict[str, Any]:
        if not isinstance(value, Unrounded | PackedWeight):
            return {"values": value}
        units = value.units if isinstance(value, Unrounded) else None
        return {"units": units, "scales": value.scales, "biases": value.biases}

    return {
        name: {field: jnp.zeros(array.shape) for field, array in fields(value).items() if array is not None}
        for name, value in values.items()
    }


def moved(values: Mapping[str, Any], offsets: Offsets, bits: int) -> dict[str, Any]:
    """Those of `values` that have offsets, in float32. Vectors move at the rate of scales of `bits` bits."""
    result: dict[str, Any] = {}
    for name, offset in offsets.items():
        value = values[name]
        if isinstance(value, Unrounded):
            levels = nearest_levels(value.units, value.spec.code)
            start = levels + (value.units - levels) * _KEPT_REMAINDER
            units = start + offset["units"] * _ROUNDING_RATE * value.spec.code.step
            grid = _moved_grid(value, offset, value.spec.code)
            result[name] = dataclasses.replace(value, units=units, **grid)
        elif isinstance(value, PackedWeight):
            grid = _moved_grid(value, offset, value.code)
            stored: dict[str, Any] = {
                field: as_stored(array, value.scales.dtype) for field, array in grid.items()
            }
            result[name] = dataclasses.replace(value, **stored)
        else:
            wide = value.astype(jnp.float32)
            # Norms multiply, so each moves by a share of itself.
            size = jnp.abs(wide).mean() if name.endswith("bias") else wide
            result[name] = as_stored(wide + offset["values"] * size * _SCALE_RATE / 2**bits, value.dtype)
    return result


def new_optimizer(offsets: Any) -> Any:
    return _ADAM.init(offsets)


def descend(offsets: Any, gradients: Any, optimizer: Any, rate: jax.Array | float) -> tuple[Any, Any]:
    """One step of Adam. A gradient that has overflowed counts as zero."""
    finite = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), gradients)
    directions, optimizer = _ADAM.update(finite, optimizer)
    return jax.tree.map(lambda offset, direction: offset - rate * direction, offsets, directions), optimizer


def rate_at(step: int, steps: int) -> float:
    """Adam's first steps are all of full size, whatever the gradient, so the rate rises before it falls."""
    return min((step + 1) / 5, 1) * (1 - step / steps)


def _moved_grid(
    weight: Unrounded | PackedWeight, offset: Mapping[str, jax.Array], code: Code
) -> dict[str, Any]:
    scales = weight.scales.astype(jnp.float32)
    growth = scales * offset["scales"] * _SCALE_RATE / 2**code.bits
    if weight.biases is None:
        return {"scales": scales + growth}
    # The grid stretches about its middle. About its end, a change of scale would be mostly a shift.
    middle = sum(level_range(code)) / 2
    shift = scales * offset["biases"] * _SCALE_RATE / 4 - growth * middle
    return {"scales": scales + growth, "biases": weight.biases.astype(jnp.float32) + shift}
