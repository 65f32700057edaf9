"""The bit streams of `kernels/bits.py` for billions of codes on the host: eight at a time, in one uint64.

Rows must have a multiple of 32 codes.
"""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jaxq.kernels.packed import PackedWeight

# A slab's temporaries stay in the processor's cache.
_SLAB_WEIGHTS = 2**18


def pack_bytes(codes: np.ndarray, bits: int) -> np.ndarray:
    """uint8 codes `[rows, n]` to uint32 words."""
    lanes: np.ndarray = np.ascontiguousarray(codes).view(np.uint64)
    for mask, gap in _steps(bits):
        low = lanes & mask
        lanes = low | (lanes ^ low) >> gap
    return np.ascontiguousarray(_low_bytes(lanes, bits)).view(np.uint8).view(np.uint32)


def unpack_bytes(words: np.ndarray, bits: int) -> np.ndarray:
    runs = np.ascontiguousarray(words).view(np.uint8).view(f"V{bits}")
    lanes: np.ndarray = np.zeros(runs.shape, np.uint64)
    _low_bytes(lanes, bits)[...] = runs
    for mask, gap in reversed(_steps(bits)):
        low = lanes & mask
        lanes = low | (lanes ^ low) << gap
    return lanes.view(np.uint8)


def _steps(bits: int) -> list[tuple[int, int]]:
    """For runs of 1, 2 and 4 codes: the bits of every other run, and the gap between it and the next."""
    return [
        (sum(2 ** (run * bits) - 1 << start for start in range(0, 64, 16 * run)), run * (8 - bits))
        for run in (1, 2, 4)
    ]


def _low_bytes(lanes: np.ndarray, count: int) -> np.ndarray:
    return lanes.view(np.dtype({"names": ["low"], "formats": [f"V{count}"], "itemsize": 8}))["low"]


def slabs(shape: tuple[int, ...], bits: int = 8) -> Iterator[slice]:
    """Runs of a matrix's rows. One-bit codes are never unpacked, so more of them fit."""
    rows, columns = shape
    step = max(1, _SLAB_WEIGHTS * (16 if bits == 1 else 1) // columns)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def rows_of(weight: PackedWeight, rows: slice) -> PackedWeight:
    part = jax.tree.map(lambda leaf: leaf[rows], weight)
    return dataclasses.replace(part, shape=(len(part.codes), weight.shape[1]))
