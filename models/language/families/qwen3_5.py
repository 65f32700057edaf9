"""Qwen3.5, 3.6 and 3.8, dense and with experts: Gated DeltaNet in most layers, else gated attention.

The model comes first, then its `config.json`, then its GGUF. In text, all three sections of the published
M-RoPE have the same position, which makes it plain RoPE.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.kernels.weights.rows import permute_columns, take_rows
from jaxq.models.language import experts
from jaxq.models.language.blocks import Block, Context, GatedMLP, SelfAttention
from jaxq.models.language.cache import LayerCache
from jaxq.models.language.config import FULL_ATTENTION
from jaxq.models.language.delta_net import DeltaNetSizes, GatedDeltaNet
from jaxq.models.language.experts import MoeConfig, SparseMLP
from jaxq.models.language.families import llama, qwen3_moe, qwen_vl
from jaxq.models.language.family import (
    UNCHANGED,
    Conversion,
    Family,
    GgufForm,
    HuggingFaceForm,
    Settings,
    alternating,
    gguf_layers,
    period_of,
    read_gguf_flags,
    read_layer_types,
    shifted_norm,
)
from jaxq.models.language.multi_token_head import MultiTokenHead
from jaxq.models.language.trunk import Trunk
from jaxq.models.layers.basic import Linear, RMSNorm
from jaxq.models.layers.projections import Layer

LINEAR_ATTENTION = "linear_attention"


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(MoeConfig):
    linear_num_key_heads: int
    linear_key_head_dim: int
    linear_num_value_heads: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    shared_expert_intermediate_size: int = 0

    @property
    def delta_net(self) -> DeltaNetSizes:
        return DeltaNetSizes(
            key_heads=self.linear_num_key_heads,
            key_dim=self.linear_key_head_dim,
            value_heads=self.linear_num_value_heads,
            value_dim=self.linear_value_head_dim,
            conv_width=self.linear_conv_kernel_dim,
        )

    def check(self) -> None:
        super().check()
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys:
            raise JaxqError(f"{keys} linear key heads do not divide {values} value heads")


class GatedAttention(SelfAttention):
    """`q_proj` gives each head a query and then a gate for its output."""

    def add_projections(self, config: Any, widths: tuple[int, int, int]) -> None:
        queries, keys, values = widths
        super().add_projections(config, (2 * queries, keys, values))

    def attend_to_input(
        self, x: jax.Array, norm: Layer | None, context: Context, cache: LayerCache | None
    ) -> tuple[jax.Array, Any]:
        q, k, v = self.project(x, norm)
        q, gate = jnp.split(q.reshape(*x.shape[:-1], self.heads, -1), 2, axis=-1)
        mixed, state = self.mix(q, self.split_heads(k), self.split_heads(v), context, cache)
        return mixed * jax.nn.sigmoid(gate), state


class SharedExpertMLP(SparseMLP):
    """Every token also goes through one more expert, behind a gate of its own."""

    def __init__(self, config: Qwen35Config) -> None:
        super().__init__(config)
        self.shared_expert = GatedMLP(config.hidden_size, config.shared_expert_intermediate_size, bias=False)
        self.shared_expert_gate = Linear(config.hidden_size, 1, roundable=False)

    def mixture(self, x: jax.Array) -> jax.Array:
        return super().mixture(x) + jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)


class HybridBlock(Block):
    def __init__(self, config: Qwen35Config, layer: int, make_norm: Callable[[int], RMSNorm]) -> None:
        self.width, self.is_linear = config.hidden_size, config.layer_type(layer) == LINEAR_ATTENTION
        self.input_layernorm, self.post_attention_layernorm = make_norm(self.width), make_norm(self.width)
        if self.is_linear:
            self.linear_attn = GatedDeltaNet(self.width, config.delta_net, config.rms_norm_eps)
        else:
            self.self_attn = GatedAttention(config, layer, qk_norm=make_norm)
        if config.num_experts:
            self.mlp = SharedExpertMLP(config)
        else:
            self.mlp = GatedMLP(self.width, config.intermediate_size, bias=False)

    @property
    def mixer(self) -> Any:
        return self.linear_attn if self.is_linear else self.self_attn

    def streams(self) -> dict[str, str]:
        return super().streams() | {"linear_attn.out_proj": "input_layernorm"}


class Qwen35Trunk(Trunk):
    config: Qwen35Config

    def make_block(self, layer: int) -> Block:
        return HybridBlock(self.config, layer, self.make_norm)

    def make_norm(self, width: int) -> RMSNorm:
        return _norm(self.config, width)


def _norm(config: Qwen35Config, width: int) -> RMSNorm:
    return RMSNorm(width, config.rms_norm_eps, offset=1.0)


def _multi_token_head(config: Qwen35Config) -> MultiTokenHead:
    attending, make_norm = dataclasses.replace(config, layer_types=()), partial(_norm, config)
    return MultiTokenHead(HybridBlock(attending, 0, make_norm), make_norm)


# config.json.

_DELTA_NET_DEFAULTS = {
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_EXPERT_KEYS = (
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
MROPE_SECTION = (11, 11, 10)
# GGUF and mlx-lm store a norm's whole gain. DeltaNet's own norm has no offset in any format.
_NORMS = {
    "*.linear_attn.norm.weight": UNCHANGED,
    "*norm.weight": shifted_norm(),
    "*.pre_fc_norm_*": shifted_norm(),
}


def _read_config(fields: Fields) -> Settings:
    llama.require_silu(fields)
    fields.require("attn_output_gate", True)
    fields.require("output_gate_type", "swish", "silu")
    layers, interval = fields.size("num_hidden_layers"), fields.size("full_attention_interval", 4)
    listed, bias = read_layer_types(fields, FULL_ATTENTION, LINEAR_ATTENTION), fields.flag("attention_bias")
    share = fields.child("rope_parameters", {}).number("partial_rotary_factor", None)
    pairs = int(fields.size("head_dim") * (share or fields.number("partial_rotary_factor", 1.0))) // 2
    return {key: fields.size(key, default) for key, default in _DELTA_NET_DEFAULTS.items()} | {
        **qwen_vl.mrope_settings(qwen_vl.stated_sections(fields), pairs, True, MROPE_SECTION),
        "layer_types": listed or alternating(layers, interval, LINEAR_ATTENTION),
        "qkv_bias": bias,
        "output_bias": bias,
    }


def _read_moe_config(fields: Fields) -> Settings:
    shared = {"shared_expert_intermediate_size": fields.size("shared_expert_intermediate_size", 512)}
    return _read_config(fields) | experts.read_experts(fields) | shared


def _write_config(config: Qwen35Config) -> Settings:
    keys = [*_DELTA_NET_DEFAULTS, *(_EXPERT_KEYS if config.num_experts else ())]
    return {key: getattr(config, key) for key in keys} | {
        "hidden_act": "silu",
        "attention_bias": config.output_bias,
        "layer_types": list(config.layer_types),
        "full_attention_interval": period_of(config),  # mlx-lm reads this, and not `layer_types`.
        "rope_parameters": {
            "rope_theta": config.rope_theta,
            "partial_rotary_factor": config.rope().dim / config.head_dim,
            **qwen_vl.mrope_json(config),
        },
    }


def _mlx_conversions(shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Conversion]:
    """mlx-lm's converter shifts the norms. As it does itself, its files are told by their convolutions."""
    is_mlx = any(name.endswith("conv1d.weight") and shape[-1] == 1 for name, shape in shapes.items())
    return _NORMS if is_mlx else {}


