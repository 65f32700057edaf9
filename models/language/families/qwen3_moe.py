"""Qwen3 with experts, such as Qwen3-30B-A3B and Qwen3-Coder."""

from dataclasses import dataclass

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.models.language import experts
from jaxq.models.language.blocks import Block, SelfAttention
from jaxq.models.language.experts import MoeConfig, SparseMLP
from jaxq.models.language.families import llama
from jaxq.models.language.family import Family, GgufForm, HuggingFaceForm, Settings
from jaxq.models.language.trunk import Trunk

MLX_NAMES = {".mlp.experts.": ".mlp.switch_mlp."}
GGUF_NAMES = {
    **llama.GGUF_NAMES,
    **experts.gguf_expert_names(),
    "model.layers.#.mlp.gate": "blk.#.ffn_gate_inp",
}


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(MoeConfig):
    mlp_only_layers: tuple[int, ...] = ()


class Qwen3MoeTrunk(Trunk):
    config: Qwen3MoeConfig

    def make_block(self, layer: int) -> Block:
        mlp = None if layer in self.config.mlp_only_layers else SparseMLP(self.config)
        return Block(self.config, SelfAttention(self.config, layer, qk_norm=self.make_norm), mlp)


def _read_config(fields: Fields) -> Settings:
    llama.require_silu(fields)
    bias, step = fields.flag("attention_bias"), fields.size("decoder_sparse_step", 1)
    listed = fields.items("mlp_only_layers", int, [])
    layers = range(fields.size("num_hidden_layers"))
    return experts.read_experts(fields) | {
        "norm_topk_prob": fields.flag("norm_topk_prob"),
        "mlp_only_layers": tuple(layer for layer in layers if layer in listed or (layer + 1) % step),
        "sliding_window": fields.size("sliding_window", None) if fields.flag("use_sliding_window") else None,
        "qkv_bias": bias,
        "output_bias": bias,
    }


def _write_config(config: Qwen3MoeConfig) -> Settings:
    same = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob", "sliding_window")
    return {key: getattr(config, key) for key in same} | {
        "hidden_act": "silu",
        "attention_bias": config.output_bias,
        "use_sliding_window": config.sliding_window is not None,
        "mlp_only_layers": list(config.mlp_only_layers),
        "decoder_sparse_step": 1,
    }


def _write_gguf(config: Qwen3MoeConfig) -> Settings:
    if config.sliding_window or config.mlp_only_layers or not config.norm_topk_prob:
        raise JaxqError(
            "GGUF's qwen3moe has no sliding window and no dense layers, and always has norm_topk_prob; "
            "use --format orbax"
        )
    return experts.write_gguf_experts(config)


QWEN3_MOE = Family(
    model_type="qwen3_moe",
    config=Qwen3MoeConfig,
    trunk=Qwen3MoeTrunk,
    hf=HuggingFaceForm(
        class_name="Qwen3MoeForCausalLM",
        defaults={
            "max_position_embeddings": 32768,
            "intermediate_size": 6144,
            "num_key_value_heads": 4,
            "sliding_window": 4096,
        },
        read=_read_config,
        write=_write_config,
        mlx_names=MLX_NAMES,
    ),
    gguf=GgufForm(
        architecture="qwen3moe", names=GGUF_NAMES, read=experts.read_gguf_experts, write=_write_gguf
    ),
)
