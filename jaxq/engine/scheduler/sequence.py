"""A sequence as the scheduler sees it, and the queue in which it waits."""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxq.engine.request import Picture
from jaxq.engine.scheduler.allocators import Table
from jaxq.engine.scheduler.pages import chain_digest
from jaxq.models.language.adapters import NO_ADAPTER

_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(eq=False, slots=True)
class SequenceState:
    """The first `computed` of `tokens` are in the cache, or in a step that has been launched.

    No more than `limit` are ever computed. With `outputs_seen`, the prompt's outputs are wanted, and only so
    many tokens may be skipped as cached. While the device is choosing the next token, `pending_row` is its
    row in that step. A `draft` is a guess at the tokens that follow, which a step may compute too.
    Once that step is launched they count as `unverified`, and not as `computed`.
    """

    tokens: list[int]
    limit: int
    group: Hashable = field(default_factory=object)
    outputs_seen: int | None = None
    adapter: int = NO_ADAPTER
    salt: bytes = b""  # From `salt_digest`.
    pictures: Sequence[Picture] = ()
    vectors: dict[int, np.ndarray] = field(default_factory=dict)  # Of the encoded pictures, by their starts.
    draft: list[int] = field(default_factory=list)
    unverified: int = 0
    pending_row: int | None = None
    computed: int = 0
    cached_tokens: int | None = None
    tables: list[Table] = field(default_factory=list)  # One for each allocator, while it runs.
    lane: int = 0  # Whose pages those are.
    checkpoints: tuple[int, ...] = ()  # The positions, in order, at which its recurrent state is to be kept.
    digests: list[bytes] = field(default_factory=list)

    def tokens_and_draft(self, start: int, stop: int) -> list[int]:
        known = len(self.tokens)
        return self.tokens[start:stop] + self.draft[max(start - known, 0) : max(stop - known, 0)]

    def pictures_in(self, start: int, stop: int) -> list[Picture]:
        """The pictures that have any of these tokens."""
        return [picture for picture in self.pictures if picture.start < stop and start < picture.stop]

    def hash_pages(self, page_size: int) -> None:
        """Digests the new full pages. Another adapter, salt or picture gives other digests."""
        for start in range(len(self.digests) * page_size, len(self.tokens) - page_size + 1, page_size):
            before = (
                self.digests[-1] if start else self.adapter.to_bytes(_DIGEST_BYTES, signed=True) + self.salt
            )
            if self.pictures:
                before = _with_pictures(before, self.pictures_in(start, start + page_size))
            self.digests.append(chain_digest(before, self.tokens[start : start + page_size]))


def salt_digest(cache_salt: str) -> bytes:
    """Its length is fixed, so that no salt can pass for a page of tokens."""
    return hashlib.sha256(cache_salt.encode()).digest() if cache_salt else b""


def _with_pictures(digest: bytes, pictures: list[Picture]) -> bytes:
    """All pictures have the same placeholder tokens, so a page's digest covers their contents too."""
    if not pictures:
        return digest
    described = [digest, *((int(one.start), int(one.length), one.grid, one.digest) for one in pictures)]
    return hashlib.sha256(repr(described).encode()).digest()


class Span(NamedTuple):
    """The tokens `start` to `stop` of a sequence, which a step computes."""

    sequence: SequenceState
    start: int
    stop: int


class FairQueue:
    """Waiting sequences: in order within each group, and the groups take turns."""

    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, deque[SequenceState]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def append(self, sequence: SequenceState) -> None:
        self._groups.setdefault(sequence.group, deque()).append(sequence)
        self._length += 1

    def prepend(self, sequence: SequenceState) -> None:
        self._groups.setdefault(sequence.group, deque()).appendleft(sequence)
        self._groups.move_to_end(sequence.group, last=False)
        self._length += 1

    def end_turn(self, group: Hashable) -> None:
        """Puts what the group still has waiting behind all other groups."""
        if group in self._groups:
            self._groups.move_to_end(group)

    def remove(self, sequence: SequenceState) -> None:
        self._groups[sequence.group].remove(sequence)
        if not self._groups[sequence.group]:
            del self._groups[sequence.group]
        self._length -= 1

    def first(self, running: Mapping[Hashable, int], skipped: Container[Hashable]) -> SequenceState | None:
        """The next of the group that has the fewest sequences `running`."""
        sharing = []
        for group, sequences in self._groups.items():
            if group in skipped:
                continue
            if group not in running:
                return sequences[0]
            sharing.append(sequences[0])
        return min(sharing, key=lambda sequence: running[sequence.group], default=None)
