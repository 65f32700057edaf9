"""The one forward pass of every family: `begin`, the blocks, and the final norm."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxq.kernels.backends.mesh import constrain
from jaxq.models.language.blocks import Block, Context, SelfAttention
from jaxq.models.language.cache import CacheSpec, KeysAndValues, LayerCache, map_specs
from jaxq.models.language.config import DecoderConfig
from jaxq.models.layers.basic import Embedding, RMSNorm
from jaxq.models.layers.rope import mrope_angles
from jaxq.models.layers.stacking import Blocks


class InputEmbeddings(NamedTuple):
    """Vectors that take the place of some tokens' embeddings, as a picture's do. They are not scaled."""

    vectors: jax.Array  # [batch, tokens, width]
    is_given: jax.Array  # [batch, tokens]
    deepstack: tuple[jax.Array, ...] = ()  # Like `vectors`. One is added after each of the first blocks.
    sees_ahead: jax.Array | None = None  # [batch, tokens]: how many later tokens belong to the same picture.


class Trunk(nnx.Module):
    """A decoder without its output layer. A family overrides `make_block`, and what else it changes.

    `context` is the most tokens in a sequence. Loading sets it, and LongRoPE chooses its factors by it.
    """

    def __init__(self, config: DecoderConfig, dtype: DTypeLike = jnp.float32) -> None:
        self.config, self.dtype, self.context = config, jnp.dtype(dtype), config.default_context
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nnx.List([self.make_block(layer) for layer in range(config.num_hidden_layers)])
        self.norm = self.make_norm(config.hidden_size)

    def make_block(self, layer: int) -> Block:
        return Block(self.config, SelfAttention(self.config, layer))

    def make_norm(self, width: int) -> RMSNorm:
        return RMSNorm(width, self.config.rms_norm_eps)

    def __call__(
        self,
        ids: jax.Array,
        positions: jax.Array | None = None,
        given: InputEmbeddings | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """`[batch, tokens]` to the normed hidden states. A token sees only those with its value in `mask`."""
        if mask is None:
            return self._through_blocks(*self.begin(ids, positions, given))
        # Sorting makes each sequence one run of tokens, which windows and recurrent states rely on.
        order = jnp.argsort(mask, axis=1, stable=True)
        ids, segments, given = jax.tree.map(partial(_in_order, order), (ids, mask, given))
        if positions is None:
            positions = jnp.arange(ids.shape[1]) - jax.vmap(jnp.searchsorted)(segments, segments)
        elif positions.ndim == 3:
            positions = jax.vmap(partial(_in_order, order))(positions)
        else:
            positions = _in_order(order, jnp.broadcast_to(positions, ids.shape))
        x, context = self.begin(ids, positions, given)
        hidden = self._through_blocks(x, context._replace(segments=segments))
        return _in_order(jnp.argsort(order, axis=1), hidden)

    def _through_blocks(self, x: jax.Array, context: Context) -> jax.Array:
        if isinstance(self.layers, Blocks):
            return self.norm(self.layers.scan(lambda block, x, _: (block(x, context)[0], None), x)[0])
        return self.norm(run_blocks(self.layers, x, context)[0])

    def begin(
        self, ids: jax.Array, positions: jax.Array | None = None, given: InputEmbeddings | None = None
    ) -> tuple[jax.Array, Context]:
        """The first block's input, and what all blocks read.

        Left out, `positions` count from zero. For M-RoPE they may be `[3, batch, tokens]`.
        """
        if positions is None:
            positions = jnp.arange(ids.shape[1])
        config, rotations = self.config, {}
        for layer_type in dict.fromkeys(map(config.layer_type, range(config.num_hidden_layers))):
            rope = config.rope(layer_type)
            angles = rope.angles(positions, self.context)
            if positions.ndim == 3:
                angles = mrope_angles(angles, config.mrope_section, config.mrope_interleaved)
            rotations[layer_type] = rope.rotation(angles)
        x, context = self.embed(ids), Context(rotations)
        if given is not None:
            is_given = given.is_given[..., None]
            x = jnp.where(is_given, given.vectors.astype(x.dtype), x)
            deepstack = tuple(jnp.where(is_given, vectors, 0).astype(x.dtype) for vectors in given.deepstack)
            sees_ahead = given.sees_ahead if config.bidirectional_layers else None
            context = context._replace(deepstack=deepstack, sees_ahead=sees_ahead)
        return constrain(x, "batch", "tokens"), context

    def embed(self, ids: jax.Array) -> jax.Array:
        return self.embed_tokens(ids, self.dtype)

    @property
    def can_be_staged(self) -> bool:
        """Whether the blocks may run in several calls of `run_blocks`: none hands anything on."""
        return True

    def typical_keys(self, ids: jax.Array, positions: jax.Array) -> list[Any]:
        """Each block's keys for the text `ids` `[1, tokens]`, turned as if they stood at `positions`."""
        x, context = self.begin(ids)
        turned = self.begin(ids, positions)[1].rotations
        keys = []
        for block in self.layers:
            _, state = run_block(block, x, context._replace(rotations=turned))
            keys.append(map_specs(_first_row_of_keys, block.cache_spec, state))
            x, state = run_block(block, x, context)
            context = block.next_context(context, state, None)
        return keys


def _in_order(order: jax.Array, array: jax.Array) -> jax.Array:
    """`[batch, tokens, ...]`, with each row's tokens in that row's `order`."""
    return jax.vmap(lambda row, own: row[own])(array, order)


def _first_row_of_keys(spec: CacheSpec, state: Any) -> jax.Array | None:
    return state.keys[0] if isinstance(state, KeysAndValues) else None


# Blocks are not stacked, since files mix types by layer. With a jit, those alike are traced once.
@jax.jit
def run_block(
    block: Block, x: jax.Array, context: Context, cache: LayerCache | None = None
) -> tuple[jax.Array, Any]:
    return block(x, context, cache)


def run_blocks(
    blocks: Iterable[Block], x: jax.Array, context: Context, caches: Sequence[LayerCache] | None = None
) -> tuple[jax.Array, list[Any]]:
    """The hidden states after consecutive `blocks`, and the next state of each that has a cache."""
    states, deepstack, context = [], context.deepstack, context._replace(deepstack=())
    for index, block in enumerate(blocks):
        cache = caches[index] if caches else None
        x, state = run_block(block, x, context, cache)
        if index < len(deepstack):
            x += deepstack[index]
        context = block.next_context(context, state, cache)
        if caches:
            states.append(state)
    return constrain(x, "batch", "tokens"), states
