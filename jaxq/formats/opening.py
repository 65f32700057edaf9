"""Recognising a language or an embedding model's checkpoint by its content, and opening it."""

import dataclasses
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats import ollama
from jaxq.formats.checkpoint import Checkpoint, check_tensors, finite_floats
from jaxq.formats.embeddings import orbax as embeddings_orbax
from jaxq.formats.embeddings import readers as embeddings
from jaxq.formats.embeddings.checkpoint import EmbeddingCheckpoint
from jaxq.formats.embeddings.gguf import (
    SCORING_WEIGHT,
    find_gguf_encoder,
    read_gguf_encoder,
    with_gguf_pooling,
)
from jaxq.formats.embeddings.pooled import from_pooled_store, with_pooling
from jaxq.formats.embeddings.sentence_transformers import MODULES
from jaxq.formats.files import opened, read_fields, stamping
from jaxq.formats.gguf import header as gguf_header
from jaxq.formats.gguf.names import gguf_name
from jaxq.formats.gguf.reader import read_gguf
from jaxq.formats.gguf.tensors import open_tensors
from jaxq.formats.hf import safetensors
from jaxq.formats.hf.reader import open_huggingface
from jaxq.formats.holo import manifest as holo_manifest
from jaxq.formats.holo.reader import open_holo_file, open_holo_folder
from jaxq.formats.hub.names import is_pipeline, is_remote, name_of, whole_models
from jaxq.formats.orbax import store as orbax_store
from jaxq.formats.orbax.model import open_orbax
from jaxq.formats.runnable import refuse_adapter_folder, refuse_adapter_gguf
from jaxq.formats.tensors.model_form import decoder_shapes
from jaxq.formats.tensors.stamped import StampedTensors
from jaxq.formats.vision.mmproj import open_mmproj
from jaxq.models.language.families import FAMILIES

Opened = Checkpoint | EmbeddingCheckpoint

SIGNATURE_BYTES = 64  # This much of a file's start tells its format.
_ZIP_MAGIC, _PICKLE_MAGIC = b"PK\x03\x04", b"\x80"


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a language model, and refuses an embedding model."""
    checkpoint = open_text_model(path)
    if checkpoint.kind != "language":
        raise JaxqError(f"{path} is an embedding model: give a language model")
    return checkpoint


def open_text_model(path: str | os.PathLike[str]) -> Opened:
    """Reads the headers, and checks the tensors' names and shapes against the model that they describe."""
    try:
        with stamping() as stamps:
            checkpoint = _open_store(path) if is_remote(path) else _open_local(Path(path).expanduser())
    except OSError as error:
        raise JaxqError(f"{path}: cannot be read: {error.strerror or error}") from None
    tensors = {name: finite_floats(name, tensor) for name, tensor in checkpoint.tensors.items()}
    if checkpoint.kind == "embedding":
        check_tensors(checkpoint.shapes(), checkpoint.tensors, checkpoint.path)
    else:
        check_decoder(checkpoint)
    return dataclasses.replace(checkpoint, tensors=StampedTensors(tensors, stamps))


def holds_pipeline(path: str | os.PathLike[str]) -> bool:
    """Whether this is an image pipeline, as published or as jaxq stored it."""
    if orbax_store.is_store(path):
        return orbax_store.read_index(path).text("kind") == "image"
    if is_remote(path) or not Path(path).is_dir():
        return False
    return is_pipeline([child.name for child in Path(path).iterdir()])


def check_decoder(checkpoint: Checkpoint) -> None:
    in_gguf = partial(gguf_name, form=FAMILIES[checkpoint.config.model_type].gguf)
    stored_names: dict[str, Callable[[str], str]] = {"gguf": in_gguf, "holo": holo_manifest.holo_name}
    stored_name = stored_names.get(checkpoint.format, str)
    check_tensors(decoder_shapes(checkpoint.config), checkpoint.tensors, checkpoint.path, stored_name)


