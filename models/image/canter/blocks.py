"""One layer of Canter's denoiser: cross-attention, self-attention and an MLP."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxq.kernels.backends.mesh import constrain
from jaxq.models.image import token_shares
from jaxq.models.image.canter.layers import EPSILON, MLP, CanterAttention, ModulationDelta, by_head, scaled
from jaxq.models.image.layers import rotate_neighbours
from jaxq.models.layers.basic import Attention, Linear, RMSNorm
from jaxq.models.layers.projections import in_sections
from jaxq.models.layers.rope import Rotation
from jaxq.models.parameters import abstract

KeysValues = tuple[jax.Array, jax.Array]


@dataclass(frozen=True, kw_only=True)
class DenoiserConfig:
    latent_channels: int
    width: int
    mlp_width: int
    head_dim: int
    cross_width: int
    cross_head_dim: int
    modulation_rank: int
    prefix_layers: int
    middle_layers: int
    suffix_layers: int
    rope_theta: float
    position_base: float


class Places(NamedTuple):
    """The tokens' RoPE tables. Tokens past `lengths` are padding, so that a mesh can divide them."""

    rotation: Rotation
    lengths: jax.Array | None

    def rotate(self, heads: jax.Array) -> jax.Array:
        return rotate_neighbours(heads, *self.rotation)


def shared_out(x: jax.Array, rotation: Rotation) -> tuple[jax.Array, Places]:
    """Pads `x` `[batch, tokens, width]`, unless it is padded already, and divides it over the mesh."""
    shares, count = token_shares.count_for(x), rotation[0].shape[-2]
    x, cos, sin = (token_shares.evened(part, shares) for part in (x, *rotation))
    return constrain(x, "batch", "tokens"), Places(
        (cos, sin), jnp.full(len(x), count) if count % shares else None
    )


class CrossAttention(nnx.Module):
    def __init__(self, config: DenoiserConfig, text_width: int) -> None:
        halves = (config.cross_width,) * 2
        self.image_norm = RMSNorm(config.width, EPSILON)
        self.text_norm = RMSNorm(text_width, EPSILON)
        self.q_proj = Linear(config.width, config.cross_width, out_axis="heads")
        self.kv_proj = Linear(text_width, sum(halves), out_axis="heads", sections=halves)
        self.q_norm_heads = RMSNorm(config.cross_head_dim, EPSILON)
        self.k_norm_heads = RMSNorm(config.cross_head_dim, EPSILON)
        self.out_proj = Linear(config.cross_width, config.width, in_axis="heads")
        self.attention, self.head_dim = Attention(), config.cross_head_dim

    def read(self, context: jax.Array, dtype: DTypeLike) -> KeysValues:
        k, v = in_sections(self.kv_proj, self.text_norm(context).astype(dtype), outputs=2)
        k, v = (constrain(by_head(part, self.head_dim), "batch", None, "heads") for part in (k, v))
        return self.k_norm_heads(k), v

    def __call__(
        self, x: jax.Array, modulation: jax.Array, text: KeysValues, lengths: jax.Array
    ) -> jax.Array:
        scale, gate = jnp.split(modulation, 2, axis=-1)
        q = self.q_norm_heads(by_head(self.q_proj(scaled(self.image_norm(x), 1 + scale)), self.head_dim))
        mixed = self.attention(q, *text, key_value_seq_lengths=lengths)
        return x + scaled(self.out_proj(mixed.reshape(*x.shape[:-1], -1)), jnp.tanh(gate))


class ImageBlock(nnx.Module):
    def __init__(self, config: DenoiserConfig, has_multiplier: bool) -> None:
        self.adaln_modulation_scale = abstract() if has_multiplier else None
        self.attn_norm1, self.attn_norm2 = RMSNorm(config.width, EPSILON), RMSNorm(config.width, EPSILON)
        self.attention = CanterAttention(config.width, config.head_dim, roundable=True)
        self.mlp_norm1, self.mlp_norm2 = RMSNorm(config.width, EPSILON), RMSNorm(config.width, EPSILON)
        self.mlp = MLP(config.width, config.mlp_width)

    def __call__(self, x: jax.Array, modulation: jax.Array, places: Places, gain: ArrayLike) -> jax.Array:
        attention_scale, attention_gate, mlp_scale, mlp_gate = jnp.split(modulation, 4, axis=-1)
        normed = scaled(self.attn_norm1(x), 1 + attention_scale)
        mixed = self.attention(normed, places.rotate, gain=gain, lengths=places.lengths)
        x += scaled(self.attn_norm2(mixed), jnp.tanh(attention_gate))
        changed = self.mlp(scaled(self.mlp_norm1(x), 1 + mlp_scale))
        return x + scaled(self.mlp_norm2(changed), jnp.tanh(mlp_gate))


class DenoiserLayer(nnx.Module):
    """The middle layers attend to the text. So do the two layers next to them, which have multipliers."""

    def __init__(self, config: DenoiserConfig, text_width: int, *, distance_to_middle: int) -> None:
        width, rank, reads_text = config.width, config.modulation_rank, distance_to_middle <= 1
        self.cross_modulation_scale = abstract() if distance_to_middle == 1 else None
        self.cross_delta = ModulationDelta(width, rank, 2 * width) if reads_text else None
        self.cross_attention = CrossAttention(config, text_width) if reads_text else None
        self.dit_delta = ModulationDelta(width, rank, 4 * width)
        self.dit_block = ImageBlock(config, has_multiplier=distance_to_middle == 1)

    def modulations(self, embedding: jax.Array, cross: jax.Array, image: jax.Array) -> tuple[Any, jax.Array]:
        image = self.dit_delta(embedding, image)
        if self.cross_delta is None:
            return None, image
        cross = self.cross_delta(embedding, cross)
        cross_scale, image_scale = self.cross_modulation_scale, self.dit_block.adaln_modulation_scale
        if cross_scale is None or image_scale is None:
            return cross, image
        return cross_scale[...] * cross, image_scale[...] * image

    def __call__(
        self, x: jax.Array, own: tuple[Any, Any], lengths: jax.Array, places: Places, gain: ArrayLike
    ) -> jax.Array:
        """`own` is this layer's part of `Text.keys_values` and of `Time.modulations`."""
        keys_values, (cross, image) = own
        if self.cross_attention is not None:
            x = self.cross_attention(x, cross, keys_values, lengths)
        return constrain(self.dit_block(x, image, places, gain), "batch", "tokens")


# With a jit of their own, layers that are alike are traced once.
@jax.jit
def run_layer(
    layer: DenoiserLayer, x: jax.Array, own: Any, lengths: jax.Array, places: Places, gain: ArrayLike
) -> jax.Array:
    return layer(x, own, lengths, places, gain)
