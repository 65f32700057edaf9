"""A reply's tokens to its text, one token at a time."""

from collections.abc import Sequence

from jaxq.engine.request import Sampling
from jaxq.text.reply import MARKERS
from jaxq.text.stop_strings import TextStream
from jaxq.text.tokenizer import Tokenizer


class Detokenizer:
    """The `TokenReader` of one sequence. It stops at an end-of-text token or a stop string."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling, after: Sequence[int] = ()) -> None:
        self.stop_tokens = frozenset() if sampling.ignore_eos else tokenizer.stop_ids
        self._silent = {id for name, id in tokenizer.control_ids.items() if name not in MARKERS}
        self._stream, self._text = tokenizer.decode_stream(after), TextStream(sampling.stops)

    @property
    def stopped(self) -> bool:
        return self._text.stopped

    def feed(self, token: int) -> str:
        return "" if token in self._silent else self._text.feed(self._stream.feed(token).encode())

    def flush(self) -> str:
        return self._text.feed(self._stream.flush().encode()) + self._text.flush()
