"""Safetensors files, as named arrays."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import StoredTensor, read_each, stored_array
from jaxq.formats.files import (
    MAX_TEXT_BYTES,
    file_size,
    is_lfs_pointer,
    lfs_pointer,
    opened,
    parse_json,
    stamp_file,
    truncated,
)
from jaxq.formats.tensors.incomplete_downloads import Extent, refusing_unfinished
from jaxq.formats.tensors.stamped import refusing_changes

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
DTYPES_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}
# More than a header's entry takes, apart from its name.
_ENTRY_BYTES = 144


@dataclass(frozen=True, kw_only=True)
class StoredStack(StoredTensor):
    """An array of more than two dimensions. `matrix` has a row for each entry of its first axis."""

    matrix: StoredTensor


def is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") < 2**32


def unrecognised(path: Path, start: bytes, wanted: str) -> JaxqError:
    if start and not any(start):
        return JaxqError(f"{path}: an unfinished download: it begins with zeros; download it again")
    if is_lfs_pointer(start):
        return lfs_pointer(path)
    return JaxqError(f"{path}: truncated, corrupt or not a checkpoint: it does not begin as {wanted}")


def open_files(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        for name, tensor in _open_file(path).items():
            if name in tensors:
                raise JaxqError(f"{path}: tensor {brief(name)} is also in {tensors[name].file}; remove one")
            tensors[name] = tensor
    return tensors


def read_metadata(path: Path) -> Fields:
    """The header's `__metadata__`, which is empty if the file has none."""
    header, _ = _read_header(path)
    return header.child("__metadata__", {})


def _read_header(path: Path) -> tuple[Fields, int]:
    """The header, and the position of the first tensor."""
    with opened(path) as file:
        start = file.read(64)
        if not is_safetensors(start):
            raise unrecognised(path, start, "a safetensors file")
        data_start = 8 + int.from_bytes(start[:8], "little")
        if data_start > min(file_size(path), MAX_TEXT_BYTES):
            raise truncated(path, "its header")
        file.seek(8)
        return Fields(parse_json(file.read(data_start - 8), path), str(path)), data_start


def _open_file(path: Path) -> dict[str, StoredTensor]:
    stamp = stamp_file(path)
    header, data_start = _read_header(path)
    size = stamp.size
    tensors, extents = {}, []
    for name in header.values:
        if name == "__metadata__":
            continue
        entry, what = header.child(name), f"tensor {brief(name)}"
        if (dtype := DTYPES.get(entry.text("dtype"))) is None:
            raise entry.error(f"the type {brief(entry.text('dtype'))} is not supported")
        shape, span = entry.shape("shape"), entry.items("data_offsets", int)
        if len(span) != 2 or span[1] - span[0] != math.prod(shape) * dtype.itemsize:
            raise entry.error(f"corrupt: the offsets {brief(span)} do not fit {dtype} {list(shape)}")
        if data_start + span[1] > size:
            raise truncated(path, what)
        start, end = data_start + span[0], data_start + span[1]
        as_matrix = (shape[0], math.prod(shape[1:])) if len(shape) > 2 else shape
        tensors[name] = stored_array(path, start, jax.ShapeDtypeStruct(as_matrix, dtype), what)
        extents.append(Extent(start, end, name, shape))
    extents.sort()
    if [data_start, *(extent.end for extent in extents)] != [*(extent.start for extent in extents), size]:
        raise JaxqError(f"{path}: corrupt: its tensors overlap or leave gaps; download it again")
    tensors = refusing_unfinished(tensors, path, extents)
    tensors = {name: refusing_changes(tensor, [stamp]) for name, tensor in tensors.items()}
    return tensors | {e.name: _stack(tensors[e.name], e.shape) for e in extents if len(e.shape) > 2}


def _stack(matrix: StoredTensor, shape: tuple[int, ...]) -> StoredStack:
    assert isinstance(matrix.spec, jax.ShapeDtypeStruct)
    spec = jax.ShapeDtypeStruct(shape, matrix.spec.dtype)
    return StoredStack(spec, lambda: np.asarray(matrix.read()).reshape(shape), matrix.file, matrix=matrix)


def write_tensors(path: Path, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]) -> None:
    """Writes dense tensors, one at a time."""
    write_file(path, read_each(tensors), tensors, metadata)


def write_file(
    path: Path, arrays: Iterable[tuple[str, Any]], most_names: Iterable[str], metadata: Mapping[str, str]
) -> None:
    """Writes arrays as they come. Their types may depend on their values, so the header goes in last.

    It is given room for `most_names`, which are at least as many and as long as the arrays' own.
    """
    room = (
        64
        + len(json.dumps(dict(metadata)))
        + sum(len(json.dumps(name)) + _ENTRY_BYTES for name in most_names)
    )
    room += -room % 8
    specs = {}
    with path.open("wb") as file:
        file.seek(room)
        for name, array in arrays:
            specs[name] = jax.ShapeDtypeStruct(array.shape, array.dtype)
            file.write(np.ascontiguousarray(array).view(np.uint8).data)
        file.seek(0)
        file.write(header_bytes(specs, metadata, room))


def header_bytes(specs: Mapping[str, jax.ShapeDtypeStruct], metadata: Mapping[str, str], size: int) -> bytes:
    """The first `size` bytes of a file whose arrays follow in this order."""
    type_names = {dtype: name for name, dtype in DTYPES.items()}
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name, spec in specs.items():
        begin, end = end, end + math.prod(spec.shape) * spec.dtype.itemsize
        entries[name] = {"dtype": type_names[spec.dtype], "shape": spec.shape, "data_offsets": [begin, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    assert len(text) <= size - 8
    return (size - 8).to_bytes(8, "little") + text.ljust(size - 8)
