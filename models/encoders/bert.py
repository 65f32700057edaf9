"""The BERT encoder, named as transformers' `BertModel`. RoBERTa differs only in how it numbers positions."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxq.fields import Fields
from jaxq.models.encoders.encoder import (
    Encoder,
    EncoderConfig,
    EncoderFamily,
    TextAttention,
    TextBatch,
    exact_gelu,
    read_sizes,
    split_heads,
)
from jaxq.models.layers.basic import Embedding, LayerNorm, Linear
from jaxq.models.layers.projections import fused_projections
from jaxq.models.layers.stacking import Blocks


@dataclass(frozen=True, kw_only=True)
class BertConfig(EncoderConfig):
    type_vocab_size: int
    layer_norm_eps: float
    pad_token_id: int

    @property
    def first_position(self) -> int:
        return 0 if self.model_type == "bert" else self.pad_token_id + 1

    @property
    def longest_context(self) -> int:
        return self.max_position_embeddings - self.first_position


def small_table(rows: int, width: int) -> Embedding:
    """A table that no recipe rounds: it is small, and its error would be the same in every text."""
    table = Embedding(rows, width)
    table.roundable = False
    return table


def positions_after_padding(batch: TextBatch, pad_token_id: int) -> jax.Array:
    """RoBERTa counts on from its padding token's id, and passes over that token even inside a text."""
    is_word = batch.ids != pad_token_id
    words = jnp.cumsum(is_word, axis=1)
    text_starts = jnp.arange(batch.ids.shape[1]) - batch.positions
    in_earlier_texts = jnp.take_along_axis(words - is_word, text_starts, axis=1)
    return (words - in_earlier_texts) * is_word + pad_token_id


class Embeddings(nnx.Module):
    def __init__(self, config: BertConfig) -> None:
        self.config, width = config, config.hidden_size
        self.word_embeddings = Embedding(config.vocab_size, width)
        self.position_embeddings = small_table(config.max_position_embeddings, width)
        self.token_type_embeddings = small_table(config.type_vocab_size, width)
        self.LayerNorm = LayerNorm(width, config.layer_norm_eps)

    def __call__(self, batch: TextBatch, dtype: DTypeLike) -> jax.Array:
        config, positions = self.config, batch.positions
        if config.first_position:
            positions = positions_after_padding(batch, config.pad_token_id)
        x = self.word_embeddings(batch.ids, jnp.float32)
        x += self.token_type_embeddings(jnp.minimum(batch.types, config.type_vocab_size - 1), jnp.float32)
        x += self.position_embeddings(positions, jnp.float32)
        return self.LayerNorm(x).astype(dtype)


class BertAttention(nnx.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.query, self.key, self.value = (Linear(width, width, bias=True) for _ in range(3))
        self.attention, self.heads = TextAttention(), heads

    def __call__(self, x: jax.Array, batch: TextBatch) -> jax.Array:
        q, k, v = (split_heads(y, self.heads) for y in fused_projections(x, self.query, self.key, self.value))
        return self.attention.within_texts(q, k, v, batch)


class BertOutput(nnx.Module):
    """A sublayer's last projection, with the residual connection and the norm that follow it."""

    def __init__(self, in_features: int, config: BertConfig) -> None:
        self.dense = Linear(in_features, config.hidden_size, bias=True)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def __call__(self, x: jax.Array, residual: jax.Array) -> jax.Array:
        return self.LayerNorm(self.dense(x) + residual)


class BertBlock(nnx.Module):
    def __init__(self, config: BertConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.attention = nnx.Dict(
            {"self": BertAttention(width, config.num_attention_heads), "output": BertOutput(width, config)}
        )
        self.intermediate = nnx.Dict(dense=Linear(width, inner, bias=True))
        self.output = BertOutput(inner, config)

    def __call__(self, x: jax.Array, batch: TextBatch) -> jax.Array:
        x = self.attention.output(self.attention.self(x, batch), x)
        return self.output(exact_gelu(self.intermediate.dense(x)), x)


class Bert(Encoder):
    def __init__(self, config: BertConfig, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config, dtype)
        self.embeddings = Embeddings(config)
        self.encoder = nnx.Dict(layer=Blocks(BertBlock(config) for _ in range(config.num_hidden_layers)))

    def states(self, batch: TextBatch) -> jax.Array:
        return self.encoder.layer.chain(self.embeddings(batch, self.dtype), batch)


def read_bert_config(fields: Fields) -> BertConfig:
    """Absent fields have transformers' defaults."""
    fields.require("hidden_act", "gelu")
    fields.require("position_embedding_type", "absolute")
    fields.require("is_decoder", False)
    config = BertConfig(
        **read_sizes(fields, usual_positions=512),
        type_vocab_size=fields.size("type_vocab_size", 2),
        layer_norm_eps=fields.number("layer_norm_eps", 1e-12),
        pad_token_id=fields.count("pad_token_id", int(fields.text("model_type") != "bert")),
    )
    if config.longest_context < 1:
        raise fields.error(f"pad_token_id is {config.pad_token_id}, which leaves no position for a token")
    return config


BERT = EncoderFamily(
    model_type="bert",
    module=Bert,
    class_name="Bert",
    read_config=read_bert_config,
    prefix="bert.",
    # Buffers that hold only a range or zeros, and the heads of pretraining.
    unused=r"embeddings\.(position|token_type)_ids|(pooler|cls|lm_head)\..*",
    scoring_layers=("pooler.dense", "classifier"),
    # llama.cpp's converter writes RoBERTa under this name too, without its unused first positions.
    gguf_architecture="bert",
    gguf_names={
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "encoder.layer.#.attention.self.query": "blk.#.attn_q",
        "encoder.layer.#.attention.self.key": "blk.#.attn_k",
        "encoder.layer.#.attention.self.value": "blk.#.attn_v",
        "encoder.layer.#.attention.output.dense": "blk.#.attn_output",
        "encoder.layer.#.attention.output.LayerNorm": "blk.#.attn_output_norm",
        "encoder.layer.#.intermediate.dense": "blk.#.ffn_up",
        "encoder.layer.#.output.dense": "blk.#.ffn_down",
        "encoder.layer.#.output.LayerNorm": "blk.#.layer_output_norm",
    },
)
ROBERTA = replace(
    BERT,
    model_type="roberta",
    class_name="Roberta",
    prefix="roberta.",
    scoring_layers=("classifier.dense", "classifier.out_proj"),
    gguf_architecture=None,
)
XLM_ROBERTA = replace(ROBERTA, model_type="xlm-roberta", class_name="XLMRoberta")
