"""Any source, to a model or to another checkpoint. Image code is imported only for image models."""

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jax.typing import DTypeLike

from jaxq import formats
from jaxq.errors import JaxqError, JaxqWarning
from jaxq.runtime.compilation_cache import keep_compilations
from jaxq.runtime.hosts import compile_alike
from jaxq.runtime.meshes import MeshArgument
from jaxq.runtime.options import LoadOptions, Source
from jaxq.runtime.random_weights import PREFIX, named_config
from jaxq.text import loading as text

if TYPE_CHECKING:
    from jaxq.image.checkpoint import PipelineCheckpoint
    from jaxq.image.model import ImageModel
    from jaxq.text.model import LanguageModel


def load(
    source: Source,
    quantize: str | os.PathLike[str] | None = None,
    dtype: DTypeLike | None = None,
    mesh: MeshArgument | None = None,
    attention: str | None = None,
    attention_scales: str | os.PathLike[str] | None = None,
    kv_cache: str | None = None,
    context: int | None = None,
    *,
    revision: str | None = None,
    adapters: Source | Mapping[str, Source] | None = None,
    parts: Mapping[str, Source] | None = None,
    max_batch: int | None = None,
    cache_memory: int | str | None = None,
) -> Any:
    """The `LanguageModel` or `ImageModel` in a file, a folder, a hub repository or `random:NAME`.

    A repository is `owner/name`, with `:file` or a GGUF type such as `:Q4_K_M` if need be, or its address.

    Quantized weights stay packed, and `quantize`, a scheme's name or a recipe file, rounds them at load.
    `dtype="float32"` is reference arithmetic: it rounds nothing but what `attention` (`"int8"`, `"fp8"`),
    `attention_scales` and `kv_cache` (`"int8"`) name. `context` is the most tokens in one request.
    `mesh` is a `jax.sharding.Mesh` or its sizes, as in `"tensor=4,data=2"`; by default all accelerators.

    `revision` is a hub repository's. An image model takes LoRA `adapters`, one that always applies or several
    by name, and `parts` that replace its components. A language model runs at most `max_batch` sequences
    together, in a KV cache of `cache_memory`: bytes, or a size such as `"20GB"`.
    """
    options = LoadOptions.parse(
        quantize,
        dtype,
        attention,
        attention_scales,
        kv_cache,
        context,
        mesh,
        revision=revision,
        adapters=adapters,
        parts=parts,
        max_batch=max_batch,
        cache_memory=cache_memory,
    )
    return load_model(source, options)


def load_model(source: Source, options: LoadOptions) -> "LanguageModel | ImageModel":
    return load_opened(open_source(source, options), options)


def load_opened(
    checkpoint: "formats.Checkpoint | PipelineCheckpoint", options: LoadOptions
) -> "LanguageModel | ImageModel":
    if isinstance(checkpoint, formats.Checkpoint):
        return text.load(checkpoint, options)
    from jaxq.image import loading as image

    return image.load(checkpoint, options)


def load_language_model(source: Source, options: LoadOptions) -> "LanguageModel":
    return text.load(open_language_model(source, options), options)


def open_language_model(source: Source, options: LoadOptions) -> formats.Checkpoint:
    checkpoint = open_source(source, options)
    if not isinstance(checkpoint, formats.Checkpoint):
        raise JaxqError(f"{source} is an image model: give a language model, or use `jaxq image`")
    return checkpoint


def open_source(source: Source, options: LoadOptions) -> "formats.Checkpoint | PipelineCheckpoint":
    """Reads headers only, after fetching what is not here yet."""
    keep_compilations()
    compile_alike()
    if str(source).startswith(PREFIX):
        if options.revision:
            raise JaxqError(
                f"revision is {options.revision!r}, but {source} is not a hub repository: leave it out"
            )
        name = str(source).removeprefix(PREFIX)
        if (table := named_config(name))["kind"] == "language":
            return text.random_checkpoint(str(source), table, options.recipe)
        from jaxq.image import loading as image

        return image.random_pipeline(name, options)
    path = formats.locate(source, options.revision, without=[name for name, _ in options.parts])
    if not formats.holds_pipeline(path):
        try:
            return formats.open_checkpoint(path)
        except JaxqError:
            from jaxq.image.single_files import refuse_alone

            refuse_alone(path, source)
            raise
    from jaxq.image import loading as image

    return image.open_pipeline(path, options.parts)


def convert(source: Source, out: Source, format: str, options: LoadOptions, overwrite: bool) -> None:
    """Writes `source` in another format, a tensor at a time."""
    checkpoint = open_source(source, options)
    if isinstance(checkpoint, formats.Checkpoint):
        if checkpoint.vocabulary and (cause := checkpoint.vocabulary.why_no_tokenizer):
            warnings.warn(
                f"{source} is converted without a tokenizer, because {cause}", JaxqWarning, stacklevel=2
            )
        formats.write_checkpoint(text.quantized_checkpoint(checkpoint, options), out, format, overwrite)
        return
    if format != "orbax":
        raise JaxqError(f"{source} is an image model, which {format} cannot hold: use --format orbax")
    from jaxq.image import loading as image

    image.convert(checkpoint, out, options, overwrite)
