"""Checkpoint formats: bytes to named tensors, and back."""

from pathlib import Path

from jaxq.formats.checkpoint import Checkpoint, StoredTensor, Vocabulary, check_tensors
from jaxq.formats.hub import locate
from jaxq.formats.huggingface import open_huggingface


def open_checkpoint(path: str | Path) -> Checkpoint:
    return open_huggingface(Path(path))


__all__ = ["Checkpoint", "StoredTensor", "Vocabulary", "check_tensors", "locate", "open_checkpoint"]
