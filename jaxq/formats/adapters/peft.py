"""PEFT's folder: `adapter_config.json` and `adapter_model.safetensors`."""

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.about import public_name
from jaxq.formats.adapters.lora import PEFT_CONFIG, PEFT_PREFIX, PEFT_WEIGHTS, StoredLoRA, lora_layers
from jaxq.formats.checkpoint import Checkpoint, StoredTensor, Tensor
from jaxq.formats.files import read_fields, write_json
from jaxq.formats.hf import safetensors
from jaxq.formats.hf.names import model_name
from jaxq.formats.tensors.other_parts import language_tensors
from jaxq.formats.tensors.views import dense_blocks, transposed
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.language.adapters import EMBEDDING, HEAD
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.families import FAMILIES

_EMBEDDING_FACTOR = re.compile(r"\.lora_embedding_([AB])(\.\w+)?$")
_FROZEN = ".base_layer.weight"
# The settings that only record the training, or say what the tensors' names and shapes say too.
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "megatron_core", "runtime_config", "qalora_group_size", "eva_config", "velora_config"),
)
# The families that are published inside a multimodal model, from this width up. A GGUF does not say so.
_MULTIMODAL_FROM_WIDTH = {"gemma3_text": 2560, "gemma4_text": 1536}


def read_peft_adapter(file: Path, settings: Fields, base: Checkpoint) -> dict[str, StoredLoRA]:
    tensors = {
        _EMBEDDING_FACTOR.sub(r".lora_\1.weight", name).removeprefix(PEFT_PREFIX): tensor
        for name, tensor in safetensors.open_files([file]).items()
    }
    # With an adapted embedding or output layer, PEFT saves a copy of the base's own frozen weight.
    frozen = {
        name.removesuffix(_FROZEN): tensors.pop(name) for name in list(tensors) if name.endswith(_FROZEN)
    }
    updates = with_model_names(lora_layers(tensors, {"": settings}, file), base.config, file)
    for layer, copy in with_model_names(frozen, base.config, file).items():
        if layer not in updates:
            raise JaxqError(f"{file}: {brief(layer + _FROZEN)} is a whole weight, and jaxq applies only LoRA")
        updates[layer] = _checking_frozen(updates[layer], copy, base, layer)
    if settings.flag("ensure_weight_tying"):
        updates = with_tied_head(updates, base.config)
    _require_all_read(settings)
    return updates


def with_tied_head(updates: dict[str, StoredLoRA], config: DecoderConfig) -> dict[str, StoredLoRA]:
    """Where the embedding is the output layer too, its update applies in both places."""
    if not config.tie_word_embeddings or not (table := updates.get(EMBEDDING)):
        return updates
    return {HEAD: StoredLoRA(transposed(table.up), transposed(table.down), table.scale)} | updates


def _require_all_read(settings: Fields) -> None:
    """Refuses an unknown setting that is not empty: each new variant of LoRA is turned on by one."""
    settings.require("task_type", "CAUSAL_LM", "FEATURE_EXTRACTION")
    settings.accept(*_WITHOUT_EFFECT, "lora_alpha", "alpha_pattern", "use_rslora")
    for key in settings.unread():
        settings.require(key, False, [], {}, "")


def _checking_frozen(update: StoredLoRA, copy: StoredTensor, base: Checkpoint, layer: str) -> StoredLoRA:
    """Makes reading the update check that PEFT's `copy` of the base's weight equals the base's own."""
    own = base.tensors.get(f"{layer}.weight", base.tensors[f"{EMBEDDING}.weight"])
    differs = JaxqError(
        f"{copy.file}: {brief(layer + _FROZEN)} is not the model's own weight, as when tokens were added: "
        "give the base that it was trained on, or merge the two with PEFT and give the result"
    )
    if copy.spec.shape != own.spec.shape:
        raise differs
    # Relative to a row's norm: 2% for 16-bit floats, and a bound on the RTN error of a quantized base.
    tolerance = 0.02 + (4 / 2**own.spec.code.bits if isinstance(own.spec, PackedWeight) else 0)

    def read() -> Tensor:
        for (_, theirs), (_, ours) in zip(dense_blocks(copy.read()), dense_blocks(own.read()), strict=True):
            theirs, ours = np.asarray(theirs, np.float32), np.asarray(ours, np.float32)
            sizes = np.linalg.norm(theirs, axis=1)
            if (np.linalg.norm(theirs - ours, axis=1) > tolerance * np.maximum(sizes, sizes.mean())).any():
                raise differs
        return update.down.read()

    return dataclasses.replace(update, down=StoredTensor(update.down.spec, read, update.down.file))


def with_model_names[T](updates: Mapping[str, T], config: DecoderConfig, file: Path) -> dict[str, T]:
    form = FAMILIES[config.model_type].hf
    return {
        model_name(f"{layer}.weight", form).removesuffix(".weight"): update
        for layer, update in language_tensors(updates, file).items()
    }


def write_peft_adapter(updates: Mapping[str, StoredLoRA], base: Checkpoint, folder: Path) -> None:
    """The `updates`, of linear layers, must share one rank and one scale."""
    if _is_inside_multimodal(base):
        updates = {re.sub(r"^model\.", "model.language_model.", name): one for name, one in updates.items()}
    [(rank, scale)] = {(update.rank, update.scale) for update in updates.values()}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": public_name(base.path),
        "r": rank,
        "lora_alpha": int(scale * rank) if (scale * rank).is_integer() else scale * rank,
        "target_modules": list(updates),
    }
    arrays = {
        f"{PEFT_PREFIX}{layer}.lora_{role}.weight": np.asarray(factor.read(), np.float32)
        for layer, update in updates.items()
        for role, factor in (("A", update.down), ("B", update.up))
    }
    folder.mkdir()
    write_json(folder / PEFT_CONFIG, settings)
    safetensors.write_file(folder / PEFT_WEIGHTS, arrays.items(), arrays, {"format": "pt"})


def _is_inside_multimodal(base: Checkpoint) -> bool:
    """Whether transformers wraps this decoder in a multimodal model, which changes its layers' names."""
    config, path = base.config, Path(base.path)
    if FAMILIES[config.model_type].hf.multimodal_type:
        return False  # Such a family has a class that reads the decoder alone.
    published = (path if path.is_dir() else path.parent) / "config.json"
    if base.format not in ("gguf", "holo", "orbax") and published.is_file():
        return "text_config" in read_fields(published)
    return config.hidden_size >= _MULTIMODAL_FROM_WIDTH.get(config.model_type, math.inf)
