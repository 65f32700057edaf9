"""Phi-3 and Phi-4: Llama with fused projections, and often with LongRoPE on part of each head."""

from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from jaxq.fields import Fields
from jaxq.models.language.blocks import Block, SelfAttention, Source
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.families import llama
from jaxq.models.language.family import (
    SLIDING_WINDOW_KEYS,
    Family,
    GgufForm,
    HuggingFaceForm,
    Settings,
    read_gguf_window,
    write_gguf_window,
)
from jaxq.models.language.trunk import Trunk
from jaxq.models.layers.basic import Linear
from jaxq.models.layers.projections import Layer, in_sections, residual_projection


class Phi3Attention(SelfAttention):
    def add_projections(self, config: DecoderConfig, widths: tuple[int, int, int]) -> None:
        self.widths = widths
        self.qkv_proj = Linear(config.hidden_size, sum(widths), out_axis="heads", sections=widths)

    def project(self, x: jax.Array, norm: Layer | None) -> Sequence[jax.Array]:
        return in_sections(self.qkv_proj, x, outputs=self.widths, norm=norm)

    def sources(self, norm: Source) -> dict[str, Source]:
        values = Source("self_attn.qkv_proj", sum(self.widths[:2]) + self.value_channels())
        return {"self_attn.qkv_proj": norm, "self_attn.o_proj": values}


class Phi3MLP(nnx.Module):
    def __init__(self, width: int, inner: int) -> None:
        self.inner = inner
        self.gate_up_proj = Linear(width, 2 * inner, out_axis="mlp", sections=(inner, inner))
        self.down_proj = Linear(inner, width, in_axis="mlp")

    def __call__(self, x: jax.Array, norm: Layer, residual: jax.Array) -> jax.Array:
        gate, up = in_sections(self.gate_up_proj, x, outputs=2, norm=norm)
        return residual_projection(jax.nn.silu(gate) * up, self.down_proj, residual)

    def sources(self, norm: Source) -> dict[str, Source]:
        up = Source("mlp.gate_up_proj", self.inner + np.arange(self.inner))
        return {"mlp.gate_up_proj": norm, "mlp.down_proj": up}


class Phi3Trunk(Trunk):
    def make_block(self, layer: int) -> Block:
        config = self.config
        return Block(
            config, Phi3Attention(config, layer), Phi3MLP(config.hidden_size, config.intermediate_size)
        )


def _read_config(fields: Fields) -> Settings:
    llama.require_silu(fields)
    return {"sliding_window": fields.size("sliding_window", None)}


def _write_config(config: DecoderConfig) -> Settings:
    # The vocabulary may give a padding token. transformers' default may lie outside it.
    return {"hidden_act": "silu", "sliding_window": config.sliding_window, "pad_token_id": None}


PHI3 = Family(
    model_type="phi3",
    trunk=Phi3Trunk,
    hf=HuggingFaceForm(
        class_name="Phi3ForCausalLM",
        defaults={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        read=_read_config,
        write=_write_config,
        partial_rotary=True,
        rope_aliases={"su": "longrope", "yarn": "longrope"},
    ),
    gguf=GgufForm(
        architecture="phi3",
        names={
            **{ours: theirs for ours, theirs in llama.GGUF_NAMES.items() if not ours.endswith("up_proj")},
            "model.layers.#.mlp.gate_up_proj": "blk.#.ffn_up",
        },
        read=read_gguf_window,
        write=write_gguf_window,
        partial_rotary=True,
        ignored_by_llama_cpp=SLIDING_WINDOW_KEYS,
    ),
)
