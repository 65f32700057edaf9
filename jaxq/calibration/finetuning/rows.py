"""A dataset's rows as tokens, each with whether it is to be learned."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.text.corpus import ChatEncoder, Corpus, blocks_of, document_tokens
from jaxq.text.history import parse_messages
from jaxq.text.model import LanguageModel
from jaxq.text.records import ChatRecord, TextRecord
from jaxq.text.tokenizer import Tokenizer


class Row(NamedTuple):
    ids: np.ndarray
    is_learned: np.ndarray

    @classmethod
    def of(cls, ids: list[int], spans: list[tuple[int, int]]) -> "Row":
        """It ends with its last span. The first token follows from nothing, and so is never learned."""
        is_learned = np.zeros(max(end for _, end in spans), bool)
        for start, end in spans:
            is_learned[max(start, 1) : end] = True
        return cls(np.array(ids[: len(is_learned)], np.int32), is_learned)


class Dataset(NamedTuple):
    """Each record's rows, which are held out together, and the counts of those longer than the context."""

    records: list[list[Row]]
    left_out: int
    divided: int


def read_dataset(model: LanguageModel, corpus: Corpus, context: int) -> Dataset:
    """A long text is divided. A long chat or pair is left out, since a part would teach something else."""
    tokenizer, chats = model.tokenizer, ChatEncoder(model)
    if corpus.is_plain_text:
        pieces = _pieces(tokenizer, list(document_tokens(tokenizer, corpus.blocks)), context)
        return Dataset([[row] for row in pieces], 0, 0)
    records, left_out, divided = [], [], []
    for where, record in corpus.records(tokenizer):
        if isinstance(record, ChatRecord):
            rows = _chat_rows(chats, record, where, context)
        elif record.prompt:
            rows = [row] if len((row := _pair_row(tokenizer, record)).ids) <= context else []
        else:
            rows = list(_pieces(tokenizer, list(document_tokens(tokenizer, blocks_of(record.text))), context))
            divided += [where] * (len(rows) > 1)
        if rows:
            records.append(rows)
        else:
            left_out.append(where)
    for places, fate in ((left_out, "left out"), (divided, "divided")):
        if places:
            message = (
                f"{len(places)} of the rows are longer than the context of {context} tokens, and are {fate}"
            )
            warnings.warn(f"{message}, the first at {places[0]}", JaxqWarning, stacklevel=2)
    return Dataset(records, len(left_out), len(divided))


def _pieces(tokenizer: Tokenizer, ids: list[int], context: int) -> Iterator[Row]:
    """Each starts with BOS if the model wants one, and else with the last token of the piece before."""
    bos = tokenizer.encode("")[:1]
    for start in range(0, max(len(ids) - (not bos), 1), context - 1):
        piece = (bos + ids[start : start + context])[:context]
        yield Row.of(piece, [(1, len(piece))])


def _pair_row(tokenizer: Tokenizer, record: TextRecord) -> Row:
    bos = tokenizer.encode("")[:1]
    ids = bos + list(document_tokens(tokenizer, blocks_of(record.prompt + record.text)))
    return Row.of(ids, [(_shared_length(bos + tokenizer.encode_literally(record.prompt), ids), len(ids))])


def _chat_rows(chats: ChatEncoder, record: ChatRecord, where: str, context: int) -> list[Row]:
    """The assistant's turns, each up to its end token. None if the chat is too long.

    Some templates write a past turn otherwise than the last, as when they drop its reasoning. Such a turn
    gets a row of its own, in which it is the last.
    """
    whole, spans, rows = chats.encode(record, where), [], []
    if len(whole) > context:
        return []
    for index, message in enumerate(record.messages):
        if not index or parse_messages([message])[0]["role"] != "assistant" or message.get("weight") == 0:
            continue
        prompt = chats.encode(record._replace(messages=record.messages[:index]), where, opens_reply=True)
        turn = chats.encode(record._replace(messages=record.messages[: index + 1]), where)
        start = _shared_length(prompt, turn)
        ends = [place + 1 for place in range(start, len(turn)) if turn[place] in chats.conversation.end_ids]
        end = max(ends, default=len(turn))
        if turn[:end] == whole[:end]:
            spans.append((start, end))
        else:
            rows.append(Row.of(turn, [(start, end)]))
    rows += [Row.of(whole, spans)] if spans else []
    if not any(row.is_learned.any() for row in rows):
        raise JaxqError(f"{where} has no reply to learn: give an assistant's message after the user's")
    return rows if all(len(row.ids) <= context for row in rows) else []


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (
        place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other
    )
    return next(differences, min(len(first), len(second)))
