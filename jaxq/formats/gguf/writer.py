"""Writing a GGUF file that llama.cpp runs."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.checkpoint import Checkpoint, Tensor, read_each
from jaxq.formats.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, BlockType
from jaxq.formats.gguf.config import model_metadata
from jaxq.formats.gguf.header import TableEntry, aligned, header_bytes
from jaxq.formats.gguf.names import conversion_of, gguf_name
from jaxq.formats.gguf.rope import DIVISORS, rope_tensors
from jaxq.formats.host_bits import rows_of, slabs
from jaxq.formats.repack import cannot_hold, exactly, repack, with_super_scales
from jaxq.kernels.packed import Code, PackedWeight
from jaxq.models.language.families import FAMILIES

_FILE_TYPES = {0: 0, 1: 1, 30: 32} | {id: kind.file_type for id, kind in BLOCK_TYPES.items()}


def write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    config, metadata = checkpoint.config, model_metadata(checkpoint)
    form, extra = FAMILIES[config.model_type].gguf, rope_tensors(config)
    if not form.optional_tensors and (DIVISORS in extra or config.output_bias or config.mlp_bias):
        raise JaxqError(
            f"{checkpoint.path}: GGUF has its RoPE scaling or its biases only for Llama; use --format orbax"
        )
    planned = [TableEntry(name, values.shape, 0, 0) for name, values in extra.items()]
    planned += [
        TableEntry(gguf_name(name, form), t.spec.shape, 0, 0) for name, t in checkpoint.tensors.items()
    ]
    # A tensor's type can depend on its values, so the header goes in last. Until then this is no GGUF file.
    data_start = len(header_bytes(metadata | {"general.file_type": 0}, planned))
    table, widened = [], []
    with path.open("wb") as file:

        def append(parts: Iterable[np.ndarray]) -> None:
            file.writelines(np.ascontiguousarray(part).view(np.uint8).data for part in parts)
            file.write(bytes(aligned(file.tell()) - file.tell()))

        file.seek(data_start)
        for name, values in extra.items():
            table.append(TableEntry(name, values.shape, 0, file.tell() - data_start))
            append([values])
        for name, tensor in read_each(checkpoint.tensors):
            if checkpoint.format == "mlx" and isinstance(tensor, PackedWeight):
                tensor = _without_biases(tensor)
            if conversion := conversion_of(name, form):
                tensor = conversion.write(tensor, config)
            type_id, parts = _encoded(name, tensor)
            table.append(TableEntry(gguf_name(name, form), tensor.shape, type_id, file.tell() - data_start))
            append(parts)
            if isinstance(tensor, PackedWeight) and BLOCK_TYPES[type_id].code.bits > tensor.code.bits:
                widened.append(f"{name} ({tensor.code.bits}-bit) as {BLOCK_TYPES[type_id].name}")
        file.seek(0)
        file.write(header_bytes(metadata | {"general.file_type": _file_type(table)}, table))
    if widened:
        message = f"{len(widened)} tensors keep their values only in a wider GGUF type, such as {widened[0]}"
        warnings.warn(message, JaxqWarning, stacklevel=2)


def _without_biases(weight: PackedWeight) -> PackedWeight:
    """MLX gives biases even to symmetric weights, for which GGUF has smaller types."""
    if weight.code.bits == 1:
        return weight
    return repack(weight, Code("centered", weight.code.bits), 32, [np.float16]) or weight


def _encoded(name: str, tensor: Tensor) -> tuple[int, Iterable[np.ndarray]]:
    if isinstance(tensor, PackedWeight):
        kind, weight = _first_fit(name, tensor)
        return kind.id, (kind.encode(rows_of(weight, rows)) for rows in slabs(weight.shape, kind.code.bits))
    for type_id, dtype in FLOAT_TYPES.items():
        # llama.cpp wants norms and biases in float32.
        if tensor.dtype == dtype and tensor.ndim == 2:
            return type_id, [tensor]
    if (wide := exactly(tensor, np.float32)) is None:
        raise cannot_hold("GGUF", name, tensor, "q8_0", 32)
    return 0, [wide]


def _first_fit(name: str, weight: PackedWeight) -> tuple[BlockType, PackedWeight]:
    weight = with_super_scales(weight, np.float16)
    for kind in BLOCK_TYPES.values():
        if kind.holds(weight):
            return kind, weight
    for kind in BLOCK_TYPES.values():
        if not kind.small_scales and (repacked := repack(weight, kind.code, kind.group_size, [np.float16])):
            return kind, repacked
    raise cannot_hold("GGUF", name, weight, "q4_0" if weight.code.bits <= 4 else "q8_0", 32)


def _file_type(table: list[TableEntry]) -> int:
    """A label for the type of most of the blocks' weights. Readers go by each tensor's own."""
    weights: Counter[int] = Counter()
    for entry in table:
        weights[entry.type_id] += math.prod(entry.shape) * entry.name.startswith("blk.")
    return _FILE_TYPES[weights.most_common(1)[0][0]]
