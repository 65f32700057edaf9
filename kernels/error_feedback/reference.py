"""The definition of rounding with error feedback, and the path on devices that have no kernel."""

import jax
import jax.numpy as jnp

from jaxq.kernels.error_feedback import ColumnGroup, LevelSet


def round_group(group: ColumnGroup, levels: LevelSet) -> tuple[jax.Array, jax.Array]:
    original, wanted, inner, pivots, scales, biases = map(jnp.asarray, group)
    divisors = jnp.where(scales == 0, 1, scales)

    def round_column(j: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        losses, errors = state
        aim = wanted[j] + jnp.matmul(inner[j], errors, precision="highest").reshape(scales.shape)
        value = levels.nearest((aim - biases) / divisors) * scales + biases
        losses += jnp.square(pivots[j] * (aim - value))
        return losses, jax.lax.dynamic_update_index_in_dim(errors, (original[j] - value).reshape(-1), j, 0)

    start = jnp.zeros(scales.shape), jnp.zeros((len(original), scales.size))
    losses, errors = jax.lax.fori_loop(0, len(original), round_column, start)
    best = losses.argmin(0)
    is_best = jnp.arange(len(losses))[:, None] == best
    return best, jnp.where(is_best, errors.reshape(-1, *scales.shape), 0).sum(1)
