"""What jaxq keeps on disk between launches, within a bound. Any of it may be lost, at a cost of time alone.

An entry is named by a digest of all that it depends on, and ends with a checksum. It is never changed in
place, so a process that has it mapped keeps what it checked.
"""

import contextlib
import functools
import hashlib
import io
import logging
import mmap
import os
import pickle
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import flax
import jax
import jaxlib

from jaxq.runtime.options import byte_count

# `xla` is JAX's own cache of compilations, which it fills by itself.
Kind = Literal["weights", "programs", "xla"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_DEFAULT_LIMIT = "20GB"
_CHECKSUM_BYTES = 4
# Linux maps a file in huge pages where it was written or read in such blocks, and decoding then reads faster.
_HUGE_PAGE_BYTES = 2**21
# Code from anywhere else may change while every name in a key stays the same.
_KNOWN_PACKAGES = {"jaxq", "jax", "jaxlib", "flax", "numpy", "ml_dtypes", "builtins", "functools", "copyreg"}


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxq"


def place_of(kind: Kind) -> Path:
    """Programs follow a folder that the user has chosen for JAX's own cache, which they then replace."""
    chosen = jax.config.jax_compilation_cache_dir
    if kind == "programs" and chosen and Path(chosen) != folder() / "xla" and "://" not in chosen:
        return Path(chosen) / "jaxq-programs"
    return folder() / kind


def is_writable(kind: Kind) -> bool:
    with contextlib.suppress(OSError):
        place_of(kind).mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.access(place_of(kind), os.W_OK)


def limit() -> int:
    """In bytes. Zero turns the cache of weights and programs off."""
    setting = os.environ.get("JAXQ_CACHE_LIMIT", "").strip() or _DEFAULT_LIMIT
    return 0 if setting.lower() in ("0", "off") else byte_count("JAXQ_CACHE_LIMIT", setting)


def key_of(*facts: Any) -> str | None:
    """A name for these facts and the code that is running. None if they hold anything of the user's own."""
    stream = io.BytesIO()
    pickler = _KnownCodePickler(stream)
    pickler.fast = True  # Otherwise the bytes would depend on which equal objects are the same one.
    try:
        pickler.dump((_code_stamp(), facts))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError):
        return None
    return hashlib.sha256(stream.getvalue()).hexdigest()


def file_stamps(paths: Iterable[Path]) -> list[tuple[Any, ...]]:
    """What changes when a file does. No program can set the time of a file's last change of status."""
    stats = {str(path): path.stat() for path in paths}
    return [
        (path, one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns)
        for path, one in sorted(stats.items())
    ]


def read(kind: Kind, key: str) -> memoryview | None:
    """An entry, mapped and checked. None if it is absent or damaged."""
    path = place_of(kind) / key
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        mapped.madvise(mmap.MADV_HUGEPAGE)
    contents = memoryview(mapped)[:-_CHECKSUM_BYTES]
    if zlib.crc32(contents, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES) != mapped[-_CHECKSUM_BYTES:]:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # Those that were used longest ago go first.
    return contents


def write(kind: Kind, key: str, pieces: list[Any]) -> bool:
    """Keeps the `pieces`, which are buffers of bytes, end to end. False if they could not be kept."""
    size, place = sum(map(len, pieces)) + _CHECKSUM_BYTES, place_of(kind)
    if size > limit():
        return False
    try:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        _trim(limit() - size)
        with tempfile.NamedTemporaryFile(dir=place, suffix=".partial", delete_on_close=False) as file:
            checksum = zlib.crc32(key.encode())
            for block in _in_huge_pages(pieces):
                file.write(block)
                checksum = zlib.crc32(block, checksum)
            file.write(checksum.to_bytes(_CHECKSUM_BYTES))
            file.close()
            Path(file.name).replace(place / key)
    except OSError as error:
        warn_once(f"jaxq: {kind} cannot be kept in {place} ({error.strerror}): starts will be slower")
        return False
    return True


def entries(kind: Kind) -> dict[Path, os.stat_result]:
    found = {}
    for path in place_of(kind).glob("*"):
        with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
            found[path] = path.stat()
    return {path: status for path, status in found.items() if path.is_file()}


def clear() -> None:
    _trim(-1)


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _in_huge_pages(pieces: list[Any]) -> Iterator[bytearray]:
    block = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) >= (room := _HUGE_PAGE_BYTES - len(block)):
            yield block + rest[:room]
            block, rest = bytearray(), rest[room:]
        block += rest
    yield block


def _trim(most_bytes: int) -> None:
    found = {path: status for kind in KINDS for path, status in entries(kind).items()}
    total = sum(status.st_size for status in found.values())
    for path in sorted(found, key=lambda path: found[path].st_mtime_ns):
        if total <= most_bytes:
            return
        path.unlink(missing_ok=True)
        total -= found[path].st_size


@functools.cache
def _code_stamp() -> bytes:
    sources = [
        Path(parent, name)
        for parent, _, names in os.walk(Path(__file__).parents[1], followlinks=True)
        for name in names
        if name.endswith((".py", ".so", ".toml"))
    ]
    versions = jax.__version__, jaxlib.__version__, flax.__version__
    return hashlib.sha256(repr((versions, file_stamps(sources))).encode()).digest()


class _KnownCodePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_function = callable(value) and not isinstance(value, type) and hasattr(value, "__qualname__")
        owner = value if is_function or isinstance(value, type) else type(value)
        if str(owner.__module__).partition(".")[0] not in _KNOWN_PACKAGES or "<" in owner.__qualname__:
            raise pickle.PicklingError(f"the name of {owner} does not say what it does")
        # Pickle finds no jitted function by its name.
        is_jitted = is_function and hasattr(value, "lower")
        return (str, (f"{owner.__module__}.{owner.__qualname__}",)) if is_jitted else NotImplemented
