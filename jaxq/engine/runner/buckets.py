"""The few sizes that steps are padded to, so that nothing compiles after warm-up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from jaxq.errors import JaxqError
from jaxq.kernels.backends import dispatch
from jaxq.kernels.backends.tiles import cdiv

MOST_SEQUENCES = 4096
# Each drafted token takes a row, and a CPU pays for every token that a step is padded with.
_FEWEST_DRAFT_ROWS = 16
# A step with more rows is bound by arithmetic, so drafts would slow it down.
_MOST_DRAFT_ROWS = 64
# A draft and the token before it fill a bucket at each of these lengths.
DRAFT_LENGTHS = (0, 1, 3, 7, 15)

# The default `max_batch`, and the fewest tokens that a step with prompts may hold. A CPU is bound by
# arithmetic long before an accelerator is, and a larger step there only delays the streams.
_ACCELERATOR_BATCH, _ACCELERATOR_TOKENS = 256, 2048
_CPU_BATCH, _CPU_TOKENS = 16, 128
# The smallest step with prompts.
_FEWEST_ACCELERATOR_TOKENS, _FEWEST_CPU_TOKENS = 64, 32


@dataclass(frozen=True)
class Buckets:
    """The `rows` whose logits a step computes, and its `tokens` unless it only decodes.

    A step has at most `max_batch` sequences.
    """

    rows: tuple[int, ...]
    tokens: tuple[int, ...]
    on_accelerator: bool
    max_batch: int
    long_tokens: tuple[int, ...] = ()  # Sizes past `tokens`, for a picture that no step may cut.

    @classmethod
    def for_device(cls, max_batch: int | None = None, speculates: bool = False) -> Self:
        if max_batch and max_batch > MOST_SEQUENCES:
            raise JaxqError(f"max_batch is {max_batch}: give at most {MOST_SEQUENCES}")
        if on_accelerator():
            # A whole model is compiled for each number of rows, and a matrix unit's tile has at least 8.
            # A lone row is padded to two: for one, XLA splits each norm into several launches.
            max_batch = max_batch or _ACCELERATOR_BATCH
            rows = [2, 8, *_growing(32, factor=2, enough=max_batch)]
            tokens = _growing(
                _FEWEST_ACCELERATOR_TOKENS, factor=2, enough=max(_ACCELERATOR_TOKENS, 2 * max_batch)
            )
        else:
            max_batch = max_batch or _CPU_BATCH
            rows = _growing(1, factor=2, enough=max(max_batch, _FEWEST_DRAFT_ROWS))
            tokens = _growing(_FEWEST_CPU_TOKENS, factor=4, enough=max(_CPU_TOKENS, 2 * max_batch))
        most_rows = max(max_batch, _FEWEST_DRAFT_ROWS) if speculates else max_batch
        rows = [*(size for size in rows if size < most_rows), most_rows]
        if speculates and not on_accelerator():
            tokens = [*_growing(2, factor=2, enough=_FEWEST_DRAFT_ROWS), *tokens]
        return cls(tuple(rows), tuple(tokens), on_accelerator(), max_batch)

    def with_whole_pictures(self, lengths: Sequence[int]) -> Self:
        """Adds sizes that hold a picture of each of `lengths` beside a batch of decoding tokens."""
        unit = _FEWEST_ACCELERATOR_TOKENS if self.on_accelerator else _FEWEST_CPU_TOKENS
        sizes = {cdiv(length + self.max_batch - 1, unit) * unit for length in lengths}
        return replace(self, long_tokens=tuple(sorted(size for size in sizes if size > self.token_budget)))

    @property
    def all_tokens(self) -> tuple[int, ...]:
        return self.tokens + self.long_tokens

    @property
    def draft_rows(self) -> int:
        """The most tokens in a step that verifies drafts."""
        return min(self.rows[-1], _MOST_DRAFT_ROWS)

    @property
    def token_budget(self) -> int:
        return self.tokens[-1]

    def step_size(self, wanted: int, decoding: int) -> int:
        """How many of the `wanted` tokens to take. A CPU pays in full for padding, and prefers to wait."""
        padded = round_up(wanted, self.tokens)
        smaller = [size for size in self.tokens if 2 * decoding <= size < padded]
        if self.on_accelerator or not smaller or wanted > padded - smaller[-1]:
            return wanted
        return smaller[-1]


def on_accelerator() -> bool:
    return dispatch.target_device_kind() != "cpu"


def round_up(size: int, sizes: Sequence[int]) -> int:
    return next(bucket for bucket in sizes if bucket >= size)


def _growing(first: int, factor: int, enough: int) -> list[int]:
    sizes = [first]
    while sizes[-1] < enough:
        sizes.append(factor * sizes[-1])
    return sizes
