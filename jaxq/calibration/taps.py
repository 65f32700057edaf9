"""Watching and replacing the parts of a module, within a trace."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxq.models.parameters import assign


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    result: Any


def with_values[M: nnx.Module](module: M, values: Mapping[str, Any]) -> M:
    """A copy of `module` in which the named parameters have these values."""
    copy = _copy(module)
    assign(copy, values)
    return copy


def with_parts[M: nnx.Module](module: M, parts: Mapping[str, Any]) -> M:
    """A copy of `module` in which other objects stand in for the named submodules."""
    copy = _copy(module)
    for name, part in parts.items():
        owner, _, attribute = name.rpartition(".")
        setattr(part_of(copy, owner), attribute, part)
    return copy


def tapped[M: nnx.Module](module: M, names: Iterable[str]) -> tuple[M, dict[str, Call]]:
    """A copy of `module`, and a record that gains each named submodule's first call, in their order."""
    calls: dict[str, Call] = {}

    def record(name: str, *arguments: Any, **options: Any) -> Any:
        result = part_of(module, name)(*arguments, **options)
        calls.setdefault(name, Call(arguments, result))
        return result

    return with_parts(module, {name: functools.partial(record, name) for name in names}), calls


def unjitted(module: nnx.Module) -> Callable[..., Any]:
    """The module's call without a jit of its own, which would keep taps from seeing inside it."""
    return functools.partial(inspect.unwrap(type(module).__call__), module)


def part_of(module: nnx.Module, name: str) -> Any:
    return functools.reduce(getattr, filter(None, name.split(".")), module)


def _copy[M: nnx.Module](module: M) -> M:
    return jax.tree.map(lambda leaf: leaf, module)
