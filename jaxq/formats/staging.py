"""Writes a checkpoint atomically: it appears whole or not at all, and never replaces an input."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from jaxq.errors import JaxqError
from jaxq.formats.hub.names import CARD, LICENCE_FILE
from jaxq.formats.model_card import is_own_card

# For each kind of folder that jaxq writes: what marks it, and what else it may hold.
_FOLDERS = {
    ("jaxq.json",): r"_METADATA|texts|.+\.(values|codes|(super_)?(scales|biases))",
    ("manifest.json", "b"): r"tokenizer\.gguf",
    ("config.json", "model.safetensors"): (
        r"(tokenizer|tokenizer_config|generation_config|preprocessor_config)\.json"
        r"|(modules|sentence_bert_config|config_sentence_transformers)\.json|1_Pooling"
    ),
    ("adapter_config.json", "adapter_model.safetensors"): r"chat_template\.jinja",
}
# diffusers' own folders have these too, so only jaxq's card marks one as its own.
_PIPELINE = re.compile(r"model_index\.json|(text_encoder|tokenizer)(_2)?|transformer|vae|scheduler|processor")
_WITH_CARD = re.compile(
    r"README\.md|chat_template\.jinja|additional_chat_templates|processor_config\.json|\d+_(Dense|LogitScore)"
)
# Naming one file of a Hugging Face folder reads these beside it too.
_COMPANIONS = re.compile(
    r"(\w+_)?config\.json|adapter(s|_model)\.safetensors|.+\.(jinja|index\.json)"
    r"|(tokenizer|vocab|merges|tekken)\..+"
)

type AnyPath = str | os.PathLike[str]


def require_inputs_kept(outputs: Iterable[AnyPath], inputs: Iterable[AnyPath | None]) -> None:
    """Raises if writing one of `outputs` would replace one of `inputs`, or a part of one, under any name.

    Call it before the work. An input that is not on disk, such as a scheme or a repository, is passed over.
    """
    existing = [path for path in map(_on_disk, outputs) if path]
    if not existing:
        return
    for given in filter(None, map(_on_disk, inputs)):
        for output in existing:
            if any(_holds(output, part) for part in _parts_of(given)):
                raise JaxqError(f"writing {output} would replace the input {given}; choose another path")


def _on_disk(name: AnyPath | None) -> Path | None:
    # Path's own methods raise on an unknown user, and on a name that is too long.
    path = os.path.expanduser(name or "")  # noqa: PTH111
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110


def _parts_of(given: Path) -> list[Path]:
    """The paths that may be read for this input. A checkpoint is at most two folders deep."""
    if given.is_dir():
        parts = [given, *given.glob("*"), *given.glob("*/*")]
        has_safetensors = any(given.glob("*.safetensors"))
        return [path for path in parts if not (has_safetensors and _is_whole_model(path))]
    parts = [
        given,
        *(path for path in given.parent.glob("*-of-*") if _unnumbered(path) == _unnumbered(given)),
    ]
    if given.suffix.lower() == ".safetensors" or given.name == "adapter_config.json":
        parts += [path for path in given.parent.glob("*") if _COMPANIONS.fullmatch(path.name)]
    return parts


def _unnumbered(file: Path) -> str:
    """What the shards of one model have in common."""
    return re.sub(r"-\d+-of-", "-of-", file.name)


def _is_whole_model(file: Path) -> bool:
    return file.suffix in (".gguf", ".holo") and file.name != "tokenizer.gguf"


def _holds(output: Path, part: Path) -> bool:
    """Whether `output` is `part` or a folder above it. For a link, both its place and its target count."""
    if not part.exists():
        return False
    place, target = part.parent.resolve(), part.resolve()
    above = [*target.parents, *([place, *place.parents] if part.is_symlink() else [])]
    return any(map(output.samefile, [target, *above]))


@contextmanager
def staged(path: str | os.PathLike[str], *, overwrite: bool, sources: Iterable[str]) -> Iterator[Path]:
    """Gives a path to make a file or a folder at, which is renamed to `path` if the block succeeds.

    `sources` are the files and folders being read, which are never replaced.
    """
    try:
        target = Path(path).expanduser().resolve()
        read = set(filter(None, map(_on_disk, set(sources))))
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
    folders = {source for source in sources if source.is_dir()}
    files = {part for source in sources - folders for part in _parts_of(source)}
    # A folder of the hub's cache holds links, so its files may lie anywhere.
    links = {path for folder in folders for path in folder.iterdir() if path.is_symlink()}
    is_beside_weights = target.is_file() and any(map(target.parent.samefile, folders))
    is_read = any(_holds(target, path) for path in folders | files | links)
    if is_read or (is_beside_weights and not _is_whole_model(target)):
        raise JaxqError(f"{target} already exists and holds the model being read; choose another path")
    if not overwrite:
        raise JaxqError(f"{target} already exists; choose another path, or pass --overwrite")
    if not (_is_only_a_checkpoint(target) if target.is_dir() else target.is_file()):
        raise JaxqError(
            f"{target} is not just a checkpoint that jaxq wrote; remove it, or choose another path"
        )


def _is_only_a_checkpoint(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()} - {".DS_Store"}
    if is_own_card(folder / CARD):  # These others may be in anyone's folder.
        names = {name for name in names if not (_WITH_CARD.fullmatch(name) or LICENCE_FILE.fullmatch(name))}
        if "model_index.json" in names:
            return all(map(_PIPELINE.fullmatch, names))
    return any(
        names >= set(marks) and all(re.fullmatch(others, name) for name in names - set(marks))
        for marks, others in _FOLDERS.items()
    )


def _flush(folder: Path) -> None:
    """Syncs the files to disk. Otherwise a power cut could keep the rename and lose the contents."""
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
