"""Backpropagation through a decoder, with gradient checkpointing at every block.

Only each block's input is kept, and its activations are recomputed. Logits exist for a few tokens at a time.
The parts are jitted one by one, since one program for the whole would take minutes to compile.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels.backends.mesh import constrain
from jaxq.models.language.blocks import Block
from jaxq.models.language.decoder import Decoder
from jaxq.training.decoder_parts import DecoderParts, Stream, first_stream, next_stream

_MOST_LOGITS = 2**25
_FEWEST_ROWS = 32
Piece = tuple[Any, Any]  # Some tokens' rows in the flattened batch, and their losses' weights.


class Objective(NamedTuple):
    """What is trained, and to what end. Both functions are static arguments, and so must be hashable.

    `adapt(part, trained)` applies the trained values to a block, or to the embedding and head.
    `losses(logits, rows, targets)` gives the loss of each of `rows`, which count through the batch's tokens.
    """

    adapt: Callable[[Any, Any], Any]
    losses: Callable[[jax.Array, jax.Array, Any], jax.Array]


class Example(NamedTuple):
    """`ids` `[batch, tokens]`, the weight of each token's loss on the host, and what `losses` reads."""

    ids: jax.Array
    weights: np.ndarray
    targets: Any


def loss_at(
    objective: Objective, embed_and_head: Decoder, trained: Any, stream: Stream, example: Example
) -> jax.Array:
    """The loss of the last block's output."""
    loss = partial(_loss, objective, embed_and_head, trained, stream[0], example.targets)
    return sum(map(loss, _scored_rows(example.weights, embed_and_head)), jnp.float32(0))


def loss_and_gradients(
    objective: Objective, parts: DecoderParts, trained: Sequence[Any], example: Example
) -> tuple[jax.Array, list[Any]]:
    """The loss, and the gradients of `trained`: each block's values, and last the embedding's and head's."""
    streams = streams_of(objective.adapt, parts, trained, example.ids)
    return gradients_at(objective, parts, trained, streams, example)


def gradients_at(
    objective: Objective, parts: DecoderParts, trained: Sequence[Any], streams: list[Stream], example: Example
) -> tuple[jax.Array, list[Any]]:
    """The loss and the gradients, from what `streams_of` gave. It empties that list, to free its memory."""
    loss, outer_gradients, cotangent = pull_back_loss(
        objective, parts.embed_and_head, trained[-1], streams.pop(), example
    )
    of_blocks = []
    for block, own in zip(parts.blocks[::-1], trained[-2::-1], strict=True):
        gradient, cotangent = pull_back_block(objective.adapt, block, own, streams.pop(), cotangent)
        of_blocks.append(gradient)
    if jax.tree.leaves(outer_gradients):
        outer_gradients = pull_back_start(
            objective.adapt, parts.embed_and_head, trained[-1], example.ids, cotangent, outer_gradients
        )
    return loss, [*of_blocks[::-1], outer_gradients]


def streams_of(adapt: Any, parts: DecoderParts, trained: Sequence[Any], ids: jax.Array) -> list[Stream]:
    """Each block's input, and the last one's output."""
    streams = [_start(adapt, parts.embed_and_head, trained[-1], ids)]
    for block, own in zip(parts.blocks, trained, strict=False):
        streams.append(_advance(adapt, block, own, streams[-1]))
    return streams


def pull_back_loss(
    objective: Objective, embed_and_head: Decoder, trained: Any, stream: Stream, example: Example
) -> tuple[jax.Array, Any, Stream]:
    """The loss, and its gradients for the head's trained values and for the last block's output."""
    sums = _zero_sums(trained, stream)
    for piece in _scored_rows(example.weights, embed_and_head):
        sums = _add_rows(objective, embed_and_head, trained, stream[0], example.targets, piece, sums)
    return sums


@partial(jax.jit, static_argnums=0)
def pull_back_block(adapt: Any, block: Block, trained: Any, stream: Stream, cotangent: Stream) -> Any:
    """The gradients of `trained` and of the block's input, given that of its output."""
    return jax.vjp(partial(_advance, adapt, block), trained, stream)[1](cotangent)


@partial(jax.jit, static_argnums=0)
def pull_back_start(
    adapt: Any, embed_and_head: Decoder, trained: Any, ids: jax.Array, cotangent: Stream, sums: Any
) -> Any:
    """Adds the gradients that flow through the embedding to `sums`."""
    [gradient] = jax.vjp(lambda trained: _start(adapt, embed_and_head, trained, ids), trained)[1](cotangent)
    return added(sums, gradient)


@jax.jit
def added[T](first: T, second: T) -> T:
    return jax.tree.map(jnp.add, first, second)


def _scored_rows(weights: np.ndarray, embed_and_head: Decoder) -> list[Piece]:
    """The tokens that have a weight, with their weights, in pieces whose sizes are powers of two."""
    rows = np.flatnonzero(weights).astype(np.int32)
    most = 1 << (_MOST_LOGITS // embed_and_head.config.vocab_size).bit_length() - 1
    size = max(min(most, 1 << (len(rows) - 1).bit_length()), _FEWEST_ROWS)
    padded = (np.pad(a, (0, -len(a) % size)).reshape(-1, size) for a in (rows, weights.ravel()[rows]))
    return list(zip(*padded, strict=True))


@partial(jax.jit, static_argnums=0)
def _start(adapt: Any, embed_and_head: Decoder, trained: Any, ids: jax.Array) -> Stream:
    return first_stream(adapt(embed_and_head, trained), ids)


@partial(jax.jit, static_argnums=0)
def _advance(adapt: Any, block: Block, trained: Any, stream: Stream) -> Stream:
    x, context = next_stream(adapt(block, trained), stream)
    return constrain(x, "batch", "tokens"), context


@partial(jax.jit, static_argnums=0)
def _loss(
    objective: Objective, embed_and_head: Decoder, trained: Any, x: jax.Array, targets: Any, piece: Piece
) -> jax.Array:
    rows, weights = piece
    logits = objective.adapt(embed_and_head, trained).finish(x.reshape(-1, x.shape[-1])[rows][None])[0]
    return (weights * objective.losses(logits, rows, targets)).sum()


@jax.jit
def _zero_sums(trained: Any, stream: Stream) -> Any:
    def zero_cotangent(array: jax.Array) -> Any:
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        return jnp.zeros_like(array) if is_float else np.zeros(array.shape, jax.dtypes.float0)

    return jnp.float32(0), *jax.tree.map(zero_cotangent, (trained, stream))


@partial(jax.jit, static_argnums=0)
def _add_rows(
    objective: Objective, embed_and_head: Decoder, trained: Any, x: Any, targets: Any, piece: Piece, sums: Any
) -> Any:
    loss = partial(_loss, objective, embed_and_head)
    value, (of_trained, of_x) = jax.value_and_grad(loss, (0, 1))(trained, x, targets, piece)
    total, gradient, (cotangent, context) = sums
    return total + value, added(gradient, of_trained), (cotangent + of_x, context)
