"""Gemma 4: Gemma 3's blocks, with wider heads in the global (full attention) layers, and normed values.

Some sizes add to that. The 26B runs experts beside its dense MLP. The large ones use a global layer's keys
as its values. In the small E models each layer has an embedding of its own, and the last layers have no keys
or values, but read an earlier layer's. The model comes first, then its `config.json`, then its GGUF.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.kernels.fused_attention.rotary import rotate_halves
from jaxq.models.language import experts
from jaxq.models.language.blocks import Block, Context, SelfAttention, Source
from jaxq.models.language.cache import CacheSpec, LayerCache
from jaxq.models.language.config import FULL_ATTENTION, LIMITS, SLIDING_ATTENTION
from jaxq.models.language.experts import Experts, MoeConfig
from jaxq.models.language.families import gemma3
from jaxq.models.language.families.gemma3 import SandwichBlock
from jaxq.models.language.family import Family, GgufForm, HuggingFaceForm, Settings
from jaxq.models.language.trunk import InputEmbeddings, Trunk
from jaxq.models.layers.basic import Embedding, Linear, RMSNorm
from jaxq.models.layers.projections import Layer, fused_projections
from jaxq.models.layers.rope import Proportional, Rope
from jaxq.models.parameters import abstract

# A picture's tokens take this token's embeddings for each layer.
_PADDING_ID = 0


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(MoeConfig):
    """`head_dim` and `num_key_value_heads` are those of the sliding layers."""

    rope_local_base_freq: float
    global_head_dim: int
    num_global_key_value_heads: int
    attention_k_eq_v: bool = False  # Whether global layers do without `v_proj`.
    hidden_size_per_layer_input: int = 0  # The width of each layer's own embedding.
    num_kv_shared_layers: int = 0  # So many last layers read another's keys and values.
    use_double_wide_mlp: bool = False  # In those layers.

    def kv_shape(self, layer: int) -> tuple[int, int]:
        if self.layer_type(layer) == FULL_ATTENTION:
            return self.num_global_key_value_heads, self.global_head_dim
        return super().kv_shape(layer)

    def mlp_width(self, layer: int) -> int:
        is_wide = self.use_double_wide_mlp and layer >= self.layers_with_kv
        return self.intermediate_size * (2 if is_wide else 1)

    def rope(self, layer_type: str = FULL_ATTENTION) -> Rope:
        if layer_type == SLIDING_ATTENTION:
            return Rope(self.head_dim, self.rope_local_base_freq)
        return Rope(self.global_head_dim, self.rope_theta, self.rope_scaling)

    @property
    def layers_with_kv(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def lends_kv(self, layer: int) -> bool:
        """The layers without keys and values read those of the last layer of their type that has them."""
        if not self.num_kv_shared_layers or layer >= self.layers_with_kv:
            return False
        return self.layer_type(layer) not in self.layer_types[layer + 1 : self.layers_with_kv]

    def check(self) -> None:
        super().check()
        heads, kv_heads = self.num_attention_heads, self.num_global_key_value_heads
        if heads % kv_heads:
            raise JaxqError(f"num_global_key_value_heads {kv_heads} does not divide {heads} heads")
        if self.global_head_dim > (limit := LIMITS["head_dim"]):
            raise JaxqError(f"global_head_dim is {self.global_head_dim}, past the limit of {limit}")
        if set(self.layer_types[: max(self.layers_with_kv, 0)]) != set(self.layer_types):
            raise JaxqError(
                f"num_kv_shared_layers {self.num_kv_shared_layers} leaves some layers no keys to read"
            )


class HandedOn(NamedTuple):
    """What the blocks of an E model pass along in their `Context`."""

    layer: jax.Array  # An array, so that blocks that are alike share a trace.
    layer_inputs: jax.Array | None  # [batch, tokens, layers, width]
    lent: dict[str, Any]  # By layer type, what `SelfAttention.attend` reads.


class Gemma4Attention(SelfAttention):
    def __init__(self, config: Gemma4Config, layer: int) -> None:
        self.has_kv, self.epsilon = layer < config.layers_with_kv, config.rms_norm_eps
        super().__init__(config, layer, qk_norm=lambda width: RMSNorm(width, self.epsilon), scale=1.0)
        self.has_v_proj = self.has_kv and not (config.attention_k_eq_v and self.layer_type == FULL_ATTENTION)
        if not self.has_v_proj:
            del self.v_proj
        if not self.has_kv:
            del self.k_proj, self.k_norm

    @property
    def cache_spec(self) -> CacheSpec:
        return super().cache_spec if self.has_kv else None

    def attend_to_input(
        self, x: jax.Array, norm: Layer | None, context: Context, cache: LayerCache | None
    ) -> tuple[jax.Array, Any]:
        if not self.has_kv:
            return self._attend_to_lent(x, norm, context), None
        q, k, v = map(self.split_heads, self.project(x, norm))
        return self.mix(q, k, _normalized(v, self.epsilon), context, cache)

    def project(self, x: jax.Array, norm: Layer | None) -> Sequence[jax.Array]:
        if self.has_v_proj:
            return super().project(x, norm)
        q, k = fused_projections(x, self.q_proj, self.k_proj, norm=norm)
        return q, k, k  # The values are the keys, before their norm and RoPE.

    def _attend_to_lent(self, x: jax.Array, norm: Layer | None, context: Context) -> jax.Array:
        assert self.q_norm is not None
        [q] = fused_projections(x, self.q_proj, norm=norm)
        q = rotate_halves(self.q_norm(self.split_heads(q)), *context.rotations[self.layer_type])
        return self.attend(q, context.shared_kv.lent[self.layer_type], context)

    def sources(self, norm: Source) -> dict[str, Source]:
        """The values are normed, so `o_proj` has no source."""
        return {f"self_attn.{name}": norm for name in ("q_proj", "k_proj", "v_proj") if hasattr(self, name)}


class Router(nnx.Module):
    """It norms and scales its input, and scales each chosen expert's weight."""

    def __init__(self, config: Gemma4Config) -> None:
        self.config, self.proj = config, experts.router(config)
        self.scale, self.per_expert_scale = abstract(config.hidden_size), abstract(config.num_experts)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = self.scale[...].astype(x.dtype) * x.shape[-1] ** -0.5
        logits = self.proj(_normalized(x, self.config.rms_norm_eps) * scale)
        chosen, weights = experts.route(logits, self.config)
        return chosen, weights * self.per_expert_scale[...][chosen]


