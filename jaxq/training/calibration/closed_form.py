"""Rounds one block's layers with GPTQ, in the order of their use, so that each corrects those before it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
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
from jaxq.training.calibration.moments import Moments, Seen, balance, corrected, moments
from jaxq.training.taps import tapped, with_values

# `run(block, state, block_args)` gives the next state. Being a static argument, it must be hashable.
Run = Callable[[Any, Any, Any], Any]

# A block's parameters by name: its rounded layers, and the float32 vectors that may change with them.
Fitted = dict[str, Unrounded | jax.Array]

# A layer, and the submodule whose input is the residual stream that it adds to, if that is known.
Tap = tuple[str, str | None]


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
    """

    run: Run
    streams: Mapping[str, str] = field(default_factory=dict)
    sources: Mapping[str, Source] = field(default_factory=dict)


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
    examples: Sequence[tuple[list[Seen], BlockInputs]],
    fishers: Mapping[str, jax.Array],
) -> Fitted:
    """`block` has dense float32 weights. `specs` describes those parameters that may change, as stored.

    Each batch comes with what `watch` saw of it in the original. `fishers` are those of any of the layers.
    """
    values = named_parameters(block)
    fitted: Fitted = {name: values[name] for name, spec in specs.items() if len(spec.shape) == 1}
    for index, (group, tap) in enumerate(zip(*layers, strict=True)):
        names = [f"{layer}.weight" for layer in group]
        weight = jnp.concatenate([values[name] for name in names])
        gather = partial(_gather, block_graph.run, tap, with_values(block, dense_values(fitted)), weight)
        pairs = [(seen[index], batch) for seen, batch in examples]
        held = max(len(pairs) // 4, 1)
        most, rest = (
            reduce(gather, part, Moments.none(pairs[0][0])) for part in (pairs[held:], pairs[:held])
        )
        weight, hessian = corrected(weight, most, rest, has_stream=tap[1] is not None)
        source = block_graph.sources.get(group[0])
        if source and _may_balance(source, group, block_graph, specs):
            wanted = balance(weight, hessian, source.channels, specs[f"{source.name}.weight"].shape[0])
            factors = _divide_source(fitted, source, wanted, specs)
            weight, hessian = _rescaled(weight, hessian, factors[source.channels])
        ends = np.cumsum([specs[name].shape[0] for name in names])
        for layer, name, rows in zip(group, names, jnp.split(weight, ends[:-1]), strict=True):
            fitted[name] = gptq_round(rows, hessian, specs[name], fishers.get(layer))
    return fitted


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
    pair: tuple[Seen, BlockInputs],
) -> Moments:
    original, batch = pair
    # XLA drops whatever the block computes after the tap.
    _, (quantized,) = watch(run, (tap,), block, batch.quantized, batch.block_args)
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


@jax.jit
def _rescaled(weight: jax.Array, hessian: jax.Array, factors: jax.Array) -> tuple[jax.Array, jax.Array]:
    return weight * factors, hessian / jnp.outer(factors, factors)
