"""The tensors of a GGUF file, whole or split, whatever model they belong to."""

import math
from functools import partial
from pathlib import Path

import jax

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import (
    StoredTensor,
    Tensor,
    by_rows,
    empty_rows,
    require_finite,
    stored_array,
)
from jaxq.formats.files import file_size, read_array, truncated
from jaxq.formats.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, BlockType
from jaxq.formats.gguf.header import Header, TableEntry, aligned, read_header
from jaxq.formats.host_bits import slabs
from jaxq.formats.shards import shards_of
from jaxq.formats.unfinished import Extent, refusing_unfinished
from jaxq.kernels.packed import PackedWeight

# Newer than the `gguf` package, or only in PrismML's fork of llama.cpp.
_OTHER_TYPES = {42: "Q2_0", 142: "PQ2_0", 143: "PTQ1_0"}


def open_tensors(path: Path) -> tuple[Fields, dict[str, StoredTensor]]:
    """The metadata, and the tensors under their stored names."""
    headers = {path: read_header(path)}
    if (count := headers[path].metadata.count("split.count", 1)) > 1:
        headers = {shard: headers.get(shard) or read_header(shard) for shard in shards_of(path)}
        if len(headers) != count:
            raise JaxqError(f"{path}: one of {count} shards; keep them together under their published names")
    metadata = next(iter(headers.values())).metadata
    stored: dict[str, StoredTensor] = {}
    for shard, header in headers.items():
        for name, tensor in _tensors(shard, header).items():
            if stored.setdefault(name, tensor) is not tensor:
                raise JaxqError(f"{shard}: tensor {brief(name)} is also in {stored[name].file}")
    return metadata, stored


def _tensors(path: Path, header: Header) -> dict[str, StoredTensor]:
    # First, since the size of an unknown type would put the blame on the next tensor's offset.
    for entry in header.table:
        if entry.type_id not in FLOAT_TYPES and entry.type_id not in BLOCK_TYPES:
            raise _unsupported(path, entry)
    size, end = file_size(path), 0
    tensors, extents = {}, []
    for entry in sorted(header.table, key=lambda entry: entry.offset):
        what, start = f"tensor {brief(entry.name)}", header.data_start + entry.offset
        if entry.offset != aligned(end, header.alignment):
            raise JaxqError(f"{path}: corrupt: {what} does not begin where the tensor before it ends")
        if kind := BLOCK_TYPES.get(entry.type_id):
            if len(entry.shape) != 2 or entry.shape[1] % kind.block_size:
                raise JaxqError(f"{path}: corrupt: {what} of shape {list(entry.shape)} cannot be {kind.name}")
            end = entry.offset + math.prod(entry.shape) // kind.block_size * kind.dtype.itemsize
            spec = kind.describe(*entry.shape)
            tensor = by_rows(spec, partial(_read_blocks, path, start, entry.name, kind, spec), str(path))
        else:
            dtype = FLOAT_TYPES[entry.type_id]
            end = entry.offset + math.prod(entry.shape) * dtype.itemsize
            tensor = stored_array(path, start, jax.ShapeDtypeStruct(entry.shape, dtype), what)
        if header.data_start + end > size:
            raise truncated(path, what)
        tensors[entry.name] = tensor
        extents.append(Extent(start, header.data_start + end, entry.name, entry.shape))
    return refusing_unfinished(tensors, path, extents)


def _read_blocks(
    path: Path, origin: int, name: str, kind: BlockType, spec: PackedWeight, start: int, stop: int
) -> Tensor:
    weight = empty_rows(spec, stop - start)
    in_row = spec.shape[1] // kind.block_size
    for rows in slabs(weight.shape, kind.code.bits):
        offset = origin + (start + rows.start) * in_row * kind.dtype.itemsize
        blocks = read_array(path, offset, (rows.stop - rows.start, in_row), kind.dtype, f"tensor {name!r}")
        for whole, part in zip(jax.tree.leaves(weight), jax.tree.leaves(kind.decode(blocks)), strict=True):
            whole[rows] = part
    return require_finite(weight, path, name)


def _unsupported(path: Path, entry: TableEntry) -> JaxqError:
    from gguf import GGMLQuantizationType

    names = {kind.value: kind.name for kind in GGMLQuantizationType} | _OTHER_TYPES
    supported = ", ".join(names[id] for id in (*FLOAT_TYPES, *BLOCK_TYPES))
    return JaxqError(
        f"{path}: tensor {brief(entry.name)} has type {names.get(entry.type_id, entry.type_id)}, "
        f"which is not supported; choose a file with only {supported}"
    )
