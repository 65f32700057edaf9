"""A head that lies apart from its model: one that the user names, or one that is still on the hub."""

import dataclasses
import os
from pathlib import Path

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Checkpoint
from jaxq.formats.gguf.header import is_gguf
from jaxq.formats.hub.download import fetch_companion, locate_file
from jaxq.formats.hub.projectors import head_for
from jaxq.formats.mtp.folder import open_safetensors_head
from jaxq.formats.mtp.gguf import open_gguf_head
from jaxq.formats.mtp.tensors import checked_head, may_have_head
from jaxq.formats.opening import open_checkpoint
from jaxq.formats.tensors.model_form import Tensors
from jaxq.models.language.config import DecoderConfig


def with_head(checkpoint: Checkpoint, source: str | os.PathLike[str]) -> Checkpoint:
    """`source` is a head's own file, or a whole model that has a head, on disk or on the hub."""
    head = _open_head(locate_file(source), checkpoint.config)
    return dataclasses.replace(checkpoint, open_head=lambda: head)


def with_published_head(checkpoint: Checkpoint) -> Checkpoint:
    """A model that came from the hub without a head gets the one that was published beside it, if any."""
    if checkpoint.open_head or not may_have_head(checkpoint.config):
        return checkpoint
    path = Path(checkpoint.path)
    try:
        found = fetch_companion(path / "config.json" if path.is_dir() else path, head_for)
    except JaxqError as error:
        raise JaxqError(f"{path} has no multi-token head here, and none could be fetched: {error}") from None
    return with_head(checkpoint, found) if found else checkpoint


def _open_head(path: Path, config: DecoderConfig) -> Tensors:
    if is_gguf(path):
        return open_gguf_head(path, config)
    if path.suffix.lower() == ".safetensors":
        return open_safetensors_head(path, config)
    if (open_head := open_checkpoint(path).open_head) is None:
        raise JaxqError(f"{path} has no multi-token head: give the model's mtp- file")
    return checked_head(open_head(), config, path)
