"""Measures perplexity as llama.cpp does, and the KL divergence from another model."""

import itertools
import math
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxq import progress
from jaxq.errors import JaxqError
from jaxq.fields import checked_integer
from jaxq.runtime.options import LoadOptions, Source
from jaxq.sources import load_language_model
from jaxq.text.model import LanguageModel
from jaxq.training.data.corpus import Corpus, Data, as_chunks, text_tokens, with_one_bos
from jaxq.training.decoder_parts import kl_divergence


@dataclass(frozen=True)
class Quality:
    """`kl` is the mean of KL(reference ‖ model) in nats. `top_token_agreement` is a share of the tokens."""

    perplexity: float
    tokens: int
    reference_perplexity: float | None = None
    kl: float | None = None
    top_token_agreement: float | None = None


def evaluate(
    model: LanguageModel | Source,
    data: Data,
    *,
    context: int = 512,
    chunks: int | None = None,
    against: LanguageModel | Source | None = None,
) -> Quality:
    """The perplexity on `data`, a file or a list, and the KL divergence from the model `against`.

    The second half of each chunk of `context` tokens is scored, in the first `chunks` or in all. A model may
    be given by its source, and is then loaded for the call; `against` in float32.
    """
    return measure(model, LoadOptions(), data, context, chunks, against)


def measure(
    model: LanguageModel | Source,
    options: LoadOptions,
    data: Data,
    context: int,
    chunks: int | None,
    against: LanguageModel | Source | None,
) -> Quality:
    """As `evaluate`, with the options that a source is loaded with."""
    context = checked_integer("context", context, 4)
    count = None if chunks is None else checked_integer("chunks", chunks, 1)
    corpus = Corpus(data)
    with ExitStack() as loaded:

        def opened(name: str, given: LanguageModel | Source, options: LoadOptions) -> LanguageModel:
            if isinstance(given, str | os.PathLike):
                return loaded.enter_context(load_language_model(given, replace(options, context=context)))
            if getattr(given, "kind", None) != "language":
                raise JaxqError(f"{name} is {type(given).__name__}: give a language model, or its source")
            if context > given.context:
                raise JaxqError(f"context is {context}, but {given.source} holds {given.context}: give fewer")
            return given

        scored = opened("model", model, options)
        ids = read_chunks(scored, corpus, context, count)
        if against is None:
            return score(scored, ids)
        exact = LoadOptions(dtype="float32", mesh_request=scored.options.mesh_request)
        reference = opened("against", against, exact)
        same_size = reference.module.config.vocab_size == scored.module.config.vocab_size
        if not same_size or reference.tokenizer.decode(ids[0]) != scored.tokenizer.decode(ids[0]):
            raise JaxqError(
                f"{reference.source} and {scored.source} have different vocabularies, and cannot be compared"
            )
        return score(scored, ids, reference)


def read_chunks(model: LanguageModel, corpus: Corpus, context: int, count: int | None = None) -> np.ndarray:
    """The first `count` runs of `context` tokens, or all. Each starts with BOS if the model wants one."""
    if context < 4:
        raise JaxqError(f"context is {context}: scoring needs at least 4 tokens")
    tokenizer = model.tokenizer
    if corpus.is_plain_text:
        tokens = with_one_bos(tokenizer, text_tokens(tokenizer, corpus.blocks))
    else:
        tokens = corpus.tokens(model)
    ids = np.fromiter(
        itertools.islice(tokens, min(count * context, sys.maxsize) if count else None), np.int32
    )
    if len(ids) < (count or 1) * context:
        raise JaxqError(
            f"the text has {len(ids)} tokens, too few for {count or 1} chunks of {context}: "
            "give more text, fewer --chunks or a shorter --context"
        )
    return as_chunks(ids, context, tokenizer)


def score(model: LanguageModel, chunks: np.ndarray, reference: LanguageModel | None = None) -> Quality:
    """Scores the second half of each chunk, so that every scored token has some context."""
    first = chunks.shape[1] // 2
    totals: dict[str, float] = {}
    with progress.task("Scoring", len(chunks)) as advance:
        for chunk in chunks:
            logits = [one.logits(chunk[:-1])[first:] for one in (model, reference) if one]
            for name, mean in _means(chunk[first + 1 :], *logits).items():
                totals[name] = totals.get(name, 0) + float(mean) / len(chunks)
            advance(1)
    if not all(map(math.isfinite, totals.values())):
        raise JaxqError("the model's logits are not finite: load it with more precision")
    figures = {name: math.exp(mean) if name.endswith("perplexity") else mean for name, mean in totals.items()}
    return Quality(tokens=chunks[:, first + 1 :].size, **figures)


@jax.jit
def _means(targets: jax.Array, logits: jax.Array, reference: jax.Array | None = None) -> dict[str, jax.Array]:
    def cross_entropy(logprobs: jax.Array) -> jax.Array:
        return -jnp.take_along_axis(logprobs, targets[:, None], axis=1).mean()

    logprobs = jax.nn.log_softmax(logits)
    if reference is None:
        return {"perplexity": cross_entropy(logprobs)}
    expected = jax.nn.log_softmax(reference)
    return {
        "perplexity": cross_entropy(logprobs),
        "reference_perplexity": cross_entropy(expected),
        "kl": kl_divergence(expected, logprobs).mean(),
        "top_token_agreement": (logits.argmax(-1) == reference.argmax(-1)).mean(),
    }
