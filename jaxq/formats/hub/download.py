"""Finding a checkpoint: on disk, in a bucket, or on the Hugging Face hub.

Being offline takes the error types of whichever HTTP client the hub's library uses, so all are caught.
"""

import glob
import os
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from http import HTTPStatus
from itertools import islice
from pathlib import Path
from typing import Any

from jaxq import progress
from jaxq.errors import JaxqError, JaxqWarning
from jaxq.fields import brief
from jaxq.formats import ollama
from jaxq.formats.files import inside
from jaxq.formats.hub.names import (
    HubSource,
    OnlyPicklesError,
    is_pipeline,
    is_remote,
    is_settings_file,
    needed_files,
    on_hub,
    source_of,
)
from jaxq.formats.hub.shards import shard_names

# The hub's own account that converts pickles, and offers the result as a pull request.
_CONVERTER = "SFconvertbot"
# Each revision that is searched for safetensors costs a request.
_MOST_REVISIONS = 8
_SHORT_COMMIT = 12

_may_download = ContextVar("may_download", default=True)


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    *,
    without: Collection[str] = (),
    as_model: bool = True,
) -> Any:
    """The `Path` of a file, a folder or a model on the hub, after fetching what is not cached.

    An Ollama name gives its manifest.
    A `gs://` address comes back as an `etils.epath.Path`. `without` names the components of a pipeline whose
    weights are not needed. With `as_model`, what jaxq cannot run is refused before its weights are fetched.
    """
    if found := on_hub(source, revision):
        return _fetch(found, without, as_model)
    if is_remote(source):
        from etils import epath

        return epath.Path(source)
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    return path if os.path.lexists(path) else ollama.find_manifest(os.fspath(source)) or path


def update(source: HubSource) -> Path:
    """Fetches the revision's latest commit, where `locate` keeps to the one that is here."""
    return _download(source, *list_files(source), without=(), as_model=False)


@contextmanager
def downloads_forbidden() -> Iterator[None]:
    """Meanwhile this thread finds what is cached, and never asks the hub."""
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


def locate_file(source: Any, without: Collection[str] = ()) -> Path:
    """As `locate`, for a model's parts and adapters."""
    if is_remote(source):
        raise JaxqError(f"{source}: parts and adapters are not read from a bucket; copy it to this machine")
    return locate(source, without=without, as_model=False)


def fetch_companion(path: Path, choose: Callable[[str, Collection[str]], str | None]) -> Path | None:
    """For a file that came from the hub, fetches the one that `choose` picks among its commit's files."""
    if not (source := source_of(path.as_posix())) or not _may_download.get():
        return None
    commit, sizes = list_files(source)
    name = choose(source.part, sizes)
    return _download(replace(source, part=name), commit, sizes, (), as_model=False) if name else None


def _fetch(source: HubSource, without: Collection[str], as_model: bool) -> Path:
    cached = cached_copy(source, without)
    if not _may_download.get():
        if cached is None:
            raise JaxqError(f"{source} has not been downloaded: run `jaxq pull {source}`")
        return cached
    try:
        commit, sizes = list_files(source, may_wait=cached is None)
    except JaxqError:
        if cached:
            return cached
        raise
    if (here := _snapshot(source)) and here.name != commit:
        moved = (
            f"{source.revision or 'main'} of {source.repository} has moved on the hub, "
            f"from {here.name[:_SHORT_COMMIT]} to {commit[:_SHORT_COMMIT]}"
        )
        kept = f"using the copy that is here; `jaxq pull {source}` updates it"
        followed = "fetching the new commit, which this repository's other models will use too"
        warnings.warn(f"{moved}: {kept if cached else followed}", JaxqWarning, stacklevel=3)
        if cached:
            return cached
    return _download(source, commit, sizes, without, as_model)


