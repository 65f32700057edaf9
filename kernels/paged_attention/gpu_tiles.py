"""What the two GPU kernels share: how a step is cut into thread blocks, and how their results are joined.

A thread block takes 64 rows of one tile and key head past one split of the tile's keys. Decoding fills only
a few of those rows, but the tensor cores still outrun the memory that the keys come from. The sums for a head
wider than 128 do not fit in the registers, so each strip of its values has a thread block of its own.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxq.kernels.attention.gpu_softmax import GpuSoftmax, exponent_rates, filled_rows
from jaxq.kernels.backends import dispatch, hopper
from jaxq.kernels.paged_attention.cache import PagedCache
from jaxq.kernels.paged_attention.queries import Queries
from jaxq.kernels.paged_attention.tiles import QueryTiles, count_tiles, cut_into_tiles, from_tiles, to_blocks
from jaxq.kernels.sequences import Sequences

ROWS = hopper.WGMMA_ROWS

_BLOCKS_PER_MULTIPROCESSOR = 2  # Keys are split until each has this many thread blocks.
_FEWEST_SPLIT_KEYS = 256  # A shorter split would not pay for joining its result.
_WIDEST_STRIP = 128  # A thread block's registers hold this many columns of the output.
# This stands for the logarithm of zero, in a split that saw no key.
NOTHING = -1e30


class Partials(NamedTuple):
    """The results of the splits, each normalised over its own keys."""

    mixed: Any  # [splits, tiles, kv_heads, rows, width]
    log_totals: Any  # float32 [splits, tiles, kv_heads, ROWS]: to base 2, of the sum of exp(logit)


@dataclass(frozen=True)
class LaunchShape:
    """All that is static about a launch."""

    tiles: int
    kv_heads: int
    splits: int
    strips: int
    strip_width: int
    block_tokens: int
    group: int
    page_size: int
    window: int | None
    scale: float

    @classmethod
    def of(cls, queries: Queries, cache: PagedCache, sequences: Sequences) -> Self:
        tokens, kv_heads, group, width = queries.values.shape
        block_tokens = 1 if sequences.decoding else ROWS // group
        tiles, strip_width = count_tiles(sequences, tokens, block_tokens), math.gcd(width, _WIDEST_STRIP)
        strips = width // strip_width
        room = dispatch.target_chip().multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        most_keys = queries.window or sequences.page_table.shape[1] * cache.page_size
        splits = max(1, min(room // (tiles * kv_heads * strips), most_keys // _FEWEST_SPLIT_KEYS))
        sizes = (tiles, kv_heads, splits, strips, strip_width, block_tokens, group, cache.page_size)
        return cls(*sizes, queries.window, queries.scale)

    @property
    def grid(self) -> dict[str, int]:
        """The strips of a head run together, so that its keys come from memory once."""
        return {"tile": self.tiles, "head": self.kv_heads, "split": self.splits, "strip": self.strips}

    def cut(self, queries: Queries, sequences: Sequences) -> jax.Array:
        """The tiles, stacked. XLA computes that once a step, but a constant field again for each layer."""
        tiles = cut_into_tiles(sequences, queries.tokens, self.block_tokens, self.page_size, self.window)
        return jnp.stack(tiles, axis=1)

    def row_scales(self, queries: Queries) -> jax.Array | None:
        """Float32 `[blocks, kv_heads, ROWS]`."""
        return None if queries.scales is None else to_blocks(queries.scales, self.block_tokens, ROWS)[..., 0]

    def partials(self, rows: int, dtype: DTypeLike) -> Partials:
        """Gives the results' shapes. With only one split, the result is rounded to `dtype` at once."""
        leading, width = (self.splits, self.tiles, self.kv_heads), self.strips * self.strip_width
        return Partials(
            jax.ShapeDtypeStruct((*leading, rows, width), dtype if self.splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((*leading, ROWS), jnp.float32),
        )

    def joined(self, partials: Partials, queries: Queries, sequences: Sequences) -> jax.Array:
        """The output, shaped like `queries.values`."""

        def by_token(rows: jax.Array) -> jax.Array:
            return from_tiles(rows, sequences, queries.tokens, self.block_tokens, self.group)

        mixed = jax.vmap(by_token)(partials.mixed).astype(jnp.float32)
        log_totals = jnp.broadcast_to(jax.vmap(by_token)(partials.log_totals[..., None]), mixed.shape)
        # One reduction of both is one launch, where a maximum and then a sum would be two.
        output, log_total = jax.lax.reduce((mixed, log_totals), (0.0, NOTHING), join, (0,))
        if queries.sinks is not None:
            output /= 1 + jnp.exp2(queries.sinks * math.log2(math.e) - log_total)
        return output


def page_arrays(cache: PagedCache) -> dict[str, Any]:
    names = ("keys", "values", "key_scales", "value_scales")
    return {name: getattr(cache, name) for name in names if getattr(cache, name) is not None}


def valid_pages(sequences: Sequences, cache: PagedCache) -> jax.Array:
    """The page table, with every entry inside the cache.

    Clipping here also gives it a buffer of its own. XLA hands a kernel a slice of the step's upload where it
    lies, but Mosaic refuses to run on an operand that is not aligned to 256 bytes.
    """
    return jnp.clip(sequences.page_table, 0, len(cache.keys) - 1)


def log_totals(softmax: GpuSoftmax, rates: jax.Array) -> jax.Array:
    return jnp.maximum(softmax.peak * rates + jnp.log(softmax.total) * math.log2(math.e), NOTHING)


def join(a: tuple[jax.Array, jax.Array], b: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Two results, each with the logarithm of its total, as one."""
    peak = jnp.maximum(a[1], b[1])
    weight_a, weight_b = jnp.exp2(a[1] - peak), jnp.exp2(b[1] - peak)
    total = weight_a + weight_b
    return (a[0] * weight_a + b[0] * weight_b) / total, peak + jnp.log2(total)


class Work:
    """Inside a kernel: this thread block's part of the step, which it takes `step_keys` keys at a time.

    The tile's last `unwritten` keys are not in the cache yet, and are masked.
    """

    def __init__(
        self, layout: LaunchShape, tiles: Any, page_table: Any, step_keys: int, unwritten: int = 0
    ) -> None:
        self.layout, self._page_table, self._step_keys = layout, page_table, step_keys
        self.index, self.head, self.split, self.strip = map(jax.lax.axis_index, layout.grid)
        self.tile = QueryTiles(*(tiles[self.index, field] for field in range(len(QueryTiles._fields))))
        self.columns = pl.ds(self.strip * layout.strip_width, layout.strip_width)
        # The splits share the keys that are in use, however large the cache is.
        begin = self.tile.begin - jax.lax.rem(self.tile.begin, layout.page_size)
        all_steps = pl.cdiv(self.tile.end - begin, step_keys)
        share = pl.cdiv(all_steps, layout.splits)
        self._first_key = begin + self.split * share * step_keys
        self.steps = jnp.clip(all_steps - self.split * share, 0, share)
        self.has_last_key = (self.steps > 0) & (self.first_key(self.steps) >= self.tile.end)
        self._written_end = self.tile.end - unwritten

    def first_key(self, step: Any) -> jax.Array:
        return self._first_key + step * self._step_keys

    def in_use(self, step: Any) -> jax.Array:
        """How many keys there are from a step's first on. The slots after them may hold anything."""
        return self._written_end - self.first_key(step)

    def page_of(self, key: Any) -> jax.Array:
        """Keys past the tile's last are given its page again."""
        entry = jax.lax.div(jnp.minimum(key, self.tile.end - 1), self.layout.page_size)
        return self._page_table[self.tile.sequence, entry]

    def rates(self, row_scales: Any) -> jax.Array:
        if row_scales is None:
            return exponent_rates(filled_rows(self.layout.scale))
        return exponent_rates(hopper.per_row(row_scales.at[self.tile.block, self.head]) * self.layout.scale)

    def visible(self, step: Any) -> jax.Array:
        """Which of a step's keys each row sees."""
        shape, group, window = (ROWS, self._step_keys), self.layout.group, self.layout.window
        first_key, keys = self.first_key(step), hopper.indices(shape, 1)
        # How far each row is ahead of each key, in rows, of which a token has `group`.
        ahead = hopper.indices(shape, 0) - keys * group + (self.tile.position - first_key) * group
        visible = (ahead >= 0) & (keys < self.in_use(step))
        return visible & (ahead < window * group) if window else visible

    def finish(self, softmax: GpuSoftmax, rates: jax.Array, partials: Partials) -> tuple[jax.Array, Any]:
        """Stores the rows' totals. Gives their results, and the place in `partials` where those belong."""
        place = self.split, self.index, self.head

        @pl.when(self.strip == 0)
        def _() -> None:
            partials.log_totals[place] = log_totals(softmax, rates)

        return softmax.result().astype(partials.mixed.dtype), partials.mixed.at[*place, :, self.columns]
