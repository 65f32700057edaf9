"""The FLUX.2 transformer, named as in diffusers. It has no biases, and all its blocks share modulations."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxq.kernels.backends.mesh import constrain
from jaxq.models.image import joint_attention as joint
from jaxq.models.image import token_shares
from jaxq.models.image.joint_attention import BlockStream, JointContext, Modulations, Streams
from jaxq.models.layers.basic import Linear
from jaxq.models.layers.projections import in_sections
from jaxq.models.layers.rope import Rotation
from jaxq.models.layers.stacking import Blocks

# On the first axis of the positions, each input picture lies this far from the one before it.
_PICTURE_SPACING = 10


@dataclass(frozen=True, kw_only=True)
class Flux2Config:
    in_channels: int
    num_layers: int
    num_single_layers: int
    num_attention_heads: int
    attention_head_dim: int
    joint_attention_dim: int
    mlp_ratio: float = 3.0
    timestep_guidance_channels: int = 256
    axes_dims_rope: tuple[int, ...] = (32, 32, 32, 32)
    rope_theta: float = 2000.0

    def __post_init__(self) -> None:
        joint.check_axes(self.axes_dims_rope, self.attention_head_dim, count=4)

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def mlp_width(self) -> int:
        return int(self.width * self.mlp_ratio)


class SwiGLU(nnx.Module):
    def __init__(self, width: int, inner: int) -> None:
        self.linear_in = Linear(width, 2 * inner, out_axis="mlp", sections=(inner, inner))
        self.linear_out = Linear(inner, width, in_axis="mlp")

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = in_sections(self.linear_in, x, outputs=2)
        return self.linear_out(jax.nn.silu(gate) * up)


class Flux2DoubleBlock(nnx.Module):
    def __init__(self, config: Flux2Config) -> None:
        self.attn = joint.JointAttention(config.num_attention_heads, config.attention_head_dim, bias=False)
        self.ff = SwiGLU(config.width, config.mlp_width)
        self.ff_context = SwiGLU(config.width, config.mlp_width)

    def __call__(self, streams: Streams, modulations: Modulations, context: JointContext) -> Streams:
        image, text = streams
        return joint.double_block(
            self.attn,
            BlockStream(image, joint.parts(modulations.image, 6), self.ff),
            BlockStream(text, joint.parts(modulations.text, 6), self.ff_context),
            context,
        )


class ParallelAttention(joint.RotaryAttention):
    """Attention and the MLP side by side, between two fused layers."""

    def __init__(self, config: Flux2Config) -> None:
        super().__init__(config.num_attention_heads, config.attention_head_dim)
        width, inner = config.width, config.mlp_width
        self.widths = (width, width, width, inner, inner)
        self.to_qkv_mlp_proj = Linear(width, sum(self.widths), out_axis="heads", sections=self.widths)
        self.to_out = Linear(width + inner, width, in_axis="heads", sections=(width, inner))

    def __call__(self, x: jax.Array, context: JointContext) -> jax.Array:
        *qkv, gate, up = in_sections(self.to_qkv_mlp_proj, x, outputs=self.widths)
        q, k, v = map(self.by_head, qkv)
        attended = self.attend(self.norm_q(q), self.norm_k(k), v, context)
        (output,) = in_sections(self.to_out, attended, jax.nn.silu(gate) * up)
        return output


class Flux2SingleBlock(nnx.Module):
    def __init__(self, config: Flux2Config) -> None:
        self.attn = ParallelAttention(config)

    def __call__(self, x: jax.Array, modulation: jax.Array, context: JointContext) -> jax.Array:
        shift, scale, gate = joint.parts(modulation, 3)
        return constrain(x + gate * self.attn(joint.modulate(x, shift, scale), context), "batch", "tokens")


class Flux2Transformer(nnx.Module):
    patch_size = 1

    def __init__(self, config: Flux2Config, dtype: DTypeLike = jnp.float32) -> None:
        self.config, self.dtype, width = config, jnp.dtype(dtype), config.width
        self.x_embedder = Linear(config.in_channels, width)
        self.context_embedder = Linear(config.joint_attention_dim, width)
        embedder = joint.Embedder(config.timestep_guidance_channels, width, bias=False)
        self.time_guidance_embed = nnx.Dict(timestep_embedder=embedder)
        self.double_stream_modulation_img = joint.modulation_layer(width, 6, bias=False)
        self.double_stream_modulation_txt = joint.modulation_layer(width, 6, bias=False)
        self.single_stream_modulation = joint.modulation_layer(width, 3, bias=False)
        self.transformer_blocks = Blocks(Flux2DoubleBlock(config) for _ in range(config.num_layers))
        self.single_transformer_blocks = Blocks(
            Flux2SingleBlock(config) for _ in range(config.num_single_layers)
        )
        self.norm_out = joint.modulation_layer(width, 2, bias=False)
        self.proj_out = Linear(width, config.in_channels)

    def __call__(self, tokens: jax.Array, context: JointContext, modulations: Modulations) -> jax.Array:
        """The velocity of `tokens` `[batch, tokens, channels]`, given the modulations of one time."""
        image = joint.image_stream(self.x_embedder, tokens.astype(self.dtype), context)
        streams = self.transformer_blocks.chain((image, context.text), modulations, context)
        shares = token_shares.count_for(context)
        x = token_shares.joined(streams, shares)
        x = self.single_transformer_blocks.chain(x, modulations.single, context)
        image, _ = token_shares.parted(x, image.shape[1], shares)
        return joint.velocity_of(self.proj_out, image, modulations.final, tokens.shape[1])

    @jax.jit
    def context(self, text: jax.Array, references: jax.Array | None, rotation: Rotation) -> JointContext:
        """`references` are the tokens of all the input pictures, `[1, tokens, channels]`."""
        return joint.context_for(self.context_embedder(text), rotation)._replace(references=references)

    @jax.jit
    def modulations(self, times: jax.Array) -> Modulations:
        """One row at each of `times`, with no axis of blocks."""
        features = joint.time_features(times[:, None], self.dtype, self.config.timestep_guidance_channels)
        x = jax.nn.silu(self.time_guidance_embed.timestep_embedder(features))
        modulations = Modulations(
            image=self.double_stream_modulation_img.linear(x),
            text=self.double_stream_modulation_txt.linear(x),
            final=self.norm_out.linear(x),
            single=self.single_stream_modulation.linear(x),
        )
        return token_shares.gathered(modulations)

    def rotation(self, grids: Sequence[tuple[int, int]], text_tokens: int) -> Rotation:
        """For the target's grid, each reference's, and the text. The axes are picture, row, column, word."""
        pictures = [
            joint.grid_positions(_PICTURE_SPACING * index, np.arange(rows), np.arange(columns))
            for index, (rows, columns) in enumerate(grids)
        ]
        image = np.pad(np.concatenate(pictures), ((0, 0), (0, 1)))
        text = np.pad(np.arange(text_tokens)[:, None], ((0, 0), (3, 0)))
        config = self.config
        return joint.axial_rotation(np.concatenate([image, text]), config.axes_dims_rope, config.rope_theta)
