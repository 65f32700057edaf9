"""The engine's compiled programs. Every input has one of a few fixed shapes."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.engine.kv_cache import MAX_BATCH, CachePlan, empty_caches
from jaxq.engine.sampler import SamplingInputs, Scores, choose_tokens, score_tokens
from jaxq.engine.scheduler import Span
from jaxq.kernels import dispatch
from jaxq.kernels.attention.paged import PAGE_SIZE, PagedCache, Sequences
from jaxq.kernels.mesh import constrain
from jaxq.kernels.tiles import cdiv
from jaxq.models.language.blocks import Block, Context
from jaxq.models.language.cache import LayerCache
from jaxq.models.language.decoder import Decoder
from jaxq.models.language.trunk import run_blocks

_DECODE_ROWS = (1, 2, 4, 8, MAX_BATCH)

# XLA:CPU hands large sums to a library that adds in another order than it does for small ones, so a norm
# would depend on the batch. This leaves the library the dense products alone.
_SAME_IN_ANY_BATCH = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


class Step(NamedTuple):
    """`tokens` is `[sequences, 1]` when decoding and `[replicas, tokens]` in a prompt."""

    tokens: Any
    sequences: Sequences
    wants_last: bool = False
    wants_all: bool = False


class Logits(NamedTuple):
    """Those that a step wanted, on one device."""

    last: Any  # [sequences, vocabulary], after each sequence's last token
    all: Any  # for each sequence, [tokens, vocabulary]


class Runner:
    def __init__(
        self,
        module: Decoder,
        plan: CachePlan,
        sample_ids: list[int],
        launch: Callable[..., Any] = operator.call,
    ) -> None:
        """`launch` is called with each jitted program and its arguments. The planner's only compiles."""
        self.plan, self.vocab_size = plan, module.config.vocab_size
        self._module, self._sample_ids, self._launch = module, sample_ids, launch
        self._on_cpu, layers = dispatch.target_device_kind() == "cpu", module.config.num_hidden_layers
        self._prefill_tokens = (32, 128) if self._on_cpu else (64, 512)
        # Stages of blocks that are alike share a compilation, so they start several times sooner than one
        # whole program. Each is queued while the one before it runs.
        self._stage_size = next((size for size in (4, 3, 5) if layers % size == 0), 4)
        self._weights: list[jax.Array] = []
        self._caches: list[PagedCache] = []
        self._no_bias: dict[int, jax.Array] = {}
        # A CPU has no idle device to fill, and the hosts of a mesh must be told each step's tokens.
        self.runs_ahead = not self._on_cpu and plan.mesh is None
        self._ahead: tuple[Step, Logits] | None = None
        self.read_weights()

    def read_weights(self) -> bool:
        """Takes the module's present weights. True if they have changed, as they do in training."""
        weights, structure = jax.tree.flatten(self._module)
        if list(map(id, weights)) == list(map(id, self._weights)):
            return False
        self._ahead = None
        self._weights, ends = weights, jax.tree.unflatten(structure, weights)
        blocks, ends.model.layers = list(ends.model.layers), nnx.List([])
        stages = itertools.batched(blocks, self._stage_size)
        self._stages = [self._bind(_run_blocks, stage, donate=(1,)) for stage in stages]
        self._begin, self._last_logits, self._all_logits = (
            self._bind(function, ends) for function in (_begin, _last_logits, _all_logits)
        )
        return True

    def drop_cache(self) -> None:
        self._caches, self._ahead = [], None

    @property
    def step_shapes(self) -> list[tuple[int, int]]:
        """The (batch, tokens) buckets compiled at warm-up, for each replica."""
        return [(1, tokens) for tokens in self._prefill_tokens] + [(rows, 1) for rows in _DECODE_ROWS]

    def chunk(self, left: int) -> int:
        """How many tokens of a prompt to take next. A CPU pays in full for padding."""
        small, large = self._prefill_tokens
        return small if self._on_cpu and left <= large - small else large

    def step_for(self, replicas: Sequence[Sequence[Span]]) -> tuple[Step, dict[int, Span]]:
        """The step that computes each replica's spans, and the span in each of its rows."""
        longest = max(span.stop - span.start for spans in replicas for span in spans)
        rows = _bucket(max(map(len, replicas)), _DECODE_ROWS)
        step = self.blank_step(rows, _bucket(longest, (1, *self._prefill_tokens)))
        by_row = {i * rows + j: span for i, spans in enumerate(replicas) for j, span in enumerate(spans)}
        page_table, starts, counts = jax.tree.leaves(step.sequences)
        for row, (slot, start, stop) in by_row.items():
            step.tokens[row, : stop - start] = slot.tokens[start:stop]
            page_table[row, : len(slot.pages)] = slot.pages
            starts[row], counts[row] = start, stop - start
        return step, by_row

    def blank_step(self, rows: int, tokens: int) -> Step:
        """A step of padding alone, which leaves the cache as it is."""
        zeros: Any = functools.partial(np.zeros, dtype=np.int32)
        rows *= self.plan.replicas
        table = zeros((rows, cdiv(self.plan.context, PAGE_SIZE)))
        return Step(zeros((rows, tokens)), Sequences(table, zeros(rows), zeros(rows)))

    def run(self, step: Step) -> Logits:
        """Adds the step's tokens to the cache. All the work that hosts do together is in here."""
        ahead, self._ahead = self._ahead, None
        if ahead and _is_same(step, ahead[0]):
            return ahead[1]
        caches = self._caches or empty_caches(self._module.model, self.plan, self._sample_ids)
        logits, self._caches = self.compute(step, caches)
        if not step.wants_last:
            # Or a long prompt would be queued whole, past cancelling.
            self._caches[-1].keys.block_until_ready()
        return jax.tree.map(lambda array: array.addressable_data(0), logits) if self.plan.mesh else logits

    def run_ahead(self, step: Step, tokens: jax.Array) -> None:
        """Queues the decoding step after `step`, on `tokens` that the device may still be choosing.

        The device then works while the host handles those tokens. If another step comes next, this one has
        only written past the ends of its sequences, in pages that no other holds.
        """
        page_table, starts, counts = jax.tree.leaves(step.sequences)
        needs_page = (counts > 0) & ((starts + counts) % PAGE_SIZE == 0)
        if self.runs_ahead and step.tokens.shape[1] == 1 and not needs_page.any():
            following = Step(tokens, Sequences(page_table, starts + counts, counts), wants_last=True)
            self._ahead = following, self.run(following)

    def compute(self, step: Step, caches: Sequence[PagedCache]) -> tuple[Logits, list[PagedCache]]:
        x, context, sequences = self._begin(step.tokens, step.sequences)
        written: list[PagedCache] = []
        for stage, own in zip(self._stages, itertools.batched(caches, self._stage_size), strict=True):
            x, own = stage(own, x, context, sequences)
            written += own
        last = self._last_logits(x, sequences.counts) if step.wants_last else None
        return Logits(last, self._all_logits(x) if step.wants_all else None), written

    def choose(self, logits: jax.Array, draw: SamplingInputs, bias: np.ndarray | None) -> jax.Array:
        """Tokens `[sequences, 1]`, not awaited."""
        if len(logits) not in self._no_bias:
            self._no_bias[len(logits)] = jax.device_put(np.zeros(logits.shape, np.float32))
        added = self._no_bias[len(logits)] if bias is None else jax.device_put(bias)
        return _choose(logits, draw, added)

    def score(self, logits: jax.Array, tokens: np.ndarray) -> Scores:
        return jax.device_get(_score(logits, tokens))

    def _bind(self, function: Callable[..., Any], module: Any, donate: tuple[int, ...] = ()) -> Any:
        """`function`, jitted, with `module` flattened once: walking it takes longer than a small step."""
        weights, structure = jax.tree.flatten(module)
        return functools.partial(self._launch, _program(function, structure, donate), weights)


