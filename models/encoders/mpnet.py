"""MPNet: RoBERTa with no token types, and with T5's bias by distance, which all layers share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxq.fields import Fields
from jaxq.models.encoders.bert import (
    BERT,
    BertConfig,
    BertOutput,
    positions_after_padding,
    read_bert_config,
    small_table,
)
from jaxq.models.encoders.encoder import (
    Encoder,
    EncoderFamily,
    TextAttention,
    TextBatch,
    exact_gelu,
    split_heads,
)
from jaxq.models.encoders.t5 import relative_buckets
from jaxq.models.layers.basic import Embedding, LayerNorm, Linear
from jaxq.models.layers.projections import fused_projections
from jaxq.models.layers.stacking import Blocks

# transformers fixes these, whatever the config says.
_BUCKETS, _MAX_DISTANCE, _PAD_TOKEN_ID = 32, 128, 1


class MPNetAttention(nnx.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.q, self.k, self.v, self.o = (Linear(width, width, bias=True) for _ in range(4))
        self.attention, self.heads = TextAttention(), heads

    def __call__(self, x: jax.Array, batch: TextBatch, bias: jax.Array) -> jax.Array:
        q, k, v = (split_heads(y, self.heads) for y in fused_projections(x, self.q, self.k, self.v))
        return self.o(self.attention.within_texts(q, k, v, batch, bias=bias))


class MPNetBlock(nnx.Module):
    def __init__(self, config: BertConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.attention = nnx.Dict(
            attn=MPNetAttention(width, config.num_attention_heads),
            LayerNorm=LayerNorm(width, config.layer_norm_eps),
        )
        self.intermediate = nnx.Dict(dense=Linear(width, inner, bias=True))
        self.output = BertOutput(inner, config)

    def __call__(self, x: jax.Array, batch: TextBatch, bias: jax.Array) -> jax.Array:
        x = self.attention.LayerNorm(self.attention.attn(x, batch, bias) + x)
        return self.output(exact_gelu(self.intermediate.dense(x)), x)


class MPNet(Encoder):
    def __init__(self, config: BertConfig, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config, dtype)
        self.embeddings = nnx.Dict(
            word_embeddings=Embedding(config.vocab_size, config.hidden_size),
            position_embeddings=small_table(config.max_position_embeddings, config.hidden_size),
            LayerNorm=LayerNorm(config.hidden_size, config.layer_norm_eps),
        )
        self.encoder: Any = nnx.Dict(
            layer=Blocks(MPNetBlock(config) for _ in range(config.num_hidden_layers)),
            relative_attention_bias=small_table(_BUCKETS, config.num_attention_heads),
        )

    def states(self, batch: TextBatch) -> jax.Array:
        x = self.embeddings.word_embeddings(batch.ids, jnp.float32)
        x += self.embeddings.position_embeddings(positions_after_padding(batch, _PAD_TOKEN_ID), jnp.float32)
        buckets = relative_buckets(np.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1), _BUCKETS, _MAX_DISTANCE)
        bias = self.encoder.relative_attention_bias(buckets, jnp.float32).T
        return self.encoder.layer.chain(self.embeddings.LayerNorm(x).astype(self.dtype), batch, bias)


def _read_config(fields: Fields) -> BertConfig:
    return read_bert_config(fields.with_values({"pad_token_id": _PAD_TOKEN_ID}))


MPNET = EncoderFamily(
    model_type="mpnet",
    module=MPNet,
    class_name="MPNet",
    read_config=_read_config,
    prefix="mpnet.",
    unused=BERT.unused,
)
