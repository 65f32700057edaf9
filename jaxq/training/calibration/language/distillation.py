"""End-to-end distillation: scales, biases and norms learn the original's next-token distributions.

The codes stay packed, and the gradients are those of the packed matmul.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxq import progress
from jaxq.formats.checkpoint import Spec, StoredTensor
from jaxq.models.language.decoder import Decoder
from jaxq.models.parameters import named_parameters
from jaxq.runtime.placement import neutral
from jaxq.training.backpropagation import (
    Example,
    Objective,
    pull_back_block,
    pull_back_loss,
    pull_back_start,
    streams_of,
)
from jaxq.training.calibration import offsets as learning
from jaxq.training.calibration.blocks import fewest_bits, holding, is_negligible, stored
from jaxq.training.calibration.language.stored_decoder import StoredDecoder, next_streams
from jaxq.training.decoder_parts import DecoderParts, kl_divergence, log_probabilities
from jaxq.training.journal import Journal
from jaxq.training.scratch import LazySequence, Scratch, ScratchTree
from jaxq.training.taps import with_values

STEPS = 40
# Gradients from a few hundred tokens are mostly noise, so a longer run takes smaller steps.
_RATE, _SLOWING = 0.3, 0.35
# The rest of a time limit is for judging and writing the result.
_SHARE_OF_TIME = 0.92

# The original is read once for so many steps.
_STEPS_A_READING = 32

# One for each block, and last one for the embedding and head.
State = list[ScratchTree[learning.State]]


def distill(
    original: StoredDecoder,
    student: StoredDecoder,
    specs: Mapping[str, Spec],
    batches: Sequence[jax.Array],
    journal: Journal,
    given_steps: int | None,
    scratch: Scratch,
) -> dict[str, StoredTensor]:
    """Trains on `batches` in turn, and returns the tensors of `specs` that have changed."""
    if given_steps == 0:
        return {}
    bits = fewest_bits(specs)
    moving = student.abstract.split(
        {name: spec for name, spec in specs.items() if not is_negligible(spec, bits)}
    )
    parts = scratch.keep_each(LazySequence([*student.blocks.makers, student.embed_and_head]))
    first, state = journal.last_step("end-to-end", list(map(scratch.keep, map(_first_state, parts, moving))))
    step = partial(_step, original.embed_and_head(), parts, bits, scratch)

    def trial() -> State:
        return step(state, *next(_with_targets(original, batches[:1], scratch)), 0.0)

    steps = journal.steps("steps", given_steps, STEPS, _SHARE_OF_TIME, trial)
    if not steps:
        return {}
    left = [batches[index % len(batches)] for index in range(first, steps)]
    with progress.task("Learning end to end", len(left)) as advance:
        for index, (ids, hidden) in enumerate(_with_targets(original, left, scratch), first):
            rate = learning.rate_at(index, steps) * _RATE * min(STEPS / steps, 1) ** _SLOWING
            state = step(state, ids, hidden, rate)
            journal.save_now_and_then("end-to-end", index + 1, state)
            advance(1)
    learned = []
    for part, own_specs, own in zip(parts, moving, state, strict=True):
        values = named_parameters(_moved(bits, part, own()[0]))
        tensors = {name: stored(neutral(values[name]), spec) for name, spec in own_specs.items()}
        learned.append(holding(jax.device_get(tensors), own_specs, scratch))
    return student.abstract.joined(learned)


def _first_state(part: nnx.Module, moving: Mapping[str, Spec]) -> learning.State:
    values = named_parameters(part)
    return learning.first_state({name: values[name] for name in moving})


def _with_targets(
    original: StoredDecoder, batches: Sequence[jax.Array], scratch: Scratch
) -> Iterator[tuple[jax.Array, jax.Array]]:
    """Each batch, with the output of the original's last block."""
    for start in range(0, len(batches), _STEPS_A_READING):
        some = batches[start : start + _STEPS_A_READING]
        streams = original.first_streams(some, scratch)
        for block in original.blocks:
            streams = next_streams(block, streams, scratch)
        yield from ((ids, hidden) for ids, (hidden, _) in zip(some, streams, strict=True))


def _step(
    original_head: Decoder,
    parts: Sequence[Any],
    bits: int,
    scratch: Scratch,
    state: State,
    ids: jax.Array,
    hidden: jax.Array,
    rate: float,
) -> State:
    """Each block descends as soon as its gradient is known, so that only one's are in memory."""
    adapt, embed_and_head, outer = _Moving(bits), parts[-1], state[-1]()
    offsets = LazySequence([partial(_offsets_of, own) for own in state])
    streams = streams_of(adapt, DecoderParts(embed_and_head, parts[:-1]), offsets, ids)
    example = Example(ids, np.full(ids.shape, 1 / ids.size, np.float32), (original_head, hidden))
    objective = Objective(adapt, _divergences)
    _, of_outer, cotangent = pull_back_loss(objective, embed_and_head, outer[0], streams.pop(), example)
    following = list(state)
    for index in reversed(range(len(streams))):
        own = state[index]()
        gradient, cotangent = pull_back_block(adapt, parts[index], own[0], streams.pop(), cotangent)
        following[index] = scratch.keep(jax.block_until_ready(learning.descend(own, gradient, rate)))
    if jax.tree.leaves(of_outer):
        of_outer = pull_back_start(adapt, embed_and_head, outer[0], ids, cotangent, of_outer)
    following[-1] = scratch.keep(jax.block_until_ready(learning.descend(outer, of_outer, rate)))
    return following


def _offsets_of(state: ScratchTree[learning.State]) -> learning.Offsets:
    return state()[0]


@dataclass(frozen=True)
class _Moving:
    """Applies offsets to a part. Unlike a `partial`, it compares by value, so `jit` compiles it once."""

    bits: int

    def __call__(self, part: nnx.Module, offsets: learning.Offsets) -> Any:
        return _moved(self.bits, part, offsets)


def _divergences(logits: jax.Array, rows: jax.Array, original: tuple[Decoder, jax.Array]) -> jax.Array:
    embed_and_head, hidden = original
    expected = log_probabilities(embed_and_head, hidden.reshape(-1, hidden.shape[-1])[rows])
    return kl_divergence(expected, jax.nn.log_softmax(logits))


@partial(jax.jit, static_argnums=0)
def _moved(bits: int, part: nnx.Module, offsets: learning.Offsets) -> Any:
    return with_values(part, learning.moved(named_parameters(part), offsets, bits))