def _download(
    source: HubSource, commit: str, sizes: dict[str, int], without: Collection[str], as_model: bool
) -> Path:
    import huggingface_hub as hub

    # Files are fetched by commit, so that a branch that moves meanwhile cannot mix two versions.
    pinned = replace(source, revision=commit)

    def download(name: str, advance: Callable[[float], None] = lambda count: None) -> Path:
        with explaining_failures(source):
            reporter = _reporter(advance)
            return Path(hub.hf_hub_download(source.repository, name, revision=commit, tqdm_class=reporter))

    wanted, entry = choose_files(source, sizes, download, without)
    if absent := _absent(pinned, wanted):
        total = sum(sizes[name] for name in absent) or None  # Mirrors may not give sizes.
        with progress.task(f"Downloading {source.repository}", total) as advance:
            for name in filter(is_settings_file, absent):
                download(name, advance)
            weights = [name for name in absent if not is_settings_file(name)]
            if as_model and weights:
                _require_runnable(source, commit, wanted, entry)
            for name in weights:
                download(name, advance)
    snapshot = _snapshot(pinned)
    assert snapshot
    if _snapshot(source) != snapshot:
        _record_revision(source, wanted)
    return snapshot / entry


def choose_files(
    source: HubSource, names: Collection[str], fetch: Callable[[str], Path], without: Collection[str] = ()
) -> tuple[list[str], str]:
    """As `needed_files`. Where there are only pickles, the error names a revision that has safetensors."""
    try:
        return needed_files(names, source.part, source.repository, without, fetch)
    except OnlyPicklesError as error:
        for revision, what in islice(_other_revisions(source), _MOST_REVISIONS):
            other = replace(source, revision=revision)
            if any(name.endswith(".safetensors") for name in list_files(other)[1].keys() - set(names)):
                raise JaxqError(f"{error}: use `{other}`, {what} with safetensors") from None
        remedy = "convert it to safetensors, or look on the hub for a copy in safetensors or GGUF"
        raise JaxqError(f"{error}: {remedy}") from None


def _other_revisions(source: HubSource) -> Iterator[tuple[str, str]]:
    """Yields the revisions that may hold a conversion to safetensors, each with words that describe it.

    Anyone can open a pull request, so these are only suggested and never loaded unasked.
    """
    import huggingface_hub as hub

    api = hub.HfApi()
    with suppress(Exception):  # A mirror may have neither list.
        for request in api.get_repo_discussions(
            source.repository, author=_CONVERTER, discussion_type="pull_request", discussion_status="open"
        ):
            yield f"refs/pr/{request.num}", f"a pull request by {brief(request.author)}"
    with suppress(Exception):
        for branch in api.list_repo_refs(source.repository).branches:
            yield branch.name, "a branch"


def _require_runnable(source: HubSource, commit: str, wanted: Collection[str], entry: str) -> None:
    import huggingface_hub as hub

    # The readers import this module.
    from jaxq.formats.hub.headers import copy_gguf_header
    from jaxq.formats.runnable import require_runnable_folder, require_runnable_gguf

    if entry.endswith(".gguf"):
        first = min(shard_names(entry, wanted))
        url = hub.hf_hub_url(source.repository, first, revision=commit)  # The first shard has the keys.
        with tempfile.TemporaryDirectory() as temporary, explaining_failures(source):
            header = copy_gguf_header(url, Path(temporary, Path(entry).name))
        require_runnable_gguf(header.metadata, source)
        return
    folder = entry[: entry.rfind("/") + 1]
    names = [name.removeprefix(folder) for name in wanted]
    weights = [name for name in names if name.endswith(".safetensors")]
    if weights and not is_pipeline(names) and (snapshot := _snapshot(replace(source, revision=commit))):
        require_runnable_folder(snapshot / folder, weights, source)


def list_files(source: HubSource, may_wait: bool = True) -> tuple[str, dict[str, int]]:
    """The revision's commit, and the size of each of its files."""
    with explaining_failures(source):
        info = _model_info(source, may_wait)
    return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or []}


