"""Which networks a single file holds, and the sizes that their tensors show."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.comfy.names import LayerTable
from jaxq.formats.comfy.tensors import Tensors, open_single_file

# An all-in-one checkpoint has each network under a prefix.
_PREFIX = re.compile(r"(model\.)?diffusion_model\.|vae\.|text_encoders\.\w+\.(transformer\.)?|")
# ComfyUI's own additions, which no network reads.
_EXTRAS = ("logit_scale", "spiece_model")

DENOISER_LORA_PREFIXES = (
    "",
    "transformer.",
    "diffusion_model.",
    "model.diffusion_model.",
    "base_model.model.",
    "lora_unet_",
    "lora_transformer_",
    "lycoris_",
)


@dataclass(frozen=True)
class Shapes:
    """Reads a network's sizes from its tensors. `where` is their file or folder."""

    tensors: Mapping[str, StoredTensor]
    where: Path

    def size(self, layer: str, axis: int = 0) -> int:
        name = f"{layer}.weight"
        if name not in self.tensors:
            raise JaxqError(f"{self.where}: missing tensor {name!r}: these are not this network's weights")
        if len(shape := self.tensors[name].spec.shape) <= axis or not shape[axis]:
            raise JaxqError(f"{self.where}: tensor {name!r} has shape {list(shape)}, unlike this network's")
        return shape[axis]

    def count(self, blocks: str) -> int:
        inside = (name.removeprefix(f"{blocks}.") for name in self.tensors if name.startswith(f"{blocks}."))
        return len({name.partition(".")[0] for name in inside})


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    """How single files and LoRAs name one kind of network. Several families may share it."""

    title: str

    markers: tuple[str, ...]
    """The endings of tensors that it always has, in diffusers' or transformers' names."""

    translations: Mapping[str, Callable[[Tensors], Tensors]] = field(default_factory=dict)
    """For each other way of naming it: a tensor that only that way has, and the translation from it."""

    for_comfy: Callable[[Tensors, Mapping[str, Any]], Tensors] = lambda tensors, config: tensors
    """A denoiser's tensors as ComfyUI names and fuses them, given its config."""

    gguf_name: str = ""
    """A denoiser's `general.architecture` in ComfyUI-GGUF's files."""

    sizes: Callable[[Shapes], dict[str, Any]] = lambda shapes: {}
    """The keys of its `config.json` that the tensors show."""

    lora_prefixes: tuple[str, ...] = ()
    """What trainers write before a layer's name. A network without any takes no LoRA."""

    original_layers: LayerTable = field(default_factory=dict)
    """The other names that a LoRA may have for its layers."""

    may_be_language_model: Callable[[str, Tensors], bool] = lambda format, tensors: False
    """Whether a file of this format with these tensors could as well be a whole language model."""

    def is_in(self, tensors: Tensors) -> bool:
        return all(any(f".{name}".endswith(f".{marker}") for name in tensors) for marker in self.markers)


def open_networks(path: Path, known: Collection[Architecture]) -> tuple[str, dict[Architecture, Tensors]]:
    """The file's format, and the tensors of each `known` network in it. The most markers win a tie."""
    format, tensors = open_single_file(path)
    groups: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        prefix = _PREFIX.match(name)[0]  # type: ignore[index]
        if name.removeprefix(prefix) not in _EXTRAS:
            groups[prefix][name.removeprefix(prefix)] = tensor
    networks, unknown = {}, list[str]()
    for stored in groups.values():
        group = in_usual_names(stored, known)
        if matching := [architecture for architecture in known if architecture.is_in(group)]:
            networks[max(matching, key=lambda architecture: len(architecture.markers))] = group
        else:
            unknown += group
    if networks and unknown:
        raise JaxqError(f"{path}: unused tensor {brief(unknown[0])}: it is of no network that jaxq knows")
    return format, networks


def in_usual_names(tensors: Tensors, known: Collection[Architecture]) -> Tensors:
    translations = (pair for architecture in known for pair in architecture.translations.items())
    return next((translate(tensors) for marker, translate in translations if marker in tensors), tensors)
