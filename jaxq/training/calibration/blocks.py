"""The block stage: each block in turn is fitted to give the original's output from the quantized input."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.formats.checkpoint import Spec, StoredTensor, Tensor
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.parameters import named_parameters
from jaxq.quantize.grid import Unrounded
from jaxq.training.calibration import offsets as learning
from jaxq.training.calibration.closed_form import (
    BlockGraph,
    BlockInputs,
    Fitted,
    Layers,
    Run,
    dense_values,
    fit_block,
    watch,
)
from jaxq.training.journal import Journal
from jaxq.training.scratch import LazySequence, Scratch
from jaxq.training.taps import with_values


@dataclass(frozen=True, kw_only=True)
class BlockStage:
    """Rounds a block with GPTQ and, for a denoiser, then trains it for `steps`.

    The first `held_out` batches are only for validation. `share` is one block's part of any time limit.
    `place` puts a rounded tensor on the devices, in the form in which it is to run.
    """

    journal: Journal
    scratch: Scratch
    place: Callable[[Tensor], Any]
    held_out: int = 0
    steps: int | None = 0
    default_steps: int = 0
    share: float = 0.0

    def calibrate(
        self,
        name: str,
        block_graph: BlockGraph,
        block: nnx.Module,
        specs: Mapping[str, Spec],
        batches: Sequence[BlockInputs],
        fishers: Mapping[str, Callable[[], jax.Array]] | None = None,
    ) -> tuple[dict[str, Tensor], Sequence[BlockInputs]]:
        """The tensors that `specs` describes, and the batches as the next block gets them.

        `fishers` give the Fisher information of some layers' outputs, which weighs their errors.
        """
        values = named_parameters(block)
        block = with_values(block, {name: widened(values.pop(name)) for name in specs})
        layers = Layers.find(block_graph, block, specs, batches[0])
        targets, *seen = self._watched(block_graph, block, layers, batches)

        def runnable(fitted: Fitted) -> dict[str, Any]:
            return {name: self.place(stored(value, specs[name])) for name, value in fitted.items()}

        def fit() -> dict[str, Tensor]:
            fitting, *of_taps = (each[self.held_out :] for each in (batches, *seen))
            fitted = fit_block(block_graph, block, specs, layers, fitting, of_taps, fishers or {}, runnable)
            if self.steps != 0:
                pairs = list(zip(batches, targets, strict=True))
                fitted = self._learn(block_graph, block, specs, fitted, pairs)
            return jax.device_get({name: stored(value, specs[name]) for name, value in fitted.items()})

        tensors = self.journal.once(name, specs, fit) if layers.groups else {}
        seen.clear()
        quantized = with_values(block, {name: self.place(value) for name, value in tensors.items()})

        def advanced(batch: BlockInputs, target: Any) -> BlockInputs:
            state = jax.block_until_ready(forward(block_graph.run, quantized, *batch[1:]))
            return BlockInputs(target, state, block_graph.next_args(block, batch.original, batch.block_args))

        return tensors, self.scratch.keep_each(map(advanced, batches, targets))

    def _watched(
        self, block_graph: BlockGraph, block: nnx.Module, layers: Layers, batches: Sequence[BlockInputs]
    ) -> list[Sequence[Any]]:
        """The original block's outputs for the batches, and then what passed each tap."""
        by_batch = []
        for batch in batches:
            output, seen = watch(block_graph.run, layers.taps, block, batch.original, batch.block_args)
            by_batch.append(list(map(self.scratch.keep, jax.block_until_ready([output, *seen]))))
        return list(map(LazySequence, zip(*by_batch, strict=True)))

    def _learn(
        self,
        block_graph: BlockGraph,
        block: nnx.Module,
        specs: Mapping[str, Spec],
        closed: Fitted,
        examples: Sequence[tuple[BlockInputs, Any]],
    ) -> Fitted:
        """Trains from GPTQ's result, and returns whichever of the two does better on the held-out batches."""
        judging, training = examples[: self.held_out], examples[self.held_out :]
        bits = fewest_bits(specs)
        start = {name: _typed(value, specs[name]) for name, value in closed.items()}
        step = partial(_step, block_graph.run, bits, block, start)
        state = learning.first_state(start)
        timed = partial(step, state, *training[0], 0.0)
        steps = self.journal.steps("steps", self.steps, self.default_steps, self.share, timed)
        for index in range(steps):
            state = step(state, *training[index % len(training)], learning.rate_at(index, steps))

        def error(fitted: Fitted) -> float:
            run = partial(forward, block_graph.run, with_values(block, dense_values(fitted)))
            errors = [relative_error(run(one.quantized, one.block_args), target) for one, target in judging]
            return float(np.mean(errors))

        return min(closed, _moved(start, state[0], bits), key=error)


