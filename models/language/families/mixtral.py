"""Mixtral: Mistral with experts."""

from jaxq.fields import Fields
from jaxq.models.language import experts
from jaxq.models.language.blocks import Block, SelfAttention
from jaxq.models.language.experts import MoeConfig, SparseMLP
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


class MixtralTrunk(Trunk):
    config: MoeConfig

    def make_block(self, layer: int) -> Block:
        return Block(self.config, SelfAttention(self.config, layer), SparseMLP(self.config))


def _read_config(fields: Fields) -> Settings:
    llama.require_silu(fields)
    window = {"sliding_window": fields.size("sliding_window", None)}
    return window | experts.read_experts(fields, width_key="intermediate_size")


def _write_config(config: MoeConfig) -> Settings:
    return {
        "hidden_act": "silu",
        "sliding_window": config.sliding_window,
        "num_local_experts": config.num_experts,
        "num_experts_per_tok": config.num_experts_per_tok,
    }


MIXTRAL = Family(
    model_type="mixtral",
    config=MoeConfig,
    trunk=MixtralTrunk,
    hf=HuggingFaceForm(
        class_name="MixtralForCausalLM",
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
        },
        read=_read_config,
        write=_write_config,
        mlx_names={".mlp.experts.": ".block_sparse_moe.switch_mlp.", ".mlp.": ".block_sparse_moe."},
        transformers_names={
            ".mlp.": ".block_sparse_moe.",
            ".gate_proj.": ".w1.",
            ".down_proj.": ".w2.",
            ".up_proj.": ".w3.",
        },
        other_names={".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."},
    ),
    gguf=GgufForm(
        architecture="llama",
        markers=("expert_count",),
        names={
            **llama.GGUF_NAMES,
            **experts.gguf_expert_names(),
            "model.layers.#.mlp.gate": "blk.#.ffn_gate_inp",
        },
        # Early files have a tensor for each expert.
        other_names={
            f"blk.#.ffn_{part}.#": f"model.layers.#.mlp.experts.#.{part}_proj"
            for part in ("gate", "up", "down")
        },
        conversions=llama.GGUF_CONVERSIONS,
        read=lambda keys: read_gguf_window(keys) | experts.read_gguf_experts(keys),
        write=lambda config: write_gguf_window(config) | experts.write_gguf_experts(config),
        optional_tensors=True,
        ignored_by_llama_cpp=SLIDING_WINDOW_KEYS,
    ),
)
