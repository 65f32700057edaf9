"""Gemma 4's tower, which keeps a picture's proportions and fills a budget of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxq.fields import Fields, brief
from jaxq.kernels.fused_attention.rotary import rotate_halves
from jaxq.models.language.config import SLIDING_ATTENTION
from jaxq.models.language.families.gemma4 import Gemma4Config
from jaxq.models.language.family import Conversion, Settings
from jaxq.models.layers.basic import Attention, Linear, RMSNorm
from jaxq.models.parameters import abstract
from jaxq.models.vision.family import (
    FolderForm,
    Markers,
    MmprojForm,
    MultimodalType,
    Preprocessing,
    Shapes,
    TowerFamily,
    rows_of,
)
from jaxq.models.vision.tower import Cells, PatchLayout, Tower, TowerConfig, attend

_ROPE_BASE = 100.0
# The budgets of tokens that the models were trained with.
BUDGETS = (70, 140, 280, 560, 1120)
PREPROCESSING = Preprocessing(resizing="fill_budget", mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0), tokens=280)
MARKERS = Markers("<|image|>", "<|image|>", "<|image>", "<image|>")
TOKEN_KEYS = {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
NAMED_TOKENS = {key.removesuffix("_id"): token for key, token in TOKEN_KEYS.items()} | {
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}


def other_processors(prefix: str) -> Settings:
    """transformers makes no processor without those for sound and video, though they go unused."""
    return {
        "feature_extractor": {"feature_extractor_type": f"{prefix}AudioFeatureExtractor"},
        "video_processor": {"video_processor_type": f"{prefix}VideoProcessor"},
    }


@dataclass(frozen=True, kw_only=True)
class Gemma4TowerConfig(TowerConfig):
    position_embedding_size: int
    use_clipped_linears: bool = False
    standardize: bool = False

    smallest_bucket: ClassVar[int] = BUDGETS[0]


def unit_rms(x: jax.Array, epsilon: float) -> jax.Array:
    """RMSNorm with no weight."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)).astype(x.dtype)


class ClippedLinear(nnx.Module):
    """In the models for phones, stored bounds clamp a layer's input and its output."""

    def __init__(self, config: Gemma4TowerConfig, in_features: int, out_features: int) -> None:
        self.linear, self.is_clipped = Linear(in_features, out_features), config.use_clipped_linears
        if self.is_clipped:
            self.input_min, self.input_max, self.output_min, self.output_max = (abstract(1) for _ in range(4))

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.is_clipped:
            return self.linear(x)
        y = self.linear(jnp.clip(x, self.input_min[...], self.input_max[...]).astype(x.dtype))
        return jnp.clip(y, self.output_min[...], self.output_max[...]).astype(x.dtype)


class Gemma4VisionAttention(nnx.Module):
    def __init__(self, config: Gemma4TowerConfig) -> None:
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            ClippedLinear(config, config.hidden_size, config.hidden_size) for _ in range(4)
        )
        self.q_norm, self.k_norm = (RMSNorm(config.head_dim, config.epsilon) for _ in range(2))
        self.attention, self.heads, self.epsilon = Attention(), config.num_heads, config.epsilon

    def __call__(self, x: jax.Array, layout: PatchLayout) -> jax.Array:
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (layer(x).reshape(*x.shape[:2], self.heads, -1) for layer in layers)
        q, k = _rotate(self.q_norm(q), layout), _rotate(self.k_norm(k), layout)
        return self.o_proj(attend(self.attention, (q, k, unit_rms(v, self.epsilon)), layout, scale=1.0))


def _rotate(x: jax.Array, layout: PatchLayout) -> jax.Array:
    """The first half of a head turns by the column, and the second by the row."""
    assert layout.rotation
    (cos, sin), (first, second) = layout.rotation, jnp.split(x, 2, axis=-1)
    by_column = rotate_halves(first, cos[:, :, 1], sin[:, :, 1])
    return jnp.concatenate([by_column, rotate_halves(second, cos[:, :, 0], sin[:, :, 0])], axis=-1)


class Gemma4VisionBlock(nnx.Module):
    def __init__(self, config: Gemma4TowerConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.input_layernorm = RMSNorm(width, config.epsilon)
        self.self_attn = Gemma4VisionAttention(config)
        self.post_attention_layernorm = RMSNorm(width, config.epsilon)
        self.pre_feedforward_layernorm = RMSNorm(width, config.epsilon)
        self.mlp: Any = nnx.Dict(
            gate_proj=ClippedLinear(config, width, inner),
            up_proj=ClippedLinear(config, width, inner),
            down_proj=ClippedLinear(config, inner, width),
        )
        self.post_feedforward_layernorm = RMSNorm(width, config.epsilon)

    def __call__(self, x: jax.Array, layout: PatchLayout) -> jax.Array:
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), layout))
        normed = self.pre_feedforward_layernorm(x)
        inner = jax.nn.gelu(self.mlp.gate_proj(normed)) * self.mlp.up_proj(normed)
        return x + self.post_feedforward_layernorm(self.mlp.down_proj(inner))


