"""Gemma 4 12B's way in for pictures. It has no blocks: each cell's pixels are projected to a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxq.fields import Fields
from jaxq.models.language.family import Conversion, Settings
from jaxq.models.layers.basic import LayerNorm, Linear
from jaxq.models.parameters import abstract
from jaxq.models.vision import gemma4
from jaxq.models.vision.family import FolderForm, MmprojForm, MultimodalType, Shapes, TowerFamily
from jaxq.models.vision.tower import Cells, PatchLayout, Tower, TowerConfig

# PyTorch's default, which the model's LayerNorms keep.
_LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class Gemma4UnifiedConfig(TowerConfig):
    depth: int = 0
    intermediate_size: int = 0
    num_heads: int = 0
    position_embedding_size: int

    smallest_bucket: ClassVar[int] = gemma4.BUDGETS[0]


class Gemma4UnifiedEmbedder(Tower):
    def __init__(self, config: Gemma4UnifiedConfig, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        features, width = 3 * config.cell_size**2, config.hidden_size
        self.patch_ln1 = LayerNorm(features, _LAYER_NORM_EPSILON)
        self.patch_dense = Linear(features, width, bias=True)
        self.patch_ln2, self.pos_norm = (LayerNorm(width, _LAYER_NORM_EPSILON) for _ in range(2))
        self.pos_embedding = abstract(config.position_embedding_size, 2, width)
        self.embed_vision: Any = nnx.Dict(embedding_projection=Linear(width, config.out_hidden_size))

    def embed(self, cells: Cells) -> tuple[jax.Array, PatchLayout]:
        pixels = self.patch_ln1(cells.pixels.reshape(1, len(cells.pixels), -1)).astype(self.dtype)
        x, table = self.patch_ln2(self.patch_dense(pixels)), self.pos_embedding[...]
        rows, columns = cells.places.T
        return x + (table[columns, 0] + table[rows, 1]).astype(x.dtype), PatchLayout()

    def each_block(self) -> Sequence[nnx.Module]:
        return ()

    def merge(self, x: jax.Array) -> jax.Array:
        return self.embed_vision.embedding_projection(gemma4.unit_rms(self.pos_norm(x), self.config.epsilon))


# Each field's key in `vision_config`, and transformers' default.
_SIZES = {
    "hidden_size": ("mm_embed_dim", 3840),
    "patch_size": ("patch_size", 16),
    "spatial_merge_size": ("pooling_kernel_size", 3),
    "position_embedding_size": ("mm_posemb_size", 1120),
}


def _read_config(fields: Fields) -> Settings:
    gemma4.require_usual_mask(fields)
    vision = fields.child("vision_config")
    sizes = {name: vision.size(*key) for name, key in _SIZES.items()}
    return sizes | {"epsilon": vision.number("rms_norm_eps", 1e-6)}


def _write_config(config: Gemma4UnifiedConfig) -> Settings:
    vision = {key: getattr(config, name) for name, (key, _) in _SIZES.items()}
    return {
        "vision_config": vision | {"output_proj_dims": config.hidden_size, "rms_norm_eps": config.epsilon}
    }


def _read_gguf(keys: Fields, shapes: Shapes) -> Settings:
    return {
        "spatial_merge_size": keys.size("projector.scale_factor", 3),
        "epsilon": keys.number("attention.layer_norm_epsilon", 1e-6),
        "position_embedding_size": gemma4.table_length(keys, shapes),
    }


def _swapped(tensor: np.ndarray, *sizes: int) -> np.ndarray:
    """The tensor's last axis is cut into two of these `sizes`, which change places."""
    return tensor.reshape(*tensor.shape[:-1], *sizes).mT.reshape(tensor.shape)


_CHANNELS_FIRST = Conversion(
    read=lambda tensor, config: _swapped(tensor, 3, -1), write=lambda tensor, config: _swapped(tensor, -1, 3)
)
_GGUF_NAMES = {
    "patch_ln1": "v.patch_norm.1",
    "patch_dense": "v.patch_embd",
    "patch_ln2": "v.patch_norm.2",
    "pos_embedding": "v.position_embd.weight",
    "pos_norm": "v.patch_norm.3",
    "embed_vision.embedding_projection": "mm.input_projection",
}

GEMMA4_UNIFIED = TowerFamily(
    name="gemma4uv",
    config=Gemma4UnifiedConfig,
    tower=Gemma4UnifiedEmbedder,
    decoders={"gemma4_text": MultimodalType("gemma4_unified", "Gemma4UnifiedForConditionalGeneration")},
    preprocessing=lambda config: gemma4.PREPROCESSING,
    markers=gemma4.MARKERS,
    decoder_settings=gemma4.decoder_settings,
    hf=FolderForm(
        read=_read_config,
        write=_write_config,
        prefixes={"embed_vision.": "model.embed_vision.", "": "model.vision_embedder."},
        mlx_prefixes={"embed_vision.": "embed_vision.", "": "vision_embedder."},
        other_prefixes=(
            ("embed_vision.", "embed_vision.multimodal_embedder."),
            ("patch_", "embed_vision.patch_"),
            ("pos_", "embed_vision.pos_"),
        ),
        processor="Gemma4UnifiedImageProcessor",
        token_keys=gemma4.TOKEN_KEYS,
        named_tokens=gemma4.NAMED_TOKENS,
        processor_settings=lambda config: gemma4.other_processors("Gemma4Unified"),
    ),
    gguf=MmprojForm(
        names=lambda config: _GGUF_NAMES,
        conversions={
            **dict.fromkeys(("patch_ln1.weight", "patch_ln1.bias", "patch_dense.weight"), _CHANNELS_FIRST),
            "pos_embedding": Conversion(
                read=lambda table, config: table.reshape(2, -1, config.hidden_size).swapaxes(0, 1),
                write=lambda table, config: table.swapaxes(0, 1),
            ),
        },
        read=_read_gguf,
        write=lambda config: {"projector.scale_factor": config.spatial_merge_size},
    ),
)
