"""Qwen2.5-VL's tower, named as under `visual` in transformers. Most of its blocks attend within windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.kernels.backends.tiles import cdiv
from jaxq.kernels.fused_attention.rotary import rotate_halves
from jaxq.models.language.blocks import GatedMLP
from jaxq.models.language.family import Settings
from jaxq.models.layers.basic import Attention, Linear, RMSNorm
from jaxq.models.layers.projections import in_sections
from jaxq.models.vision.family import (
    FolderForm,
    Markers,
    MmprojForm,
    MultimodalType,
    Preprocessing,
    Shapes,
    TowerFamily,
    as_kernel,
)
from jaxq.models.vision.tower import Cells, PatchLayout, Tower, TowerConfig, attend

_ROPE_BASE = 10_000.0
# A picture is a still video, and a patch spans this many frames.
_FRAMES = 2
_PATCHES_ACROSS_A_WINDOW = 8
# CLIP's statistics.
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_FEWEST_TOKENS = 4
MOST_TOKENS = 16_384


@dataclass(frozen=True, kw_only=True)
class VisionConfig(TowerConfig):
    patch_size: int = 14
    spatial_merge_size: int = 2
    window_size: int = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    @property
    def window_cells(self) -> int:
        """How many cells lie on a window's side."""
        return self.window_size // self.cell_size

    def bucket(self, cells: int) -> int:
        return cdiv(super().bucket(cells), self.window_cells**2) * self.window_cells**2

    def check(self) -> None:
        super().check()
        if not self.window_cells:
            raise JaxqError(f"its tower's window_size, {self.window_size}, is less than a token")


class VisionAttention(nnx.Module):
    """Half the pairs of a head turn by the row, and then half by the column. `window` counts patches."""

    def __init__(self, width: int, heads: int, window: int | None = None) -> None:
        self.qkv = Linear(width, 3 * width, bias=True, out_axis="heads", sections=(width,) * 3)
        self.proj = Linear(width, width, bias=True, in_axis="heads")
        self.attention, self.heads, self.window = Attention(), heads, window

    def __call__(self, x: jax.Array, layout: PatchLayout) -> jax.Array:
        assert layout.rotation
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1) for part in in_sections(self.qkv, x, outputs=3))
        cos, sin = (part.reshape(*x.shape[:2], -1) for part in layout.rotation)
        q, k = rotate_halves(q, cos, sin), rotate_halves(k, cos, sin)
        return self.proj(attend(self.attention, (q, k, v), layout, self.window))


class VisionBlock(nnx.Module):
    def __init__(self, config: VisionConfig, index: int) -> None:
        window = (config.window_cells * config.spatial_merge_size) ** 2
        self.norm1, self.norm2 = (RMSNorm(config.hidden_size, config.epsilon) for _ in range(2))
        self.attn = VisionAttention(
            config.hidden_size, config.num_heads, None if index in config.fullatt_block_indexes else window
        )
        self.mlp = GatedMLP(config.hidden_size, config.intermediate_size, bias=True)

    def __call__(self, x: jax.Array, layout: PatchLayout) -> jax.Array:
        x += self.attn(self.norm1(x), layout)
        return x + self.mlp(self.norm2(x))


class QwenTower(Tower):
    """What Qwen's towers share."""

    blocks: nnx.List

    def __init__(self, config: TowerConfig, dtype: DTypeLike, *, bias: bool) -> None:
        super().__init__(config, dtype)
        proj = Linear(math.prod(_kernel_shape(config)), config.hidden_size, bias=bias)
        self.patch_embed: Any = nnx.Dict(proj=proj)

    def features(self, cells: Cells) -> jax.Array:
        """`[1, patches, features]`, ordered by channel, frame, row and column."""
        frames = jnp.repeat(jnp.moveaxis(self.patches(cells), -1, 2), _FRAMES, axis=2)
        return frames.reshape(*frames.shape[:2], -1)

    def embed(self, cells: Cells) -> tuple[jax.Array, PatchLayout]:
        return self.patch_embed.proj(self.features(cells).astype(self.dtype)), self.layout(cells, _ROPE_BASE)

    def each_block(self) -> Sequence[nnx.Module]:
        return list(self.blocks)


class VisionTower(QwenTower):
    def __init__(self, config: TowerConfig, dtype: DTypeLike) -> None:
        super().__init__(config, dtype, bias=False)
        self.joined_width = joined = config.hidden_size * config.spatial_merge_size**2
        self.blocks = nnx.List(VisionBlock(self.config, index) for index in range(config.depth))
        mlp = [Linear(joined, joined, bias=True), None, Linear(joined, config.out_hidden_size, bias=True)]
        self.merger: Any = nnx.Dict(ln_q=RMSNorm(config.hidden_size, config.epsilon), mlp=nnx.List(mlp))

    def embed(self, cells: Cells) -> tuple[jax.Array, PatchLayout]:
        x, layout = super().embed(cells)
        return x, layout._replace(length=None)  # Each window at an edge has padding of its own.

    def order(self, rows: int, columns: int) -> np.ndarray:
        """Window by window. Windows at the edges are filled up."""
        side = self.config.window_cells
        corners = super().order(cdiv(rows, side), cdiv(columns, side)) * side
        return (corners[:, None] + super().order(side, side)).reshape(-1, 2)

    def merge(self, x: jax.Array) -> jax.Array:
        first, _, second = self.merger.mlp
        joined = self.merger.ln_q(x).reshape(1, -1, self.joined_width)
        return second(jax.nn.gelu(first(joined), approximate=False))


