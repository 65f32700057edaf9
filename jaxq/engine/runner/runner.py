"""The device's side of the engine: the weights, the caches, and the commands that launch programs on them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxq.engine.runner import binding, programs
from jaxq.engine.runner.adapters import NO_ADAPTERS, Adapters
from jaxq.engine.runner.cache_plan import CPU_ASSURED_BYTES, CachePlan
from jaxq.engine.runner.head_runner import Follow, HeadRunner
from jaxq.engine.runner.picture_inputs import StepPictures, model_inputs
from jaxq.engine.runner.step import Step, StepShape, pack
from jaxq.engine.sampling.adjustments import Adjustments, uploads
from jaxq.engine.sampling.sampler import Sampler, Scores
from jaxq.models.language.cache import map_specs
from jaxq.models.language.decoder import Decoder
from jaxq.models.language.multi_token_head import MultiTokenHead
from jaxq.models.parameters import with_parts
from jaxq.runtime import memory
from jaxq.runtime.cache import stored_programs
from jaxq.runtime.distributed import hosts
from jaxq.runtime.distributed.replicas import viewed_on
from jaxq.runtime.placement import bytes_per_device

_READOUT_TOKENS = 128

# The numbers of layers that a stage may have, the preferred first. Families repeat their layer types every
# 2, 4 or 6 layers, and longer stages take fewer dispatches.
_STAGE_SIZES = (4, 5, 6, 3)
# Compiling this many layers is quick enough that fewer are not worth more dispatches.
_QUICKLY_COMPILED_LAYERS = 5
# A CPU reads fewer packed bytes so quickly that the stages' dispatches would show.
_FEWEST_STAGED_BYTES = 2**28


class Sample(NamedTuple):
    """Chooses the last step's tokens from adjusted logits. Only `keeps_logits` saves the originals."""

    sampler: Sampler
    keeps_logits: bool
    sampling: np.ndarray
    adjustments: Adjustments


class Readout(NamedTuple):
    """Asks for outputs at `tokens` of the last step, which had prompts in it."""

    kind: Literal["logits", "hidden"]
    tokens: np.ndarray


Command = Step | Sample | Readout | Follow


class Outputs(NamedTuple):
    """What a command gives, not yet awaited."""

    tokens: Any = None  # The choice for each row, and then padding.
    values: Any = None  # Each row's logits, which a mesh divides by rows, or what a readout asked for.
    hidden: Any = None
    drafts: Any = None  # The step's own tokens, if the device drafted them.


