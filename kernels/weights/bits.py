"""Rows of small codes as little-endian bit streams, on NumPy and JAX arrays alike.

Code `j` of a row takes bits `j * bits` onwards, and bit `n` of the stream is bit `n % 32` of word `n // 32`.
"""

import math
from typing import Any

import numpy as np

from jaxq.kernels.backends.tiles import cdiv

WORD_BITS = 32


def word_count(codes: int, bits: int) -> int:
    return cdiv(codes * bits, WORD_BITS)


def pack_bits(codes: Any, bits: int) -> Any:
    """Unsigned codes `[..., n]` to uint32 words `[..., word_count(n, bits)]`."""
    xp = codes.__array_namespace__()
    word, shift = _period(bits)
    runs = _in_runs(codes.astype(np.uint32), len(word))
    words = [0] * word_count(len(word), bits)
    for j in range(len(word)):
        words[word[j]] |= runs[..., j] << shift[j]
        if shift[j] + bits > WORD_BITS:
            words[word[j] + 1] |= runs[..., j] >> (WORD_BITS - shift[j])
    return _joined(xp.stack(words, axis=-1))[..., : word_count(codes.shape[-1], bits)]


def unpack_bits(words: Any, bits: int, count: int) -> Any:
    """The first `count` codes of each row of uint32 words, as uint8."""
    word, shift = _period(bits)
    runs = _in_runs(words, word_count(len(word), bits))
    if WORD_BITS % bits == 0:
        codes = runs >> shift
    else:
        # Shifted in two steps, since a shift by the whole word is undefined.
        spill = _words_at(runs, np.minimum(word + 1, word[-1])) << 1 << (WORD_BITS - 1 - shift)
        codes = _words_at(runs, word) >> shift | spill
    return _joined((codes & (2**bits - 1)).astype(np.uint8))[..., :count]


def _period(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The word and the shift of each code, up to the first that ends with its word."""
    return np.divmod(np.arange(0, math.lcm(bits, WORD_BITS), bits, dtype=np.uint32), WORD_BITS)


def _words_at(runs: Any, indices: np.ndarray) -> Any:
    if isinstance(runs, np.ndarray):
        return runs[..., indices]
    # On a GPU, XLA writes a gather's result out in full, but fuses a choice among slices.
    chosen = runs[..., :1]
    for index in range(1, runs.shape[-1]):
        chosen = runs.__array_namespace__().where(indices == index, runs[..., index : index + 1], chosen)
    return chosen


def _in_runs(rows: Any, length: int) -> Any:
    if missing := -rows.shape[-1] % length:
        rows = rows.__array_namespace__().pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, missing)])
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // length, length)


def _joined(runs: Any) -> Any:
    return runs.reshape(*runs.shape[:-2], runs.shape[-2] * runs.shape[-1])
