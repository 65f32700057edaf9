"""What the runner compiles. A function's first argument is its module, and its keywords are static."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.engine.runner.kv_cache import keep_in_place
from jaxq.engine.runner.step import StepInputs, StepShape, unpack
from jaxq.engine.sampling import adjustments
from jaxq.engine.sampling.rows import divided_by_rows, on_own_rows, update_own_rows
from jaxq.engine.sampling.sampler import Sampler, SamplingInputs, Scores, choose_tokens, score_tokens
from jaxq.kernels.backends.mesh import constrain
from jaxq.kernels.paged_attention import Sequences
from jaxq.models.language.adapters import with_adapter_ids
from jaxq.models.language.blocks import Block, Context
from jaxq.models.language.cache import LayerCache, map_specs
from jaxq.models.language.decoder import Decoder
from jaxq.models.language.trunk import InputEmbeddings, run_blocks

# XLA:CPU hands large sums to a library that adds in another order than it does for small ones, so a norm
# would depend on the batch. This leaves the library the dense products alone.
_SAME_IN_ANY_BATCH = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

jit = functools.partial(jax.jit, compiler_options=_SAME_IN_ANY_BATCH)


class Hidden(NamedTuple):
    """The hidden states `[1, tokens, width]`, and each token's adapter."""

    states: jax.Array
    adapters: jax.Array


def decode(
    decoder: Decoder,
    caches: Sequence[Any],
    packed_inputs: jax.Array,
    previous: jax.Array,
    *,
    shape: StepShape,
    groups: tuple[Any, ...],
    sampler: Sampler,
    suppressed: tuple[int, ...],
) -> tuple[jax.Array, jax.Array, list[Any]]:
    """A whole decoding step: the chosen tokens, the logits and the caches."""
    logits, caches = forward(decoder, caches, packed_inputs, previous, shape=shape, groups=groups)
    sampling = unpack(packed_inputs, shape).sampling
    return choose(logits, sampling, sampler, len(previous), suppressed), logits, caches


def forward(
    decoder: Decoder,
    caches: Sequence[Any],
    packed_inputs: jax.Array,
    previous: jax.Array,
    *,
    shape: StepShape,
    groups: tuple[Any, ...],
) -> tuple[jax.Array, list[Any]]:
    """A decoding step up to its logits, and the caches."""
    x, context, sequences = _embed(decoder, unpack(packed_inputs, shape), previous, shape)
    x, caches = stage(list(decoder.model.layers), caches, x, context, sequences, groups=groups)
    return head(decoder, x), caches


def begin(
    decoder: Decoder, packed_inputs: jax.Array, previous: jax.Array, *pictures: Any, shape: StepShape
) -> tuple[Hidden, Context, list[Sequences], jax.Array]:
    """The start of a step in stages: what the blocks take, and the tokens to score.

    A step with pictures adds their `model_inputs`.
    """
    inputs = unpack(packed_inputs, shape)
    return *_embed(decoder, inputs, previous, shape, *pictures), inputs.scored


def stage(
    blocks: Sequence[Block],
    caches: Sequence[Any],
    x: Hidden,
    context: Context,
    sequences: Sequence[Sequences],
    *,
    groups: tuple[Any, ...],
) -> tuple[Hidden, list[Any]]:
    """Runs consecutive blocks. For each of their cache specs, `groups` has an index into `sequences`."""
    layers = jax.tree.map(lambda group, state: LayerCache(state, sequences[group]), groups, tuple(caches))
    y, states = run_blocks(with_adapter_ids(blocks, x.adapters), x.states, context, layers)
    kept = map_specs(keep_in_place, [block.cache_spec for block in blocks], states)
    return Hidden(y, constrain(x.adapters, "batch", "tokens")), kept


def head(decoder: Decoder, x: Hidden) -> jax.Array:
    """`[1, rows, width]` to logits `[rows, vocabulary]`, of which each device has some rows."""
    return divided_by_rows(_logits(decoder, x))


