"""Where each sequence of a step finds its state in a pool, and where it leaves it."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxq.kernels.sequences import Sequences


class Slots(NamedTuple):
    """A sequence reads slot `page_table[:, 0]`, or zeros if it starts at 0, and writes `page_table[:, 1]`.

    An unused entry does neither. The pool is updated in place, so no sequence may read a slot that another
    writes in the same step.

    A table with more columns keeps the state after every token: that of token `i` goes to column `1 + i`.
    """

    source: jax.Array  # always a slot of the pool
    target: jax.Array
    reads: jax.Array  # bool
    writes: jax.Array  # bool

    @classmethod
    def of(cls, sequences: Sequences, pool: jax.Array, takes_part: jax.Array) -> Self:
        source, target = sequences.page_table[:, 0], sequences.page_table[:, 1]
        writes = takes_part & (target >= 0) & (target < len(pool))
        last = len(pool) - 1
        return cls(source.clip(0, last), target.clip(0, last), takes_part & (sequences.starts > 0), writes)

    def read(self, pool: jax.Array) -> jax.Array:
        """Each sequence's state."""
        return jnp.where(jnp.expand_dims(self.reads, range(1, pool.ndim)), pool[self.source], 0)

    def write(self, pool: jax.Array, states: jax.Array) -> jax.Array:
        return pool.at[jnp.where(self.writes, self.target, len(pool))].set(states, mode="drop")


def keeps_every_state(sequences: Sequences) -> bool:
    return sequences.page_table.shape[1] > 2 and not sequences.decoding


def check_state(
    state: jax.Array | None, shape: tuple[int, ...], sequences: Sequences | None, name: str, tokens: jax.Array
) -> None:
    """`shape` is one sequence's state, and `name` is what the caller knows `tokens` as."""
    if state is None:
        if sequences is not None:
            raise ValueError("sequences need a pool of states: pass it as state")
        return
    rows = len(tokens) if sequences is None else len(state)
    if state.shape != (rows, *shape) or state.dtype != jnp.float32:
        raise ValueError(f"state is {state.dtype}{list(state.shape)}, not float32{[rows, *shape]}")
    if sequences is not None:
        sequences.check(name, tokens, state)
        if sequences.page_table.shape[1] < 2:
            raise ValueError("page_table needs two columns: the slot to read, and the slot to write")
