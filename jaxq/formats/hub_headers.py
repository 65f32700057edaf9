"""A hub checkpoint without its weights: a temporary copy whose large files are empty after their headers."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub

from jaxq import progress
from jaxq.formats.files import MAX_TEXT_BYTES, inside
from jaxq.formats.hub import cached_copy, needed_files, on_hub, unavailable

# A GGUF header does not state its length. Those with the largest vocabularies take about half of this.
_GGUF_HEADER_BYTES = 2**25


@contextmanager
def headers_of(source: str) -> Iterator[str | Path]:
    """A source with the same headers. Only safetensors and GGUF files are cut short."""
    if (found := on_hub(source)) is None:
        yield source
    elif cached := cached_copy(*found):
        yield cached
    else:
        with tempfile.TemporaryDirectory() as folder, progress.task(f"Reading the headers of {found[0]}"):
            yield _copy(*found, Path(folder))


def _copy(repository: str, part: str, folder: Path) -> Path:
    # Being offline takes the error types of whichever HTTP client the hub uses, so all are caught.
    try:
        names = [sibling.rfilename for sibling in hub.model_info(repository, timeout=10).siblings or []]
    except Exception as error:
        raise unavailable(repository, error) from None
    wanted, entry = needed_files(names, part, repository)
    for name in wanted:
        path = inside(folder, name, repository)
        try:
            if name.endswith((".safetensors", ".gguf")):
                _copy_header(hub.hf_hub_url(repository, name), path)
            else:
                hub.hf_hub_download(repository, name, local_dir=folder)
        except Exception as error:
            raise unavailable(repository, error) from None
    return folder / entry


def _copy_header(url: str, path: Path) -> None:
    length = _GGUF_HEADER_BYTES
    if path.suffix == ".safetensors":
        length = min(8 + int.from_bytes(_first_bytes(url, 8), "little"), MAX_TEXT_BYTES)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_first_bytes(url, length))
    os.truncate(path, hub.get_hf_file_metadata(url).size or 0)


def _first_bytes(url: str, count: int) -> bytes:
    headers = hub.utils.build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
    with hub.get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
        response.raise_for_status()
        return next(response.iter_bytes(count))
