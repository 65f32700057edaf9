"""Writing a language model in any format."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.checkpoint import Checkpoint
from jaxq.formats.embeddings.pooled import gguf_pooling_type
from jaxq.formats.embeddings.sentence_transformers import write_pipeline
from jaxq.formats.gguf.writer import write_gguf, write_mmproj
from jaxq.formats.hf.writer import write_mlx
from jaxq.formats.holo.writer import write_holo_file, write_holo_folder
from jaxq.formats.hub.download import is_remote
from jaxq.formats.hub.projectors import projector_name
from jaxq.formats.opening import check_decoder
from jaxq.formats.orbax.model import to_store
from jaxq.formats.orbax.store import Store, write_store
from jaxq.formats.staging import staged

WRITABLE_FORMATS = ("orbax", "gguf", "mlx", "holo")


def format_for(out: str | os.PathLike[str], requested: str | None = None) -> str:
    """The format that was asked for, or else the one that the path's ending names, or else Orbax."""
    by_ending = (name for name in ("gguf", "holo") if str(out).lower().endswith(f".{name}"))
    return requested.lower() if requested else next(by_ending, "orbax")


def write_checkpoint(
    checkpoint: Checkpoint, path: str | os.PathLike[str], format: str = "orbax", overwrite: bool = False
) -> None:
    """Writes a tensor at a time, atomically, and never rounds: what the format cannot hold is an error.

    `holo` is a folder, or a single file where the path ends in `.holo`. Beside a GGUF file, a vision tower
    goes to `mmproj-` and the file's name.
    """
    if format.lower() not in WRITABLE_FORMATS:
        raise JaxqError(f"cannot write the format {format!r}: choose from {', '.join(WRITABLE_FORMATS)}")
    format = format.lower()
    check_decoder(checkpoint)
    open_tower = _if_writable(checkpoint.open_tower, f"the vision tower of {checkpoint.path}", format)
    open_head = _if_writable(checkpoint.open_head, f"the multi-token head of {checkpoint.path}", format)
    checkpoint = dataclasses.replace(checkpoint, open_tower=open_tower, open_head=open_head)
    if format == "orbax":
        write_store(path, _store_of(checkpoint), overwrite, [checkpoint.path])
        return
    _require_nothing_lost(checkpoint, format)
    if is_remote(path):
        raise JaxqError(f"{path}: only Orbax is written to a bucket; write {format} to a local path")
    write_holo = write_holo_file if Path(path).suffix.lower() == ".holo" else write_holo_folder
    write = {"gguf": write_gguf, "mlx": _write_mlx, "holo": write_holo}[format]
    sources = [checkpoint.path, *(tensor.file for tensor in checkpoint.tensors.values())]
    tower = checkpoint.open_tower() if checkpoint.open_tower else None
    sources += [tensor.file for tensor in tower.tensors.values()] if tower else []
    sources += [tensor.file for tensor in open_head().values()] if open_head else []
    with staged(path, overwrite=overwrite, sources=sources) as new, ExitStack() as beside:
        if tower and format == "gguf":
            mmproj = Path(path).with_name(projector_name(Path(path).name))
            new_mmproj = beside.enter_context(staged(mmproj, overwrite=overwrite, sources=sources))
            write_mmproj(tower, checkpoint.about, new_mmproj)
        write(checkpoint, new)


def _if_writable[T](open_part: Callable[[], T] | None, what: str, format: str) -> Callable[[], T] | None:
    """A part that cannot be written does not keep the language model from it."""
    if open_part is None:
        return None
    try:
        open_part()
    except JaxqError as error:
        cause = str(error)
    else:
        if format != "holo":
            return open_part
        cause = "holo has no place for one"
    warnings.warn(f"{what} is left out: {cause}", JaxqWarning, stacklevel=3)
    return None


def _require_nothing_lost(checkpoint: Checkpoint, format: str) -> None:
    """Orbax is exempt: it holds any pooling, and its only reader is jaxq, which has no use for the rest."""
    if checkpoint.vocabulary and (cause := checkpoint.vocabulary.why_no_tokenizer):
        raise JaxqError(
            f"{checkpoint.path} would lose its tokenizer as {format}, because {cause}: start from a folder "
            "that has its tokenizer.json, or write Orbax (--format orbax) and run it on token ids"
        )
    if checkpoint.why_no_pipeline:
        raise JaxqError(
            f"{checkpoint.path} would lose its pooling as {format} ({checkpoint.why_no_pipeline}): to only "
            "generate with it, write Orbax (--format orbax), or start from a copy that names no pooling"
        )
    holders = {"gguf": gguf_pooling_type(checkpoint) is not None, "mlx": not checkpoint.dense, "orbax": True}
    if checkpoint.pipeline and not holders.get(format):
        choices = " or ".join(f"--format {name}" for name, holds in holders.items() if holds)
        raise JaxqError(
            f"{format} cannot hold the pooling of {checkpoint.path}, or its prompts: use {choices}"
        )


def _store_of(checkpoint: Checkpoint) -> Store:
    store = to_store(checkpoint)
    if checkpoint.pipeline is None:
        return store
    description = {**store.description, "pipeline": dataclasses.asdict(checkpoint.pipeline)}
    return dataclasses.replace(store, description=description, tensors={**store.tensors, **checkpoint.dense})


def _write_mlx(checkpoint: Checkpoint, folder: Path) -> None:
    write_mlx(checkpoint, folder)
    if checkpoint.pipeline:
        write_pipeline(checkpoint.pipeline, checkpoint.config.hidden_size, folder)
