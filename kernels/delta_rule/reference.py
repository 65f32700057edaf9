"""The gated delta rule over a flat batch, in XLA: recurrent for single tokens, and chunked for prompts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxq.kernels.delta_rule.chunks import CHUNK_TOKENS, DeltaOperands, from_chunks, solved_chunks
from jaxq.kernels.delta_rule.slots import Slots, keeps_every_state
from jaxq.kernels.sequences import Sequences, last_at_most

# Takes one token for each sequence, and gives the outputs and the pool.
Decode = Callable[[DeltaOperands, jax.Array, Slots], tuple[jax.Array, jax.Array]]


def decode(tokens: DeltaOperands, pool: jax.Array, slots: Slots) -> tuple[jax.Array, jax.Array]:
    q, k, v, log_decay, beta = tokens.for_each_value_head()
    state = slots.read(pool) * jnp.exp(log_decay)[..., None, None]
    update = beta[..., None] * (v - (k[..., None] * state).sum(-2))
    state += k[..., None] * update[..., None, :]
    return (q[..., None] * state).sum(-2), slots.write(pool, state)


def advance(
    tokens: DeltaOperands, pool: jax.Array, sequences: Sequences, decode: Decode = decode
) -> tuple[jax.Array, jax.Array]:
    """An accelerator's back end passes its own kernel as `decode`."""
    if keeps_every_state(sequences):
        return _token_by_token(tokens, pool, sequences, decode)
    single = sequences.counts == 1
    slots = Slots.of(sequences, pool, single)
    if sequences.decoding:
        return decode(tokens, pool, slots)
    decoded, pool = decode(jax.tree.map(lambda array: array[sequences.offsets()], tokens), pool, slots)
    prompts, pool = _advance_prompts(tokens, pool, sequences)
    sequence = sequences.locate(len(prompts)).sequence
    return jnp.where(single[sequence, None, None], decoded[sequence], prompts), pool


def _token_by_token(
    tokens: DeltaOperands, pool: jax.Array, sequences: Sequences, decode: Decode
) -> tuple[jax.Array, jax.Array]:
    """Each round decodes one token of every sequence, from one column's slot to the next's."""

    def one_round(step: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        outputs, pool = carry
        table = jax.lax.dynamic_slice_in_dim(sequences.page_table, step, 2, axis=1)
        takes_part, places = step < sequences.counts, sequences.offsets() + step
        slots = Slots.of(Sequences(table, sequences.starts + step, sequences.counts), pool, takes_part)
        output, pool = decode(jax.tree.map(lambda array: array[places], tokens), pool, slots)
        return outputs.at[jnp.where(takes_part, places, len(outputs))].set(output, mode="drop"), pool

    return jax.lax.fori_loop(0, sequences.counts.max(), one_round, (jnp.zeros_like(tokens.v), pool))


def _advance_prompts(
    tokens: DeltaOperands, pool: jax.Array, sequences: Sequences
) -> tuple[jax.Array, jax.Array]:
    """The flat batch is cut into chunks as it lies. The loop visits each chunk once for each prompt in it."""
    count, is_prompt = len(tokens.v), sequences.counts > 1
    sequence, _, real = sequences.locate(count)
    # A product would carry one sequence's NaN to the others in its chunk, so it goes around them.
    finite = jnp.stack([jnp.isfinite(array).reshape(count, -1).all(1) for array in tokens]).all(0)
    cleared = jax.tree.map(lambda array: jnp.where(real & finite, array.T, 0).T, tokens)
    chunks = solved_chunks(cleared, sequence)

    slots, begins = Slots.of(sequences, pool, is_prompt), sequences.offsets()
    ends, first_chunks = begins + sequences.counts, begins // CHUNK_TOKENS
    visits = jnp.where(slots.writes, (ends - 1) // CHUNK_TOKENS + 1 - first_chunks, 0)
    first_visits = jnp.cumsum(visits) - visits

    def visit(number: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        outputs, pool = carry
        row = last_at_most(first_visits, number)
        index, is_first = first_chunks[row] + number - first_visits[row], number == first_visits[row]
        places = index * CHUNK_TOKENS + jnp.arange(CHUNK_TOKENS)[:, None]
        own = (begins[row] <= places) & (places < ends[row])
        state = pool[jnp.where(is_first, slots.source[row], slots.target[row])]
        state = jnp.where(is_first & ~slots.reads[row], 0, state)
        output, state = jax.tree.map(lambda array: array[index], chunks).advance(state, own)
        outputs = jax.lax.dynamic_update_index_in_dim(
            outputs, jnp.where(own, output, outputs[index]), index, 0
        )
        return outputs, jax.lax.dynamic_update_index_in_dim(pool, state, slots.target[row], 0)

    outputs, pool = jax.lax.fori_loop(0, visits.sum(), visit, (jnp.zeros_like(chunks.from_values), pool))
    return jnp.where(finite[:, None, None], from_chunks(outputs, count), jnp.nan), pool
