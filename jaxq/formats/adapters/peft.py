"""PEFT's folder: `adapter_config.json` and `adapter_model.safetensors`."""

import re
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from jaxq.fields import Fields
from jaxq.formats.files import write_json
from jaxq.formats.hf import safetensors
from jaxq.formats.hf.names import model_name
from jaxq.formats.left_out import language_tensors
from jaxq.formats.lora import PEFT_CONFIG, PEFT_PREFIX, PEFT_WEIGHTS, StoredLoRA, lora_layers
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.families import FAMILIES

_EMBEDDING_FACTOR = re.compile(r"\.lora_embedding_([AB])(\.\w+)?$")
_HEADER_BYTES_A_TENSOR = 128


def read_peft_adapter(file: Path, settings: Fields, config: DecoderConfig) -> dict[str, StoredLoRA]:
    tensors = {
        _EMBEDDING_FACTOR.sub(r".lora_\1.weight", name).removeprefix(PEFT_PREFIX): tensor
        for name, tensor in safetensors.open_files([file]).items()
        # With an adapted embedding or output layer, PEFT saves a copy of the base's own frozen weight.
        if not name.endswith(".base_layer.weight")
    }
    return with_model_names(lora_layers(tensors, {"": settings}, file), config, file)


def with_model_names(
    updates: Mapping[str, StoredLoRA], config: DecoderConfig, file: Path
) -> dict[str, StoredLoRA]:
    form = FAMILIES[config.model_type].hf
    return {
        model_name(f"{layer}.weight", form).removesuffix(".weight"): update
        for layer, update in language_tensors(updates, file).items()
    }


def write_peft_adapter(updates: Mapping[str, StoredLoRA], base: str, folder: Path) -> None:
    """The `updates`, of linear layers, must share one rank and one scale. `base` names their model."""
    [(rank, scale)] = {(update.rank, update.scale) for update in updates.values()}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": int(scale * rank) if (scale * rank).is_integer() else scale * rank,
        "target_modules": list(updates),
    }
    arrays = {
        f"{PEFT_PREFIX}{layer}.lora_{role}.weight": np.asarray(factor.read(), np.float32)
        for layer, update in updates.items()
        for role, factor in (("A", update.down), ("B", update.up))
    }
    specs = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in arrays.items()}
    room = sum(len(name) + _HEADER_BYTES_A_TENSOR for name in arrays)
    folder.mkdir()
    write_json(folder / PEFT_CONFIG, settings)
    with (folder / PEFT_WEIGHTS).open("wb") as file:
        file.write(safetensors.header_bytes(specs, {"format": "pt"}, room + -room % 8))
        file.writelines(array.tobytes() for array in arrays.values())
