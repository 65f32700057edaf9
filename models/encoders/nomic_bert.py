"""nomic-bert: BERT with RoPE, a gated MLP and no biases, named as its publisher stores it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxq.fields import Fields
from jaxq.kernels.fused_attention.rotary import rotate_halves
from jaxq.models.encoders.bert import BERT, small_table
from jaxq.models.encoders.encoder import (
    Encoder,
    EncoderConfig,
    EncoderFamily,
    TextAttention,
    TextBatch,
    read_sizes,
    split_heads,
)
from jaxq.models.layers.basic import Embedding, LayerNorm, Linear
from jaxq.models.layers.projections import fused_projections
from jaxq.models.layers.rope import Rotation, frequencies, rotation
from jaxq.models.layers.stacking import Blocks

# Settings of the publisher's own code, with the values that its embedding models have.
_FIXED = {
    "activation_function": "swiglu",
    "causal": False,
    "prenorm": False,
    "parallel_block": False,
    "use_rms_norm": False,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "moe_every_n_layers": 0,
}


@dataclass(frozen=True, kw_only=True)
class NomicBertConfig(EncoderConfig):
    type_vocab_size: int
    layer_norm_eps: float
    rope_theta: float


class NomicBertBlock(nnx.Module):
    def __init__(self, config: NomicBertConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.attn = nnx.Dict(Wqkv=Linear(width, 3 * width), out_proj=Linear(width, width))
        self.mlp = nnx.Dict(fc11=Linear(width, inner), fc12=Linear(width, inner), fc2=Linear(inner, width))
        self.norm1, self.norm2 = (LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.attention, self.heads = TextAttention(), config.num_attention_heads

    def __call__(self, x: jax.Array, batch: TextBatch, turn: Rotation) -> jax.Array:
        q, k, v = (split_heads(y, self.heads) for y in jnp.split(self.attn.Wqkv(x), 3, axis=-1))
        mixed = self.attention.within_texts(rotate_halves(q, *turn), rotate_halves(k, *turn), v, batch)
        x = self.norm1(x + self.attn.out_proj(mixed))
        up, gate = fused_projections(x, self.mlp.fc11, self.mlp.fc12)
        return self.norm2(x + self.mlp.fc2(up * jax.nn.silu(gate)))


class NomicBert(Encoder):
    def __init__(self, config: NomicBertConfig, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config, dtype)
        self.embeddings = nnx.Dict(
            word_embeddings=Embedding(config.vocab_size, config.hidden_size),
            token_type_embeddings=small_table(config.type_vocab_size, config.hidden_size),
        )
        self.emb_ln = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.encoder = nnx.Dict(
            layers=Blocks(NomicBertBlock(config) for _ in range(config.num_hidden_layers))
        )

    def states(self, batch: TextBatch) -> jax.Array:
        x = self.embeddings.word_embeddings(batch.ids, jnp.float32)
        x += self.embeddings.token_type_embeddings(batch.types, jnp.float32)
        head_dim = self.config.hidden_size // self.config.num_attention_heads
        turn = rotation(batch.positions[..., None] * frequencies(head_dim, self.config.rope_theta))
        return self.encoder.layers.chain(self.emb_ln(x).astype(self.dtype), batch, turn)


def _read_config(fields: Fields) -> NomicBertConfig:
    """The context is the one that it was trained for. Dynamic scaling begins only beyond that."""
    for key, value in _FIXED.items():
        fields.require(key, value)
    fields.require("hidden_act", "silu")
    rope = fields.child("rope_parameters", {})
    rope.require("rope_type", "default", "dynamic")
    return NomicBertConfig(
        **read_sizes(fields, usual_positions=2048),
        type_vocab_size=fields.size("type_vocab_size", 2),
        layer_norm_eps=fields.number("layer_norm_eps", 1e-12),
        rope_theta=rope.number("rope_theta", fields.number("rope_theta", 1000.0)),
    )


NOMIC_BERT = EncoderFamily(
    model_type="nomic_bert",
    module=NomicBert,
    class_name="NomicBert",
    read_config=_read_config,
    other_keys={
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "max_trained_positions": "max_position_embeddings",
        "layer_norm_epsilon": "layer_norm_eps",
        "rotary_emb_base": "rope_theta",
    },
    prefix="bert.",
    unused=BERT.unused,
    gguf_architecture="nomic-bert",
    gguf_names={
        "embeddings.word_embeddings": "token_embd",
        "embeddings.token_type_embeddings": "token_types",
        "emb_ln": "token_embd_norm",
        "encoder.layers.#.attn.Wqkv": "blk.#.attn_qkv",
        "encoder.layers.#.attn.out_proj": "blk.#.attn_output",
        "encoder.layers.#.norm1": "blk.#.attn_output_norm",
        "encoder.layers.#.mlp.fc11": "blk.#.ffn_up",
        "encoder.layers.#.mlp.fc12": "blk.#.ffn_gate",
        "encoder.layers.#.mlp.fc2": "blk.#.ffn_down",
        "encoder.layers.#.norm2": "blk.#.layer_output_norm",
    },
)
