"""Measures how much each layer's error matters: the Kronecker factors (K-FAC) of its Fisher information.

`fisher` is the second moment of the gradients at the layer's output, for tokens that the model itself
samples, and `hessian` is that of its inputs. An error `E` in its weight adds about `tr(fisher E hessian Eᵀ)`
to the KL divergence, times a constant.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq import progress
from jaxq.engine.sampling.sampler import SamplingInputs, choose_tokens
from jaxq.models.language.decoder import Decoder
from jaxq.models.layers.basic import Embedding
from jaxq.models.parameters import part_of, value_of
from jaxq.training.backpropagation import Example, Objective, added, pull_back_loss
from jaxq.training.calibration.language.stored_decoder import StoredDecoder, next_streams
from jaxq.training.calibration.moments import second_moment
from jaxq.training.decoder_parts import Stream, first_stream, next_stream
from jaxq.training.scratch import Scratch, ScratchTree
from jaxq.training.taps import perturbed

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"

# The gradients of an MLP's inner neurons are nearly independent, so layers so wide keep only the diagonal.
_WIDEST_IN_STREAMS = 2


class Curvature(NamedTuple):
    """Sums over tokens, `[out, out]` and `[in, in]`. Either may be only its diagonal."""

    fisher: jax.Array
    hessian: jax.Array | None


def measure_curvature(
    decoder: StoredDecoder,
    layers: Sequence[Collection[str]],
    batches: Sequence[jax.Array],
    seed: int,
    with_inputs: bool,
    scratch: Scratch,
) -> Iterator[tuple[int, dict[str, Curvature]]]:
    """Yields each block's number and its `layers`' curvature, last to first, then the embedding's and head's.

    Without `with_inputs`, only embeddings and the head get a `hessian`.
    """
    blocks = decoder.blocks
    with progress.task("Measuring what matters", 3 * len(blocks)) as advance:
        streams = [decoder.first_streams(batches, scratch)]
        for block in blocks:
            streams.append(next_streams(block, streams[-1], scratch))
            advance(1)
        cotangents, head_hessian = _at_head(decoder.embed_and_head(), batches, streams.pop(), seed, scratch)
        for index in reversed(range(len(blocks))):
            block, names, sums = blocks[index], tuple(sorted(layers[index])), None
            for number, stream in enumerate(streams.pop()):
                own, earlier = _of_layers(
                    next_stream, block, names, with_inputs, stream, cotangents[number]()
                )
                sums = jax.block_until_ready(own if sums is None else added(sums, own))
                cotangents[number] = scratch.keep(earlier)
            assert sums
            yield index, sums
            advance(2)
    embed_and_head, names = decoder.embed_and_head(), tuple(sorted({*layers[-1], _EMBEDDING} - {_HEAD}))
    measure = partial(_of_layers, first_stream, embed_and_head, names, with_inputs)
    outer = reduce(added, (measure(ids, kept())[0] for ids, kept in zip(batches, cotangents, strict=True)))
    # A token's row of the output layer matters about as often as the token occurs.
    counts, of_lookups = outer[_EMBEDDING]
    if embed_and_head.lm_head is None:
        yield len(blocks), outer | {_EMBEDDING: Curvature(counts, of_lookups + head_hessian)}
    else:
        yield len(blocks), outer | {_HEAD: Curvature(counts, head_hessian)}


def _at_head(
    embed_and_head: Decoder,
    batches: Sequence[jax.Array],
    streams: Sequence[Stream],
    seed: int,
    scratch: Scratch,
) -> tuple[list[ScratchTree[Stream]], jax.Array]:
    """The gradient at the last block's output for each batch, and the Hessian of the head."""
    generator, cotangents = np.random.default_rng(seed), []
    hessian = jnp.zeros((embed_and_head.config.hidden_size,) * 2)
    for ids, stream in zip(batches, streams, strict=True):
        example = Example(ids, np.ones(ids.shape, np.float32), generator.random(ids.size, np.float32))
        cotangents.append(scratch.keep(pull_back_loss(_OBJECTIVE, embed_and_head, None, stream, example)[-1]))
        hessian = jax.block_until_ready(hessian + _head_hessian(embed_and_head, stream[0]))
    return cotangents, hessian


def _unchanged[T](part: T, trained: None) -> T:
    return part


def _loss_at_sampled_tokens(logits: jax.Array, rows: jax.Array, draws: jax.Array) -> jax.Array:
    zeros = jnp.zeros(len(rows))
    sampling = SamplingInputs(
        temperature=zeros + 1, top_k=zeros, top_p=zeros + 1, min_p=zeros, uniform=draws[rows]
    )
    drawn = choose_tokens(jax.lax.stop_gradient(logits), sampling, "plain")
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), drawn[:, None], axis=1)[:, 0]


_OBJECTIVE = Objective(_unchanged, _loss_at_sampled_tokens)


@jax.jit
def _head_hessian(embed_and_head: Decoder, hidden: jax.Array) -> jax.Array:
    return second_moment(embed_and_head.model.norm(hidden))


@partial(jax.jit, static_argnums=(0, 2, 3))
def _of_layers(
    run: Any, part: nnx.Module, layers: tuple[str, ...], with_inputs: bool, start: Any, cotangent: Stream
) -> tuple[dict[str, Curvature], Any]:
    """The layers' curvatures, and the cotangent of `start`.

    The gradient at a layer's output is found by adding a zero to that output, and differentiating by it.
    """

    def run_perturbed(offsets: dict[str, Any], start: Any) -> tuple[Stream, dict[str, Any]]:
        watched, calls = perturbed(part, offsets)
        return run(watched, start), {name: (call.arguments[0], call.result) for name, call in calls.items()}

    _, described = jax.eval_shape(run_perturbed, dict.fromkeys(layers), start)
    zeros = {name: jnp.zeros_like(output) for name, (_, output) in described.items()}
    _, pull_back, seen = jax.vjp(run_perturbed, zeros, start, has_aux=True)
    gradients, earlier = pull_back(cotangent)
    widest = _WIDEST_IN_STREAMS * cotangent[0].shape[-1]
    curvatures = {
        name: _of_layer(part_of(part, name), seen[name][0], gradient, widest, with_inputs)
        for name, gradient in gradients.items()
    }
    return curvatures, earlier


def _of_layer(layer: Any, x: jax.Array, gradient: jax.Array, widest: int, with_inputs: bool) -> Curvature:
    rows, width = value_of(layer.weight).shape[0], gradient.shape[-1]
    diagonal = jnp.square(gradient.astype(jnp.float32)).reshape(-1, width).sum(0)
    if isinstance(layer, Embedding):
        counts = jnp.zeros(rows).at[x].add(1)
        return Curvature(counts, second_moment(gradient) if width <= widest else diagonal)
    # Experts share the gradients. Where their outputs are mixed, each has only its part of the mixture.
    experts, mixed = rows // width, max(x[..., 0].size // gradient[..., 0].size, 1)
    is_whole = experts == 1 and width <= widest
    fisher = second_moment(gradient) if is_whole else jnp.tile(diagonal, experts) / (experts * mixed**2)
    return Curvature(fisher, second_moment(x) if with_inputs else None)
