"""A tower in a Hugging Face or MLX folder, where it shares the language model's files."""

import dataclasses
import json
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxq.fields import Fields
from jaxq.formats.checkpoint import Checkpoint, StoredTensor, Vocabulary
from jaxq.formats.files import read_fields, write_json
from jaxq.formats.tensors.model_form import Written
from jaxq.formats.tensors.other_parts import is_vision
from jaxq.formats.tensors.views import rearranged
from jaxq.formats.vision.checkpoint import (
    OpenTower,
    TowerCheckpoint,
    channel_statistics,
    checked_tower,
    tower_config,
    tower_shapes,
    towers_for,
)
from jaxq.models.language.config import DecoderConfig
from jaxq.models.vision.family import FolderForm, Preprocessing, TowerFamily
from jaxq.models.vision.tower import TowerConfig

PREPROCESSOR = "preprocessor_config.json"
_PILLOW_FILTERS = range(6)
# SmolVLM's processor never makes a picture's longer side more than this.
_LONGEST_EDGE = 4096


def tower_in_folder(
    folder: Path, fields: Fields, stored: Mapping[str, StoredTensor], decoder: DecoderConfig
) -> OpenTower | None:
    """None unless the folder has a tower of a kind that jaxq runs. `fields` is its `config.json`."""
    family = family_of(fields, decoder)
    own = {name: tensor for name, tensor in stored.items() if is_vision(name)}
    return cache(partial(_open, folder, fields, own, family, decoder)) if family and own else None


def family_of(fields: Fields, decoder: DecoderConfig) -> TowerFamily | None:
    for family in towers_for(decoder) if "vision_config" in fields else ():
        if fields.text("model_type") in (family.decoders[decoder.model_type].model_type, *family.hf.aliases):
            return family
    return None


def read_config(fields: Fields, family: TowerFamily, decoder: DecoderConfig) -> TowerConfig:
    return tower_config(family, family.hf.read(fields) | {"out_hidden_size": decoder.hidden_size}, fields)


def _open(
    folder: Path, fields: Fields, stored: dict[str, StoredTensor], family: TowerFamily, decoder: DecoderConfig
) -> TowerCheckpoint:
    config = read_config(fields, family, decoder)
    shapes, tensors = tower_shapes(family, config), {}
    for stored_name, tensor in stored.items():
        name = _module_name(stored_name, family.hf)
        if family.hf.kernel and name == family.hf.kernel[0] and len(tensor.spec.shape) > 2:
            tensor = rearranged(tensor, _flat_kernel)
        elif not tensor.spec.shape and name in shapes:
            tensor = rearranged(tensor, np.atleast_1d)
        # Only a SigLIP that stands alone uses its head, and old exports hold a constant list of positions.
        if not name.startswith("head.") and not name.endswith(("position_ids", "inv_freq")):
            tensors[name] = tensor
    preprocessing = _read_preprocessing(folder, family.preprocessing(config), config)
    return checked_tower(
        TowerCheckpoint(
            path=str(folder), family=family, config=config, preprocessing=preprocessing, tensors=tensors
        )
    )


def _module_name(name: str, form: FolderForm) -> str:
    pairs = [*form.prefixes.items(), *form.mlx_prefixes.items(), *form.other_prefixes]
    own = {stored.removeprefix("model."): own for own, stored in pairs}
    name = name.removeprefix("model.")
    prefix = max(filter(name.startswith, own), key=len, default="")
    return own.get(prefix, "") + name.removeprefix(prefix)


def _flat_kernel(kernel: np.ndarray) -> np.ndarray:
    """MLX has a convolution's channels last."""
    channels_first = kernel if kernel.shape[1] == 3 else np.moveaxis(kernel, -1, 1)
    return channels_first.reshape(len(kernel), -1)


