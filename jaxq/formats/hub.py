"""Finding a checkpoint: on disk, in a bucket, or on the Hugging Face hub.

Being offline takes the error types of whichever HTTP client the hub's library uses, so all are caught.
"""

import contextlib
import os
from collections.abc import Callable, Collection
from http import HTTPStatus
from pathlib import Path
from typing import Any

from jaxq import progress
from jaxq.errors import JaxqError
from jaxq.formats.files import inside
from jaxq.formats.hub_names import HubSource, is_remote, needed_files, on_hub


def locate(
    source: str | os.PathLike[str], revision: str | None = None, *, without: Collection[str] = ()
) -> Any:
    """The `Path` of a file, a folder or a model on the hub, after fetching what is not cached.

    A `gs://` address comes back as an `etils.epath.Path`. `without` names the components of a pipeline whose
    weights are not needed.
    """
    if found := on_hub(source, revision):
        return _fetch(found, without)
    if is_remote(source):
        from etils import epath

        return epath.Path(source)
    return Path(os.path.expanduser(source))  # noqa: PTH111


def locate_file(source: Any, without: Collection[str] = ()) -> Path:
    """As `locate`, for a model's parts and adapters."""
    if is_remote(source):
        raise JaxqError(f"{source}: parts and adapters are not read from a bucket; copy it to this machine")
    return locate(source, without=without)


def _fetch(source: HubSource, without: Collection[str]) -> Path:
    import huggingface_hub as hub

    repository, cached = source.repository, cached_copy(source, without)
    try:
        commit, sizes = list_files(source, may_wait=cached is None)
    except JaxqError:
        if cached:
            return cached
        raise
    wanted, entry = needed_files(sizes, source.part, repository, without)
    snapshot = inside(_cache_folder(repository) / "snapshots", commit, repository)
    if absent := [name for name in wanted if not inside(snapshot, name, repository).exists()]:
        total = sum(sizes[name] for name in absent) or None  # Mirrors may not give sizes.
        with progress.task(f"Downloading {repository}", total) as advance:
            try:
                for name in absent:
                    # By commit, so that a branch that moves meanwhile cannot mix two versions.
                    hub.hf_hub_download(repository, name, revision=commit, tqdm_class=_reporter(advance))
            except Exception as error:
                raise unavailable(source, error) from None
    _remember_commit(source, commit)
    return snapshot / entry


def list_files(source: HubSource, may_wait: bool = True) -> tuple[str, dict[str, int]]:
    """The revision's commit, and the size of each of its files."""
    try:
        info = _model_info(source, may_wait)
    except Exception as error:
        raise unavailable(source, error) from None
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
    """The checkpoint as it was last fetched."""
    try:
        reference = _reference(source)
        commit = reference.read_text().strip() if reference.exists() else source.revision
        snapshot = inside(_cache_folder(source.repository) / "snapshots", commit, source.repository)
        names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
        return snapshot / needed_files(names, source.part, source.repository, without)[1]
    except (OSError, JaxqError):
        return None


def _cache_folder(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def _reference(source: HubSource) -> Path:
    """The file in which the hub's cache keeps the commit of a branch or a tag."""
    return inside(_cache_folder(source.repository) / "refs", source.revision or "main", source.repository)


def _remember_commit(source: HubSource, commit: str) -> None:
    reference = _reference(source)
    with contextlib.suppress(OSError):  # A cache may be read-only.
        if source.revision != commit and not (reference.exists() and reference.read_text() == commit):
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(commit)


def _reporter(advance: Callable[[float], None]) -> Any:
    """A silent tqdm class that passes a download's progress on."""
    from huggingface_hub.utils import tqdm

    class Reporter(tqdm):
        def __init__(self, *args: Any, initial: int = 0, **options: Any) -> None:
            super().__init__(disable=True)
            advance(initial)

        def update(self, count: float | None = 1) -> None:
            advance(count or 0)

    return Reporter


def unavailable(source: HubSource, error: BaseException) -> JaxqError:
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
