"""What the FLUX.1 and Qwen-Image transformers share: blocks in which an image and a text attend jointly.

The image comes first in the joint sequence, so that a prompt's padding is at its end.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.kernels.fp8 import AttentionScales, calibrated_attention, round_to_fnuz
from jaxq.models import rope
from jaxq.models.image_layers import Rotation, rotate_neighbours, standardize, time_angles
from jaxq.models.layers import Attention, Linear, RMSNorm

EPSILON = 1e-6
TIME_FEATURES = 256

Scales = AttentionScales[jax.Array]
Streams = tuple[jax.Array, jax.Array]
"""The image and the text."""


class Context(NamedTuple):
    """All that a transformer needs and that stays the same from step to step."""

    text: jax.Array
    """`[batch, tokens, width]`, already projected."""

    rotation: Rotation

    text_lengths: jax.Array | None = None

    references: jax.Array | None = None
    """`[1, tokens, width]`, already projected: the pictures that are being edited."""


class Modulations(NamedTuple):
    """The shifts, scales and gates of each block at several times: `[blocks, times, rows, n * width]`."""

    image: jax.Array
    text: jax.Array
    final: jax.Array
    """`[times, rows, 2 * width]`."""

    single: jax.Array | None = None

    def at(self, index: jax.Array | int) -> "Modulations":
        return jax.tree.map(lambda values: values[..., index, :, :], self)


def check_axes(axes_dims: Sequence[int], head_dim: int) -> None:
    if len(axes_dims) != 3 or sum(axes_dims) != head_dim or any(size % 2 for size in axes_dims):
        raise ValueError(
            f"axes_dims_rope {list(axes_dims)} should be three even sizes that sum to {head_dim}"
        )


def axial_rotation(positions: np.ndarray, axes_dims: Sequence[int]) -> Rotation:
    """From positions `[tokens, axes]`. Each axis turns its own share of the head."""
    angles = [positions[:, [axis]] * rope.frequencies(size, 10_000.0) for axis, size in enumerate(axes_dims)]
    joined = np.concatenate(angles, axis=-1)
    return jnp.asarray(np.cos(joined), jnp.float32), jnp.asarray(np.sin(joined), jnp.float32)


def grid_positions(index: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """(index, row, column) for each token of a picture, row by row."""
    return np.stack(np.meshgrid([index], rows, columns, indexing="ij"), axis=-1).reshape(-1, 3)


def time_features(times: jax.Array, dtype: jnp.dtype) -> jax.Array:
    angles = time_angles(times)
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1).astype(dtype)


def modulate(x: jax.Array, shift: jax.Array, scale: jax.Array) -> jax.Array:
    return (standardize(x, EPSILON) * (1 + scale.astype(jnp.float32)) + shift).astype(x.dtype)


def parts(modulation: jax.Array, count: int) -> list[jax.Array]:
    """`[rows, count * width]` as `count` vectors for all the tokens of each row."""
    return jnp.split(modulation[:, None], count, axis=-1)


class Embedder(nnx.Module):
    def __init__(self, features: int, width: int) -> None:
        self.linear_1 = Linear(features, width, bias=True)
        self.linear_2 = Linear(width, width, bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.linear_2(jax.nn.silu(self.linear_1(x)))


class FeedForward(nnx.Module):
    def __init__(self, width: int) -> None:
        expand = nnx.Dict(proj=Linear(width, 4 * width, bias=True))
        self.net = nnx.List([expand, None, Linear(4 * width, width, bias=True)])

    def __call__(self, x: jax.Array) -> jax.Array:
        expand, _, contract = self.net
        return contract(jax.nn.gelu(expand.proj(x)))


class SelfAttention(nnx.Module):
    """Attention within one stream, with no output layer. `scales` are those of static FP8."""

    def __init__(self, heads: int, head_dim: int) -> None:
        width, self.heads = heads * head_dim, heads
        self.to_q, self.to_k, self.to_v = (Linear(width, width, bias=True) for _ in range(3))
        self.norm_q, self.norm_k = (RMSNorm(head_dim, EPSILON) for _ in range(2))
        self.attention = Attention()

    def __call__(self, x: jax.Array, context: Context, scales: Scales | None = None) -> jax.Array:
        return self.attend(*self.project(x, scales), context, scales)

    def project(self, x: jax.Array, scales: Scales | None) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, k, v = (self.by_head(linear(x)) for linear in (self.to_q, self.to_k, self.to_v))
        if scales is not None:
            q, k, v = round_to_fnuz(q, scales.q), round_to_fnuz(k, scales.k), round_to_fnuz(v, scales.v)
        return self.norm_q(q), self.norm_k(k), v

    def by_head(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.heads, -1)

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, context: Context, scales: Scales | None
    ) -> jax.Array:
        q, k = rotate_neighbours(q, *context.rotation), rotate_neighbours(k, *context.rotation)
        keys = k.shape[1]
        lengths = (
            None if context.text_lengths is None else keys - context.text.shape[1] + context.text_lengths
        )
        if scales is None:
            mixed = self.attention(q, k, v, key_value_seq_lengths=lengths)
        else:
            mask = None if lengths is None else jnp.arange(keys) < lengths[:, None, None, None]
            mixed = calibrated_attention(q, k, v, scales.probabilities, mask=mask)
        return mixed.reshape(*mixed.shape[:2], -1)


class JointAttention(SelfAttention):
    """The text stream has projections of its own, which static FP8 does not round."""

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__(heads, head_dim)
        width = heads * head_dim
        self.add_q_proj, self.add_k_proj, self.add_v_proj = (
            Linear(width, width, bias=True) for _ in range(3)
        )
        self.norm_added_q, self.norm_added_k = (RMSNorm(head_dim, EPSILON) for _ in range(2))
        self.to_out = nnx.List([Linear(width, width, bias=True)])
        self.to_add_out = Linear(width, width, bias=True)

    def joint(
        self, image: jax.Array, text: jax.Array, context: Context, scales: Scales | None
    ) -> tuple[jax.Array, jax.Array]:
        q, k, v = (
            self.by_head(linear(text)) for linear in (self.add_q_proj, self.add_k_proj, self.add_v_proj)
        )
        pairs = zip(self.project(image, scales), (self.norm_added_q(q), self.norm_added_k(k), v), strict=True)
        q, k, v = (jnp.concatenate(pair, axis=1) for pair in pairs)
        image, text = jnp.split(self.attend(q, k, v, context, scales), [image.shape[1]], axis=1)
        return self.to_out[0](image), self.to_add_out(text)


class Stream(NamedTuple):
    """One of a double block's streams. `modulation` is a shift, a scale and a gate for each half."""

    x: jax.Array
    modulation: Sequence[jax.Array]
    mlp: FeedForward

    def before_attention(self) -> jax.Array:
        return modulate(self.x, *self.modulation[:2])

    def after_attention(self, attended: jax.Array) -> jax.Array:
        attention_gate, shift, scale, mlp_gate = self.modulation[2:]
        x = self.x + attention_gate * attended
        return x + mlp_gate * self.mlp(modulate(x, shift, scale))


def double_block(
    attention: JointAttention, image: Stream, text: Stream, context: Context, scales: Scales | None = None
) -> tuple[jax.Array, jax.Array]:
    for_image, for_text = attention.joint(image.before_attention(), text.before_attention(), context, scales)
    return image.after_attention(for_image), text.after_attention(for_text)


def modulation_layer(width: int, count: int) -> nnx.Dict:
    return nnx.Dict(linear=Linear(width, count * width, bias=True))


def final_modulate(x: jax.Array, modulation: jax.Array) -> jax.Array:
    scale, shift = parts(modulation, 2)
    return modulate(x, shift, scale)
