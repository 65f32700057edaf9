"""The programs that draft with a multi-token head. They follow the conventions of `programs`.

The head's cache holds, at each token's offset, the decoder's state there joined to the token after it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxq.engine.runner import programs
from jaxq.engine.runner.step import Drafting, StepShape, join, split
from jaxq.engine.sampling.rows import divided_by_rows
from jaxq.engine.sampling.sampler import Sampler, SamplingInputs
from jaxq.kernels.backends.mesh import constrain
from jaxq.kernels.paged_attention import PagedCache, Sequences
from jaxq.models.language.adapters import with_adapter_ids
from jaxq.models.language.blocks import Context
from jaxq.models.language.cache import LayerCache
from jaxq.models.language.decoder import Decoder
from jaxq.models.language.multi_token_head import MultiTokenHead

Modules = tuple[Decoder, MultiTokenHead]


class Carry(NamedTuple):
    """What a step leaves for the next, for each of its sequences."""

    accepted: jax.Array  # How many of its drafted tokens were right.
    token: jax.Array  # The one that was chosen after those.
    slot: jax.Array  # Where its recurrent state stands before that token.
    state: jax.Array  # The head's, from which the token after it is guessed.


class DraftPlaces(NamedTuple):
    """Where each sequence's draft goes. No shape depends on the step's, so all steps share their programs."""

    offsets: jax.Array  # Of its first token, among the step's.
    positions: jax.Array
    adapters: jax.Array
    sequences: Sequences  # In the head's cache.
    sampling: jax.Array  # [fields, rows], for each of the step's tokens.


@functools.partial(programs.jit, static_argnames=("shape", "rows", "groups"))
def settle(
    packed_inputs: jax.Array,
    drafting: Drafting,
    carry: Carry,
    *,
    shape: StepShape,
    rows: int,
    groups: tuple[int, int | None],
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, DraftPlaces]:
    """Moves each sequence past what the step before accepted, which the host did not know yet.

    It gives the step's inputs and the `sampling` of its `rows`, its tokens without their drafts, and the
    head's states. `groups` are those of the head's cache and of the recurrent state.
    """
    inputs, size, (own_group, state_group) = split(packed_inputs, shape), len(carry.token), groups
    last = jax.tree.map(lambda array: array[drafting.entries], carry)
    is_pending = drafting.first_tokens < 0
    accepted, tables = jnp.where(is_pending, last.accepted, 0), list(inputs.tables)
    if state_group is not None:
        table = tables[state_group]
        tables[state_group] = table.at[:, 0].set(jnp.where(is_pending, last.slot, table[:, 0]))
    sequences = Sequences(tables[own_group], inputs.starts[0] + accepted, inputs.counts[0])
    positions = inputs.positions + accepted[sequences.locate(shape.tokens).sequence]
    inputs = inputs._replace(positions=positions, starts=sequences.starts[None], tables=tables)

    sequence, step, real = sequences.locate(size)
    sampling = jnp.where(real, drafting.sampling[:, (drafting.first_rows + accepted)[sequence] + step], 0)
    first_tokens = jnp.where(is_pending, last.token, drafting.first_tokens)
    tokens = jnp.where(step == 0, first_tokens[sequence], 0)
    sequences = sequences.resized(size)
    offsets = sequences.offsets()
    places = DraftPlaces(offsets, positions[0, offsets], inputs.adapters[0, offsets], sequences, sampling)
    return jax.tree.map(
        constrain, (join(inputs), sampling[:, :rows], tokens, _padded(last.state, size), places)
    )


def guess(
    decoder: Decoder,
    tokens: jax.Array,
    states: jax.Array,
    places: DraftPlaces,
    depth: jax.Array,
    *,
    rows: int,
    sampler: Sampler,
    suppressed: tuple[int, ...],
) -> jax.Array:
    """Adds to the step's `tokens` one more for each of its first `rows` sequences, after `depth` others.

    It draws with the random number that the model itself will use there.
    """
    logits = with_adapter_ids(decoder, places.adapters[None, :rows]).logits(states[None, :rows])[0]
    before = places.offsets[:rows] + depth
    sampling = SamplingInputs(*places.sampling[:, before])
    guesses = programs.choose(divided_by_rows(logits), sampling, sampler, rows, suppressed)
    is_wanted = depth + 1 < places.sequences.counts[:rows]
    targets = jnp.where(is_wanted, before + 1, len(tokens))
    return constrain(tokens.at[targets].set(jnp.maximum(guesses, 0), mode="drop"))


def extend(
    modules: Modules,
    caches: PagedCache,
    tokens: jax.Array,
    states: jax.Array,
    places: DraftPlaces,
    depth: jax.Array,
    *,
    rows: int,
) -> tuple[jax.Array, PagedCache]:
    """The head's states after the guess at `depth`. Its own last state stands in for the decoder's."""
    (decoder, head), own = modules, places.sequences.resized(rows)
    trunk = with_adapter_ids(decoder.model, places.adapters[None, :rows])
    guesses = tokens[places.offsets[:rows] + depth + 1]
    following, context = trunk.begin(guesses[None], places.positions[None, :rows] + depth)
    counts = (depth + 2 < own.counts).astype(jnp.int32)
    sequences = Sequences(own.page_table, own.starts + depth, counts, decoding=True)
    extended, caches = head(states[None, :rows], following, context, LayerCache(caches, sequences))
    return constrain(_padded(extended[0], len(states))), caches


def follow(
    modules: Modules,
    caches: PagedCache,
    x: programs.Hidden,
    context: Context,
    sequences: tuple[Sequences, Sequences | None],
    following: jax.Array,
    chosen: jax.Array,
    drafts: jax.Array | None,
) -> tuple[Carry, PagedCache]:
    """Runs the head over a step's tokens. `sequences` are those of its cache and of the recurrent state."""
    (decoder, head), (own, recurrent) = modules, sequences
    following = programs.known_tokens(following, chosen)
    embedded = with_adapter_ids(decoder.model, x.adapters).embed(following[None])
    states, caches = head(decoder.model.norm(x.states), embedded, context, LayerCache(caches, own))
    if drafts is None:
        accepted, last = jnp.zeros_like(own.counts), own.offsets() + own.counts - 1
    else:
        accepted = _accepted(drafts, following, own)
        last = own.offsets() + accepted
    slots = accepted if recurrent is None else recurrent.page_table[jnp.arange(len(last)), 1 + accepted]
    carry = Carry(accepted, following[last], slots, states[0, last])
    return jax.tree.map(lambda array: constrain(_padded(array, len(chosen))), carry), caches


def _accepted(tokens: jax.Array, following: jax.Array, sequences: Sequences) -> jax.Array:
    """For each sequence, how many of the `tokens` after its first are those that the model chose."""
    sequence, step, real = sequences.locate(len(following))
    is_wrong = real & (following != tokens.take(jnp.arange(len(following)) + 1, mode="clip"))
    lengths = jnp.maximum(sequences.counts - 1, 0)
    return lengths.at[sequence].min(jnp.where(is_wrong, step, len(following)))


def _padded(array: jax.Array, size: int) -> jax.Array:
    return jnp.pad(array, [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1))
