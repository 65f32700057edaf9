"""Where a long run writes."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from jaxq.errors import JaxqError
from jaxq.formats.hub import is_remote
from jaxq.formats.staging import staged


@dataclasses.dataclass(frozen=True)
class Output:
    """The result's path. The report, its plot and the run's checkpoints lie beside it."""

    path: Path
    format: str | None
    overwrite: bool

    @classmethod
    def parse(cls, out: str | os.PathLike[str], format: str | None, overwrite: bool) -> "Output":
        if is_remote(out):
            raise JaxqError(f"{out}: this command writes locally; copy the result to a bucket afterwards")
        path = Path(out).expanduser().resolve()
        if not path.name:
            raise JaxqError(f"cannot write to {path}: give a file or a folder to make")
        return cls(path, format and format.lower(), overwrite)

    @property
    def report(self) -> Path:
        return self.path.with_name(f"{self.path.name}.report.json")

    @property
    def recipe(self) -> Path:
        return self.path.with_name(f"{self.path.name}.recipe.toml")

    @property
    def journal(self) -> Path:
        return self.path.with_name(f"{self.path.name}.unfinished")

    def rehearse(self, source: str, write: Callable[[Path], object] = lambda path: None) -> None:
        """Raises now what writing would raise after the work, and leaves nothing behind."""
        with suppress(_Rehearsed), staged(self.path, overwrite=self.overwrite, sources=[source]) as new:
            write(new)
            raise _Rehearsed


class _Rehearsed(Exception):
    pass
