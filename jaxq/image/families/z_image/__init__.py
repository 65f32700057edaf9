"""Z-Image and Z-Image Turbo, and how their files are read."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.comfy.names import LayerTable, in_original_names, renamed_by_table
from jaxq.formats.comfy.networks import DENOISER_LORA_PREFIXES, Architecture, Shapes
from jaxq.formats.files import read_fields
from jaxq.formats.tensors.views import rearranged, unpacked
from jaxq.image.checkpoint import PipelineCheckpoint, published_name
from jaxq.image.export import diffusers as export
from jaxq.image.families import ImageFamily, Parts, encoders, flux, qwen3, qwen_exports
from jaxq.image.families.z_image.pipeline import ZImagePipeline
from jaxq.image.loading import diffusers
from jaxq.image.loading.components import SCHEDULER, NetworkFiles, Tensors, renamed
from jaxq.models.image.z_image.transformer import PATCH
from jaxq.runtime.random_weights import named_config

_NAMED_AS_BASE = re.compile(r"(?<![a-z])base(?![a-z])|^z[-_]image[-_](bf16|fp8|int8|q[0-9])", re.IGNORECASE)
# diffusers passes over a key of the index that begins with an underscore.
_DISTILLED_MARK = "_is_distilled"


def _attention_layers(blocks: str) -> LayerTable:
    attention = f"{blocks}.#.attention"
    return {
        f"{attention}.qkv": {f"{attention}.to_{part}": 1 for part in "qkv"},
        f"{attention}.out": f"{attention}.to_out.0",
        f"{attention}.q_norm": f"{attention}.norm_q",
        f"{attention}.k_norm": f"{attention}.norm_k",
    }


_LAYERS: LayerTable = {
    "x_embedder": f"all_x_embedder.{PATCH}",
    "final_layer.linear": f"all_final_layer.{PATCH}.linear",
    "final_layer.adaLN_modulation.1": f"all_final_layer.{PATCH}.adaLN_modulation.1",
    **_attention_layers("layers"),
    **_attention_layers("noise_refiner"),
    **_attention_layers("context_refiner"),
}


def _sizes(shapes: Shapes) -> dict[str, Any]:
    width = shapes.size("cap_embedder.1")
    return {
        "in_channels": shapes.size(f"all_x_embedder.{PATCH}", 1) // 4,
        "dim": width,
        "n_layers": shapes.count("layers"),
        "n_refiner_layers": shapes.count("noise_refiner"),
        "n_heads": width // shapes.size("layers.0.attention.norm_q"),
        "cap_feat_dim": shapes.size("cap_embedder.1", 1),
    }


TRANSFORMER = Architecture(
    title="Z-Image's transformer",
    markers=("cap_pad_token", "noise_refiner.0.attention.to_q.weight"),
    translations={"noise_refiner.0.attention.qkv.weight": partial(renamed_by_table, _LAYERS)},
    for_comfy=lambda tensors, config: in_original_names(_LAYERS, tensors),
    gguf_name="lumina2",
    sizes=_sizes,
    lora_prefixes=DENOISER_LORA_PREFIXES,
    original_layers=_LAYERS,
)


def _transformer_tensors(tensors: Tensors) -> Tensors:
    """GGUF may drop the leading axis of the two learned tokens."""
    tokens = {name: unpacked(tensor) for name, tensor in tensors.items() if name.endswith("_pad_token")}
    return {**tensors, **{name: rearranged(tensor, np.atleast_2d) for name, tensor in tokens.items()}}


def _is_turbo(path: Path) -> bool:
    """Turbo has the base model's shapes and configs. Only a name, or jaxq's mark in an export, tells it."""
    is_named = "turbo" in f"{published_name(path)} {path.name}".lower()
    if not path.is_dir():
        return is_named
    return read_fields(path / "model_index.json", optional=True).flag(_DISTILLED_MARK, is_named)


def _after_parts(before: PipelineCheckpoint, after: PipelineCheckpoint, parts: Parts) -> PipelineCheckpoint:
    if not (source := parts.get("transformer")):
        return after
    source = source.parent if source.name == "transformer" else source
    if _is_turbo(source):
        if "scheduler" not in parts:
            after = after.with_settings("scheduler", named_config(FAMILY.config)["settings"]["scheduler"])
        return after.with_settings("is_distilled", True)
    if after.settings["is_distilled"] and _NAMED_AS_BASE.search(source.name):
        raise JaxqError(
            f"{source} is named as the base Z-Image, and {after.path} would sample it as Turbo: "
            "give Tongyi-MAI/Z-Image as the pipeline or, if the name is wrong, rename the file"
        )
    return after


def _for_diffusers(checkpoint: PipelineCheckpoint) -> export.DiffusersLayout:
    encoder = renamed(checkpoint.tensors_of("text_encoder"), lambda name: name.removeprefix("model."))
    subfolders = {
        "text_encoder": export.encoder("Qwen3Model", export.config_of(checkpoint, "text_encoder"), encoder),
        "transformer": export.network(checkpoint, "transformer", "ZImageTransformer2DModel"),
        "vae": export.network(checkpoint, "vae", "AutoencoderKL"),
        "tokenizer": qwen_exports.tokenizer(checkpoint),
        "scheduler": export.scheduler(checkpoint),
    }
    options = {_DISTILLED_MARK: checkpoint.settings["is_distilled"]}
    return export.DiffusersLayout("ZImagePipeline", subfolders, options)


FAMILY = ImageFamily(
    title="Z-Image",
    pipeline=ZImagePipeline,
    config="z-image-turbo",
    recognises=lambda folder: diffusers.pipeline_class(folder) == "ZImagePipeline",
    read_index=lambda folder: {"is_distilled": _is_turbo(folder)},
    components={
        "text_encoder": qwen3.Qwen3Files(encoders.QWEN3, qwen3.encoder_tensors, is_vl=False),
        "transformer": NetworkFiles(TRANSFORMER, _transformer_tensors, unused=r"^norm_final\.weight$"),
        "vae": flux.FAMILY.components["vae"],
        "tokenizer": qwen3.TOKENIZER,
        "scheduler": SCHEDULER,
    },
    borrowed_parts=("text_encoder", "vae"),
    after_parts=_after_parts,
    for_diffusers=_for_diffusers,
    lora_pattern="layers_[0-9]+_(attention_(to_|qkv)|adaLN)",
    repository_for=lambda file, tensors: (
        "Tongyi-MAI/Z-Image" if _NAMED_AS_BASE.search(file.name) else "Tongyi-MAI/Z-Image-Turbo"
    ),
)
