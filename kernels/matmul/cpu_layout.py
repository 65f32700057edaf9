"""The order in which the CPU's kernels read a packed weight."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxq.kernels.backends.tiles import cdiv
from jaxq.kernels.weights.bits import word_count
from jaxq.kernels.weights.packed import NEUTRAL, Layout, PackedWeight

# These must equal the constants of native/kernel.h.
LINE_ROWS = 16
_STREAMS = 4
BLOCK_COLUMNS = 32
TALL_TILE_ROWS = _STREAMS * LINE_ROWS


@dataclass(frozen=True)
class CpuLayout(Layout):
    """Rows interleaved in tiles of 16 or 64, so that a vector's lanes are rows.

    Eight codes fill `bits` whole bytes, called a stream, so only bytes move. Codes are uint8
    `[tiles, steps, bits, 16, 4]`. The last axis has four streams: a row's next 32 columns in a tile of 16,
    and the same 8 columns of four rows, 16 apart, in a tile of 64. The other arrays are
    `[tiles, groups, rows]`.
    """

    rows: int

    def arrange(self, neutral: PackedWeight) -> PackedWeight:
        bits, blocks = neutral.code.bits, cdiv(neutral.shape[1], BLOCK_COLUMNS)
        tiles = cdiv(neutral.shape[0], self.rows)

        def in_tiles(leaf: jax.Array, width: int) -> jax.Array:
            padded = jnp.pad(leaf, [(0, tiles * self.rows - len(leaf)), (0, width - leaf.shape[1])])
            return padded.reshape(tiles, self.rows, width)

        def arrange_codes(words: jax.Array) -> jax.Array:
            streams = jax.lax.bitcast_convert_type(in_tiles(words, blocks * bits), jnp.uint8)
            streams = streams.reshape(tiles, self._bands, LINE_ROWS, -1, _STREAMS // self._bands, bits)
            return streams.transpose(0, 3, 5, 2, 1, 4).reshape(tiles, -1, bits, LINE_ROWS, _STREAMS)

        arranged = _map(neutral, arrange_codes, lambda leaf: in_tiles(leaf, leaf.shape[1]).swapaxes(1, 2))
        return dataclasses.replace(arranged, layout=self)

    def restore(self, weight: PackedWeight) -> PackedWeight:
        rows = weight.shape[0]

        def restore_codes(codes: jax.Array) -> jax.Array:
            by_row = self._in_bands(codes).transpose(0, 4, 3, 1, 2, 5)
            return _words(by_row.reshape(-1, *by_row.shape[3:])[:rows], weight)

        restored = _map(
            weight, restore_codes, lambda leaf: leaf.swapaxes(1, 2).reshape(-1, leaf.shape[1])[:rows]
        )
        return dataclasses.replace(restored, layout=NEUTRAL)

    def take(self, weight: PackedWeight, rows: jax.Array) -> PackedWeight:
        tile, row = jnp.divmod(rows_in_range(rows, weight), self.rows)
        band, lane = jnp.divmod(row, LINE_ROWS)
        taken = _map(
            weight,
            lambda codes: _words(self._in_bands(codes)[tile, :, :, lane, band], weight),
            lambda leaf: leaf[tile, :, row],
        )
        return dataclasses.replace(taken, shape=(len(rows), weight.shape[1]), layout=NEUTRAL)

    @property
    def _bands(self) -> int:
        return self.rows // LINE_ROWS

    def _in_bands(self, codes: jax.Array) -> jax.Array:
        return codes.reshape(*codes.shape[:-1], self._bands, _STREAMS // self._bands)


def rows_in_range(rows: jax.Array, weight: PackedWeight) -> jax.Array:
    """Wrapped and clamped as by indexing, so that they never reach the padding."""
    rows = jnp.asarray(rows, jnp.int32)
    return jnp.clip(jnp.where(rows < 0, rows + weight.shape[0], rows), 0, weight.shape[0] - 1)


def _map(
    weight: PackedWeight,
    on_codes: Callable[[jax.Array], jax.Array],
    on_factors: Callable[[jax.Array], jax.Array],
) -> PackedWeight:
    factors = jax.tree.map(
        lambda leaf: on_factors(jnp.asarray(leaf)), dataclasses.replace(weight, codes=None)
    )
    return dataclasses.replace(factors, codes=on_codes(jnp.asarray(weight.codes)))


def _words(codes: jax.Array, weight: PackedWeight) -> jax.Array:
    """Bytes `[rows, steps, bits, streams]` as the neutral layout's words."""
    rows, steps, bits, streams = codes.shape
    quads = codes.swapaxes(2, 3).reshape(rows, steps * bits * streams // 4, 4)
    return jax.lax.bitcast_convert_type(quads, jnp.uint32)[:, : word_count(weight.shape[1], bits)]
