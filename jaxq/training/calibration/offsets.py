"""The learned parameters: offsets from GPTQ's result, scaled so that one learning rate serves them all."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxq.kernels.weights.packed import Code, PackedWeight
from jaxq.quantize.grid import Grid, Unrounded, as_stored, level_range, level_spacing, nearest_levels

# For each parameter's name, an array for each of its fields that moves.
Offsets = dict[str, dict[str, jax.Array]]
State = tuple[Offsets, Any]  # With Adam's moments.

# How far Adam's first step moves a scale, as a share of itself, times the number of levels.
_SCALE_RATE = 0.03
# How far it moves a weight that is still to be rounded, as a share of the distance between levels.
_ROUNDING_RATE = 0.02
# Such a weight starts with only this share of its distance from its level. Noise would otherwise flip every
# weight near a tie, and undo GPTQ's error feedback: only a steady gradient should change a code.
_KEPT_REMAINDER = 0.5

_WARM_UP_STEPS = 5
_ADAM = optax.scale_by_adam(b1=0.8, b2=0.95)


@jax.jit
def first_state(values: Mapping[str, Any]) -> State:
    def fields(value: Any) -> dict[str, Any]:
        if isinstance(value, Unrounded):
            return {"units": value.units, **value.grid._asdict()}
        if isinstance(value, PackedWeight):
            return _float_grid(value)._asdict()
        return {"values": value}

    offsets = {
        name: {field: jnp.zeros(array.shape) for field, array in fields(value).items() if array is not None}
        for name, value in values.items()
    }
    return offsets, _ADAM.init(offsets)


def moved(values: Mapping[str, Any], offsets: Offsets, bits: int) -> dict[str, Any]:
    """Applies the offsets, and gives float32. Vectors move at the rate of the scales of `bits`-bit codes."""
    result: dict[str, Any] = {}
    for name, offset in offsets.items():
        value = values[name]
        if isinstance(value, Unrounded):
            code = value.spec.code
            levels = nearest_levels(value.units, code)
            start = levels + (value.units - levels) * _KEPT_REMAINDER
            units = start + offset["units"] * _ROUNDING_RATE * level_spacing(code)
            result[name] = dataclasses.replace(value, units=units, grid=_moved_grid(value.grid, offset, code))
        elif isinstance(value, PackedWeight):
            result[name] = _moved_weight(value, offset)
        else:
            wide = value.astype(jnp.float32)
            # Norms multiply, so each moves by a share of itself.
            size = jnp.abs(wide).mean() if name.endswith("bias") else wide
            result[name] = as_stored(wide + offset["values"] * size * _SCALE_RATE / 2**bits, value.dtype)
    return result


@jax.jit
def descend(state: State, gradients: Offsets, rate: jax.Array | float) -> State:
    """One step of Adam. A gradient that has overflowed counts as zero."""
    offsets, optimizer = state
    finite = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), gradients)
    directions, optimizer = _ADAM.update(finite, optimizer)
    return jax.tree.map(lambda offset, direction: offset - rate * direction, offsets, directions), optimizer


def rate_at(step: int, steps: int) -> float:
    """Linear warm-up and decay. Adam's first steps are of full size, however small the gradient."""
    return min((step + 1) / _WARM_UP_STEPS, 1) * (1 - step / steps)


def _float_grid(weight: PackedWeight) -> Grid:
    """The scales and biases that are floats. With two levels, the lower ones are integers and stay fixed."""
    if weight.super_scales is None:
        return Grid(weight.scales, weight.biases)
    return Grid(weight.super_scales, weight.super_biases)


def _moved_weight(weight: PackedWeight, offset: Mapping[str, jax.Array]) -> PackedWeight:
    if weight.scale_code:  # NVFP4's files have one float scale for several layers.
        return weight
    grid = _float_grid(weight)
    stored = partial(as_stored, dtype=grid.scales.dtype)
    if weight.super_scales is None:
        scales, biases = jax.tree.map(stored, _moved_grid(grid, offset, weight.code))
        return dataclasses.replace(weight, scales=scales, biases=biases)
    # The biases are multiples of their own factor, which follows the scales' to keep zero in its place.
    rate = _SCALE_RATE / 2**weight.code.bits
    shares = Grid(offset["scales"], None if grid.biases is None else offset["scales"] + offset["biases"] / 2)
    scales, biases = jax.tree.map(lambda own, share: stored(own * (1 + rate * share)), grid, shares)
    return dataclasses.replace(weight, super_scales=scales, super_biases=biases)


def _moved_grid(grid: Grid, offset: Mapping[str, jax.Array], code: Code) -> Grid:
    scales = grid.scales.astype(jnp.float32)
    growth = scales * offset["scales"] * _SCALE_RATE / 2**code.bits
    if grid.biases is None:
        return Grid(scales + growth)
    # The grid stretches about its middle. About its end, a change of scale would be mostly a shift.
    middle = sum(level_range(code)) / 2
    shift = scales * offset["biases"] * _SCALE_RATE / 4 - growth * middle
    return Grid(scales + growth, grid.biases.astype(jnp.float32) + shift)
