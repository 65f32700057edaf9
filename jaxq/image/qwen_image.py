"""Qwen-Image, Qwen-Image-Edit, and the later Edit models that take several pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from PIL import Image

from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.files import read_json
from jaxq.formats.hf.config import decoder_config
from jaxq.image import bpe, diffusers, notices
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.image.diffusers import parse_config
from jaxq.image.flow import FlowOptions, FlowPipeline, Schedule, to_tokens, token_grid
from jaxq.image.pipeline import Components
from jaxq.image.qwen_prompt import VARIANTS, Chat, Processor, resized, size_for_area
from jaxq.image.request import Defaults, Request, checked_integer
from jaxq.models.image.joint_attention import Context, Modulations
from jaxq.models.image.qwen_autoencoder import QwenAutoencoder, QwenAutoencoderConfig
from jaxq.models.image.qwen_image import QwenImageConfig, QwenImageTransformer
from jaxq.models.image.qwen_vl import QwenVL, VisionConfig

_AREA = 1024**2
_PATCH_EMBEDDING = "text_encoder.visual.patch_embed.proj.weight"


@dataclass(frozen=True, kw_only=True)
class EditOptions(FlowOptions):
    reference_area: int = _AREA
    """The pixels to which each input picture is resized for the transformer. Fewer are faster."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_integer("reference_area", self.reference_area, 64**2, 4 * _AREA)


class Encoded(NamedTuple):
    text: jax.Array
    lengths: np.ndarray
    references: list[jax.Array]


