"""A dataset's rows as tokens, each with whether it is to be learned."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.text.chat.messages import parse_messages
from jaxq.text.model import LanguageModel
from jaxq.text.tokenizer.tokenizer import Tokenizer
from jaxq.training.data.corpus import (
    ChatEncoder,
    Corpus,
    blocks_of,
    document_tokens,
    text_tokens,
    with_one_bos,
)
from jaxq.training.data.records import (
    ChatRecord,
    PreferenceRecord,
    Record,
    TextRecord,
    is_rendered,
    shared_length,
)

# In tokens. Prose loses nothing by being divided, and a row's memory grows with its length.
_LONGEST_WHOLE_TEXT, _PIECE = 8192, 2048


class Row(NamedTuple):
    ids: np.ndarray
    is_learned: np.ndarray

    @classmethod
    def of(cls, ids: Sequence[int] | np.ndarray, spans: list[tuple[int, int]]) -> "Row":
        """Learns the tokens in `spans`, and cuts the row after them. The first token cannot be learned."""
        is_learned = np.zeros(max(end for _, end in spans), bool)
        for start, end in spans:
            is_learned[max(start, 1) : end] = True
        return cls(np.array(ids[: len(is_learned)], np.int32), is_learned)

    @property
    def rows(self) -> tuple["Row", ...]:
        return (self,)

    @property
    def terms(self) -> int:
        """How many it adds to the loss."""
        return int(self.is_learned.sum())


class Preference(NamedTuple):
    chosen: Row
    rejected: Row

    @property
    def rows(self) -> tuple[Row, ...]:
        return self

    @property
    def terms(self) -> int:
        return 1


# What a batch counts as one.
Sample = Row | Preference


class Dataset(NamedTuple):
    """Each record's samples, which are held out together, and the counts of those longer than the context."""

    records: list[Sequence[Sample]]
    left_out: int
    divided: int


def read_dataset(model: LanguageModel, corpus: Corpus, context: int | None = None) -> Dataset:
    """A chat or a pair is never cut, since a part would teach something else. Long prose is divided.

    With no `context`, a row may be as long as the model holds.
    """
    tokenizer, chats, longest = model.tokenizer, ChatEncoder(model), context or model.context
    piece = context or min(longest, _PIECE)
    if corpus.is_plain_text:
        return Dataset([[row] for row in _text_rows(tokenizer, corpus.blocks, piece, piece)], 0, 0)

    def whole_rows(record: Record, where: str) -> list[Row]:
        if isinstance(record, ChatRecord):
            return _chat_rows(chats, record, where, longest)
        return _whole_rows(tokenizer, record, longest)

    records: list[Sequence[Sample]] = []
    too_long, divided, first_places = [], 0, dict[bool, str]()
    for where, record in corpus.parsed(tokenizer):
        first_places.setdefault(isinstance(record, PreferenceRecord), where)
        if len(first_places) > 1:
            raise JaxqError(
                f"{first_places[True]} has chosen and rejected, and {first_places[False]} does not: learn "
                "the plain rows first, and then the preferences with --adapter"
            )
        rows: Sequence[Sample]
        if isinstance(record, PreferenceRecord):
            rows = _preference(*(whole_rows(reply, where) for reply in record), where=where)
        elif isinstance(record, ChatRecord) or record.prompt or is_rendered(record.text, tokenizer):
            rows = whole_rows(record, where)
        else:
            whole = context or min(longest, _LONGEST_WHOLE_TEXT)
            rows = list(_text_rows(tokenizer, blocks_of(record.text), whole, piece))
            divided += len(rows) > 1
        if rows:
            records.append(rows)
        else:
            too_long.append(where)
    if too_long:
        _report_long_rows(too_long, len(records), longest, is_asked_for=context is not None)
    return Dataset(records, len(too_long), divided)


def _preference(chosen: list[Row], rejected: list[Row], *, where: str) -> list[Preference]:
    """None if either reply is too long."""
    if len(chosen) > 1 or len(rejected) > 1:
        raise JaxqError(
            f"{where} has a reply of several turns, and this model's template rewrites past turns: give one "
            "message as chosen, and one as rejected"
        )
    if not all(row.terms for row in chosen + rejected):
        raise JaxqError(f"{where} has a reply with no tokens: give some text as chosen and as rejected")
    return list(map(Preference, chosen, rejected))


