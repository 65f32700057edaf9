"""Calibration data from the user's files or lists."""

import itertools
import os
from typing import Any

import numpy as np

from jaxq.errors import JaxqError
from jaxq.training.data.corpus import Corpus, Data, TextReader, as_chunks


def data_files(data: Data | None) -> list[Any]:
    """The files that `data` names. A list is one of files if it has a path, or if each text names a file."""
    if isinstance(data, str | os.PathLike):
        return [data]
    if not isinstance(data, list | tuple) or not all(isinstance(one, str | os.PathLike) for one in data):
        return []
    has_path = any(isinstance(one, os.PathLike) for one in data)
    return list(data) if has_path or all(map(os.path.isfile, map(os.path.expanduser, data))) else []


def read_chunks(reader: TextReader, data: Data, context: int, fewest: int, seed: int = 0) -> np.ndarray:
    """`[chunks, context]`, shuffled. Files take turns, so each has an equal share for as long as it lasts.

    A file's documents lie end to end. Each chunk starts with BOS if the model wants one.
    """
    corpora, generator = _corpora(data), np.random.default_rng(seed)
    shuffled, tokens = [], 0
    for corpus in corpora:
        ids = np.fromiter(corpus.tokens(reader), np.int32)
        if len(corpora) > 1 and len(ids) < context:
            raise JaxqError(
                f"{corpus.name} has {len(ids)} tokens, too few for one chunk of {context}: join it to "
                "another file, or give a shorter --context"
            )
        shuffled.append(generator.permutation(as_chunks(ids, context, reader.tokenizer)))
        tokens += len(ids)
    chunks = [chunk for turn in itertools.zip_longest(*shuffled) for chunk in turn if chunk is not None]
    if len(chunks) < fewest:
        raise JaxqError(
            f"{_name(corpora)} has {tokens} tokens, and calibration needs at least {fewest * context} in "
            "whole chunks: give more text, a shorter --context, or no data, so that the model writes its own"
        )
    return np.stack(chunks)


def read_prompts(data: Data | None, fewest: int) -> list[str]:
    """The distinct prompts, so that none is both learned from and held out."""
    if data is None:
        raise JaxqError("an image model cannot make its own data: give --data, a file with one prompt a line")
    corpora = _corpora(data)
    turns = itertools.zip_longest(*(corpus.items() for corpus in corpora))
    texts = (_prompt_of(item, where).strip() for turn in turns for where, item in filter(None, turn))
    prompts = list(dict.fromkeys(filter(None, texts)))
    if len(prompts) < fewest:
        raise JaxqError(
            f"{_name(corpora)} has {len(prompts)} distinct prompts: give at least {fewest}, one a line"
        )
    return prompts


def _corpora(data: Data) -> list[Corpus]:
    return [Corpus(one) for one in data_files(data) or [data]]


def _name(corpora: list[Corpus]) -> str:
    return " with ".join(corpus.name for corpus in corpora)


def _prompt_of(item: Any, where: str) -> str:
    text = (item.get("text") or item.get("prompt", item.get("text"))) if isinstance(item, dict) else item
    if not isinstance(text, str):
        raise JaxqError(f'{where} has no text: give {{"text": "..."}} or {{"prompt": "..."}}')
    return text
