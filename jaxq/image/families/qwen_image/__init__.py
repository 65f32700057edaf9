"""Qwen-Image and its Edit models, and how their files are read."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.comfy.names import Rules, renamed_by_rules
from jaxq.formats.comfy.networks import DENOISER_LORA_PREFIXES, Architecture, Shapes
from jaxq.formats.gguf.header import ZERO_TIME_MARKER
from jaxq.formats.tensors.views import rearranged
from jaxq.formats.tokenizers.hf_slow import from_vocab_and_merges
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.image.export import diffusers as export
from jaxq.image.families import ImageFamily, Parts, encoders, qwen_exports
from jaxq.image.families.flux.names import joint_sizes
from jaxq.image.families.qwen_exports import PATCH_EMBEDDING
from jaxq.image.families.qwen_image import autoencoder_files
from jaxq.image.families.qwen_image.pipeline import QwenImagePipeline, variant_of
from jaxq.image.families.qwen_image.prompt import VARIANTS
from jaxq.image.loading import diffusers
from jaxq.image.loading.components import (
    SCHEDULER,
    Component,
    JsonFile,
    NetworkFiles,
    Tensors,
    TokenizerFiles,
    network_in,
    renamed,
)

_LEVELS = 4  # Of resolution, in the autoencoder.

WAN_AUTOENCODER: Rules = (
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"^(encoder|decoder)\.conv1\.", r"\1.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.downsamples\.", ".down_blocks."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
)


def _from_wan_names(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The original decoder is one list, in which each level but the last ends with its upsampler."""
    layer = r"\.upsamples\.([0-9]{1,4})\."
    count = len({found[1] for name in tensors if (found := re.search(layer, name))})
    per_level = max((count + 1) // _LEVELS, 1)

    def by_level(found: re.Match[str]) -> str:
        level, index = divmod(int(found[1]), per_level)
        member = "upsamplers.0" if index == per_level - 1 else f"resnets.{index}"
        return f".up_blocks.{level}.{member}."

    return renamed_by_rules((*WAN_AUTOENCODER, (layer, by_level)), tensors)


def _transformer_sizes(shapes: Shapes) -> dict[str, Any]:
    marked = {"zero_cond_t": True} if ZERO_TIME_MARKER in shapes.tensors else {}
    return joint_sizes(shapes, "img_in", "txt_in") | marked


def _for_comfy(tensors: dict[str, StoredTensor], config: Mapping[str, Any]) -> dict[str, StoredTensor]:
    return tensors | export.unread({ZERO_TIME_MARKER: (0,)} if config.get("zero_cond_t") else {}, "float32")


TRANSFORMER = Architecture(
    title="Qwen-Image's transformer",
    markers=("transformer_blocks.0.img_mod.1.weight",),
    for_comfy=_for_comfy,
    gguf_name="qwen_image",
    sizes=_transformer_sizes,
    lora_prefixes=DENOISER_LORA_PREFIXES,
)
AUTOENCODER = Architecture(
    title="Qwen-Image's autoencoder",
    markers=("decoder.mid_block.attentions.0.to_qkv.weight",),
    translations={"decoder.middle.1.to_qkv.weight": _from_wan_names},
)


class _VisionTower(Component):
    """The text encoder's files hold the tower. Only GGUF keeps it in a file of its own, the `mmproj`."""

    architecture = encoders.QWEN2_VL_TOWER

    def from_folder(self, checkpoint: PipelineCheckpoint, name: str, folder: Path) -> PipelineCheckpoint:
        return checkpoint

    def from_part(self, checkpoint: PipelineCheckpoint, name: str, source: Path) -> PipelineCheckpoint:
        tensors = _text_encoder_tensors(True, network_in(source, encoders.QWEN2_VL_TOWER, name))
        own = renamed(tensors, lambda name: name.removeprefix("visual."))
        return checkpoint.with_tensors("text_encoder.visual", own)


def _components(edits: bool) -> dict[str, Component]:
    for_editing = {"vision": _VisionTower(), "processor": JsonFile("preprocessor_config.json")}
    return {
        "text_encoder": NetworkFiles(encoders.QWEN2_VL, partial(_text_encoder_tensors, edits)),
        "transformer": NetworkFiles(TRANSFORMER, unused=ZERO_TIME_MARKER),
        "vae": NetworkFiles(AUTOENCODER, autoencoder_files.for_one_frame, unused=r"\.time_conv\."),
        "tokenizer": TokenizerFiles(partial(from_vocab_and_merges, pre_tokenizer="qwen2")),
        "scheduler": SCHEDULER,
        **(for_editing if edits else {}),
    }


def _after_parts(before: PipelineCheckpoint, after: PipelineCheckpoint, parts: Parts) -> PipelineCheckpoint:
    if not variant_of(after.settings).max_pictures:
        return after
    if "text_encoder" in parts and f"text_encoder.{PATCH_EMBEDDING}" not in after.tensors:
        raise JaxqError(
            f"{parts['text_encoder']} has no vision tower, which editing needs: "
            "add its mmproj file with --part vision=FILE"
        )
    # Edit-2511 modulates its input pictures at time 0 and Edit-2509 does not, with the same shapes.
    source, at_time_zero = parts.get("transformer"), after.settings["transformer"].get("zero_cond_t")
    other = "2509" if at_time_zero else "2511"
    if source and source.is_file() and re.search(f"edit[-_. ]?{other}", source.name, re.IGNORECASE):
        raise JaxqError(
            f"{source} is named as an Edit-{other}, which {after.path} would run wrongly: "
            f"give Qwen/Qwen-Image-Edit-{other} as the pipeline or, if the name is wrong, rename the file"
        )
    return after


def _repository_for(file: Path, tensors: Tensors) -> str:
    """The Edit models have Qwen-Image's shapes, so only a file's name tells them apart."""
    if all(name.startswith("visual.") for name in tensors):
        return "Qwen/Qwen-Image-Edit-2509 --input photo.png"
    month = "".join(f"-{month}" for month in ("2509", "2511") if month in file.name)
    is_edit = "edit" in file.name.lower()
    return f"Qwen/Qwen-Image-Edit{month} --input photo.png" if is_edit else "Qwen/Qwen-Image"


def _text_encoder_tensors(edits: bool, tensors: Tensors) -> Tensors:
    """transformers has moved both towers under `model`. The older names are the module's."""

    def rename(name: str) -> str | None:
        name = name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
        return None if name.startswith("lm_head.") or (name.startswith("visual.") and not edits) else name

    own = renamed(tensors, rename)
    if PATCH_EMBEDDING in own:
        own[PATCH_EMBEDDING] = rearranged(own[PATCH_EMBEDDING], lambda k: k.reshape(len(k), -1))
    return own


def _for_diffusers(checkpoint: PipelineCheckpoint) -> export.DiffusersLayout:
    merger = {f"merger.mlp.{i}.{part}": axes for i in (0, 2) for part, axes in (("weight", 2), ("bias", 1))}
    config, encoder = qwen_exports.with_tower(
        checkpoint, {"merger.ln_q.weight": 1, **merger}, fullatt_block_indexes=[]
    )
    subfolders = {
        "text_encoder": export.encoder(
            "Qwen2_5_VLForConditionalGeneration", qwen_exports.with_tied_head(config), encoder
        ),
        "transformer": export.network(checkpoint, "transformer", "QwenImageTransformer2DModel"),
        "vae": autoencoder_files.subfolder(checkpoint, "AutoencoderKLQwenImage", has_time_axis=True),
        "tokenizer": qwen_exports.tokenizer(checkpoint),
        "scheduler": export.scheduler(checkpoint),
    }
    if variant_of(checkpoint.settings).max_pictures:
        subfolders["processor"] = qwen_exports.processor(
            checkpoint, "Qwen2VLProcessor", subfolders["tokenizer"]
        )
    return export.DiffusersLayout(checkpoint.settings["pipeline"], subfolders)


FAMILY = ImageFamily(
    title="Qwen-Image",
    pipeline=QwenImagePipeline,
    config="qwen-image",
    recognises=lambda folder: diffusers.pipeline_class(folder) in VARIANTS,
    read_index=lambda folder: {"pipeline": diffusers.pipeline_class(folder)},
    components=_components(edits=True),
    variant_components=lambda settings: _components(edits=variant_of(settings).max_pictures > 0),
    after_parts=_after_parts,
    for_diffusers=_for_diffusers,
    lora_pattern="transformer_blocks_",
    repository_for=_repository_for,
)