def _read_preprocessing(folder: Path, usual: Preprocessing, config: TowerConfig) -> Preprocessing:
    """As in transformers, the processor's own file outranks the older one."""
    fields = read_fields(folder / "processor_config.json", optional=True).child("image_processor", {})
    if not fields.values:
        fields = read_fields(folder / PREPROCESSOR, optional=True)
    for key in ("do_resize", "do_rescale"):
        fields.require(key, True)
    fields.require("do_pan_and_scan", False)
    fields.require("resample", *_PILLOW_FILTERS)
    if abs(fields.number("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        raise fields.error("rescale_factor is supported only as 1/255")
    own: dict[str, Any] = {"resample": fields.count("resample", usual.resample)}
    if fields.flag("do_normalize", True):
        own["mean"] = channel_statistics(fields, "image_mean", usual.mean)
        own["std"] = channel_statistics(fields, "image_std", usual.std)
    else:
        own |= {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
    size = fields.child("size", {})
    match usual.resizing:
        case "tiles":
            fields.child("max_image_size", {}).require("longest_edge", config.square_size)
            own["longest_edge"] = min(size.size("longest_edge", usual.longest_edge), _LONGEST_EDGE)
            own["splits"] = fields.flag("do_image_splitting", True)
        case "within_area":  # Qwen's edges are areas.
            own["min_pixels"] = fields.size("min_pixels", size.size("shortest_edge", usual.min_pixels))
            own["max_pixels"] = fields.size("max_pixels", size.size("longest_edge", usual.max_pixels))
        case "fill_budget":
            own["tokens"] = fields.size("max_soft_tokens", usual.tokens)
    return dataclasses.replace(usual, **own)


def preprocessor_json(tower: TowerCheckpoint) -> dict[str, Any]:
    """The inverse of `_read_preprocessing`."""
    own, config = tower.preprocessing, tower.config
    cells = {"patch_size": config.patch_size}
    by_resizing: dict[str, dict[str, Any]] = {
        "square": {"size": {"height": config.square_size, "width": config.square_size}},
        "tiles": {
            "size": {"longest_edge": own.longest_edge},
            "max_image_size": {"longest_edge": config.square_size},
            "do_image_splitting": own.splits,
        },
        "within_area": {
            **cells,
            "merge_size": config.spatial_merge_size,
            "size": {"shortest_edge": own.min_pixels, "longest_edge": own.max_pixels},
        },
        "fill_budget": {
            **cells,
            "pooling_kernel_size": config.spatial_merge_size,
            "max_soft_tokens": own.tokens,
        },
    }
    return {
        "image_processor_type": tower.family.hf.processor,
        "resample": own.resample,
        "do_normalize": True,
        "image_mean": list(own.mean),
        "image_std": list(own.std),
        **by_resizing[own.resizing],
    }


def write_processor(tower: TowerCheckpoint, folder: Path) -> None:
    write_json(folder / PREPROCESSOR, preprocessor_json(tower))
    if settings := tower.family.hf.processor_settings(tower.config):
        write_json(folder / "processor_config.json", settings)


def picture_tokens(tower: TowerCheckpoint, vocabulary: Vocabulary) -> dict[str, Any]:
    """What the processor needs in `tokenizer_config.json`."""
    known = _added_tokens(vocabulary)
    named = {key: token for key, token in tower.family.hf.named_tokens.items() if token in known}
    return {"extra_special_tokens": named} if named else {}


def _added_tokens(vocabulary: Vocabulary | None) -> dict[str, int]:
    tokenizer = json.loads(vocabulary.tokenizer_json) if vocabulary and vocabulary.tokenizer_json else {}
    return {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}


def multimodal_json(tower: TowerCheckpoint, checkpoint: Checkpoint, text: dict[str, Any]) -> dict[str, Any]:
    """The `config.json` of a decoder with its tower, given that of the decoder alone."""
    decoder, token_ids = checkpoint.config, _added_tokens(checkpoint.vocabulary)
    form, multimodal = tower.family.hf, tower.family.decoders[decoder.model_type]
    return {
        "architectures": [multimodal.class_name],
        "model_type": multimodal.model_type,
        "tie_word_embeddings": decoder.tie_word_embeddings,
        "text_config": text.get("text_config", text),
        **form.write(tower.config),
        **{key: token_ids[token] for key, token in form.token_keys.items() if token in token_ids},
    }


def folder_tensors(tower: TowerCheckpoint, for_mlx: bool) -> dict[str, Written]:
    """The tensors under mlx-vlm's names, or under transformers'."""
    form, written = tower.family.hf, {}
    prefixes = form.mlx_prefixes if for_mlx else form.prefixes
    for name, tensor in tower.tensors.items():
        if form.kernel and name == form.kernel[0]:
            tensor = rearranged(tensor, partial(_as_kernel, form.kernel[1](tower.config), for_mlx))
        shape = () if tensor.spec.shape == (1,) else tuple(tensor.spec.shape)
        prefix = max(filter(name.startswith, prefixes), key=len)
        written[prefixes[prefix] + name.removeprefix(prefix)] = Written(name, tensor, shape)
    return written


def _as_kernel(shape: tuple[int, ...], channels_last: bool, weight: np.ndarray) -> np.ndarray:
    kernel = weight.reshape(len(weight), *shape)
    return np.moveaxis(kernel, 1, -1) if channels_last else kernel
