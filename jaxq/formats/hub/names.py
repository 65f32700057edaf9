"""A hub repository as people type it, and which of its files make a checkpoint."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats import ollama
from jaxq.formats.hub.projectors import projector_for
from jaxq.formats.hub.shards import INDEXES, PICKLES, choose_weights, indexed_files, shard_names, shard_sets

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/:]+|[^/:]+)"
_SHORT_NAME = re.compile(rf"{_REPOSITORY}(?:@(?P<revision>[^:]+))?(?::(?P<part>.+))?")
_HF_URI = re.compile(rf"(?:models/)?{_REPOSITORY}(?:@{_REVISION})?(?:[/:](?P<part>.*))?")
_PAGE_PATH = re.compile(
    rf"/{_REPOSITORY}(?:/(?:tree|blob|resolve|raw|commit)/{_REVISION})?(?:[/:](?P<part>.*))?"
)
_HUB_SITE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co(?=/)", re.IGNORECASE)

_WHOLE_MODELS = (".gguf", ".holo")
# GGUF files that lie beside a model: a vision encoder, or the statistics that it was quantized with.
_COMPANION = re.compile(r"(^|[/._-])mmproj|(^|/)imatrix[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)
# Drafters for speculative decoding, which are published beside their model, in the same types.
_DRAFTER = re.compile(r"(^|/)(mtp|dflash|eagle3|dspark)([_-][^/]*$|/)", re.IGNORECASE)
_NAMED_TEMPLATES = "additional_chat_templates/"
# The files that `tokenizer.json` makes needless.
CARD = "README.md"
LICENCE_FILE = re.compile(r"(?i:(licen[cs]e|notice|use_policy)([-_][\w-]+)?(\.md|\.txt)?)")
_OTHER_TOKENIZER = re.compile(
    r"vocab\.(json|txt)|merges\.txt|tekken\.json|spiece\.model|tokenizer\.model(\.v\w+)?"
)
# sentence-transformers keeps each step after the encoder in a folder such as `1_Pooling/`.
_EMBEDDING_STEP = re.compile(r"[0-9]+_[A-Za-z]+/")


@dataclass(frozen=True)
class HubSource:
    """`part` is a file, a folder, a GGUF type such as `Q4_K_M`, or empty."""

    repository: str
    part: str = ""
    revision: str | None = None

    def __str__(self) -> str:
        revision, part = f"@{self.revision}" if self.revision else "", f":{self.part}" if self.part else ""
        return self.repository + revision + part


class OnlyPicklesError(JaxqError):
    """The weights are there, but in a form that runs code when it is read."""


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def on_hub(source: str | os.PathLike[str], revision: str | None = None) -> HubSource | None:
    """What `source` names on the hub, or None if it is on disk, in Ollama's store or in a bucket."""
    name = os.fspath(source)
    # Path's own methods raise on an unknown user, and on a name that is too long.
    if is_remote(name) or os.path.lexists(os.path.expanduser(name)):  # noqa: PTH111
        if revision is not None:
            raise JaxqError(f"revision is {revision!r}, but {name} is not a hub repository: leave it out")
        return None
    if revision is None and ollama.find_manifest(name):
        return None
    found = _parse(name.strip())
    if found is None or found.repository.endswith((*_WHOLE_MODELS, ".safetensors", ".json")):
        remedy = (
            "give a path, `owner/name`, `owner/name:file`, an address on the hub, or a name in `jaxq list`"
        )
        raise JaxqError(f"{name!r}: no such file or folder; {remedy}")
    if found.repository.startswith(("datasets/", "spaces/", "collections/")):
        raise JaxqError(f"{name!r}: no such file or folder, and not a model's address; give `owner/name`")
    if revision is not None and found.revision not in (None, "main", revision):
        raise JaxqError(f"revision is {revision!r}, but {name} names {found.revision!r}: give only one")
    return HubSource(found.repository, found.part, revision or found.revision)


