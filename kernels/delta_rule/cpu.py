"""The gated delta rule on the CPU: C++ (`native/`) behind XLA's FFI, which updates the states in place."""

import jax

from jaxq.kernels import native
from jaxq.kernels.attention.paged.sequences import Sequences
from jaxq.kernels.delta_rule.chunks import Tokens

_WIDTH_MULTIPLE = 32


def why_unsupported(pool: jax.Array) -> str | None:
    if pool.shape[3] % _WIDTH_MULTIPLE == 0:
        return native.why_unsupported()
    return f"it takes value heads whose size is a multiple of {_WIDTH_MULTIPLE}, not {pool.shape[3]}"


def advance(
    tokens: Tokens, pool: jax.Array, sequences: Sequences, instruction_set: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """`instruction_set` is the best that this CPU has, unless a test names another."""
    call = jax.ffi.ffi_call(
        native.ffi_target("jaxq_delta_rule"),
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (tokens.v, pool)],
        input_output_aliases={0: 1},
        vmap_method="sequential",
    )
    output, pool = call(
        pool,
        *tokens,
        sequences.page_table,
        sequences.offsets(),
        sequences.starts,
        sequences.counts,
        instruction_set=native.INSTRUCTION_SETS.index(instruction_set or native.instruction_sets()[-1]),
    )
    return output, pool
