"""The rows of a Parquet file. Its reader is an extra, since it is larger than all of jaxq."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxq.errors import JaxqError

_MAGIC = b"PAR1"
_ROWS_AT_ONCE = 256


def is_parquet(path: Path) -> bool:
    """By its ending, or by the mark at both of its ends: the hub's cache has files with no ending."""
    if path.suffix.lower() == ".parquet":
        return True
    if not path.is_file() or path.stat().st_size < 2 * len(_MAGIC):
        return False  # A pipe can be read only once.
    with path.open("rb") as file:
        start = file.read(len(_MAGIC))
        file.seek(-len(_MAGIC), 2)
        return start == file.read() == _MAGIC


def parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row after its place. A file that cannot be opened is refused at once."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise JaxqError(
            f"{path} is Parquet, which needs the extra jaxq[parquet]: run `pip install pyarrow`"
        ) from None

    def rows() -> Iterator[Any]:
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                yield None
                for batch in file.iter_batches(_ROWS_AT_ONCE):
                    yield from batch.to_pylist(maps_as_pydicts="strict")
        except (pyarrow.ArrowException, OSError, KeyError, UnicodeDecodeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise JaxqError(f"{path} is not whole Parquet ({cause}): download or export it again") from None

    next(opened := rows())
    return ((f"{path}, row {number}", row) for number, row in enumerate(opened, 1))
