"""Random calls of the gated delta rule, for checking its kernels on a device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxq.kernels.backends.dispatch import Implementation
from jaxq.kernels.delta_rule import gated_delta_rule
from jaxq.kernels.sequences import Sequences

_USED_ENTRIES = 4  # Only this many sequences have tokens, which keeps the pool small.


def example(
    rng: np.random.Generator, *, state: Any, sequences: Sequences, **tokens: Any
) -> Callable[[Implementation | None], jax.Array]:
    """A call with the recorded tokens and entries, and a small pool. It gives the output and the pool."""
    arrays = {name: rng.standard_normal(like.shape, np.float32) for name, like in tokens.items()}
    for name in ("q", "k"):
        arrays[name] /= np.linalg.norm(arrays[name], axis=-1, keepdims=True)
    arrays["log_decay"], arrays["beta"] = -(arrays["log_decay"] ** 2) / 8, 1 / (1 + np.exp(arrays["beta"]))
    arrays = {name: array.astype(tokens[name].dtype) for name, array in arrays.items()}

    count, (entries, columns) = tokens["v"].shape[1], sequences.page_table.shape
    used = min(_USED_ENTRIES, entries, count)
    table = np.zeros((entries, columns), np.int32)
    starts, counts = np.zeros((2, entries), np.int32)
    # Every other sequence moves to a new slot, and the second starts from zeros.
    rows = np.arange(used)
    table[:used, 0], table[:used, 1] = rows, rows + rows % 2 * used
    starts[:used], counts[:used] = np.where(rows == 1, 0, 7), 1
    if not sequences.decoding:
        counts[used - 1] += count - used if columns == 2 else min(count - used, columns - 2)
    # Where every state is kept, the last sequence's further tokens have slots of their own.
    table[used - 1, 2:] = 2 * used + np.arange(columns - 2)
    pool = rng.standard_normal((2 * used + columns - 2, *state.shape[1:]), np.float32)
    step = Sequences(jnp.asarray(table), jnp.asarray(starts), jnp.asarray(counts), sequences.decoding)

    @partial(jax.jit, static_argnums=0)
    def run(implementation: Implementation | None, arrays: Any, pool: Any, step: Sequences) -> jax.Array:
        results = gated_delta_rule(**arrays, state=pool, sequences=step, implementation=implementation)
        # The output is far smaller than the pool, and must weigh as much in the comparison.
        return jnp.concatenate([array.ravel().astype(jnp.float32) / array.size**0.5 for array in results])

    return partial(run, arrays=arrays, pool=pool, step=step)


def cases(dtype: DTypeLike) -> Iterator[tuple[str, dict[str, Any]]]:
    per_entry = ShapeDtypeStruct((4,), jnp.int32)
    for label, count in [("decoding", 4), ("mixed step", 128)]:
        arguments = {
            **dict.fromkeys(("q", "k"), ShapeDtypeStruct((1, count, 4, 128), dtype)),
            "v": ShapeDtypeStruct((1, count, 8, 128), dtype),
            **dict.fromkeys(("log_decay", "beta"), ShapeDtypeStruct((1, count, 8), jnp.float32)),
            "state": ShapeDtypeStruct((8, 8, 128, 128), jnp.float32),
        }
        table: Any = (ShapeDtypeStruct((4, 2), jnp.int32), per_entry, per_entry, label == "decoding")
        yield label, arguments | {"sequences": Sequences(*table)}