class Gemma4PatchEmbedder(nnx.Module):
    """The first table of positions is for columns, and the second for rows."""

    def __init__(self, config: Gemma4TowerConfig) -> None:
        self.input_proj = Linear(3 * config.patch_size**2, config.hidden_size)
        self.position_embedding_table = abstract(2, config.position_embedding_size, config.hidden_size)

    def __call__(self, patches: jax.Array, places: jax.Array) -> jax.Array:
        table = self.position_embedding_table[...]
        positions = table[0, places[..., 1]] + table[1, places[..., 0]]
        return self.input_proj(patches) + positions.astype(patches.dtype)


class Gemma4Tower(Tower):
    def __init__(self, config: Gemma4TowerConfig, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        self.patch_embedder = Gemma4PatchEmbedder(config)
        self.encoder: Any = nnx.Dict(layers=nnx.List(Gemma4VisionBlock(config) for _ in range(config.depth)))
        if config.standardize:
            self.std_bias, self.std_scale = abstract(config.hidden_size), abstract(config.hidden_size)
        projection = Linear(config.hidden_size, config.out_hidden_size)
        self.embed_vision: Any = nnx.Dict(embedding_projection=projection)

    def embed(self, cells: Cells) -> tuple[jax.Array, PatchLayout]:
        patches = (2 * self.patches(cells) - 1).astype(self.dtype)
        x = self.patch_embedder(patches.reshape(*patches.shape[:2], -1), self.patch_places(cells))
        return x, self.layout(cells, _ROPE_BASE)

    def each_block(self) -> Sequence[nnx.Module]:
        return self.encoder.layers

    def merge(self, x: jax.Array) -> jax.Array:
        config = self.config
        by_cell = x.reshape(1, -1, config.spatial_merge_size**2, config.hidden_size)
        pooled = by_cell.mean(2, jnp.float32) * config.hidden_size**0.5
        if config.standardize:
            pooled = (pooled - self.std_bias[...]) * self.std_scale[...]
        return self.embed_vision.embedding_projection(unit_rms(pooled, config.epsilon).astype(x.dtype))


# Each field's key in `vision_config`, and transformers' default.
_SIZES = {
    "depth": ("num_hidden_layers", 16),
    "hidden_size": ("hidden_size", 768),
    "intermediate_size": ("intermediate_size", 3072),
    "num_heads": ("num_attention_heads", 12),
    "patch_size": ("patch_size", 16),
    "spatial_merge_size": ("pooling_kernel_size", 3),
    "position_embedding_size": ("position_embedding_size", 10_240),
}
_FLAGS = ("use_clipped_linears", "standardize")


def decoder_settings(config: TowerConfig, decoder: Gemma4Config) -> Settings:
    """GGUF has no key for the mask. Only the models with embeddings for each layer keep it causal."""
    spans = {"bidirectional_layers": (SLIDING_ATTENTION,), "bidirectional_spans": BUDGETS}
    return {"vectors_per_picture_token": 1} | ({} if decoder.hidden_size_per_layer_input else spans)


def require_usual_mask(fields: Fields) -> None:
    text = fields.child("text_config")
    usual = None if text.count("hidden_size_per_layer_input", 256) else "vision"
    if (stated := text.values.get("use_bidirectional_attention") or None) != usual:
        raise text.error(f"with pictures, use_bidirectional_attention should be {usual}, not {brief(stated)}")


def _read_config(fields: Fields) -> Settings:
    require_usual_mask(fields)
    vision = fields.child("vision_config")
    settings: Settings = {name: vision.size(*key) for name, key in _SIZES.items()}
    vision.require("hidden_activation", "gelu_pytorch_tanh")
    vision.require("num_key_value_heads", settings["num_heads"])
    vision.require("head_dim", settings["hidden_size"] // settings["num_heads"])
    vision.child("rope_parameters", {}).require("rope_theta", _ROPE_BASE)
    flags = {flag: vision.flag(flag) for flag in _FLAGS}
    return settings | flags | {"epsilon": vision.number("rms_norm_eps", 1e-6)}


def _write_config(config: Gemma4TowerConfig) -> Settings:
    vision = {key: getattr(config, name) for name, (key, _) in _SIZES.items()}
    vision |= {flag: getattr(config, flag) for flag in _FLAGS}
    vision |= {"num_key_value_heads": config.num_heads, "head_dim": config.head_dim}
    return {"vision_config": vision | {"rms_norm_eps": config.epsilon}}


def table_length(keys: Fields, shapes: Shapes) -> int:
    """Of each of the two tables of positions, which a packed tensor holds as one matrix."""
    name = "v.position_embd.weight"
    return rows_of(shapes, name, keys, axis=-2) // (2 if len(shapes[name]) == 2 else 1)


def _read_gguf(keys: Fields, shapes: Shapes) -> Settings:
    return {
        "spatial_merge_size": keys.size("projector.scale_factor", 3),
        "epsilon": keys.number("attention.layer_norm_epsilon", 1e-6),
        "position_embedding_size": table_length(keys, shapes),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in shapes,
        "standardize": "v.std_bias" in shapes,
    }


def _from_kernel(kernel: np.ndarray, config: TowerConfig) -> np.ndarray:
    """GGUF has a patch's channels first, and the module has them last."""
    return kernel.reshape(config.hidden_size, 3, -1).swapaxes(1, 2).reshape(config.hidden_size, -1)


def _to_kernel(weight: np.ndarray, config: TowerConfig) -> np.ndarray:
    return np.moveaxis(weight.reshape(len(weight), config.patch_size, config.patch_size, 3), -1, 1)


_LINEAR_LAYERS = {
    "encoder.layers.#.self_attn.q_proj": "v.blk.#.attn_q",
    "encoder.layers.#.self_attn.k_proj": "v.blk.#.attn_k",
    "encoder.layers.#.self_attn.v_proj": "v.blk.#.attn_v",
    "encoder.layers.#.self_attn.o_proj": "v.blk.#.attn_out",
    "encoder.layers.#.mlp.gate_proj": "v.blk.#.ffn_gate",
    "encoder.layers.#.mlp.up_proj": "v.blk.#.ffn_up",
    "encoder.layers.#.mlp.down_proj": "v.blk.#.ffn_down",
}
_TABLE = "patch_embedder.position_embedding_table"
_GGUF_NAMES = {
    "patch_embedder.input_proj": "v.patch_embd",
    _TABLE: "v.position_embd.weight",
    **_LINEAR_LAYERS,
    **{f"{ours}.linear": theirs for ours, theirs in _LINEAR_LAYERS.items()},
    "encoder.layers.#.input_layernorm": "v.blk.#.ln1",
    "encoder.layers.#.self_attn.q_norm": "v.blk.#.attn_q_norm",
    "encoder.layers.#.self_attn.k_norm": "v.blk.#.attn_k_norm",
    "encoder.layers.#.post_attention_layernorm": "v.blk.#.attn_post_norm",
    "encoder.layers.#.pre_feedforward_layernorm": "v.blk.#.ln2",
    "encoder.layers.#.post_feedforward_layernorm": "v.blk.#.ffn_post_norm",
    "std_bias": "v.std_bias",
    "std_scale": "v.std_scale",
    "embed_vision.embedding_projection": "mm.input_projection",
}

GEMMA4 = TowerFamily(
    name="gemma4v",
    config=Gemma4TowerConfig,
    tower=Gemma4Tower,
    decoders={"gemma4_text": MultimodalType("gemma4", "Gemma4ForConditionalGeneration")},
    preprocessing=lambda config: PREPROCESSING,
    markers=MARKERS,
    decoder_settings=decoder_settings,
    hf=FolderForm(
        read=_read_config,
        write=_write_config,
        prefixes={"embed_vision.": "model.embed_vision.", "": "model.vision_tower."},
        mlx_prefixes={"embed_vision.": "embed_vision.", "": "vision_tower."},
        processor="Gemma4ImageProcessor",
        token_keys=TOKEN_KEYS,
        named_tokens=NAMED_TOKENS,
        processor_settings=lambda config: other_processors("Gemma4"),
    ),
    gguf=MmprojForm(
        names=lambda config: _GGUF_NAMES,
        conversions={
            "patch_embedder.input_proj.weight": Conversion(_from_kernel, _to_kernel),
            _TABLE: Conversion(
                read=lambda table, config: table.reshape(2, -1, config.hidden_size),
                write=lambda table, config: table,
            ),
        },
        read=_read_gguf,
        write=lambda config: {"projector.scale_factor": config.spatial_merge_size},
    ),
)
