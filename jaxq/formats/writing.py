"""Writing a language or an embedding model in any format."""

import dataclasses
import os
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.about import with_base
from jaxq.formats.checkpoint import Checkpoint
from jaxq.formats.embeddings.checkpoint import EmbeddingCheckpoint, EmbeddingPipeline, dense_tensors
from jaxq.formats.embeddings.orbax import write_orbax
from jaxq.formats.embeddings.pooled import gguf_pooling_type
from jaxq.formats.embeddings.sentence_transformers import scored_tokens, write_pipeline, write_reranker
from jaxq.formats.embeddings.writer import write_embedding_hf
from jaxq.formats.gguf.writer import write_gguf, write_mmproj
from jaxq.formats.hf.transformers_writer import write_hf
from jaxq.formats.hf.writer import write_mlx
from jaxq.formats.holo.writer import write_holo_file, write_holo_folder
from jaxq.formats.hub.download import is_remote
from jaxq.formats.hub.projectors import projector_name
from jaxq.formats.hub.shards import PICKLES
from jaxq.formats.model_card import History, write_card
from jaxq.formats.opening import check_decoder
from jaxq.formats.orbax.model import to_store
from jaxq.formats.orbax.store import Store, write_store
from jaxq.formats.staging import staged
from jaxq.models.encoders.encoder import EncoderConfig

WRITABLE_FORMATS = ("orbax", "gguf", "hf", "mlx", "holo")
# The last is an image model's denoiser, alone in a file.
_BY_ENDING = {".gguf": "gguf", ".holo": "holo", ".safetensors": "comfy"}
_FOREIGN_ENDINGS = (*PICKLES, ".onnx", ".ggml", ".tflite", ".npz", ".h5", ".msgpack", ".zip")
_FOLDER_FORMATS = ("orbax", "hf", "mlx")
_MLX_EXPERTS = (
    "transformers does not find experts as mlx-lm stacks them, and would leave its own random: "
    "for transformers and vLLM, use --format hf"
)


def format_for(out: str | os.PathLike[str], requested: str | None = None) -> str:
    """The format that was asked for, or else the one that the path's ending names, or else Orbax."""
    ending = Path(out).suffix.lower()
    format = requested.strip().lower() if requested else _BY_ENDING.get(ending, "orbax")
    if format not in (*WRITABLE_FORMATS, "comfy"):
        raise _unknown_format(str(requested))
    if _BY_ENDING.get(ending, format) != format or (ending in _FOREIGN_ENDINGS and format in _FOLDER_FORMATS):
        kind = "a folder" if format in _FOLDER_FORMATS else "another kind of file"
        raise JaxqError(
            f"{out} ends in {ending}, but {format} is {kind}: leave the ending out, and choose --format "
            f"from {', '.join(WRITABLE_FORMATS)}"
        )
    return format


def text_format(format: str, out: str | os.PathLike[str]) -> str:
    """Raises unless a language or an embedding model can be written in it."""
    if format == "comfy":
        raise JaxqError(
            f"{out}: only an image model's denoiser is one .safetensors file; for a folder with its config "
            "and tokenizer, leave the ending out and give --format hf"
        )
    if format.lower() not in WRITABLE_FORMATS:
        raise _unknown_format(format)
    if format.lower() != "orbax" and is_remote(out):
        raise JaxqError(f"{out}: only Orbax is written to a bucket; write {format} to a local path")
    return format.lower()


def write_checkpoint(
    checkpoint: Checkpoint,
    path: str | os.PathLike[str],
    format: str = "orbax",
    overwrite: bool = False,
    history: History | None = None,
) -> None:
    """Writes a tensor at a time, atomically, and never rounds: what the format cannot hold is an error.

    `holo` is a folder, or a single file where the path ends in `.holo`. Beside a GGUF file, a vision tower
    goes to `mmproj-` and the file's name. With a `history`, the output gets a model card.
    """
    format = text_format(format, path)
    if history and history != History():
        checkpoint = dataclasses.replace(checkpoint, about=with_base(checkpoint.about, checkpoint.path))
    _write_decoder(checkpoint, path, format, overwrite)
    if history is None:
        return
    notes = []
    if format == "mlx" and any(".experts." in name for name in checkpoint.tensors):
        warnings.warn(f"{path}: {_MLX_EXPERTS}", JaxqWarning, stacklevel=2)
        notes.append(f"{_MLX_EXPERTS}.")
    specs = [tensor.spec for tensor in checkpoint.tensors.values()]
    write_card(path, format, checkpoint.path, checkpoint.about, specs, history, notes=notes)


