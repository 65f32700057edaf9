"""A pipeline as a folder that diffusers opens. Each family lays out its own subfolders from these parts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.hf import safetensors
from jaxq.formats.tensors.repack import kind_of
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.kernels.weights.packed import PackedWeight

_WEIGHTS = {"diffusers": "diffusion_pytorch_model.safetensors", "transformers": "model.safetensors"}
_SCHEDULER = "FlowMatchEulerDiscreteScheduler"
# These describe the tensors that a config was read with, and not those that are written.
_STALE_KEYS = ("quantization", "quantization_config", "_name_or_path")


@dataclass(frozen=True)
class Subfolder:
    """`library` opens it with the class `opened_by`. A file is given as its text, or as values for JSON."""

    library: str
    opened_by: str
    files: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor] = field(default_factory=dict)


@dataclass(frozen=True)
class DiffusersLayout:
    """`pipeline` is diffusers' class, and `options` are its arguments that are no subfolder."""

    pipeline: str
    subfolders: Mapping[str, Subfolder]
    options: Mapping[str, Any] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        folder.mkdir()
        classes = {name: [one.library, one.opened_by] for name, one in self.subfolders.items()}
        _write_file(folder / "model_index.json", {"_class_name": self.pipeline, **self.options, **classes})
        for name, subfolder in self.subfolders.items():
            (folder / name).mkdir()
            for file, contents in subfolder.files.items():
                _write_file(folder / name / file, contents)
            if subfolder.tensors:
                weights = folder / name / _WEIGHTS[subfolder.library]
                safetensors.write_tensors(weights, subfolder.tensors, {"format": "pt"})


def require_unpacked(checkpoint: PipelineCheckpoint) -> None:
    for name, tensor in checkpoint.tensors.items():
        if isinstance(tensor.spec, PackedWeight):
            raise JaxqError(
                f"diffusers' layout cannot hold tensor {name!r} ({kind_of(tensor.spec)}): unpack the model "
                "with `jaxq convert --format hf --quantize bf16`, or write the denoiser alone as a .gguf"
            )


def config_of(checkpoint: PipelineCheckpoint, network: str) -> dict[str, Any]:
    """A network's `config.json`. jaxq's own settings for a published model have only what jaxq reads."""
    config = checkpoint.settings[network]
    if not config.keys() & {"_class_name", "architectures"}:
        raise JaxqError(
            f"{checkpoint.path} lacks the config.json of {network}, which diffusers needs: start from the "
            "published pipeline, and give other weights with --part"
        )
    return {key: value for key, value in config.items() if key not in _STALE_KEYS}


def network(
    checkpoint: PipelineCheckpoint,
    name: str,
    opened_by: str,
    tensors: Mapping[str, StoredTensor] | None = None,
    **changes: Any,
) -> Subfolder:
    """One of diffusers' own networks. By default its tensors are the checkpoint's."""
    config = config_of(checkpoint, name) | {"_class_name": opened_by, **changes}
    return Subfolder("diffusers", opened_by, {"config.json": config}, tensors or checkpoint.tensors_of(name))


def encoder(opened_by: str, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> Subfolder:
    files = {"config.json": {**config, "architectures": [opened_by]}}
    return Subfolder("transformers", opened_by, files, tensors)


def tokenizer(checkpoint: PipelineCheckpoint, name: str, opened_by: str, **config: Any) -> Subfolder:
    if name not in checkpoint.tokenizers:
        raise JaxqError(f"{checkpoint.path} has no {name}, which diffusers needs: give one with --part")
    files = {
        "tokenizer.json": checkpoint.tokenizers[name],
        "tokenizer_config.json": {"tokenizer_class": opened_by, **config},
    }
    return Subfolder("transformers", opened_by, files)


def scheduler(checkpoint: PipelineCheckpoint) -> Subfolder:
    config = {**checkpoint.settings["scheduler"], "_class_name": _SCHEDULER}
    return Subfolder("diffusers", _SCHEDULER, {"scheduler_config.json": config})


def unread(shapes: Mapping[str, tuple[int, ...]], dtype: DTypeLike) -> dict[str, StoredTensor]:
    """Zeros for tensors that a class must be given, though no picture depends on them. jaxq keeps none."""

    def zeros(shape: tuple[int, ...]) -> StoredTensor:
        return StoredTensor(jax.ShapeDtypeStruct(shape, dtype), lambda: np.zeros(shape, dtype), "the model")

    return {name: zeros(shape) for name, shape in shapes.items()}


def _write_file(path: Path, contents: Any) -> None:
    text = contents if isinstance(contents, str) else json.dumps(contents, indent=2) + "\n"
    path.write_text(text, encoding="utf-8")
