"""A hub checkpoint without its weights: a temporary copy whose large files are empty after their headers."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub

from jaxq import progress
from jaxq.formats.files import MAX_TEXT_BYTES, inside
from jaxq.formats.hub import cached_copy, list_files, unavailable
from jaxq.formats.hub_names import HubSource, needed_files, on_hub
from jaxq.formats.unfinished import header_only_marker

# A GGUF header does not state its length. Those with the largest vocabularies take about half of this.
_GGUF_HEADER_BYTES = 2**25


@contextmanager
def headers_of(source: str, revision: str | None = None) -> Iterator[str | Path]:
    """A local source with the same headers. Only safetensors and GGUF files are cut short."""
    if (found := on_hub(source, revision)) is None:
        yield source
    elif cached := cached_copy(found):
        yield cached
    else:
        with (
            tempfile.TemporaryDirectory() as folder,
            progress.task(f"Reading the headers of {found.repository}"),
        ):
            yield _copy(found, Path(folder))


def _copy(source: HubSource, folder: Path) -> Path:
    commit, names = list_files(source)
    wanted, entry = needed_files(names, source.part, source.repository)
    for name in wanted:
        path = inside(folder, name, source.repository)
        try:
            if name.endswith((".safetensors", ".gguf")):
                _copy_header(hub.hf_hub_url(source.repository, name, revision=commit), path)
            else:
                hub.hf_hub_download(source.repository, name, revision=commit, local_dir=folder)
        except Exception as error:  # Being offline takes the error types of the hub's HTTP client.
            raise unavailable(source, error) from None
    return folder / entry


def _copy_header(url: str, path: Path) -> None:
    length = _GGUF_HEADER_BYTES
    if path.suffix == ".safetensors":
        length = min(8 + int.from_bytes(_first_bytes(url, 8), "little"), MAX_TEXT_BYTES)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_first_bytes(url, length))
    os.truncate(path, hub.get_hf_file_metadata(url).size or 0)
    header_only_marker(path).touch()


def _first_bytes(url: str, count: int) -> bytes:
    headers = hub.utils.build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
    with hub.utils.http_stream_backoff("GET", url, headers=headers, follow_redirects=True) as response:
        hub.utils.hf_raise_for_status(response)
        return next(response.iter_bytes(count))
