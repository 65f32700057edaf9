"""The table of kinds of model, and the way from any source to a model or to another checkpoint."""

import os
import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from jax.typing import DTypeLike

from jaxq import formats
from jaxq.errors import JaxqError
from jaxq.formats.adapters import open_adapter, save_gguf_adapter
from jaxq.formats.hub.names import name_of
from jaxq.formats.opening import open_text_model
from jaxq.formats.runnable import AdapterError
from jaxq.formats.staging import require_inputs_kept
from jaxq.pooling import loading as pooling
from jaxq.runtime.distributed.meshes import MeshArgument
from jaxq.runtime.options import LoadOptions, Source
from jaxq.runtime.random_weights import PREFIX, named_config
from jaxq.text import converting
from jaxq.text import loading as text

if TYPE_CHECKING:
    from jaxq.text.model import LanguageModel


@dataclass(frozen=True, kw_only=True)
class ModelKind:
    """All that the commands know of a kind of model. Its checkpoints and models name it in their `kind`."""

    title: str
    used_with: str  # The remedy, when a command needs another kind.
    options: frozenset[str]  # The fields of `LoadOptions` that it takes.
    generates: bool
    recognises: Callable[[Any], bool]  # Whether `open` can read a path.
    open: Callable[[Any, LoadOptions], Any]  # Reads a path's headers into a checkpoint.
    random: Callable[[str, LoadOptions], Any] | None = None  # Makes the checkpoint of `random:NAME`.
    load: Callable[[Any, LoadOptions], Any]
    save: Callable[[Any, Source, str, LoadOptions, bool, bool], str | None]  # As `convert` is, once opened.
    describe: Callable[[Any], dict[str, Any]]  # For `jaxq inspect`.


def _image(function: str, module: str = "loading") -> Callable[..., Any]:
    """Image code is imported at the first call, so that other models do not wait for it."""
    return lambda *arguments: pkgutil.resolve_name(f"jaxq.image.{module}:{function}")(*arguments)


def _holds_text_model(path: Any) -> bool:
    return not formats.holds_pipeline(path)


def _open_text_model(path: Any, options: LoadOptions) -> Any:
    """Language and embedding models share their formats, so one reader opens both and tells them apart."""
    checkpoint = open_text_model(path)
    return text.with_chat_template(checkpoint, options) if checkpoint.kind == "language" else checkpoint


def _load_language(checkpoint: formats.Checkpoint, options: LoadOptions) -> "LanguageModel":
    return pooling.with_pooling(text.load(checkpoint, options, as_opened=True))


_COMMON_OPTIONS = frozenset({"recipe", "dtype", "attention", "mesh_request", "revision"})
_ENGINE_OPTIONS = frozenset({"context", "kv_cache", "max_batch", "cache_memory"})

