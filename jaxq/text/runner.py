"""The engine's compiled programs. Every input has one of a few fixed shapes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.kernels import dispatch
from jaxq.kernels.attention.paged import PAGE_SIZE, PagedCache, Sequences
from jaxq.models.decoder import Block, Decoder, Past, Rotation
from jaxq.text.cache import MAX_BATCH, CachePlan, empty_caches
from jaxq.text.sampler import Draw, Scores, choose_tokens, score_tokens
from jaxq.text.scheduler import Span

_DECODE_ROWS = (1, 2, 4, 8, MAX_BATCH)

# XLA:CPU hands large sums to a library that adds in another order than it does for small ones, so a norm
# would depend on the batch. This leaves the library the dense products alone.
_SAME_IN_ANY_BATCH = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


class Step(NamedTuple):
    """`tokens` is `[sequences, 1]` when decoding and `[1, tokens]` in a prompt."""

    tokens: Any
    sequences: Sequences


class Runner:
    def __init__(self, module: Decoder, plan: CachePlan, sample_ids: list[int]) -> None:
        self.plan, self.vocab_size = plan, module.config.vocab_size
        self._module, self._sample_ids = module, sample_ids
        self._on_cpu, layers = dispatch.target_device_kind() == "cpu", module.config.num_hidden_layers
        self._prefill_tokens = (32, 128) if self._on_cpu else (64, 512)
        # Stages of blocks that are alike share a compilation. On a CPU small stages start several times
        # sooner than one whole program, and the extra calls cost little.
        self._stage_size = (
            next(size for size in (4, 3, 2, 1) if layers % size == 0) if self._on_cpu else layers
        )
        self._weights: list[jax.Array] = []
        self._caches: list[tuple[PagedCache, ...]] = []
        self._no_bias: dict[int, jax.Array] = {}
        self.read_weights()

    def read_weights(self) -> bool:
        """Takes the module's present weights. True if they have changed, as they do in training."""
        weights, structure = jax.tree.flatten(self._module)
        if list(map(id, weights)) == list(map(id, self._weights)):
            return False
        self._weights, ends = weights, jax.tree.unflatten(structure, weights)
        blocks, ends.model.layers = list(ends.model.layers), nnx.List([])
        stages = itertools.batched(blocks, self._stage_size)
        self._stages = [_bind(_run_blocks, stage, donate=(1,)) for stage in stages]
        self._begin, self._last_logits, self._all_logits = (
            _bind(function, ends) for function in (_begin, _last_logits, _all_logits)
        )
        return True

    def drop_cache(self) -> None:
        self._caches = []

    @property
    def step_shapes(self) -> list[tuple[int, int]]:
        return [(1, tokens) for tokens in self._prefill_tokens] + [(rows, 1) for rows in _DECODE_ROWS]

    def chunk(self, left: int) -> int:
        """How many tokens of a prompt to take next. A CPU pays in full for padding."""
        small, large = self._prefill_tokens
        return small if self._on_cpu and left <= large - small else large

    def step_for(self, spans: Sequence[Span]) -> Step:
        longest = max(span.stop - span.start for span in spans)
        shape = (
            (_bucket(len(spans), _DECODE_ROWS), 1)
            if longest == 1
            else (1, _bucket(longest, self._prefill_tokens))
        )
        step = self.blank_step(*shape)
        tokens, page_table, starts, counts = jax.tree.leaves(step)
        for row, (slot, start, stop) in enumerate(spans):
            tokens[row, : stop - start] = slot.tokens[start:stop]
            page_table[row, : len(slot.pages)] = slot.pages
            starts[row], counts[row] = start, stop - start
        return step

    def blank_step(self, rows: int, tokens: int) -> Step:
        """A step of padding alone, which leaves the cache as it is."""
        zeros: Any = functools.partial(np.zeros, dtype=np.int32)
        table = zeros((rows, -(-self.plan.context // PAGE_SIZE)))
        return Step(zeros((rows, tokens)), Sequences(table, zeros(rows), zeros(rows)))

    def extend(self, step: Step) -> jax.Array:
        """Adds the step's tokens to the cache, and gives their hidden states."""
        if not self._caches:
            caches = empty_caches(self._module.model, self.plan, self._sample_ids)
            self._caches = list(itertools.batched(caches, self._stage_size))
        x, rotation, sequences = self._begin(step)
        for i, stage in enumerate(self._stages):
            x, self._caches[i] = stage(self._caches[i], x, rotation, sequences)
        return x

    def last_logits(self, hidden: jax.Array, step: Step) -> jax.Array:
        """`[sequences, vocabulary]`, after each sequence's last token."""
        return self._last_logits(hidden, step.sequences.counts)

    def all_logits(self, hidden: jax.Array) -> jax.Array:
        """`[tokens, vocabulary]`, for a chunk of a prompt."""
        return self._all_logits(hidden)

    def choose(self, logits: jax.Array, draw: Draw, bias: np.ndarray | None) -> np.ndarray:
        if len(logits) not in self._no_bias:
            self._no_bias[len(logits)] = jax.device_put(np.zeros(logits.shape, np.float32))
        added = self._no_bias[len(logits)] if bias is None else jax.device_put(bias)
        return np.asarray(_choose(logits, draw, added))

    def score(self, logits: jax.Array, tokens: np.ndarray) -> Scores:
        return jax.device_get(_score(logits, tokens))


def _bucket(size: int, buckets: Sequence[int]) -> int:
    return next(bucket for bucket in buckets if bucket >= size)


def _bind(function: Callable[..., Any], module: Any, donate: tuple[int, ...] = ()) -> Callable[..., Any]:
    """`function`, jitted, with `module` flattened once: walking it takes longer than a small model's step."""
    weights, structure = jax.tree.flatten(module)
    return functools.partial(_program(function, structure, donate), weights)


@functools.cache
def _program(function: Callable[..., Any], structure: Any, donate: tuple[int, ...]) -> Callable[..., Any]:
    def program(weights: list[jax.Array], *arguments: Any) -> Any:
        return function(jax.tree.unflatten(structure, weights), *arguments)

    program.__name__ = function.__name__
    return jax.jit(program, donate_argnums=donate, compiler_options=_SAME_IN_ANY_BATCH)


def _begin(decoder: Decoder, step: Step) -> tuple[jax.Array, Rotation, Sequences]:
    positions = step.sequences.starts[:, None] + jnp.arange(step.tokens.shape[1])
    return decoder.model.embed(step.tokens), decoder.model.rotation(positions), step.sequences


def _run_blocks(
    blocks: Sequence[Block],
    caches: Sequence[PagedCache],
    x: jax.Array,
    rotation: Rotation,
    sequences: Sequences,
) -> tuple[jax.Array, tuple[PagedCache, ...]]:
    written = []
    for block, cache in zip(blocks, caches, strict=True):
        x, cache = block(x, rotation, Past(cache, sequences))
        written.append(cache)
    return x, tuple(written)


def _last_logits(decoder: Decoder, hidden: jax.Array, counts: jax.Array) -> jax.Array:
    return decoder.logits(decoder.model.norm(hidden[jnp.arange(len(hidden)), counts - 1]))


def _all_logits(decoder: Decoder, hidden: jax.Array) -> jax.Array:
    return decoder.logits(decoder.model.norm(hidden[0]))


@functools.partial(jax.jit, compiler_options=_SAME_IN_ANY_BATCH)
def _choose(logits: jax.Array, draw: Draw, bias: jax.Array) -> jax.Array:
    return choose_tokens(logits + bias, draw)


_score = jax.jit(score_tokens, compiler_options=_SAME_IN_ANY_BATCH)
