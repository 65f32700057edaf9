"""Qwen-Image 2.1, and how its files are read."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.formats.comfy.names import LayerTable, Rules, in_original_names, renamed_by_rules, renamed_by_table
from jaxq.formats.comfy.networks import DENOISER_LORA_PREFIXES, Architecture, Shapes
from jaxq.formats.files import read_fields
from jaxq.formats.hf.config import decoder_config
from jaxq.formats.tensors.views import rearranged
from jaxq.formats.vision.folder import PREPROCESSOR
from jaxq.formats.vision.mmproj import open_mmproj
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.image.export import diffusers as export
from jaxq.image.families import ImageFamily, Parts, encoders, qwen3, qwen_exports, qwen_image
from jaxq.image.families.qwen_exports import PATCH_EMBEDDING
from jaxq.image.families.qwen_image import autoencoder_files
from jaxq.image.families.qwen_image_21.pipeline import QwenImage21Pipeline
from jaxq.image.loading import diffusers
from jaxq.image.loading.components import SCHEDULER, Component, NetworkFiles, Tensors

_MLP = "transformer_blocks.#.img_mlp"
_LAYERS: LayerTable = {f"{_MLP}.gate_up": {f"{_MLP}.gate_layer": 1, f"{_MLP}.proj": 1}}

# Wan 2.2 has a list for each level, which ends with its resampler. Its other names are Wan 2.1's.
_WAN_LEVELS: Rules = (
    (r"\.(down|up)samples\.([0-9])\.\1samples\.[0-9]\.(?=resample|time_conv)", r".\1_blocks.\2.\1sampler."),
    (r"\.(down|up)samples\.([0-9])\.\1samples\.", r".\1_blocks.\2.resnets."),
    *qwen_image.WAN_AUTOENCODER,
)


def _sizes(shapes: Shapes) -> dict[str, Any]:
    width, head_dim = shapes.size("img_in"), shapes.size("transformer_blocks.0.attn.norm_q")
    return {
        "in_channels": shapes.size("img_in", 1),
        "num_layers": shapes.count("transformer_blocks"),
        "num_attention_heads": width // head_dim,
        "attention_head_dim": head_dim,
        "context_in_dim": shapes.size("txt_in.in_layer", 1),
        "mlp_ratio": shapes.size("transformer_blocks.0.img_mlp.proj") // width,
    }


TRANSFORMER = Architecture(
    title="Qwen-Image 2.1's transformer",
    markers=("transformer_blocks.0.img_mlp.gate_layer.weight",),
    translations={"transformer_blocks.0.img_mlp.gate_up.weight": partial(renamed_by_table, _LAYERS)},
    for_comfy=lambda tensors, config: in_original_names(_LAYERS, tensors),
    gguf_name="qwen_image",
    sizes=_sizes,
    lora_prefixes=DENOISER_LORA_PREFIXES,
    original_layers=_LAYERS,
)
AUTOENCODER = Architecture(
    title="Qwen-Image 2.1's autoencoder",
    markers=(*qwen_image.AUTOENCODER.markers, "decoder.up_blocks.3.upsampler.resample.1.weight"),
    translations={
        "decoder.upsamples.3.upsamples.0.residual.2.weight": partial(renamed_by_rules, _WAN_LEVELS)
    },
)


class _ProcessorFiles(Component):
    """The tokenizer, and how pictures are normalised. The processor's own file outranks the older one."""

    def from_folder(self, checkpoint: PipelineCheckpoint, name: str, folder: Path) -> PipelineCheckpoint:
        own = read_fields(folder / "processor_config.json", optional=True).child("image_processor", {})
        fields = own if own.values else read_fields(folder / PREPROCESSOR, optional=True)
        fields.require("do_normalize", True)
        return qwen3.TOKENIZER.from_folder(checkpoint.with_settings(name, dict(fields.values)), name, folder)


