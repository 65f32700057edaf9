"""The sizes and options of a Llama, Qwen2 or Qwen3 decoder, named as in Hugging Face's `config.json`."""

from dataclasses import dataclass
from typing import Literal

from jaxq.models.rope import RopeScaling

Architecture = Literal["llama", "qwen2", "qwen3"]


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    model_type: Architecture
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    @property
    def qk_norm(self) -> bool:
        return self.model_type == "qwen3"
