"""Recognising a language model's checkpoint by its content, and opening it."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax.numpy as jnp

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.checkpoint import Checkpoint, StoredTensor, Tensor, check_tensors, require_finite
from jaxq.formats.files import opened, read_fields
from jaxq.formats.gguf import header as gguf_header
from jaxq.formats.gguf.names import gguf_name
from jaxq.formats.gguf.reader import open_gguf
from jaxq.formats.hf import safetensors
from jaxq.formats.hf.reader import open_huggingface
from jaxq.formats.holo import manifest as holo_manifest
from jaxq.formats.holo.reader import open_holo_file, open_holo_folder
from jaxq.formats.hub_names import is_pipeline, is_remote, whole_models
from jaxq.formats.orbax import store as orbax_store
from jaxq.formats.orbax.model import open_orbax
from jaxq.formats.tensor_forms import decoder_shapes
from jaxq.kernels.packed import PackedWeight
from jaxq.models.language.families import FAMILIES


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads the headers, and checks the tensors' names and shapes against the model that they describe."""
    try:
        checkpoint = open_orbax(path) if is_remote(path) else _open_local(Path(path).expanduser())
    except OSError as error:
        raise JaxqError(f"{path}: cannot be read: {error.strerror or error}") from None
    tensors = {name: _guarded(name, tensor) for name, tensor in checkpoint.tensors.items()}
    check_decoder(checkpoint)
    return dataclasses.replace(checkpoint, tensors=tensors)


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


def _open_local(path: Path) -> Checkpoint:
    if not path.is_dir():
        return _reader(path)(path)
    if orbax_store.is_store(path):
        return open_orbax(path)
    manifest = path / holo_manifest.MANIFEST
    has_config = (path / "config.json").exists()
    if manifest.exists() and (not has_config or _is_holo(manifest)):
        return open_holo_folder(manifest)
    names = [child.name for child in path.iterdir()]
    singles = whole_models(set(names) - {holo_manifest.GGUF_HEADER})
    if any(name.endswith(".safetensors") for name in names) or (has_config and not singles):
        return open_huggingface(path)
    if len(singles) == 1:
        return _open_local(path / next(iter(singles.values())))
    if singles:
        raise JaxqError(f"{path} has several models: name one of {brief(list(singles))}")
    raise JaxqError(
        f"{path}: not a checkpoint, or an incomplete one: it has no config.json, "
        f"{holo_manifest.MANIFEST}, {orbax_store.INDEX} or GGUF file"
    )


def _reader(path: Path) -> Callable[[Path], Checkpoint]:
    with opened(path) as file:
        start = file.read(64)
    if start.startswith(gguf_header.MAGIC):
        return open_gguf
    if start.startswith(holo_manifest.SINGLE_MAGIC):
        return open_holo_file
    if start.startswith((b"PK\x03\x04", b"\x80")) and not safetensors.is_safetensors(start):
        raise JaxqError(f"{path}: a pickle or an archive, which jaxq never loads; convert it to safetensors")
    if safetensors.is_safetensors(start):
        return open_huggingface
    if path.name in ("config.json", orbax_store.INDEX):
        return lambda path: _open_local(path.parent)
    if path.suffix == ".json" and _is_holo(path):
        return open_holo_folder
    raise safetensors.unrecognised(path, start, "a GGUF, safetensors or holo file")


def _is_holo(manifest: Path) -> bool:
    return str(read_fields(manifest).values.get("format")).startswith("holo-")


def _guarded(name: str, tensor: StoredTensor) -> StoredTensor:
    """Each format checks its scales. A language model's dense tensors must be finite floats too."""
    if isinstance(tensor.spec, PackedWeight):
        return tensor
    if not jnp.issubdtype(tensor.spec.dtype, jnp.floating):
        raise JaxqError(
            f"{tensor.file}: tensor {brief(name)} is {tensor.spec.dtype}, but its scales or the "
            "`quantization` in config.json are missing"
        )

    def finite(read: Callable[..., Tensor], *rows: int) -> Tensor:
        return require_finite(read(*rows), tensor.file, name)

    read_rows = partial(finite, tensor.read_rows) if tensor.read_rows else None
    return StoredTensor(tensor.spec, partial(finite, tensor.read), tensor.file, read_rows)
