"""Text to token ids, and ids to bytes."""

import functools
import re
from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Vocabulary
from jaxq.text.reply import MARKERS

# Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._tokenizer = _parse(vocabulary.tokenizer_json)
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_ids = {token.content: i for i, token in added.items()}
        self.control_ids = {token.content: i for i, token in added.items() if token.special}
        self._added = {i: token.content.encode() for i, token in added.items()}
        self._silent = frozenset(i for name, i in self.control_ids.items() if name not in MARKERS)
        self.size = self._tokenizer.get_vocab_size()
        self._byte_level = isinstance(self._tokenizer.decoder, decoders.ByteLevel)
        stops = (*vocabulary.stop_token_ids, vocabulary.eos_token_id)
        self.stop_ids = frozenset(token for token in stops if token is not None)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, after BOS if the model wants one. A control token's name gives that token."""
        return _encode(self._tokenizer, text, add_special_tokens)

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode([int(i) for i in ids], skip_special_tokens=False)

    def encode_literally(self, text: str) -> list[int]:
        """The ids of `text`, in which the names of control tokens are ordinary characters."""
        return _encode(self._literal_tokenizer, text, add_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        """A token's part of the text. It may end inside a character; a row of padding has none."""
        if token in self._added:
            return self._added[token]
        piece = self._tokenizer.id_to_token(token) or ""
        if self._byte_level:
            return b"".join(
                bytes([_BYTE_OF_CHARACTER[c]]) if c in _BYTE_OF_CHARACTER else c.encode() for c in piece
            )
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def is_silent(self, token: int) -> bool:
        """Control tokens stay out of a reply's text, but for those that give it its parts."""
        return token in self._silent

    @functools.cached_property
    def longest_token(self) -> int:
        """In characters: a bound on a text's tokens that needs no tokenizing."""
        return max(map(len, self._tokenizer.get_vocab()))

    @functools.cached_property
    def _literal_tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = _parse(self.vocabulary.tokenizer_json)
        tokenizer.encode_special_tokens = True
        return tokenizer


def byte_vocabulary() -> Vocabulary:
    """One token a byte, for models with random weights or no tokenizer of their own."""
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab=_BYTE_OF_CHARACTER, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    return Vocabulary(tokenizer_json=tokenizer.to_str(), chat_template=template)


def _parse(tokenizer_json: str) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # The library raises nothing narrower.
        raise JaxqError(f"the checkpoint's tokenizer cannot be read: {error}") from error
    # A file may carry the settings of the run that saved it, which would cut prompts silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise JaxqError(f"the text is not valid Unicode at character {error.start}") from error
    # Unlike `encode`, the batch form releases the GIL.
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
