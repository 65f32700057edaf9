"""The arguments of `jaxq.load`, checked."""

import codecs
import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxq.errors import JaxqError
from jaxq.fields import brief, checked_integer
from jaxq.kernels.attention import Precision
from jaxq.kernels.backends import dispatch
from jaxq.kernels.matmul import Activations
from jaxq.quantize.recipes import RECIPE_NAMES, Recipe, read_recipe
from jaxq.runtime.distributed.meshes import MeshArgument, MeshRequest, build_mesh, parse_mesh
from jaxq.runtime.threads import checked_thread_count

Source = str | os.PathLike[str]
_Named = tuple[tuple[str, str], ...]
NGRAM, MTP = "ngram", "mtp"
OWN_DRAFTERS = (NGRAM, MTP)  # Any other value of `speculate` is a draft model's source.

# These fields follow from others, and no caller gives them.
_DERIVED = ("chat_template_file", "mesh")
_HEAD_FILE = re.compile(r"(^|[/:])mtp[_-][^/]*\.gguf$", re.IGNORECASE)
_JINJA_TAG = re.compile(r"\{[{%]")
# The longest real templates have tens of kilobytes, and a `tokenizer_config.json` a few megabytes.
_MOST_TEMPLATE_FILE_BYTES = 2**24


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    recipe: Recipe | None = None
    dtype: str | None = None
    attention: Precision = "float"
    attention_scales: Path | None = None
    kv_cache: str = "float"
    context: int | None = None
    mesh_request: MeshRequest | None = None
    revision: str | None = None
    parts: tuple[tuple[str, str], ...] = ()  # A model's components, each with the source that replaces it.
    adapters: tuple[tuple[str | None, str], ...] = ()  # Names and sources. One with no name always applies.
    max_batch: int | None = None
    cache_memory: int | None = None  # In bytes, on each device.
    speculate: str | None = None  # NGRAM, MTP, or a draft model's source.
    chat_template: str | None = None  # Jinja text, in place of the checkpoint's own.
    picture_tokens: int | None = None  # The most that one picture takes in a prompt.
    chat_template_file: Path | None = None  # Where that text was read.
    mesh: Mesh | None = None  # Set by `on_devices`, once the kind of model is known.

    @classmethod
    def parse(
        cls,
        quantize: str | os.PathLike[str] | None = None,
        dtype: DTypeLike | None = None,
        attention: str | None = None,
        attention_scales: str | os.PathLike[str] | None = None,
        kv_cache: str | None = None,
        context: int | None = None,
        mesh: MeshArgument | None = None,
        *,
        revision: str | None = None,
        parts: Mapping[str, Source] | None = None,
        adapters: Source | Mapping[str, Source] | None = None,
        max_batch: int | None = None,
        cache_memory: int | str | None = None,
        speculate: Source | None = None,
        chat_template: Source | None = None,
        picture_tokens: int | None = None,
    ) -> "LoadOptions":
        checked_thread_count()
        if revision is not None and not (isinstance(revision, str) and revision.strip()):
            raise JaxqError(f"revision is {revision!r}: give a branch, a tag or a commit")
        is_one_adapter = isinstance(adapters, str | os.PathLike)
        dtype = dtype if dtype is None or isinstance(dtype, str) else jnp.dtype(dtype).name
        template, template_file = (None, None) if chat_template is None else _chat_template(chat_template)
        named_parts, drafts = _with_head_as_part(_named_sources("parts", parts), speculate)
        return cls(
            recipe=None if quantize is None else read_recipe(quantize).refusing_noise(),
            dtype=_choice("dtype", dtype, ("float32", "bfloat16")),
            attention=_choice("attention", attention, get_args(Precision)) or "float",
            attention_scales=None if attention_scales is None else Path(attention_scales).expanduser(),
            kv_cache=_choice("kv_cache", kv_cache, ("float", "int8")) or "float",
            context=None if context is None else checked_integer("context", context, 2),
            mesh_request=None if mesh is None else parse_mesh(mesh),
            revision=revision and revision.strip(),
            parts=named_parts,
            adapters=((None, str(adapters)),) if is_one_adapter else _named_sources("adapters", adapters),
            max_batch=None if max_batch is None else checked_integer("max_batch", max_batch, 1),
            cache_memory=None if cache_memory is None else byte_count("cache_memory", cache_memory),
            speculate=drafts,
            chat_template=template,
            chat_template_file=template_file,
            picture_tokens=None
            if picture_tokens is None
            else checked_integer("picture_tokens", picture_tokens, 1),
        )

    def given(self) -> list[str]:
        """The names of the options that differ from their defaults."""
        changed = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return [name for name in changed if name not in _DERIVED]

    def only(self, names: Collection[str]) -> "LoadOptions":
        """These options, with all but `names` at their defaults."""
        return replace(
            self, **{name: getattr(LoadOptions, name) for name in self.given() if name not in names}
        )

    def on_devices(
        self, default: Callable[[int], Mapping[str, int]], devices: Sequence[Any] | None = None
    ) -> "LoadOptions":
        """Returns these options with `mesh` set. `default` gives its sizes for a number of devices.

        One device needs no mesh, and a host's CPU counts as one device unless more are asked for.
        """
        alone = jax.device_count() == 1 or (jax.default_backend() == "cpu" and jax.process_count() == 1)
        if self.mesh or (alone and self.mesh_request is None and not devices):
            return self
        mesh = build_mesh(self.mesh_request, default(len(devices or jax.devices())), devices)
        is_default_device = mesh.size == 1 and not devices and mesh.devices.item() == jax.devices()[0]
        return self if is_default_device else replace(self, mesh=mesh)

    @property
    def inputs(self) -> list[Source | None]:
        """The files that these options name. No output may replace one of them."""
        named = [source for _, source in (*self.adapters, *self.parts)]
        recipe = self.recipe.name if self.recipe and self.recipe.name not in RECIPE_NAMES else None
        return [*named, recipe, self.attention_scales, self.speculate, self.chat_template_file]

    @property
    def compute_dtype(self) -> jnp.dtype:
        """The type of the hidden states. CPUs, and GPUs before Ampere, have no fast bfloat16."""
        has_bfloat16 = dispatch.target_device_kind() != "cpu" and dispatch.target_chip().has_bfloat16
        return jnp.dtype(self.dtype or ("bfloat16" if has_bfloat16 else "float32"))

    @property
    def activations(self) -> Activations | None:
        if self.dtype == "float32":
            return "float"
        return self.recipe.activations if self.recipe else None

    @property
    def cache_dtype(self) -> jnp.dtype:
        return jnp.dtype("int8" if self.kv_cache == "int8" else self.dtype or "bfloat16")


