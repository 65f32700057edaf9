"""gpt-oss: experts with a clamped gate, attention sinks, and a window in every other layer."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.models.language import experts
from jaxq.models.language.blocks import Block, SelfAttention, Source
from jaxq.models.language.experts import Experts, MoeConfig
from jaxq.models.language.families import llama
from jaxq.models.language.family import (
    Family,
    GgufForm,
    HuggingFaceForm,
    Settings,
    alternating,
    read_gguf_window,
    read_layer_types,
    write_gguf_window,
)
from jaxq.models.language.trunk import Trunk
from jaxq.models.layers.projections import Layer
from jaxq.models.layers.rope import Yarn

_ALPHA, _LIMIT = 1.702, 7.0
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(MoeConfig):
    swiglu_alpha: float = _ALPHA
    swiglu_limit: float = _LIMIT


@dataclass(frozen=True)
class ClampedSwiglu:
    alpha: float
    limit: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)


class GptOssMLP(nnx.Module):
    def __init__(self, config: GptOssConfig) -> None:
        self.config, self.router = config, experts.router(config, bias=True)
        self.experts = Experts(config, ClampedSwiglu(config.swiglu_alpha, config.swiglu_limit), bias=True)

    def __call__(self, x: jax.Array, norm: Layer, residual: jax.Array) -> jax.Array:
        x = norm(x)
        return residual + self.experts(x, *experts.route(self.router(x), self.config))

    def sources(self, norm: Source) -> dict[str, Source]:
        return {}


class GptOssTrunk(Trunk):
    config: GptOssConfig

    def make_block(self, layer: int) -> Block:
        return Block(self.config, SelfAttention(self.config, layer, sinks=True), GptOssMLP(self.config))


def _read_config(fields: Fields) -> Settings:
    bias = fields.flag("attention_bias", True)
    return experts.read_experts(fields, width_key="intermediate_size") | {
        "sliding_window": fields.size("sliding_window", None),
        "layer_types": read_layer_types(fields) or alternating(fields.size("num_hidden_layers"), 2),
        "swiglu_alpha": fields.number("swiglu_alpha", _ALPHA),
        "swiglu_limit": fields.number("swiglu_limit", _LIMIT),
        "qkv_bias": bias,
        "output_bias": bias,
    }


def _write_config(config: GptOssConfig) -> Settings:
    same = ("num_experts_per_tok", "sliding_window", "swiglu_alpha", "swiglu_limit")
    return {key: getattr(config, key) for key in same} | {
        "num_local_experts": config.num_experts,
        "layer_types": list(config.layer_types),
        "attention_bias": config.output_bias,
        "rope_parameters": {"rope_theta": config.rope_theta},  # Or an unscaled RoPE would get YaRN.
    }


def _implied_gguf_keys(keys: Fields) -> Settings:
    """The published files are older than `yarn_truncate`, and Ollama's give the factor but not its type."""
    kind = "yarn" if "rope.scaling.factor" in keys else "none"
    return {"rope.scaling.yarn_truncate": False, "rope.scaling.type": kind}


def _read_gguf(keys: Fields) -> Settings:
    keys.require("rope.freq_base_swa", keys.number("rope.freq_base", 10000.0))
    return read_gguf_window(keys, period=2) | experts.read_gguf_experts(keys)


def _write_gguf(config: GptOssConfig) -> Settings:
    if (config.swiglu_alpha, config.swiglu_limit) != (_ALPHA, _LIMIT):
        raise JaxqError("GGUF has no key for its swiglu_alpha or swiglu_limit; use --format orbax")
    keys = write_gguf_window(config) | experts.write_gguf_experts(config)
    if isinstance(config.rope_scaling, Yarn):
        keys["rope.scaling.yarn_truncate"] = config.rope_scaling.truncate
    return keys


GPT_OSS = Family(
    model_type="gpt_oss",
    config=GptOssConfig,
    trunk=GptOssTrunk,
    hf=HuggingFaceForm(
        class_name="GptOssForCausalLM",
        defaults={
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_parameters": _YARN,
            "rope_theta": 150000.0,
            "sliding_window": 128,
        },
        read=_read_config,
        write=_write_config,
        fused_experts=True,
        interleaved_experts=True,
    ),
    gguf=GgufForm(
        architecture="gpt-oss",
        names={
            **llama.GGUF_NAMES,
            **experts.gguf_expert_names(),
            "model.layers.#.mlp.router": "blk.#.ffn_gate_inp",
            "model.layers.#.post_attention_layernorm": "blk.#.post_attention_norm",
            "model.layers.#.self_attn.sinks": "blk.#.attn_sinks.weight",
        },
        other_names={  # Ollama's, like the alias.
            "blk.#.attn_out": "model.layers.#.self_attn.o_proj",
            "blk.#.attn_sinks": "model.layers.#.self_attn.sinks",
            "blk.#.ffn_norm": "model.layers.#.post_attention_layernorm",
        },
        aliases=("gptoss",),
        pre_tokenizer="gpt-4o",
        implied=_implied_gguf_keys,
        read=_read_gguf,
        write=_write_gguf,
        optional_tensors=True,
    ),
)
