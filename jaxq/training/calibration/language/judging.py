"""Scores candidates against the original on held-out text, a block at a time."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxq import progress
from jaxq.training.calibration.blocks import relative_error
from jaxq.training.calibration.language.stored_decoder import StoredDecoder, next_streams
from jaxq.training.calibration.report import ORIGINAL, StageScore
from jaxq.training.decoder_parts import Stream, kl_divergence, log_probabilities
from jaxq.training.scratch import Scratch

_LARGEST_LOSS = 700  # Its exponential, the perplexity, still fits a float.
# The logits of so many positions exist at a time.
_POSITIONS = 128


def judge(
    original: StoredDecoder,
    candidates: Mapping[str, StoredDecoder],
    batches: Sequence[jax.Array],
    scratch: Scratch,
) -> dict[str, StageScore]:
    models = {ORIGINAL: original, **candidates}
    streams = {name: model.first_streams(batches, scratch) for name, model in models.items()}
    errors: dict[str, list[float]] = {name: [] for name in models}
    with progress.task("Judging", len(original.blocks)) as advance:
        for index in range(len(original.blocks)):
            for name, model in models.items():
                streams[name] = next_streams(model.blocks[index], streams[name], scratch)
                errors[name].append(_distance(streams[name], streams[ORIGINAL]))
            advance(1)
    heads = {name: model.embed_and_head() for name, model in models.items()}
    sums = {name: np.zeros(3) for name in models}
    for number, ids in enumerate(batches):
        hidden = {name: own[number][0] for name, own in streams.items()}
        # The last position has no token to predict.
        targets = np.pad(np.asarray(ids)[:, 1:], [(0, 0), (0, 1)], constant_values=-1)
        for start in range(0, ids.shape[1], _POSITIONS):
            span = slice(start, start + _POSITIONS)
            expected = _log_probabilities(heads[ORIGINAL], hidden[ORIGINAL][:, span])
            for name, head in heads.items():
                actual = expected if name == ORIGINAL else _log_probabilities(head, hidden[name][:, span])
                sums[name] += np.asarray(_figures(expected, actual, targets[:, span]))
    scores = {}
    for name in models:
        loss, kl, agreement = (sums[name] / sum(ids.size - len(ids) for ids in batches)).tolist()
        own = {"perplexity": math.exp(min(loss, _LARGEST_LOSS)), "kl": kl, "top_token_agreement": agreement}
        scores[name] = StageScore(own, errors[name])
    return scores


def _distance(streams: Sequence[Stream], expected: Sequence[Stream]) -> float:
    pairs = zip(streams, expected, strict=True)
    return math.sqrt(np.mean([float(relative_error(x, target)) for (x, _), (target, _) in pairs]))


_log_probabilities = jax.jit(log_probabilities)


@jax.jit
def _figures(expected: jax.Array, actual: jax.Array, targets: jax.Array) -> jax.Array:
    """The sums of the loss, the divergence and the agreement, over the targets that are not negative."""
    losses = -jnp.take_along_axis(actual, targets[..., None], axis=-1)[..., 0]
    figures = jnp.stack([losses, kl_divergence(expected, actual), expected.argmax(-1) == actual.argmax(-1)])
    return jnp.where(targets >= 0, figures, 0).sum((1, 2))
