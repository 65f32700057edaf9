"""Qwen2 and Qwen2.5, with biases on q, k and v; and Qwen3, as in Bonsai, with norms on q and k."""

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.models.language.blocks import Block, SelfAttention
from jaxq.models.language.config import FULL_ATTENTION, SLIDING_ATTENTION, DecoderConfig
from jaxq.models.language.families.llama import GGUF_NAMES, require_silu
from jaxq.models.language.family import Family, GgufForm, HuggingFaceForm, Settings, read_layer_types
from jaxq.models.language.trunk import Trunk

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


class Qwen3Trunk(Trunk):
    def make_block(self, layer: int) -> Block:
        return Block(self.config, SelfAttention(self.config, layer, qk_norm=self.make_norm))


def _read_window(fields: Fields) -> Settings:
    """The window applies from `max_window_layers` on, and only with `use_sliding_window`."""
    window = fields.size("sliding_window", None) if fields.flag("use_sliding_window") else None
    first = fields.count("max_window_layers", 28)
    layer_types = read_layer_types(fields) or tuple(
        SLIDING_ATTENTION if window and layer >= first else FULL_ATTENTION
        for layer in range(fields.size("num_hidden_layers"))
    )
    return {"sliding_window": window, "layer_types": layer_types} if SLIDING_ATTENTION in layer_types else {}


def _read_qwen2(fields: Fields) -> Settings:
    require_silu(fields)
    return {"qkv_bias": True, **_read_window(fields)}


def _read_qwen3(fields: Fields) -> Settings:
    require_silu(fields)
    bias = fields.flag("attention_bias")
    return {"qkv_bias": bias, "output_bias": bias, **_read_window(fields)}


def _write_config(config: DecoderConfig) -> Settings:
    settings = {"hidden_act": "silu", "attention_bias": config.output_bias}
    if config.sliding_window is None:
        return settings
    window = {"sliding_window": config.sliding_window, "layer_types": list(config.layer_types)}
    return {**settings, **window, "use_sliding_window": True}


def _write_gguf(config: DecoderConfig) -> Settings:
    if config.sliding_window:
        raise JaxqError("GGUF has no key for Qwen's sliding window; use --format orbax")
    return {}


QWEN2 = Family(
    model_type="qwen2",
    hf=HuggingFaceForm(
        class_name="Qwen2ForCausalLM", defaults=_DEFAULTS, read=_read_qwen2, write=_write_config
    ),
    gguf=GgufForm(
        architecture="qwen2", names=GGUF_NAMES, read=lambda keys: {"qkv_bias": True}, write=_write_gguf
    ),
)

QWEN3 = Family(
    model_type="qwen3",
    trunk=Qwen3Trunk,
    hf=HuggingFaceForm(
        class_name="Qwen3ForCausalLM",
        defaults={**_DEFAULTS, "head_dim": 128},
        read=_read_qwen3,
        write=_write_config,
    ),
    gguf=GgufForm(architecture="qwen3", names=GGUF_NAMES, write=_write_gguf),
)
