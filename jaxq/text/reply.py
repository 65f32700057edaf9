"""A chat reply's three parts: reasoning, content and tool calls. Streamed or not, it is parsed here."""

import json
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from jaxq.text.stop_strings import split_before_partial

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
MARKERS = (THINK, END_THINK, CALL, END_CALL)

# Whether a reply cannot, may or does start with reasoning. A template can open it in the prompt.
Thinking = Literal["off", "optional", "open"]


class Text(NamedTuple):
    field: Literal["content", "reasoning_content"]
    text: str


class ToolCall(NamedTuple):
    """`arguments` is a whole JSON object."""

    name: str
    arguments: str


class ReplyParser:
    """How the text is cut into pieces makes no difference. White space around markers is dropped."""

    def __init__(self, thinking: Thinking, tools: Collection[str] = ()) -> None:
        self._tools = tools
        self._state = {"off": "content", "optional": "start", "open": "reasoning"}[thinking]
        self._after_marker = thinking == "open"
        self._held = ""

    def feed(self, text: str) -> Iterator[Text | ToolCall]:
        self._held += text
        state = None
        while state != self._state:
            state = self._state
            if self._after_marker:
                self._held = self._held.lstrip()
                self._after_marker = not self._held
            if state == "start":
                self._read_start()
            elif state == "reasoning":
                yield from self._read_until(END_THINK, "content", "reasoning_content")
            elif state == "call":
                yield from self._read_call()
            elif self._tools:
                yield from self._read_until(CALL, "call", "content")
            elif self._held:
                yield Text("content", self._held)
                self._held = ""

    def finish(self, cut_short: bool) -> Iterator[Text | ToolCall]:
        """What was held back. A call cut by the length limit is dropped; another broken one is text."""
        if self._state == "call":
            if call := self._parse_call(self._held.rpartition("}")[0] + "}"):
                yield call
            elif not cut_short:
                yield Text("content", CALL + self._held)
        elif self._held:
            yield Text("reasoning_content" if self._state == "reasoning" else "content", self._held)

    def _read_start(self) -> None:
        opening = self._held.lstrip()
        if opening.startswith(THINK):
            self._enter("reasoning", opening.removeprefix(THINK))
        elif not THINK.startswith(opening):
            self._state = "content"

    def _read_until(
        self, marker: str, state: str, field: Literal["content", "reasoning_content"]
    ) -> Iterator[Text]:
        before, found, after = self._held.partition(marker)
        certain = (before if found else split_before_partial(before, [marker])[0]).rstrip()
        if found:
            self._enter(state, after)
        else:
            self._held = self._held[len(certain) :]
        if certain:
            yield Text(field, certain)

    def _read_call(self) -> Iterator[ToolCall]:
        # The closing marker may also stand inside one of the call's strings.
        end = -1
        while (end := self._held.find(END_CALL, end + 1)) >= 0:
            if call := self._parse_call(self._held[:end]):
                self._enter("content", self._held[end + len(END_CALL) :])
                yield call
                return

    def _parse_call(self, text: str) -> ToolCall | None:
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return None
        match call:
            case {"name": str(name), "arguments": dict(arguments)} if name in self._tools:
                return ToolCall(name, json.dumps(arguments, ensure_ascii=False))
        return None

    def _enter(self, state: str, rest: str) -> None:
        self._state, self._held, self._after_marker = state, rest, True
