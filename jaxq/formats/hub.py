"""Finding a checkpoint: on disk, in a bucket, or on the Hugging Face hub."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Progress
from jaxq.formats.files import brief, inside
from jaxq.formats.safetensors import PICKLES, choose_weights

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")
_SMALL_FILES = (".json", ".jinja", "merges.txt", "spiece.model")
_OTHER_RUNTIMES = {"onnx", "openvino", "coreml", "original", "runs"}


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def locate(source: str | os.PathLike[str], progress: Progress | None = None) -> Any:
    """The `Path` of a file, a folder, `owner/name` or `owner/name:file`, fetching what is not cached.

    A `gs://` address comes back as an `etils.epath.Path`.
    """
    if is_remote(source):
        from etils import epath

        return epath.Path(source)
    name, path = os.fspath(source), Path(source).expanduser()
    if name and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return path
    hub_id = _HUB_ID.fullmatch(name)
    if not hub_id or not isinstance(source, str) or (path.suffix in (".gguf", ".holo") and not hub_id[2]):
        raise JaxqError(f"{name!r}: no such file or folder; give a path, `owner/name` or `owner/name:file`")
    return _fetch(hub_id[1], hub_id[2], progress)


def _fetch(repository: str, file: str | None, progress: Progress | None) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    if file:
        inside(Path(), file, repository)
    try:
        info = hub.HfApi().model_info(repository, files_metadata=True, timeout=10)
    except Exception as error:  # Being offline takes the error types of whichever HTTP client the hub uses.
        if cached := _cached(repository, file):
            return cached
        raise _unavailable(repository, error) from None
    sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or []}
    wanted, entry = needed_files(sizes, file, repository)
    done, total = 0, sum(sizes[name] for name in wanted)
    try:
        for name in wanted:
            inside(Path(), name, repository)
            local = hub.try_to_load_from_cache(repository, name)
            if not (isinstance(local, str) and str(info.sha) in Path(local).parts):
                bar = _reporter(progress, done, total)
                local = hub.hf_hub_download(repository, name, tqdm_class=bar)
            done += sizes[name]
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, OSError) as error:
        raise _unavailable(repository, error) from None
    return Path(local).parents[name.count("/")] / entry


def needed_files(sizes: Mapping[str, int], file: str | None, repository: str) -> tuple[list[str], str]:
    """Which of a repository's files make the checkpoint, and the one to open ("" for the folder)."""
    if file and file in sizes and not file.endswith((".safetensors", ".json")):
        if file.endswith(PICKLES):
            raise JaxqError(f"{repository}:{file}: a pickle, which jaxq never loads")
        return [file], file
    if file:
        return _named_part(sizes, file, repository), file
    if "jaxq.json" in sizes:
        return list(sizes), ""
    if "manifest.json" in sizes and any(name.startswith("b/sha256_") for name in sizes):
        return [n for n in sizes if n in ("manifest.json", "tokenizer.gguf") or n.startswith("b/sha256_")], ""
    folders = defaultdict(list)
    for path in map(PurePosixPath, sizes):
        if len(path.parts) <= 2 and path.parts[0] not in _OTHER_RUNTIMES:
            folders[path.parent].append(path.name)
    wanted = []
    for folder, names in folders.items():
        weights = []
        if folder.parts or "model_index.json" not in sizes:
            weights = choose_weights(names, f"{repository}:{folder}")
            # Beside a pipeline's own shards lie its small parts, such as a preview.
            if not folder.parts and "text_encoder" in map(str, folders):
                weights = [name for name in names if name.endswith(".safetensors")]
        wanted += [str(folder / name) for name in names if name in weights or name.endswith(_SMALL_FILES)]
    if any(name.endswith(".safetensors") for name in wanted):
        return wanted, ""
    single = [name for name in sizes if name.endswith((".gguf", ".holo"))]
    if len(single) == 1:
        return single, single[0]
    if single:
        raise JaxqError(
            f"{repository} has several models: use `{repository}:FILE` with one of {', '.join(single)}"
        )
    raise JaxqError(f"{repository} has no safetensors, GGUF or holo weights, and jaxq never loads pickles")


def _named_part(sizes: Mapping[str, int], part: str, repository: str) -> list[str]:
    """A subfolder, or a file with its fellow shards and the small files beside it."""
    prefix = part.rstrip("/") + "/"
    if within := {name.removeprefix(prefix): size for name, size in sizes.items() if name.startswith(prefix)}:
        return [prefix + name for name in needed_files(within, None, f"{repository}:{part}")[0]]
    if part not in sizes:
        models = [name for name in sizes if name.endswith((".gguf", ".holo", ".safetensors"))]
        raise JaxqError(f"{repository} has no file {brief(part)}; its weights are {', '.join(models[:30])}")
    folder = PurePosixPath(part).parent
    beside = [name for name in sizes if PurePosixPath(name).parent == folder and name.endswith(_SMALL_FILES)]
    if part.endswith(".json"):
        return [part]
    shards = choose_weights([PurePosixPath(part).name], repository)
    return beside + [name for shard in shards if (name := str(folder / shard)) in sizes]


def _cached(repository: str, file: str | None) -> Path | None:
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    if not (reference := root / "refs" / "main").exists():
        return None
    snapshot = root / "snapshots" / reference.read_text().strip()
    names = {path.relative_to(snapshot).as_posix(): 0 for path in snapshot.rglob("*") if path.is_file()}
    try:
        return snapshot / needed_files(names, file, repository)[1]
    except JaxqError:
        return None


def _reporter(progress: Progress | None, before: int, total: int) -> Any:
    """A silent tqdm class that passes one file's progress on."""
    from tqdm import tqdm

    class Reporter(tqdm):
        def __init__(self, *args: Any, initial: int = 0, **options: Any) -> None:
            super().__init__(disable=True)
            self.done = before + initial

        def update(self, count: float | None = 1) -> None:
            self.done += int(count or 0)
            if progress:
                progress(min(self.done, total), total)

    return Reporter if progress else None


def _unavailable(repository: str, error: Exception) -> JaxqError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return JaxqError(f"{repository} is gated: accept its terms on the hub, then run `hf auth login`")
    if isinstance(error, errors.RepositoryNotFoundError):
        return JaxqError(
            f"{repository}: no such file, folder or hub repository; check the name, or run `hf auth login`"
        )
    cause = str(error).strip().partition("\n")[0]
    return JaxqError(
        f"{repository}: no such file or folder, and it could not be fetched from the hub: {cause}"
    )