def _open_local(path: Path) -> Opened:
    if not path.is_dir():
        return _reader(path)(path)
    if orbax_store.is_store(path):
        return _open_store(path)
    manifest = path / holo_manifest.MANIFEST
    has_config = (path / "config.json").exists()
    if manifest.exists() and (not has_config or _is_holo(manifest)):
        return open_holo_folder(manifest)
    names = [child.name for child in path.iterdir()]
    singles = whole_models(set(names) - {holo_manifest.GGUF_HEADER})
    if any(name.endswith(".safetensors") for name in names) or (has_config and not singles):
        return _open_safetensors(path)
    if len(singles) == 1:
        return _open_local(path / next(iter(singles.values())))
    if singles:
        raise JaxqError(f"{path} has several models: name one of {brief(list(singles))}")
    refuse_adapter_folder(path, [], name_of(str(path)))
    raise JaxqError(
        f"{path}: not a checkpoint, or an incomplete one: it has no config.json, "
        f"{holo_manifest.MANIFEST}, {orbax_store.INDEX} or GGUF file"
    )


def _reader(path: Path) -> Callable[[Path], Opened]:
    with opened(path) as file:
        start = file.read(SIGNATURE_BYTES)
    if start.startswith(gguf_header.MAGIC):
        return _open_gguf
    if start.startswith(holo_manifest.SINGLE_MAGIC):
        return open_holo_file
    if start.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)) and not safetensors.is_safetensors(start):
        raise JaxqError(f"{path}: a pickle or an archive, which jaxq never loads; convert it to safetensors")
    if safetensors.is_safetensors(start):
        return _open_safetensors
    if ollama.is_manifest(path):
        return _open_ollama
    if path.name in ("config.json", "adapter_config.json", orbax_store.INDEX):
        return lambda path: _open_local(path.parent)
    if path.suffix == ".json" and _is_holo(path):
        return open_holo_folder
    raise safetensors.unrecognised(path, start, "a GGUF, safetensors or holo file")


def _open_store(path: str | os.PathLike[str]) -> Opened:
    if orbax_store.read_index(path).text("kind") == embeddings_orbax.KIND:
        return embeddings_orbax.open_orbax(path)
    store = orbax_store.open_store(path)
    return from_pooled_store(store, path) if "pipeline" in store.description else open_orbax(path)


def _open_safetensors(path: Path) -> Opened:
    """A decoder with a head opens as a language model. Any other network opens as an embedding model."""
    folder = path if path.is_dir() else path.parent
    weights = [file.name for file in folder.glob("*.safetensors")] if path.is_dir() else [path.name]
    refuse_adapter_folder(folder, weights, name_of(str(path)))
    if not (folder / "config.json").exists():
        raise JaxqError(
            f"{folder / 'config.json'}: the file is missing, so this is not a whole model: put the model's "
            f"config beside its weights or, if {name_of(str(path))} is a LoRA, give it with --adapter"
        )
    try:
        decoder = open_huggingface(path)
        if not (folder / MODULES).exists():
            return decoder
        check_decoder(decoder)
    except JaxqError:
        if not embeddings.holds_embedding_model(folder):
            raise
    else:
        return with_pooling(decoder, partial(embeddings.open_beside, decoder, path))
    return embeddings.open_folder(path)


def _open_gguf(path: Path) -> Opened:
    metadata, stored = open_tensors(path)
    refuse_adapter_gguf(metadata, path)
    if family := find_gguf_encoder(metadata):
        return read_gguf_encoder(family, path, metadata, stored)
    scoring_weight = stored.pop(SCORING_WEIGHT, None)
    return with_gguf_pooling(read_gguf(path, metadata, stored), metadata, scoring_weight)


def _open_ollama(manifest: Path) -> Opened:
    checkpoint = _open_gguf(ollama.weights_file(manifest))
    if checkpoint.kind != "language":
        return checkpoint
    if projector := ollama.layers(manifest).get("projector"):
        open_tower = cache(partial(open_mmproj, projector, checkpoint.config))
        checkpoint = dataclasses.replace(checkpoint, open_tower=open_tower)
    return ollama.with_modelfile(checkpoint, manifest)


def _is_holo(manifest: Path) -> bool:
    return str(read_fields(manifest).values.get("format")).startswith("holo-")
