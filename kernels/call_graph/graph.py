"""Consecutive native calls, and the one call that makes them all. `native/handler.cc` reads its encoding."""

from collections import Counter
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels.backends import native
from jaxq.kernels.backends.tiles import round_up
from jaxq.kernels.call_graph.addresses import AddressTable
from jaxq.kernels.call_graph.operations import FlatOperation, Value

# Where a buffer lies, and its index or offset there.
_Space = IntEnum("_Space", "OPERAND RESULT SCRATCH ADDRESS", start=0)
_Place = tuple[_Space, int]

# XLA's numbers for them.
_TYPES = {"int8": 2, "int32": 4, "uint8": 6, "uint32": 8, "float16": 10, "float32": 11, "bfloat16": 16}
_LINE_BYTES = 64
# An attribute's name begins with the number of its set.
_PREFIX_DIGITS = 4


def can_join(operation: FlatOperation) -> bool:
    values = (*operation.inputs, *operation.outputs)
    return operation.handler is not None and all(value.dtype.name in _TYPES for value in values)


def copy_of(held: Value, table: AddressTable) -> jax.Array:
    """An array of the address table, for XLA to read."""
    graph, copy = Graph(), Value((held.nbytes,), np.dtype(np.uint8))
    graph.add(
        FlatOperation([Value(copy.shape, copy.dtype, address=held.address)], [copy], handler="jaxq_copy")
    )
    graph.launch(table, {copy: 1})
    return copy.array.view(held.dtype).reshape(held.shape)


class Graph:
    def __init__(self) -> None:
        self._calls: list[FlatOperation] = []
        self._read = Counter[Value]()
        self._given: set[Value] = set()
        self._overwritten: set[Value] = set()

    def gives(self, root: Value) -> bool:
        return root in self._given

    def conflicts_with(self, call: FlatOperation) -> bool:
        """Whether one of them would overwrite what the other reads or gives."""
        overwritten = [call.inputs[index].root for index, _ in call.aliases]
        reads_overwritten = any(value.root in self._overwritten for value in call.inputs)
        return reads_overwritten or any(root in self._read or root in self._given for root in overwritten)

    def add(self, call: FlatOperation) -> None:
        self._calls.append(call)
        self._read.update(value.root for value in call.inputs)
        self._given.update(call.outputs)
        self._overwritten.update(call.inputs[index].root for index, _ in call.aliases)

    def launch(self, table: AddressTable, uses: Mapping[Value, int]) -> None:
        """Gives its `array` to each result that has more `uses` than the graph's own."""
        if not self._calls:
            return
        encoder = _Encoder(
            table, self._read, {value for value in self._given if uses[value] > self._read[value]}
        )
        for call in self._calls:
            encoder.add(call)
        encoder.launch()


class _Scratch:
    """Offsets in one buffer. A value takes the place of a dead one of its size, still in the cache."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._free: dict[int, list[int]] = {}

    def take(self, nbytes: int) -> int:
        if free := self._free.get(nbytes):
            return free.pop()
        offset, self.nbytes = self.nbytes, self.nbytes + round_up(nbytes, _LINE_BYTES)
        return offset

    def release(self, offset: int, nbytes: int) -> None:
        self._free.setdefault(nbytes, []).append(offset)


class _Encoder:
    """The first operand is the address table, and the last result is the scratch memory."""

    def __init__(self, table: AddressTable, reads: Counter[Value], escaping: set[Value]) -> None:
        self._reads_left, self._escaping = reads.copy(), escaping
        self._operands: list[Any] = [table]
        self._results: list[Value] = []
        self._aliases: dict[int, int] = {}
        self._places: dict[Value, _Place] = {}
        self._scratch = _Scratch()
        self._attributes: dict[str, Any] = {}
        self._first_attribute: dict[Any, int] = {}
        self._numbers: list[int] = []

    def add(self, call: FlatOperation) -> None:
        inputs, aliases = {}, dict(call.aliases)
        for index, output in aliases.items():
            self._aliases[len(self._operands)] = len(self._results)
            self._operands.append(_reshaped(call.inputs[index]))
            inputs[index] = self._new_result(call.outputs[output])
        places = [
            inputs.get(index) or self._input_place(value.root) for index, value in enumerate(call.inputs)
        ]
        places += map(self._output_place, call.outputs)
        self._numbers += [
            native.HANDLERS.index(call.handler),
            self._attributes_of(call),
            len(call.attributes),
        ]
        self._numbers += [len(call.inputs), len(call.outputs)]
        for value, place in zip([*call.inputs, *call.outputs], places, strict=True):
            self._numbers += [*place, _TYPES[value.dtype.name], len(value.shape), *value.shape]
        self._reads_left.subtract(value.root for value in call.inputs)
        for root in dict.fromkeys(value.root for value in (*call.inputs, *call.outputs)):
            space, offset = self._places.get(root, (None, 0))
            if space == _Space.SCRATCH and not self._reads_left[root]:
                self._scratch.release(offset, root.nbytes)

    def launch(self) -> None:
        results = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in self._results]
        scratch = jax.ShapeDtypeStruct((self._scratch.nbytes,), jnp.uint8)
        target = native.ffi_target("jaxq_call_graph")
        call = jax.ffi.ffi_call(target, [*results, scratch], input_output_aliases=self._aliases)
        *arrays, _ = call(*self._operands, **self._attributes, calls=np.array(self._numbers, np.int64))
        for value, array in zip(self._results, arrays, strict=True):
            value.array = array

    def _input_place(self, root: Value) -> _Place:
        if root in self._places:
            return self._places[root]
        if root.address is not None:
            return _Space.ADDRESS, len(native.HANDLERS) + root.address
        if not root.nbytes:
            return _Space.OPERAND, 0
        self._places[root] = _Space.OPERAND, len(self._operands)
        self._operands.append(_reshaped(root))
        return self._places[root]

    def _output_place(self, value: Value) -> _Place:
        if value not in self._places and value in self._escaping:
            self._new_result(value)
        elif value not in self._places:
            self._places[value] = _Space.SCRATCH, self._scratch.take(value.nbytes)
        return self._places[value]

    def _new_result(self, value: Value) -> _Place:
        self._places[value] = _Space.RESULT, len(self._results)
        self._results.append(value)
        return self._places[value]

    def _attributes_of(self, call: FlatOperation) -> int:
        """The index of its first. XLA sorts attributes by name, so a prefix keeps each set together."""
        if call.attributes not in self._first_attribute:
            prefix = str(len(self._first_attribute)).zfill(_PREFIX_DIGITS)
            self._first_attribute[call.attributes] = len(self._attributes)
            # An equation keeps an array in a wrapper that can be hashed.
            self._attributes |= {
                prefix + name: getattr(value, "val", value) for name, value in call.attributes
            }
        return self._first_attribute[call.attributes]


def _reshaped(value: Value) -> jax.Array:
    return jnp.asarray(value.root.array, value.dtype).reshape(value.shape)
