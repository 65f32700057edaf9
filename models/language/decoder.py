"""A language model of any family: its trunk, and the output layer."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.families import FAMILIES
from jaxq.models.language.trunk import InputEmbeddings
from jaxq.models.layers.basic import Linear
from jaxq.models.parameters import with_parts


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, dtype: DTypeLike = jnp.float32) -> None:
        self.config = config
        self.model = FAMILIES[config.model_type].trunk(config, dtype)
        head = Linear(config.hidden_size, config.vocab_size, out_axis="vocabulary")
        self.lm_head = None if config.tie_word_embeddings else head

    def __call__(
        self,
        ids: jax.Array,
        positions: jax.Array | None = None,
        given: InputEmbeddings | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """`[batch, tokens]` to float32 logits `[batch, tokens, vocabulary]`.

        `mask` has the shape of `ids`. It is 0 at padding, whose logits mean nothing, and 1 elsewhere; in a
        packed row it numbers the sequences 1, 2, and so on. Left out, `positions` count from zero in each.
        """
        _check_shapes(ids, positions, mask)
        if halves := [leaf for leaf in jax.tree.leaves(self.model.layers) if leaf.dtype == jnp.float16]:
            _warn_of_gradients(halves)
        segments = None if mask is None else jnp.asarray(mask, jnp.int32)
        return self.logits(self.model(ids, positions, given, mask=segments))

    def train(self, **attributes: Any) -> None:
        """Widens every parameter to float32, as an optimizer needs. The codes stay packed."""
        widened = jax.tree.map(lambda array: array.astype(jnp.float32), nnx.state(self, nnx.Param))
        nnx.update(self, widened)
        super().train(**attributes)

    def finish(self, x: jax.Array) -> jax.Array:
        """The last block's output to float32 logits."""
        return self.logits(self.model.norm(x))

    def logits(self, hidden: jax.Array) -> jax.Array:
        head = self.model.embed_tokens.attend if self.lm_head is None else self.lm_head
        logits = head(hidden).astype(jnp.float32)
        cap = self.config.final_logit_softcapping
        return logits if cap is None else cap * jnp.tanh(logits / cap)


def _check_shapes(ids: jax.Array, positions: jax.Array | None, mask: jax.Array | None) -> None:
    if ids.ndim != 2:
        raise JaxqError(f"ids has the shape {list(ids.shape)}: give [batch, tokens]")
    if mask is not None and jnp.shape(mask) != ids.shape:
        raise JaxqError(f"mask has the shape {list(jnp.shape(mask))}: give that of ids, {list(ids.shape)}")
    if positions is not None and positions.shape[-1:] != ids.shape[1:]:
        raise JaxqError(
            f"positions has the shape {list(positions.shape)}: give that of ids, {list(ids.shape)}"
        )


@jax.custom_jvp
def _warn_of_gradients(halves: list[jax.Array]) -> None:
    """Does nothing, unless these float16 parameters are differentiated."""


@_warn_of_gradients.defjvp
def _warn(primals: Any, tangents: Any) -> tuple[None, None]:
    message = "float16 gradients underflow, and Adam makes NaN of them: call module.train() before training"
    warnings.warn(message, JaxqWarning, stacklevel=2)
    return None, None


def abstract_decoder(config: DecoderConfig, dtype: DTypeLike = jnp.float32) -> Decoder:
    """A new `Decoder`, as a copy of one that is kept: loading needs several, and each takes long to build."""
    return with_parts(_kept_decoder(config, jnp.dtype(dtype)), {})


_kept_decoder = functools.lru_cache(maxsize=4)(Decoder)