def read_out(
    decoder: Decoder, x: Hidden, tokens: jax.Array, *, kind: Literal["logits", "hidden"]
) -> jax.Array:
    """The logits or the normed hidden states of a step's `tokens`."""
    chosen = jax.tree.map(lambda array: array[:, tokens], x)
    if kind == "logits":
        return constrain(_logits(decoder, chosen))
    return constrain(decoder.model.norm(chosen.states)[0].astype(jnp.float32))


@functools.partial(jit, static_argnames="sizes")
def select_rows(x: Hidden, scored: jax.Array, *, sizes: tuple[int, ...]) -> dict[int, Hidden]:
    """The states to score, cut to each of `sizes`. One `head` for each then serves steps of any length."""
    states = jnp.take_along_axis(x.states, scored[..., None], axis=1)
    adapters = jnp.take_along_axis(x.adapters, scored, axis=1)
    return {
        size: Hidden(*(constrain(array[:, :size], "batch", "tokens") for array in (states, adapters)))
        for size in sizes
        if size <= scored.shape[1]
    }


@functools.partial(jit, static_argnames=("sampler", "size", "suppressed"))
def sample(
    logits: jax.Array, sampling: jax.Array, *, sampler: Sampler, size: int, suppressed: tuple[int, ...]
) -> jax.Array:
    return choose(logits, SamplingInputs(*sampling), sampler, size, suppressed)


@functools.partial(jit, donate_argnums=0)
def add_entries(logits: jax.Array, entries: jax.Array) -> jax.Array:
    return update_own_rows(adjustments.add_entries, logits, entries)


@functools.partial(jit, donate_argnums=0)
def penalise_sets(logits: jax.Array, sets: jax.Array) -> jax.Array:
    return update_own_rows(adjustments.penalise_sets, logits, sets)


@jit
def score(logits: jax.Array, tokens: jax.Array) -> Scores:
    """`tokens` may be padded past the rows of `logits`."""
    return jax.tree.map(constrain, on_own_rows(score_tokens, logits, tokens[: len(logits)]))


copy = jit(jnp.copy)


def known_tokens(tokens: jax.Array, chosen: jax.Array) -> jax.Array:
    """`tokens`, with the choice of its row in place of each negative one."""
    # A row whose logits were not finite chose -1. Its sequence is about to be ended.
    return jnp.where(tokens < 0, jnp.maximum(chosen.take(-1 - tokens, mode="clip"), 0), tokens)


def _logits(decoder: Decoder, x: Hidden) -> jax.Array:
    return with_adapter_ids(decoder, x.adapters).finish(x.states)[0]


def _embed(
    decoder: Decoder,
    inputs: StepInputs,
    previous: jax.Array,
    shape: StepShape,
    positions: jax.Array | None = None,
    given: InputEmbeddings | None = None,
) -> tuple[Hidden, Context, list[Sequences]]:
    trunk = with_adapter_ids(decoder.model, inputs.adapters)
    ids = known_tokens(inputs.tokens, previous)
    x, context = trunk.begin(ids, inputs.positions if positions is None else positions, given)
    starts, counts = inputs.starts.reshape(-1), inputs.counts.reshape(-1)
    sequences = [Sequences(table, starts, counts, decoding=shape.decoding) for table in inputs.tables]
    return Hidden(x, constrain(inputs.adapters, "batch", "tokens")), context, sequences


def choose(
    logits: jax.Array, sampling: SamplingInputs, sampler: Sampler, size: int, suppressed: tuple[int, ...]
) -> jax.Array:
    """Tokens padded to one `size`, so that a step of any shape can read them."""

    def choose_own(logits: jax.Array, sampling: SamplingInputs) -> jax.Array:
        if suppressed:
            logits = logits.at[:, np.array(suppressed)].set(-jnp.inf)
        return choose_tokens(logits, sampling, sampler)

    tokens = constrain(on_own_rows(choose_own, logits, sampling))
    return constrain(jnp.pad(tokens, (0, size - len(logits))))