class Gemma4Block(SandwichBlock):
    def __init__(self, config: Gemma4Config, layer: int) -> None:
        super().__init__(config, Gemma4Attention(config, layer), config.mlp_width(layer), norm_offset=0.0)
        self.has_experts, self.lends_kv = bool(config.num_experts), config.lends_kv(layer)
        self.input_width, epsilon = config.hidden_size_per_layer_input, config.rms_norm_eps
        self.layer_scalar = abstract(1)
        if self.has_experts:
            self.router, self.experts = Router(config), Experts(config, _geglu)
            self.post_feedforward_layernorm_1 = RMSNorm(self.width, epsilon)
            self.pre_feedforward_layernorm_2 = RMSNorm(self.width, epsilon)
            self.post_feedforward_layernorm_2 = RMSNorm(self.width, epsilon)
        if self.input_width:
            self.per_layer_input_gate = Linear(self.width, self.input_width)
            self.per_layer_projection = Linear(self.input_width, self.width)
            self.post_per_layer_input_norm = RMSNorm(self.width, epsilon)

    def __call__(
        self, x: jax.Array, context: Context, cache: LayerCache | None = None
    ) -> tuple[jax.Array, Any]:
        x, state = super().__call__(x, context, cache)
        if self.input_width:
            layer, layer_inputs, _ = context.shared_kv
            gated = _geglu(self.per_layer_input_gate(x), layer_inputs[:, :, layer])
            x += self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return x * self.layer_scalar[...].astype(x.dtype), state

    def feed_forward(self, x: jax.Array) -> jax.Array:
        dense = super().feed_forward(x)
        if not self.has_experts:
            return dense
        sparse = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x))
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(sparse)

    def next_context(self, context: Context, state: Any, cache: LayerCache | None) -> Context:
        if context.shared_kv is None:
            return context
        layer, layer_inputs, lent = context.shared_kv
        if self.lends_kv:
            keys_and_values = cache._replace(state=state) if cache else state
            lent = {**lent, self.self_attn.layer_type: keys_and_values}
        return context._replace(shared_kv=HandedOn(layer + 1, layer_inputs, lent))


