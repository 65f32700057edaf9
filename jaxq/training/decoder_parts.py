"""A decoder as separate parts, so that blocks that are alike share one compilation."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxq.models.language.blocks import Block, Context
from jaxq.models.language.decoder import Decoder
from jaxq.models.parameters import named_parameters, under
from jaxq.training.calibration.closed_form import BlockGraph
from jaxq.training.taps import with_parts, with_values

_BLOCKS = "model.layers."

# What passes from block to block.
Stream = tuple[jax.Array, Context]


class DecoderParts(NamedTuple):
    """`embed_and_head` is the decoder without its blocks."""

    embed_and_head: Decoder
    blocks: Sequence[Block]

    @classmethod
    def of(cls, decoder: Decoder) -> "DecoderParts":
        return cls(with_parts(decoder, {"model.layers": None}), list(decoder.model.layers))

    def split[T](self, named: Mapping[str, T]) -> list[dict[str, T]]:
        """Divides named values among the blocks and, last, `embed_and_head`. Names lose their prefix."""
        embed_and_head = {name: value for name, value in named.items() if not name.startswith(_BLOCKS)}
        return [*(under(block_prefix(index), named) for index in range(len(self.blocks))), embed_and_head]

    def joined[T](self, parts: list[dict[str, T]]) -> dict[str, T]:
        prefixes = [*map(block_prefix, range(len(self.blocks))), ""]
        pairs = zip(prefixes, parts, strict=True)
        return {prefix + name: value for prefix, part in pairs for name, value in part.items()}

    def with_values(self, values: Mapping[str, Any]) -> "DecoderParts":
        *blocks, embed_and_head = map(with_values, [*self.blocks, self.embed_and_head], self.split(values))
        return DecoderParts(embed_and_head, blocks)  # type: ignore[arg-type]

    def values(self) -> dict[str, Any]:
        return self.joined([named_parameters(part) for part in (*self.blocks, self.embed_and_head)])

    def hidden(self, ids: jax.Array) -> jax.Array:
        """The last block's output."""
        x, context = embed(self.embed_and_head, ids)
        for block in self.blocks:
            x, context = advance(block, x, context)
        return x


def block_prefix(index: int) -> str:
    return f"{_BLOCKS}{index}."


def first_stream(embed_and_head: Decoder, ids: jax.Array) -> Stream:
    return embed_and_head.model.begin(ids)


embed = jax.jit(first_stream)


def log_probabilities(embed_and_head: Decoder, hidden: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(embed_and_head.finish(hidden))


def kl_divergence(expected: jax.Array, actual: jax.Array) -> jax.Array:
    """KL(expected ‖ actual) for each token, from log-probabilities."""
    return (jnp.exp(expected) * (expected - actual)).sum(-1)


def run_block(block: Block, x: jax.Array, context: Context) -> jax.Array:
    """Runs a block without `jit`, which would hide the calls of its layers from `tapped`."""
    return block(x, context)[0]


def next_stream(block: Block, stream: Stream) -> Stream:
    x, state = block(*stream)
    return x, block.next_context(stream[1], state, None)


@jax.jit
def advance(block: Block, x: jax.Array, context: Context) -> Stream:
    return next_stream(block, (x, context))


@jax.jit
def next_context(block: Block, x: jax.Array, context: Context) -> Context:
    """The context that the next block reads. For most families it is the same, and nothing is computed."""
    return advance(block, x, context)[1]


def block_graph(block: Block) -> BlockGraph:
    return BlockGraph(run_block, block.streams(), block.sources(), next_context)
