"""The header of a GGUF file: its metadata and its table of tensors.

The `gguf` package maps the whole file, takes seconds over a vocabulary, and cannot open a header alone.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.files import (
    MAX_TEXT_BYTES,
    Stamp,
    is_lfs_pointer,
    lfs_pointer,
    opened,
    stamp_file,
    truncated,
)

MAGIC = b"GGUF"
ALIGNMENT = 32
MAX_ENTRIES = 2**16
MAX_ITEMS = 2**22
# By this empty tensor ComfyUI knows a Qwen-Image that modulates its input pictures at time 0.
ZERO_TIME_MARKER = "__index_timestep_zero__"

_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = 4, 5, 6, 7, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


class TableEntry(NamedTuple):
    """`shape` is in NumPy's order, the reverse of the file's. `offset` counts from the first tensor."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


@dataclass(frozen=True)
class Header:
    metadata: Fields
    table: list[TableEntry]
    alignment: int
    data_start: int
    stamp: Stamp


def is_gguf(path: Path) -> bool:
    if path.is_dir():
        return False
    with opened(path) as file:
        return file.read(len(MAGIC)) == MAGIC


def read_header(path: Path, start: int = 0, length: int | None = None) -> Header:
    """The header of a file, or the one in a span of it."""
    stamp = stamp_file(path)
    available = stamp.size - start
    with opened(path) as file:
        file.seek(start)
        parser = _HeaderParser(file, path, available if length is None else min(length, available))
        return parser.header(stamp)


class _HeaderParser:
    def __init__(self, file: BinaryIO, path: Path, length: int) -> None:
        self.file, self.path = file, path
        self.length, self.position, self.items = min(length, MAX_TEXT_BYTES), 0, 0

    def header(self, stamp: Stamp) -> Header:
        if (magic := self.take(4)) != MAGIC:
            if is_lfs_pointer(magic + self.file.read(60)):
                raise lfs_pointer(self.path)
            raise self.corrupt("it does not begin with GGUF")
        if (version := self.number("I")) not in (2, 3):
            kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise JaxqError(f"{self.path}: {kind} is not supported, only little-endian versions 2 and 3")
        tensors, keys = self.number("Q"), self.number("Q")
        if max(tensors, keys) > MAX_ENTRIES:
            raise self.corrupt(f"{tensors} tensors and {keys} keys are past the limit of {MAX_ENTRIES}")
        pairs = [(self.string(), self.value(self.number("I"))) for _ in range(keys)]
        table = [self.table_entry() for _ in range(tensors)]
        if len(dict(pairs)) < keys or len({entry.name for entry in table}) < tensors:
            raise self.corrupt("it lists a key or a tensor twice")
        metadata = Fields(dict(pairs), str(self.path))
        alignment = metadata.size("general.alignment", ALIGNMENT)
        return Header(metadata, table, alignment, aligned(self.position, alignment), stamp)

    def table_entry(self) -> TableEntry:
        name, rank = self.string(), self.number("I")
        if not 1 <= rank <= 4:
            raise self.corrupt(f"tensor {brief(name)} has {rank} dimensions")
        shape = tuple(reversed([self.number("Q") for _ in range(rank)]))
        if 0 in shape and name != ZERO_TIME_MARKER:
            raise self.corrupt(f"tensor {brief(name)} is empty")
        return TableEntry(name, shape, self.number("I"), self.number("Q"))

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _FLOAT32:
            # The shortest decimal that rounds to it: 1e-06, as the publisher's config had it.
            return float(str(np.float32(self.number("f"))))
        if kind != _ARRAY:
            return self.number(self.number_format(kind))
        kind, count = self.number("I"), self.number("Q")
        self.items += count
        if self.items > MAX_ITEMS:
            raise self.corrupt(f"its arrays have {self.items} items, past the limit of {MAX_ITEMS}")
        if kind == _STRING:
            return self.strings(count)
        layout = struct.Struct(f"<{count}{self.number_format(kind)}")
        return list(layout.unpack(self.take(layout.size)))

    def number_format(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.corrupt(
                "it nests arrays" if kind == _ARRAY else f"a value has the unknown type {kind}"
            )
        return _NUMBERS[kind]

    def number(self, format: str) -> Any:
        return struct.unpack(f"<{format}", self.take(struct.calcsize(f"<{format}")))[0]

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        """Reads `count` strings. A vocabulary has close to a million, so the loop avoids calling `take`."""
        texts, read, position = [], self.file.read, self.position
        try:
            for _ in range(count):
                size = int.from_bytes(read(8), "little")
                position += 8 + size
                if position > self.length:
                    raise truncated(self.path, "its GGUF header")
                texts.append(read(size).decode())
        except UnicodeDecodeError:
            raise self.corrupt(f"the text before byte {position} is not UTF-8") from None
        self.position = position
        return texts

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self.length:
            raise truncated(self.path, "its GGUF header")
        return self.file.read(count)

    def corrupt(self, cause: str) -> JaxqError:
        return JaxqError(f"{self.path}: corrupt GGUF header: {cause}")


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def header_bytes(metadata: Mapping[str, Any], table: Sequence[TableEntry]) -> bytes:
    """Everything before the first tensor. Its length does not depend on the tensors' types or offsets."""
    parts = [MAGIC, struct.pack("<IQQ", 3, len(table), len(metadata))]
    for key, value in metadata.items():
        parts += [_string(key), _typed(value)]
    for name, shape, type_id, offset in table:
        parts += [_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)]
    header = b"".join(parts)
    return header.ljust(aligned(len(header)), b"\0")


def _typed(value: Any) -> bytes:
    """A value with the type that llama.cpp expects of every key that jaxq writes."""
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if not isinstance(value, list):
        kind = {bool: _BOOL, int: _UINT32, float: _FLOAT32}[type(value)]
        return struct.pack(f"<I{_NUMBERS[kind]}", kind, value)
    if all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value[0], float):
        return struct.pack(f"<IIQ{len(value)}f", _ARRAY, _FLOAT32, len(value), *value)
    return struct.pack(f"<IIQ{len(value)}i", _ARRAY, _INT32, len(value), *value)


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return len(data).to_bytes(8, "little") + data
