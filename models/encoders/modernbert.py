"""ModernBERT: norms before each sublayer, RoPE, a gated MLP, and windows in two layers of every three."""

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
    exact_gelu,
    read_sizes,
    split_heads,
)
from jaxq.models.encoders.windows import WindowedConfig, read_windows, run_windowed, write_windows
from jaxq.models.language.config import FULL_ATTENTION, SLIDING_ATTENTION
from jaxq.models.layers.basic import Embedding, Linear, standardize
from jaxq.models.layers.rope import Rotation
from jaxq.models.layers.stacking import Blocks
from jaxq.models.parameters import abstract

_ACTIVATIONS = {"gelu": exact_gelu, "silu": jax.nn.silu}
_OTHER_KEYS = {
    "local_attention": "sliding_window",
    "global_rope_theta": "rope_theta",
    "local_rope_theta": "rope_local_base_freq",
}
_DEFAULTS = {"sliding_window": 128, "rope_theta": 160_000.0, "rope_local_base_freq": 10_000.0}


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(WindowedConfig):
    norm_eps: float
    hidden_activation: str


class BiaslessLayerNorm(nnx.Module):
    def __init__(self, config: ModernBertConfig) -> None:
        self.weight, self.epsilon = abstract(config.hidden_size), config.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return (standardize(x, self.epsilon) * self.weight[...]).astype(x.dtype)


class ModernBertBlock(nnx.Module):
    def __init__(self, config: ModernBertConfig, is_first: bool) -> None:
        self.config, width, inner = config, config.hidden_size, config.intermediate_size
        # The embeddings' norm serves the first block.
        self.attn_norm = None if is_first else BiaslessLayerNorm(config)
        self.attn = nnx.Dict(Wqkv=Linear(width, 3 * width), Wo=Linear(width, width))
        self.mlp_norm = BiaslessLayerNorm(config)
        self.mlp = nnx.Dict(Wi=Linear(width, 2 * inner), Wo=Linear(inner, width))
        self.attention = TextAttention()

    def __call__(self, x: jax.Array, batch: TextBatch, turn: Rotation, radius: jax.Array) -> jax.Array:
        projected = self.attn.Wqkv(x if self.attn_norm is None else self.attn_norm(x))
        q, k, v = (split_heads(y, self.config.num_attention_heads) for y in jnp.split(projected, 3, axis=-1))
        q, k = rotate_halves(q, *turn), rotate_halves(k, *turn)
        x += self.attn.Wo(self.attention.within_texts(q, k, v, batch, radius=radius))
        gate, up = jnp.split(self.mlp.Wi(self.mlp_norm(x)), 2, axis=-1)
        return x + self.mlp.Wo(_ACTIVATIONS[self.config.hidden_activation](gate) * up)


class ModernBert(Encoder):
    def __init__(self, config: ModernBertConfig, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config, dtype)
        self.embeddings = nnx.Dict(
            tok_embeddings=Embedding(config.vocab_size, config.hidden_size), norm=BiaslessLayerNorm(config)
        )
        self.layers = Blocks(ModernBertBlock(config, layer == 0) for layer in range(config.num_hidden_layers))
        self.final_norm = BiaslessLayerNorm(config)

    def states(self, batch: TextBatch) -> jax.Array:
        x = self.embeddings.norm(self.embeddings.tok_embeddings(batch.ids, self.dtype))
        return self.final_norm(run_windowed(self.layers, x, batch, self.config))


def _read_config(fields: Fields) -> ModernBertConfig:
    for key in ("attention_bias", "mlp_bias", "norm_bias"):
        fields.require(key, False)
    fields.require("hidden_activation", *_ACTIVATIONS)
    sizes, period = read_sizes(fields, usual_positions=8192), fields.size("global_attn_every_n_layers", 3)
    layers = range(sizes["num_hidden_layers"])
    usual_types = tuple(SLIDING_ATTENTION if layer % period else FULL_ATTENTION for layer in layers)
    return ModernBertConfig(
        **sizes,
        **read_windows(fields.with_defaults(_DEFAULTS), usual_types),
        head_dim=sizes["hidden_size"] // sizes["num_attention_heads"],
        norm_eps=fields.number("norm_eps", 1e-5),
        hidden_activation=fields.text("hidden_activation", "gelu"),
    )


def _write_config(config: ModernBertConfig) -> dict[str, Any]:
    stored = {ours: theirs for theirs, ours in _OTHER_KEYS.items()}
    # transformers' default for the padding token may lie outside the vocabulary.
    return {stored.get(key, key): value for key, value in write_windows(config).items()} | {
        "pad_token_id": None
    }


MODERNBERT = EncoderFamily(
    model_type="modernbert",
    module=ModernBert,
    class_name="ModernBert",
    read_config=_read_config,
    write_config=_write_config,
    other_keys=_OTHER_KEYS,
    prefix="model.",
    unused=r"(head|decoder)\..*",
)
