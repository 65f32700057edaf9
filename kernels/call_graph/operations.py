"""A traced function as one flat list of operations, in which a reshape is no operation."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
from jax.extend import core

from jaxq.kernels.backends import native

# Primitives that only call a function, and the parameter that has it.
_CALLS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
# Each moves nothing if it keeps the number of elements.
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "slice")


@dataclass(eq=False)
class Value:
    """An array of the program. A reshaped one is a view of its `base`, and has no memory of its own."""

    shape: tuple[int, ...]
    dtype: Any
    array: Any = None  # Once XLA has it.
    address: int | None = None  # Its place among the arrays of the address table.
    base: "Value | None" = None

    @classmethod
    def of(cls, array: Any) -> Self:
        described = jax.typeof(array)
        return cls(described.shape, described.dtype, array)

    @property
    def root(self) -> "Value":
        return self.base or self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class FlatOperation:
    """A native call names its `handler`. `aliases` pair each input that it overwrites with that output."""

    inputs: list[Value]
    outputs: list[Value]
    equation: Any = None
    handler: str | None = None
    attributes: tuple[tuple[str, Any], ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()

    def bind(self, arrays: Sequence[Any]) -> None:
        """Hands it to XLA."""
        primitive = self.equation.primitive
        results = primitive.bind(*arrays, **self.equation.params)
        for value, array in zip(
            self.outputs, results if primitive.multiple_results else [results], strict=True
        ):
            value.array = array


@dataclass
class Program:
    """`uses` counts how often each root is an input, or one of the `outputs`."""

    operations: list[FlatOperation] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    uses: Counter[Value] = field(default_factory=Counter)


def flatten(traced: Any, inputs: Sequence[Value]) -> Program:
    """`traced` is a closed jaxpr."""
    program = Program()
    # Blocks that are alike share their equations, and would each repeat what depends on the step alone.
    computed: dict[tuple[Any, ...], list[Value]] = {}

    def inline(closed: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*map(Value.of, closed.consts), *inputs], strict=True)
        )

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return Value(atom.aval.shape, atom.aval.dtype, atom.val) if is_literal else values[atom]

        for equation in jaxpr.eqns:
            operands = [read(atom) for atom in equation.invars]
            pairs = zip(equation.invars, operands, strict=True)
            key = id(equation), *(value for atom, value in pairs if not isinstance(atom, core.Literal))
            if key not in computed:
                computed[key] = add(equation, operands)
            values.update(zip(equation.outvars, computed[key], strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def add(equation: Any, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        # A function that is all XLA's stays whole, and so is lowered once.
        if name in _CALLS and (name != "jit" or _calls_native_code(equation)):
            return inline(equation.params[_CALLS[name]], operands)
        outputs = [Value(variable.aval.shape, variable.aval.dtype) for variable in equation.outvars]
        if _is_view(equation):
            outputs[0].base = operands[0].root
        else:
            program.operations.append(_operation(equation, operands, outputs))
            program.uses.update(value.root for value in operands)
        return outputs

    program.outputs = inline(traced, inputs)
    program.uses.update(value.root for value in program.outputs)
    return program


def _operation(equation: Any, inputs: list[Value], outputs: list[Value]) -> FlatOperation:
    if not _is_native(equation):
        return FlatOperation(inputs, outputs, equation)
    handler, attributes, aliases = map(
        equation.params.get, ("target_name", "attributes", "input_output_aliases")
    )
    return FlatOperation(inputs, outputs, equation, handler, attributes, aliases)


def _is_native(equation: Any) -> bool:
    return equation.primitive.name == "ffi_call" and equation.params["target_name"] in native.HANDLERS


def _calls_native_code(equation: Any) -> bool:
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return _is_native(equation) or any(map(_calls_native_code, inner))


def _is_view(equation: Any) -> bool:
    if equation.primitive.name not in _RESHAPES or len(equation.invars) != 1:
        return False
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    is_transposed = equation.primitive.name == "reshape" and equation.params["dimensions"] is not None
    return before.size == after.size and not is_transposed
