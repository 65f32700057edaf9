"""Canter's text encoder: the hidden states of three layers of a language model, and their refiner."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxq.kernels.fused_attention.rotary import rotate_halves
from jaxq.models.image.canter.layers import EPSILON, MLP, CanterAttention, Rotate
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.trunk import Trunk, run_block
from jaxq.models.layers import rope
from jaxq.models.layers.basic import Linear, RMSNorm
from jaxq.models.layers.stacking import Blocks
from jaxq.models.parameters import abstract


@dataclass(frozen=True, kw_only=True)
class RefinerConfig:
    tap_width: int
    width: int
    mlp_width: int
    head_dim: int
    blocks: int
    rope_theta: float


class TextEncoder(Trunk):
    """The first layers of SmolLM2, without a final norm."""

    def __init__(self, config: DecoderConfig, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config, dtype)
        self.layers: Blocks = Blocks(self.layers)
        del self.norm

    @jax.jit
    def __call__(self, ids: jax.Array) -> jax.Array:
        """`[batch, tokens]` to `[3, batch, tokens, width]`: the states after each third of the layers.

        Attention is causal, so padding on the right needs no mask.
        """
        x, context = self.begin(ids)
        _, streams = self.layers.scan(lambda block, x, _: (run_block(block, x, context)[0],) * 2, x)
        third = len(streams) // 3
        return streams[third - 1 :: third]


class RefinerBlock(nnx.Module):
    def __init__(self, config: RefinerConfig) -> None:
        self.attn_norm = RMSNorm(config.width, EPSILON)
        # It runs once a prompt, so rounding its attention would gain nothing.
        self.self_attn = CanterAttention(config.width, config.head_dim, roundable=False)
        self.mlp_norm = RMSNorm(config.width, EPSILON)
        self.mlp = MLP(config.width, config.mlp_width)

    def __call__(self, y: jax.Array, lengths: jax.Array, rotate: Rotate, dtype: DTypeLike) -> jax.Array:
        y += self.self_attn(self.attn_norm(y).astype(dtype), rotate, lengths=lengths)
        return y + self.mlp(self.mlp_norm(y).astype(dtype))


class Refiner(nnx.Module):
    """The denoiser's base class, since the checkpoint has the tensors of both at one level."""

    def __init__(self, config: RefinerConfig, dtype: DTypeLike) -> None:
        self.refiner_config, self.dtype = config, jnp.dtype(dtype)
        self.text_projection_low = Linear(config.tap_width, config.width)
        self.text_projection_middle = Linear(config.tap_width, config.width)
        self.text_projection_high = Linear(config.tap_width, config.width)
        self.unconditional_token = abstract(1, config.width)
        self.text_blocks = Blocks(RefinerBlock(config) for _ in range(config.blocks))

    @jax.jit
    def refine(self, taps: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The float32 context `[batch, tokens, width]` and its lengths. Length 0 is the unconditional one."""
        projections = self.text_projection_low, self.text_projection_middle, self.text_projection_high
        low, middle, high = (layer(tap) for layer, tap in zip(projections, taps, strict=True))
        y = low.astype(jnp.float32) + middle + high
        y = jnp.where(lengths[:, None, None] == 0, self.unconditional_token[...], y)
        lengths = jnp.maximum(lengths, 1)
        frequencies = rope.frequencies(self.refiner_config.head_dim, self.refiner_config.rope_theta)
        cos, sin = rope.rotation(jnp.arange(y.shape[1])[:, None] * frequencies)
        rotate = partial(rotate_halves, cos=cos, sin=sin)
        return self.text_blocks.chain(y, lengths, rotate, self.dtype), lengths
