"""A language model in a GGUF file."""

from pathlib import Path

import jax
import numpy as np

from jaxq.formats.checkpoint import (
    Checkpoint,
    StoredTensor,
)
from jaxq.formats.gguf.config import find_family, read_about, read_config
from jaxq.formats.gguf.names import conversion_of, model_name
from jaxq.formats.gguf.rope import ROPE_TENSORS
from jaxq.formats.gguf.tensors import open_tensors
from jaxq.formats.gguf.tokenizer import read_vocabulary
from jaxq.formats.left_out import language_tensors
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.family import GgufForm


def open_gguf(path: Path) -> Checkpoint:
    metadata, stored = open_tensors(path)
    family = find_family(metadata)
    stored = language_tensors(stored, path)
    config = read_config(metadata, family, stored)
    tensors = {
        model_name(name, family.gguf, tensor.file): tensor
        for name, tensor in stored.items()
        if name not in ROPE_TENSORS
    }
    return Checkpoint(
        format="gguf",
        path=str(path),
        config=config,
        vocabulary=read_vocabulary(metadata),
        tensors={name: _converted(name, tensor, family.gguf, config) for name, tensor in tensors.items()},
        about=read_about(metadata),
    )


def _converted(name: str, tensor: StoredTensor, form: GgufForm, config: DecoderConfig) -> StoredTensor:
    if (conversion := conversion_of(name, form)) is None:
        return tensor
    if len(tensor.spec.shape) > 1:
        return StoredTensor(tensor.spec, lambda: conversion.read(tensor.read(), config), tensor.file)
    # A conversion may shift a vector's values, which 16 bits would round.
    spec = jax.ShapeDtypeStruct(tensor.spec.shape, np.float32)
    return StoredTensor(
        spec, lambda: conversion.read(np.asarray(tensor.read(), np.float32), config), tensor.file
    )
