"""The default data: chats, prose, code and other languages, which the model writes from varied openings."""

import dataclasses
import itertools
import math
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxq import progress
from jaxq.engine.request import Request, Sampling
from jaxq.engine.runner.cache_plan import plan_cache
from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.checkpoint import Checkpoint
from jaxq.kernels.backends import dispatch
from jaxq.models.language.decoder import abstract_decoder
from jaxq.quantize.recipes import read_recipe
from jaxq.runtime import memory
from jaxq.runtime.options import LoadOptions
from jaxq.text import loading
from jaxq.text.model import LanguageModel

OPENINGS = Path(__file__).with_name("openings.toml")
# The kinds of opening take these turns, so that even a few chunks are a fair mixture.
_TURNS = ("chat", "prose", "code", "prose", "chat", "languages", "prose", "code")
# A copy of the model does the writing, with 8 bits if it has at most so many weights, and else with 4.
_MOST_WEIGHTS_AT_8_BITS = 2**30
# On a CPU, as many chunks are written together as their KV cache allows, up to the most.
_CPU_CACHE_BYTES, _MOST_AT_ONCE = 2**29, 32
# The model writes at least the rest of a chunk, however long its template's preamble.
_LONGEST_OPENING = 0.6


class Opening(NamedTuple):
    ids: list[int]
    is_chat: bool


def write_chunks(
    checkpoint: Checkpoint, options: LoadOptions, count: int, context: int, seed: int
) -> np.ndarray:
    """`[count, context]`. A chunk does not depend on how many follow it."""
    with _load_writer(checkpoint, options, context) as model:
        chunks, requests = [], []
        for index, (ids, is_chat) in enumerate(itertools.islice(openings(model, seed), count)):
            chunks.append(ids := _shortened(ids, int(context * _LONGEST_OPENING)))
            # A chat goes on into further turns. Other text must not end, or it would turn into a chat.
            length, ends = context - len(ids), () if is_chat else sorted(model.tokenizer.stop_ids)
            sampling = Sampling(
                max_tokens=length, min_tokens=length, stop_token_ids=ends, temperature=1.0, seed=seed
            )
            requests.append(Request(list(ids), sampling, choice=index))
        with progress.task("Writing text", sum(context - len(chunk) for chunk in chunks)) as advance:
            for index, delta in model.engine.run(requests):
                if delta.token is not None:
                    chunks[index].append(delta.token)
                    advance(1)
                if delta.finish_reason:
                    memory.trim_heap()  # glibc would keep the steps' freed buffers.
    return np.array(chunks, np.int32)


def openings(model: LanguageModel, seed: int) -> Iterator[Opening]:
    """Without end. A model that has no tokenizer starts from random tokens."""
    generator = np.random.default_rng(seed)
    while not model.tokenizer.has_text:
        yield Opening([int(generator.integers(model.engine.vocab_size))], is_chat=False)
    kinds = {
        kind: itertools.cycle([listed[index] for index in generator.permutation(len(listed))])
        for kind, listed in tomllib.loads(OPENINGS.read_text(encoding="utf-8")).items()
    }
    for kind in itertools.cycle(_TURNS):
        yield _encoded(model, next(kinds[kind]))


def _encoded(model: LanguageModel, opening: str | dict[str, Any]) -> Opening:
    """A text is continued, and a table's `user` is answered."""
    if isinstance(opening, str):
        return Opening(model.tokenizer.encode(opening), is_chat=False)
    if model.tokenizer.vocabulary.chat_template:
        # Imported late, so that a model which cannot chat needs no llguidance.
        from jaxq.text.chat.conversation import Chat, Tool

        messages = [
            {"role": role, "content": opening[role]} for role in ("system", "user") if role in opening
        ]
        tools = [Tool.parse({"type": "function", "function": opening["tool"]})] if "tool" in opening else []
        with suppress(JaxqError):  # Many templates know no tools.
            return Opening(model.conversation().tokens(Chat(messages=messages, tools=tools)), is_chat=True)
        return Opening(model.conversation().tokens(Chat(messages=messages)), is_chat=True)
    return Opening(model.tokenizer.encode(f"Question: {opening['user']}\n\nAnswer:"), is_chat=False)


def _shortened(ids: list[int], most: int) -> list[int]:
    """Cuts from the middle, since a template's start and the request at the end matter most."""
    head = (most + 3) // 4
    return ids if len(ids) <= most else ids[:head] + ids[len(ids) - (most - head) :]


def _load_writer(checkpoint: Checkpoint, given: LoadOptions, context: int) -> LanguageModel:
    weights = sum(math.prod(tensor.spec.shape) for tensor in checkpoint.tensors.values())
    recipe = read_recipe("q8_0" if weights <= _MOST_WEIGHTS_AT_8_BITS else "q4_0")
    options = LoadOptions(recipe=recipe, context=context, mesh=given.mesh)
    if dispatch.target_chip().platform == "cpu":
        for_one = plan_cache(abstract_decoder(checkpoint.config), options, 0, checkpoint.path).nbytes
        at_once = min(1 + _CPU_CACHE_BYTES // for_one, _MOST_AT_ONCE)
        options = dataclasses.replace(options, max_batch=at_once, cache_memory=for_one + _CPU_CACHE_BYTES)
    try:
        with warnings.catch_warnings(action="ignore", category=JaxqWarning):  # The user chose no such recipe.
            return loading.load(checkpoint, options)
    except JaxqError as error:
        cause = str(error).partition("; ")[0]
        raise JaxqError(f"the model cannot be loaded to write its own data ({cause}): give --data") from None
