"""Safetensors files and their shards, as named arrays."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path

import jax
import ml_dtypes
import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.files import (
    MAX_TEXT_BYTES,
    Fields,
    brief,
    file_size,
    inside,
    opened,
    parse_json,
    read_array,
    truncated,
)

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})(.*)\.safetensors")
_USUAL_STEMS = ("model", "diffusion_pytorch_model")


def is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") < 2**32


def open_files(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        for name, tensor in _open_file(path).items():
            if name in tensors:
                raise JaxqError(f"{path}: tensor {brief(name)} is also in {tensors[name].file}; remove one")
            tensors[name] = tensor
    return tensors


def _open_file(path: Path) -> dict[str, StoredTensor]:
    size = file_size(path)
    with opened(path) as file:
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise JaxqError(f"{path}: a Git LFS pointer, not the weights; run `git lfs pull`")
        if not is_safetensors(start):
            raise JaxqError(f"{path}: truncated or corrupt: it does not begin as a safetensors file")
        data_start = 8 + int.from_bytes(start[:8], "little")
        if data_start > min(size, MAX_TEXT_BYTES):
            raise truncated(path, "its header")
        file.seek(8)
        header = Fields(parse_json(file.read(data_start - 8), path), str(path))
    tensors, spans = {}, []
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
        read = partial(read_array, path, data_start + span[0], shape, dtype, what)
        tensors[name] = StoredTensor(jax.ShapeDtypeStruct(shape, dtype), read, str(path))
        spans.append(span)
    spans.sort()
    if [0, *(end for _, end in spans)] != [*(begin for begin, _ in spans), size - data_start]:
        raise JaxqError(f"{path}: corrupt: its tensors overlap or leave gaps; download it again")
    return tensors


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of the one model in a folder.

    An index only says which files, and only if some are there: exporters copy stale ones.
    """
    for stem in _USUAL_STEMS:
        if (index := folder / f"{stem}.safetensors.index.json").exists():
            names = Fields.of_file(index).child("weight_map").values.values()
            listed = sorted({inside(folder, name, index) for name in names})
            if any(path.exists() for path in listed):
                return _all_present(listed)
    names = [path.name for path in folder.iterdir()]
    if chosen := choose_weights(names, folder):
        return _all_present([folder / name for name in chosen])
    if pickles := [name for name in names if name.endswith(PICKLES)]:
        raise JaxqError(f"{folder / pickles[0]}: a pickle, which jaxq never loads; convert it to safetensors")
    raise JaxqError(f"{folder}: the weights are missing: it has no .safetensors file")


def choose_weights(names: Collection[str], where: object) -> list[str]:
    """The whole set of shards that holds the model, among variants such as `model.fp16.safetensors`."""
    sets: dict[str, set[str]] = defaultdict(set)
    for name in sorted(names):
        if name.endswith(".safetensors") and not name.startswith("."):
            shard = _SHARD.fullmatch(name)
            stem = shard[1] + shard[4] if shard else name.removesuffix(".safetensors")
            if name not in sets[stem]:
                sets[stem].update(_siblings(name, names))
    stems = [stem for stem in _USUAL_STEMS if stem in sets] or list(sets)
    if len(stems) > 1:
        raise JaxqError(f"{where}: several sets of weights ({brief(stems)}); name the file to use")
    return sorted(sets[stems[0]]) if stems else []


def shards_of(path: Path) -> list[Path]:
    return _all_present([path.with_name(name) for name in _siblings(path.name, ())])


def _siblings(name: str, present: Collection[str]) -> list[str]:
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    stem, number, count, variant = shard.groups()
    names = [f"{stem}-{i:0{len(number)}}-of-{count}{variant}.safetensors" for i in range(int(count) + 1)]
    # A few publishers count from zero.
    if names[0] in present:
        return names if names[-1] in present else names[:-1]
    return names[1:]


def _all_present(paths: list[Path]) -> list[Path]:
    for path in paths:
        if not path.exists():
            raise JaxqError(f"{path}: this shard is missing; download or copy the checkpoint again")
    return paths


def header_bytes(specs: Mapping[str, jax.ShapeDtypeStruct], metadata: Mapping[str, str]) -> bytes:
    """What comes before the arrays' bytes, which then follow in this order."""
    type_names = {dtype: name for name, dtype in DTYPES.items()}
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name, spec in specs.items():
        begin, end = end, end + math.prod(spec.shape) * spec.dtype.itemsize
        entries[name] = {"dtype": type_names[spec.dtype], "shape": spec.shape, "data_offsets": [begin, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
