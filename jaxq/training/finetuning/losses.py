"""What training lowers: the surprise at the next token, DPO's loss, or the divergence from an adapter."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.special import expit, log_expit

from jaxq.models.language.adapters import with_adapter_ids
from jaxq.models.language.decoder import Decoder
from jaxq.training.backpropagation import Example, Objective, gradients_at, loss_at, streams_of
from jaxq.training.decoder_parts import DecoderParts, Stream, kl_divergence, log_probabilities
from jaxq.training.finetuning.batches import passes
from jaxq.training.finetuning.rows import Sample


def _cross_entropies(logits: jax.Array, rows: jax.Array, following: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, following[rows])


@dataclass(frozen=True)
class Loss:
    """The cross-entropy of the learned tokens. `adapt` applies a block's trained values, as in `Objective`.

    The embedding and the head are not trained.
    """

    parts: DecoderParts
    adapt: Callable[[Any, Any], Any]
    batch: int
    mesh: Mesh | None

    of_tokens: ClassVar[Any] = staticmethod(_cross_entropies)

    def placed[T](self, arrays: T) -> T:
        """Whole on each device."""
        return jax.device_put(arrays, self.mesh and NamedSharding(self.mesh, P()))

    def examples(self, samples: Sequence[Sample], weight: float) -> Iterator[Example]:
        yield from passes(samples, self.batch, weight, self.mesh)

    def value(self, trained: list[Any], example: Example) -> float:
        return self._at(self._streams(trained, example)[-1], example)

    def value_and_gradients(self, trained: list[Any], example: Example) -> tuple[float, list[Any]]:
        return self._pulled_back(trained, self._streams(trained, example), example)

    def _streams(self, trained: list[Any], example: Example) -> list[Stream]:
        return streams_of(self.adapt, self.parts, [*trained, {}], example.ids)

    def _at(self, last: Stream, example: Example) -> float:
        objective = Objective(self.adapt, self.of_tokens)
        return float(loss_at(objective, self.parts.embed_and_head, {}, last, example))

    def _pulled_back(
        self, trained: list[Any], streams: list[Stream], example: Example
    ) -> tuple[float, list[Any]]:
        objective = Objective(self.adapt, self.of_tokens)
        loss, (*of_blocks, _) = gradients_at(objective, self.parts, [*trained, {}], streams, example)
        return float(loss), of_blocks


@dataclass(frozen=True)
class PreferenceLoss(Loss):
    """Direct preference optimization (DPO): `-log sigmoid(beta * margin)` for each pair of replies.

    The margin is how much more log-probability the chosen reply has gained than the rejected one, since the
    trained values were `reference`. An example's rows are chosen and rejected in turn.
    """

    beta: float
    reference: list[Any]

    def value(self, trained: list[Any], example: Example) -> float:
        before = self._leads(self._streams(self.reference, example)[-1], example)
        margins = self._leads(self._streams(trained, example)[-1], example) - before
        return float(_pair_weights(example) @ -log_expit(self.beta * margins))

    def value_and_gradients(self, trained: list[Any], example: Example) -> tuple[float, list[Any]]:
        before = self._leads(self._streams(self.reference, example)[-1], example)
        streams = self._streams(trained, example)
        margins = self._leads(streams[-1], example) - before
        # By the chain rule, the gradient is that of the cross-entropy with these weights on the rows.
        slopes = np.outer(self.beta * expit(-self.beta * margins), [1, -1]).reshape(-1, 1)
        weighted = example._replace(weights=(example.weights * slopes).astype(np.float32))
        loss = float(_pair_weights(example) @ -log_expit(self.beta * margins))
        return loss, self._pulled_back(trained, streams, weighted)[1]

    def _leads(self, last: Stream, example: Example) -> np.ndarray:
        """For each pair, the chosen reply's log-probability less the rejected one's."""
        signs = np.sign(example.weights) * np.resize(np.float32([-1, 1]), len(example.weights))[:, None]
        pairs = np.arange(len(signs))[:, None] // 2
        of_each = (example._replace(weights=signs * (pairs == pair)) for pair in range(len(signs) // 2))
        return np.array([self._at(last, one) for one in of_each])


def _pair_weights(example: Example) -> np.ndarray:
    """Rows that only fill the example have none."""
    return example.weights[::2].max(axis=1)


def _divergences(logits: jax.Array, rows: jax.Array, teacher: tuple[Decoder, jax.Array]) -> jax.Array:
    embed_and_head, hidden = teacher
    hidden = hidden.reshape(-1, hidden.shape[-1])[rows][None]
    expected = log_probabilities(with_adapter_ids(embed_and_head, _only_adapter(hidden)), hidden)[0]
    return kl_divergence(expected, jax.nn.log_softmax(logits))


@dataclass(frozen=True)
class DistillationLoss(Loss):
    """The KL divergence, at the learned tokens, from a `teacher` that has one adapter."""

    teacher: DecoderParts

    of_tokens: ClassVar[Any] = staticmethod(_divergences)

    def examples(self, samples: Sequence[Sample], weight: float) -> Iterator[Example]:
        for example in super().examples(samples, weight):
            hidden = with_adapter_ids(self.teacher, _only_adapter(example.ids)).hidden(example.ids)
            yield example._replace(targets=(self.teacher.embed_and_head, hidden))


def _only_adapter(tokens: jax.Array) -> jax.Array:
    return jnp.zeros(tokens.shape[:2], jnp.int32)
