"""Who holds which page of the KV cache, and which prefix each full page stands for."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    """A page that nobody holds keeps its contents, and can be found by its digest until it is reused."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._free = OrderedDict.fromkeys(range(size))  # The first is the next to be reused.
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)

    def acquire(self, shared: Sequence[int], fresh: int) -> list[int] | None:
        """`shared` and then `fresh` empty pages, all now held; or None if they do not fit."""
        if fresh + sum(page in self._free for page in shared) > self.free:
            return None
        for page in shared:
            self._free.pop(page, None)
        empty = [self._free.popitem(last=False)[0] for _ in range(fresh)]
        for page in empty:
            if page in self._digest_of:
                del self._page_of[self._digest_of.pop(page)]
        for page in (pages := [*shared, *empty]):
            self._holders[page] += 1
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a full page to later sequences with the same prefix."""
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def release(self, pages: Sequence[int]) -> None:
        # A prefix's last pages are reused first, since they are useless without the earlier ones.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digest_of)

    def forget_prefixes(self) -> None:
        self._page_of.clear()
        self._digest_of.clear()


def chain_digest(before: bytes, tokens: Iterable[int]) -> bytes:
    """Names a page by its tokens and all those before it. SHA-256, so that no client can forge a match."""
    return hashlib.sha256(before + array("q", tokens).tobytes()).digest()
