"""A module's parts, by their dotted names."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx


def part_of(module: nnx.Module, name: str) -> Any:
    return functools.reduce(getattr, filter(None, name.split(".")), module)


def with_parts[M: nnx.Module](module: M, parts: Mapping[str, Any]) -> M:
    """A copy of `module` in which other objects stand in for the named submodules. No array is copied."""
    copy = jax.tree.map(lambda leaf: leaf, module)
    for name, part in parts.items():
        owner, _, attribute = name.rpartition(".")
        setattr(part_of(copy, owner), attribute, part)
    return copy
