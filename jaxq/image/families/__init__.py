"""The families of image models. Each is a folder here, whose `FAMILY` is an `ImageFamily`."""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.comfy.networks import Architecture
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.image.pipeline import ImagePipeline

if TYPE_CHECKING:
    from jaxq.image.export.diffusers import DiffusersLayout
    from jaxq.image.loading.components import Component

# The first family that recognises a folder or a LoRA takes it, so the least particular come last.
_FOLDERS = ("klein", "flux", "z_image", "krea", "qwen_image_21", "qwen_image", "canter")

type Parts = Mapping[str, Path]


@dataclass(frozen=True, kw_only=True)
class ImageFamily:
    title: str

    pipeline: type[ImagePipeline]
    """Builds the networks and the schedule from a checkpoint's settings, and samples with them."""

    config: str
    """The published model in `configs/models/`. It is `random:NAME`, and has the settings that files lack."""

    recognises: Callable[[Path], bool]

    read_index: Callable[[Path], dict[str, Any]] = lambda folder: {}
    """Reads the settings that are the whole pipeline's, and no component's."""

    components: Mapping[str, "Component"] = field(default_factory=dict)
    """How each subfolder, or the part that replaces it, is read. It holds the networks' architectures."""

    borrowed_parts: tuple[str, ...] = ()
    """The parts whose networks are another family's. A single file of one is taken to be for that family."""

    variant_components: Callable[[Mapping[str, Any]], Mapping[str, "Component"]] | None = None
    """The components for given settings, if some variants have fewer."""

    read_folder: Callable[[Path, Mapping[str, str]], PipelineCheckpoint] | None = None
    """Reads a folder and its parts, in place of `components`, if the layout is not that of diffusers."""

    after_parts: Callable[[PipelineCheckpoint, PipelineCheckpoint, Parts], PipelineCheckpoint] | None = None
    """Takes the checkpoint before and after parts. Changes the settings that follow them, or refuses."""

    for_diffusers: Callable[[PipelineCheckpoint], "DiffusersLayout"] | None = None
    """Undoes the reading of a folder, if diffusers has the family's pipeline."""

    lora_pattern: str | None = None
    """A regular expression that finds this family's LoRAs by their keys, with underscores for dots."""

    repository_for: Callable[[Path, Mapping[str, StoredTensor]], str] = lambda file, tensors: "PIPELINE"
    """The published pipeline, with any flags that it needs, that suits a single file or a LoRA."""

    def components_for(self, settings: Mapping[str, Any]) -> Mapping[str, "Component"]:
        return self.variant_components(settings) if self.variant_components else self.components


@functools.cache
def families() -> dict[str, ImageFamily]:
    """Every family, by its name in checkpoints. They import this module, so they are imported late."""
    records = [importlib.import_module(f"{__name__}.{folder}").FAMILY for folder in _FOLDERS]
    return {family.pipeline.family: family for family in records}


def family_named(name: str) -> ImageFamily:
    if name not in (known := families()):
        raise JaxqError(f"unknown image model {brief(name)}: upgrade jaxq, which runs {', '.join(known)}")
    return known[name]


def architectures() -> dict[Architecture, tuple[ImageFamily, str]]:
    """Every network that a single file may hold, with the first family that has it and its part's name."""
    found: dict[Architecture, tuple[ImageFamily, str]] = {}
    for family in families().values():
        for part, component in family.components.items():
            if component.architecture and part not in family.borrowed_parts:
                found.setdefault(component.architecture, (family, part))
    return found