# The fields that both of Qwen's towers have in `vision_config` under the same name.
_SHARED_KEYS = ("depth", "hidden_size", "intermediate_size", "num_heads", "patch_size", "spatial_merge_size")


def read_shared(vision: Fields) -> Settings:
    vision.require("temporal_patch_size", _FRAMES)
    vision.child("rope_parameters", {}).require("rope_theta", _ROPE_BASE)
    return {key: vision.size(key) for key in _SHARED_KEYS}


def write_shared(config: TowerConfig) -> Settings:
    return {key: getattr(config, key) for key in (*_SHARED_KEYS, "out_hidden_size")}


def _read_config(fields: Fields) -> Settings:
    defaults = {"depth": 32, "intermediate_size": 3420, "num_heads": 16, "patch_size": 14}
    vision = fields.child("vision_config").with_defaults(defaults | {"spatial_merge_size": 2})
    vision.require("hidden_act", "silu")
    full = vision.items("fullatt_block_indexes", int, VisionConfig.fullatt_block_indexes)
    window = vision.size("window_size", VisionConfig.window_size)
    return read_shared(vision) | {"window_size": window, "fullatt_block_indexes": tuple(full)}


def _write_config(config: VisionConfig) -> Settings:
    own = {"window_size": config.window_size, "fullatt_block_indexes": list(config.fullatt_block_indexes)}
    return {"vision_config": write_shared(config) | own}


def _read_gguf(keys: Fields, shapes: Shapes) -> Settings:
    period = keys.size("n_wa_pattern", 8)
    usual = range(period - 1, keys.size("block_count"), period)
    return {
        "spatial_merge_size": keys.size("spatial_merge_size", 2),
        "window_size": keys.size("window_size", _PATCHES_ACROSS_A_WINDOW * keys.size("patch_size")),
        "fullatt_block_indexes": tuple(keys.items("fullatt_block_indexes", int, usual)),
    }


def _write_gguf(config: VisionConfig) -> Settings:
    period = min(config.fullatt_block_indexes, default=config.depth) + 1
    return {
        "spatial_merge_size": config.spatial_merge_size,
        "window_size": config.window_size,
        "n_wa_pattern": period,
    }


def _kernel_shape(config: TowerConfig) -> tuple[int, ...]:
    return 3, _FRAMES, config.patch_size, config.patch_size


KERNEL = ("patch_embed.proj.weight", _kernel_shape)
MARKERS = Markers("<|image_pad|>", "<|image_pad|>", around=("<|vision_start|>", "<|vision_end|>"))
TOKEN_KEYS = {
    "image_token_id": "<|image_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
GGUF_CONVERSIONS = {KERNEL[0]: as_kernel(_kernel_shape)}
GGUF_NAMES = {
    "patch_embed.proj": "v.patch_embd",
    "blocks.#.norm1": "v.blk.#.ln1",
    "blocks.#.attn.qkv": "v.blk.#.attn_qkv",
    "blocks.#.attn.proj": "v.blk.#.attn_out",
    "blocks.#.norm2": "v.blk.#.ln2",
}
_OWN_GGUF_NAMES = {
    "blocks.#.mlp.gate_proj": "v.blk.#.ffn_gate",
    "blocks.#.mlp.up_proj": "v.blk.#.ffn_up",
    "blocks.#.mlp.down_proj": "v.blk.#.ffn_down",
    "merger.ln_q": "v.post_ln",
    "merger.mlp.#": "mm.#",
}

QWEN2_5_VL = TowerFamily(
    name="qwen2.5vl_merger",
    config=VisionConfig,
    tower=VisionTower,
    decoders={
        "qwen2_5_vl_text": MultimodalType("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", "model.")
    },
    preprocessing=lambda config: Preprocessing(
        resizing="within_area",
        mean=_MEAN,
        std=_STD,
        min_pixels=_FEWEST_TOKENS * config.cell_size**2,
        max_pixels=MOST_TOKENS * config.cell_size**2,
    ),
    markers=MARKERS,
    hf=FolderForm(
        read=_read_config,
        write=_write_config,
        prefixes={"": "visual."},
        mlx_prefixes={"": "vision_tower."},
        processor="Qwen2VLImageProcessor",
        token_keys=TOKEN_KEYS,
        kernel=KERNEL,
    ),
    gguf=MmprojForm(
        names=lambda config: GGUF_NAMES | _OWN_GGUF_NAMES,
        conversions=GGUF_CONVERSIONS,
        read=_read_gguf,
        write=_write_gguf,
        activation="silu",
        divides_qkv=True,
    ),
)
