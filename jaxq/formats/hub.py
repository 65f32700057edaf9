"""Finding a checkpoint: on disk, in a bucket, or on the Hugging Face hub."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any

from jaxq import progress
from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.files import inside
from jaxq.formats.shards import PICKLES, choose_weights, shard_names, shard_sets

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")
_SMALL_FILES = (".json", ".jinja", "merges.txt", "spiece.model")
_WHOLE_MODELS = (".gguf", ".holo")


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def locate(source: str | os.PathLike[str]) -> Any:
    """The `Path` of a file, a folder, `owner/name` or `owner/name:file`, fetching what is not cached.

    A `gs://` address comes back as an `etils.epath.Path`.
    """
    if is_remote(source):
        from etils import epath

        return epath.Path(source)
    found = on_hub(source)
    return _fetch(*found) if found else Path(os.path.expanduser(source))  # noqa: PTH111


def on_hub(source: str | os.PathLike[str]) -> tuple[str, str] | None:
    """The repository and the part of it that `source` names, or None if it is on disk or in a bucket."""
    name = os.fspath(source)
    # Path's own methods raise on an unknown user, and on a name that is too long.
    if is_remote(name) or os.path.lexists(os.path.expanduser(name)):  # noqa: PTH111
        return None
    hub_id = _HUB_ID.fullmatch(name)
    if not hub_id or hub_id[1].endswith((*_WHOLE_MODELS, ".safetensors", ".json")):
        raise JaxqError(f"{name!r}: no such file or folder; give a path, `owner/name` or `owner/name:file`")
    return hub_id[1], hub_id[2] or ""


def _fetch(repository: str, part: str) -> Path:
    import huggingface_hub as hub

    # Being offline takes the error types of whichever HTTP client the hub uses, so all are caught.
    try:
        info = hub.HfApi().model_info(repository, files_metadata=True, timeout=10)
    except Exception as error:
        if cached := cached_copy(repository, part):
            return cached
        raise unavailable(repository, error) from None
    sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or []}
    wanted, entry = needed_files(sizes, part, repository)
    snapshot = _cache_folder(repository) / "snapshots" / str(info.sha)
    if absent := [name for name in wanted if not inside(snapshot, name, repository).exists()]:
        total = sum(sizes[name] for name in absent) or None  # Mirrors may not give sizes.
        with progress.task(f"Downloading {repository}", total) as advance:
            try:
                for name in absent:
                    hub.hf_hub_download(repository, name, tqdm_class=_reporter(advance))
            except Exception as error:
                raise unavailable(repository, error) from None
    return snapshot / entry


def needed_files(names: Collection[str], part: str, repository: str) -> tuple[list[str], str]:
    """Which of a repository's files make the checkpoint, and the one to open ("" for the folder)."""
    if part in names:
        return _named_file(names, part, repository), part
    if part:
        prefix = part.rstrip("/") + "/"
        if not (within := {name.removeprefix(prefix) for name in names if name.startswith(prefix)}):
            models = ", ".join(name for name in names if name.endswith((*_WHOLE_MODELS, ".safetensors")))
            raise JaxqError(
                f"{repository} has no file {brief(part)}; its weights are: {models[:2000] or 'none'}"
            )
        wanted, entry = needed_files(within, "", f"{repository}:{part}")
        return [prefix + name for name in wanted], prefix + entry
    if "jaxq.json" in names:
        return [name for name in names if "/" in name or name == "jaxq.json"], ""
    if "manifest.json" in names and (blocks := [name for name in names if name.startswith("b/sha256_")]):
        return [name for name in ("manifest.json", "tokenizer.gguf") if name in names] + blocks, ""
    wanted = _safetensors_model(names, repository)
    if any(name.endswith(".safetensors") for name in wanted):
        return wanted, ""
    firsts = [shards[0] for shards in shard_sets(names, _WHOLE_MODELS).values()]
    if len(firsts) == 1:
        return _named_file(names, firsts[0], repository), firsts[0]
    if firsts:
        raise JaxqError(
            f"{repository} has several models: use `{repository}:FILE` with one of {', '.join(firsts)}"
        )
    raise JaxqError(f"{repository} has no safetensors, GGUF or holo weights, and jaxq never loads pickles")


def _safetensors_model(names: Collection[str], repository: str) -> list[str]:
    """One model's files or, where there is a `text_encoder/`, those of each component of a pipeline."""
    folders = defaultdict(list)
    for name in names:
        folder, slash, file = name.rpartition("/")
        folders[folder + slash].append(file)
    is_pipeline = "text_encoder/" in folders
    wanted = []
    for folder, files in folders.items():
        if folder.count("/") > is_pipeline:
            continue
        if folder or not is_pipeline:
            weights = choose_weights(files, f"{repository}:{folder}".rstrip(":"))
        else:
            # diffusers keeps only copies for other programs at the top. Canter keeps its denoiser there.
            weights = [] if "model_index.json" in files else [f for f in files if f.endswith(".safetensors")]
        wanted += [folder + file for file in files if file in weights or file.endswith(_SMALL_FILES)]
    return wanted


def _named_file(names: Collection[str], name: str, repository: str) -> list[str]:
    """A file with its fellow shards and, for safetensors, the config and the tokenizer beside it."""
    if name.endswith(PICKLES):
        raise JaxqError(f"{repository}:{name}: a pickle, which jaxq never loads")
    wanted = [shard for shard in shard_names(name, names) if shard in names]
    if name.endswith(".safetensors"):
        folder = PurePosixPath(name).parent
        wanted += [n for n in names if PurePosixPath(n).parent == folder and n.endswith(_SMALL_FILES)]
    return wanted


def _cache_folder(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def cached_copy(repository: str, part: str) -> Path | None:
    folder = _cache_folder(repository)
    try:
        snapshot = folder / "snapshots" / (folder / "refs" / "main").read_text().strip()
        names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
        return snapshot / needed_files(names, part, repository)[1]
    except (OSError, JaxqError):
        return None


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


def unavailable(repository: str, error: Exception) -> JaxqError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return JaxqError(f"{repository} is gated: accept its terms on the hub, then run `hf auth login`")
    if isinstance(error, errors.RepositoryNotFoundError):
        return JaxqError(
            f"{repository}: no such file, folder or hub repository; check the name, or run `hf auth login`"
        )
    cause = str(error).strip().partition("\n")[0]
    return JaxqError(f"{repository}: no such file or folder, and the hub did not supply it: {cause}")
