"""Solvers of the linear flow `z = (1 - t) clean + t noise`. They loop on the host over one compiled step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

Velocity = Callable[[jax.Array, int], jax.Array]
"""The guided velocity of a latent, at the time that has this index in the schedule."""


class State(NamedTuple):
    """The latent after a step, and that step's estimate of the clean latent."""

    latent: jax.Array
    estimate: jax.Array


def euler(velocity: Velocity, latent: jax.Array, times: np.ndarray) -> Iterator[State]:
    for index in range(len(times) - 1):
        state = euler_step(latent, velocity(latent, index), times[index], times[index + 1])
        latent = state.latent
        yield state


@jax.jit
def euler_step(latent: jax.Array, velocity: jax.Array, time: float, next_time: float) -> State:
    return State(latent + (next_time - time) * velocity, latent - time * velocity)
