"""A language model in a Hugging Face folder, in floats or as MLX quantized it."""

import dataclasses
from pathlib import Path

import jax
import numpy as np

from jaxq.formats.about import folder_about
from jaxq.formats.checkpoint import EMBEDDING, HEAD, Checkpoint, StoredTensor
from jaxq.formats.files import read_fields
from jaxq.formats.hf.config import decoder_config
from jaxq.formats.hf.names import model_tensors
from jaxq.formats.hf.weights import open_weights
from jaxq.formats.mtp.folder import head_in_folder
from jaxq.formats.tensors.other_parts import language_tensors
from jaxq.formats.tokenizers.hf import read_vocabulary
from jaxq.formats.vision.folder import tower_in_folder


def open_huggingface(path: Path) -> Checkpoint:
    """Opens a folder, or one of its safetensors files."""
    folder = path if path.is_dir() else path.parent
    fields = read_fields(folder / "config.json")
    config = decoder_config(fields)
    format, stored = open_weights(path, fields)
    open_tower = tower_in_folder(folder, fields, stored, config)
    open_head = head_in_folder(folder, stored, config)
    own = language_tensors(stored, path, sees=bool(open_tower), drafts=bool(open_head))
    tensors = model_tensors(own, config)
    if config.tie_word_embeddings and HEAD in tensors:
        if EMBEDDING not in tensors:
            tensors[EMBEDDING] = tensors.pop(HEAD)
        elif _are_equal(tensors[HEAD], tensors[EMBEDDING]):
            del tensors[HEAD]
        else:
            # As in transformers, a head that was trained apart outranks the config.
            config = dataclasses.replace(config, tie_word_embeddings=False)
    return Checkpoint(
        format=format,
        path=str(path),
        config=config,
        vocabulary=read_vocabulary(folder, fields, config.vocab_size),
        tensors=tensors,
        about=folder_about(folder, fields),
        open_tower=open_tower,
        open_head=open_head,
    )


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.spec == second.spec and all(
        np.array_equal(a.reshape(-1).view(np.uint8), b.reshape(-1).view(np.uint8))
        for a, b in zip(jax.tree.leaves(first.read()), jax.tree.leaves(second.read()), strict=True)
    )
