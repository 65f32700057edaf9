"""Gemma 3: norms before and after each sublayer, and sliding windows with a RoPE of their own."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxq.fields import Fields
from jaxq.models.language.blocks import Block, Context, GatedMLP, SelfAttention, Source
from jaxq.models.language.cache import LayerCache
from jaxq.models.language.config import FULL_ATTENTION, SLIDING_ATTENTION, DecoderConfig
from jaxq.models.language.families import llama
from jaxq.models.language.family import (
    Conversion,
    Family,
    GgufForm,
    HuggingFaceForm,
    Settings,
    alternating,
    period_of,
    read_gguf_window,
    read_layer_types,
    shifted_norm,
    write_gguf_window,
)
from jaxq.models.language.trunk import Trunk
from jaxq.models.layers.basic import RMSNorm
from jaxq.models.layers.rope import Rope

_PERIOD = 6
_LAYERS_OF_27B = 62
_LAYERS_FROM_4B = (34, 48, _LAYERS_OF_27B)


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(DecoderConfig):
    rope_local_base_freq: float
    query_pre_attn_scalar: float

    def rope(self, layer_type: str = FULL_ATTENTION) -> Rope:
        if layer_type == SLIDING_ATTENTION:
            return Rope(self.head_dim, self.rope_local_base_freq)
        return super().rope()


class SandwichBlock(Block):
    """Each sublayer's output is normed too, before it joins the residual stream."""

    def __init__(
        self, config: DecoderConfig, self_attn: SelfAttention, inner: int, norm_offset: float
    ) -> None:
        self.width = config.hidden_size
        self.self_attn = self_attn
        self.mlp = GatedMLP(self.width, inner, bias=False, gating="gelu")
        self.input_layernorm = RMSNorm(self.width, config.rms_norm_eps, norm_offset)
        self.post_attention_layernorm = RMSNorm(self.width, config.rms_norm_eps, norm_offset)
        self.pre_feedforward_layernorm = RMSNorm(self.width, config.rms_norm_eps, norm_offset)
        self.post_feedforward_layernorm = RMSNorm(self.width, config.rms_norm_eps, norm_offset)

    def __call__(
        self, x: jax.Array, context: Context, cache: LayerCache | None = None
    ) -> tuple[jax.Array, Any]:
        attended, state = self.self_attn(x, context, cache, norm=self.input_layernorm)
        x += self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.feed_forward(x)), state

    def feed_forward(self, x: jax.Array) -> jax.Array:
        return self.mlp(x, norm=self.pre_feedforward_layernorm)

    def sources(self) -> dict[str, Source]:
        attention = self.self_attn.sources(self.norm_source("input_layernorm"))
        return attention | self.mlp.sources(self.norm_source("pre_feedforward_layernorm"))

    def streams(self) -> dict[str, str]:
        return {}


class Gemma3Trunk(Trunk):
    config: Gemma3Config

    def make_block(self, layer: int) -> Block:
        config = self.config
        attention = SelfAttention(config, layer, self.make_norm, scale=config.query_pre_attn_scalar**-0.5)
        return SandwichBlock(config, attention, config.intermediate_size, norm_offset=1.0)

    def make_norm(self, width: int) -> RMSNorm:
        return RMSNorm(width, self.config.rms_norm_eps, offset=1.0)

    def embed(self, ids: jax.Array) -> jax.Array:
        return super().embed(ids) * math.sqrt(self.config.hidden_size)


def read_gemma_config(fields: Fields) -> Settings:
    """What Gemma 3 and 4 share."""
    fields.require("hidden_activation", "gelu_pytorch_tanh")
    fields.require("attn_logit_softcapping")
    fields.require("use_bidirectional_attention", False, "vision")
    by_layer_type = fields.child("rope_parameters" if "rope_parameters" in fields else "rope_scaling", {})
    local = by_layer_type.child(SLIDING_ATTENTION, {})
    local.require("rope_type", "default")
    local.require("partial_rotary_factor", 1)
    period, bias = fields.size("sliding_window_pattern", _PERIOD), fields.flag("attention_bias")
    return {
        "sliding_window": fields.size("sliding_window", None),
        "layer_types": read_layer_types(fields) or alternating(fields.size("num_hidden_layers"), period),
        "rope_local_base_freq": local.number("rope_theta", fields.number("rope_local_base_freq", 1e4)),
        "final_logit_softcapping": fields.number("final_logit_softcapping", None),
        "qkv_bias": bias,
        "output_bias": bias,
    }


