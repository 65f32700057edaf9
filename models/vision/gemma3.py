"""Gemma 3's tower: SigLIP over the picture stretched to a square, averaged over each cell."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxq.fields import Fields
from jaxq.kernels.matmul.reference import dense_matmul
from jaxq.models.language.config import FULL_ATTENTION, SLIDING_ATTENTION, DecoderConfig
from jaxq.models.language.family import UNCHANGED, Settings, shifted_norm
from jaxq.models.layers.basic import RMSNorm
from jaxq.models.parameters import abstract
from jaxq.models.vision import siglip
from jaxq.models.vision.family import (
    BILINEAR,
    FolderForm,
    Markers,
    MmprojForm,
    MultimodalType,
    Preprocessing,
    TowerFamily,
)
from jaxq.models.vision.siglip import SiglipConfig, SiglipTower

_DEFAULTS = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
_PROJECTOR = "multi_modal_projector."
_NORM, _PROJECTION = f"{_PROJECTOR}mm_soft_emb_norm.weight", f"{_PROJECTOR}mm_input_projection_weight"
_PREFIXES = {_PROJECTOR: _PROJECTOR, "": "vision_tower.vision_model."}


class Gemma3Projector(nnx.Module):
    def __init__(self, config: SiglipConfig) -> None:
        self.mm_soft_emb_norm = RMSNorm(config.hidden_size, config.epsilon, offset=1.0)
        self.mm_input_projection_weight = abstract(config.hidden_size, config.out_hidden_size)

    def __call__(self, x: jax.Array) -> jax.Array:
        return dense_matmul(self.mm_soft_emb_norm(x), self.mm_input_projection_weight[...].T)


class Gemma3Tower(SiglipTower):
    def __init__(self, config: SiglipConfig, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        self.multi_modal_projector = Gemma3Projector(config)

    def merge(self, x: jax.Array) -> jax.Array:
        by_cell = self.post_layernorm(x).reshape(1, -1, self.config.spatial_merge_size**2, x.shape[-1])
        return self.multi_modal_projector(by_cell.mean(2, jnp.float32).astype(x.dtype))


def _read_config(fields: Fields) -> Settings:
    vision = siglip.read_config(fields.child("vision_config").with_defaults(_DEFAULTS))
    cells = math.isqrt(fields.size("mm_tokens_per_image", 256))
    return vision | {"spatial_merge_size": vision["image_size"] // vision["patch_size"] // cells}


def _write_config(config: SiglipConfig) -> Settings:
    vision = siglip.write_config(config) | {"model_type": "siglip_vision_model", "vision_use_head": False}
    return {"vision_config": vision, "mm_tokens_per_image": (config.image_size // config.cell_size) ** 2}


def _decoder_settings(config: SiglipConfig, decoder: DecoderConfig) -> Settings:
    return {
        "vectors_per_picture_token": 1,
        "bidirectional_layers": (FULL_ATTENTION, SLIDING_ATTENTION),
        "bidirectional_spans": ((config.image_size // config.cell_size) ** 2,),
    }


GEMMA3 = TowerFamily(
    name="gemma3",
    config=SiglipConfig,
    tower=Gemma3Tower,
    decoders={
        "gemma3_text": MultimodalType("gemma3", "Gemma3ForConditionalGeneration", "language_model.model.")
    },
    preprocessing=lambda config: Preprocessing(resizing="square", resample=BILINEAR),
    markers=Markers("<start_of_image>", "<image_soft_token>", "\n\n<start_of_image>", "<end_of_image>\n\n"),
    decoder_settings=_decoder_settings,
    hf=FolderForm(
        read=_read_config,
        write=_write_config,
        prefixes=_PREFIXES,
        mlx_prefixes=_PREFIXES,
        other_prefixes=(("", "vision_tower."),),
        processor="Gemma3ImageProcessor",
        token_keys={
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        named_tokens={
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        processor_settings=lambda config: {"image_seq_length": (config.square_size // config.cell_size) ** 2},
        kernel=siglip.KERNEL,
    ),
    gguf=MmprojForm(
        names=lambda config: (
            siglip.GGUF_NAMES | {_NORM: "mm.soft_emb_norm.weight", _PROJECTION: "mm.input_projection.weight"}
        ),
        conversions=siglip.GGUF_CONVERSIONS | {_NORM: shifted_norm(), _PROJECTION: UNCHANGED},
        read=lambda keys, shapes: siglip.read_gguf(keys, usual_merge_size=4),
        write=siglip.write_gguf,
    ),
)
