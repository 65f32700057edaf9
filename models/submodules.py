"""A module's parts, by their dotted names."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx


def named_modules(module: nnx.Module) -> list[tuple[str, Any]]:
    """Each submodule once, by its dotted name, and `module` last under "".

    The order is that of `nnx.iter_modules`, which also walks every array and takes ten times as long.
    """
    found: dict[int, tuple[str, Any]] = {}

    def visit(name: str, part: nnx.Module) -> None:
        children = enumerate(part) if isinstance(part, nnx.List) else sorted(vars(part).items())
        for key, child in children:
            if isinstance(child, nnx.Module) and id(child) not in found:
                visit(joined_name(name, str(key)), child)
        found[id(part)] = name, part

    visit("", module)
    return list(found.values())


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
