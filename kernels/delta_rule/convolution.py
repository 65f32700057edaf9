"""A causal convolution of each channel by itself, whose state is the inputs before this step."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxq.kernels.backends import native
from jaxq.kernels.backends.dispatch import Backend, Implementation, Operation
from jaxq.kernels.backends.mesh import on_each_device
from jaxq.kernels.delta_rule.slots import Slots, check_state, keeps_every_state
from jaxq.kernels.sequences import Sequences

_OPERATION = Operation("causal_conv", "jaxq.kernels.delta_rule", [Backend("cpu", needs="cpu")])


def causal_conv(
    x: jax.Array,
    weight: jax.Array,
    state: jax.Array | None = None,
    sequences: Sequences | None = None,
    *,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`x` `[batch, tokens, channels]` convolved with `weight` `[channels, width]`, and the next state.

    The weight's last column multiplies the present token. There is no bias and no activation. The state is
    the last inputs, as float32 `[..., width - 1, channels]`. `state` and `sequences` are as in
    `gated_delta_rule`, and the channels divide over a mesh as heads do.
    """
    if x.ndim != 3 or weight.ndim != 2 or len(weight) != x.shape[2]:
        raise ValueError(
            f"x is {list(x.shape)} and weight is {list(weight.shape)}, "
            "not [batch, tokens, channels] and [channels, width]"
        )
    shape = (weight.shape[1] - 1, len(weight))
    check_state(state, shape, sequences, "x", x)
    by_channel = P("batch", None, "heads")
    axes, results = (by_channel, P("heads"), by_channel), (by_channel, by_channel)
    if sequences is None:
        state = jnp.zeros((len(x), *shape), jnp.float32) if state is None else state
        return on_each_device(_whole_sequences, (x, weight, state), axes, results)
    backend = _OPERATION.choose(implementation, lambda _: native.why_unsupported())
    step = partial(_flat_batch, backend=backend)
    return on_each_device(step, (x, weight, state, sequences), (*axes, P("batch")), results)


@jax.jit
def _whole_sequences(x: jax.Array, weight: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    tokens, inputs = x.shape[1], jnp.concatenate([state, x], axis=1, dtype=jnp.float32)
    taps = [inputs[:, tap : tap + tokens] for tap in range(weight.shape[1])]
    return _weighted_sum(taps, weight).astype(x.dtype), inputs[:, tokens:]


@partial(jax.jit, static_argnames="backend")
def _flat_batch(
    x: jax.Array, weight: jax.Array, pool: jax.Array, sequences: Sequences, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    tokens = x.shape[1]
    if sequences.decoding:
        sequences = sequences.resized(tokens)
    convolve = _convolve if backend == _OPERATION.reference else backend.module.convolve
    output, pool = convolve(x[0].astype(jnp.float32), weight.astype(jnp.float32), pool, sequences)
    return jnp.where(sequences.locate(tokens).real[:, None], output, 0).astype(x.dtype)[None], pool


def _convolve(
    x: jax.Array, weight: jax.Array, pool: jax.Array, sequences: Sequences
) -> tuple[jax.Array, jax.Array]:
    slots = Slots.of(sequences, pool, sequences.counts > 0)
    # If XLA fused this read into its users, it would copy the whole pool before writing to it.
    past = jax.lax.optimization_barrier(slots.read(pool))
    if sequences.decoding:
        taps = [*jnp.unstack(past, axis=1), x]
        states = jnp.concatenate([past, x[:, None]], axis=1)[:, 1:]
    else:
        taps, states = _gathered(past, x, sequences)
    if keeps_every_state(sequences):
        sequence, step, real = sequences.locate(len(x))
        slots = slots._replace(target=sequences.page_table[sequence, 1 + step], writes=real)
        states = jnp.stack(taps, axis=1)[:, 1:]
    return _weighted_sum(taps, weight), slots.write(pool, states)


def _gathered(past: jax.Array, present: jax.Array, sequences: Sequences) -> tuple[list[jax.Array], jax.Array]:
    """What each column of the weight multiplies, and each sequence's last inputs."""
    count, kept, channels = past.shape
    inputs, offsets = jnp.concatenate([past.reshape(-1, channels), present]), sequences.offsets()

    def inputs_at(sequence: jax.Array, step: jax.Array) -> jax.Array:
        """A negative `step` counts back into the sequence's past."""
        return inputs[jnp.where(step < 0, (sequence + 1) * kept, count * kept + offsets[sequence]) + step]

    sequence, step, _ = sequences.locate(len(present))
    taps = [inputs_at(sequence, step + tap - kept) for tap in range(kept + 1)]
    return taps, inputs_at(jnp.arange(count)[:, None], sequences.counts[:, None] + jnp.arange(-kept, 0))


def _weighted_sum(taps: Sequence[jax.Array], weight: jax.Array) -> jax.Array:
    terms = [inputs * column for inputs, column in zip(taps, weight.astype(jnp.float32).T, strict=True)]
    return sum(terms[1:], terms[0])
