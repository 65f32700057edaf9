"""Checkpoint formats: bytes to named tensors, and back."""

from jaxq.formats.checkpoint import Checkpoint, StoredTensor, Vocabulary, check_tensors
from jaxq.formats.hub import locate
from jaxq.formats.opening import holds_pipeline, open_checkpoint
from jaxq.formats.writing import WRITABLE_FORMATS, write_checkpoint

__all__ = [
    "WRITABLE_FORMATS",
    "Checkpoint",
    "StoredTensor",
    "Vocabulary",
    "check_tensors",
    "holds_pipeline",
    "locate",
    "open_checkpoint",
    "write_checkpoint",
]
