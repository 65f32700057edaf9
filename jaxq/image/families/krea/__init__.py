"""Krea 2, raw and distilled, and how its files are read."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxq.formats.comfy.names import LayerTable, Rules, in_original_names, renamed_by_rules, renamed_by_table
from jaxq.formats.comfy.networks import DENOISER_LORA_PREFIXES, Architecture, Shapes
from jaxq.formats.comfy.tensors import Tensors
from jaxq.formats.files import read_fields
from jaxq.formats.tensors.views import rearranged, unpacked
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.image.export import diffusers as export
from jaxq.image.families import ImageFamily, Parts, encoders, qwen3, qwen_exports, qwen_image
from jaxq.image.families.krea.pipeline import TAPS, KreaPipeline
from jaxq.image.families.qwen_image import autoencoder_files
from jaxq.image.loading import diffusers
from jaxq.image.loading.components import SCHEDULER, NetworkFiles
from jaxq.runtime.random_weights import named_config

_PUBLISHED_NAME = re.compile(r"(?<![a-z])(?:(?P<distilled>turbo)|raw)(?![a-z])", re.IGNORECASE)

_BLOCK_LISTS = {
    "blocks": "transformer_blocks",
    "txtfusion.layerwise_blocks": "text_fusion.layerwise_blocks",
    "txtfusion.refiner_blocks": "text_fusion.refiner_blocks",
}
_IN_A_BLOCK = {
    "prenorm": "norm1",
    "postnorm": "norm2",
    **{f"attn.w{part}": f"attn.to_{part}" for part in "qkv"},
    **{f"attn.qknorm.{part}norm": f"attn.norm_{part}" for part in "qk"},
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    **{f"mlp.{part}": f"ff.{part}" for part in ("gate", "up", "down")},
}
_LAYERS: LayerTable = {
    "first": "img_in",
    "tmlp.0": "time_embed.linear_1",
    "tmlp.2": "time_embed.linear_2",
    "tproj.1": "time_mod_proj",
    "txtmlp.0": "txt_in.norm",
    "txtmlp.1": "txt_in.linear_1",
    "txtmlp.3": "txt_in.linear_2",
    "txtfusion.projector": "text_fusion.projector",
    "last.norm": "final_layer.norm",
    "last.linear": "final_layer.linear",
    **{
        f"{their_list}.#.{their_layer}": f"{blocks}.#.{layer}"
        for their_list, blocks in _BLOCK_LISTS.items()
        for their_layer, layer in _IN_A_BLOCK.items()
    },
}
_TABLES: Rules = (
    (r"^blocks\.([0-9]+)\.mod\.lin$", r"transformer_blocks.\1.scale_shift_table"),
    (r"^last\.modulation\.lin$", "final_layer.scale_shift_table"),
)
_ORIGINAL_TABLES: Rules = (
    (r"^transformer_blocks\.([0-9]+)\.scale_shift_table$", r"blocks.\1.mod.lin"),
    (r"^final_layer\.scale_shift_table$", "last.modulation.lin"),
)


def _from_original(tensors: Tensors) -> Tensors:
    """The original keeps a block's table flat, and GGUF may drop the projector's axis of one."""
    result = renamed_by_rules(_TABLES, renamed_by_table(_LAYERS, tensors))
    for name, tensor in result.items():
        rows = 1 if name == "text_fusion.projector.weight" else 6 if name.endswith("_shift_table") else 0
        if rows and len(shape := tensor.spec.shape) == 1 and shape[0] % rows == 0:
            result[name] = rearranged(unpacked(tensor), lambda flat, rows=rows: flat.reshape(rows, -1))  # type: ignore[misc]
    return result


def _for_comfy(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    result = renamed_by_rules(_ORIGINAL_TABLES, in_original_names(_LAYERS, tensors, gains="scale"))
    return {name: rearranged(t, np.ravel) if name.endswith(".mod.lin") else t for name, t in result.items()}


def _sizes(shapes: Shapes) -> dict[str, Any]:
    block, text_block = "transformer_blocks.0", "text_fusion.refiner_blocks.0"
    head_dim, text_head_dim = (shapes.size(f"{each}.attn.norm_q") for each in (block, text_block))
    return {
        "in_channels": shapes.size("img_in", 1),
        "num_layers": shapes.count("transformer_blocks"),
        "attention_head_dim": head_dim,
        "num_attention_heads": shapes.size(f"{block}.attn.to_q") // head_dim,
        "num_key_value_heads": shapes.size(f"{block}.attn.to_k") // head_dim,
        "intermediate_size": shapes.size(f"{block}.ff.up"),
        "text_hidden_dim": shapes.size("txt_in.norm"),
        "num_text_layers": shapes.size("text_fusion.projector", 1),
        "text_num_attention_heads": shapes.size(f"{text_block}.attn.to_q") // text_head_dim,
        "text_num_key_value_heads": shapes.size(f"{text_block}.attn.to_k") // text_head_dim,
        "text_intermediate_size": shapes.size(f"{text_block}.ff.up"),
        "num_layerwise_text_blocks": shapes.count("text_fusion.layerwise_blocks"),
        "num_refiner_text_blocks": shapes.count("text_fusion.refiner_blocks"),
    }


TRANSFORMER = Architecture(
    title="Krea 2's transformer",
    markers=("text_fusion.projector.weight",),
    translations={"txtfusion.projector.weight": _from_original},
    for_comfy=_for_comfy,
    gguf_name="krea2",
    sizes=_sizes,
    lora_prefixes=DENOISER_LORA_PREFIXES,
    original_layers=_LAYERS,
)


def _recognises(folder: Path) -> bool:
    return diffusers.pipeline_class(folder) == "Krea2Pipeline"


def _read_index(folder: Path) -> dict[str, Any]:
    index, usual = read_fields(folder / "model_index.json"), named_config(FAMILY.config)["settings"]
    index.require("patch_size", 2)
    return {"is_distilled": index.flag("is_distilled"), TAPS: index.items(TAPS, int, usual[TAPS])}


def _after_parts(before: PipelineCheckpoint, after: PipelineCheckpoint, parts: Parts) -> PipelineCheckpoint:
    """Raw and distilled transformers have the same shapes. Only an index or a name tells them apart."""
    if not (source := parts.get("transformer")):
        return after
    if _recognises(its_pipeline := (source if source.is_dir() else source.parent).parent):
        return after.with_settings("is_distilled", _read_index(its_pipeline)["is_distilled"])
    named = _PUBLISHED_NAME.search(source.name)
    return after.with_settings("is_distilled", bool(named["distilled"])) if named else after


def _for_diffusers(checkpoint: PipelineCheckpoint) -> export.DiffusersLayout:
    subfolders = {
        "text_encoder": qwen_exports.qwen3_vl(checkpoint, with_head=False),
        "transformer": export.network(checkpoint, "transformer", "Krea2Transformer2DModel"),
        "vae": autoencoder_files.subfolder(checkpoint, "AutoencoderKLQwenImage", has_time_axis=True),
        "tokenizer": qwen_exports.tokenizer(checkpoint),
        "scheduler": export.scheduler(checkpoint),
    }
    options = {key: checkpoint.settings[key] for key in ("is_distilled", TAPS)}
    return export.DiffusersLayout("Krea2Pipeline", subfolders, {**options, "patch_size": 2})


FAMILY = ImageFamily(
    title="Krea 2",
    pipeline=KreaPipeline,
    config="krea-2",
    recognises=_recognises,
    read_index=_read_index,
    components={
        "text_encoder": qwen3.Qwen3Files(encoders.QWEN3, qwen3.encoder_tensors, r"visual\.", is_vl=True),
        "transformer": NetworkFiles(TRANSFORMER),
        "vae": qwen_image.FAMILY.components["vae"],
        "tokenizer": qwen3.TOKENIZER,
        "scheduler": SCHEDULER,
    },
    borrowed_parts=("text_encoder", "vae"),
    after_parts=_after_parts,
    for_diffusers=_for_diffusers,
    lora_pattern="te?xt_?fusion|blocks_[0-9]+_(attn_(w[qkvo]|to_gate)|ff_(gate|up|down))_",
    repository_for=lambda file, tensors: f"krea/Krea-2-{'Raw' if 'raw' in file.name.lower() else 'Turbo'}",
)
