"""How GGUF describes a decoder: its keys, its tensors' names, and Llama's order of rows."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.checkpoint import Checkpoint, Tensor
from jaxq.formats.files import Fields, brief
from jaxq.formats.gguf.tokenizer import vocabulary_metadata
from jaxq.formats.hf.config import linear_factor, linear_scaling
from jaxq.models import rope
from jaxq.models.language.config import DecoderConfig

ROPE_DIVISORS = "rope_freqs.weight"

# The keys, after the architecture's name, of the config's fields.
CONFIG_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "vocab_size": "vocab_size",
}

_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers.#.input_layernorm": "blk.#.attn_norm",
    "model.layers.#.self_attn.q_proj": "blk.#.attn_q",
    "model.layers.#.self_attn.k_proj": "blk.#.attn_k",
    "model.layers.#.self_attn.v_proj": "blk.#.attn_v",
    "model.layers.#.self_attn.o_proj": "blk.#.attn_output",
    "model.layers.#.self_attn.q_norm": "blk.#.attn_q_norm",
    "model.layers.#.self_attn.k_norm": "blk.#.attn_k_norm",
    "model.layers.#.post_attention_layernorm": "blk.#.ffn_norm",
    "model.layers.#.mlp.gate_proj": "blk.#.ffn_gate",
    "model.layers.#.mlp.up_proj": "blk.#.ffn_up",
    "model.layers.#.mlp.down_proj": "blk.#.ffn_down",
}
_TO_GGUF = {
    f"{ours}.{part}": f"{theirs}.{part}"
    for ours, theirs in _GGUF_NAMES.items()
    for part in ("weight", "bias")
}
_FROM_GGUF = {theirs: ours for ours, theirs in _TO_GGUF.items()}


def translate(name: str, names: Mapping[str, str]) -> str | None:
    """Looks a tensor up in a table that has `#` for the layer's number."""
    layer = re.search(r"[0-9]+", name)
    number = layer[0] if layer else "#"
    found = names.get(name.replace(number, "#", 1))
    return found and found.replace("#", number)


def gguf_name(name: str) -> str:
    return translate(name, _TO_GGUF) or name


def model_name(name: str, file: object) -> str:
    if not (found := translate(name, _FROM_GGUF)):
        raise JaxqError(f"{file}: unused tensor {brief(name)}: Llama, Qwen2 and Qwen3 have no such tensor")
    return found


def is_reordered(name: str, config: DecoderConfig) -> bool:
    """GGUF's `llama` rotates adjacent rows of q and k, where Hugging Face pairs the halves of a head."""
    return config.model_type == "llama" and bool(re.search(r"\.[qk]_proj\.", name))


def reorder_rows(name: str, tensor: Tensor, config: DecoderConfig, *, to_gguf: bool) -> Tensor:
    if not is_reordered(name, config) or tensor.shape[0] % config.head_dim:
        return tensor
    halves = (2, config.head_dim // 2)
    order = (
        np.arange(tensor.shape[0]).reshape(-1, *(halves if to_gguf else halves[::-1])).swapaxes(1, 2).ravel()
    )
    return jax.tree.map(lambda leaf: leaf[order], tensor)


def read_about(metadata: Fields) -> dict[str, str]:
    return {
        key.removeprefix("general."): value
        for key, value in metadata.values.items()
        if key.startswith("general.") and key != "general.architecture" and isinstance(value, str)
    }


def read_rope_scaling(
    metadata: Fields, architecture: str, head_dim: int, context: int
) -> rope.RopeScaling | None:
    """Also refuses the keys that ask for a kind of attention that the decoder lacks."""
    for key in ("attention.value_length", "rope.dimension_count"):
        if (size := metadata.size(f"{architecture}.{key}", head_dim)) != head_dim:
            raise metadata.error(f"{architecture}.{key} {size} is not supported with heads of {head_dim}")
    for key in ("expert_count", "attention.sliding_window"):
        if metadata.count(f"{architecture}.{key}", 0):
            raise metadata.error(f"{architecture}.{key} is not supported")
    scaling = f"{architecture}.rope.scaling."
    factors = (scaling + "factor", f"{architecture}.rope.scale_linear")
    factor = next((metadata.number(key) for key in factors if metadata.values.get(key)), 1.0)
    kind, multiplier = (
        metadata.text(scaling + "type", "linear"),
        metadata.number(scaling + "attn_factor", 1.0),
    )
    if kind == "yarn":
        original = metadata.size(scaling + "original_context_length", context)
        magnitude = metadata.number(scaling + "yarn_attn_factor", None)
        if multiplier != 1:
            magnitude = multiplier * (magnitude or rope.Yarn(factor, original).magnitude)
        fast, slow = (
            metadata.number(scaling + "yarn_beta_fast", 32.0),
            metadata.number(scaling + "yarn_beta_slow", 1.0),
        )
        return rope.Yarn(factor, original, fast, slow, magnitude)
    if kind not in ("none", "linear"):
        raise metadata.error(f"RoPE scaling {brief(kind)} is not supported, only linear and yarn")
    if multiplier != 1:
        raise metadata.error(f"{scaling}attn_factor is supported only with yarn")
    return linear_scaling(factor, head_dim) if kind == "linear" else None


def model_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Every key but `general.file_type`, which depends on the tensors."""
    config = checkpoint.config
    own = {key: getattr(config, field) for field, key in CONFIG_KEYS.items()}
    own |= {"attention.value_length": config.head_dim, "rope.dimension_count": config.head_dim}
    own |= {f"rope.scaling.{key}": value for key, value in _scaling_keys(checkpoint).items()}
    for field in ("rms_norm_eps", "rope_theta"):
        own[CONFIG_KEYS[field]] = float(getattr(config, field))
    return {
        **{f"general.{key}": value for key, value in checkpoint.about.items()},
        "general.architecture": config.model_type,
        "general.quantization_version": 2,
        **{f"{config.model_type}.{key}": value for key, value in own.items()},
        **vocabulary_metadata(checkpoint.vocabulary, config.vocab_size, checkpoint.path),
    }


def rope_divisors(config: DecoderConfig) -> np.ndarray | None:
    """The tensor that stands for a scaling which has no keys."""
    scaling = config.rope_scaling
    if scaling is None or isinstance(scaling, rope.Yarn) or linear_factor(scaling):
        return None
    unscaled = rope.frequencies(config.head_dim, config.rope_theta)
    return scaling.divisors(unscaled, config.rope_theta).astype(np.float32)


def _scaling_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    scaling = checkpoint.config.rope_scaling
    if factor := linear_factor(scaling):
        return {"type": "linear", "factor": factor}
    if not isinstance(scaling, rope.Yarn):
        return {}
    if not scaling.truncate:
        raise JaxqError(f"{checkpoint.path}: GGUF has no key for YaRN without `truncate`; use --format orbax")
    usual = rope.Yarn(scaling.factor, scaling.original_context)
    keys = {
        "type": "yarn",
        "factor": float(scaling.factor),
        "original_context_length": scaling.original_context,
    }
    if scaling.attention_factor is not None:
        keys["attn_factor"] = scaling.magnitude / usual.magnitude
    if (scaling.beta_fast, scaling.beta_slow) != (usual.beta_fast, usual.beta_slow):
        keys |= {"yarn_beta_fast": float(scaling.beta_fast), "yarn_beta_slow": float(scaling.beta_slow)}
        warnings.warn(
            f"run llama.cpp with --yarn-beta-fast {scaling.beta_fast} --yarn-beta-slow {scaling.beta_slow}: "
            "it does not take them from the file",
            JaxqWarning,
            stacklevel=2,
        )
    return keys
