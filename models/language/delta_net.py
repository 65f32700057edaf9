"""Gated DeltaNet: linear attention, whose state for each head is one matrix however long the sequence is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.kernels.backends.mesh import constrain
from jaxq.kernels.delta_rule import causal_conv, gated_delta_rule
from jaxq.models.language.blocks import Context, Source
from jaxq.models.language.cache import ArraySpec, LayerCache, RecurrentSpec
from jaxq.models.layers.basic import Linear, RMSNorm
from jaxq.models.layers.projections import (
    Layer,
    fused_projections,
    in_sections,
    normalized,
    residual_projection,
)
from jaxq.models.parameters import abstract


class DeltaNetSizes(NamedTuple):
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    conv_width: int

    @property
    def sections(self) -> tuple[int, int, int]:
        """The widths of the queries, the keys and the values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim


class DepthwiseConv(nnx.Module):
    def __init__(self, channels: int, width: int) -> None:
        self.weight = abstract(channels, width)


class GatedDeltaNet(nnx.Module):
    """Its state is the recurrence's matrices, then the convolution's last queries, keys and values."""

    def __init__(self, width: int, sizes: DeltaNetSizes, epsilon: float) -> None:
        self.sizes, sections = nnx.static(sizes), sizes.sections
        self.in_proj_qkv = Linear(width, sum(sections), out_axis="heads", sections=sections)
        self.in_proj_z = Linear(width, sections[2], out_axis="heads")
        self.in_proj_b = Linear(width, sizes.value_heads, out_axis="heads")
        self.in_proj_a = Linear(width, sizes.value_heads, out_axis="heads")
        self.conv1d = DepthwiseConv(sum(sections), sizes.conv_width)
        self.A_log, self.dt_bias = abstract(sizes.value_heads), abstract(sizes.value_heads)
        self.norm = RMSNorm(sizes.value_dim, epsilon)
        self.out_proj = Linear(sections[2], width, in_axis="heads")

    @property
    def cache_spec(self) -> RecurrentSpec:
        sizes = self.sizes
        matrices = ArraySpec((sizes.value_heads, sizes.key_dim, sizes.value_dim), jnp.float32, ("heads",))
        recent = (ArraySpec((sizes.conv_width - 1, n), jnp.float32, (None, "heads")) for n in sizes.sections)
        return RecurrentSpec((matrices, *recent))

    def __call__(
        self,
        x: jax.Array,
        context: Context,
        cache: LayerCache | None,
        norm: Layer | None = None,
        residual: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        sizes, x = self.sizes, normalized(x, norm)
        (matrices, *recent), sequences = cache or ([None] * 4, None)
        # Queries, keys and values are convolved apart, so that on a mesh each stays divided by head.
        projected = in_sections(self.in_proj_qkv, x, outputs=sizes.sections)
        filters = jnp.split(self.conv1d.weight[...], np.cumsum(sizes.sections[:2]))
        if context.segments is None:
            convolved, recent = zip(
                *map(causal_conv, projected, filters, recent, [sequences] * 3), strict=True
            )
        else:
            convolved = tuple(map(_convolved_apart, projected, filters, [context.segments] * 3))
        q, k, v = map(_heads, convolved, (sizes.key_dim, sizes.key_dim, sizes.value_dim))

        z, b, a = fused_projections(x, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        rate = jnp.exp(self.A_log[...].astype(jnp.float32))
        log_decay = -rate * jax.nn.softplus(a.astype(jnp.float32) + self.dt_bias[...])
        if context.segments is not None:  # A sequence's first token forgets the whole state.
            log_decay = jnp.where(_reaches_back(context.segments, 1), log_decay, -jnp.inf)
        beta = jax.nn.sigmoid(b.astype(jnp.float32))
        q, k = _unit_length(q) * sizes.key_dim**-0.5, _unit_length(k)
        mixed, matrices = gated_delta_rule(q, k, v, log_decay, beta, matrices, sequences)

        gated = self.norm(mixed).reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))
        return residual_projection(gated.astype(x.dtype), self.out_proj, residual), (matrices, *recent)

    def sources(self, norm: Source) -> dict[str, Source]:
        return {f"linear_attn.in_proj_{name}": norm for name in ("qkv", "z", "b", "a")}


def _convolved_apart(x: jax.Array, weight: jax.Array, segments: jax.Array) -> jax.Array:
    """`causal_conv`, in which a token reads only its own sequence."""
    taps = (
        jnp.where(_reaches_back(segments, distance), jnp.roll(x, distance, axis=1), 0) * column
        for distance, column in enumerate(weight.astype(jnp.float32).T[::-1])
    )
    return sum(taps, jnp.float32(0)).astype(x.dtype)


def _reaches_back(segments: jax.Array, distance: int) -> jax.Array:
    """`[batch, tokens, 1]`: whether a token's sequence has one so far before it."""
    is_inside = jnp.arange(segments.shape[1]) >= distance
    return (is_inside & (jnp.roll(segments, distance, axis=1) == segments))[..., None]


def _heads(convolved: jax.Array, head_dim: int) -> jax.Array:
    activated = jax.nn.silu(convolved.astype(jnp.float32))
    return constrain(activated.reshape(*convolved.shape[:-1], -1, head_dim), "batch", "tokens", "heads")


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
