"""What every pipeline is read into: settings, tokenizers, and tensors named as its module's parameters."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from jaxq.fields import Fields
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.orbax.store import Store, open_store, write_store

ATTENTION_SCALES = "attention_scales"
"""The key, in the settings, of a denoiser's static FP8 scales."""


@dataclass(frozen=True, kw_only=True)
class PipelineCheckpoint:
    """`settings` is plain JSON that is enough to build the module. `tokenizers` holds `tokenizer.json` texts.

    Orbax stores the family, the settings and the tokenizers as they are, so their keys never change.
    """

    kind: ClassVar[str] = "image"

    family: str
    format: str
    path: str
    settings: Mapping[str, Any]
    tokenizers: Mapping[str, str]
    tensors: Mapping[str, StoredTensor]

    def with_settings(self, name: str, settings: Any) -> "PipelineCheckpoint":
        return replace(self, settings={**self.settings, name: settings})

    def without_settings(self, name: str) -> "PipelineCheckpoint":
        return replace(self, settings={key: value for key, value in self.settings.items() if key != name})

    def with_tokenizer(self, name: str, tokenizer_json: str) -> "PipelineCheckpoint":
        return replace(self, tokenizers={**self.tokenizers, name: tokenizer_json})

    def tensors_of(self, network: str) -> dict[str, StoredTensor]:
        own = (name for name in self.tensors if name.startswith(f"{network}."))
        return {name.removeprefix(f"{network}."): self.tensors[name] for name in own}

    def with_tensors(self, network: str, tensors: Mapping[str, StoredTensor]) -> "PipelineCheckpoint":
        """The checkpoint, in which these are all of that network's tensors."""
        others = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(f"{network}.")}
        return replace(self, tensors=others | {f"{network}.{name}": t for name, t in tensors.items()})


def write_pipeline(
    checkpoint: PipelineCheckpoint, path: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    store = Store(
        kind="image",
        description={"family": checkpoint.family, "settings": checkpoint.settings},
        texts=checkpoint.tokenizers,
        tensors=checkpoint.tensors,
    )
    write_store(path, store, overwrite, sources=[checkpoint.path])


def open_stored_pipeline(path: Any) -> PipelineCheckpoint:
    store = open_store(path)
    description = Fields(store.description, str(path))
    return PipelineCheckpoint(
        family=description.text("family"),
        format="orbax",
        path=str(path),
        settings=description.child("settings").values,
        tokenizers=store.texts,
        tensors=store.tensors,
    )


def published_name(path: str | Path) -> str:
    """The last part of a path, or the repository if the path is in the hub's cache."""
    parts = Path(path).absolute().parts
    cached = [
        part.removeprefix("models--").replace("--", "/") for part in parts if part.startswith("models--")
    ]
    return (cached or parts)[-1]
