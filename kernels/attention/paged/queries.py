"""A step's queries as the back ends take them: one matrix for each sequence and key head."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxq.kernels.attention.levels import Precision, to_levels
from jaxq.kernels.attention.paged.cache import PagedCache, Sequences
from jaxq.kernels.tiles import padded_to_tiles


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Queries:
    """Row `r` is token `r // group`, and sees keys `j < min(starts + r // group + 1, lengths)`, by

        (rows[r] . keys[j]) * scales[r] * key_scales[j]

    Unless the precision is float, float keys are first rounded by `to_levels`. Values are never rounded
    further. Slots from `lengths` on may hold NaN, in the scales too.
    """

    rows: jax.Array  # [sequences, kv_heads, tokens * group, width]: float, int8 or e4m3fn
    scales: jax.Array  # float32 [sequences, kv_heads, tokens * group, 1]
    page_table: jax.Array  # int32 [sequences, pages]; every entry is a page of the cache
    starts: jax.Array  # int32 [sequences]
    lengths: jax.Array  # int32 [sequences]: the keys in use, this step's included; 0 for a padding row
    group: int = field(metadata={"static": True})
    precision: Precision = field(metadata={"static": True})
    window: int | None = field(metadata={"static": True})


def prepare(
    q: jax.Array,
    cache: PagedCache,
    sequences: Sequences,
    precision: Precision,
    row_multiple: int,
    scale: float,
    window: int | None,
) -> Queries:
    count, tokens, heads, head_dim = q.shape
    pages, kv_heads, page_size, width = cache.keys.shape
    rows = (
        q.reshape(count, tokens, kv_heads, -1, head_dim).swapaxes(1, 2).reshape(count, kv_heads, -1, head_dim)
    )
    if cache.key_spread is not None:
        # The offset needs no undoing: it adds one constant to each row of logits.
        rows *= cache.key_spread[:, None].astype(rows.dtype)
    rows = padded_to_tiles(rows, row_multiple, width)
    if precision == "float":
        scales = jnp.ones((*rows.shape[:-1], 1), jnp.float32)
    else:
        rows, scales = to_levels(rows.astype(jnp.float32), precision)
    capacity = sequences.page_table.shape[1] * page_size
    return Queries(
        rows=rows,
        scales=scales * scale,
        page_table=jnp.clip(sequences.page_table, 0, pages - 1),
        starts=sequences.starts,
        lengths=jnp.where(
            sequences.counts > 0, jnp.clip(sequences.starts + sequences.counts, 0, capacity), 0
        ),
        group=heads // kv_heads,
        precision=precision,
        window=window,
    )