def _model_info(source: HubSource, may_wait: bool) -> Any:
    import huggingface_hub as hub
    from huggingface_hub import errors, utils

    try:
        return hub.HfApi().model_info(
            source.repository, revision=source.revision, files_metadata=True, timeout=10
        )
    except errors.HfHubHTTPError as error:
        if error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS or not may_wait:
            raise
        # The library waits out a rate limit for downloads, but for this call only when asked.
        response = utils.http_backoff(
            "GET",
            str(error.response.url),
            headers=utils.build_hf_headers(),
            retry_on_status_codes=HTTPStatus.TOO_MANY_REQUESTS,
            timeout=10,
        )
    utils.hf_raise_for_status(response)
    return hub.ModelInfo(**response.json())


def cached_copy(source: HubSource, without: Collection[str] = ()) -> Path | None:
    """The checkpoint as it was last fetched, if all of it is there."""
    if (snapshot := _snapshot(source)) is None:
        return None
    try:
        names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
        return snapshot / needed_files(names, source.part, source.repository, without, snapshot.joinpath)[1]
    except (OSError, JaxqError):
        return None


def _snapshot(source: HubSource) -> Path | None:
    """The cache's folder for the revision, whichever files it has."""
    import huggingface_hub as hub

    try:
        folder = hub.snapshot_download(
            source.repository, revision=source.revision, local_files_only=True, ignore_patterns="*"
        )
    except (OSError, ValueError):
        return None
    return Path(folder)


def _absent(source: HubSource, names: list[str]) -> list[str]:
    snapshot = _snapshot(source)
    return [name for name in names if not (snapshot and inside(snapshot, name, source.repository).exists())]


def _record_revision(source: HubSource, fetched: Collection[str]) -> None:
    """Lets a start with no network find the files by their branch or tag.

    The library moves a branch before it downloads. So it is asked only now, when it has nothing left to
    download, and an update that is interrupted leaves the last version usable.
    """
    import huggingface_hub as hub

    with suppress(Exception):  # The files are here, and a cache may be read-only.
        hub.snapshot_download(
            source.repository,
            revision=source.revision,
            allow_patterns=list(map(glob.escape, fetched)),
            tqdm_class=_reporter(lambda count: None),
        )


def _reporter(advance: Callable[[float], None]) -> Any:
    """A silent tqdm class that passes a download's progress on."""
    from huggingface_hub.utils import tqdm

    class Reporter(tqdm):
        def __init__(self, *args: Any, initial: int = 0, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            advance(initial)

        def update(self, count: float | None = 1) -> None:
            advance(count or 0)

    return Reporter


@contextmanager
def explaining_failures(source: HubSource) -> Iterator[None]:
    try:
        yield
    except JaxqError:
        raise
    except Exception as error:
        raise _unavailable(source, error) from None


def _unavailable(source: HubSource, error: BaseException) -> JaxqError:
    from huggingface_hub import errors

    repository = source.repository
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return JaxqError(f"{repository} is gated: accept its terms on the hub, then run `hf auth login`")
    if isinstance(error, errors.RepositoryNotFoundError):
        remedy = "check the name, or run `hf auth login`"
        return JaxqError(f"{repository}: no such file, folder or hub repository; {remedy}")
    if isinstance(error, errors.RevisionNotFoundError):
        return JaxqError(
            f"{repository} has no revision {source.revision!r}: give a branch, a tag or a commit"
        )
    if (
        isinstance(error, errors.HfHubHTTPError)
        and error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS
    ):
        remedy = "try again in a few minutes, or run `hf auth login` for a higher limit"
        return JaxqError(f"{repository}: the hub is limiting requests (429); {remedy}")
    uncached = f"{repository}: no such file or folder, it is not in the cache"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return JaxqError(f"{uncached}, and offline mode is on: unset HF_HUB_OFFLINE to download it")
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return JaxqError(f"{uncached}, and it could not be fetched from the hub: {cause}")