KINDS = {
    "language": ModelKind(
        title="a language model",
        used_with="`jaxq generate`",
        options=_COMMON_OPTIONS
        | _ENGINE_OPTIONS
        | {"adapters", "speculate", "chat_template", "parts", "picture_tokens"},
        generates=True,
        recognises=_holds_text_model,
        open=_open_text_model,
        random=text.open_random,
        load=_load_language,
        save=converting.convert,
        describe=text.describe,
    ),
    "embedding": ModelKind(
        title="an embedding model or a reranker",
        used_with="`jaxq serve` or `jaxq.load(...).embed` or `.rerank`",
        options=_COMMON_OPTIONS | _ENGINE_OPTIONS,
        generates=False,
        recognises=_holds_text_model,
        open=_open_text_model,
        load=pooling.load,
        save=pooling.convert,
        describe=pooling.describe,
    ),
    "image": ModelKind(
        title="an image model",
        used_with="`jaxq image`",
        options=_COMMON_OPTIONS | {"adapters", "parts", "attention_scales"},
        generates=True,
        recognises=formats.holds_pipeline,
        open=lambda path, options: _image("open_pipeline")(path, options.parts),
        random=_image("random_pipeline"),
        load=_image("load"),
        save=_image("convert", "export.converting"),
        describe=_image("describe"),
    ),
}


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
    speculate: Source | None = None,
    chat_template: Source | None = None,
    picture_tokens: int | None = None,
) -> Any:
    """The `LanguageModel`, `EmbeddingModel` or `ImageModel` in a file, folder, repository or `random:NAME`.

    A repository is `owner/name`, with `:file` or a GGUF type such as `:Q4_K_M` if need be, or its address.

    Quantized weights stay packed, and `quantize`, a scheme's name or a recipe file, rounds them at load.
    `dtype="float32"` is reference arithmetic: it rounds nothing but what `attention` (`"int8"`, `"fp8"`),
    `attention_scales` and `kv_cache` (`"int8"`) name. `context` is the most tokens in one request.
    `mesh` is a `jax.sharding.Mesh` or its sizes, as in `"tensor=4,data=2"`; by default all accelerators.

    `revision` is a hub repository's. `adapters` are LoRAs: one that always applies, or several by name. An
    image model takes `parts` that replace its components. A language model runs at most `max_batch` sequences
    together, in a KV cache of `cache_memory`: bytes, or a size such as `"20GB"`. It drafts tokens from the
    text so far with `speculate="ngram"`, with its own multi-token head (`"mtp"`), or with a smaller model.
    `chat_template`, a file or Jinja text, takes the place of the checkpoint's own. `parts={"vision": ...}`
    names its vision tower, `"mtp"` its head, and `picture_tokens` is the most that one picture takes.

    The model's `close()`, or a `with` block, gives back its memory and its child processes.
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
        speculate=speculate,
        chat_template=chat_template,
        picture_tokens=picture_tokens,
    )
    return load_opened(open_source(source, options), options)


def load_language_model(source: Source, options: LoadOptions) -> "LanguageModel":
    return load_opened(open_source(source, options, ["language"]), options)


def load_opened(checkpoint: Any, options: LoadOptions) -> Any:
    return KINDS[checkpoint.kind].load(checkpoint, options)


def convert(
    source: Source,
    out: Source,
    format: str,
    options: LoadOptions,
    overwrite: bool,
    round_scales: bool = False,
    base: Source | None = None,
) -> str | None:
    """Writes `source` in another format, a tensor at a time. Gives what there is to say of the result."""
    require_inputs_kept([out], options.inputs)
    try:
        checkpoint = open_source(source, options)
    except AdapterError as error:
        if format != "gguf":
            raise JaxqError(f"{error}; alone, an adapter is written only to a .gguf file") from None
        _require_taken(options, ["revision"], f"{source} is an adapter")
        _convert_adapter(
            str(formats.locate(source, options.revision, as_model=False)), base or error.base, out, overwrite
        )
        return None
    if base is not None:
        raise JaxqError(f"{source} is a whole model, not an adapter: leave out base")
    return KINDS[checkpoint.kind].save(checkpoint, out, format, options, overwrite, round_scales)


def _convert_adapter(adapter: str, base: Source | None, out: Source, overwrite: bool) -> None:
    """GGUF orders some layers' rows by the heads of the base, which an adapter's files do not describe."""
    remedy = "name the model that it was trained on, in any format, with --base"
    if not base:
        raise JaxqError(f"{name_of(adapter)} is an adapter that names no base: {remedy}")
    try:
        checkpoint = open_source(base, LoadOptions(), ["language"])
    except JaxqError as error:
        raise JaxqError(f"the adapter's base cannot be opened ({error}): {remedy}") from None
    save_gguf_adapter(open_adapter(adapter, checkpoint), checkpoint, out, overwrite)


def open_source(source: Source, options: LoadOptions, kinds: Collection[str] = KINDS) -> Any:
    """The checkpoint at `source`. It must be of one of `kinds`, and take every option that was given."""
    checkpoint = open_any(source, options)
    kind = KINDS[checkpoint.kind]
    if checkpoint.kind not in kinds:
        wanted = " or ".join(KINDS[name].title for name in kinds)
        raise JaxqError(f"{source} is {kind.title}: give {wanted}, or use {kind.used_with}")
    _require_taken(options, kind.options, f"{source} is {kind.title}")
    return text.with_parts(checkpoint, options) if checkpoint.kind == "language" else checkpoint


def open_any(source: Source, options: LoadOptions) -> Any:
    """Fetches what is not here yet, and reads only headers. Options of other kinds are passed over."""
    if not str(source).startswith(PREFIX):
        path = formats.locate(source, options.revision, without=[name for name, _ in options.parts])
        try:
            return open_path(path, options)
        except JaxqError:
            from jaxq.image.loading.single_files import refuse_alone

            refuse_alone(path, source)  # A part of an image model gets a better message.
            raise
    if options.revision:
        raise JaxqError(
            f"revision is {options.revision!r}, but {source} is not a hub repository: leave it out"
        )
    name = str(source).removeprefix(PREFIX)
    make = KINDS[named_config(name)["kind"]].random
    assert make
    return make(name, options)


def open_path(path: Any, options: LoadOptions) -> Any:
    return next(kind for kind in KINDS.values() if kind.recognises(path)).open(path, options)


def load_several(opened: Mapping[str, Any], options: LoadOptions) -> dict[str, Any]:
    """Loads models that share the devices, by name. Each gets the options that its kind takes."""
    own = options_by_kind(opened.values(), options)
    texts = {name: checkpoint for name, checkpoint in opened.items() if checkpoint.kind == "language"}
    loaded = {name: load_opened(one, own[one.kind]) for name, one in opened.items() if name not in texts}
    if texts:  # They come last, since their caches take the memory that is left.
        models = text.load_together(list(texts.values()), own["language"], leave_half=bool(loaded))
        loaded |= zip(texts, map(pooling.with_pooling, models), strict=True)
    return {name: loaded[name] for name in opened}


def options_by_kind(checkpoints: Collection[Any], options: LoadOptions) -> dict[str, LoadOptions]:
    """Divides options that were given for several models. One that none of them takes is refused.

    An embedding model leaves to those that generate what they take, so that its vectors stay the same.
    """
    kinds = {checkpoint.kind: KINDS[checkpoint.kind] for checkpoint in checkpoints}
    titles = " or ".join(kind.title for kind in kinds.values())
    taken = {name for kind in kinds.values() for name in kind.options}
    _require_taken(options, taken, f"each of these is {titles}")
    of_generators = {name for kind in kinds.values() if kind.generates for name in kind.options}
    own = {
        name: options.only(kind.options if kind.generates else kind.options - of_generators)
        for name, kind in kinds.items()
    }
    bases = [checkpoint for checkpoint in checkpoints if checkpoint.kind == "language"]
    if bases and "image" in own:
        fitting = tuple(one for one in options.adapters if any(_fits(one[1], base) for base in bases))
        others = tuple(one for one in options.adapters if one not in fitting)
        own["language"] = replace(own["language"], adapters=fitting, parts=())  # Parts are the image model's.
        own["image"] = replace(own["image"], adapters=others)
    if len(bases) > 1 and own["language"].adapters:
        raise JaxqError("an adapter is for one base: serve it with that language model alone")
    if len(bases) > 1 and own["language"].parts:
        raise JaxqError("a part is for one model: serve that alone, or put its mmproj or mtp- file beside it")
    return own


def _require_taken(options: LoadOptions, taken: Collection[str], cause: str) -> None:
    if refused := [name for name in options.given() if name not in taken]:
        raise JaxqError(f"{cause}: leave out {' and '.join(refused)}")


def _fits(adapter: str, base: formats.Checkpoint) -> bool:
    try:
        open_adapter(adapter, base)
    except JaxqError:
        return False
    return True
