"""Hugging Face's `config.json`, in the styles before and since transformers 5."""

import math
from typing import Any, cast, get_args

import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.files import Fields, brief
from jaxq.models.language.config import Architecture, DecoderConfig
from jaxq.models.rope import Divided, Llama3, RopeScaling, Yarn, frequencies

# Far past any real model. They keep a corrupt config from taking minutes to refuse.
_LIMITS = {"num_hidden_layers": 1024, "head_dim": 16384}


def decoder_config(fields: Fields) -> DecoderConfig:
    """The decoder that a `config.json` describes. Absent fields have transformers' defaults."""
    model_type = architecture(fields, "model_type")
    _refuse_unsupported(fields)
    heads, width = fields.size("num_attention_heads"), fields.size("hidden_size")
    head_dim = fields.size("head_dim", 128 if model_type == "qwen3" else width // heads)
    context = fields.size("max_position_embeddings", 2048 if model_type == "llama" else 32768)
    rope = _rope_fields(fields)
    bias = model_type != "qwen2" and fields.flag("attention_bias")
    config = DecoderConfig(
        model_type=model_type,
        vocab_size=fields.size("vocab_size"),
        hidden_size=width,
        intermediate_size=fields.size("intermediate_size"),
        num_hidden_layers=fields.size("num_hidden_layers"),
        num_attention_heads=heads,
        num_key_value_heads=fields.size("num_key_value_heads", heads),
        head_dim=head_dim,
        max_position_embeddings=context,
        rms_norm_eps=fields.number("rms_norm_eps", 1e-6),
        rope_theta=rope.number("rope_theta", fields.number("rope_theta", 10000.0)),
        rope_scaling=_rope_scaling(rope, context, head_dim),
        tie_word_embeddings=fields.flag("tie_word_embeddings"),
        qkv_bias=bias or model_type == "qwen2",
        output_bias=bias,
        mlp_bias=model_type == "llama" and fields.flag("mlp_bias"),
    )
    return checked(config, fields)


def architecture(fields: Fields, key: str) -> Architecture:
    if (name := fields.text(key)) not in get_args(Architecture):
        raise fields.error(
            f"unknown architecture {brief(name)}: jaxq runs {', '.join(get_args(Architecture))}"
        )
    return cast(Architecture, name)


def checked(config: DecoderConfig, source: Fields) -> DecoderConfig:
    """The config, from any format, unless its sizes cannot make a model."""
    for key, limit in _LIMITS.items():
        if getattr(config, key) > limit:
            raise source.error(f"{key} is {getattr(config, key)}, past the limit of {limit}")
    if config.num_attention_heads % config.num_key_value_heads:
        raise source.error(
            f"{config.num_key_value_heads} key/value heads do not divide {config.num_attention_heads} heads"
        )
    if config.head_dim % 2 or not config.head_dim:
        raise source.error(f"RoPE needs an even head size, not {config.head_dim}")
    if config.rope_theta <= 1:
        raise source.error(f"RoPE's base should be above 1, not {config.rope_theta}")
    return config


def linear_scaling(factor: float, head_dim: int) -> Divided | None:
    return None if factor == 1 else Divided((factor,) * (min(head_dim, _LIMITS["head_dim"]) // 2))


def linear_factor(scaling: RopeScaling | None) -> float | None:
    """The inverse of `linear_scaling`."""
    is_linear = isinstance(scaling, Divided) and min(scaling.factors) == max(scaling.factors) != 1
    return float(cast(Divided, scaling).factors[0]) if is_linear else None


def config_json(config: DecoderConfig, source: str) -> dict[str, Any]:
    """The inverse of `decoder_config`, in the older style, which every reader knows."""
    if config.model_type == "qwen2":
        has_usual_biases = config.qkv_bias and not config.output_bias
    else:
        has_usual_biases = config.qkv_bias == config.output_bias
    if not has_usual_biases or (config.mlp_bias and config.model_type != "llama"):
        raise JaxqError(
            f"{source}: config.json cannot say which of its layers have biases; use --format orbax"
        )
    values = {key: value for key, value in vars(config).items() if key not in ("qkv_bias", "output_bias")}
    return {
        "architectures": [f"{config.model_type.capitalize()}ForCausalLM"],
        **values,
        "hidden_act": "silu",
        "attention_bias": config.output_bias,
        "rope_scaling": _scaling_json(config, source),
    }


def _scaling_json(config: DecoderConfig, source: str) -> dict[str, Any] | None:
    if (scaling := config.rope_scaling) is None:
        return None
    if factor := linear_factor(scaling):
        return {"rope_type": "linear", "factor": factor}
    if isinstance(scaling, Divided):
        # GGUF keeps only the divisors. Every Llama 3 derives them from an original context of 8192.
        divisors, scaling = scaling.factors, Llama3(max(scaling.factors), 8192)
        derived = scaling.divisors(frequencies(config.head_dim, config.rope_theta), config.rope_theta)
        if not np.allclose(derived, divisors, rtol=1e-5, atol=0):
            raise JaxqError(f"{source}: config.json has no form for its RoPE scaling; use --format orbax")
    values = {key: value for key, value in vars(scaling).items() if value is not None}
    values["original_max_position_embeddings"] = values.pop("original_context")
    return {"rope_type": "yarn" if isinstance(scaling, Yarn) else "llama3", **values}


def _refuse_unsupported(fields: Fields) -> None:
    if (activation := fields.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise fields.error(f"hidden_act {brief(activation)} is not supported, only 'silu'")
    for key in ("rope_interleaved", "rope_traditional"):
        if fields.flag(key):
            raise fields.error(f"{key} is not supported")
    if "layer_types" in fields:
        if others := set(fields.items("layer_types", str)) - {"full_attention"}:
            raise fields.error(f"layer_types {brief(min(others))} is not supported, only 'full_attention'")
    elif (
        fields.flag("use_sliding_window")
        and fields.values.get("sliding_window", 4096) is not None
        and fields.count("max_window_layers", 28) < fields.size("num_hidden_layers")
    ):
        raise fields.error("use_sliding_window is not supported: jaxq attends to the whole context")
    for part in (fields, _rope_fields(fields)):
        if part.number("partial_rotary_factor", 1.0) != 1:
            raise part.error("partial_rotary_factor is not supported: jaxq rotates the whole head")


def _rope_fields(fields: Fields) -> Fields:
    """Users add a `rope_scaling` by hand, as model cards tell them to, to configs of either style."""
    parameters = fields.child("rope_parameters", {})
    if not (scaling := fields.child("rope_scaling", {})).values:
        return parameters
    return Fields({"rope_theta": parameters.values.get("rope_theta"), **scaling.values}, scaling.where)


def _rope_scaling(rope: Fields, context: int, head_dim: int) -> RopeScaling | None:
    original = rope.size("original_max_position_embeddings", context)
    kind = rope.text("rope_type", rope.text("type", None))
    if kind is None and "factor" in rope:
        raise rope.error("it has a factor but no rope_type; add linear, llama3 or yarn")
    match "default" if kind is None else kind.strip().lower():
        case "default":
            return None
        case "linear":
            return linear_scaling(rope.number("factor"), head_dim)
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            if low >= high:
                raise rope.error(f"low_freq_factor {low} should be below high_freq_factor {high}")
            return Llama3(rope.number("factor"), original, low, high)
        case "yarn":
            factor = rope.number("factor", context / original)
            return Yarn(
                factor,
                original,
                beta_fast=rope.number("beta_fast", 32.0),
                beta_slow=rope.number("beta_slow", 1.0),
                attention_factor=rope.number("attention_factor", _mscale_ratio(rope, factor)),
                truncate=rope.flag("truncate", True),
            )
        case other:
            raise rope.error(f"RoPE scaling {brief(other)} is not supported, only linear, llama3 and yarn")


def _mscale_ratio(rope: Fields, factor: float) -> float | None:
    if not (rope.values.get("mscale") and rope.values.get("mscale_all_dim")):
        return None
    growth = 0.1 * math.log(max(factor, 1))
    return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
