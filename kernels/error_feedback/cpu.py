"""Rounding with error feedback on the CPU: C++ (`native/`). XLA's loop spends its time between tiny steps."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels.backends import native
from jaxq.kernels.error_feedback import ColumnGroup, LevelSet


def round_group(
    group: ColumnGroup, levels: LevelSet, instruction_set: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """`instruction_set` is the best that this CPU has, unless a test names another."""
    assert levels.span
    shape = group.original.shape
    results = jax.ShapeDtypeStruct(shape[1:], jnp.int32), jax.ShapeDtypeStruct(shape, jnp.float32)
    call = jax.ffi.ffi_call(native.ffi_target("jaxq_error_feedback"), results, vmap_method="sequential")
    best, errors = call(
        *group,
        lowest=np.float32(levels.span[0]),
        highest=np.float32(levels.span[1]),
        instruction_set=native.INSTRUCTION_SETS.index(instruction_set or native.instruction_sets()[-1]),
    )
    return best, errors
