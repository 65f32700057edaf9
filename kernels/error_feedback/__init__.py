"""GPTQ's inner loop: one group of columns is rounded in turn on several grids, and each row keeps its best.

`reference` is the definition. Each back end is a module with a `round_group` like the reference's.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxq.kernels.backends import native
from jaxq.kernels.backends.dispatch import Backend, Implementation, Operation

OPERATION = Operation("error_feedback", __name__, [Backend("cpu", needs="cpu")])


class ColumnGroup(NamedTuple):
    """Column `j` aims at `wanted[j] + inner[j] @ errors`. Its error is its distance from `original[j]`."""

    original: jax.Array  # [columns, rows]
    wanted: jax.Array  # [columns, rows]
    inner: jax.Array  # [columns, columns], zero from the diagonal on
    pivots: jax.Array  # [columns]: a row's loss is the sum of the squares of these times each aim's miss
    scales: jax.Array  # [grids, rows]
    biases: jax.Array  # [grids, rows]


class LevelSet(NamedTuple):
    """`nearest` rounds to the levels. `span` has the lowest and the highest, if they are all the integers."""

    nearest: Callable[[jax.Array], jax.Array]
    span: tuple[float, float] | None


def round_group(
    group: ColumnGroup, levels: LevelSet, implementation: Implementation | None = None
) -> tuple[jax.Array, jax.Array]:
    """The index of each row's best grid, and the errors `[columns, rows]` on it. All is float32."""

    def why_unsupported(backend: Backend) -> str | None:
        return native.why_unsupported() if levels.span else "it rounds only to integers"

    return OPERATION.choose(implementation, why_unsupported).module.round_group(group, levels)
