"""The tokenizer's files in a Hugging Face folder."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief, is_count
from jaxq.formats import publisher_sampling
from jaxq.formats.checkpoint import Vocabulary
from jaxq.formats.files import read_fields, read_text, write_json
from jaxq.formats.tokenizers.hf_slow import declared_tokens, from_other_files, token_text
from jaxq.formats.tokenizers.tokenizer_json import checked_json, parse_tokenizer, post_processor

# For a folder that has neither `tokenizer.json` nor a setting that names these tokens.
_USUAL_NAMES = {"bos": ("<bos>", "<s>"), "eos": ("<|endoftext|>", "<eos>", "</s>"), "pad": ("<pad>",)}
# jaxq's own key in `tokenizer_config.json`, for what a GGUF says and transformers has no name for.
_INFILL_KEY = "infill_token_ids"
_NAMED_TEMPLATES = "additional_chat_templates"


def read_vocabulary(folder: Path, config: Fields, rows: int, otherwise: str = "") -> Vocabulary | None:
    """None if the folder has none of its files. If jaxq cannot use its tokenizer, the result says why.

    `otherwise` is the text of a `tokenizer.json`, for a folder that has none.
    """
    settings, special_map, generation = (
        read_fields(folder / f"{name}.json", optional=True)
        for name in ("tokenizer_config", "special_tokens_map", "generation_config")
    )
    suppressed = {id for id in _listed_tokens(generation, "suppress_tokens") if id < rows}
    templates = _chat_templates(folder, settings)
    without_tokenizer = Vocabulary(
        tokenizer_json="",
        chat_template=templates.pop("default", None),
        named_chat_templates=templates,
        suppress_token_ids=tuple(sorted(suppressed)),
        sampling=publisher_sampling.from_generation_config(generation),
    )
    path = folder / "tokenizer.json"
    if is_published := path.exists() or bool(otherwise):
        text = _completed(read_text(path) if path.exists() else otherwise, settings, path)
    else:
        try:
            text = from_other_files(folder, settings, config) or ""
        except JaxqError as error:
            return replace(without_tokenizer, why_no_tokenizer=f"it has no tokenizer.json, and {error}")
        if not text:
            return None if without_tokenizer.is_empty else without_tokenizer
    tokenizer = parse_tokenizer(text, path)
    configs = (generation, config, config.child("text_config", {}))

    def token_ids(role: str) -> list[int]:
        named = [_named_token(tokenizer, source, f"{role}_token") for source in (settings, special_map)]
        listed = [id for source in configs for id in _listed_tokens(source, f"{role}_token_id")]
        ids = [id for id in named + listed if id is not None]
        if not ids and not is_published:
            ids = [id for name in _USUAL_NAMES[role] if (id := tokenizer.token_to_id(name)) is not None][:1]
        return list(dict.fromkeys(id for id in ids if id < rows))

    stops, infill = token_ids("eos"), _listed_tokens(settings, _INFILL_KEY)
    bos, eos, pad = (next(iter(ids), None) for ids in (token_ids("bos"), stops, token_ids("pad")))
    # Of transformers' classes for these models, only Llama's lets the settings overrule tokenizer.json.
    if "add_bos_token" in settings and (
        not is_published or settings.text("tokenizer_class", "").startswith("Llama")
    ):
        first = bos if settings.flag("add_bos_token") else None
        last = eos if settings.flag("add_eos_token") else None
        text = _surrounding(text, first, last, path)
    return replace(
        without_tokenizer,
        tokenizer_json=text,
        bos_token_id=bos,
        eos_token_id=eos,
        stop_token_ids=tuple(sorted(stops)),
        pad_token_id=pad,
        infill_token_ids=tuple(infill) if len(infill) == 3 and max(infill) < rows else (),
    )


def _completed(text: str, settings: Fields, path: Path) -> str:
    """A `tokenizer.json` with the tokens that only the settings list, and no cutting or padding."""
    published = parse_tokenizer(text, path)
    absent = [token for token in declared_tokens(settings) if published.token_to_id(token["content"]) is None]
    if not (absent or published.truncation or published.padding):
        return text
    tokenizer = Tokenizer.from_str(text)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    for token in absent:
        id = token.pop("id")
        tokenizer.add_tokens([AddedToken(**token)])
        if tokenizer.token_to_id(token["content"]) != id:
            raise settings.error(
                f"the token {brief(token['content'])} cannot have the id {id} in tokenizer.json"
            )
    return tokenizer.to_str()


def _surrounding(text: str, first: int | None, last: int | None, path: Path) -> str:
    """A `tokenizer.json` that puts just these tokens around every text."""
    tokenizer = parse_tokenizer(text, path)
    bare = tokenizer.encode("a", add_special_tokens=False).ids
    if tokenizer.encode("a").ids == [id for id in (first, *bare, last) if id is not None]:
        return text
    ends = [None if id is None else (id, tokenizer.id_to_token(id) or "") for id in (first, last)]
    return checked_json(json.loads(text) | {"post_processor": post_processor(*ends)}, path)


def _named_token(tokenizer: Tokenizer, source: Fields, key: str) -> int | None:
    if isinstance(source.values.get(key), dict):
        source, key = source.child(key), "content"
    return tokenizer.token_to_id(token_text(source, key)) if key in source else None


def _listed_tokens(source: Fields, key: str) -> list[int]:
    """One id or several. Some configs write -1 for none."""
    value = source.values.get(key)
    return [id for id in ([value] if type(value) is int else source.items(key, int, [])) if is_count(id)]


def _chat_templates(folder: Path, settings: Fields) -> dict[str, str]:
    """Reads the chat templates, by name. As in transformers, a template's own file overrules the settings."""
    paths = {path.stem: path for path in sorted(folder.glob(f"{_NAMED_TEMPLATES}/*.jinja"))}
    if (path := folder / "chat_template.jinja").exists():
        paths["default"] = path
    files = {name: read_text(path) for name, path in paths.items()}
    if "default" in files:
        return files
    if "chat_template" not in settings:
        settings = read_fields(folder / "chat_template.json", optional=True)
    if isinstance(listed := settings.values.get("chat_template"), list):
        entries = settings.children("chat_template")
        return {entry.text("name"): entry.text("template") for entry in entries} | files
    if isinstance(listed, dict):
        return {name: settings.child("chat_template").text(name) for name in listed} | files
    return files if listed is None else {"default": settings.text("chat_template")} | files


