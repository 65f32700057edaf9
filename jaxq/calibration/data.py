"""Calibration data: from a file or a list, or sampled from the model itself."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxq import progress
from jaxq.engine.request import Request, Sampling
from jaxq.errors import JaxqError
from jaxq.formats.files import parse_json, read_text
from jaxq.text.model import LanguageModel

# A file, or its items: texts, or records with `text` or `messages`.
Data = str | os.PathLike[str] | Sequence[Any]

_JSON_LINES = (".jsonl", ".ndjson", ".json")


def read_chunks(model: LanguageModel, data: Data, context: int, fewest: int) -> np.ndarray:
    """`[chunks, context]`: the documents end to end. Each chunk starts with BOS if the model wants one."""
    tokenizer, ids = model.tokenizer, []
    end = [] if tokenizer.vocabulary.eos_token_id is None else [tokenizer.vocabulary.eos_token_id]
    for where, item in _items(data, by_line=False):
        if isinstance(item, dict) and "messages" in item and "text" not in item:
            ids += _conversation(model, item["messages"], where)
        elif (text := _text(item, where)).strip():
            ids += tokenizer.encode_literally(text) + end
    count = len(ids) // context
    if count < fewest:
        raise JaxqError(
            f"{_name(data)} has {len(ids)} tokens, and calibration needs at least {fewest * context}: "
            "give more text, a shorter --context, or no data, so that the model samples its own"
        )
    chunks, start = (
        np.array(ids[: count * context], np.int32).reshape(count, context),
        tokenizer.encode("")[:1],
    )
    chunks[:, : len(start)] = start
    return chunks


def sample_chunks(model: LanguageModel, count: int, context: int, seed: int) -> np.ndarray:
    """`[count, context]` of the model's own text. Each starts from a random token, so that they differ."""
    tokenizer, engine = model.tokenizer, model.engine
    control = set(tokenizer.control_ids.values())
    ordinary = [i for i in range(engine.vocab_size) if tokenizer.token_bytes(i) and i not in control]
    firsts = np.random.default_rng(seed).choice(ordinary, count).tolist()
    chunks = [[*tokenizer.encode("")[:1], first] for first in firsts]
    sampling = Sampling(max_tokens=context - len(chunks[0]), temperature=1.0, seed=seed, ignore_eos=True)
    requests = [Request(list(chunk), sampling, choice=index) for index, chunk in enumerate(chunks)]
    with progress.task("Sampling text", count * (context - len(chunks[0]))) as advance:
        for index, delta in engine.run(requests):
            if delta.token is not None:
                chunks[index].append(delta.token)
                advance(1)
    return np.array(chunks, np.int32)


def read_prompts(data: Data | None, fewest: int) -> list[str]:
    """The distinct prompts, so that none is both learned from and held out."""
    if data is None:
        raise JaxqError("an image model cannot make its own data: give --data, a file with one prompt a line")
    texts = (_text(item, where).strip() for where, item in _items(data, by_line=True))
    prompts = list(dict.fromkeys(filter(None, texts)))
    if len(prompts) < fewest:
        raise JaxqError(
            f"{_name(data)} has {len(prompts)} distinct prompts: give at least {fewest}, one a line"
        )
    return prompts


def _items(data: Data, by_line: bool) -> list[tuple[str, Any]]:
    """Each item, after its place for errors to name."""
    if not isinstance(data, str | os.PathLike):
        if not isinstance(data, Sequence):
            raise JaxqError(f"data is {type(data).__name__}: give a file's path, or a list of texts")
        return [(f"data[{index}]", item) for index, item in enumerate(data)]
    path = Path(data).expanduser()
    if not os.path.isfile(path):  # noqa: PTH113  Path.is_file raises on text too long to be a name.
        raise JaxqError(f"data {str(data)[:200]!r} is not a file: give a file's path, or a list of texts")
    text = read_text(path)
    if not text.strip():
        raise JaxqError(f"{path} is empty: give a file with some text")
    is_json = path.suffix.lower() in _JSON_LINES
    if is_json and text.lstrip().startswith("["):
        return [(f"{path}, item {n}", item) for n, item in enumerate(parse_json(text, path), 1)]
    lines = [(f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if is_json:
        return [(where, parse_json(line, where)) for where, line in lines]
    return lines if by_line else [(str(path), text)]


def _text(item: Any, where: str) -> str:
    text = item.get("text") if isinstance(item, dict) else item
    if not isinstance(text, str):
        raise JaxqError(f'{where} has no text: give {{"text": "..."}} or {{"messages": [...]}}')
    return text


def _conversation(model: LanguageModel, messages: Any, where: str) -> list[int]:
    if not isinstance(messages, list):
        raise JaxqError(f"{where}: messages is {type(messages).__name__}; give a list")
    template = model.prompts.template
    try:
        return template.encode(template.render(messages, add_generation_prompt=False))
    except JaxqError as error:
        raise JaxqError(f"{where}: {error}") from None


def _name(data: Data) -> str:
    return str(data) if isinstance(data, str | os.PathLike) else "the data"
