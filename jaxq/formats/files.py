"""Reading a checkpoint's files, none of which is trusted. Every failure names the file."""

import json
import math
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from jaxq.errors import JaxqError

MAX_TEXT_BYTES = 100_000_000
LARGEST_SIZE = 2**31 - 1
_REQUIRED: Any = object()


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise JaxqError(f"{path}: not a regular file")
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise JaxqError(f"{path}: the file is missing; download or copy the checkpoint again") from None
    except OSError as error:
        raise JaxqError(f"{path}: cannot be read: {error.strerror}") from None


def file_size(path: Path) -> int:
    with opened(path) as file:
        return file.seek(0, 2)


def truncated(path: Path | str, what: str) -> JaxqError:
    return JaxqError(f"{path}: truncated or corrupt: the file ends inside {what}; download it again")


def read_array(path: Path, offset: int, shape: tuple[int, ...], dtype: DTypeLike, what: str) -> np.ndarray:
    """Reads straight into the result. Mapped pages would count as the process's memory."""
    array = np.empty(shape, dtype)
    with opened(path) as file:
        file.seek(offset)
        if file.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:  # type: ignore[attr-defined]
            raise truncated(path, what)
    return array


def inside(folder: Path, name: object, listed_in: Path | str) -> Path:
    """The file that a checkpoint names. Only the name is judged: the hub's cache is made of symlinks."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise JaxqError(f"{listed_in}: {brief(name)} is not a file name")
    if name.startswith("/") or ".." in PurePosixPath(name).parts or "\\" in name or ":" in name:
        raise JaxqError(f"{listed_in}: the path {brief(name)} leaves the checkpoint's folder")
    return folder / name


def read_text(path: Path) -> str:
    if file_size(path) > MAX_TEXT_BYTES:
        raise JaxqError(f"{path}: larger than the {MAX_TEXT_BYTES:,} bytes that a text file may have")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise JaxqError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def parse_json(text: str | bytes, where: Path | str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise JaxqError(f"{where}: its JSON is nested too deeply") from None
    except ValueError as error:
        raise JaxqError(f"{where}: not valid JSON: {error}") from None


def read_json(path: Path | str) -> dict[str, Any]:
    """The JSON object in a file."""
    return dict(Fields(parse_json(read_text(Path(path)), path), str(path)).values)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"the key {brief(key)} has two different values")
        values[key] = value
    return values


def brief(value: object) -> str:
    """A value from a file, made fit for a one-line message."""
    text = repr(value)
    return text if len(text) <= 120 else text[:117] + "..."


@dataclass(frozen=True)
class Fields:
    """Typed access to a parsed object. A null counts as absent, and a field with no default is required."""

    values: Mapping[str, Any]
    where: str

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping):
            raise self.error(f"should be a JSON object, not {brief(self.values)}")

    @classmethod
    def of_file(cls, path: Path, *, optional: bool = False) -> "Fields":
        return cls({} if optional and not path.exists() else read_json(path), str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, cause: str) -> JaxqError:
        return JaxqError(f"{self.where}: {cause}")

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        return self._get(key, default, "a positive integer", lambda v: is_count(v) and 0 < v <= LARGEST_SIZE)

    def count(self, key: str, default: Any = _REQUIRED) -> int:
        return self._get(key, default, "an integer of 0 or more", is_count)

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        value = self._get(
            key, default, "a positive number", lambda v: type(v) in (int, float) and 0 < v < 1e38
        )
        return value and float(value)

    def flag(self, key: str, default: Any = False) -> bool:
        return self._get(key, default, "true or false", lambda v: isinstance(v, bool))

    def text(self, key: str, default: Any = _REQUIRED) -> str:
        return self._get(key, default, "a string", lambda v: isinstance(v, str))

    def items(self, key: str, kind: type, default: Any = _REQUIRED) -> list[Any]:
        wanted = f"a list of {kind.__name__}"
        return self._get(key, default, wanted, lambda v: isinstance(v, list) and set(map(type, v)) <= {kind})

    def shape(self, key: str) -> tuple[int, ...]:
        sizes = self.items(key, int)
        if len(sizes) > 8 or min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) >= 2**56:
            raise self.error(f"{key} {brief(sizes)} is not a tensor's shape")
        return tuple(sizes)

    def child(self, key: str, default: Any = _REQUIRED) -> "Fields":
        return Fields(self._get(key, default, "", lambda v: True), f"{self.where}: {brief(key)}")

    def children(self, key: str) -> list["Fields"]:
        return [Fields(v, f"{self.where}: {key}[{i}]") for i, v in enumerate(self.items(key, dict))]

    def _get(self, key: str, default: Any, wanted: str, is_valid: Any) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise self.error(f"{key} is missing")
            return default
        if not is_valid(self.values[key]):
            raise self.error(f"{key} should be {wanted}, not {brief(self.values[key])}")
        return self.values[key]


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63