def _parse(name: str) -> HubSource | None:
    shown_file = ""
    if site := _HUB_SITE.match(name):
        address = urlsplit(name[site.end() :])
        match = _PAGE_PATH.fullmatch(unquote(address.path))
        shown_file = parse_qs(address.query).get("show_file_info", [""])[0]
    elif name.lower().startswith("hf://"):
        match = _HF_URI.fullmatch(unquote(name[len("hf://") :]))
    else:
        match = _SHORT_NAME.fullmatch(name)
    if match is None:
        return None
    return HubSource(match["repository"], (match["part"] or shown_file).strip(" /"), match["revision"])


def needed_files(
    names: Collection[str],
    part: str,
    repository: str,
    without: Collection[str] = (),
    fetch: Callable[[str], Path] = Path,
) -> tuple[list[str], str]:
    """Which of a repository's files make the checkpoint, and the one to open ("" for the folder).

    `without` names the components of a pipeline whose weights are not wanted. `fetch` gives a local copy of
    an index.
    """
    if part in names:
        return _named_file(names, part, repository), part
    prefix = part.rstrip("/") + "/"
    if within := {name.removeprefix(prefix) for name in names if name.startswith(prefix)}:
        wanted, entry = needed_files(
            within, "", f"{repository}:{part}", without, lambda name: fetch(prefix + name)
        )
        return [prefix + name for name in wanted], prefix + entry
    if part not in ("", "latest"):  # Ollama's name for no choice.
        return _only_model(names, _of_type(names, part, repository), repository)
    if "jaxq.json" in names:
        return [name for name in names if "/" in name or name == "jaxq.json"], ""
    if "manifest.json" in names and (blocks := [name for name in names if name.startswith("b/sha256_")]):
        return [name for name in ("manifest.json", "tokenizer.gguf") if name in names] + blocks, ""
    if "transformer/0.safetensors" in names and "transformer/config.json" not in names:
        raise JaxqError(
            f"{repository} was saved by mflux, which renames tensors and keeps no configs: "
            "use the original repository with --quantize"
        )
    wanted = _safetensors_model(names, repository, without, fetch)
    has_weights = any(name.endswith(".safetensors") and not _EMBEDDING_STEP.match(name) for name in wanted)
    if has_weights or (without and is_pipeline(names)):
        return wanted, ""
    return _only_model(names, whole_models(names), repository)


def name_of(path: str) -> str:
    """The repository of a path in the hub's cache. Any other path is its own name."""
    return source.repository if (source := source_of(path)) else path


def source_of(path: str) -> HubSource | None:
    """The repository, the file and the commit of a path in the hub's cache."""
    cached = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/([^/]*)/?(.*)", path)
    return HubSource(f"{cached[1]}/{cached[2]}", cached[4], cached[3]) if cached else None


def whole_models(names: Collection[str]) -> dict[str, str]:
    """The first file of each GGUF or holo model, by the name that the model has unsplit."""
    sets = shard_sets(names, _WHOLE_MODELS)
    models = {name: shards[0] for name, shards in sets.items() if not _COMPANION.search(name)}
    return {name: first for name, first in models.items() if not _DRAFTER.search(name)} or models


def is_settings_file(name: str) -> bool:
    return name.endswith((".json", ".jinja"))


def is_pipeline(names: Collection[str]) -> bool:
    """Whether the files, or the entries of a folder, are those of an image pipeline."""
    tops = {name.partition("/")[0] for name in names}
    has_text_encoder = any(re.fullmatch(r"text_encoder[\w-]*", top) for top in tops)
    return "model_index.json" in tops or has_text_encoder or {"transformer", "vae"} <= tops


def _of_type(names: Collection[str], type_name: str, repository: str) -> dict[str, str]:
    """The models with this type as a whole word of their names: Q4_K is not Q4_K_M, nor F16 BF16."""
    word = re.compile(rf"(^|[/._-]){re.escape(type_name)}([.-]|$)", re.IGNORECASE)
    models = whole_models(names)
    if fitting := {name: first for name, first in models.items() if word.search(name)}:
        return fitting
    weights = ", ".join([*models.values(), *(name for name in names if name.endswith(".safetensors"))])
    raise JaxqError(
        f"{repository} has no file {brief(type_name)}; its weights are: {weights[:2000] or 'none'}"
    )


