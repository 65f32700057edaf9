"""SmolVLM's tower, which transformers calls Idefics3: SigLIP over each tile of a picture."""

from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxq.fields import Fields
from jaxq.models.language.family import Settings
from jaxq.models.layers.basic import Linear
from jaxq.models.vision import siglip
from jaxq.models.vision.family import (
    LANCZOS,
    FolderForm,
    Markers,
    MmprojForm,
    MultimodalType,
    Preprocessing,
    TowerFamily,
)
from jaxq.models.vision.siglip import SiglipConfig, SiglipTower

_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_TILES_ON_A_SIDE = 4


class Idefics3Tower(SiglipTower):
    def __init__(self, config: SiglipConfig, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        self.joined_width = config.hidden_size * config.spatial_merge_size**2
        proj = Linear(self.joined_width, config.out_hidden_size)
        self.connector: Any = nnx.Dict(modality_projection=nnx.Dict(proj=proj))

    def merge(self, x: jax.Array) -> jax.Array:
        joined = self.post_layernorm(x).reshape(1, -1, self.joined_width)
        return self.connector.modality_projection.proj(joined)


def _read_config(fields: Fields) -> Settings:
    vision = siglip.read_config(fields.child("vision_config").with_defaults(_DEFAULTS))
    return vision | {"spatial_merge_size": fields.size("scale_factor", 2)}


def _write_config(config: SiglipConfig) -> Settings:
    return {"vision_config": siglip.write_config(config), "scale_factor": config.spatial_merge_size}


IDEFICS3 = TowerFamily(
    name="idefics3",
    config=SiglipConfig,
    tower=Idefics3Tower,
    decoders={
        "llama": MultimodalType(
            "idefics3", "Idefics3ForConditionalGeneration", "model.text_model.", "language_model."
        )
    },
    preprocessing=lambda config: Preprocessing(
        resizing="tiles", resample=LANCZOS, longest_edge=_TILES_ON_A_SIDE * config.image_size
    ),
    markers=Markers(
        placeholder="<image>",
        token="<image>",
        before="<fake_token_around_image><global-img>",
        after="<fake_token_around_image>",
        before_part="<fake_token_around_image><row_{row}_col_{column}>",
    ),
    hf=FolderForm(
        read=_read_config,
        write=_write_config,
        prefixes={"connector.": "model.connector.", "": "model.vision_model."},
        mlx_prefixes={"connector.": "connector.", "": "vision_model."},
        aliases=("smolvlm",),
        processor="Idefics3ImageProcessor",
        token_keys={"image_token_id": "<image>"},
        processor_settings=lambda config: {"image_seq_len": (config.square_size // config.cell_size) ** 2},
        kernel=siglip.KERNEL,
    ),
    gguf=MmprojForm(
        names=lambda config: siglip.GGUF_NAMES | {"connector.modality_projection.proj": "mm.model.fc"},
        conversions=siglip.GGUF_CONVERSIONS,
        read=lambda keys, shapes: siglip.read_gguf(keys, usual_merge_size=2),
        write=siglip.write_gguf,
    ),
)