def write_embedding(
    checkpoint: EmbeddingCheckpoint,
    path: str | os.PathLike[str],
    format: str,
    overwrite: bool,
    history: History,
) -> None:
    """As `write_checkpoint`, for an embedding model or a reranker."""
    format = text_format(format, path)
    if format == "orbax":
        write_orbax(checkpoint, path, overwrite)
    elif format == "hf":
        sources = [checkpoint.path, *(tensor.file for tensor in checkpoint.tensors.values())]
        with staged(path, overwrite=overwrite, sources=sources) as new:
            write_embedding_hf(checkpoint, new)
    elif isinstance(checkpoint.config, EncoderConfig):
        raise JaxqError(
            f"{checkpoint.path} is an encoder, which jaxq writes only as Orbax or with --format hf"
        )
    else:
        dense = dense_tensors(checkpoint.tensors)
        decoder = dataclasses.replace(checkpoint.decoder(), pipeline=checkpoint.pipeline, dense=dense)
        _write_decoder(decoder, path, format, overwrite)
    specs = [tensor.spec for tensor in checkpoint.tensors.values()]
    write_card(path, format, checkpoint.path, checkpoint.about, specs, history)


def _unknown_format(format: str) -> JaxqError:
    is_hf = re.search(r"safetensors|transformers|hugging|vllm|compressed|diffusers", format.lower())
    remedy = "give hf" if is_hf else f"choose from {', '.join(WRITABLE_FORMATS)}"
    return JaxqError(f"cannot write the format {format!r}: {remedy}")


def _write_decoder(
    checkpoint: Checkpoint, path: str | os.PathLike[str], format: str, overwrite: bool
) -> None:
    check_decoder(checkpoint)
    open_tower = _if_writable(checkpoint.open_tower, f"the vision tower of {checkpoint.path}", format)
    open_head = _if_writable(checkpoint.open_head, f"the multi-token head of {checkpoint.path}", format)
    checkpoint = dataclasses.replace(checkpoint, open_tower=open_tower, open_head=open_head)
    if format == "orbax":
        write_store(path, _store_of(checkpoint), overwrite, [checkpoint.path])
        return
    _require_nothing_lost(checkpoint, format)
    write_holo = write_holo_file if Path(path).suffix.lower() == ".holo" else write_holo_folder
    write = {"gguf": write_gguf, "hf": write_hf, "mlx": write_mlx, "holo": write_holo}[format]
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
        if checkpoint.pipeline and format in _FOLDER_FORMATS:
            _write_pooling(checkpoint, checkpoint.pipeline, new)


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
    if checkpoint.pipeline is None:
        return
    in_folder = not checkpoint.pipeline.scoring or bool(_scored_tokens(checkpoint))
    holders = {"gguf": gguf_pooling_type(checkpoint) is not None, "mlx": not checkpoint.dense}
    holders |= {"orbax": True, "hf": in_folder}
    if not holders.get(format):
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


def _write_pooling(checkpoint: Checkpoint, pipeline: EmbeddingPipeline, folder: Path) -> None:
    if pipeline.scoring:
        write_reranker(pipeline, folder, _scored_tokens(checkpoint))
    else:
        write_pipeline(pipeline, checkpoint.config.hidden_size, checkpoint.dense, folder)


def _scored_tokens(reranker: Checkpoint) -> list[int]:
    """Only a folder says which tokens these are. The other formats keep their rows of the output layer."""
    path = Path(reranker.path)
    return (
        scored_tokens(path if path.is_dir() else path.parent)
        if reranker.format in ("safetensors", "mlx")
        else []
    )
