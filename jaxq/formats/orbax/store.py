"""jaxq's own container, for any kind of model: an Orbax checkpoint with a description beside it.

`docs/quantizing/formats.md` specifies it. Every later release must open what this one writes.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

import jax
import numpy as np
from etils import epath

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import Spec, StoredTensor, Tensor, read_each, require_finite
from jaxq.formats.files import MAX_TEXT_BYTES, Stamp, parse_json, stamp_file
from jaxq.formats.hf.safetensors import DTYPES_BY_NAME
from jaxq.formats.hub.download import is_remote
from jaxq.formats.orbax.importing import using_orbax
from jaxq.formats.staging import staged
from jaxq.formats.tensors.stamped import refusing_changes
from jaxq.kernels.backends.tiles import cdiv
from jaxq.kernels.weights.codes import Code, CodeKind
from jaxq.kernels.weights.compact import COMPACT_FORMS
from jaxq.kernels.weights.packed import ROW_ARRAYS, PackedWeight
from jaxq.kernels.weights.rotation import Rotation

INDEX = "jaxq.json"
VERSION = 3

_CHUNK_BYTES = 2**24
_PACKED_ARRAYS = (*ROW_ARRAYS, "order")
_NAME = re.compile(r"\w[\w.-]{0,200}", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Store:
    """`description` is plain JSON. Names of texts and tensors have letters, digits, `_`, `.` and `-`."""

    kind: str
    description: Mapping[str, Any]
    texts: Mapping[str, str]
    tensors: Mapping[str, StoredTensor]


def is_store(path: str | os.PathLike[str]) -> bool:
    return (epath.Path(path) / INDEX).exists()


def read_index(path: str | os.PathLike[str]) -> Fields:
    folder = epath.Path(path)
    index = Fields(parse_json(_read_file(folder / INDEX), folder / INDEX), str(folder / INDEX))
    if (version := index.size("version")) > VERSION:
        raise index.error(f"version {version} is newer than this jaxq reads ({VERSION}); upgrade jaxq")
    if index.text("checksum") != _checksum(index.values):
        raise index.error("wrong hash: it is corrupt or was edited; copy the checkpoint again")
    return index


def open_store(path: str | os.PathLike[str]) -> Store:
    index_stamps = _stamps(path, INDEX)
    folder, index = epath.Path(path), read_index(path)
    texts, hashes = {}, index.child("texts")
    for name in hashes.values:
        file = folder / "texts" / _checked(name, index.where)
        data = _read_file(file)
        if hashlib.sha256(data).hexdigest() != hashes.text(name):
            raise JaxqError(f"{file}: wrong hash: it is corrupt or was edited; copy the checkpoint again")
        texts[name] = data.decode(errors="replace")
    tensors, entries = {}, index.child("tensors")
    present = {child.name for child in folder.iterdir()}
    for name in entries.values:
        spec = _spec(entries.child(_checked(name, index.where)))
        if missing := [part for part in _arrays(spec) if f"{name}.{part}" not in present]:
            raise JaxqError(f"{folder / name}.{missing[0]}: missing tensor; copy the checkpoint again")
        read = partial(_read_tensor, folder, name, spec)
        tensor = StoredTensor(spec, read, str(folder), read if len(spec.shape) == 2 else None)
        stamps = index_stamps + _stamps(path, *(f"{name}.{part}/**/*" for part in _arrays(spec)))
        tensors[name] = refusing_changes(tensor, stamps)
    return Store(
        kind=index.text("kind"), description=index.child("description").values, texts=texts, tensors=tensors
    )


def write_store(
    path: str | os.PathLike[str], store: Store, overwrite: bool = False, sources: Iterable[str] = ()
) -> None:
    """Writes a tensor at a time, and atomically. Neither `sources` nor the tensors' files are overwritten."""
    for name in (*store.texts, *store.tensors):
        _checked(name, path)
    if not is_remote(path):
        with staged(
            path, overwrite=overwrite, sources=[*sources, *(t.file for t in store.tensors.values())]
        ) as new:
            return _write(epath.Path(new), store)
    # A bucket has no atomic rename. There the index, which is written last, is what makes a checkpoint.
    if epath.Path(path).exists():
        raise JaxqError(
            f"{path} already exists, and a bucket cannot replace it atomically; choose another path"
        )
    return _write(epath.Path(path), store)