@partial(jax.jit, static_argnums=0)
def forward(run: Run, block: nnx.Module, state: Any, block_args: Any) -> Any:
    return run(block, state, block_args)


@jax.jit
def relative_error(states: Any, targets: Any) -> jax.Array:
    """The mean over tokens of the squared error over the target's square."""

    def by_token(state: jax.Array, target: jax.Array) -> jax.Array:
        state, target = state.astype(jnp.float32), target.astype(jnp.float32)
        return (jnp.square(state - target).sum(-1) / (jnp.square(target).sum(-1) + 1e-20)).reshape(-1)

    return jnp.concatenate(jax.tree.leaves(jax.tree.map(by_token, states, targets))).mean()


def changing(original: Mapping[str, StoredTensor], rounded: Mapping[str, StoredTensor]) -> dict[str, Spec]:
    """The descriptions of the tensors that the recipe rounds, and of the vectors, which may move too."""
    return {
        name: tensor.spec
        for name, tensor in rounded.items()
        if tensor is not original[name] or len(tensor.spec.shape) == 1
    }


def holding(
    tensors: Mapping[str, Tensor], specs: Mapping[str, Spec], scratch: Scratch
) -> dict[str, StoredTensor]:
    return {
        name: StoredTensor(specs[name], scratch.keep(value), "the calibrated model")
        for name, value in tensors.items()
    }


def has_packed(specs: Mapping[str, Spec]) -> bool:
    return any(isinstance(spec, PackedWeight) for spec in specs.values())


def fewest_bits(specs: Mapping[str, Spec]) -> int:
    return min(spec.code.bits for spec in specs.values() if isinstance(spec, PackedWeight))


def is_negligible(value: Any, fewest_bits: int) -> bool:
    """Whether this is an 8-bit layer among coarser ones. Its error is too small to be worth any work."""
    return isinstance(value, PackedWeight) and value.code.bits == 8 > fewest_bits


@jax.jit
def widened(value: Any) -> jax.Array:
    return value.unpack() if isinstance(value, PackedWeight) else value.astype(jnp.float32)


@partial(jax.jit, static_argnums=1)
def stored(value: Any, spec: Any) -> Any:
    """Casts a learned value to the types of `spec`, or packs it."""
    if isinstance(value, Unrounded):
        return value.packed()
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), value, spec)


def _typed(value: Any, spec: Any) -> Any:
    return value if isinstance(value, Unrounded) else value.astype(spec.dtype)


_moved = jax.jit(learning.moved, static_argnums=2)


@partial(jax.jit, static_argnums=(0, 1))
def _step(
    run: Run,
    bits: int,
    block: nnx.Module,
    start: Fitted,
    state: learning.State,
    batch: BlockInputs,
    target: Any,
    rate: float,
) -> learning.State:
    def loss(offsets: learning.Offsets) -> jax.Array:
        quantized = with_values(block, dense_values(learning.moved(start, offsets, bits)))
        # The logarithm makes the gradients alike in size from block to block.
        return jnp.log(relative_error(run(quantized, batch.quantized, batch.block_args), target) + 1e-20)

    return learning.descend(state, jax.grad(loss)(state[0]), rate)
