"""The decoder of Llama, Qwen2 and Qwen3: a language model, and the text encoder of image models."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxq.kernels.attention.paged import PagedCache, Sequences, paged_attention
from jaxq.kernels.mesh import constrain
from jaxq.models import rope
from jaxq.models.language.config import DecoderConfig
from jaxq.models.layers import Attention, Embedding, Linear, RMSNorm, fused_projections

Rotation = tuple[jax.Array, jax.Array]


class LayerCache(NamedTuple):
    """One layer's cache, and where in it this step's sequences lie."""

    cache: PagedCache
    sequences: Sequences


class SelfAttention(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        width, self.head_dim = config.hidden_size, config.head_dim
        q_width, kv_width = (
            config.num_attention_heads * self.head_dim,
            config.num_key_value_heads * self.head_dim,
        )
        self.q_proj = Linear(width, q_width, bias=config.qkv_bias, out_axis="heads")
        self.k_proj = Linear(width, kv_width, bias=config.qkv_bias, out_axis="heads")
        self.v_proj = Linear(width, kv_width, bias=config.qkv_bias, out_axis="heads")
        self.o_proj = Linear(q_width, width, bias=config.output_bias, in_axis="heads")
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None
        self.attention = Attention()

    def __call__(
        self, x: jax.Array, rotation: Rotation, past: LayerCache | None
    ) -> tuple[jax.Array, PagedCache | None]:
        q, k, v = self.project(x, rotation)
        if past is None:
            cache, mixed = None, self.attention(q, k, v, is_causal=True)
        else:
            cache = past.cache.write(k, v, past.sequences)
            mixed = paged_attention(q, cache, past.sequences, precision=self.attention.precision)
        return self.o_proj(mixed.reshape(*x.shape[:-1], -1)), cache

    def project(self, x: jax.Array, rotation: Rotation) -> tuple[jax.Array, jax.Array, jax.Array]:
        by_head = (*x.shape[:-1], -1, self.head_dim)
        projected = fused_projections(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (constrain(each.reshape(by_head), "batch", "tokens", "heads") for each in projected)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return rope.rotate_halves(q, *rotation), rope.rotate_halves(k, *rotation), v


class GatedMLP(nnx.Module):
    def __init__(self, width: int, inner: int, *, bias: bool) -> None:
        self.gate_proj = Linear(width, inner, bias=bias, out_axis="mlp")
        self.up_proj = Linear(width, inner, bias=bias, out_axis="mlp")
        self.down_proj = Linear(inner, width, bias=bias, in_axis="mlp")

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = fused_projections(x, self.gate_proj, self.up_proj)
        return self.down_proj(jax.nn.silu(gate) * up)


class Block(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)

    # Blocks are not stacked, since files mix types by layer. With a jit, those alike are traced once.
    @jax.jit
    def __call__(
        self, x: jax.Array, rotation: Rotation, past: LayerCache | None = None
    ) -> tuple[jax.Array, PagedCache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), rotation, past)
        x += attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Trunk(nnx.Module):
    """Everything but the output layer."""

    def __init__(self, config: DecoderConfig, dtype: DTypeLike = jnp.float32) -> None:
        self.config, self.dtype = config, jnp.dtype(dtype)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nnx.List([Block(config) for _ in range(config.num_hidden_layers)])
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """`[batch, tokens]` to the normed hidden states."""
        *_, x = self.block_outputs(self.embed(ids), self.angles(jnp.arange(ids.shape[1])))
        return self.norm(x)

    def embed(self, ids: jax.Array) -> jax.Array:
        return self.embed_tokens(ids, self.dtype)

    def angles(self, positions: jax.Array) -> jax.Array:
        config = self.config
        return positions[..., None] * rope.frequencies(
            config.head_dim, config.rope_theta, config.rope_scaling
        )

    def rotation(self, positions: jax.Array) -> Rotation:
        return rope.rotation(self.angles(positions), self.config.rope_scaling)

    def block_outputs(self, x: jax.Array, angles: jax.Array) -> Iterator[jax.Array]:
        """The hidden states after each block, from embeddings `[batch, tokens, width]`."""
        rotation = rope.rotation(angles, self.config.rope_scaling)
        for block in self.layers:
            x, _ = block(x, rotation)
            yield x


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, dtype: DTypeLike = jnp.float32) -> None:
        self.config = config
        self.model = Trunk(config, dtype)
        head = Linear(config.hidden_size, config.vocab_size, out_axis="vocabulary")
        self.lm_head = None if config.tie_word_embeddings else head

    def __call__(self, ids: jax.Array) -> jax.Array:
        """`[batch, tokens]` to float32 logits `[batch, tokens, vocabulary]`."""
        return self.logits(self.model(ids))

    def logits(self, hidden: jax.Array) -> jax.Array:
        head = self.model.embed_tokens.attend if self.lm_head is None else self.lm_head
        return head(hidden).astype(jnp.float32)
