"""Writing a language model as a folder that transformers opens."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import EMBEDDING, Checkpoint, Spec, StoredTensor
from jaxq.formats.files import write_json
from jaxq.formats.hf.config import config_json
from jaxq.formats.hf.float_layers import stays_in_floats, why_no_packed_experts
from jaxq.formats.hf.methods.compressed_tensors_writer import cannot_hold, write_weights
from jaxq.formats.hf.names import transformers_tensors
from jaxq.formats.tensors.model_form import Written
from jaxq.formats.tensors.repack import warn_of_widening
from jaxq.formats.tensors.views import unpacked
from jaxq.formats.tokenizers.hf import write_template_files, write_vocabulary
from jaxq.formats.vision.folder import multimodal_json, picture_tokens, write_processor
from jaxq.kernels.weights.codes import E2M1
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.language.families import FAMILIES

WEIGHTS = "model.safetensors"

# The modules beside the decoder. A tied head is one too, though it has no tensor.
_OTHER_PARTS = (
    "lm_head",
    r"(.*\.)?(vision_\w+|visual|embed_vision|multi_modal_projector|connector)\..*",
    r"mtp\..*",
)
_MXFP4_SETTINGS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def write_hf(checkpoint: Checkpoint, folder: Path) -> None:
    config, source = checkpoint.config, checkpoint.path
    tower = checkpoint.open_tower() if checkpoint.open_tower else None
    settings = config_json(config, source)
    if checkpoint.open_head:
        checkpoint = dataclasses.replace(checkpoint, tensors={**checkpoint.tensors, **checkpoint.open_head()})
        settings["text_config"]["mtp_num_hidden_layers"] = 1
    if tower:
        tower = dataclasses.replace(tower, tensors={name: unpacked(t) for name, t in tower.tensors.items()})
        settings = multimodal_json(tower, checkpoint, settings)
    elif settings["architectures"][0].endswith("ForConditionalGeneration"):
        raise JaxqError(
            f"transformers opens {source} only with its vision tower: name that with --part vision=FILE"
        )
    else:
        settings = settings.get("text_config", settings)
    has_mxfp4 = _has_mxfp4_experts(checkpoint)
    _require_readable_experts(checkpoint, has_mxfp4)
    # MXFP4's method packs nothing but experts.
    tensors = widened(
        checkpoint.tensors, lambda name: ".experts." not in name if has_mxfp4 else stays_in_floats(name)
    )
    written = transformers_tensors(dataclasses.replace(checkpoint, tensors=tensors), tower)
    folder.mkdir()
    if has_mxfp4:
        written, settings["quantization_config"] = _in_blocks(written), _MXFP4_SETTINGS
    settings |= write_weights(written, folder / WEIGHTS, _OTHER_PARTS, pools=bool(checkpoint.pipeline))
    settings |= dtype_settings(checkpoint.tensors[EMBEDDING].spec) | {"general": dict(checkpoint.about)}
    if vocabulary := checkpoint.vocabulary:
        tokens = picture_tokens(tower, vocabulary) if tower else None
        settings |= write_vocabulary(vocabulary, folder, source, tokens)
        write_template_files(folder)
    if tower:
        write_processor(tower, folder)
    write_json(folder / "config.json", settings)


def widened(
    tensors: Mapping[str, StoredTensor], is_dense: Callable[[str], bool] = stays_in_floats
) -> dict[str, StoredTensor]:
    """The tensors, with those that must be dense in float32, which holds their values exactly."""
    names = [name for name, t in tensors.items() if isinstance(t.spec, PackedWeight) and is_dense(name)]
    warn_of_widening("hf", [f"{name} in float32" for name in names])
    return {**tensors, **{name: unpacked(tensors[name]) for name in names}}


def dtype_settings(embedding: Spec) -> dict[str, str]:
    """The type of the arithmetic, under both its keys. It is bfloat16 unless floats say otherwise."""
    dtype = "bfloat16" if isinstance(embedding, PackedWeight) else embedding.dtype.name
    return {"dtype": dtype, "torch_dtype": dtype}


def _expert_weights(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    return {
        name: t
        for name, t in checkpoint.tensors.items()
        if re.fullmatch(r"model\..*\.experts\..*weight", name)
    }


def _has_mxfp4_experts(checkpoint: Checkpoint) -> bool:
    """Whether these are gpt-oss's experts as published, for which transformers has a method of its own."""
    specs = [tensor.spec for tensor in _expert_weights(checkpoint).values()]
    return FAMILIES[checkpoint.config.model_type].hf.interleaved_experts and all(
        isinstance(spec, PackedWeight)
        and (spec.code, spec.scale_code, spec.is_transformed) == (E2M1, "e8m0", False)
        for spec in specs
    )


def _require_readable_experts(checkpoint: Checkpoint, has_mxfp4: bool) -> None:
    for name, tensor in {} if has_mxfp4 else _expert_weights(checkpoint).items():
        is_nvfp4 = getattr(tensor.spec, "scale_code", None) == "e4m3"
        if isinstance(tensor.spec, PackedWeight) and (
            cause := why_no_packed_experts(checkpoint.config, is_nvfp4)
        ):
            raise cannot_hold(Written(name, tensor, ()), cause)


def _in_blocks(written: Mapping[str, Written]) -> dict[str, Written]:
    """Each stack of MXFP4 experts as two arrays of bytes: `_blocks` of 32 codes, and their `_scales`."""

    def part(entry: Written, array: str, *last: int) -> Written:
        def read() -> np.ndarray:
            weight: Any = entry.tensor.read()
            if (np.asarray(weight.super_scales) != 1).any():
                raise cannot_hold(entry, "MXFP4 whose scales were trained")
            return np.ascontiguousarray(getattr(weight, array)).view(np.uint8)

        shape = (*entry.shape[:-1], entry.shape[-1] // 32, *last)
        return Written(
            entry.name, StoredTensor(jax.ShapeDtypeStruct(shape, np.uint8), read, entry.tensor.file), shape
        )

    arrays: dict[str, Written] = {}
    for name, entry in written.items():
        if isinstance(entry.tensor.spec, PackedWeight):
            arrays |= {f"{name}_blocks": part(entry, "codes", 16), f"{name}_scales": part(entry, "scales")}
        else:
            arrays[name] = entry
    return arrays
