"""Texts to score or to learn from: a plain file, JSON, CSV, Parquet or a list. Only what is used is read."""

import collections
import csv
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.files import parse_json
from jaxq.text.chat.messages import parse_messages
from jaxq.text.prompts import Prompts
from jaxq.text.tokenizer.tokenizer import Tokenizer
from jaxq.training.data.parquet import is_parquet, parquet_rows
from jaxq.training.data.records import COLUMNS, ChatRecord, PreferenceRecord, Record, parse_record

if TYPE_CHECKING:
    from jaxq.text.chat.conversation import Conversation

# A file, or its items: texts, or rows as `parse_record` reads them.
Data = str | os.PathLike[str] | Sequence[Any]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r"""\s*(\[\s*)?\{\s*["']|\s*\[\s*"[^"\n]*"\s*,""")
_TABLE_SUFFIXES = (".csv", ".tsv")
_BINARY_SUFFIXES = (".arrow", ".xlsx", ".gz", ".zst", ".zip")

# In characters. Tokenizing takes over 100 bytes for each, so long texts go a block at a time.
_BLOCK = 2**16
_MARGIN = 256
# A text with no safe cut in so many characters is cut anyway, which may split one token.
_LONGEST_UNCUT = 2**18
_END_OF_WORD = re.compile(r"\w\W")


class TextReader(Protocol):
    """The side of a language model that turns text into tokens. It needs no weights."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def prompts(self) -> Prompts: ...


class Corpus:
    """Data that is read once, from its start. A file that is absent, empty or not text is refused at once."""

    def __init__(self, data: Data) -> None:
        self._listed: Sequence[Any] | None = None
        self._parquet: Iterator[tuple[str, Any]] | None = None
        self.file: str | None = None
        if isinstance(data, str | os.PathLike):
            self.name = self.file = str(data)
            if is_parquet(path := _existing(data)):
                self.is_plain_text, self._parquet = False, parquet_rows(path)
                return
            self._first_block, self.blocks = _open_text(path)
            # Rows are known by their content too, so that they are never learned as prose.
            suffix = Path(data).suffix.lower()
            is_json = suffix in _JSON_SUFFIXES or bool(_JSON_START.match(self._first_block))
            self._delimiter = None if is_json else _delimiter(self._first_block, suffix, self.name)
            self.is_plain_text = not is_json and not self._delimiter
        elif isinstance(data, Sequence):
            self.name, self.is_plain_text, self._listed = "the data", False, data
        else:
            raise JaxqError(f"data is {type(data).__name__}: give a file's path, or a list of texts")

    def items(self) -> Iterator[tuple[str, Any]]:
        """Each record, or each line of a plain file, after its place for errors to name."""
        if self._listed is not None:
            return ((f"data[{index}]", item) for index, item in enumerate(self._listed))
        if self._parquet:
            return self._parquet
        if self._delimiter:
            # A cell's first space is its own, unless the header too has one after the delimiter.
            is_spaced = f"{self._delimiter} " in self._first_block.strip().partition("\n")[0]
            return _table_rows(_lines(self.blocks), self._delimiter, is_spaced, self.name)
        if not self.is_plain_text and self._first_block.lstrip().startswith("["):
            array = parse_json("".join(self.blocks), self.name)
            return ((f"{self.name}, item {number}", item) for number, item in enumerate(array, 1))
        numbered = enumerate(_lines(self.blocks), 1)
        lines = ((f"{self.name}, line {number}", line) for number, line in numbered if line.strip())
        return lines if self.is_plain_text else ((where, parse_json(line, where)) for where, line in lines)

    def parsed(self, tokenizer: Tokenizer) -> Iterator[tuple[str, Record | PreferenceRecord]]:
        """Each of `items`, parsed, after its place. Blank texts are left out."""
        for where, item in self.items():
            with _naming(where):
                record = parse_record(item, tokenizer)
            if isinstance(record, ChatRecord | PreferenceRecord) or "".join(record).strip():
                yield where, record

    def records(self, tokenizer: Tokenizer) -> Iterator[tuple[str, Record]]:
        """As `parsed`, but a preference gives a record for each of its replies."""
        for where, record in self.parsed(tokenizer):
            yield from (
                (where, one) for one in (record if isinstance(record, PreferenceRecord) else [record])
            )

    def tokens(self, model: TextReader) -> Iterator[int]:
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

    def __init__(self, model: TextReader) -> None:
        self._model = model

    @cached_property
    def conversation(self) -> "Conversation":
        """Imported on first use, so that plain text needs no llguidance."""
        from jaxq.text.chat.conversation import Conversation

        # It only renders, which takes no engine.
        return Conversation(cast(Any, None), self._model.tokenizer, self._model.prompts)

    def encode(self, record: ChatRecord, where: str, opens_reply: bool = False) -> Iterator[int]:
        """The tokens come a block at a time, so a caller can stop early in a chat that is too long."""
        with _naming(where):
            text = self._render(record, opens_reply)
            if not opens_reply:
                self._require_whole_reply(record, text)
            yield from encode_blocks(self._model.prompts.template.encode, blocks_of(text))

    def _render(self, record: ChatRecord, opens_reply: bool = False) -> str:
        from jaxq.text.chat.conversation import Chat, Tool

        chat = Chat(
            messages=record.messages,
            tools=[Tool.parse(tool) for tool in record.tools],
            template_variables=record.variables,
            add_generation_prompt=opens_reply,
        )
        return self.conversation.render(chat).text

    def _require_whole_reply(self, record: ChatRecord, text: str) -> None:
        """Raises if the template drops the last reply's reasoning or calls: it renders alike without them."""
        *earlier, last = parse_messages(record.messages)
        if last["role"] != "assistant":
            return
        opening, closing = self.conversation.dialect.thought
        thought, _, answer = last["content"].rpartition(closing) if closing else ("", "", "")
        if thought and closing in self._model.tokenizer.control_ids:
            raise JaxqError(
                f"message {len(earlier)} holds {closing}, which a message can only spell in letters: give "
                "its reasoning as reasoning_content"
            )
        without = {}
        if last.get("reasoning_content"):
            without["reasoning"] = last | {"reasoning_content": None}
        elif thought.strip().removeprefix(opening.strip()).strip():
            without["reasoning"] = last | {"content": answer}
        if last.get("tool_calls"):
            without["tool calls"] = last | {"tool_calls": None}
        for part, reply in without.items():
            try:
                is_dropped = self._render(record._replace(messages=[*earlier, reply])) == text
            except JaxqError:  # The template cannot do without it.
                is_dropped = False
            if is_dropped:
                raise JaxqError(
                    f"this model's chat template leaves out the {part} of message {len(earlier)}, which "
                    "would not be learned: remove that part, or give the chat already rendered, as text"
                )


@contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except JaxqError as error:
        raise JaxqError(f"{where}: {error}") from None
    except RecursionError:
        raise JaxqError(f"{where}: it is nested too deeply") from None


def text_tokens(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[int]:
    """A control token's name gives that token. Nothing is added."""
    return encode_blocks(partial(tokenizer.encode, add_special_tokens=False), blocks)


def document_tokens(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[int]:
    """A text's tokens, and then EOS, unless nothing but space follows an end token of its own."""
    last: collections.deque[int] = collections.deque(maxlen=_MARGIN)
    for id in text_tokens(tokenizer, blocks):
        last.append(id)
        yield id
    ending = next(
        (id for id in reversed(last) if id in tokenizer.stop_ids or tokenizer.decode([id]).strip()), None
    )
    if ending not in tokenizer.stop_ids and tokenizer.vocabulary.eos_token_id is not None:
        yield tokenizer.vocabulary.eos_token_id


def with_one_bos(tokenizer: Tokenizer, ids: Iterable[int]) -> Iterator[int]:
    """`ids` after BOS if the model wants one, in place of any that they start with."""
    bos = [id for id in tokenizer.encode("")[:1] if id == tokenizer.vocabulary.bos_token_id]
    return itertools.chain(bos, itertools.dropwhile(bos.__contains__, ids))


def blocks_of(text: str) -> Iterator[str]:
    return (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK))


def encode_blocks(encode: Callable[[str], list[int]], blocks: Iterable[str]) -> Iterator[int]:
    """What `encode` gives for the blocks joined, with about one block in memory.

    The text is cut only where the tokens before the cut do not depend on what follows. The next part is
    encoded after a margin of the last, so that it is not taken for the start of a text.
    """
    margin, text = "", ""

    def after_margin(part: str) -> list[int]:
        return encode(margin + part)[len(encode(margin)) if margin else 0 :]

    for block in blocks:
        if len(text) >= _BLOCK and (cut := _safe_cut(encode, text)):
            yield from after_margin(text[:cut])
            margin, text = text[cut - _MARGIN : cut], text[cut:]
        elif len(text) >= _LONGEST_UNCUT:
            yield from after_margin(text)
            margin, text = "\n.", ""  # Unlike the text's own end, this joins with nothing that follows.
        text += block
    yield from after_margin(text)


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


def _existing(file: str | os.PathLike[str]) -> Path:
    path = os.path.expanduser(file)  # noqa: PTH111  Path's own methods raise on text too long to be a name.
    if not os.path.exists(path) or os.path.isdir(path):  # noqa: PTH110, PTH112
        raise JaxqError(f"data {str(file)[:200]!r} is not a file: give a file's path, or a list of texts")
    return Path(path)


def _open_text(path: Path) -> tuple[str, Iterator[str]]:
    """The first block that is not blank, and all the blocks."""
    if path.suffix.lower() in _BINARY_SUFFIXES:
        raise JaxqError(f"{path} is not text: unpack it, or export its rows as JSON Lines")
    blocks, seen = _read_blocks(path), []
    for block in blocks:
        seen.append(block)
        if "\0" in block[:_MARGIN]:
            raise JaxqError(f"{path} is not UTF-8 text (it holds a NUL character): save it as UTF-8")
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


def _delimiter(start: str, suffix: str, name: str) -> str | None:
    """The delimiter of a table whose first line names its columns, or None for prose."""
    header = start.strip().partition("\n")[0].lower()
    cells = {one: [cell.strip(' "') for cell in header.split(one)] for one in "\t,;|"}
    delimiter = max(
        cells, key=lambda one: (len(COLUMNS.intersection(cells[one])), len(cells[one]), one == ",")
    )
    is_named, are_words = COLUMNS.intersection(cells[delimiter]), " " not in "".join(cells[delimiter])
    if suffix in _TABLE_SUFFIXES and not is_named:
        raise JaxqError(
            f"{name} starts with {header[:80]!r}: its first line must name the columns, such as text, or "
            "prompt and completion"
        )
    is_table = suffix in _TABLE_SUFFIXES or (is_named and are_words and len(cells[delimiter]) > 1)
    return ("\t" if suffix == ".tsv" and len(cells[delimiter]) == 1 else delimiter) if is_table else None


def _table_rows(
    lines: Iterable[str], delimiter: str, is_spaced: bool, name: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row after its place, without its empty cells."""
    reader = csv.reader(
        (line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    rows = (cells for cells in reader if "".join(cells).strip())
    try:
        columns = [cell.strip(' "').lower() for cell in next(rows)]
        if repeated := [one for one, count in collections.Counter(columns).items() if one and count > 1]:
            raise JaxqError(f"{name} has two columns named {repeated[0]!r}: rename one")
        for cells in rows:
            where = f"{name}, line {reader.line_num}"
            if len(cells) < len(columns) or any(cells[len(columns) :]):
                raise JaxqError(
                    f"{where} has {len(cells)} cells for {len(columns)} columns: put double quotes around a "
                    f"cell that holds {delimiter!r} or a line break"
                )
            yield where, {column: cell for column, cell in zip(columns, cells, strict=False) if cell}
    except csv.Error as error:
        raise JaxqError(f"{name}, line {reader.line_num}: {error}; save the rows as JSON Lines") from None


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for block in blocks:
        *ends, rest = block.split("\n")
        for end in ends:
            yield "".join([*unfinished, end])
            unfinished = []
        unfinished.append(rest)
    yield "".join(unfinished)
