"""One request's progress: its random numbers, its penalties, its text and when it ends."""

from collections import Counter
from collections.abc import Callable
from typing import Literal

import numpy as np

from jaxq.engine.request import Delta, Request, Score
from jaxq.engine.sampler import SamplingInputs
from jaxq.engine.scheduler import Slot

Listener = Callable[[Delta | Exception], None]


class Job:
    """`listener` gets each `Delta` up to one with a finish reason, or an exception. It must not block."""

    def __init__(self, request: Request, listener: Listener, context: int) -> None:
        self.request, self.listener = request, listener
        sampling, room = request.sampling, context - len(request.prompt)
        self.slot = Slot(list(request.prompt), outputs_seen=0 if request.prompt_output else None)
        self.remaining = room if sampling.max_tokens is None else sampling.max_tokens
        self.cancelled = False
        self._random = np.random.default_rng(
            None if sampling.seed is None else [sampling.seed % 2**64, request.choice]
        )
        self._counts: Counter[int] = Counter()

    def sampling_inputs(self) -> SamplingInputs:
        sampling = self.request.sampling
        return SamplingInputs(
            sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, self._random.random()
        )

    @property
    def is_biased(self) -> bool:
        sampling = self.request.sampling
        penalised = sampling.presence_penalty or sampling.frequency_penalty
        return bool(penalised or sampling.logit_bias or self.request.constraint)

    def write_bias(self, bias: np.ndarray) -> None:
        """Adds to `bias` `[vocabulary]` all that the request adds to the next token's logits."""
        sampling = self.request.sampling
        bias[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        counts = np.array(list(self._counts.values()))
        bias[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if self.request.constraint:
            bias[~self.request.constraint.allowed()] = -np.inf

    def accept(self, token: int, score: Score | None) -> Delta:
        self.slot.tokens.append(token)
        self._counts[token] += 1
        self.remaining -= 1
        reader, text = self.request.reader, ""
        stopped = reader is not None and token in reader.stop_tokens
        if self.request.constraint and not stopped:
            self.request.constraint.advance(token)
        if reader and not stopped:
            text, stopped = reader.feed(token), reader.stopped
        reason: Literal["stop", "length"] | None = None
        if stopped or not self.remaining:
            reason = "stop" if stopped else "length"
            text += reader.flush() if reader else ""
        return Delta(
            text=text,
            token=token,
            score=score,
            finish_reason=reason,
            cached_tokens=self.slot.cached_tokens or 0,
        )
