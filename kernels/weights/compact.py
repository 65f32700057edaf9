"""The compact forms: what is known of some types' arrays, by which a layout may keep them in fewer bits.

A neutral weight has a code for each weight and a byte for each small scale, which every kernel can read.
Several of GGUF's types use only a few of the values that those could hold. A weight that names its form
here promises to hold no others, and `narrowing.py` then takes it back to the size that it has in a file.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Codebook:
    """Each run of `size` codes is a vector of the `gguf` package's grid for `name`, with some places flipped.

    A vector's places hold ranks. Rank `r` is the code `plain[r]`, or `flipped[r]` where it is flipped.
    `flip_bits` say which of eight places are:

    - 8: a bit for each;
    - 7: the same, but the last is left out, since an even number are flipped;
    - 1: one bit for all of them;
    - 0: all are flipped where their scale is negative.
    """

    name: str
    size: int
    index_bits: int
    flip_bits: int
    plain: range
    flipped: range

    @cached_property
    def ranks(self) -> np.ndarray:
        """`[2 ** index_bits, size]`."""
        from gguf import quants

        kind = getattr(quants, self.name)
        kind.init_grid()
        return np.searchsorted(kind.grid_map, kind.grid.reshape(2**self.index_bits, self.size))


@dataclass(frozen=True)
class CompactForm:
    """`scales` and `biases` are the 16 values of the lower of two levels. Ternary codes are 1, 2 and 3."""

    bits: int
    group_size: int | None = None
    scales: range | None = None
    biases: range | None = None
    codebook: Codebook | None = None
    is_ternary: bool = False


_ODD = range(1, 33, 2)
# A flip is a sign: it mirrors a rank's code. In IQ1_M it gives the next code up.
_OF_THREE = range(3, 6), range(2, -1, -1)
_OF_EIGHT = range(8, 16), range(7, -1, -1)
_IQ1_S = range(3), range(2, -1, -1)
_IQ1_M = range(0, 6, 2), range(1, 6, 2)

COMPACT_FORMS: dict[str, CompactForm] = {
    "ternary": CompactForm(2, is_ternary=True),
    "q2_k": CompactForm(2, 16, range(16), range(-15, 1)),
    "iq1_s": CompactForm(2, 32, range(-15, 17, 2), codebook=Codebook("IQ1_S", 8, 11, 0, *_IQ1_S)),
    "iq1_m": CompactForm(3, 16, _ODD, codebook=Codebook("IQ1_M", 8, 11, 1, *_IQ1_M)),
    "iq2_xxs": CompactForm(3, 32, _ODD, codebook=Codebook("IQ2_XXS", 8, 8, 7, *_OF_THREE)),
    "iq2_xs": CompactForm(3, 16, _ODD, codebook=Codebook("IQ2_XS", 8, 9, 7, *_OF_THREE)),
    "iq2_s": CompactForm(3, 16, _ODD, codebook=Codebook("IQ2_S", 8, 10, 8, *_OF_THREE)),
    "iq3_xxs": CompactForm(4, 32, _ODD, codebook=Codebook("IQ3_XXS", 4, 8, 7, *_OF_EIGHT)),
    "iq3_s": CompactForm(4, 32, _ODD, codebook=Codebook("IQ3_S", 4, 9, 8, *_OF_EIGHT)),
}