# GGUF. It borrows Mamba's keys for DeltaNet's sizes, and has the value heads in another order.


def _read_gguf(keys: Fields) -> Settings:
    keys.require("ssm.v_head_reordered", True)
    pairs = keys.size("rope.dimension_count", keys.size("attention.key_length", 2)) // 2
    layers, value_heads = gguf_layers(keys), keys.size("ssm.time_step_rank")
    value_width = keys.size("ssm.inner_size")
    if value_width % value_heads:
        raise keys.error(
            f"{keys.prefix}ssm.inner_size {value_width} does not divide into {value_heads} heads"
        )
    layer_types = alternating(layers, keys.size("full_attention_interval", 4), LINEAR_ATTENTION)
    if "attention.recurrent_layers" in keys:
        flags = read_gguf_flags(keys, "attention.recurrent_layers")[:layers]
        layer_types = tuple(LINEAR_ATTENTION if flag else FULL_ATTENTION for flag in flags)
    return {
        **qwen_vl.mrope_settings(qwen_vl.stated_gguf_sections(keys), pairs, True, MROPE_SECTION),
        "layer_types": layer_types,
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_width // value_heads,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
    }


def _read_moe_gguf(keys: Fields) -> Settings:
    shared = {"shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length")}
    return _read_gguf(keys) | experts.read_gguf_experts(keys) | shared


