"""Which tokens the next step computes. It knows only tokens and pages, and needs no device."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from jaxq.engine.scheduler.allocators import Allocator, PageAllocator, PageTable, StateAllocator
from jaxq.engine.scheduler.sequence import FairQueue, SequenceState, Span
from jaxq.kernels.backends.tiles import cdiv

# A chat's next turn seldom repeats the last few tokens of this one's prompt, which open the reply.
_REPLY_OPENING_TOKENS = 8

# How many requests that wait for another's prefix are passed over in one step, to bound its time.
_MOST_SKIPPED = 16


class CachedPrefix(NamedTuple):
    """How much of a prompt the cache holds in one lane."""

    lane: int
    digests: list[bytes]  # Of the pages that it can skip.
    # How many pages it shares with an earlier prompt. That is more where no recurrent state was kept, and the
    # next prompt is likely to share as many.
    shared_pages: int


class Scheduler:
    """Each step has one token of every decoding sequence, and as much of the prompts as its budget leaves.

    Groups of sequences get equal shares of the batch. When pages run out, the youngest sequence of the
    largest group gives its own back and waits, so the oldest of all, which fits alone, always advances.
    """

    def __init__(
        self,
        allocators: Sequence[Allocator],
        max_batch: int,
        token_budget: int,
        step_size: Callable[[int, int], int] = lambda wanted, decoding: wanted,
        whole_pictures: bool = False,
    ) -> None:
        """`step_size(wanted, decoding)` gives a step's number of tokens. It may cut some, to save padding.

        With `whole_pictures`, a picture's tokens see one another, so no step may cut them.
        """
        self.allocators, self._page_size = allocators, allocators[0].page_size
        lanes = range(max(allocator.lane or 0 for allocator in allocators) + 1)
        self.lanes = [[one for one in allocators if one.lane in (lane, None)] for lane in lanes]
        self._max_batch, self._token_budget, self._step_size = max_batch, token_budget, step_size
        self._has_state = any(isinstance(allocator, StateAllocator) for allocator in allocators)
        self._only_full_attention = not self._has_state and not any(map(_has_window, allocators))
        self._whole_pictures, self._took_whole_picture = whole_pictures, False
        self.waiting = FairQueue()
        self.running: dict[SequenceState, None] = {}  # The oldest first.
        self.preemptions = 0
        self._shares: Counter[Hashable] = Counter()  # How many sequences of each group are running.

    @property
    def pages(self) -> int:
        """The pages of all allocators. A slot of recurrent state counts as one."""
        return sum(allocator.pool.size for allocator in self.allocators)

    @property
    def free_pages(self) -> int:
        return sum(allocator.pool.free for allocator in self.allocators)

    def add(self, sequence: SequenceState) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: SequenceState) -> None:
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        del self.running[sequence]
        self._shares[sequence.group] -= 1
        if not self._shares[sequence.group]:
            del self._shares[sequence.group]
        for table in sequence.tables:
            table.close()
        sequence.tables, sequence.computed = [], 0

    def forget_prefixes(self) -> None:
        for allocator in self.allocators:
            allocator.pool.forget_prefixes()

    def plan(self) -> list[Span]:
        """The next step's spans, with their pages reserved. A span's token may still be pending."""
        self._admit_waiting()
        spans, prompts = [], []
        for sequence in self.running:
            start = sequence.computed
            if len(sequence.tokens) - start > 1 or (sequence.pictures and start < sequence.pictures[-1].stop):
                prompts.append(sequence)
            elif start < sequence.limit:
                spans.append(Span(sequence, start, start + 1))
        if prompts:
            spans += self._plan_prompts(prompts, len(spans))
        preemptions = self.preemptions
        for sequence, _, stop in spans:
            for table in sequence.tables:
                while sequence.tables and not table.reserve(stop):
                    self._preempt(sequence.lane if isinstance(table, PageTable) else None)
        if self.preemptions == preemptions:
            return spans
        return [span for span in spans if span.sequence.tables] or self.plan()

    def advance(self, span: Span) -> None:
        """Records a step that has been launched, once all of the span's tokens are known."""
        sequence, start, stop = span
        sequence.computed = stop
        if sequence.outputs_seen is not None:
            sequence.outputs_seen = max(sequence.outputs_seen, stop)
        if stop // self._page_size > start // self._page_size:
            sequence.hash_pages(self._page_size)
        elif self._only_full_attention:
            return
        for table in sequence.tables:
            table.advance(start, stop, sequence.digests, sequence.checkpoints)

    def reserve_draft(self, sequence: SequenceState, length: int) -> bool:
        """Reserves for the next token and `length` drafted ones, if that takes nothing from others.

        They may come after all of a draft that is still in flight.
        """
        start = sequence.computed
        stop = start + sequence.unverified + 1 + length
        return stop <= sequence.limit and all(
            one.reserve_draft(start, stop, length) for one in sequence.tables
        )

    def accept_draft(self, sequence: SequenceState, accepted: int, is_followed: bool) -> None:
        """Keeps so many tokens of the draft in flight. `is_followed` says that the next step is launched."""
        start, sequence.unverified = sequence.computed, 0
        if not sequence.tables:  # It has ended, or was sent back to wait.
            return
        sequence.computed += accepted
        sequence.hash_pages(self._page_size)
        for table in sequence.tables:
            table.accept_draft(start, sequence.computed, sequence.digests, is_followed)

    def reserve_scratch(self, sequence: SequenceState, stop: int) -> bool:
        """Reserves for guesses up to `stop` that are never kept, if that takes nothing from others."""
        return all(table.reserve_scratch(stop) for table in sequence.tables)

    def rewind(self, sequence: SequenceState) -> None:
        """Drops those guesses."""
        sequence.draft = []
        for table in sequence.tables:
            table.rewind()

    def _plan_prompts(self, prompts: list[SequenceState], decoding: int) -> list[Span]:
        """Steps for a whole picture take turns with steps for all other prompts."""
        wanted = {one: count for one in prompts if (count := self._next_stop(one) - one.computed)}
        picture = self._first_whole_picture(prompts) if self._whole_pictures else None
        self._took_whole_picture = picture is not None and not (wanted and self._took_whole_picture)
        if picture and self._took_whole_picture:
            return [picture]
        return self._share_budget(wanted, decoding) if wanted else []

    def _next_stop(self, sequence: SequenceState) -> int:
        """How far a prompt can go in a shared step: to a checkpoint, a picture that must wait, or its end."""
        ahead = (position for position in sequence.checkpoints if position > sequence.computed)
        stop = next(ahead, len(sequence.tokens))
        for picture in sequence.pictures_in(sequence.computed, stop):
            if self._whole_pictures:
                return max(picture.start, sequence.computed)
            if picture.start not in sequence.vectors:
                return max(picture.start // self._page_size * self._page_size, sequence.computed)
        return stop

    def _first_whole_picture(self, prompts: list[SequenceState]) -> Span | None:
        """The rest of the encoded picture that the oldest such prompt has reached."""
        for sequence in prompts:
            for picture in sequence.pictures_in(sequence.computed, sequence.computed + 1):
                if picture.start in sequence.vectors:
                    return Span(sequence, sequence.computed, picture.stop)
        return None

    def _share_budget(self, wanted: dict[SequenceState, int], decoding: int) -> list[Span]:
        """Half goes to the oldest prompt, so that none starves, and the rest to the shortest first."""
        prompts = list(wanted)
        available = min(decoding + sum(wanted.values()), self._token_budget) - decoding
        # A recurrence rounds alike in any batch if its prompt is cut at the ends of pages.
        unit = self._page_size if self._has_state and available >= self._page_size else 1
        left = self._step_size(decoding + available, decoding) - decoding
        if left < unit:
            left = available
        counts = dict.fromkeys(prompts, 0)
        shortest = sorted(prompts, key=lambda sequence: len(sequence.tokens) - sequence.computed)
        for sequence, most in [(prompts[0], max(left // 2, unit)), *((one, left) for one in shortest)]:
            more, room = wanted[sequence] - counts[sequence], min(most, left)
            if more > room:
                more = room - room % unit
            counts[sequence] += more
            left -= more
        return [Span(one, one.computed, one.computed + count) for one, count in counts.items() if count]

    def _admit_waiting(self) -> None:
        skipped: set[Hashable] = set()
        growing = None
        while len(skipped) < _MOST_SKIPPED and (sequence := self.waiting.first(self._shares, skipped)):
            is_full = len(self.running) == self._max_batch
            if is_full and not self._has_less_than_its_share(sequence):
                return
            sequence.hash_pages(self._page_size)
            prefixes = self._rank_lanes(sequence)
            cached_pages = max(len(prefix.digests) for prefix in prefixes)
            if sequence.pending_row is not None or self._prefix_is_coming(sequence, cached_pages):
                skipped.add(sequence.group)
                continue
            # Without a spare page for each sequence that will need one, the newcomer would soon be sent back.
            if growing is None:
                growing = sum(map(self._will_grow, self.running))
            spare = cdiv(growing, len(self.lanes))
            if not is_full and any(self._admit(sequence, prefix, spare) for prefix in prefixes):
                growing += self._will_grow(sequence)
            elif self._has_less_than_its_share(sequence):
                self._preempt()
                growing = None
            else:
                return

    def _admit(self, sequence: SequenceState, cached: CachedPrefix, spare: int) -> bool:
        prefix, allocators = cached.digests, self.lanes[cached.lane]
        start, length = len(prefix) * self._page_size, len(sequence.tokens)
        # A window's pages are taken a step at a time. All others are taken for the whole prompt.
        stops = [
            min(length, start + self._token_budget) if _has_window(allocator) else length
            for allocator in allocators
        ]
        if not all(one.fits(prefix, stop, spare) for one, stop in zip(allocators, stops, strict=True)):
            return False
        sequence.tables, sequence.computed = [allocator.open(prefix) for allocator in allocators], start
        sequence.lane = cached.lane
        for table, stop in zip(sequence.tables, stops, strict=True):
            table.reserve(stop)
        if self._has_state:
            last = (length - 1 - _REPLY_OPENING_TOKENS) // self._page_size
            sequence.checkpoints = tuple(
                sorted({cached.shared_pages * self._page_size, last * self._page_size})
            )
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start
        self.waiting.remove(sequence)
        self.waiting.end_turn(sequence.group)
        self.running[sequence] = None
        self._shares[sequence.group] += 1
        return True

    def _rank_lanes(self, sequence: SequenceState) -> list[CachedPrefix]:
        """The lane with the longest prefix leads, unless it has its share of the batch. Then the emptiest."""
        prefixes = [self._find_prefix(sequence, lane) for lane in range(len(self.lanes))]
        if len(prefixes) > 1:
            loads, share = Counter(one.lane for one in self.running), cdiv(self._max_batch, len(prefixes))
            prefixes.sort(key=lambda one: (loads[one.lane] >= share, -len(one.digests), loads[one.lane]))
        return prefixes

    def _find_prefix(self, sequence: SequenceState, lane: int) -> CachedPrefix:
        digests = sequence.digests[: self._skippable_pages(sequence)]
        in_all = in_pages = set(range(len(digests) + 1))
        for allocator in self.lanes[lane]:
            resumable = allocator.resumable(digests)
            in_all = in_all & resumable
            if isinstance(allocator, PageAllocator):
                in_pages = in_pages & resumable
        return CachedPrefix(lane, digests[: max(in_all)], shared_pages=max(in_pages))

    def _prefix_is_coming(self, sequence: SequenceState, cached_pages: int) -> bool:
        """Whether a running prompt is about to compute a page that `sequence` could then skip."""
        skippable = self._skippable_pages(sequence)
        if cached_pages == skippable:
            return False
        for other in self.running:
            index = max(cached_pages, other.computed // self._page_size)
            if index < min(skippable, len(other.digests)) and other.digests[index] == sequence.digests[index]:
                return True
        return False

    def _skippable_pages(self, sequence: SequenceState) -> int:
        # The last token is always computed: its output chooses the next.
        tokens = len(sequence.tokens) - 1
        if sequence.outputs_seen is not None:
            tokens = min(tokens, sequence.outputs_seen)
        return tokens // self._page_size

    def _will_grow(self, sequence: SequenceState) -> bool:
        return cdiv(len(sequence.tokens), self._page_size) * self._page_size < sequence.limit

    def _has_less_than_its_share(self, sequence: SequenceState) -> bool:
        return self._shares[sequence.group] + 1 < max(self._shares.values(), default=0)

    def _preempt(self, lane: int | None = None) -> None:
        """Sends a sequence back to wait: one of `lane`, if only that lane's pages will help."""
        candidates = (one for one in reversed(self.running) if lane in (one.lane, None))
        youngest = max(candidates, key=lambda one: self._shares[one.group])
        self.remove(youngest)
        self.waiting.prepend(youngest)
        if youngest.group in self._shares:
            self.waiting.end_turn(youngest.group)
        self.preemptions += 1


def _has_window(allocator: Allocator) -> bool:
    return isinstance(allocator, PageAllocator) and allocator.window is not None
