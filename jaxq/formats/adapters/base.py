"""What an adapter's files say of its base: the name, the tokenizer and the chat template."""

import dataclasses
import json
import re
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.fields import Fields, brief
from jaxq.formats.about import public_name
from jaxq.formats.adapters.lora import StoredLoRA
from jaxq.formats.checkpoint import Checkpoint, Vocabulary
from jaxq.formats.files import read_fields
from jaxq.formats.hub.names import name_of
from jaxq.formats.tokenizers.hf import read_vocabulary
from jaxq.formats.tokenizers.tokenizer_json import parse_tokenizer

# The words of a name that say how a model is stored, and not which model it is.
_STORAGE = re.compile(
    r"\b(gguf|holo|safetensors|orbax|mlx|hf|bnb|unsloth|awq|gptq|ud|dynamic|\d+ of \d+|\d ?bit|w\da\d+"
    r"|(int|(b|n|mx|nv)?fp?)\d+|[it]?q\d( (\d|k|nl|x*[sml]))*)\b"
)
_TOKENIZER_FILE = re.compile(r"token|vocab|tekken|chat_template|generation_config")
# Converters respell a few tokens, such as runs of spaces. Another model's tokenizer differs in most.
_MOST_RESPELLED = 0.01


class StoredAdapter(NamedTuple):
    """`vocabulary` is the one to use with it, and `trained_on` is the base that its files name."""

    updates: dict[str, StoredLoRA]
    vocabulary: Vocabulary | None
    trained_on: str | None


def warn_of_another_base(named: str | None, base: Checkpoint, file: Path) -> None:
    """Warns, and does not refuse: a copy may be renamed, and adapters do move between related models."""
    if not named or not (theirs := _model_words(name_of(named))):
        return
    ours = filter(None, map(_model_words, [public_name(base.path), base.about.get("name", "")]))
    # Some names begin with the publisher's.
    if not any(own.endswith(theirs) or theirs.endswith(own) for own in ours):
        warnings.warn(
            f"{file} was trained on {brief(named)}, but the model is {brief(public_name(base.path))}: "
            "unless they have the same weights, give that one as the model",
            JaxqWarning,
            stacklevel=2,
        )


def adapted_vocabulary(folder: Path, base: Checkpoint) -> Vocabulary | None:
    """The base's vocabulary, with whatever the tokenizer's files in an adapter's folder say in its place."""
    usual = base.vocabulary
    if not tokenizer_files_in(folder):
        return usual
    read = partial(read_vocabulary, folder, Fields({}, str(folder)), base.config.vocab_size)
    own = read()
    if usual and not (own and own.tokenizer_json):
        own = read(usual.tokenizer_json)
    if not (own and own.tokenizer_json):
        return usual
    _require_same_tokens(own, base, folder)
    if usual is None or not usual.tokenizer_json:
        return own
    stated = {name: value for name, value in vars(own).items() if value not in (None, "", (), {})}
    stated["stop_token_ids"] = tuple(sorted({*usual.stop_token_ids, *own.stop_token_ids}))
    if json.loads(own.tokenizer_json) == json.loads(usual.tokenizer_json):
        del stated["tokenizer_json"]
    return with_templates(dataclasses.replace(usual, **stated), own if own.chat_template else usual)


def tokenizer_files_in(folder: Path) -> list[Path]:
    """Those that hold a tokenizer, chat templates or sampling settings."""
    return [file for file in folder.iterdir() if _TOKENIZER_FILE.search(file.name)]


def with_templates(vocabulary: Vocabulary, source: Vocabulary) -> Vocabulary:
    """Takes all chat templates from `source`: one model's for tools would not fit another's for chat."""
    return dataclasses.replace(
        vocabulary,
        chat_template=source.chat_template,
        named_chat_templates=source.named_chat_templates,
        chat_needs_bos=source.chat_needs_bos,
    )


def _require_same_tokens(own: Vocabulary, base: Checkpoint, folder: Path) -> None:
    """An adapter may rename tokens and use spare rows of the embedding, but it cannot add rows."""
    ids = parse_tokenizer(own.tokenizer_json, folder).get_vocab()
    usual = base.vocabulary and base.vocabulary.tokenizer_json
    known = parse_tokenizer(usual, base.path).get_vocab() if usual else {}
    new = {token: id for token, id in ids.items() if known.get(token) != id}
    if sum(id < len(known) for id in new.values()) > _MOST_RESPELLED * len(ids) + 1:
        raise JaxqError(f"{folder}: its tokenizer is not the model's: the adapter is for another base")
    for token, id in read_fields(folder / "added_tokens.json", optional=True).values.items():
        if ids.get(token) != id and token not in _never_in_text(folder):
            raise JaxqError(
                f"{folder}: added_tokens.json gives {brief(token)} the id {brief(id)}, but the tokenizer "
                "does not: put the tokenizer.json that it was trained with beside it"
            )
    for token, id in new.items():
        if id >= base.config.vocab_size and token not in _never_in_text(folder):
            raise JaxqError(
                f"{folder}: its tokenizer adds {brief(token)}, for which the model has no embedding: "
                "merge the adapter with PEFT, and give the result as the model"
            )


def _never_in_text(folder: Path) -> list[object]:
    """The padding and image tokens. A tokenizer may have them although the embedding has no row for them."""
    settings = read_fields(folder / "tokenizer_config.json", optional=True).values
    tokens = [settings.get(key) for key in ("pad_token", "image_token")]
    return [token.get("content") if isinstance(token, dict) else token for token in tokens]


def _model_words(name: str) -> str:
    last = re.split(r"[/\\]", name.rstrip("/\\"))[-1]
    return _STORAGE.sub("", re.sub(r"[\W_]+", " ", last.lower())).replace(" ", "")