def _bucket(size: int, buckets: Sequence[int]) -> int:
    return next(bucket for bucket in buckets if bucket >= size)


def _is_same(step: Step, other: Step) -> bool:
    """Rows of padding may hold any token."""
    if not all(map(np.array_equal, jax.tree.leaves(step[1:]), jax.tree.leaves(other[1:]))):
        return False
    used = step.sequences.counts > 0
    return np.array_equal(step.tokens[used], np.asarray(other.tokens)[used])


@functools.cache
def _program(function: Callable[..., Any], structure: Any, donate: tuple[int, ...]) -> Callable[..., Any]:
    def program(weights: list[jax.Array], *arguments: Any) -> Any:
        return function(jax.tree.unflatten(structure, weights), *arguments)

    program.__name__ = function.__name__
    return jax.jit(program, donate_argnums=donate, compiler_options=_SAME_IN_ANY_BATCH)


def _begin(decoder: Decoder, tokens: jax.Array, sequences: Sequences) -> tuple[jax.Array, Context, Sequences]:
    positions = sequences.starts[:, None] + jnp.arange(tokens.shape[1])
    return *decoder.model.begin(tokens, positions), sequences


def _run_blocks(
    blocks: Sequence[Block],
    caches: Sequence[PagedCache],
    x: jax.Array,
    context: Context,
    sequences: Sequences,
) -> tuple[jax.Array, tuple[PagedCache, ...]]:
    x, written = run_blocks(blocks, x, context, [LayerCache(cache, sequences) for cache in caches])
    return x, tuple(written)


def _last_logits(decoder: Decoder, hidden: jax.Array, counts: jax.Array) -> jax.Array:
    last = jax.vmap(lambda row, count: row[count - 1])(hidden, counts)
    return constrain(decoder.finish(last))


def _all_logits(decoder: Decoder, hidden: jax.Array) -> list[jax.Array]:
    return list(constrain(decoder.finish(hidden)))


@functools.partial(jax.jit, compiler_options=_SAME_IN_ANY_BATCH)
def _choose(logits: jax.Array, draw: SamplingInputs, bias: jax.Array) -> jax.Array:
    return choose_tokens(logits + bias, draw)[:, None]


_score = jax.jit(score_tokens, compiler_options=_SAME_IN_ANY_BATCH)
