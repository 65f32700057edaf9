"""Writing a GGUF file that llama.cpp runs."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Checkpoint, read_each
from jaxq.formats.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, BlockType
from jaxq.formats.gguf.config import model_metadata
from jaxq.formats.gguf.header import TableEntry, aligned, header_bytes
from jaxq.formats.gguf.layer_scales import layer_scale_array, scale_name, split_layer_scale
from jaxq.formats.gguf.names import gguf_tensors
from jaxq.formats.gguf.rope import DIVISORS, rope_tensors
from jaxq.formats.gguf.rotation import rotation_metadata
from jaxq.formats.mtp.gguf import gguf_head_tensors, head_metadata
from jaxq.formats.tensors.model_form import Written
from jaxq.formats.tensors.repack import (
    cannot_hold,
    exactly,
    repack,
    rounded_scales,
    warn_of_widening,
    with_super_scales,
)
from jaxq.formats.tensors.views import unpacked_unless
from jaxq.formats.vision.checkpoint import TowerCheckpoint
from jaxq.formats.vision.mmproj import mmproj_metadata, mmproj_tensors
from jaxq.kernels.weights.codes import Code
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.language.families import FAMILIES

_F32 = 0
_WRITTEN_TYPES = [kind for kind in BLOCK_TYPES.values() if kind.file_type is not None]
_FILE_TYPES = {0: 0, 1: 1, 30: 32} | {kind.id: kind.file_type for kind in _WRITTEN_TYPES}


class _Encoded(NamedTuple):
    type_id: int
    data: np.ndarray


def write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    config, written = checkpoint.config, gguf_tensors(checkpoint)
    if checkpoint.open_tower:  # llama.cpp's decoder must be told of deepstack.
        checkpoint = dataclasses.replace(checkpoint, config=checkpoint.open_tower().seeing(config))
    form, extra = FAMILIES[config.model_type].gguf, rope_tensors(config)
    if not form.optional_tensors and (DIVISORS in extra or config.output_bias or config.mlp_bias):
        raise JaxqError(
            f"{checkpoint.path}: GGUF has its RoPE scaling or its biases only for Llama; use --format orbax"
        )
    metadata = model_metadata(checkpoint)
    if checkpoint.open_head:
        head = unpacked_unless(checkpoint.open_head(), lambda weight: any(_fits(weight)))
        written |= gguf_head_tensors(checkpoint, head)
        metadata |= head_metadata(metadata)
    metadata |= rotation_metadata({name: entry.tensor.spec for name, entry in written.items()})
    write_file(path, metadata, written, extra, from_mlx=checkpoint.format == "mlx")


def write_mmproj(tower: TowerCheckpoint, about: Mapping[str, Any], path: Path) -> None:
    # llama.cpp reads no scale for a whole layer in a tower.
    tower = tower.unpacked_unless(lambda weight: layer_scale_array(weight) is None and any(_fits(weight)))
    write_file(path, mmproj_metadata(tower, about), mmproj_tensors(tower), {})


def write_file(
    path: Path,
    metadata: dict[str, Any],
    written: dict[str, Written],
    extra: dict[str, np.ndarray],
    from_mlx: bool = False,
    types: Sequence[BlockType] = _WRITTEN_TYPES,
) -> None:
    """`extra` are float32 arrays that belong to no layer. `types` are those that its reader knows."""
    shapes = {name: values.shape for name, values in extra.items()} | dict(_shapes(written))
    # A tensor's type can depend on its values, so the header goes in last. Until then this is no GGUF file.
    planned = [TableEntry(name, shape, 0, 0) for name, shape in shapes.items()]
    data_start = len(header_bytes(metadata | {"general.file_type": 0}, planned))
    table, widened = [], []
    with path.open("wb") as file:

        def append(name: str, encoded: _Encoded) -> None:
            table.append(TableEntry(name, shapes[name], encoded.type_id, file.tell() - data_start))
            file.write(np.ascontiguousarray(encoded.data).view(np.uint8).data)
            file.write(bytes(aligned(file.tell()) - file.tell()))

        file.seek(data_start)
        for name, values in extra.items():
            append(name, _Encoded(_F32, values))
        for name, tensor in read_each({name: entry.tensor for name, entry in written.items()}):
            if not isinstance(tensor, PackedWeight):
                append(name, _dense(written[name], tensor))
                continue
            weight, layer_scale = tensor, None
            if _has_layer_scale(name, written[name]):
                weight, layer_scale = split_layer_scale(tensor, *shapes[scale_name(name)]) or (tensor, None)
            elif from_mlx:
                weight = _without_biases(tensor)
            kind, blocks = _first_fit(written[name].name, weight, types)
            append(name, _Encoded(kind.id, blocks))
            if layer_scale is not None:
                append(scale_name(name), _Encoded(_F32, layer_scale))
            if kind.weight_type.code.bits > weight.code.bits:
                widened.append(f"{written[name].name} ({weight.code.bits}-bit) as {kind.name}")
        file.seek(0)
        file.write(header_bytes(metadata | {"general.file_type": _file_type(table)}, table))
    warn_of_widening("GGUF", widened)


def _shapes(written: dict[str, Written]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, entry in written.items():
        yield name, entry.shape
        if _has_layer_scale(name, entry):
            yield scale_name(name), (math.prod(entry.shape[:-2]),)


def _has_layer_scale(name: str, entry: Written) -> bool:
    """llama.cpp reads none for the embedding."""
    return layer_scale_array(entry.tensor.spec) is not None and name != "token_embd.weight"


def _without_biases(weight: PackedWeight) -> PackedWeight:
    """MLX gives biases even to symmetric weights, for which GGUF has smaller types."""
    if weight.code.bits == 1 or not weight.code.is_unsigned:
        return weight
    return repack(weight, Code("centered", weight.code.bits), weight.group_size, [np.float16]) or weight


def _dense(entry: Written, tensor: np.ndarray) -> _Encoded:
    for type_id, dtype in FLOAT_TYPES.items():
        # llama.cpp wants norms and biases in float32.
        if tensor.dtype == dtype and tensor.ndim == 2:
            return _Encoded(type_id, tensor)
    if (wide := exactly(tensor, np.float32)) is None:
        raise cannot_hold("GGUF", entry.name, tensor, "q8_0", 32)
    return _Encoded(_F32, wide)


def _first_fit(name: str, weight: PackedWeight, types: Sequence[BlockType]) -> tuple[BlockType, np.ndarray]:
    if fit := next(_fits(weight, types), None):
        return fit
    recipe = "1bit" if weight.code.is_sign else "q4_0" if weight.code.bits <= 4 else "q8_0"
    raise cannot_hold("GGUF", name, weight, recipe, 32, only_scales=any(_fits(rounded_scales(weight), types)))


def _fits(
    weight: PackedWeight, types: Sequence[BlockType] = _WRITTEN_TYPES
) -> Iterator[tuple[BlockType, np.ndarray]]:
    """The types that hold a weight, with its blocks: first those of its own form, then the narrowest."""
    if weight.order is not None:
        return
    # The rotation goes in the metadata.
    weight = weight.untransformed()
    if weight.scaling == "two-level":
        weight = with_super_scales(weight, np.float16)
    for kind in types:
        if (blocks := kind.encode(weight)) is not None:
            yield kind, blocks
    for kind in types:
        held = kind.weight_type
        if held.scaling == "float" and held.group_size:
            repacked = repack(weight, held.code, held.group_size, [np.float16])
            if repacked and (blocks := kind.encode(repacked)) is not None:
                yield kind, blocks


def _file_type(table: list[TableEntry]) -> int | None:
    """A label for the type of most of the blocks' weights. Readers go by each tensor's own."""
    weights: Counter[int] = Counter()
    for entry in table:
        weights[entry.type_id] += math.prod(entry.shape) * ("blk." in entry.name)
    return _FILE_TYPES[weights.most_common(1)[0][0]]