class QwenImagePipeline(FlowPipeline):
    family = "qwen-image"
    text_encoders = ("text_encoder",)
    block_lists = ("transformer_blocks",)
    in_every_step = ("*.attn.*", "*_mlp.*")
    keeps_velocity_norm = True

    @staticmethod
    def recognises(folder: Path) -> bool:
        return diffusers.pipeline_class(folder) in VARIANTS

    @staticmethod
    def read(folder: Path) -> PipelineCheckpoint:
        name = str(diffusers.pipeline_class(folder))
        edits = VARIANTS[name].max_pictures > 0
        settings = {"pipeline": name, **diffusers.read_configs(folder, "text_encoder", "transformer", "vae")}
        vae = diffusers.read_network(folder, "vae", partial(_vae_name, edits))
        tensors = {
            **diffusers.read_network(folder, "text_encoder", partial(_text_encoder_name, edits)),
            **diffusers.read_network(folder, "transformer"),
            **{name: _for_one_frame(name, tensor) for name, tensor in vae.items()},
        }
        if _PATCH_EMBEDDING in tensors:
            flat = diffusers.rearranged(
                tensors[_PATCH_EMBEDDING], lambda kernel: kernel.reshape(len(kernel), -1)
            )
            tensors[_PATCH_EMBEDDING] = flat
        if edits:
            settings["processor"] = read_json(folder / "processor" / "preprocessor_config.json")
        return PipelineCheckpoint(
            family=QwenImagePipeline.family,
            format=diffusers.format_of(tensors),
            path=str(folder),
            settings=settings,
            tokenizers={"tokenizer": bpe.read_tokenizer(folder / "tokenizer", bpe.qwen_tokenizer)},
            tensors=tensors,
        )

    def __init__(self, settings: Mapping[str, Any], tokenizers: Mapping[str, str], dtype: DTypeLike) -> None:
        fields = Fields(settings, "config")
        if (name := fields.text("pipeline")) not in VARIANTS:
            raise fields.error(f"unknown pipeline {brief(name)}: upgrade jaxq")
        self._variant = VARIANTS[name]
        self.max_pictures = self._variant.max_pictures
        edits = self.max_pictures > 0
        off = dict.fromkeys(["guidance_embeds", "use_additional_t_cond", "use_layer3d_rope"], False)
        transformer = parse_config(QwenImageConfig, fields.child("transformer"), patch_size=2, **off)
        vae = parse_config(QwenAutoencoderConfig, fields.child("vae"), attn_scales=[], input_channels=3)
        self.schedule = Schedule.parse(fields.child("scheduler"))
        self.Options = EditOptions if edits else FlowOptions
        self.module = Components(
            text_encoder=_text_encoder(fields.child("text_encoder"), edits, dtype),
            transformer=QwenImageTransformer(transformer, dtype),
            vae=QwenAutoencoder(vae, dtype, encodes=edits),
        )
        vocabulary = self.module.text_encoder.model.config.vocab_size
        self.chat = Chat(self._variant, tokenizers.get("tokenizer"), vocabulary)
        if edits:
            self._processor = parse_config(
                Processor, fields.child("processor"), resample=3, do_normalize=True
            )

    def defaults(self, images: Sequence[Image.Image]) -> Defaults:
        width, height = size_for_area(images[-1], _AREA) if images else (1024, 1024)
        return Defaults(width=width, height=height, steps=50, guidance=1.0, guidance_with_negative_prompt=4.0)

    def cfg_scale(self, request: Request) -> float:
        return request.guidance

    def vision_pixels(self, request: Request) -> list[np.ndarray]:
        """The input pictures as the vision tower sees them."""
        return [
            self._processor.pixels(
                resized(picture, self._variant.vision_area or request.options.reference_area),
                self.module.text_encoder.visual.config.cell_size,
            )
            for picture in request.images
        ]

    def encode(self, request: Request) -> Encoded:
        if (request.negative_prompts is None) == (request.guidance > 1):
            needs = "both a guidance above 1 and a negative prompt (' ' will do)"
            notices.warn(f"this picture is unguided: Qwen-Image's guidance needs {needs}")
        encoder = self.module.text_encoder
        seen = [encoder.visual(pixels) for pixels in self.vision_pixels(request)]
        grids = [grid.shape[:2] for grid in seen]
        tokens = self.chat.tokens(self.texts(request), grids, request.options.max_sequence_length)
        states = encoder(tokens.ids, tokens.positions, tokens.slots, seen)
        references = [resized(picture, request.options.reference_area) for picture in request.images]
        latents = [
            self.module.vae.encode(np.asarray(one, np.float32)[None] / 127.5 - 1) for one in references
        ]
        return Encoded(states[:, self._variant.hidden_tokens :], tokens.lengths, latents)

    def context(self, request: Request, encoded: Encoded) -> Context:
        transformer, latents = self.module.transformer, encoded.references
        grids = [token_grid(request), *((latent.shape[2] // 2, latent.shape[3] // 2) for latent in latents)]
        references = jnp.concatenate(list(map(to_tokens, latents)), axis=1) if latents else None
        rotation = transformer.rotation(grids, encoded.text.shape[1])
        return transformer.context(encoded.text, encoded.lengths, references, rotation)

    def modulations(self, request: Request, encoded: Encoded, times: np.ndarray) -> Modulations:
        return self.module.transformer.modulations(times)


def _text_encoder(fields: Fields, edits: bool, dtype: DTypeLike) -> QwenVL:
    """Older configs hold the decoder's sizes at the top, and newer ones in `text_config`."""
    text = Fields({**fields.values, **fields.child("text_config", {}).values}, fields.where)
    rope = Fields(
        {**text.child("rope_parameters", {}).values, **text.child("rope_scaling", {}).values}, text.where
    )
    sections = tuple(rope.items("mrope_section", int))
    plain = {key: value for key, value in rope.values.items() if value != "mrope"}
    config = decoder_config(
        Fields(
            {
                **text.values,
                "model_type": "qwen2",
                "text_config": None,
                "rope_scaling": None,
                "rope_parameters": plain,
            },
            text.where,
        )
    )
    if len(sections) != 3 or 2 * sum(sections) != config.head_dim or config.rope_scaling:
        raise text.error(f"RoPE should be unscaled, with {config.head_dim // 2} pairs in three sections")
    if config.sliding_window:
        raise text.error("use_sliding_window is not supported in a text encoder")
    vision = parse_config(VisionConfig, fields.child("vision_config"), hidden_act="silu") if edits else None
    return QwenVL(config, sections, vision, dtype)


def _text_encoder_name(edits: bool, name: str) -> str | None:
    """transformers has moved both towers under `model`. The older names are the module's."""
    name = name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
    return None if name.startswith("lm_head.") or (name.startswith("visual.") and not edits) else name


def _vae_name(edits: bool, name: str) -> str | None:
    return (
        None
        if ".time_conv." in name or (name.startswith(("encoder.", "quant_conv.")) and not edits)
        else name
    )


def _for_one_frame(name: str, tensor: StoredTensor) -> StoredTensor:
    if name.endswith(".gamma"):
        return diffusers.rearranged(tensor, np.ravel)
    return (
        diffusers.rearranged(tensor, lambda kernel: kernel[:, :, -1])
        if len(tensor.spec.shape) == 5
        else tensor
    )
