"""Choosing tokens on the device. Options are arrays, so no choice of them compiles anything new."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxq.engine.request import MAX_TOP_LOGPROBS
from jaxq.kernels import dispatch

_BLOCK = 256


class SamplingInputs(NamedTuple):
    """One float32 of each for a row. `uniform`, in [0, 1), comes from the request's own generator."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    uniform: Any


class Scores(NamedTuple):
    logprob: Any
    top_tokens: Any
    top_logprobs: Any


def choose_tokens(logits: jax.Array, draw: SamplingInputs) -> jax.Array:
    """A token for each row of `logits` `[rows, vocabulary]`, or -1 where they hold NaN or allow nothing."""
    tokens = _for_rows(draw.temperature > 0, _draw_token, _likeliest, logits, draw)
    return jnp.where(jnp.isfinite(logits.max(-1)) & ~jnp.isnan(logits).any(-1), tokens, -1)


def score_tokens(logits: jax.Array, tokens: jax.Array) -> Scores:
    logprobs = jax.nn.log_softmax(logits)
    top_logprobs, top_tokens = jax.lax.top_k(logprobs, min(MAX_TOP_LOGPROBS, logits.shape[-1]))
    return Scores(jnp.take_along_axis(logprobs, tokens[:, None], axis=1)[:, 0], top_tokens, top_logprobs)


def _for_rows(
    wanted: jax.Array, function: Callable[..., Any], otherwise: Callable[..., Any], *rows: Any
) -> Any:
    def one_row(row: tuple[Any, ...]) -> Any:
        return jax.lax.cond(row[0], function, otherwise, *row[1:])

    # A loop gives each row the same arithmetic in any batch, and skips what its options do not need.
    if dispatch.target_device_kind() == "cpu":
        return jax.lax.map(one_row, (wanted, *rows))
    return jax.lax.cond(
        wanted.any(), lambda: jax.vmap(one_row)((wanted, *rows)), lambda: jax.vmap(otherwise)(*rows)
    )


def _likeliest(logits: jax.Array, draw: SamplingInputs) -> jax.Array:
    # Two plain reductions vectorise on the CPU, where `argmax` does not.
    return jnp.where(logits == logits.max(), jnp.arange(len(logits)), len(logits) - 1).min()


@jax.jit  # So that every size of batch shares one trace.
def _draw_token(logits: jax.Array, draw: SamplingInputs) -> jax.Array:
    weights = jnp.exp((logits - logits.max()) / draw.temperature)
    weights = jax.lax.cond(
        draw.top_k > 0, lambda w: _keep_top(w, jnp.ones_like(w), draw.top_k), lambda w: w, weights
    )
    weights = jax.lax.cond(
        draw.top_p < 1, lambda w: _keep_top(w, w, draw.top_p * w.sum()), lambda w: w, weights
    )
    weights = jnp.where(weights >= draw.min_p, weights, 0)
    # First a block and then a token in it, which is far cheaper than a running sum over the vocabulary.
    blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)
    block_weights = blocks.sum(-1)
    block, remainder = _locate(block_weights, draw.uniform * block_weights.sum())
    return block * _BLOCK + _locate(blocks[block], remainder)[0]


def _keep_top(weights: jax.Array, mass: jax.Array, wanted: jax.Array) -> jax.Array:
    """Zeroes all but the largest `weights` whose `mass` reaches `wanted`. Ties are kept.

    Floats in [0, 1] order as their bits do, so the threshold is found bit by bit, with no sort.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def refine(i: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << 29) >> i
        return jnp.where(jnp.where(bits >= higher, mass, 0).sum() >= wanted, higher, threshold)

    threshold = jnp.minimum(jax.lax.fori_loop(0, 30, refine, jnp.int32(0)), bits.max())
    return jnp.where(bits >= threshold, weights, 0)


def _locate(weights: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The last non-empty entry that starts at or before `position`, and how far into it that lies."""
    starts = jnp.cumsum(jnp.pad(weights[:-1], (1, 0)))
    index = jnp.where((weights > 0) & (starts <= position), jnp.arange(len(weights)), 0).max()
    return index, position - starts[index]
