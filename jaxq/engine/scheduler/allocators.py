"""Which pages and slots each sequence holds. There is one allocator for each group of a model's layers.

An allocator says where a sequence could resume from the prefix cache, and opens a table there. The table
then grows before each step (`reserve`) and shares or frees what the step has finished with (`advance`).
A step that verifies a draft adds `reserve_draft`, advances by its first token, and ends with `accept_draft`.
A draft model's guesses are never kept: they start with `reserve_scratch`, and end with `rewind`.
Steps run in order on the device, so a page may be given away as soon as its last reader has been launched.
"""

from array import array
from collections.abc import Collection, Sequence

from jaxq.engine.scheduler.pages import PagePool
from jaxq.kernels.backends.tiles import cdiv


class PageAllocator:
    """Pages of keys and values. With a `window`, a sequence holds only those that it can still see.

    Where a mesh divides attention by sequences, each `lane` has an allocator, and numbers its pages after the
    lane before.
    """

    def __init__(self, pages: int, page_size: int, window: int | None = None, lane: int = 0) -> None:
        self.pool = PagePool(pages, first=lane * pages)
        self.page_size, self.window, self.lane = page_size, window, lane

    def first_visible(self, position: int) -> int:
        """The index of the first page that the token at `position` reads."""
        return 0 if self.window is None else max(position - self.window + 1, 0) // self.page_size

    def resumable(self, digests: Sequence[bytes]) -> set[int]:
        """The numbers of pages, of those that `digests` name, after which a sequence could start."""
        counts, found_from = {0}, 0
        for count, digest in enumerate(digests, 1):
            if digest not in self.pool:
                if self.window is None:
                    break
                found_from = count
            if found_from <= self.first_visible(count * self.page_size):
                counts.add(count)
        return counts

    def fits(self, prefix: Sequence[bytes], stop: int, spare: int) -> bool:
        """Whether a table can be opened after `prefix` and reach `stop`, with `spare` pages left over."""
        return self.pool.fits(self._visible(prefix), cdiv(stop, self.page_size) - len(prefix) + spare)

    def open(self, prefix: Sequence[bytes]) -> "PageTable":
        shared = self._visible(prefix)
        self.pool.share(shared)
        return PageTable(self, len(prefix) - len(shared), shared)

    def _visible(self, prefix: Sequence[bytes]) -> list[int]:
        return self.pool.find(prefix[self.first_visible(len(prefix) * self.page_size) :])


