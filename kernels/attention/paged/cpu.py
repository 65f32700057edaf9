"""Paged attention on the CPU."""

import jax

from jaxq.kernels.attention.levels import Precision
from jaxq.kernels.attention.paged.cache import PagedCache


def objection(q: jax.Array, cache: PagedCache, precision: Precision) -> str | None:
    return "the CPU kernel is not built"