class Gemma4Trunk(Trunk):
    config: Gemma4Config

    def __init__(self, config: Gemma4Config, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config, dtype)
        if width := config.hidden_size_per_layer_input:
            self.embed_tokens_per_layer = Embedding(config.vocab_size, config.num_hidden_layers * width)
            self.per_layer_model_projection = Linear(config.hidden_size, config.num_hidden_layers * width)
            self.per_layer_projection_norm = self.make_norm(width)

    def make_block(self, layer: int) -> Block:
        return Gemma4Block(self.config, layer)

    @property
    def can_be_staged(self) -> bool:
        return not (self.config.hidden_size_per_layer_input or self.config.num_kv_shared_layers)

    def embed(self, ids: jax.Array) -> jax.Array:
        return super().embed(ids) * math.sqrt(self.config.hidden_size)

    def begin(
        self, ids: jax.Array, positions: jax.Array | None = None, given: InputEmbeddings | None = None
    ) -> tuple[jax.Array, Context]:
        x, context = super().begin(ids, positions, given)
        if self.can_be_staged:
            return x, context
        if given is not None:
            ids = jnp.where(given.is_given, _PADDING_ID, ids)
        layer_inputs = self._layer_inputs(ids, x) if self.config.hidden_size_per_layer_input else None
        return x, context._replace(shared_kv=HandedOn(jnp.int32(0), layer_inputs, {}))

    def _layer_inputs(self, ids: jax.Array, x: jax.Array) -> jax.Array:
        """Each layer's own input: an embedding of the token, plus a projection of the main one, `x`."""
        width = self.config.hidden_size_per_layer_input
        by_layer = (*ids.shape, -1, width)
        looked_up = self.embed_tokens_per_layer(ids, self.dtype).reshape(by_layer) * math.sqrt(width)
        projected = self.per_layer_model_projection(x).reshape(by_layer) * x.shape[-1] ** -0.5
        return (self.per_layer_projection_norm(projected) + looked_up) * math.sqrt(0.5)


def _geglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.gelu(gate) * up


def _normalized(x: jax.Array, epsilon: float) -> jax.Array:
    """An RMS norm without a gain."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)).astype(x.dtype)


def _unused(config: Gemma4Config) -> list[str]:
    """Published checkpoints keep key and value weights in the layers that read another's."""
    layers = range(config.layers_with_kv, config.num_hidden_layers)
    return [f"model.layers.{layer}.self_attn.[kv]_*" for layer in layers]


# config.json.


def _read_config(fields: Fields) -> Settings:
    settings = gemma3.read_gemma_config(fields)
    settings["layer_types"] = (*settings["layer_types"][:-1], FULL_ATTENTION)  # As transformers forces it.
    is_unified = "unified" in fields.text("model_type")  # Those have no embeddings for each layer.
    input_width = fields.count("hidden_size_per_layer_input", 0 if is_unified else 256)
    if input_width:
        fields.require("vocab_size_per_layer_input", fields.size("vocab_size"))
    if fields.flag("enable_moe_block"):
        width_key = fields.first_of("expert_intermediate_size", "moe_intermediate_size")
        settings |= experts.read_experts(fields, width_key, chosen_key="top_k_experts")
    kv_heads, head_dim = _global_heads(fields, settings["layer_types"])
    return settings | {
        "global_head_dim": head_dim,
        "num_global_key_value_heads": kv_heads,
        "attention_k_eq_v": fields.flag("attention_k_eq_v"),
        "hidden_size_per_layer_input": input_width,
        "num_kv_shared_layers": fields.count("num_kv_shared_layers", 0),
        "use_double_wide_mlp": fields.flag("use_double_wide_mlp"),
    }


def _global_heads(fields: Fields, layer_types: tuple[str, ...]) -> tuple[int, int]:
    """The global layers' number of key/value heads, and their size.

    Published configs have keys for these. Newer ones list each layer that differs, in `per_layer_config`.
    """
    kv_heads, head_dim = fields.size("num_key_value_heads"), fields.size("head_dim")
    if "per_layer_config" not in fields:
        if fields.flag("attention_k_eq_v"):
            kv_heads = fields.size("num_global_key_value_heads", kv_heads)
        return kv_heads, fields.size("global_head_dim", 512)
    listed = fields.child("per_layer_config")
    padded_numbers = {key.lstrip("0") or "0": key for key in listed.values}
    shapes = {SLIDING_ATTENTION: (kv_heads, head_dim)}
    for layer, layer_type in enumerate(layer_types):
        own = listed.child(padded_numbers.get(str(layer), str(layer)), {})
        shape = own.size("num_key_value_heads", kv_heads), own.size("head_dim", head_dim)
        if own.unread() or shape != shapes.setdefault(layer_type, shape):
            raise own.error("only the global layers may differ, all alike, and only in their heads")
    return shapes[FULL_ATTENTION]


def _write_config(config: Gemma4Config) -> Settings:
    same = (
        "sliding_window",
        "final_logit_softcapping",
        "global_head_dim",
        "num_global_key_value_heads",
        "attention_k_eq_v",
        "hidden_size_per_layer_input",
        "num_kv_shared_layers",
        "use_double_wide_mlp",
    )
    scaling = config.rope_scaling
    share = scaling.share if isinstance(scaling, Proportional) else 1.0
    full = {"rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": config.rope_theta}
    sliding = {"rope_type": "default", "rope_theta": config.rope_local_base_freq}
    return {key: getattr(config, key) for key in same} | {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": config.output_bias,
        "layer_types": list(config.layer_types),
        "rope_parameters": {FULL_ATTENTION: full, SLIDING_ATTENTION: sliding},
        "vocab_size_per_layer_input": config.vocab_size,
        "use_bidirectional_attention": None if config.hidden_size_per_layer_input else "vision",
        "enable_moe_block": bool(config.num_experts),
        "num_experts": config.num_experts or None,
        "top_k_experts": config.num_experts_per_tok or None,
        "moe_intermediate_size": config.moe_intermediate_size or None,
    }


