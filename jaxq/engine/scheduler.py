"""Which sequences the next step advances. It knows only tokens and pages, and needs no device."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxq.engine.pages import PagePool, chain_digest
from jaxq.kernels.tiles import cdiv


@dataclass(eq=False)
class Slot:
    """A sequence. The first `computed` of its `tokens` have their keys and values in `pages`.

    With `outputs_seen`, the prompt's outputs are wanted: only so many tokens may be skipped as cached.
    """

    tokens: list[int]
    outputs_seen: int | None = None
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    computed: int = 0
    decoding: bool = False
    cached_tokens: int | None = None


class Span(NamedTuple):
    """The tokens `start` to `stop` of a sequence, which a step computes."""

    slot: Slot
    start: int
    stop: int


class Scheduler:
    """First come, first served. When pages run out the youngest sequence gives its own back and waits, so
    the oldest, which fits alone, always advances.
    """

    def __init__(self, pages: int, page_size: int, max_batch: int, chunk: Callable[[int], int]) -> None:
        """`chunk` says how many tokens to take next, of so many left in a prompt."""
        self.pool = PagePool(pages)
        self._page_size, self._max_batch, self._chunk = page_size, max_batch, chunk
        self.waiting: deque[Slot] = deque()
        self.running: list[Slot] = []
        self.preemptions = 0
        self._prefilled_last = False

    def add(self, slot: Slot) -> None:
        self.waiting.append(slot)

    def remove(self, slot: Slot) -> None:
        (self.running if slot in self.running else self.waiting).remove(slot)
        self.pool.release(slot.pages)
        slot.pages, slot.computed, slot.decoding = [], 0, False

    def plan(self) -> list[Span]:
        """One chunk of one prompt, or one token of every decoding sequence. They take turns."""
        if self._prefilled_last:
            spans = self._plan_decode()
            self._prefilled_last = not spans
            return spans or self._plan_prefill()
        spans = self._plan_prefill()
        self._prefilled_last = bool(spans)
        return spans or self._plan_decode()

    def advance(self, span: Span) -> None:
        """Records a finished step. At a sequence's end, the caller appends a token or removes it."""
        slot = span.slot
        slot.computed, slot.decoding = span.stop, span.stop == len(slot.tokens)
        if slot.outputs_seen is not None:
            slot.outputs_seen = max(slot.outputs_seen, span.stop)
        for index in range(span.start // self._page_size, span.stop // self._page_size):
            self.pool.publish(slot.pages[index], self._digest(slot, index))

    def _plan_prefill(self) -> list[Span]:
        # One prompt at a time, so that each finds the pages of those before it.
        slot = next((slot for slot in self.running if not slot.decoding), None) or self._admit()
        if slot is None:
            return []
        left = len(slot.tokens) - slot.computed
        return [Span(slot, slot.computed, slot.computed + min(left, self._chunk(left)))]

    def _plan_decode(self) -> list[Span]:
        for slot in list(self.running):
            while slot.decoding and len(slot.pages) < self._pages_for(slot):
                if page := self.pool.acquire([], 1):
                    slot.pages += page
                else:
                    self._preempt(self.running[-1])
        return [Span(slot, slot.computed, slot.computed + 1) for slot in self.running if slot.decoding]

    def _admit(self) -> Slot | None:
        if not self.waiting or len(self.running) == self._max_batch:
            return None
        slot = self.waiting[0]
        # Without a spare page for each running sequence, the newcomer would soon be sent back.
        shared = self._cached_pages(slot)
        fresh = self._pages_for(slot) - len(shared)
        if fresh + len(self.running) > self.pool.free or (pages := self.pool.acquire(shared, fresh)) is None:
            return None
        slot.pages, slot.computed = pages, len(shared) * self._page_size
        if slot.cached_tokens is None:
            slot.cached_tokens = slot.computed
        self.running.append(self.waiting.popleft())
        return slot

    def _preempt(self, slot: Slot) -> None:
        self.remove(slot)
        self.waiting.appendleft(slot)
        self.preemptions += 1

    def _cached_pages(self, slot: Slot) -> list[int]:
        # The last token is always computed: its output chooses the next.
        skippable = len(slot.tokens) - 1 if slot.outputs_seen is None else slot.outputs_seen
        pages: list[int] = []
        for index in range(skippable // self._page_size):
            if (page := self.pool.find(self._digest(slot, index))) is None:
                break
            pages.append(page)
        return pages

    def _digest(self, slot: Slot, index: int) -> bytes:
        while (done := len(slot.digests)) <= index:
            tokens = slot.tokens[done * self._page_size : (done + 1) * self._page_size]
            slot.digests.append(chain_digest(slot.digests[-1] if done else b"", tokens))
        return slot.digests[index]

    def _pages_for(self, slot: Slot) -> int:
        return cdiv(len(slot.tokens), self._page_size)
