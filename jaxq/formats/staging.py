"""Putting a finished checkpoint in its place, or nothing."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from jaxq.errors import JaxqError

# For each kind of folder that jaxq writes: what marks it, and what else it may hold.
_FOLDERS = {
    ("jaxq.json",): r"_METADATA|texts|.+\.(values|codes|(super_)?(scales|biases))",
    ("manifest.json", "b"): r"tokenizer\.gguf",
    ("config.json", "model.safetensors"): r"(tokenizer|tokenizer_config|generation_config)\.json",
    ("adapter_config.json", "adapter_model.safetensors"): "",
}


@contextmanager
def staged(path: str | os.PathLike[str], *, overwrite: bool, sources: Iterable[str]) -> Iterator[Path]:
    """Gives a path to make a file or a folder at, which is renamed to `path` if the block succeeds.

    `sources` are the files and folders being read, which are never replaced.
    """
    try:
        target = Path(path).expanduser().resolve()
        read = {Path(source).resolve() for source in set(sources) if os.path.lexists(source)}
        _check_target(target, overwrite, read)
        target.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=f"{target.name[:40]}.", suffix=".partial", dir=target.parent))
        try:
            yield staging / "new"
            _flush(staging)
            _check_target(target, overwrite, read)
            _replace(staging / "new", target, staging / "old")
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise JaxqError(f"{path}: cannot be written: {error.strerror or error}") from None


def _check_target(target: Path, overwrite: bool, sources: set[Path]) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    is_source_file = target.parent in sources and target.is_file()
    is_earlier_output = target.suffix in (".gguf", ".holo") and target.name != "tokenizer.gguf"
    if any(source.is_relative_to(target) for source in sources) or (is_source_file and not is_earlier_output):
        raise JaxqError(f"{target} already exists and holds the model being read; choose another path")
    if not overwrite:
        raise JaxqError(f"{target} already exists; choose another path, or pass --overwrite")
    if not (_is_only_a_checkpoint(target) if target.is_dir() else target.is_file()):
        raise JaxqError(
            f"{target} is not just a checkpoint that jaxq wrote; remove it, or choose another path"
        )


def _is_only_a_checkpoint(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()} - {".DS_Store"}
    return any(
        names >= set(marks) and all(re.fullmatch(others, name) for name in names - set(marks))
        for marks, others in _FOLDERS.items()
    )


def _flush(folder: Path) -> None:
    """Otherwise a power cut could keep the rename and lose the contents."""
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(_flush_file, filter(Path.is_file, folder.rglob("*"))))


def _flush_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _replace(new: Path, target: Path, aside: Path) -> None:
    # One rename can replace a file with a file, but not a folder.
    if target.is_dir() or (target.exists() and new.is_dir()):
        try:
            target.rename(aside)
            new.rename(target)
        finally:
            if not target.exists():
                aside.rename(target)
    else:
        new.replace(target)
