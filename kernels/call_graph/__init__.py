"""Runs a function's consecutive native calls as one, as a CUDA graph does for a GPU's launches.

JAX and XLA spend microseconds on each array that a program is given, and on each call that it makes. A small
model's step has hundreds of both. So the function is traced, its weights are reached through one table of
addresses, and each run of native calls with no XLA operation between them becomes a single call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.kernels.call_graph.addresses import AddressTable
from jaxq.kernels.call_graph.graph import Graph, can_join, copy_of
from jaxq.kernels.call_graph.operations import Program, Value, flatten


def in_graphs[T](
    function: Callable[..., T], table: AddressTable, like: Sequence[jax.ShapeDtypeStruct], *arguments: Any
) -> T:
    """`function(arrays, *arguments)`, for the arrays of `table`, as `like` describes them. No gradients.

    An array that XLA itself reads is copied for it at every call, so large ones belong among the `arguments`.
    """
    traced, described = jax.make_jaxpr(function, return_shape=True)(list(like), *arguments)
    held = [Value(spec.shape, spec.dtype, address=index) for index, spec in enumerate(like)]
    given = [Value.of(leaf) for leaf in jax.tree.leaves(arguments)]
    results = _run(flatten(traced, held + given), table)
    return jax.tree.unflatten(jax.tree.structure(described), results)


def _run(program: Program, table: AddressTable) -> list[Any]:
    """XLA's operations go ahead of the waiting graph, until one needs a result of it."""
    graph = Graph()

    def launch() -> None:
        nonlocal graph
        graph.launch(table, program.uses)
        graph = Graph()

    def array_of(value: Value) -> Any:
        root = value.root
        if graph.gives(root):
            launch()
        if root.array is None:
            root.array = copy_of(root, table)
        return root.array if root is value else jnp.asarray(root.array, root.dtype).reshape(value.shape)

    for operation in program.operations:
        if not can_join(operation):
            operation.bind([array_of(value) for value in operation.inputs])
            continue
        if graph.conflicts_with(operation):
            launch()
        for index, _ in operation.aliases:
            array_of(operation.inputs[index])  # Only XLA knows whether it may be overwritten.
        graph.add(operation)
    return [array_of(value) for value in program.outputs]
