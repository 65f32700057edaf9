"""Adam on the values that a loss trains in each of a decoder's blocks."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import optax

from jaxq.errors import JaxqError
from jaxq.training.backpropagation import added
from jaxq.training.finetuning.losses import Loss
from jaxq.training.finetuning.rows import Sample

_ADAM = optax.scale_by_adam()
_MAX_GRADIENT_NORM = 1.0


class State(NamedTuple):
    """For each block: the trained values by layer, and Adam's moments."""

    trained: list[Any]
    moments: list[Any]


class Trainer:
    """`weight` is that of each of the samples' terms: a learned token, or a preference."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss

    def first_state(self, trained: list[Any]) -> State:
        trained = self._loss.placed(trained)
        return self._loss.placed(State(trained, list(map(_no_moments, trained))))

    def loss(self, state: State, samples: Sequence[Sample], weight: float) -> float:
        return sum(self._loss.value(state.trained, one) for one in self._loss.examples(samples, weight))

    def step(
        self, state: State, samples: Sequence[Sample], weight: float, rate: float
    ) -> tuple[State, float]:
        """The next state, which takes over the memory of `state`, and the loss before it."""
        loss, gradients = 0.0, list[Any]()
        for example in self._loss.examples(samples, weight):
            own, of_blocks = self._loss.value_and_gradients(state.trained, example)
            loss, gradients = loss + own, list(map(added, gradients, of_blocks)) or of_blocks
        norm = math.hypot(*jax.device_get(list(map(_norm, gradients))))
        if not math.isfinite(loss + norm):
            raise JaxqError("the loss is no longer finite: give a smaller learning rate")
        descend = partial(_descend, shrink=_MAX_GRADIENT_NORM / max(norm, _MAX_GRADIENT_NORM), rate=rate)
        trained, moments = zip(*map(descend, state.trained, state.moments, gradients), strict=True)
        return self._loss.placed(State(list(trained), list(moments))), loss


_no_moments = jax.jit(_ADAM.init)
_norm = jax.jit(optax.tree.norm)


@partial(jax.jit, donate_argnums=(0, 1))
def _descend(trained: Any, moments: Any, gradients: Any, *, shrink: float, rate: float) -> tuple[Any, Any]:
    directions, moments = _ADAM.update(optax.tree.scale(shrink, gradients), moments)
    return optax.apply_updates(trained, optax.tree.scale(-rate, directions)), moments
