"""Saves a run's progress, so that it can resume after being killed."""

import hashlib
import json
import re
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.files import read_fields
from jaxq.training.scratch import ScratchTree

_RECORD = "run.json"
_PREFIX = "saved-"
_SECONDS_BETWEEN_SAVES = 30


class Journal:
    """With no `folder` nothing is written. `identity` is JSON that a resumed run must have in common.

    Each saved tree is a zip file of arrays, written and read one at a time. A leaf may be a `ScratchTree`.
    """

    def __init__(self, folder: Path | None, identity: Mapping[str, Any], minutes: float | None) -> None:
        self._folder, self._started = folder, time.monotonic()
        self._allowed = None if minutes is None else 60 * minutes
        self._identity = json.loads(json.dumps(identity))
        self._earlier_seconds, self._saved = 0.0, self._started
        self.counts: dict[str, int] = {}
        if folder is None:
            return
        if (folder / _RECORD).exists():
            self._resume(read_fields(folder / _RECORD))
        elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise JaxqError(
                f"{folder} is in the way of the run's checkpoints: move it, or choose another path"
            )
        folder.mkdir(parents=True, exist_ok=True)
        self._write_record()

    @property
    def seconds(self) -> float:
        """The run's length so far, over all its starts."""
        return self._earlier_seconds + time.monotonic() - self._started

    def steps(self, name: str, given: int | None, default: int, share: float, step: Callable[[], Any]) -> int:
        """The count `given`, or as many of `step` as fit `share` of the time left, or `default`.

        The first answer for a name stands, also in a resumed run. `step` must have no effects.
        """
        if name not in self.counts:
            if given is None and default and self._allowed is not None:
                each = _seconds_for(step)
                given = int(max(self._allowed - self.seconds, 0) * share / each)
            self.counts[name] = default if given is None else given
            self._write_record()
        return self.counts[name]

    def once[T](self, name: str, like: Any, make: Callable[[], T]) -> T:
        """What `make` gives, a pytree with the structure of `like`, unless an earlier start has saved it."""
        if self._folder is not None and (path := self._folder / f"{_PREFIX}{name}").exists():
            return _restore(path, like)
        made = make()
        self._save(name, made)
        return made

    def save_now_and_then(self, name: str, step: int, state: Any) -> None:
        if time.monotonic() - self._saved < _SECONDS_BETWEEN_SAVES:
            return
        earlier = self._steps_saved(name)
        self._save(f"{name}-{step}", state)
        for path in earlier.values():
            path.unlink()

    def last_step[T](self, name: str, start: T) -> tuple[int, T]:
        """The last step that was saved and its state, or 0 and `start`."""
        saved = self._steps_saved(name)
        return (max(saved), _restore(saved[max(saved)], start)) if saved else (0, start)

    def _steps_saved(self, name: str) -> dict[int, Path]:
        paths = self._folder.iterdir() if self._folder else ()
        return {
            int(m[1]): path for path in paths if (m := re.fullmatch(rf"{_PREFIX}{name}-(\d+)", path.name))
        }

    def _save(self, name: str, tree: Any) -> None:
        if self._folder is None:
            return
        new = self._folder / f"{_PREFIX}new"
        with zipfile.ZipFile(new, "w") as archive:
            for index, array in enumerate(_arrays(tree)):
                # NumPy's own header cannot name bfloat16.
                with archive.open(f"{index}.{array.dtype.name}", "w", force_zip64=True) as member:
                    np.save(member, array.view(f"u{array.itemsize}"))
        new.replace(self._folder / f"{_PREFIX}{name}")
        self._write_record()
        self._saved = time.monotonic()

    def _resume(self, record: Fields) -> None:
        earlier = record.child("identity").values
        for key, value in self._identity.items():
            if earlier.get(key) != value:
                raise JaxqError(
                    f"{self._folder} holds an unfinished run with another {key} ({earlier.get(key)}, now "
                    f"{value}): repeat its arguments, or delete the folder to start again"
                )
        counts = record.child("counts")
        self.counts = {name: counts.count(name) for name in counts.values}
        self._earlier_seconds = record.number("seconds")

    def _write_record(self) -> None:
        if self._folder is not None:
            record = {"identity": self._identity, "counts": self.counts, "seconds": self.seconds}
            new = self._folder / f"{_RECORD}.new"
            new.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
            new.replace(self._folder / _RECORD)


def discard_journal(folder: Path) -> None:
    """Removes what a journal wrote, and nothing else."""
    for path in folder.glob(f"{_PREFIX}*"):
        path.unlink()
    (folder / _RECORD).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def fingerprint(*trees: Any) -> str:
    """Of arrays, texts and stored tensors."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(trees):
        for array in jax.tree.leaves(leaf.read() if isinstance(leaf, StoredTensor) else leaf):
            digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:16]


def _arrays(tree: Any) -> Iterator[np.ndarray]:
    for leaf in jax.tree.leaves(tree):
        yield from _arrays(leaf()) if isinstance(leaf, ScratchTree) else [np.asarray(leaf)]


def _restore(path: Path, like: Any) -> Any:
    def restored(leaf: Any) -> Any:
        if isinstance(leaf, ScratchTree):
            return leaf.scratch.keep(jax.tree.map(restored, leaf()))
        name = names.pop()
        with archive.open(name) as member:
            return np.lib.format.read_array(member).view(name.partition(".")[2])

    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()[::-1]
            return jax.tree.map(restored, like)
    except (OSError, zipfile.BadZipFile, ValueError, TypeError, IndexError, EOFError) as error:
        raise JaxqError(f"{path} is damaged: delete it, and that part of the run is done again") from error


def _seconds_for(step: Callable[[], Any]) -> float:
    """Times the second of two calls, since the first compiles."""
    for _ in range(2):
        started = time.monotonic()
        jax.block_until_ready(step())
    return time.monotonic() - started
