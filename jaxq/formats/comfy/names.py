"""Renaming a network's tensors, between its publisher's or llama.cpp's names and diffusers' or transformers'.

A name that is not known stays as it is, so that the check against the model reports it.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.comfy.tensors import Tensors
from jaxq.formats.tensors.repack import kind_of
from jaxq.formats.tensors.views import in_float32, joined_rows, row_spans
from jaxq.kernels.weights.packed import PackedWeight

Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Regular expressions and their replacements, which apply in turn."""

LayerTable = Mapping[str, str | Mapping[str, int]]
"""Each original layer's new name or, if it is fused, its layers with their shares of its rows, in order.

`#` stands for a block's number.
"""


class SwappedHalves(str):
    """The new name of a layer whose original has the two halves of its rows in the other order."""


def renamed_by_rules(rules: Rules, tensors: Tensors) -> Tensors:
    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}


def renamed_by_table(table: LayerTable, tensors: Tensors) -> Tensors:
    result = {}
    for name, tensor in tensors.items():
        original, _, part = name.rpartition(".")
        shape = tensor.spec.shape
        layers = split_layer(original, shape[0], table) if shape else {}
        for layer, spans in layers.items():
            result[f"{layer}.{'weight' if part == 'scale' else part}"] = row_spans(tensor, spans)
        if not layers:
            result[name] = tensor
    return result


def in_original_names(table: LayerTable, tensors: Tensors, gains: str = "weight") -> Tensors:
    """Undoes `renamed_by_table`. `gains` is the original's name for a norm's weight."""
    result = {}
    for original, names in fused_tensors(table, tensors).items():
        tensor = _fused({name: tensors[name] for name in names})
        layer, _, part = original.rpartition(".")
        if isinstance(table.get(layer), SwappedHalves):
            [spans] = split_layer(layer, tensor.spec.shape[0], table).values()
            tensor = row_spans(tensor, spans)
        is_gain = part == "weight" and len(tensor.spec.shape) == 1
        result[f"{layer}.{gains}" if is_gain else original] = tensor
    return result


def fused_tensors(table: LayerTable, names: Iterable[str]) -> dict[str, list[str]]:
    """Each original tensor's name, with the names of its parts in order. Most have one."""
    members = {old: [new] if isinstance(new, str) else list(new) for old, new in table.items()}
    originals = {layer: original for original, layers in members.items() for layer in layers}
    result = {}
    for name in names:
        layer, _, part = name.rpartition(".")
        block = re.search(r"(?<=\.)[0-9]+(?=\.)", layer)
        number = block[0] if block else "#"
        if original := originals.get(layer.replace(f".{number}.", ".#.", 1)):
            whole, *parts = (f"{each.replace('#', number)}.{part}" for each in (original, *members[original]))
            result[whole] = parts
        else:
            result[name] = [name]
    return result


def _fused(parts: Mapping[str, StoredTensor]) -> StoredTensor:
    """Floats of different types meet in float32, which holds them all."""
    try:
        return joined_rows(list(parts.values()))
    except ValueError:
        if not any(isinstance(part.spec, PackedWeight) for part in parts.values()):
            return joined_rows(list(map(in_float32, parts.values())))
    kinds = " and ".join(f"{name!r} ({kind_of(part.spec)})" for name, part in parts.items())
    raise JaxqError(
        f"ComfyUI's files hold {kinds} as one tensor, of one type: round them alike, "
        "with --quantize q8_0 for a .gguf or int8 for a .safetensors"
    )


def split_layer(original: str, rows: int, table: LayerTable) -> dict[str, list[range]]:
    """The layers in an original one, each with its runs of the `rows`. Empty for a name that is unknown."""
    name = flattened(original)
    block = re.search(r"(?<=_)[0-9]+(?=_)", name)
    number = block[0] if block else "#"
    pattern = name.replace(f"_{number}_", "_#_", 1)
    entry = next((new for old, new in table.items() if flattened(old) == pattern), {})
    if isinstance(entry, SwappedHalves):
        return {entry.replace("#", number): [range(rows // 2, rows), range(rows // 2)]}
    layers = {entry: 1} if isinstance(entry, str) else entry
    ends = [rows * end // sum(layers.values()) for end in itertools.accumulate(layers.values())]
    spans = itertools.starmap(range, itertools.pairwise([0, *ends]))
    return {layer.replace("#", number): [span] for layer, span in zip(layers, spans, strict=True)}


def flattened(name: str) -> str:
    """A name as kohya's scripts write it, with underscores for dots."""
    return name.replace(".", "_")