class PageTable:
    """One sequence's pages, by position. The `entries` before `first` are no longer its own."""

    def __init__(self, allocator: PageAllocator, first: int, pages: list[int]) -> None:
        self.entries, self.first = array("i", [0] * first + pages), first
        self._allocator, self._pool, self._page_size = allocator, allocator.pool, allocator.page_size

    def reserve(self, stop: int) -> bool:
        missing = stop - len(self.entries) * self._page_size
        if missing <= 0:
            return True
        pages = self._pool.allocate(cdiv(missing, self._page_size))
        self.entries.extend(pages or ())
        return pages is not None

    def reserve_draft(self, start: int, stop: int, length: int) -> bool:
        return self.reserve(stop)

    def accept_draft(self, start: int, stop: int, digests: Sequence[bytes], is_followed: bool) -> None:
        self.advance(start, stop, digests, ())

    def reserve_scratch(self, stop: int) -> bool:
        return self.reserve(stop)

    def rewind(self) -> None:
        """Keys and values past the sequence's end are never read, and are written again."""

    def advance(self, start: int, stop: int, digests: Sequence[bytes], checkpoints: Collection[int]) -> None:
        for index in range(start // self._page_size, stop // self._page_size):
            self._pool.publish(self.entries[index], digests[index])
        if self._allocator.window and (first := self._allocator.first_visible(stop)) > self.first:
            self._pool.release(self.entries[self.first : first])
            self.first = first

    def close(self) -> None:
        self._pool.release(self.entries[self.first :])


class StateAllocator:
    """Slots of recurrent state. A checkpoint is a slot that was left as it stood at the end of a page."""

    lane = None  # It serves all lanes.

    def __init__(self, slots: int, page_size: int) -> None:
        self.pool, self.page_size = PagePool(slots), page_size

    def resumable(self, digests: Sequence[bytes]) -> set[int]:
        return {0} | {count for count, digest in enumerate(digests, 1) if digest in self.pool}

    def fits(self, prefix: Sequence[bytes], stop: int, spare: int) -> bool:
        """State does not grow, so it needs nothing to spare."""
        return self.pool.fits(self.pool.find(prefix[-1:]), 1)

    def open(self, prefix: Sequence[bytes]) -> "StateTable":
        checkpoint = self.pool.find(prefix[-1:])
        self.pool.share(checkpoint)
        slots = checkpoint or self.pool.allocate(1)
        assert slots
        return StateTable(self, slots[0])


class StateTable:
    """`entries` are the slot that one sequence's next step reads, and the slot that it writes.

    They differ only after a checkpoint, whose state is thus kept without being copied. Each token of a draft
    adds a slot, for the state after it, so the sequence can go on from whichever was the last to be right.
    """

    def __init__(self, allocator: StateAllocator, slot: int) -> None:
        self.entries = array("i", [slot, slot])
        self._pool, self._page_size = allocator.pool, allocator.page_size
        self._latest: bytes | None = None
        self._unverified: list[int] = []  # The slots of the draft that has been launched.
        self._before_scratch: int | None = None

    def reserve(self, stop: int) -> bool:
        pool, slot = self._pool, self.entries[1]
        is_shared, digest = pool.holders(slot) > 1, pool.digest_of(slot)
        if not is_shared and digest is None:
            return True
        if fresh := pool.allocate(1):
            self.entries[1] = fresh[0]
            return True
        # With no slot to move to, the checkpoint is given up, unless another sequence is about to read it.
        if not is_shared:
            pool.withdraw(digest)
        return not is_shared

    def reserve_draft(self, start: int, stop: int, length: int) -> bool:
        """The slots of a draft in flight serve again, but for one that may become a checkpoint."""
        reused = [slot for end, slot in enumerate(self._unverified, start + 1) if end % self._page_size]
        reused = reused[:length]
        if (fresh := self._pool.allocate(length - len(reused))) is None:
            return False
        self._pool.share(reused)
        self.entries.extend(reused + fresh)
        return True

    def accept_draft(self, start: int, stop: int, digests: Sequence[bytes], is_followed: bool) -> None:
        """If the next step has been launched, the device has already found it the slot to read."""
        accepted = self._unverified[: stop - start]
        for end, slot in enumerate(accepted, start + 1):
            self._publish(slot, end, digests, ())
        if accepted and not is_followed:
            self._pool.share(accepted[-1:])
            self._pool.release(list(set(self.entries)))
            self.entries[0] = self.entries[1] = accepted[-1]
        self._pool.release(self._unverified)
        self._unverified = []

    def reserve_scratch(self, stop: int) -> bool:
        read, written = self.entries
        if self._before_scratch is not None:  # A later guess goes on in place.
            self.entries[0] = written
            return True
        slots = self._pool.allocate(1) if read == written else [written]
        if slots:
            self._before_scratch, self.entries[1] = read, slots[0]
        return bool(slots)

    def rewind(self) -> None:
        if self._before_scratch is not None:
            self._pool.release([self.entries[1]])
            self.entries[0] = self.entries[1] = self._before_scratch
            self._before_scratch = None

    def advance(self, start: int, stop: int, digests: Sequence[bytes], checkpoints: Collection[int]) -> None:
        read, written, *self._unverified = self.entries
        del self.entries[2:]
        if read != written:
            self._pool.release([read])
            self.entries[0] = written
        self._publish(written, stop, digests, checkpoints)

    def close(self) -> None:
        self.rewind()
        self._pool.release([*set(self.entries[:2]), *self.entries[2:], *self._unverified])

    def _publish(self, slot: int, stop: int, digests: Sequence[bytes], checkpoints: Collection[int]) -> None:
        """The `checkpoints` are kept. Of the other ends of pages that a step stops at, only the latest is."""
        if stop % self._page_size:
            return
        digest = digests[stop // self._page_size - 1]
        if self._pool.publish(slot, digest) and stop not in checkpoints:
            self._pool.withdraw(self._latest)
            self._latest = digest


Allocator = PageAllocator | StateAllocator
Table = PageTable | StateTable