# GGUF. Its plain keys are those of the global layers, and sizes that differ by layer are lists.


def _read_gguf(keys: Fields) -> Settings:
    settings = gemma3.read_gemma_gguf(keys)
    head_dim = keys.size("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.require(key, head_dim)
    layer_types = settings["layer_types"]
    kv_heads = dict(zip(layer_types, keys.sizes("attention.head_count_kv", len(layer_types)), strict=False))
    if keys.count("expert_count", 0):
        settings |= experts.read_gguf_experts(keys)
    keys.accept("expert_used_count", "expert_feed_forward_length")  # Idle in a dense model.
    return settings | {
        "head_dim": head_dim,
        "global_head_dim": keys.size("attention.key_length"),
        "num_key_value_heads": kv_heads.get(SLIDING_ATTENTION, 1),
        "num_global_key_value_heads": kv_heads.get(FULL_ATTENTION, 1),
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0),
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(keys.sizes("feed_forward_length"))) > 1,
    }


def _infer_from_gguf(config: Gemma4Config, names: Collection[str]) -> Settings:
    if config.rope_scaling is None:
        raise JaxqError("missing tensor 'rope_freqs.weight', which says how much of a global head RoPE turns")
    layers = [layer for layer, layer_type in enumerate(config.layer_types) if layer_type == FULL_ATTENTION]
    has_values = any(f"blk.{layer}.attn_{part}.weight" in names for layer in layers for part in ("v", "qkv"))
    return {"attention_k_eq_v": not has_values}


def _write_gguf(config: Gemma4Config) -> Settings:
    layers = range(config.num_hidden_layers)
    keys = gemma3.write_gemma_gguf(config) | {
        "feed_forward_length": [config.mlp_width(layer) for layer in layers],
        "attention.head_count_kv": [config.kv_shape(layer)[0] for layer in layers],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "attention.key_length": config.global_head_dim,
        "attention.value_length": config.global_head_dim,
        "attention.key_length_swa": config.head_dim,
        "attention.value_length_swa": config.head_dim,
        "rope.dimension_count_swa": config.head_dim,
    }
    return keys | (experts.write_gguf_experts(config) if config.num_experts else {})


GEMMA4 = Family(
    model_type="gemma4_text",
    config=Gemma4Config,
    trunk=Gemma4Trunk,
    unused=_unused,
    hf=HuggingFaceForm(
        class_name="Gemma4ForCausalLM",
        aliases=("gemma4", "gemma4_unified", "gemma4_unified_text"),
        defaults=gemma3.DEFAULTS
        | {
            "vocab_size": 262144,
            "sliding_window": 512,
            "rope_parameters": {FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
        },
        read=_read_config,
        write=_write_config,
        mlx_names={".experts.": ".experts.switch_glu."},
        fused_experts=True,
    ),
    gguf=GgufForm(
        architecture="gemma4",
        never_adapted=("model.per_layer_model_projection",),
        names={
            **gemma3.GGUF_NAMES,
            **experts.gguf_expert_names("experts"),
            "model.embed_tokens_per_layer": "per_layer_token_embd",
            "model.per_layer_model_projection": "per_layer_model_proj",
            "model.per_layer_projection_norm": "per_layer_proj_norm",
            "model.layers.#.per_layer_input_gate": "blk.#.inp_gate",
            "model.layers.#.per_layer_projection": "blk.#.proj",
            "model.layers.#.post_per_layer_input_norm": "blk.#.post_norm",
            "model.layers.#.layer_scalar": "blk.#.layer_output_scale.weight",
            "model.layers.#.router.proj": "blk.#.ffn_gate_inp",
            "model.layers.#.router.scale": "blk.#.ffn_gate_inp.scale",
            "model.layers.#.router.per_expert_scale": "blk.#.ffn_down_exps.scale",
            "model.layers.#.post_feedforward_layernorm_1": "blk.#.post_ffw_norm_1",
            "model.layers.#.pre_feedforward_layernorm_2": "blk.#.pre_ffw_norm_2",
            "model.layers.#.post_feedforward_layernorm_2": "blk.#.post_ffw_norm_2",
        },
        other_names={  # Ollama's.
            "blk.#.ffn_gate_inp.per_expert_scale": "model.layers.#.router.per_expert_scale"
        },
        read=_read_gguf,
        infer=_infer_from_gguf,
        write=_write_gguf,
        optional_tensors=True,
    ),
)