class Runner:
    """The hosts of a pod must all `run` and `score` alike. The other methods involve no other host."""

    def __init__(
        self,
        module: Decoder,
        plan: CachePlan,
        sample_ids: list[int],
        launch: Callable[..., Any] | None = None,
        *,
        suppressed: Sequence[int] = (),
        adapters: Adapters = NO_ADAPTERS,
        head: MultiTokenHead | None = None,
    ) -> None:
        """A `launch` is called with each jitted program and its arguments. The planner's only compiles.

        The `suppressed` tokens are never chosen, though their logits stay the model's. A `head` drafts.
        """
        self.suppressed, self.adapters = tuple(suppressed), adapters
        self.plan, self.vocab_size = plan, module.config.vocab_size
        self._module, self._sample_ids, self._launch = module, sample_ids, launch
        self._groups = map_specs(plan.group_of, plan.specs)
        self._table_widths = {False: plan.table_widths, True: plan.verifying_table_widths}
        self._most_rows = plan.buckets.rows[-1]
        self.head = None if head is None else HeadRunner(head, plan, self.suppressed)
        (
            self._select_rows,
            self._sample_tokens,
            self._add_entries,
            self._penalise_sets,
            self._copy,
            self._score,
        ) = (
            self._callable(getattr(programs, name), name)
            for name in ("select_rows", "sample", "add_entries", "penalise_sets", "copy", "score")
        )
        self._weights: list[jax.Array] = []
        self._caches: list[Any] = []
        self._last = Outputs()
        self.read_weights()

    def on(self, mesh: Mesh | None) -> "Runner":
        """A runner for one replica's `mesh`, with the same weights and a cache of its own."""
        if mesh == self.plan.mesh:
            return self
        plan = dataclasses.replace(self.plan, mesh=mesh)
        head = self.head.module if self.head else None
        return Runner(
            self._module,
            plan,
            self._sample_ids,
            suppressed=self.suppressed,
            adapters=self.adapters,
            head=head,
        )

    def read_weights(self) -> bool:
        """Takes the module's present weights. True if they have changed, as they do in training."""
        weights = jax.tree.leaves(self._module)
        if list(map(id, weights)) == list(map(id, self._weights)):
            return False
        self._weights, whole = weights, viewed_on(self.adapters.applied(self._module), self.plan.mesh)
        embed_and_head = with_parts(whole, {})
        blocks, embed_and_head.model.layers = list(embed_and_head.model.layers), nnx.List([])
        is_one_cpu = not (self.plan.mesh or self.plan.buckets.on_accelerator or self._launch)
        self._addressable = binding.addressable_leaves(blocks) if is_one_cpu else set()
        is_small = self._addressable and bytes_per_device(blocks) < _FEWEST_STAGED_BYTES
        is_staged = embed_and_head.model.can_be_staged and not is_small
        stages = _stages(self.plan.specs) if is_staged else [slice(len(blocks))]
        self._stages = [(layers, self._bind(programs.stage, blocks[layers])) for layers in stages]
        # One program has the fewest dispatches, which hold back an accelerator, and one stream of a small
        # model on a CPU. It keeps no hidden states, which a head needs.
        on_accelerator = self.plan.buckets.on_accelerator
        self._decode = self._bind(programs.decode, whole) if on_accelerator and not self.head else None
        self._forward = self._bind(programs.forward, whole) if is_small and not self.head else None
        self._begin, self._head, self._read_out = (
            self._bind(function, embed_and_head)
            for function in (programs.begin, programs.head, programs.read_out)
        )
        if self.head:
            self.head.bind(embed_and_head, self._bind, self._callable)
        return True

    def promise_cache(self) -> None:
        """Keeps other models from planning on the cache's memory, which is taken only at the first step."""
        nbytes = self.plan.nbytes
        if self.plan.mesh is None and not self.plan.buckets.on_accelerator:
            memory.claim(self, nbytes)  # The first step takes only the pages that it uses.
        if self.plan.is_room_to_grow:
            nbytes = min(nbytes, CPU_ASSURED_BYTES)
        memory.reserve(self, nbytes, self.plan.mesh)

    def drop_cache(self) -> None:
        self._caches, self._last = [], Outputs()
        if self.head:
            self.head.cache = None
        self.promise_cache()

    def describe_cache(self) -> None:
        """Puts descriptions in place of the cache, for a `launch` that only compiles."""
        self._caches = self.plan.abstract_caches()
        if self.head:
            self.head.cache = self.plan.head_cache(is_abstract=True)
        self._last = Outputs(jax.ShapeDtypeStruct((self._most_rows,), np.int32, sharding=self._whole))

    @hosts.compiling_alike()
    def run(self, command: Command) -> Outputs:
        if isinstance(command, Readout):
            return Outputs(values=self._read_out(self._last.hidden, command.tokens, kind=command.kind))
        if isinstance(command, Follow):
            assert self.head
            self.head.follow(command, self._last.hidden, self._last.tokens, self._last.drafts)
            return Outputs()
        self._last = self._step(command) if isinstance(command, Step) else self._sample(command)
        return self._last

    def readout_size(self, step: Step) -> int:
        """How many tokens one readout takes. The step's other rows stay on the device."""
        return min(len(step.tokens), _READOUT_TOKENS)

    @hosts.compiling_alike()
    def score(self, logits: jax.Array, tokens: jax.Array | np.ndarray) -> Scores:
        """Starts to compute the log-probabilities of `tokens` and of the likeliest tokens."""
        return self._score(logits, tokens)

    def fetch[T](self, arrays: T) -> T:
        """Waits for `arrays`, and brings them to the host."""
        try:
            return jax.tree.map(np.asarray, self._on_one_device(arrays))
        except Exception as error:
            if self.plan.mesh and self.plan.mesh.is_multi_process:
                raise hosts.lost(error) from None
            raise

    def _step(self, step: Step) -> Outputs:
        if not self._caches:
            self._allocate()
        packed_inputs, shape = pack(step, self._table_widths[step.verifying])
        previous, sampling, drafts = self._last.tokens, step.sampling, None
        if self.head and step.drafting:
            packed_inputs, sampling, drafts = self.head.draft(step, packed_inputs, shape)
            previous = drafts
        if step.decoding and self._decode:
            settings = {"shape": shape, "groups": self._groups, "sampler": step.sampler or "greedy"}
            tokens, logits, self._caches = self._decode(
                self._caches, packed_inputs, previous, **settings, suppressed=self.suppressed
            )
            return Outputs(tokens, logits)
        if step.decoding and self._forward and shape.tokens == 1:
            x, settings = None, {"shape": shape, "groups": self._groups}
            logits, self._caches = self._forward(self._caches, packed_inputs, previous, **settings)
        else:
            x, scored = self._run_stages(packed_inputs, previous, shape, step.pictures)
            if not len(step.scored):
                return Outputs(previous, None, x)
            logits = self._head(x if step.decoding else self._scored_rows(x, scored, len(step.scored)))
        tokens = self._choose(logits, sampling, step.sampler) if step.sampler else previous
        return Outputs(tokens, logits, x, drafts)

    def _scored_rows(self, x: programs.Hidden, scored: jax.Array, rows: int) -> programs.Hidden:
        return self._select_rows(x, scored, sizes=self.plan.buckets.rows)[rows]

    def _run_stages(
        self, packed_inputs: np.ndarray, previous: jax.Array, shape: StepShape, pictures: StepPictures | None
    ) -> tuple[programs.Hidden, jax.Array]:
        given = model_inputs(pictures, shape.tokens, self._module.model.dtype) if pictures else ()
        x, context, sequences, scored = self._begin(packed_inputs, previous, *given, shape=shape)
        if self.head:
            self.head.remember(context, sequences)
        deepstack = context.deepstack
        for layers, stage in self._stages:
            if deepstack:
                context = context._replace(deepstack=deepstack[layers])
            x, self._caches[layers] = stage(
                self._caches[layers], x, context, sequences, groups=self._groups[layers]
            )
        return x, scored

    def _sample(self, sample: Sample) -> Outputs:
        raw = self._last.values
        logits = self._copy(raw) if sample.keeps_logits else raw
        for holds_sets, packed_inputs in uploads(sample.adjustments, len(logits)):
            logits = (self._penalise_sets if holds_sets else self._add_entries)(logits, packed_inputs)
        tokens = self._choose(logits, sample.sampling, sample.sampler)
        return self._last._replace(tokens=tokens, values=raw if sample.keeps_logits else None)

    def _choose(self, logits: jax.Array, sampling: np.ndarray, sampler: Sampler) -> jax.Array:
        return self._sample_tokens(
            logits, sampling, sampler=sampler, size=self._most_rows, suppressed=self.suppressed
        )

    def _allocate(self) -> None:
        self._caches = self.plan.empty_caches(viewed_on(self._module.model, self.plan.mesh), self._sample_ids)
        if self.head:
            self.head.cache = self.plan.head_cache()
        zeros = np.zeros(self._most_rows, np.int32)
        if whole := self._whole:
            self._last = Outputs(jax.make_array_from_callback(zeros.shape, whole, lambda _: zeros))
        else:
            self._last = Outputs(jax.device_put(zeros))
        memory.reserve(self, 0, self.plan.mesh)

    @property
    def _whole(self) -> NamedSharding | None:
        return NamedSharding(self.plan.mesh, P()) if self.plan.mesh else None

    def _on_one_device[T](self, arrays: T) -> T:
        if self.plan.mesh is None:
            return arrays
        return jax.tree.map(lambda a: a.addressable_data(0) if isinstance(a, jax.Array) else a, arrays)

    def _bind(self, function: Callable[..., Any], module: Any) -> Any:
        form, weights = binding.split_module(module, self._addressable)
        return self._callable(binding.jitted(function, form), (function, form), weights)

    def _callable(self, jitted: Any, identity: Any, *bound: Any) -> Any:
        if self._launch:
            return functools.partial(self._launch, jitted, *bound)
        if self.plan.mesh is None and stored_programs.are_kept():
            return stored_programs.StoredProgram(jitted, identity, *bound)
        return functools.partial(jitted, *bound)


def _stages(specs: Sequence[Any]) -> list[slice]:
    """Divides the layers into stages. Each is queued while the one before it runs.

    Stages that are alike share a compilation, so they start several times sooner than one whole program.
    """

    def layers_to_compile(size: int) -> int:
        return sum(map(len, set(itertools.batched(specs, size))))

    size = min(_STAGE_SIZES, key=lambda size: max(layers_to_compile(size), _QUICKLY_COMPILED_LAYERS))
    return [slice(start, start + size) for start in range(0, len(specs), size)]