class _Mmproj(Component):
    """The text encoder's files hold the tower. Only GGUF keeps it in a file of its own."""

    def from_folder(self, checkpoint: PipelineCheckpoint, name: str, folder: Path) -> PipelineCheckpoint:
        return checkpoint

    def from_part(self, checkpoint: PipelineCheckpoint, name: str, source: Path) -> PipelineCheckpoint:
        decoder = decoder_config(Fields(checkpoint.settings["text_encoder"], checkpoint.path))
        return checkpoint.with_tensors("text_encoder.visual", open_mmproj(source, decoder).tensors)


def _text_encoder_tensors(tensors: Tensors) -> Tensors:
    own = dict(qwen3.encoder_tensors(tensors))
    if PATCH_EMBEDDING in own:
        own[PATCH_EMBEDDING] = rearranged(own[PATCH_EMBEDDING], lambda k: k.reshape(len(k), -1))
    return own


def _read_index(folder: Path) -> dict[str, Any]:
    return {"sample_sigmas": read_fields(folder / "model_index.json").values.get("sample_sigmas")}


def _recognises(folder: Path) -> bool:
    return diffusers.pipeline_class(folder) == "QwenImage21Pipeline"


def _after_parts(before: PipelineCheckpoint, after: PipelineCheckpoint, parts: Parts) -> PipelineCheckpoint:
    """An encoder without its tower still generates. Another pipeline's transformer brings its times."""
    after = after.with_settings("has_tower", f"text_encoder.{PATCH_EMBEDDING}" in after.tensors)
    if not (source := parts.get("transformer")):
        return after
    if _recognises(its_pipeline := (source if source.is_dir() else source.parent).parent):
        if "scheduler" not in parts:
            after = SCHEDULER.from_folder(after, "scheduler", its_pipeline / "scheduler")
        return after.with_settings("sample_sigmas", _read_index(its_pipeline)["sample_sigmas"])
    if "turbo" in source.name.lower() and not after.settings.get("sample_sigmas"):
        raise JaxqError(
            f"{source} is named as a Turbo, and {after.path} lacks its times: give Turbo's pipeline, or "
            "rename the file and give the times with the option sigmas"
        )
    return after


def _for_diffusers(checkpoint: PipelineCheckpoint) -> export.DiffusersLayout:
    if not checkpoint.settings.get("has_tower", True):
        raise JaxqError(
            f"{checkpoint.path} has no vision tower, with which diffusers' pipeline edits: "
            "add its mmproj file with --part vision=FILE"
        )
    tokenizer = qwen_exports.tokenizer(checkpoint, "processor")
    subfolders = {
        "text_encoder": qwen_exports.qwen3_vl(checkpoint, with_head=True),
        "transformer": export.network(checkpoint, "transformer", "QwenImage21Transformer2DModel"),
        "vae": autoencoder_files.subfolder(checkpoint, "AutoencoderKLQwenImage21", has_time_axis=False),
        "processor": qwen_exports.processor(checkpoint, "Qwen3VLProcessor", tokenizer),
        "scheduler": export.scheduler(checkpoint),
    }
    options = {"sample_sigmas": checkpoint.settings.get("sample_sigmas")}
    return export.DiffusersLayout("QwenImage21Pipeline", subfolders, options)


FAMILY = ImageFamily(
    title="Qwen-Image 2.1",
    pipeline=QwenImage21Pipeline,
    config="qwen-image-2.1",
    recognises=_recognises,
    read_index=_read_index,
    components={
        "text_encoder": qwen3.Qwen3Files(encoders.QWEN3, _text_encoder_tensors, is_vl=True),
        "vision": _Mmproj(),
        "transformer": NetworkFiles(TRANSFORMER),
        "vae": replace(qwen_image.FAMILY.components["vae"], architecture=AUTOENCODER),  # type: ignore[type-var]
        "processor": _ProcessorFiles(),
        "scheduler": SCHEDULER,
    },
    borrowed_parts=("text_encoder",),
    after_parts=_after_parts,
    for_diffusers=_for_diffusers,
    lora_pattern="img_mlp_(gate_up|gate_layer|proj|out)_",
    repository_for=lambda file, tensors: "Qwen/Qwen-Image-2.1",
)
