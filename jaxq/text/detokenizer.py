"""A reply's tokens to its text, one token at a time."""

from jaxq.engine.request import Sampling
from jaxq.text.stop_strings import TextStream
from jaxq.text.tokenizer import Tokenizer


class Detokenizer:
    """The `TokenReader` of one sequence. It stops at an end-of-text token or a stop string."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling) -> None:
        self.stop_tokens = frozenset() if sampling.ignore_eos else tokenizer.stop_ids
        self._tokenizer, self._text = tokenizer, TextStream(sampling.stops)

    @property
    def stopped(self) -> bool:
        return self._text.stopped

    def feed(self, token: int) -> str:
        return "" if self._tokenizer.is_silent(token) else self._text.feed(self._tokenizer.token_bytes(token))

    def flush(self) -> str:
        return self._text.flush()
