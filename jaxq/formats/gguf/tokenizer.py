"""GGUF's byte-level BPE vocabulary, to and from `tokenizer.json`."""

import json
import warnings
from typing import Any

from tokenizers import Tokenizer

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import Vocabulary
from jaxq.formats.hf.vocabulary import parse_tokenizer, surround

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"

# Files name only some of their stop tokens. llama.cpp knows the rest by their text.
_STOP_TEXTS = {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}


def _byte_level(*, use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def _words(digits: str) -> list[dict[str, Any]]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _byte_level(use_regex=False)]


_PRE_TOKENIZERS = {
    "gpt-2": [_byte_level(use_regex=True)],
    "smollm": [{"type": "Digits", "individual_digits": True}, _byte_level(use_regex=True)],
    "qwen2": _words(r"\p{N}"),
    "llama-bpe": _words(r"\p{N}{1,3}"),
}
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}


def read_vocabulary(metadata: Fields) -> Vocabulary | None:
    if (model := metadata.text(_KEY + "model", "none")) in ("none", "no_vocab"):
        return None
    if model != "gpt2":
        raise metadata.error(
            f"the tokenizer model {brief(model)} is not supported, only 'gpt2' (byte-level BPE)"
        )
    pre = metadata.text(_KEY + "pre", "default")
    if (pre := _ALIASES.get(pre, pre)) not in _PRE_TOKENIZERS:
        raise metadata.error(
            f"the pre-tokenizer {brief(pre)} is not supported, only {', '.join(_PRE_TOKENIZERS)}"
        )
    tokens = metadata.items(_KEY + "tokens", str)
    types = metadata.items(_KEY + "token_type", int, [_NORMAL] * len(tokens))
    if len(types) != len(tokens) or len(set(tokens)) != len(tokens):
        raise metadata.error("corrupt vocabulary: each token should be listed once, with one type")
    ids = {
        role: metadata.count(f"{_KEY}{role}_token_id", None)
        for role in ("bos", "eos", "eot", "eom", "padding")
    }
    for role, id in ids.items():
        if id is not None and id >= len(tokens):
            raise metadata.error(f"{_KEY}{role}_token_id is {id}, but there are {len(tokens)} tokens")
    description = _tokenizer_json(tokens, types, metadata.items(_KEY + "merges", str), pre)
    tokenizer = parse_tokenizer(json.dumps(description), metadata.where)
    surround(
        tokenizer,
        ids["bos"] if metadata.flag(_KEY + "add_bos_token", pre == "llama-bpe") else None,
        ids["eos"] if metadata.flag(_KEY + "add_eos_token") else None,
    )
    stops = {ids["eos"], ids["eot"], ids["eom"], *map(tokenizer.token_to_id, _STOP_TEXTS)}
    return Vocabulary(
        tokenizer_json=tokenizer.to_str(),
        chat_template=metadata.text(_TEMPLATE, None),
        bos_token_id=ids["bos"],
        eos_token_id=ids["eos"],
        stop_token_ids=tuple(sorted(id for id in stops if id is not None)),
        pad_token_id=ids["padding"],
    )


def _tokenizer_json(tokens: list[str], types: list[int], merges: list[str], pre: str) -> dict[str, Any]:
    # Converters fill the vocabulary out to the embedding's rows, with tokens that have no text.
    used = len(tokens)
    while used and types[used - 1] == _UNUSED:
        used -= 1
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": tokens[id], "special": kind != _USER_DEFINED, **matching}
            for id, kind in enumerate(types)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _PRE_TOKENIZERS[pre]},
        "decoder": _byte_level(use_regex=True),
        "model": {
            "type": "BPE",
            "vocab": {token: id for id, token in enumerate(tokens[:used])},
            "merges": merges,
            "ignore_merges": pre == "llama-bpe",
        },
    }


def vocabulary_metadata(vocabulary: Vocabulary | None, rows: int, source: str) -> dict[str, Any]:
    """The `tokenizer.*` keys for an embedding of so many rows."""
    if vocabulary is None:
        return {_KEY + "model": "none"}
    tokenizer = parse_tokenizer(vocabulary.tokenizer_json, source)
    description = json.loads(tokenizer.to_str())
    pre = _pre_tokenizer_name(description, source)
    tokens = [tokenizer.id_to_token(id) or f"[PAD{id}]" for id in range(rows)]
    added = {
        token["id"]: _CONTROL if token["special"] else _USER_DEFINED for token in description["added_tokens"]
    }
    if max(added, default=0) >= rows:
        raise JaxqError(f"{source}: the tokenizer has token {max(added)}, but the embedding has {rows} rows")
    add_bos, add_eos = _added_ends(tokenizer, vocabulary, source)
    unnamed = [
        id
        for id in vocabulary.stop_token_ids
        if id != vocabulary.eos_token_id and tokens[id] not in _STOP_TEXTS
    ]
    if len(unnamed) > 2:
        warnings.warn(f"GGUF has no place for the stop tokens {unnamed[2:]}", JaxqWarning, stacklevel=2)
    values = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [
            added.get(id, _UNUSED if text == f"[PAD{id}]" else _NORMAL) for id, text in enumerate(tokens)
        ],
        "merges": [" ".join(pair) for pair in description["model"]["merges"]],
        "bos_token_id": vocabulary.bos_token_id,
        "eos_token_id": vocabulary.eos_token_id,
        "padding_token_id": vocabulary.pad_token_id,
        **dict(zip(("eot_token_id", "eom_token_id"), unnamed, strict=False)),
        "add_bos_token": add_bos,
        "add_eos_token": add_eos,
    }
    metadata = {_KEY + key: value for key, value in values.items()} | {_TEMPLATE: vocabulary.chat_template}
    return {key: value for key, value in metadata.items() if value is not None}


def _pre_tokenizer_name(description: dict[str, Any], source: str) -> str:
    pre_tokenizer = description["pre_tokenizer"] or {}
    # Offsets play no part in which tokens come out.
    steps = [
        step | {"trim_offsets": True} if "trim_offsets" in step else step
        for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    ]
    # Qwen's files ask for NFC. GGUF has no key for it, and llama.cpp's own converter leaves it out too.
    is_plain = description["normalizer"] in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
    for name, known in _PRE_TOKENIZERS.items():
        if steps == known and is_plain and description["model"]["type"] == "BPE":
            return name
    raise JaxqError(
        f"{source}: its tokenizer is none that jaxq can write as GGUF ({', '.join(_PRE_TOKENIZERS)}); "
        "use --format orbax or mlx"
    )


def _added_ends(tokenizer: Tokenizer, vocabulary: Vocabulary, source: str) -> tuple[bool, bool]:
    """Whether the post-processor adds BOS, and whether EOS."""
    text, whole = (tokenizer.encode("a", add_special_tokens=add).ids for add in (False, True))
    for first in (False, True):
        for last in (False, True):
            if whole == [vocabulary.bos_token_id] * first + text + [vocabulary.eos_token_id] * last:
                return first, last
    raise JaxqError(f"{source}: its tokenizer adds more than BOS and EOS, unlike GGUF's; use --format orbax")