def _read_config(fields: Fields) -> Settings:
    return read_gemma_config(fields) | {
        "query_pre_attn_scalar": fields.number("query_pre_attn_scalar", 256.0)
    }


def _write_config(config: Gemma3Config) -> Settings:
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": config.output_bias,
        "sliding_window": config.sliding_window,
        "layer_types": list(config.layer_types),
        "sliding_window_pattern": period_of(config),  # mlx-lm reads this, and not `layer_types`.
        "rope_local_base_freq": config.rope_local_base_freq,
        "query_pre_attn_scalar": round(config.query_pre_attn_scalar),
        "final_logit_softcapping": config.final_logit_softcapping,
    }


def _scalar_in_gguf(layers: int, width: int, heads: int, head_dim: int) -> float:
    """GGUF has no key for `query_pre_attn_scalar`. llama.cpp takes `head_dim`, but in the 27B model."""
    return float(width // heads if layers == _LAYERS_OF_27B else head_dim)


def read_gemma_gguf(keys: Fields) -> Settings:
    """What Gemma 3 and 4 share."""
    settings = read_gguf_window(keys, _PERIOD)
    return settings | {
        "layer_types": settings["layer_types"] or (FULL_ATTENTION,) * keys.size("block_count"),
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 1e4),
        "final_logit_softcapping": keys.number("final_logit_softcapping", None),
    }


def write_gemma_gguf(config: Any) -> Settings:
    keys = write_gguf_window(config) | {"rope.freq_base_swa": config.rope_local_base_freq}
    if config.final_logit_softcapping:
        keys["final_logit_softcapping"] = config.final_logit_softcapping
    return keys


def _implied_gguf_keys(keys: Fields) -> Settings:
    """Ollama's files leave out what the published models have in common, and rename RoPE's bases."""
    implied: Settings = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": keys.number("rope.global.freq_base", 1e6),
        "rope.freq_base_swa": keys.number("rope.local.freq_base", 1e4),
    }
    # Every size but 1B scales its RoPE, and was published with a vision tower.
    is_large = "vision.block_count" in keys or keys.size("block_count") in _LAYERS_FROM_4B
    return implied | ({"rope.scaling.factor": 8.0} if is_large and _is_ollamas(keys) else {})


def _read_gguf(keys: Fields) -> Settings:
    keys.accept("rope.global.freq_base", "rope.local.freq_base")
    layers, width, heads = map(keys.size, ("block_count", "embedding_length", "attention.head_count"))
    scalar = _scalar_in_gguf(layers, width, heads, keys.size("attention.key_length", width // heads))
    settings = read_gemma_gguf(keys) | {"query_pre_attn_scalar": scalar}
    # Ollama's hold Gemma 2's cap, which Ollama itself does not apply.
    return settings | ({"final_logit_softcapping": None} if _is_ollamas(keys) else {})


def _is_ollamas(keys: Fields) -> bool:
    """Whether the converter that made Ollama's own Gemma 3 files wrote it."""
    return "rope.global.freq_base" in keys or "vision.block_count" in keys


def _write_query_norm(weight: np.ndarray, config: Gemma3Config) -> np.ndarray:
    """Any other attention scale than the one that GGUF implies goes into the queries' gain."""
    sizes = config.num_hidden_layers, config.hidden_size, config.num_attention_heads, config.head_dim
    ratio = _scalar_in_gguf(*sizes) / config.query_pre_attn_scalar
    return shifted_norm().write(weight, config) * np.float32(math.sqrt(ratio))


GGUF_NAMES = llama.GGUF_NAMES | {
    "model.layers.#.post_attention_layernorm": "blk.#.post_attention_norm",
    "model.layers.#.pre_feedforward_layernorm": "blk.#.ffn_norm",
    "model.layers.#.post_feedforward_layernorm": "blk.#.post_ffw_norm",
}

# Published configs leave most of these out.
DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}

GEMMA3 = Family(
    model_type="gemma3_text",
    config=Gemma3Config,
    trunk=Gemma3Trunk,
    hf=HuggingFaceForm(
        class_name="Gemma3ForCausalLM",
        aliases=("gemma3",),
        defaults=DEFAULTS,
        read=_read_config,
        write=_write_config,
    ),
    gguf=GgufForm(
        architecture="gemma3",
        names=GGUF_NAMES,
        conversions={
            "*.q_norm.weight": Conversion(shifted_norm().read, _write_query_norm),
            "*norm.weight": shifted_norm(),
        },
        implied=_implied_gguf_keys,
        read=_read_gguf,
        write=write_gemma_gguf,
    ),
)
