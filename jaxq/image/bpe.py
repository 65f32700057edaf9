"""CLIP's and Qwen's tokenizers. Their repositories may have only `vocab.json` and `merges.txt`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.files import read_fields, read_json, read_text

CLIP_START, CLIP_END = "<|startoftext|>", "<|endoftext|>"

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_CLIP_WORDS = _CONTRACTIONS + r"|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_QWEN_WORDS = (
    f"(?i:{_CONTRACTIONS})"
    + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer(folder: Path, build: Callable[[Path], Tokenizer]) -> str:
    """The folder's `tokenizer.json`, or else its equal."""
    whole = folder / "tokenizer.json"
    return read_text(whole) if whole.exists() else build(folder).to_str()


def clip_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = _bpe(folder, end_of_word_suffix="</w>", unk_token=CLIP_END)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(_CLIP_WORDS), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    return tokenizer


def qwen_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = _bpe(folder)
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    declared = read_fields(folder / "tokenizer_config.json").child("added_tokens_decoder", {})
    for id in sorted(declared.values, key=lambda digits: (len(digits), digits)):
        entry = declared.child(id)
        tokenizer.add_tokens(
            [AddedToken(entry.text("content"), special=entry.flag("special"), normalized=False)]
        )
        if str(tokenizer.token_to_id(entry.text("content"))) != id:
            raise entry.error("this id does not follow on from vocab.json; download the tokenizer again")
    return tokenizer


def _bpe(folder: Path, **options: str) -> Tokenizer:
    vocabulary, lines = read_json(folder / "vocab.json"), read_text(folder / "merges.txt").split("\n")
    merges: list[Any] = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    try:
        return Tokenizer(models.BPE(vocabulary, merges, **options))
    except Exception as error:  # The library raises nothing narrower.
        raise JaxqError(f"{folder}: vocab.json and merges.txt do not agree: {brief(str(error))}") from None
