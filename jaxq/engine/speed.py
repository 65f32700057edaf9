"""Tokens a second, through the real engine and with sampling."""

import time
from dataclasses import dataclass

import numpy as np

from jaxq.engine.engine import Engine
from jaxq.engine.request import Request, Sampling


@dataclass(frozen=True)
class Speed:
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


def measure_speed(engine: Engine, prompt_tokens: int, new_tokens: int, streams: int = 1) -> Speed:
    """Rates over all streams. Prefill lasts until each has its first token; decoding is all after that.

    Prompts are drawn afresh, so that none is in the prefix cache. The first call includes compiling.
    """
    prompts = np.random.default_rng().integers(engine.vocab_size, size=(streams, prompt_tokens)).tolist()
    sampling = Sampling(max_tokens=new_tokens, temperature=1.0, ignore_eos=True)
    started, decoded = set(), 0
    start = prefilled = time.perf_counter()
    for index, _ in engine.run([Request(prompt, sampling) for prompt in prompts]):
        if index in started:
            decoded += 1
        else:
            started.add(index)
            prefilled, decoded = time.perf_counter(), 0
    return Speed(streams * prompt_tokens / (prefilled - start), decoded / (time.perf_counter() - prefilled))
