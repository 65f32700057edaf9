"""Makes a function of a module into a jitted program, whose first argument stands for the weights."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax

from jaxq.engine.runner import programs
from jaxq.kernels.call_graph import in_graphs
from jaxq.kernels.call_graph.addresses import address_table
from jaxq.kernels.weights.packed import NEUTRAL, PackedWeight


class ModuleForm(NamedTuple):
    """`held` has, for each leaf, its shape and type if it is reached by its address, and otherwise None."""

    structure: Any
    held: tuple[tuple[tuple[int, ...], str] | None, ...]


def addressable_leaves(blocks: Any) -> set[int]:
    """The ids of the arrays that are best reached by their addresses, in blocks that lie on one CPU.

    Those are the weights that are laid out for the native kernels, and beside them all vectors.
    """
    parameters = jax.tree.leaves(blocks, is_leaf=lambda node: isinstance(node, PackedWeight))
    arranged = [each for each in parameters if isinstance(each, PackedWeight) and each.layout != NEUTRAL]
    vectors = [each for each in parameters if len(each.shape) == 1]
    return set(map(id, jax.tree.leaves(arranged) + vectors)) if arranged else set()


def split_module(module: Any, addressable: Collection[int]) -> tuple[ModuleForm, list[Any]]:
    """The module's form, and its weights as `jitted` takes them: an address table first, if any are held.

    They are flat, since walking a module takes longer than a small step.
    """
    leaves, structure = jax.tree.flatten(module)
    held = [leaf for leaf in leaves if id(leaf) in addressable]
    given = [leaf for leaf in leaves if id(leaf) not in addressable]
    specs = tuple((leaf.shape, leaf.dtype.name) if id(leaf) in addressable else None for leaf in leaves)
    return ModuleForm(structure, specs), [address_table(held), *given] if held else given


@functools.cache
def jitted(function: Callable[..., Any], form: ModuleForm) -> Any:
    """The function's keywords are static, and its `caches` are donated."""
    like = [jax.ShapeDtypeStruct(*spec) for spec in form.held if spec]

    def program(weights: list[jax.Array], *arguments: Any, **settings: Any) -> Any:
        def run(held: Sequence[Any], given: Sequence[Any], *arguments: Any) -> Any:
            return function(_joined(form, held, given), *arguments, **settings)

        return (
            in_graphs(run, weights[0], like, weights[1:], *arguments)
            if like
            else run((), weights, *arguments)
        )

    program.__name__ = function.__name__
    parameters = inspect.signature(function).parameters
    static = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    donated = [index for index, name in enumerate(parameters) if name == "caches"]
    return programs.jit(program, static_argnames=static, donate_argnums=donated)


def _joined(form: ModuleForm, held: Sequence[Any], given: Sequence[Any]) -> Any:
    held_leaves, given_leaves = iter(held), iter(given)
    return jax.tree.unflatten(
        form.structure, [next(held_leaves if spec else given_leaves) for spec in form.held]
    )
