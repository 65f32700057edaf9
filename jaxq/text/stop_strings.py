"""Bytes to text, as it streams: no character is split and no part of a marker leaks."""

import codecs
from collections.abc import Iterable, Sequence


class TextStream:
    """Text up to the first stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def feed(self, data: bytes) -> str:
        """The text that is now certain."""
        text = self._held + self._decoder.decode(data)
        if matches := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        certain, self._held = split_before_partial(text, self._stops)
        return certain

    def flush(self) -> str:
        """The text held back at the end. Half a character is dropped."""
        held, self._held = self._held, ""
        return held


def split_before_partial(text: str, markers: Iterable[str]) -> tuple[str, str]:
    """Splits off the longest ending of `text` that could still grow into a marker."""
    cut = len(text)
    for marker in markers:
        starts = range(max(len(text) - len(marker) + 1, 0), cut)
        cut = next((start for start in starts if marker.startswith(text[start:])), cut)
    return text[:cut], text[cut:]
