"""EmbeddingGemma: Gemma 3's layers, in which a token also sees those after it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxq.fields import Fields
from jaxq.kernels.fused_attention.rotary import rotate_halves
from jaxq.models.encoders.encoder import (
    Encoder,
    EncoderFamily,
    TextAttention,
    TextBatch,
    read_sizes,
    split_heads,
)
from jaxq.models.encoders.windows import WindowedConfig, read_windows, run_windowed, write_windows
from jaxq.models.language.blocks import GatedMLP
from jaxq.models.language.family import alternating
from jaxq.models.layers.basic import Embedding, Linear, RMSNorm
from jaxq.models.layers.projections import fused_projections
from jaxq.models.layers.rope import Rotation
from jaxq.models.layers.stacking import Blocks

_DEFAULTS = {"sliding_window": 4096, "rope_theta": 1_000_000.0, "rope_local_base_freq": 10_000.0}


@dataclass(frozen=True, kw_only=True)
class EmbeddingGemmaConfig(WindowedConfig):
    num_key_value_heads: int
    rms_norm_eps: float
    query_pre_attn_scalar: float
    use_bidirectional_attention: bool = True


def _norm(width: int, config: EmbeddingGemmaConfig) -> RMSNorm:
    return RMSNorm(width, config.rms_norm_eps, offset=1.0)


class EmbeddingGemmaAttention(nnx.Module):
    def __init__(self, config: EmbeddingGemmaConfig) -> None:
        self.config, width, head_dim = config, config.hidden_size, config.head_dim
        self.q_proj = Linear(width, config.num_attention_heads * head_dim)
        self.k_proj, self.v_proj = (Linear(width, config.num_key_value_heads * head_dim) for _ in range(2))
        self.o_proj = Linear(config.num_attention_heads * head_dim, width)
        self.q_norm, self.k_norm = _norm(head_dim, config), _norm(head_dim, config)
        self.attention = TextAttention()

    def __call__(self, x: jax.Array, batch: TextBatch, turn: Rotation, radius: jax.Array) -> jax.Array:
        projected = fused_projections(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (split_heads(y, y.shape[-1] // self.config.head_dim) for y in projected)
        q, k = rotate_halves(self.q_norm(q), *turn), rotate_halves(self.k_norm(k), *turn)
        scale = self.config.query_pre_attn_scalar**-0.5
        return self.o_proj(self.attention.within_texts(q, k, v, batch, scale=scale, radius=radius))


class EmbeddingGemmaBlock(nnx.Module):
    def __init__(self, config: EmbeddingGemmaConfig) -> None:
        width = config.hidden_size
        self.self_attn = EmbeddingGemmaAttention(config)
        self.mlp = GatedMLP(width, config.intermediate_size, bias=False, gating="gelu")
        self.input_layernorm = _norm(width, config)
        self.post_attention_layernorm = _norm(width, config)
        self.pre_feedforward_layernorm = _norm(width, config)
        self.post_feedforward_layernorm = _norm(width, config)

    def __call__(self, x: jax.Array, batch: TextBatch, turn: Rotation, radius: jax.Array) -> jax.Array:
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), batch, turn, radius))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class EmbeddingGemma(Encoder):
    def __init__(self, config: EmbeddingGemmaConfig, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config, dtype)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = Blocks(EmbeddingGemmaBlock(config) for _ in range(config.num_hidden_layers))
        self.norm = _norm(config.hidden_size, config)

    def states(self, batch: TextBatch) -> jax.Array:
        x = self.embed_tokens(batch.ids, self.dtype) * self.config.hidden_size**0.5
        return self.norm(run_windowed(self.layers, x, batch, self.config))


def _read_config(fields: Fields) -> EmbeddingGemmaConfig:
    fields.require("hidden_activation", "gelu_pytorch_tanh")
    fields.require("attn_logit_softcapping")
    fields.require("attention_bias", False)
    sizes, key_heads = read_sizes(fields, usual_positions=131_072), fields.size("num_key_value_heads", 4)
    if sizes["num_attention_heads"] % key_heads:
        raise fields.error(f"{key_heads} key heads do not divide {sizes['num_attention_heads']} heads")
    usual_types = alternating(sizes["num_hidden_layers"], fields.size("sliding_window_pattern", 6))
    return EmbeddingGemmaConfig(
        **sizes,
        **read_windows(fields.with_defaults(_DEFAULTS), usual_types),
        head_dim=fields.size("head_dim", 256),
        num_key_value_heads=key_heads,
        rms_norm_eps=fields.number("rms_norm_eps", 1e-6),
        query_pre_attn_scalar=fields.number("query_pre_attn_scalar", 256.0),
    )


def _write_config(config: EmbeddingGemmaConfig) -> dict[str, Any]:
    scalar = config.query_pre_attn_scalar  # transformers takes only an integer.
    return write_windows(config) | {"query_pre_attn_scalar": int(scalar) if scalar % 1 == 0 else scalar}


EMBEDDING_GEMMA = EncoderFamily(
    model_type="gemma3_text",
    marker="use_bidirectional_attention",
    module=EmbeddingGemma,
    class_name="Gemma3Text",
    read_config=_read_config,
    write_config=_write_config,
    prefix="model.",
    unused=r"lm_head\..*",
)