def _only_model(names: Collection[str], models: dict[str, str], repository: str) -> tuple[list[str], str]:
    firsts = list(models.values())
    if len(firsts) > 1:
        raise JaxqError(
            f"{repository} has several models: add a type, as in `:Q4_K_M`, "
            f"or use `{repository}:FILE` with one of {', '.join(firsts)}"
        )
    if not firsts:
        if any(name.endswith(PICKLES) for name in names):
            raise OnlyPicklesError(f"{repository} has its weights only as a pickle, which jaxq never loads")
        raise JaxqError(f"{repository} has no safetensors, GGUF or holo weights")
    return _named_file(names, firsts[0], repository), firsts[0]


def _safetensors_model(
    names: Collection[str], repository: str, without: Collection[str], fetch: Callable[[str], Path]
) -> list[str]:
    """One model's files, or those of each component of a pipeline."""
    folders = defaultdict(list)
    for name in names:
        folder, slash, file = name.rpartition("/")
        folders[folder + slash].append(file)
    has_components, wanted = is_pipeline(names), []
    for folder, files in folders.items():
        is_component = folder.count("/") == 1 and (has_components or _EMBEDDING_STEP.fullmatch(folder))
        if folder and not is_component:
            continue
        if re.split("[-/]", folder)[0] in without:
            weights = []
        elif folder or not has_components:
            weights = _weights_in(folder, names, repository, fetch)
        else:
            # diffusers keeps only copies for other programs at the top. Canter keeps its denoiser there.
            weights = [] if "model_index.json" in files else [f for f in files if f.endswith(".safetensors")]
        wanted += [folder + file for file in weights] + _small_files(folder, names)
    return wanted


def _weights_in(
    folder: str, names: Collection[str], repository: str, fetch: Callable[[str], Path]
) -> list[str]:
    """The files that `shards.weight_files` will ask for."""
    within = {name.removeprefix(folder) for name in names if name.startswith(folder)}
    where = f"{repository}:{folder}".rstrip(":")
    for index in INDEXES:
        if index in within and (listed := indexed_files(fetch(folder + index), within.__contains__)):
            return _all_published(listed, within, where)
    return _all_published(choose_weights([name for name in within if "/" not in name], where), within, where)


def _all_published(wanted: list[str], names: Collection[str], where: str) -> list[str]:
    if absent := [name for name in wanted if name not in names]:
        raise JaxqError(f"{where} is incomplete: it lacks {brief(absent[0])}; use another revision or upload")
    return wanted


def _named_file(names: Collection[str], name: str, repository: str) -> list[str]:
    """A file with its fellow shards, and its mmproj or the config and the tokenizer beside it."""
    if name.endswith(PICKLES):
        raise JaxqError(f"{repository}:{name}: a pickle, which jaxq never loads")
    wanted = _all_published(shard_names(name, names), names, repository)
    if name.endswith(".safetensors"):
        wanted += _small_files(name[: name.rfind("/") + 1], names)
    elif name.endswith(".gguf") and not _COMPANION.search(name) and (mmproj := projector_for(name, names)):
        wanted = [*wanted, mmproj]
    return wanted


def _small_files(folder: str, names: Collection[str]) -> list[str]:
    """The settings, the tokenizer and the templates of the model in `folder`."""
    has_tokenizer_json = f"{folder}tokenizer.json" in names

    def is_needed(file: str) -> bool:
        if _OTHER_TOKENIZER.fullmatch(file):
            return not has_tokenizer_json
        if file == CARD or LICENCE_FILE.fullmatch(file):  # A copy of the model must keep its licence.
            return not folder and ("config.json" in names or is_pipeline(names))
        return is_settings_file(file) and "/" not in file.removeprefix(_NAMED_TEMPLATES)

    return [name for name in names if name.startswith(folder) and is_needed(name.removeprefix(folder))]
