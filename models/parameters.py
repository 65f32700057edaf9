"""A module's submodules and parameters, by their dotted names in a checkpoint."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.split import SplitWeight


def named_modules(module: nnx.Module) -> list[tuple[str, Any]]:
    """Each submodule once, by its dotted name, and `module` last under "".

    The order is that of `nnx.iter_modules`, which also walks every array and takes ten times as long.
    """
    found: dict[int, tuple[str, Any]] = {}
    _visit("", module, found)
    return list(found.values())


def _visit(name: str, part: nnx.Module, found: dict[int, tuple[str, Any]]) -> None:
    """As a closure it would refer to itself, and that cycle would keep the module's weights in memory."""
    children = enumerate(part) if isinstance(part, nnx.List) else sorted(vars(part).items())
    for key, child in children:
        if isinstance(child, nnx.Module) and id(child) not in found:
            _visit(joined_name(name, str(key)), child, found)
    found[id(part)] = name, part


def joined_name(owner: str, part: str) -> str:
    return f"{owner}.{part}" if owner else part


def part_of(module: nnx.Module, name: str) -> Any:
    return functools.reduce(getattr, filter(None, name.split(".")), module)


def with_parts[M: nnx.Module](module: M, parts: Mapping[str, Any]) -> M:
    """A copy of `module` in which other objects stand in for the named submodules. No array is copied."""
    copy = jax.tree.map(lambda leaf: leaf, module)
    for name, part in parts.items():
        owner, _, attribute = name.rpartition(".")
        setattr(part_of(copy, owner), attribute, part)
    return copy


class Codes(nnx.Variable):
    """The integer arrays of a packed weight. Its float arrays are `nnx.Param`s, and so take gradients."""


def abstract(*shape: int) -> Any:
    """A parameter that has a shape and no memory yet."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


def value_of(parameter: Any) -> Any:
    """The array, the packed weight or the description that a parameter holds."""
    return jax.tree.map(lambda v: v.get_value(), parameter, is_leaf=lambda v: isinstance(v, nnx.Variable))


def named_parameters(module: nnx.Module) -> dict[str, Any]:
    return {name: value_of(getattr(owner, field)) for name, owner, field in parameter_slots(module)}


def under[T](prefix: str, named: Mapping[str, T]) -> dict[str, T]:
    """The entries whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}


def assign(module: nnx.Module, values: Mapping[str, Any]) -> None:
    """Gives the named parameters their values: arrays, packed weights, or descriptions of either."""
    slots = {name: (owner, field) for name, owner, field in parameter_slots(module)}
    for name, value in values.items():
        setattr(*slots[name], nnx.data(jax.tree.map(_variable, value)))


def parameter_slots(module: nnx.Module) -> Iterator[tuple[str, nnx.Module, str]]:
    """Each parameter's name, the module that owns it, and its attribute there."""
    for name, owner in named_modules(module):
        for field, held in vars(owner).items():
            if isinstance(held, nnx.Param | PackedWeight | SplitWeight):
                yield joined_name(name, field), owner, field


def _variable(leaf: Any) -> nnx.Variable:
    return nnx.Param(leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else Codes(leaf)
