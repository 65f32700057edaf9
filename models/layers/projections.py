"""Linear layers that run together with what stands around them: a norm, a gated activation, a residual.

Packed layers, with or without LoRA, take one fused kernel. Any others are called one by one, and so is
whatever calibration has put in a layer's place.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.kernels.fused_matmul import fused_matmuls
from jaxq.kernels.fused_matmul.fusion import Fusion, Gating
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.split import SplitWeight, multiply_each
from jaxq.models.layers.adapters import LoRALinear
from jaxq.models.layers.basic import Linear, RMSNorm, project
from jaxq.models.parameters import value_of

Layer = Callable[[jax.Array], jax.Array]


def fused_projections(x: jax.Array, *layers: Layer, norm: Layer | None = None) -> list[jax.Array]:
    """Each layer's output for `norm(x)`."""
    return _fused(x, layers, norm)


def gated_projection(x: jax.Array, gate: Layer, up: Layer, gating: Gating, norm: Layer | None) -> jax.Array:
    """The activation of `gate`'s output for `norm(x)`, times `up`'s."""
    return _fused(x, (gate, up), norm, gating=gating)[0]


def residual_projection(x: jax.Array, layer: Layer, residual: jax.Array | None) -> jax.Array:
    """`residual + layer(x)`."""
    return _fused(x, (layer,), residual=residual)[0]


def in_sections(
    layer: Layer, *inputs: jax.Array, outputs: int | Sequence[int] = 1, norm: Layer | None = None
) -> list[jax.Array]:
    """`layer` of the joined `inputs`, cut into `outputs`: so many equal parts, or parts of these widths.

    On a mesh its sections are never joined. Only a single input takes a `norm`.
    """
    cuts = outputs if isinstance(outputs, int) else list(accumulate(outputs[:-1]))
    weight = value_of(layer.weight) if isinstance(layer, Linear) else None
    if not (
        isinstance(layer, Linear) and isinstance(weight, SplitWeight) and weight.split.shares(weight.whole)
    ):
        [y] = _fused(jnp.concatenate(inputs, axis=-1), (layer,), norm)
        return jnp.split(y, cuts, axis=-1)
    normed = [normalized(x, norm) for x in inputs]
    ys = weight.multiply_sections(normed, functools.partial(project, activations=layer.activations))
    if layer.bias is None:
        return ys
    return [y + bias.astype(y.dtype) for y, bias in zip(ys, jnp.split(layer.bias[...], cuts), strict=True)]


def normalized(x: jax.Array, norm: Layer | None) -> jax.Array:
    return x if norm is None else norm(x)


def _fused(
    x: jax.Array,
    layers: Sequence[Layer],
    norm: Layer | None = None,
    gating: Gating | None = None,
    residual: jax.Array | None = None,
) -> list[jax.Array]:
    bases: list[Any] = [layer.base if isinstance(layer, LoRALinear) else layer for layer in layers]
    if not _share_a_kernel(bases):
        normed = normalized(x, norm)
        return Fusion((residual,) * len(layers), gating=gating).epilogue([layer(normed) for layer in layers])
    weights = [value_of(base.weight) for base in bases]
    is_split = isinstance(weights[0], SplitWeight)
    # A mesh applies a weight's permutation or rotation before the kernel's prologue.
    if not isinstance(norm, RMSNorm) or (is_split and weights[0].is_transformed):
        x, norm = normalized(x, norm), None
    addends = tuple(_addend(layer, x, norm, residual) for layer in layers)
    fusion = Fusion(addends, None if norm is None else norm.operands(), gating)

    def multiply(x: jax.Array, parts: list[PackedWeight], addends: Any) -> list[jax.Array]:
        return fused_matmuls(x, parts, dataclasses.replace(fusion, addends=addends), bases[0].activations)

    return multiply_each(x, weights, addends, multiply) if is_split else multiply(x, weights, addends)


def _share_a_kernel(layers: Sequence[Any]) -> bool:
    if not all(isinstance(layer, Linear) for layer in layers):
        return False
    if len({(layer.axes, layer.activations) for layer in layers}) > 1:
        return False
    weights = [value_of(layer.weight) for layer in layers]
    if all(isinstance(weight, PackedWeight) for weight in weights):
        return True
    if not all(isinstance(w, SplitWeight) and isinstance(w.parts, PackedWeight) for w in weights):
        return False
    are_by_rows = all(w.split.dimension == "out" and not w.split.sections for w in weights)
    share_an_input = all(w.order is None and w.rotation == weights[0].rotation for w in weights)
    return are_by_rows and share_an_input


def _addend(layer: Any, x: jax.Array, norm: Layer | None, residual: jax.Array | None) -> jax.Array | None:
    """All that is added to the layer's product. LoRA's updates read the norm's output, so XLA repeats it."""
    base, updates = (layer.base, layer.updates) if isinstance(layer, LoRALinear) else (layer, [])
    terms = [update(normalized(x, norm)) for update in updates]
    terms += [] if base.bias is None else [base.bias[...]]
    terms += [] if residual is None else [residual]
    if len(terms) > 1:
        return functools.reduce(jnp.add, [term.astype(jnp.float32) for term in terms])
    return terms[0] if terms else None
