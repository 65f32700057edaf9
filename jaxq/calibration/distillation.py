"""The end-to-end stage: scales, biases and norms learn the original's next-token distributions.

The codes stay packed, and the gradients are those of the packed matmul.
"""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
from flax import nnx

from jaxq import progress
from jaxq.calibration import offsets as learning
from jaxq.calibration.blocks import fewest_bits, is_negligible, stored
from jaxq.calibration.decoder_parts import Parts, advance, divergence, embed, log_probabilities
from jaxq.calibration.journal import Journal
from jaxq.calibration.taps import with_values
from jaxq.formats.checkpoint import Spec, Tensor
from jaxq.models.language.blocks import Block, Context
from jaxq.models.language.decoder import Decoder
from jaxq.models.parameters import named_parameters

_STEPS = 40
# From 4 bits up the closed form leaves so little error that the noise of full steps outweighs their gain.
_FINE_BITS, _FINE_RATE = 4, 0.4
_SECONDS_BETWEEN_SAVES = 30
# The rest of a time limit is for judging and writing the result.
_SHARE_OF_TIME = 0.85

# Offsets and Adam's moments, for each block and then for the ends.
State = list[tuple[learning.Offsets, Any]]


def distill(
    original: Parts,
    student: Parts,
    specs: Mapping[str, Spec],
    batches: Sequence[jax.Array],
    journal: Journal,
    given_steps: int | None,
) -> dict[str, Tensor]:
    """Those of the tensors in `specs` that training on `batches` in turn has changed."""
    bits = fewest_bits(specs)
    values = student.values()
    moving = {name: values[name] for name in specs if not is_negligible(values[name], bits)}
    step = partial(_step, original, student, bits)
    first, state = journal.last_step("end-to-end", [_new_state(part) for part in original.split(moving)])
    steps = journal.steps("steps", given_steps, _STEPS, _SHARE_OF_TIME, partial(step, state, batches[0], 0.0))
    if not steps:
        return {}
    saved = time.monotonic()
    with progress.task("Learning end to end", steps - first) as advance:
        for index in range(first, steps):
            rate = learning.rate_at(index, steps) * (_FINE_RATE if bits >= _FINE_BITS else 1)
            state = jax.block_until_ready(step(state, batches[index % len(batches)], rate))
            if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                journal.save_step("end-to-end", index + 1, state)
                saved = time.monotonic()
            advance(1)
    parts = zip((*student.blocks, student.ends), state, strict=True)
    learned = original.joined([named_parameters(_moved(bits, part, offsets)) for part, (offsets, _) in parts])
    return jax.device_get({name: stored(learned[name], specs[name]) for name in moving})


def _step(original: Parts, student: Parts, bits: int, state: State, ids: jax.Array, rate: float) -> State:
    """The parts are jitted one by one: a program for the whole would take minutes to compile."""
    target = original.hidden(ids)

    def loss(offsets: list[learning.Offsets]) -> jax.Array:
        ends = _moved(bits, student.ends, offsets[-1])
        x, context = embed(ends, ids)
        for block, own in zip(student.blocks, offsets, strict=False):
            x, context = _run_moved(bits, block, own, x, context)
        return _divergence(original.ends, target, ends, x)

    gradients = jax.grad(loss)([offsets for offsets, _ in state])
    return [_descend(o, g, optimizer, rate) for (o, optimizer), g in zip(state, gradients, strict=True)]


@jax.jit
def _new_state(values: Mapping[str, Any]) -> tuple[learning.Offsets, Any]:
    offsets = learning.no_offsets(values)
    return offsets, learning.new_optimizer(offsets)


@partial(jax.jit, static_argnums=0)
def _moved(bits: int, part: nnx.Module, offsets: learning.Offsets) -> Any:
    return with_values(part, learning.moved(named_parameters(part), offsets, bits))


@partial(jax.jit, static_argnums=0)
def _run_moved(bits: int, block: Block, offsets: learning.Offsets, x: jax.Array, context: Context) -> Any:
    return advance(_moved(bits, block, offsets), x, context)


@jax.jit
def _divergence(original: Decoder, target: jax.Array, ends: Decoder, hidden: jax.Array) -> jax.Array:
    return divergence(log_probabilities(original, target), log_probabilities(ends, hidden))


_descend = jax.jit(learning.descend)