def _report_long_rows(places: list[str], others: int, context: int, is_asked_for: bool) -> None:
    """Only a context that was asked for leaves rows out, and never most of them."""
    fact = (
        f"{len(places)} of {len(places) + others} rows are longer than the context of {context} tokens, "
        f"the first at {places[0]}"
    )
    if len(places) > others:
        raise JaxqError(f"{fact}: give a longer --context if the model has one, or shorten them")
    if not is_asked_for:
        raise JaxqError(f"{fact}: shorten them, or give --context {context} to leave them out")
    warnings.warn(f"{fact}, and are left out", JaxqWarning, stacklevel=2)


def _text_rows(tokenizer: Tokenizer, blocks: Iterable[str], whole: int, piece: int) -> Iterator[Row]:
    """One row of up to `whole` tokens, or else rows of `piece`.

    Each starts with BOS if the model wants one, and else with the last token of the piece before.
    """
    ids = np.fromiter(with_one_bos(tokenizer, document_tokens(tokenizer, blocks)), np.int32)
    bos, length = list(with_one_bos(tokenizer, [])), whole if len(ids) <= whole else piece
    for start in range(0, max(len(ids) - 1, 1), length - 1):
        row = Row.of(own := ids[start : start + length], [(1, len(own))])
        row.ids[: len(bos)] = bos
        yield row


def _whole_rows(tokenizer: Tokenizer, record: TextRecord, context: int) -> list[Row]:
    """The one row of a text that must stay whole, or none if it is too long."""
    tokens = document_tokens(tokenizer, blocks_of(record.prompt + record.text))
    ids = list(islice(with_one_bos(tokenizer, tokens), context + 1))
    if len(ids) > context:
        return []
    prompt = list(with_one_bos(tokenizer, text_tokens(tokenizer, blocks_of(record.prompt))))
    return [Row.of(ids, [(shared_length(prompt, ids), len(ids))])]


def _chat_rows(chats: ChatEncoder, record: ChatRecord, where: str, context: int) -> list[Row]:
    """The assistant's turns, each up to its end token. None if the chat is too long.

    Some templates write a past turn unlike the last one, as when they drop its reasoning. Such a turn
    gets a row of its own, in which it is the last.
    """

    def encode(messages: list[Any], opens_reply: bool = False) -> list[int]:
        """Only as far as it takes to see that they do not fit."""
        return list(islice(chats.encode(record._replace(messages=messages), where, opens_reply), context + 1))

    whole, spans, rows = encode(record.messages), [], []
    if len(whole) > context:
        return []
    for index, message in enumerate(record.messages):
        if not index or not message.get("weight"):
            continue
        turn, start = _prompt_and_reply(encode, record.messages[:index], message)
        if len(turn) > context:
            return []
        ends = [place + 1 for place in range(start, len(turn)) if turn[place] in chats.conversation.end_ids]
        end = max(ends, default=len(turn))
        if turn[:end] == whole[:end]:
            spans.append((start, end))
        else:
            rows.append(Row.of(turn, [(start, end)]))
    rows += [Row.of(whole, spans)] if spans else []
    if not any(row.is_learned.any() for row in rows):
        raise JaxqError(f"{where} has no reply to learn: give an assistant's message after the user's")
    return rows


def _prompt_and_reply(
    encode: Callable[..., list[int]], earlier: list[Any], reply: Any
) -> tuple[list[int], int]:
    """The tokens of a chat that ends with `reply`, and where that starts."""
    prompt, turn = encode(earlier, opens_reply=True), encode([*earlier, reply])
    if (start := shared_length(prompt, turn)) == len(prompt):
        return turn, start
    # A template may write the earlier messages otherwise once they have a reply: Mistral Nemo's drops the
    # system prompt. The reply is then joined to the prompt, at the place where a longer message would differ.
    *others, last = parse_messages(earlier)
    longer = [*others, last | {"content": last["content"] + "\n0"}]
    in_prompt = shared_length(prompt, encode(longer, opens_reply=True))
    if start >= in_prompt:
        return turn, start
    rest = turn[shared_length(turn, encode([*longer, reply])) :]
    return prompt[:in_prompt] + rest, in_prompt + shared_length(prompt[in_prompt:], rest)