def _write(folder: epath.Path, store: Store) -> None:
    folder.mkdir(parents=True)
    _write_structure(folder, store.tensors)
    entries = {}
    for name, tensor in read_each(store.tensors):
        entries[name] = _entry(tensor)
        for part, array in _arrays(tensor).items():
            _write_array(folder / f"{name}.{part}", array)
    (folder / "texts").mkdir()
    hashes = {}
    for name, text in store.texts.items():
        (folder / "texts" / name).write_bytes(data := text.encode(errors="replace"))
        hashes[name] = hashlib.sha256(data).hexdigest()
    index = {
        "version": VERSION,
        "kind": store.kind,
        "description": store.description,
        "texts": hashes,
        "tensors": entries,
    }
    index = json.loads(json.dumps(index, default=dict))
    (folder / INDEX).write_text(json.dumps(index | {"checksum": _checksum(index)}, indent=1) + "\n")


@using_orbax()
def _write_structure(folder: epath.Path, tensors: Mapping[str, StoredTensor]) -> None:
    """Orbax saves a tree from memory all at once. So it saves only the structure, and the arrays follow."""
    import orbax.checkpoint as ocp

    class WrittenLater(ocp.type_handlers.NumpyHandler):
        async def serialize(self, *args: Any, **options: Any) -> list[Any]:
            return []

    # Orbax logs a warning unless JAX arrays have a handler too.
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, WrittenLater()), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True, type_handler_registry=registry)
    structure = {name: dict.fromkeys(_arrays(tensor.spec), np.zeros(1)) for name, tensor in tensors.items()}
    handler.save(folder, args=ocp.args.PyTreeSave(structure))
    handler.close()


def _stamps(folder: str | os.PathLike[str], *patterns: str) -> list[Stamp]:
    """A bucket has none, since jaxq never replaces a checkpoint there."""
    if is_remote(folder):
        return []
    return [stamp_file(file) for pattern in patterns for file in Path(folder).glob(pattern) if file.is_file()]