def byte_count(name: str, value: object) -> int:
    """A number of bytes, or a size such as `20GB` or `1.5 GiB`."""
    size = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{0,18})?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
    power = "kmgt".index(size[2]) + 1 if size and size[2] else 0
    count = int(float(size[1]) * (1024 if size[3] else 1000) ** power) if size else 0
    if not count:
        raise JaxqError(f"{name} is {value!r}: give a number of bytes, or a size such as 20GB or 512MiB")
    return count


def _drafts(speculate: object) -> str:
    if not isinstance(speculate, str | os.PathLike) or not str(speculate).strip():
        raise JaxqError(
            f'speculate is {speculate!r}: give "{NGRAM}", "{MTP}", or the source of a draft model'
        )
    word = str(speculate).strip().lower()
    return {NGRAM: NGRAM, "n-gram": NGRAM, MTP: MTP}.get(word, str(speculate))


def _with_head_as_part(parts: _Named, speculate: object) -> tuple[_Named, str | None]:
    """Naming a head turns it on. As in llama.cpp, an `mtp-` file may be given as the draft model."""
    has_head = MTP in dict(parts)
    if speculate is None:
        return parts, MTP if has_head else None
    if _HEAD_FILE.search(drafts := _drafts(speculate)) and not has_head:
        return (*parts, (MTP, drafts)), MTP
    return parts, drafts


def _chat_template(given: object) -> tuple[str, Path | None]:
    """The template's text, and its file if `given` names one."""
    if isinstance(given, str) and _JINJA_TAG.search(given):
        return given, None
    remedy = "give a Jinja template, or its file"
    if not isinstance(given, str | os.PathLike):
        raise JaxqError(f"chat_template is {brief(given)}: {remedy}")
    path = Path(given).expanduser()
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_TEMPLATE_FILE_BYTES + 1)
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text: Any = data.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")
        if path.suffix.lower() == ".json":  # As `chat_template.json` and `tokenizer_config.json` hold it.
            settings = json.loads(text)
            text = settings.get("chat_template") if isinstance(settings, dict) else None
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise JaxqError(
            f"chat_template is {str(given)!r}, which cannot be read ({cause}): {remedy}"
        ) from None
    if len(data) > _MOST_TEMPLATE_FILE_BYTES or not isinstance(text, str) or not _JINJA_TAG.search(text):
        raise JaxqError(f"chat_template is {str(given)!r}, which does not hold one template: {remedy}")
    return text, path


def _named_sources(argument: str, sources: object) -> _Named:
    if sources is None:
        return ()
    if not isinstance(sources, Mapping) or not all(
        isinstance(name, str) and name and isinstance(source, str | os.PathLike)
        for name, source in sources.items()
    ):
        raise JaxqError(
            f"{argument} is {sources!r}: give a dict from names to files, folders or repositories"
        )
    return tuple((name, str(source)) for name, source in sources.items())


def _choice(name: str, value: str | None, choices: Collection[str]) -> Any:
    if value is not None and str(value).lower() not in choices:
        raise JaxqError(f"{name} is {value!r}: choose from {', '.join(choices)}")
    return value and value.lower()
