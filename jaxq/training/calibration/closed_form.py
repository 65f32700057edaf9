"""Rounds one block's layers with GPTQ, in the order of their use, so that each corrects those before it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.formats.checkpoint import Spec
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.language.blocks import Source
from jaxq.models.parameters import named_parameters
from jaxq.quantize.grid import Unrounded, as_stored
from jaxq.training.calibration.gptq import gptq_round
from jaxq.training.calibration.moments import (
    FISHER_DAMPING,
    Moments,
    Seen,
    balance,
    corrected,
    damped,
    joint_hessian,
    moments,
)
from jaxq.training.taps import tapped, with_values

# `run(block, state, block_args)` gives the next state. Being a static argument, it must be hashable.
Run = Callable[[Any, Any, Any], Any]

# A block's parameters by name: its rounded layers, and the float32 vectors that may change with them.
Fitted = dict[str, Unrounded | jax.Array]

# A layer, and the submodule whose input is the residual stream that it adds to, if that is known.
Tap = tuple[str, str | None]

# One batch in so many checks the regression that the others make.
_CHECKING = 8


class BlockInputs(NamedTuple):
    """A block's input in the original model and in the quantized one, and whatever else it reads."""

    original: Any
    quantized: Any
    block_args: Any


@dataclass(frozen=True)
class BlockGraph:
    """A block's structure, as far as tracing cannot show it. Both tables are by layer, and may be empty.

    `streams` names the submodule whose input is the residual stream to which the layer's output is added.
    `sources` has the norm or layer that makes its input, into which scales for that input can be folded.
    `next_args` is called as `run` is, and gives the next block's `block_args`.
    """

    run: Run
    streams: Mapping[str, str] = field(default_factory=dict)
    sources: Mapping[str, Source] = field(default_factory=dict)
    next_args: Run = lambda block, state, block_args: block_args


class Layers(NamedTuple):
    """The layers to round, grouped by the array that they read, and where to watch for each group."""

    groups: list[list[str]]
    taps: tuple[Tap, ...]

    @classmethod
    def find(
        cls, block_graph: BlockGraph, block: nnx.Module, specs: Mapping[str, Spec], batch: BlockInputs
    ) -> "Layers":
        packed = [
            name.removesuffix(".weight") for name, spec in specs.items() if isinstance(spec, PackedWeight)
        ]
        groups = _sharing_an_input(block_graph.run, block, packed, batch)
        return cls(groups, tuple((group[0], block_graph.streams.get(group[0])) for group in groups))


def fit_block(
    block_graph: BlockGraph,
    block: nnx.Module,
    specs: Mapping[str, Spec],
    layers: Layers,
    batches: Sequence[BlockInputs],
    seen: Sequence[Sequence[Seen]],
    fishers: Mapping[str, Callable[[], jax.Array]],
    runnable: Callable[[Fitted], dict[str, Any]],
) -> Fitted:
    """`block` has dense float32 weights. `specs` describes those parameters that may change, as stored.

    `seen` has, for each tap, what `watch` saw of each batch in the original. `fishers` are those of any of
    the layers. `runnable` gives fitted values in the form in which the block is to run them.
    """
    values = named_parameters(block)
    fitted: Fitted = {name: values[name] for name, spec in specs.items() if len(spec.shape) == 1}
    for group, tap, originals in zip(*layers, seen, strict=True):
        names = [f"{layer}.weight" for layer in group]
        weight = jnp.concatenate([values[name] for name in names])
        so_far = with_values(block, runnable(fitted))
        weight, hessian = _weight_and_hessian(block_graph.run, tap, so_far, weight, originals, batches)
        source = block_graph.sources.get(group[0])
        if source and _may_balance(source, group, block_graph, specs):
            wanted = balance(weight, hessian, source.channels, specs[f"{source.name}.weight"].shape[0])
            factors = _divide_source(fitted, source, wanted, specs)
            weight, hessian = _rescaled(weight, hessian, factors[source.channels])
        ends = np.cumsum([specs[name].shape[0] for name in names])
        for layer, name, rows in zip(group, names, jnp.split(weight, ends[:-1]), strict=True):
            fisher = damped(fishers[layer](), FISHER_DAMPING) if layer in fishers else None
            fitted[name] = jax.block_until_ready(gptq_round(rows, hessian, specs[name], fisher))
    return fitted


