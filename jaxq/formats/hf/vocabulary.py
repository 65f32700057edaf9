"""The tokenizer's files in a Hugging Face folder."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief, is_count
from jaxq.formats.checkpoint import Vocabulary
from jaxq.formats.files import read_fields, read_text, write_json


def parse_tokenizer(text: str, where: object) -> Tokenizer:
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise JaxqError(f"{where}: not a valid tokenizer: {brief(str(error))}") from None


def surround(tokenizer: Tokenizer, first: int | None, last: int | None) -> None:
    """Makes the tokenizer put these tokens around every text."""
    special = {name: id for name, id in (("first", first), ("last", last)) if id is not None}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ("first", "$A", "last") if piece == "$A" or piece in special],
        special_tokens=[
            {"id": name, "ids": [id], "tokens": [tokenizer.id_to_token(id) or ""]}
            for name, id in special.items()
        ],
    )


def read_vocabulary(folder: Path, config: Fields, rows: int) -> Vocabulary | None:
    if not (path := folder / "tokenizer.json").exists():
        return None
    tokenizer = parse_tokenizer(read_text(path), path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings, special_map, generation = (
        read_fields(folder / f"{name}.json", optional=True)
        for name in ("tokenizer_config", "special_tokens_map", "generation_config")
    )
    _add_declared_tokens(tokenizer, settings.child("added_tokens_decoder", {}))

    def token_ids(role: str) -> list[int]:
        named = [_named_token(tokenizer, source, f"{role}_token") for source in (settings, special_map)]
        listed = [id for source in (generation, config) for id in _listed_tokens(source, f"{role}_token_id")]
        return list(dict.fromkeys(id for id in named + listed if id is not None and id < rows))

    stops = token_ids("eos")
    bos, eos, pad = (next(iter(ids), None) for ids in (token_ids("bos"), stops, token_ids("pad")))
    # Of transformers' classes for these models, only Llama's lets the settings overrule tokenizer.json.
    if settings.text("tokenizer_class", "").startswith("Llama") and "add_bos_token" in settings:
        first, last = settings.flag("add_bos_token"), settings.flag("add_eos_token")
        surround(tokenizer, bos if first else None, eos if last else None)
    return Vocabulary(
        tokenizer_json=tokenizer.to_str(),
        chat_template=_chat_template(folder, settings),
        bos_token_id=bos,
        eos_token_id=eos,
        stop_token_ids=tuple(sorted(stops)),
        pad_token_id=pad,
    )


def _add_declared_tokens(tokenizer: Tokenizer, declared: Fields) -> None:
    """Some publishers list their newest tokens only in `tokenizer_config.json`."""
    for id in sorted(declared.values, key=lambda digits: (len(digits), digits)):
        entry = declared.child(id)
        if tokenizer.token_to_id(content := _utf8(entry, "content")) is None:
            options = {
                key: entry.flag(key) for key in ("single_word", "lstrip", "rstrip", "normalized", "special")
            }
            tokenizer.add_tokens([AddedToken(content, **options)])
            if str(tokenizer.token_to_id(content)) != id:
                raise entry.error(f"the token {brief(content)} cannot have this id in tokenizer.json")


def _named_token(tokenizer: Tokenizer, source: Fields, key: str) -> int | None:
    if isinstance(source.values.get(key), dict):
        source, key = source.child(key), "content"
    return tokenizer.token_to_id(_utf8(source, key)) if key in source else None


def _utf8(source: Fields, key: str) -> str:
    """JSON can hold half a surrogate pair, on which the tokenizers library fails."""
    return source.text(key).encode(errors="replace").decode()


def _listed_tokens(source: Fields, key: str) -> list[int]:
    """One id or several. Some configs write -1 for none."""
    value = source.values.get(key)
    return [id for id in ([value] if type(value) is int else source.items(key, int, [])) if is_count(id)]


def _chat_template(folder: Path, settings: Fields) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    if "chat_template" not in settings:
        settings = read_fields(folder / "chat_template.json", optional=True)
    if isinstance(settings.values.get("chat_template"), list):
        named = {entry.text("name"): entry.text("template") for entry in settings.children("chat_template")}
        return named.get("default")
    return settings.text("chat_template", None)


def write_vocabulary(vocabulary: Vocabulary, folder: Path, source: str) -> dict[str, Any]:
    """Gives the token ids that `config.json` repeats."""
    tokenizer = parse_tokenizer(vocabulary.tokenizer_json, source)
    ids = {"bos": vocabulary.bos_token_id, "eos": vocabulary.eos_token_id, "pad": vocabulary.pad_token_id}
    settings = {f"{role}_token": tokenizer.id_to_token(id) for role, id in ids.items() if id is not None}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": vocabulary.chat_template}
    token_ids = {f"{role}_token_id": id for role, id in ids.items()} | {
        "eos_token_id": vocabulary.stop_token_ids
    }
    (folder / "tokenizer.json").write_text(vocabulary.tokenizer_json, encoding="utf-8")
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "generation_config.json", token_ids)
    return token_ids