def _write_gguf(config: Qwen35Config) -> Settings:
    sizes = config.delta_net
    mrope = qwen_vl.mrope_settings(config.mrope_section, config.rope().dim // 2, True, MROPE_SECTION)
    keys = {
        "attention.recurrent_layers": [layer_type == LINEAR_ATTENTION for layer_type in config.layer_types],
        # llama.cpp requires M-RoPE's sections: time, height, width and a spare one.
        "rope.dimension_sections": [*mrope["mrope_section"], 0],
        "ssm.group_count": sizes.key_heads,
        "ssm.state_size": sizes.key_dim,
        "ssm.time_step_rank": sizes.value_heads,
        "ssm.inner_size": sizes.sections[2],
        "ssm.conv_kernel": sizes.conv_width,
    }
    if not config.num_experts:
        return keys
    shared = {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size}
    return keys | experts.write_gguf_experts(config) | shared


def _value_order(size: int, config: Qwen35Config, to_gguf: bool) -> np.ndarray:
    """Hugging Face keeps the value heads of a key head together. GGUF has the first of each, then the second.

    An axis of this `size` has an element for each value head, or else it ends in the heads' channels.
    """
    sizes = config.delta_net
    start = 0 if size == sizes.value_heads else size - sizes.value_heads * sizes.value_dim
    per_key = sizes.value_heads // sizes.key_heads
    stored_axes = (sizes.key_heads, per_key) if to_gguf else (per_key, sizes.key_heads)
    moved = np.arange(start, size).reshape(*stored_axes, -1).swapaxes(0, 1)
    return np.concatenate([np.arange(start), moved.ravel()])


def _move_rows(tensor: Any, config: Qwen35Config, to_gguf: bool = False) -> Any:
    return take_rows(tensor, _value_order(tensor.shape[0], config, to_gguf))


def _move_columns(tensor: Any, config: Qwen35Config, to_gguf: bool = False) -> Any:
    return permute_columns(tensor, _value_order(tensor.shape[1], config, to_gguf))


def _read_decay(rates: np.ndarray, config: Qwen35Config) -> np.ndarray:
    """GGUF stores `-exp(A_log)`."""
    with np.errstate(invalid="ignore", divide="ignore"):  # The reader refuses what is not finite.
        return np.log(-_move_rows(rates, config))


def _write_decay(a_log: np.ndarray, config: Qwen35Config) -> np.ndarray:
    return -np.exp(np.float32(_move_rows(a_log, config, to_gguf=True)))


_GGUF = GgufForm(
    architecture="qwen35",
    names={
        **qwen3_moe.GGUF_NAMES,
        "model.layers.#.post_attention_layernorm": "blk.#.post_attention_norm",
        "model.layers.#.linear_attn.in_proj_qkv": "blk.#.attn_qkv",
        "model.layers.#.linear_attn.in_proj_z": "blk.#.attn_gate",
        "model.layers.#.linear_attn.in_proj_qkv_z": "blk.#.attn_qkv_gate",
        "model.layers.#.linear_attn.in_proj_b": "blk.#.ssm_beta",
        "model.layers.#.linear_attn.in_proj_a": "blk.#.ssm_alpha",
        "model.layers.#.linear_attn.in_proj_b_a": "blk.#.ssm_beta_alpha",
        "model.layers.#.linear_attn.conv1d": "blk.#.ssm_conv1d",
        "model.layers.#.linear_attn.A_log": "blk.#.ssm_a",
        "model.layers.#.linear_attn.dt_bias": "blk.#.ssm_dt.bias",
        "model.layers.#.linear_attn.norm": "blk.#.ssm_norm",
        "model.layers.#.linear_attn.out_proj": "blk.#.ssm_out",
        "model.layers.#.mlp.shared_expert.gate_proj": "blk.#.ffn_gate_shexp",
        "model.layers.#.mlp.shared_expert.up_proj": "blk.#.ffn_up_shexp",
        "model.layers.#.mlp.shared_expert.down_proj": "blk.#.ffn_down_shexp",
        "model.layers.#.mlp.shared_expert_gate": "blk.#.ffn_gate_inp_shexp",
    },
    other_names={"blk.#.ssm_dt": "model.layers.#.linear_attn.dt_bias"},  # Ollama's.
    conversions={
        **_NORMS,
        "*.A_log": Conversion(_read_decay, _write_decay),
        "*.out_proj.weight": Conversion(
            _move_columns,
            partial(_move_columns, to_gguf=True),
            unless_rotated="prism.hadamard.gdn_v_grouped",
            moves_columns=True,
        ),
        "*.linear_attn.*": Conversion(_move_rows, partial(_move_rows, to_gguf=True)),
    },
    read=_read_gguf,
    write=_write_gguf,
    partial_rotary=True,
)

_HF = HuggingFaceForm(
    class_name="Qwen3_5ForCausalLM",
    aliases=("qwen3_5", "prism_hadamard_qwen35"),
    multimodal_type="qwen3_5",
    defaults={
        "head_dim": 256,
        "intermediate_size": 12288,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    },
    read=_read_config,
    write=_write_config,
    partial_rotary=True,
    conversions=_mlx_conversions,
    mlx_names=qwen3_moe.MLX_NAMES,
)

QWEN3_5 = Family(
    model_type="qwen3_5_text",
    config=Qwen35Config,
    trunk=Qwen35Trunk,
    hf=_HF,
    gguf=_GGUF,
    multi_token_head=_multi_token_head,
)

QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    hf=dataclasses.replace(
        _HF,
        class_name="Qwen3_5MoeForCausalLM",
        aliases=("qwen3_5_moe",),
        multimodal_type="qwen3_5_moe",
        read=_read_moe_config,
    ),
    gguf=dataclasses.replace(_GGUF, architecture="qwen35moe", read=_read_moe_gguf),
)
