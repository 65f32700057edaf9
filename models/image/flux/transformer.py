"""The FLUX.1 transformer, named as in diffusers."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxq.kernels.attention.static_fp8 import AttentionScales
from jaxq.kernels.backends.mesh import constrain
from jaxq.models.image import joint_attention as joint
from jaxq.models.image import token_shares
from jaxq.models.image.joint_attention import BlockStream, JointContext, Modulations, StaticScales, Streams
from jaxq.models.layers.basic import Linear
from jaxq.models.layers.projections import in_sections
from jaxq.models.layers.rope import Rotation
from jaxq.models.layers.stacking import Blocks


@dataclass(frozen=True, kw_only=True)
class FluxConfig:
    in_channels: int
    num_layers: int
    num_single_layers: int
    num_attention_heads: int
    attention_head_dim: int
    joint_attention_dim: int
    pooled_projection_dim: int
    guidance_embeds: bool = False
    axes_dims_rope: tuple[int, ...] = (16, 56, 56)

    def __post_init__(self) -> None:
        joint.check_axes(self.axes_dims_rope, self.attention_head_dim)

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


class FluxDoubleBlock(nnx.Module):
    def __init__(self, config: FluxConfig) -> None:
        self.norm1 = joint.modulation_layer(config.width, 6)
        self.norm1_context = joint.modulation_layer(config.width, 6)
        self.attn = joint.JointAttention(config.num_attention_heads, config.attention_head_dim)
        self.ff = joint.FeedForward(config.width)
        self.ff_context = joint.FeedForward(config.width)

    def __call__(self, streams: Streams, inputs: Any, context: JointContext) -> Streams:
        (image, text), (for_image, for_text, scales) = streams, inputs
        return joint.double_block(
            self.attn,
            BlockStream(image, joint.parts(for_image, 6), self.ff),
            BlockStream(text, joint.parts(for_text, 6), self.ff_context),
            context,
            scales,
        )


class FluxSingleBlock(nnx.Module):
    """Attention and the MLP side by side, over the image and the text together."""

    def __init__(self, config: FluxConfig) -> None:
        self.norm = joint.modulation_layer(config.width, 3)
        self.attn = joint.StreamAttention(config.num_attention_heads, config.attention_head_dim)
        width, inner = config.width, 4 * config.width
        self.proj_mlp = Linear(width, inner, bias=True, out_axis="mlp")
        self.proj_out = Linear(width + inner, width, bias=True, in_axis="mlp", sections=(width, inner))

    def __call__(self, x: jax.Array, inputs: Any, context: JointContext) -> jax.Array:
        modulation, scales = inputs
        shift, scale, gate = joint.parts(modulation, 3)
        normed = joint.modulate(x, shift, scale)
        branches = [self.attn(normed, context, scales), jax.nn.gelu(self.proj_mlp(normed))]
        (change,) = in_sections(self.proj_out, *branches)
        return constrain(x + gate * change, "batch", "tokens")


class FluxTransformer(nnx.Module):
    patch_size = 2

    def __init__(self, config: FluxConfig, dtype: DTypeLike = jnp.float32) -> None:
        self.config, self.dtype, width = config, jnp.dtype(dtype), config.width
        self.x_embedder = Linear(config.in_channels, width, bias=True)
        self.context_embedder = Linear(config.joint_attention_dim, width, bias=True)
        self.time_text_embed: Any = nnx.Dict(
            timestep_embedder=joint.Embedder(joint.TIME_FEATURES, width),
            guidance_embedder=joint.Embedder(joint.TIME_FEATURES, width) if config.guidance_embeds else None,
            text_embedder=joint.Embedder(config.pooled_projection_dim, width),
        )
        self.transformer_blocks = Blocks(FluxDoubleBlock(config) for _ in range(config.num_layers))
        self.single_transformer_blocks = Blocks(
            FluxSingleBlock(config) for _ in range(config.num_single_layers)
        )
        self.norm_out = joint.modulation_layer(width, 2)
        self.proj_out = Linear(width, config.in_channels, bias=True)
        self.attention_scales: StaticScales | None = nnx.data(None)

    def __call__(self, tokens: jax.Array, context: JointContext, modulations: Modulations) -> jax.Array:
        """The velocity of `tokens` `[batch, tokens, channels]`, given the modulations of one time."""
        double_scales = single_scales = None
        if self.attention_scales is not None:
            halves = jnp.split(self.attention_scales[...], [self.config.num_layers], axis=1)
            double_scales, single_scales = (AttentionScales(*half) for half in halves)
        streams, _ = self.transformer_blocks.scan(
            lambda block, streams, inputs: (block(streams, inputs, context), None),
            (joint.image_stream(self.x_embedder, tokens.astype(self.dtype), context), context.text),
            (modulations.image, modulations.text, double_scales),
        )
        shares = token_shares.count_for(context)
        x, _ = self.single_transformer_blocks.scan(
            lambda block, x, inputs: (block(x, inputs, context), None),
            token_shares.joined(streams, shares),
            (modulations.single, single_scales),
        )
        image, _ = token_shares.parted(x, streams[0].shape[1], shares)
        return joint.velocity_of(self.proj_out, image, modulations.final, tokens.shape[1])

    @jax.jit
    def context(self, text: jax.Array, rotation: Rotation) -> JointContext:
        return joint.context_for(self.context_embedder(text), rotation)

    @jax.jit
    def modulations(self, times: jax.Array, pooled: jax.Array, guidance: jax.Array) -> Modulations:
        """At each of `times`, for each row of CLIP's `pooled` `[batch, features]`."""
        embed = self.time_text_embed
        x = embed.timestep_embedder(joint.time_features(times[:, None], self.dtype))
        x += embed.text_embedder(pooled)
        if embed.guidance_embedder is not None:
            x += embed.guidance_embedder(joint.time_features(guidance, self.dtype))
        x = jax.nn.silu(x)
        image, text = self.transformer_blocks.map(lambda b: (b.norm1.linear(x), b.norm1_context.linear(x)))
        single = self.single_transformer_blocks.map(lambda block: block.norm.linear(x))
        return token_shares.gathered(Modulations(image, text, self.norm_out.linear(x), single))

    def rotation(self, rows: int, columns: int, text_tokens: int) -> Rotation:
        image = joint.grid_positions(0, np.arange(rows), np.arange(columns))
        positions = np.concatenate([image, np.zeros((text_tokens, 3))])
        return joint.axial_rotation(positions, self.config.axes_dims_rope)
