"""Paged attention on the CPU: C++ (`native/`) behind XLA's FFI, which reads the pages where they lie."""

from typing import get_args

import jax
import jax.numpy as jnp

from jaxq.kernels import native
from jaxq.kernels.attention.levels import Precision
from jaxq.kernels.attention.paged.cache import PagedCache
from jaxq.kernels.attention.paged.queries import Queries

ROW_MULTIPLE = 1


def why_unsupported(q: jax.Array, cache: PagedCache, precision: Precision) -> str | None:
    return native.why_unsupported()


def attend(queries: Queries, cache: PagedCache, instruction_set: str | None = None) -> jax.Array:
    """`instruction_set` is the best that this CPU has, unless a test names another."""
    rows = queries.rows.astype(jnp.float32)
    call = jax.ffi.ffi_call(
        native.ffi_target("jaxq_paged_attention"),
        jax.ShapeDtypeStruct(rows.shape, rows.dtype),
        vmap_method="sequential",
    )
    return call(
        rows,
        queries.scales,
        queries.page_table,
        queries.starts,
        queries.lengths,
        *jax.tree.leaves((cache.keys, cache.values, cache.key_scales, cache.value_scales)),
        group=queries.group,
        precision=get_args(Precision).index(queries.precision),
        instruction_set=native.INSTRUCTION_SETS.index(instruction_set or native.instruction_sets()[-1]),
    )