def _checksum(index: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in index.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _checked(name: str, where: object) -> str:
    if not _NAME.fullmatch(name):
        raise JaxqError(f"{where}: the name {brief(name)}, as a path, could leave the checkpoint's folder")
    return name


def _read_file(path: epath.Path) -> bytes:
    try:
        if path.stat().length > MAX_TEXT_BYTES:
            raise JaxqError(f"{path}: corrupt: larger than {MAX_TEXT_BYTES:,} bytes")
        return path.read_bytes()
    except FileNotFoundError:
        raise JaxqError(f"{path}: the file is missing, so the checkpoint is incomplete") from None
    except OSError as error:
        raise JaxqError(f"{path}: cannot be read: {error.strerror or error}") from None


def _arrays(tensor: Tensor | Spec) -> dict[str, Any]:
    if not isinstance(tensor, PackedWeight):
        return {"values": tensor}
    return {part: array for part in _PACKED_ARRAYS if (array := getattr(tensor, part)) is not None}


def _entry(tensor: Tensor) -> dict[str, Any]:
    arrays = {
        part: {"dtype": array.dtype.name, "shape": array.shape} for part, array in _arrays(tensor).items()
    }
    if not isinstance(tensor, PackedWeight):
        return arrays
    rotation = tensor.rotation
    static = {
        "shape": tensor.shape,
        "code": tensor.code.kind,
        "bits": tensor.code.bits,
        "table": tensor.code.table,
        "group_size": tensor.group_size,
        "scale_code": tensor.scale_code,
        "compact": tensor.compact,
        "rotation": rotation
        and {"block": rotation.block, "kind": rotation.kind, "negated": rotation.negated.hex()},
    }
    return {key: value for key, value in static.items() if value is not None} | arrays


def _spec(entry: Fields) -> Spec:
    def array(part: str) -> jax.ShapeDtypeStruct:
        fields = entry.child(part)
        if (dtype := fields.text("dtype")) not in DTYPES_BY_NAME:
            raise fields.error(f"the type {brief(dtype)} is unknown; upgrade jaxq")
        return jax.ShapeDtypeStruct(fields.shape("shape"), DTYPES_BY_NAME[dtype])

    if "values" in entry:
        return array("values")
    if (kind := entry.text("code")) not in get_args(CodeKind):
        raise entry.error(f"the code {brief(kind)} is unknown; upgrade jaxq")
    arrays = {part: array(part) for part in _PACKED_ARRAYS if part in entry or part in ("codes", "scales")}
    shape, bits, group_size = entry.shape("shape"), entry.size("bits"), entry.size("group_size")
    # The arrays are whole without it, so a later release's form costs only memory.
    compact = entry.text("compact", None)
    try:
        rows, columns = shape
        table = tuple(entry.items("table", float)) if "table" in entry else None
        spec = PackedWeight(
            **cast(Any, arrays),
            shape=(rows, columns),
            code=Code(cast(CodeKind, kind), bits, table),
            group_size=group_size,
            scale_code=cast(Any, entry.text("scale_code", None)),
            rotation=_rotation(entry.child("rotation")) if "rotation" in entry else None,
            compact=compact if compact in COMPACT_FORMS else None,
        )
        spec.check()
    except ValueError as error:
        raise entry.error(f"corrupt: {error}") from None
    return spec


def _rotation(fields: Fields) -> Rotation:
    return Rotation(
        fields.size("block"), cast(Any, fields.text("kind")), bytes.fromhex(fields.text("negated"))
    )


def _read_tensor(folder: epath.Path, name: str, spec: Spec, *rows: int) -> Tensor:
    index = slice(*rows) if rows else ...
    arrays = [
        _read_array(folder / f"{name}.{part}", leaf, ... if part == "order" else index)
        for part, leaf in _arrays(spec).items()
    ]
    tensor = jax.tree.unflatten(jax.tree.structure(spec), arrays)
    if not isinstance(spec, PackedWeight):
        return tensor
    return require_finite(replace(tensor, shape=(len(arrays[0]), spec.shape[1])), folder, name)


def _zarr(path: epath.Path) -> dict[str, Any]:
    if is_remote(path):
        bucket, _, name = os.fspath(path).removeprefix("gs://").partition("/")
        return {"driver": "zarr3", "kvstore": {"driver": "gcs", "bucket": bucket, "path": f"{name}/"}}
    # Files are flushed together, once all are written.
    files = {"driver": "file", "path": f"{Path(path).resolve()}/", "file_io_sync": False}
    return {"driver": "zarr3", "kvstore": files}


def _read_array(path: epath.Path, spec: jax.ShapeDtypeStruct, index: Any) -> np.ndarray:
    import tensorstore

    try:
        array = tensorstore.open(
            _zarr(path) | {"fill_missing_data_reads": False}, read=True, dtype=spec.dtype, shape=spec.shape
        ).result()
        # A chunk is held whole while it is decoded.
        if math.prod(filter(None, array.chunk_layout.read_chunk.shape or ())) > max(spec.size, _CHUNK_BYTES):
            raise ValueError("its chunks are larger than the array")
        return array[index].read().result()
    except ValueError as error:
        raise JaxqError(
            f"{path}: truncated or corrupt; copy the checkpoint again ({_cause(error)})"
        ) from None


def _write_array(path: epath.Path, array: np.ndarray) -> None:
    """In chunks of whole rows with a checksum each, so that a part can be read, and checked, on its own."""
    import tensorstore

    chunk = [max(size, 1) for size in array.shape]
    if chunk:
        count = max(1, cdiv(array.nbytes, _CHUNK_BYTES))
        chunk[0] = cdiv(chunk[0], count)
    metadata = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    spec = _zarr(path) | {"metadata": metadata, "store_data_equal_to_fill_value": True}
    try:
        stored = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape)
        stored.result().write(array, can_reference_source_data_indefinitely=True).result()
    except ValueError as error:
        raise JaxqError(f"{path}: cannot be written: {_cause(error)}") from None


def _cause(error: ValueError) -> str:
    """TensorStore's message, without the source locations and the whole spec that it appends."""
    return re.split(r" \[(source locations|tensorstore_spec|os_error_code)|\n", str(error))[0][-300:]
