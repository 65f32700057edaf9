"""Learned multipliers for a block's scales and norms. They change its weights, and not its types or size."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.split import SplitWeight
from jaxq.models.language.adapters import linear_shapes
from jaxq.models.parameters import named_parameters
from jaxq.quantize.grid import as_stored
from jaxq.training.taps import with_values

# By a parameter's name: for each of its groups or channels, the share by which it grows.
Gains = dict[str, Any]


def first_gains(block: nnx.Module) -> Gains:
    """Zeros, for the norms and for the packed layers that are no experts."""
    layers, gains = linear_shapes(block), {}
    for name, value in named_parameters(block).items():
        packed = _packed(value)
        # MXFP4 and NVFP4 have no float for each group.
        if packed and not packed.scale_code and name.removesuffix(".weight") in layers:
            gains[name] = np.zeros(getattr(packed, _float_fields(packed)[0]).shape, np.float32)
        elif is_norm(name):
            gains[name] = np.zeros(value.shape, np.float32)
    return gains


def is_norm(name: str) -> bool:
    return "norm" in name and name.endswith(".weight")


def with_gains[M: nnx.Module](block: M, gains: Gains) -> M:
    """The floats are rounded as they will be stored, but are float32, or their gradients would underflow."""
    return with_values(block, _grown(named_parameters(block), gains))


@jax.jit
def stored_values(block: nnx.Module, gains: Gains) -> dict[str, Any]:
    """The parameters that have gains, in their own types."""
    values = named_parameters(block)
    own = {name: values[name] for name in gains}
    return jax.tree.map(lambda new, old: new.astype(old.dtype), _grown(values, gains), own)


def _grown(values: Mapping[str, Any], gains: Gains) -> dict[str, Any]:
    return {name: _times(values[name], 1 + gain) for name, gain in gains.items()}


def _times(value: Any, factors: jax.Array) -> Any:
    if isinstance(value, SplitWeight):
        return dataclasses.replace(value, parts=_times(value.parts, factors))
    if isinstance(value, PackedWeight):
        fields = {field: _times(getattr(value, field), factors) for field in _float_fields(value)}
        return dataclasses.replace(value, **fields)
    return as_stored(value.astype(jnp.float32) * factors, value.dtype)


def _packed(value: Any) -> PackedWeight | None:
    whole = value.parts if isinstance(value, SplitWeight) else value
    return whole if isinstance(whole, PackedWeight) else None


def _float_fields(weight: PackedWeight) -> list[str]:
    """A group's scale and bias grow together, which multiplies its weights."""
    fields = ("scales", "biases") if weight.super_scales is None else ("super_scales", "super_biases")
    return [field for field in fields if getattr(weight, field) is not None]