def _template_setting(vocabulary: Vocabulary, bos: str | None) -> str | list[dict[str, str]] | None:
    """The `chat_template` to write. Where a chat needs BOS, it goes into the template: no setting says so."""

    def with_bos(text: str) -> str:
        lacks_bos = vocabulary.chat_needs_bos and bos and "bos_token" not in text and bos not in text
        return "{{ bos_token }}" + text if lacks_bos else text

    default = vocabulary.chat_template
    if not vocabulary.named_chat_templates:
        return default and with_bos(default)
    named = {"default": default, **vocabulary.named_chat_templates}
    return [{"name": name, "template": with_bos(text)} for name, text in named.items() if text]


def write_template_files(folder: Path) -> None:
    """After `write_vocabulary`. transformers' processors look for templates only in files of their own."""
    listed = read_fields(folder / "tokenizer_config.json", optional=True).values.get("chat_template") or []
    for entry in [{"name": "default", "template": listed}] if isinstance(listed, str) else listed:
        name = re.sub(r"[^\w-]", "_", entry["name"])[:100]
        path = folder / ("chat_template.jinja" if name == "default" else f"{_NAMED_TEMPLATES}/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(entry["template"].encode(errors="replace"))


def write_vocabulary(
    vocabulary: Vocabulary, folder: Path, source: str, more_settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Writes the tokenizer's files, and returns the token ids that `config.json` repeats."""
    generation = publisher_sampling.to_generation_config(vocabulary.sampling)
    if vocabulary.suppress_token_ids:
        generation["suppress_tokens"] = vocabulary.suppress_token_ids
    if not vocabulary.tokenizer_json:
        write_json(folder / "generation_config.json", generation)
        if template := _template_setting(vocabulary, None):
            write_json(folder / "tokenizer_config.json", {"chat_template": template})
        return {}
    tokenizer = parse_tokenizer(vocabulary.tokenizer_json, source)
    ids = {"bos": vocabulary.bos_token_id, "eos": vocabulary.eos_token_id, "pad": vocabulary.pad_token_id}
    settings: dict[str, Any] = {
        f"{role}_token": tokenizer.id_to_token(id) for role, id in ids.items() if id is not None
    }
    template = _template_setting(vocabulary, settings.get("bos_token"))
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": template,
        **(more_settings or {}),
    }
    if vocabulary.infill_token_ids:
        settings[_INFILL_KEY] = vocabulary.infill_token_ids
    token_ids = {f"{role}_token_id": id for role, id in ids.items()} | {
        "eos_token_id": vocabulary.stop_token_ids
    }
    (folder / "tokenizer.json").write_text(vocabulary.tokenizer_json, encoding="utf-8")
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "generation_config.json", token_ids | generation)
    return token_ids