def _weight_and_hessian(
    run: Run,
    tap: Tap,
    block: nnx.Module,
    weight: jax.Array,
    originals: Sequence[Seen],
    batches: Sequence[BlockInputs],
) -> tuple[jax.Array, jax.Array]:
    """`weight` as it best undoes the errors before it, and the Hessian for rounding it."""

    def gathered(part: slice) -> Moments:
        sums = Moments.none(originals[0])
        for original, batch in zip(originals[part], batches[part], strict=True):
            sums = _gather(run, tap, block, weight, sums, original, batch.quantized, batch.block_args)
            jax.block_until_ready(sums)  # Batches that wait their turn would take memory.
        return sums

    held = max(len(batches) // _CHECKING, 1)
    most, rest = gathered(slice(held, None)), gathered(slice(held))
    moved = jax.block_until_ready(corrected(weight, most, rest, has_stream=tap[1] is not None))
    return moved, joint_hessian(most.hessian, rest.hessian)


def called_parameters(
    run: Run, block: nnx.Module, specs: Mapping[str, Spec], batch: BlockInputs
) -> dict[str, Spec]:
    """`specs` without the layers that the block only holds, such as those that make its modulations."""
    owners = {name: name.rpartition(".")[0] for name in specs}
    called = {name for group in _sharing_an_input(run, block, set(owners.values()), batch) for name in group}
    return {name: spec for name, spec in specs.items() if owners[name] in called}


def dense_values(fitted: Fitted) -> dict[str, jax.Array]:
    return {name: _dense(value) if isinstance(value, Unrounded) else value for name, value in fitted.items()}


_dense = jax.jit(Unrounded.dense)


def _sharing_an_input(
    run: Run, block: nnx.Module, layers: Iterable[str], batch: BlockInputs
) -> list[list[str]]:
    """Those of `layers` that the block calls, in their order, grouped by the array that they read."""
    groups: dict[int, list[str]] = {}

    def trace(block: nnx.Module, state: Any, block_args: Any) -> None:
        watched, calls = tapped(block, layers)
        run(watched, state, block_args)
        for name, call in calls.items():
            groups.setdefault(id(call.arguments[0]), []).append(name)

    jax.eval_shape(trace, block, batch.original, batch.block_args)
    return list(groups.values())


@partial(jax.jit, static_argnums=(0, 1))
def watch(
    run: Run, taps: tuple[Tap, ...], block: nnx.Module, state: Any, block_args: Any
) -> tuple[Any, list[Seen]]:
    """The block's output, and what passes each tap."""
    watched, calls = tapped(block, {name for tap in taps for name in tap if name})
    output = run(watched, state, block_args)
    return output, [
        Seen(calls[layer].arguments[0], calls[stream].arguments[0] if stream else None)
        for layer, stream in taps
    ]


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def _gather(
    run: Run,
    tap: Tap,
    block: nnx.Module,
    weight: jax.Array,
    sums: Moments,
    original: Seen,
    state: Any,
    block_args: Any,
) -> Moments:
    # XLA drops whatever the block computes after the tap.
    _, (quantized,) = watch(run, (tap,), block, state, block_args)
    with jax.default_matmul_precision("highest"):
        return jax.tree.map(jnp.add, sums, moments(weight, original, quantized))


def _may_balance(
    source: Source, group: Sequence[str], block_graph: BlockGraph, specs: Mapping[str, Spec]
) -> bool:
    """Whether scales can be folded into `source`. All its readers must be in `group`, one under 8 bits."""
    readers = {layer for layer, other in block_graph.sources.items() if other.name == source.name}
    coarse = any(specs[f"{layer}.weight"].code.bits < 8 for layer in group)  # type: ignore[union-attr]
    own = specs.get(f"{source.name}.weight")
    # The rows of an NVFP4 layer can be divided only by powers of two.
    return coarse and readers == set(group) and own is not None and not getattr(own, "scale_code", None)


def _divide_source(
    fitted: Fitted, source: Source, factors: jax.Array, specs: Mapping[str, Spec]
) -> jax.Array:
    """Divides the source's output channels, and gives the factors as its stored type has rounded them."""
    name, bias = f"{source.name}.weight", f"{source.name}.bias"
    before = fitted[name]
    if isinstance(before, Unrounded):
        fitted[name] = before.with_rows_divided(factors)
    else:
        gain = before + source.offset
        stored = as_stored(gain / factors - source.offset, specs[name].dtype)  # type: ignore[union-attr]
        fitted[name], new_gain = stored, stored + source.offset
        factors = jnp.where(new_gain == 0, 1, gain / new_gain)
    if bias in fitted:
        fitted[bias] = as_stored(fitted[bias] / factors, specs[bias].dtype)  # type: ignore[union-attr,operator]
    return factors


@partial(jax.jit, donate_argnums=(0, 1))
def _rescaled(weight: jax.Array, hessian: jax.Array, factors: jax.Array) -> tuple[jax.Array, jax.Array]:
    return weight * factors, hessian / jnp.outer(factors, factors)
