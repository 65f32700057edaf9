"""Texts to score or to learn from: a plain file, JSON Lines or a list. Only as much is read as is used."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.files import parse_json
from jaxq.text.model import LanguageModel
from jaxq.text.records import ChatRecord, TextRecord, parse_record
from jaxq.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxq.text.conversation import Conversation

# A file, or its items: texts, or rows as `parse_record` reads them.
Data = str | os.PathLike[str] | Sequence[Any]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

# In characters. Tokenizing takes over 100 bytes for each, so long texts go a block at a time.
_BLOCK = 2**16
_MARGIN = 256
_END_OF_WORD = re.compile(r"\w\W")


class Corpus:
    """Data that is read once, from its start. A file that is absent, empty or not text is refused at once."""

    def __init__(self, data: Data) -> None:
        self._listed: Sequence[Any] | None = None
        if isinstance(data, str | os.PathLike):
            self.name = str(data)
            self.is_plain_text = Path(data).suffix.lower() not in _JSON_SUFFIXES
            self._first_block, self.blocks = _open_text(data)
        elif isinstance(data, Sequence):
            self.name, self.is_plain_text, self._listed = "the data", False, data
        else:
            raise JaxqError(f"data is {type(data).__name__}: give a file's path, or a list of texts")

    def items(self) -> Iterator[tuple[str, Any]]:
        """Each record, or each line of a plain file, after its place for errors to name."""
        if self._listed is not None:
            return ((f"data[{index}]", item) for index, item in enumerate(self._listed))
        if not self.is_plain_text and self._first_block.lstrip().startswith("["):
            array = parse_json("".join(self.blocks), self.name)
            return ((f"{self.name}, item {number}", item) for number, item in enumerate(array, 1))
        numbered = enumerate(_lines(self.blocks), 1)
        lines = ((f"{self.name}, line {number}", line) for number, line in numbered if line.strip())
        return lines if self.is_plain_text else ((where, parse_json(line, where)) for where, line in lines)

    def records(self, tokenizer: Tokenizer) -> Iterator[tuple[str, TextRecord | ChatRecord]]:
        """Each of `items`, parsed, after its place. Blank texts are left out."""
        for where, item in self.items():
            record = parse_record(item, where, has_chat_template=bool(tokenizer.vocabulary.chat_template))
            if isinstance(record, ChatRecord) or "".join(record).strip():
                yield where, record

    def tokens(self, model: LanguageModel) -> Iterator[int]:
        """The documents end to end: a text and then EOS, or a conversation as the model's template has it."""
        tokenizer, chats = model.tokenizer, ChatEncoder(model)
        if self.is_plain_text:
            yield from document_tokens(tokenizer, self.blocks)
            return
        for where, record in self.records(tokenizer):
            if isinstance(record, ChatRecord):
                yield from chats.encode(record, where)
            else:
                yield from document_tokens(tokenizer, blocks_of(record.prompt + record.text))


class ChatEncoder:
    """Gives a chat the tokens that it would have in the server."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    @functools.cached_property
    def conversation(self) -> "Conversation":
        """Imported on first use, so that plain text needs no llguidance."""
        from jaxq.text.conversation import Conversation

        return Conversation(self._model.engine, self._model.tokenizer, self._model.prompts)

    def encode(self, record: ChatRecord, where: str, opens_reply: bool = False) -> list[int]:
        from jaxq.text.conversation import Chat, Tool

        try:
            tools = [Tool.parse(tool) for tool in record.tools]
            chat = Chat(messages=record.messages, tools=tools, add_generation_prompt=opens_reply)
            return self._model.prompts.template.encode(self.conversation.render(chat).text)
        except JaxqError as error:
            raise JaxqError(f"{where}: {error}") from None


def document_tokens(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[int]:
    """A text's tokens, and then EOS."""
    yield from encode_blocks(tokenizer.encode_literally, blocks)
    if tokenizer.vocabulary.eos_token_id is not None:
        yield tokenizer.vocabulary.eos_token_id


def blocks_of(text: str) -> Iterator[str]:
    return (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK))


def encode_blocks(encode: Callable[[str], list[int]], blocks: Iterable[str]) -> Iterator[int]:
    """What `encode` gives for the blocks joined, with about one block in memory.

    The text is cut only where the tokens before the cut do not depend on what follows. The next part is
    encoded after a margin of the last, so that it is not taken for the start of a text.
    """
    margin, text = "", ""
    for block in blocks:
        if len(text) >= _BLOCK and (cut := _safe_cut(encode, text)):
            yield from encode(margin + text[:cut])[len(encode(margin)) :]
            margin, text = text[cut - _MARGIN : cut], text[cut:]
        text += block
    yield from encode(margin + text)[len(encode(margin)) :]


def _safe_cut(encode: Callable[[str], list[int]], text: str) -> int | None:
    for word_end in itertools.islice(
        _END_OF_WORD.finditer(text, len(text) - _BLOCK // 8, len(text) - _MARGIN), 32
    ):
        cut = word_end.start() + 1
        before = encode(text[cut - _MARGIN : cut])
        if encode(text[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before:
            return cut
    return None


def as_chunks(ids: np.ndarray, context: int, tokenizer: Tokenizer) -> np.ndarray:
    """`[chunks, context]`, without the remainder. Each chunk starts with BOS if the model wants one."""
    chunks, start = ids[: len(ids) - len(ids) % context].reshape(-1, context), tokenizer.encode("")[:1]
    chunks[:, : len(start)] = start
    return chunks


def _open_text(file: str | os.PathLike[str]) -> tuple[str, Iterator[str]]:
    """The first block that is not blank, and all the blocks."""
    path = os.path.expanduser(file)  # noqa: PTH111  Path's own methods raise on text too long to be a name.
    if not os.path.exists(path) or os.path.isdir(path):  # noqa: PTH110, PTH112
        raise JaxqError(f"data {str(file)[:200]!r} is not a file: give a file's path, or a list of texts")
    blocks, seen = _read_blocks(Path(path)), []
    for block in blocks:
        seen.append(block)
        if block.strip():
            return block, itertools.chain(seen, blocks)
    raise JaxqError(f"{path} is empty: give a file with some text")


def _read_blocks(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(_BLOCK):
                yield block
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise JaxqError(f"{path} is not UTF-8 text (at {near!r}): save it as UTF-8") from None


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for block in blocks:
        *ends, rest = block.split("\n")
        for end in ends:
            yield "".join([*unfinished, end])
            unfinished = []
        unfinished.append(rest)
    yield "".join(unfinished)
