"""The order in which the CPU's kernels read a compact weight, and what they are told of its form."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels.backends.tiles import cdiv
from jaxq.kernels.matmul.cpu_layout import LINE_ROWS, rows_in_range
from jaxq.kernels.weights import narrowing
from jaxq.kernels.weights.codes import Code
from jaxq.kernels.weights.compact import COMPACT_FORMS, CompactForm
from jaxq.kernels.weights.narrowing import Arrays
from jaxq.kernels.weights.packed import NEUTRAL, Layout, PackedWeight

# In the codes that the kernel makes of a codebook's ranks, this bit is the flip.
_FLIP = 8


@dataclass(frozen=True)
class CompactLayout(Layout):
    """The arrays of `weights/narrowing.py`, and the floats, each as `[tiles, width, 16 rows]`.

    The kernel widens one tile at a time to a short tile of `CpuLayout`, which stays in the cache.
    """

    rows: int = LINE_ROWS

    def arrange(self, neutral: PackedWeight) -> PackedWeight:
        tiles = cdiv(neutral.shape[0], self.rows)

        def in_tiles(leaf: jax.Array) -> jax.Array:
            padded = jnp.pad(leaf, [(0, tiles * self.rows - len(leaf)), (0, 0)])
            return padded.reshape(tiles, self.rows, leaf.shape[1]).swapaxes(1, 2)

        # A tile at a time, so that the temporaries stay in the cache.
        narrow = partial(jax.lax.map, partial(narrowing.narrow, form=_form(neutral)))
        return dataclasses.replace(_changed(jax.tree.map(in_tiles, neutral), narrow), layout=self)

    def restore(self, weight: PackedWeight) -> PackedWeight:
        tiled = _changed(weight, partial(jax.lax.map, _widening(weight)))
        restored = jax.tree.map(lambda a: a.swapaxes(1, 2).reshape(-1, a.shape[1])[: weight.shape[0]], tiled)
        return dataclasses.replace(restored, layout=NEUTRAL)

    def take(self, weight: PackedWeight, rows: jax.Array) -> PackedWeight:
        tile, row = jnp.divmod(rows_in_range(rows, weight), self.rows)
        narrow = jax.tree.map(lambda leaf: jnp.asarray(leaf)[tile, :, row].T, weight)
        taken = jax.tree.map(jnp.transpose, _changed(narrow, _widening(weight)))
        return dataclasses.replace(taken, shape=(len(rows), weight.shape[1]), layout=NEUTRAL)

    def nbytes(self, neutral: PackedWeight) -> int:
        return narrowing.describe_narrow(neutral).nbytes


def widened_code(weight: PackedWeight) -> Code:
    """That of a tile once the kernel has widened it. Stored flips join their ranks in codes of four bits."""
    codebook = _form(weight).codebook
    if not codebook or not codebook.flip_bits:
        return weight.code
    levels = weight.code.level_table()
    return Code.of_levels(
        levels[np.concatenate([np.resize(codes, _FLIP) for codes in (codebook.plain, codebook.flipped)])]
    )


def form_numbers(weight: PackedWeight) -> np.ndarray:
    """A `CompactForm` of native/kernel.h, and then its codebook's entries, two to an int32."""
    form = _form(weight)
    book, scales, biases = form.codebook, form.scales or range(0), form.biases or range(0)
    numbers = [form.is_ternary, *((book.size, book.index_bits, book.flip_bits) if book else (0, 0, 0))]
    numbers += [scales.start, scales.step, biases.start, biases.step]
    return np.concatenate([numbers, narrowing.entries(book).view(np.int32) if book else []]).astype(np.int32)


def _form(weight: PackedWeight) -> CompactForm:
    assert weight.compact
    return COMPACT_FORMS[weight.compact]


def _widening(weight: PackedWeight) -> Callable[[Arrays], Arrays]:
    return partial(narrowing.widen, form=_form(weight), columns=weight.shape[1])


def _changed(weight: PackedWeight, change: Callable[[Arrays], Arrays]) -> PackedWeight:
    arrays = {name: getattr(weight, name) for name in narrowing.narrowed_names(_form(weight))}
    return dataclasses.replace(weight, **change(arrays))  # type: ignore[arg-type]
