"""A causal convolution of each channel by itself, whose state is the inputs before this step."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxq.kernels.attention.paged.sequences import Sequences
from jaxq.kernels.delta_rule.slots import Slots, check_state
from jaxq.kernels.mesh import on_each_device


def causal_conv(
    x: jax.Array, weight: jax.Array, state: jax.Array | None = None, sequences: Sequences | None = None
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
    return on_each_device(_flat_batch, (x, weight, state, sequences), (*axes, P("batch")), results)


@jax.jit
def _whole_sequences(x: jax.Array, weight: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    tokens, inputs = x.shape[1], jnp.concatenate([state, x], axis=1, dtype=jnp.float32)
    taps = [inputs[:, tap : tap + tokens] for tap in range(weight.shape[1])]
    return _weighted_sum(taps, weight).astype(x.dtype), inputs[:, tokens:]


@jax.jit
def _flat_batch(
    x: jax.Array, weight: jax.Array, pool: jax.Array, sequences: Sequences
) -> tuple[jax.Array, jax.Array]:
    (_, tokens, channels), kept = x.shape, pool.shape[1]
    if sequences.decoding:
        sequences = sequences.resized(tokens)
    slots, offsets = Slots.of(sequences, pool, sequences.counts > 0), sequences.offsets()
    inputs = jnp.concatenate([slots.read(pool).reshape(-1, channels), x[0]], dtype=jnp.float32)

    def inputs_at(sequence: jax.Array, step: jax.Array) -> jax.Array:
        """A negative `step` counts back into the sequence's state."""
        firsts = jnp.where(step < 0, (sequence + 1) * kept, len(offsets) * kept + offsets[sequence])
        return inputs[firsts + step]

    sequence, step, real = sequences.locate(tokens)
    taps = [inputs_at(sequence, step + tap - kept) for tap in range(kept + 1)]
    output = jnp.where(real[:, None], _weighted_sum(taps, weight), 0)
    last = inputs_at(jnp.arange(len(offsets))[:, None], sequences.counts[:, None] + jnp.arange(-kept, 0))
    return output.astype(x.dtype)[None], slots.write(pool, last)


def _weighted_sum(taps: Sequence[jax.Array], weight: jax.Array) -> jax.Array:
    terms = [inputs * column for inputs, column in zip(taps, weight.astype(jnp.float32).T, strict=True)]
    return sum(terms[1:], terms[0])
