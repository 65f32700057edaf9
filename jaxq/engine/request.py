"""What the engine is asked, and what it answers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Literal, NamedTuple, Protocol

import numpy as np

from jaxq.errors import JaxqError

MAX_TOP_LOGPROBS = 20
MAX_STOPS = 16
MAX_STOP_LENGTH = 256


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen and when to stop. `max_tokens=None` runs to the end of the context."""

    max_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        _check_range("temperature", self.temperature, 0, 2)
        _check_range("top_p", self.top_p, 0, 1)
        _check_range("top_k", self.top_k, 0, 2**31 - 1, Integral)
        _check_range("min_p", self.min_p, 0, 1)
        _check_range("presence_penalty", self.presence_penalty, -2, 2)
        _check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        if self.max_tokens is not None:
            _check_range("max_tokens", self.max_tokens, 0, math.inf, Integral)
        if self.seed is not None:
            _check_range("seed", self.seed, -(2**63), 2**64 - 1, Integral)
        for token, bias in self.logit_bias.items():
            _check_range("a token of logit_bias", token, 0, math.inf, Integral)
            _check_range(f"logit_bias[{token}]", bias, -100, 100)
        if len(self.stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stops):
            raise JaxqError(f"stop takes at most {MAX_STOPS} strings, of 1 to {MAX_STOP_LENGTH} characters")

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


class Constraint(Protocol):
    """Which tokens may come next, in one sequence."""

    def allowed(self) -> np.ndarray: ...

    def advance(self, token: int) -> None: ...


class TokenReader(Protocol):
    """Gives one sequence's tokens their text, and says when it ends. The engine itself knows no text."""

    @property
    def stop_tokens(self) -> Collection[int]:
        """These end the sequence, and are not fed."""

    @property
    def stopped(self) -> bool:
        """Whether the text fed so far ends the sequence."""

    def feed(self, token: int) -> str:
        """The text that is now certain."""

    def flush(self) -> str:
        """The text that was held back, once the sequence has ended."""


@dataclass(frozen=True)
class Request:
    """One sequence to make. Requests that share a seed and differ in `choice` draw different tokens.

    `top_logprobs` asks for each token's score and that many alternatives. `prompt_output` asks for the
    prompt's own scores, or its logits. Without a `reader` the sequence has no text, and runs to its limit.
    """

    prompt: Sequence[int]
    sampling: Sampling
    choice: int = 0
    constraint: Constraint | None = None
    top_logprobs: int | None = None
    prompt_output: Literal["scores", "logits"] | None = None
    reader: TokenReader | None = None


class Score(NamedTuple):
    """The model's own log-probabilities, before any sampling option."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one step added. `prompt_scores` start at the prompt's second token."""

    text: str = ""
    token: int | None = None
    score: Score | None = None
    prompt_scores: Sequence[Score] = ()
    prompt_logits: np.ndarray | None = None
    cached_tokens: int = 0
    finish_reason: Literal["stop", "length"] | None = None


def _check_range(name: str, value: object, low: float, high: float, kind: type = Real) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        number = "a whole number" if kind is Integral else "a number"
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise JaxqError(f"{name} is {value!r}: give {number} {bounds}")
