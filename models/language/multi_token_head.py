"""A multi-token prediction (MTP) head: one more block, which guesses the token after the next."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxq.models.language.blocks import Block, Context
from jaxq.models.language.cache import CacheSpec, LayerCache
from jaxq.models.layers.basic import Linear, RMSNorm


class MultiTokenHead(nnx.Module):
    """It shares the decoder's embedding, RoPE and output layer, and has keys and values of its own."""

    def __init__(self, block: Block, make_norm: Callable[[int], RMSNorm]) -> None:
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = make_norm(block.width), make_norm(block.width)
        self.fc = Linear(2 * block.width, block.width)
        self.layers = nnx.List([block])
        self.norm = make_norm(block.width)

    @property
    def cache_spec(self) -> CacheSpec:
        return self.layers[0].cache_spec

    def __call__(
        self, states: jax.Array, following: jax.Array, context: Context, cache: LayerCache | None = None
    ) -> tuple[jax.Array, Any]:
        """The normed states one token further on, and the block's next state.

        `states` `[batch, tokens, width]` are the decoder's after its final norm, or this head's own.
        `following` has the embedding of the token after each.
        """
        joined = jnp.concatenate([self.pre_fc_norm_embedding(following), self.pre_fc_norm_hidden(states)], -1)
        x, state = self.layers[0](self.fc(joined), context, cache)
        return self.norm(x), state
