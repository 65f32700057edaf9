"""The packed matmul on the CPU: C++ (`native/`) behind XLA's FFI."""

import math
from collections.abc import Sequence
from enum import IntEnum
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels.backends import native
from jaxq.kernels.backends.tiles import cdiv, round_up
from jaxq.kernels.matmul import Activations, reference
from jaxq.kernels.matmul.cpu_compact import CompactLayout, form_numbers, widened_code
from jaxq.kernels.matmul.cpu_layout import BLOCK_COLUMNS, LINE_ROWS, TALL_TILE_ROWS, CpuLayout
from jaxq.kernels.weights.codes import Code
from jaxq.kernels.weights.packed import ROW_ARRAYS, Layout, PackedWeight
from jaxq.kernels.weights.weight_types import INTEGER_CODES, Accepts

ACCEPTS = Accepts(
    codes={
        **INTEGER_CODES,
        "table": range(2, 5),
        "float8_e4m3fn": [8],
        "float8_e4m3fnuz": [8],
        "float8_e5m2": [8],
    },
    scalings=("float", "zero-point", "two-level", "e8m0", "e4m3"),
)

# These must equal the constants of native/kernel.h.
_FACTOR_TYPES = (None, "float32", "float16", "bfloat16", "int8", "uint8", "e8m0", "e4m3")
_Reading = IntEnum("_Reading", "INTEGER BYTE_TABLE SHORT_TABLE FLOAT_TABLE E4M3 E5M2", start=0)
_Arithmetic = IntEnum("_Arithmetic", "FLOAT INT8 INT8_DOTS BFLOAT16", start=0)
_TABLE_LEVELS = 16
_PANEL_TOKENS = 32


class _Levels(NamedTuple):
    """The kernel reads a code as a number `n`, whose level is `step * n - offset`."""

    reading: _Reading
    step: float = 1
    offset: float = 0
    table: Any = (0,)


def why_unsupported(weight: PackedWeight, activations: Activations | None) -> str | None:
    if not _groups_hold(weight, BLOCK_COLUMNS // 2):
        return f"groups of {weight.group_size} are neither a whole row nor a multiple of 16"
    if weight.code.is_float and (weight.biases is not None or weight.zeros is not None):
        return "the kernel reads no biases or zeros with 8-bit floats"
    return native.why_unsupported()


def layout(weight: PackedWeight) -> Layout:
    if weight.compact:
        return CompactLayout()
    # At two bits, looking up takes a fifth fewer instructions than AVX2's products, and more than VNNI's.
    has_dots = any(map(native.has_byte_dots, native.instruction_sets()[-1:]))
    is_narrow = weight.code.is_integer and weight.code.bits <= (1 if has_dots else 2)
    by_table = is_narrow and _groups_hold(weight, BLOCK_COLUMNS) and weight.scaling == "float"
    return CpuLayout(TALL_TILE_ROWS if by_table else LINE_ROWS)


def instruction_sets() -> tuple[str, ...]:
    """Lists this CPU's instruction sets, the fastest last. One with VNNI is listed with and without it."""
    names = []
    for name in native.instruction_sets():
        names.append(name)
        if name.startswith("avx") and native.has_byte_dots(name):
            names.append(f"{name}-vnni")
    return tuple(names)


def matmul(
    x: jax.Array, weight: PackedWeight, activations: Activations | None, instruction_set: str | None = None
) -> jax.Array:
    """`instruction_set` is the best that this CPU has, unless a test or a benchmark names another."""
    return matmuls(x, [weight], activations, instruction_set)[0]


def matmuls(
    x: jax.Array,
    weights: Sequence[PackedWeight],
    activations: Activations | None,
    instruction_set: str | None = None,
) -> list[jax.Array]:
    """Weights that share a call round `x` once, and the threads wait for one another once."""
    products = []
    for _, alike in groupby(weights, lambda weight: arithmetic_of(x, weight, activations, instruction_set)):
        products += multiply(x, list(alike), jnp.zeros(0, jnp.int32), 1, activations, instruction_set)
    return products


def multiply(
    x: jax.Array,
    weights: list[PackedWeight],
    chosen: jax.Array,
    experts: int,
    activations: Activations | None,
    instruction_set: str | None,
) -> list[jax.Array]:
    """A row for each of `chosen`, whose neighbours may share a row of `x`. With none, for each of `x`."""
    if leaves_rounding_to_xla(x, weights[0], activations):
        x = reference.rounded(x, activations)
    attributes = call_attributes(x, weights, activations, instruction_set) | {"experts": experts}
    heights = [weight.shape[0] // experts for weight in weights]

    @jax.custom_batching.custom_vmap
    def call(x: jax.Array, chosen: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        products = [jax.ShapeDtypeStruct((len(chosen) or len(x), rows), jnp.float32) for rows in heights]
        return list(
            jax.ffi.ffi_call(native.ffi_target("jaxq_matmul"), products)(x, chosen, *leaves, **attributes)
        )

    @call.def_vmap
    def call_batched(
        size: int, batched: list[bool], *operands: jax.Array
    ) -> tuple[list[jax.Array], list[bool]]:
        all_batched = [True] * len(weights)
        if not any(batched[2:]):
            # The mapped axis becomes more tokens, so that the weights are read once.
            x, chosen = (
                jax.lax.collapse(each if many else jax.lax.broadcast(each, (size,)), 0, 2)
                for each, many in zip(operands[:2], batched, strict=False)
            )
            return [y.reshape(size, -1, y.shape[1]) for y in call(x, chosen, *operands[2:])], all_batched

        def call_one(index: jax.Array) -> list[jax.Array]:
            return call(
                *(each[index] if many else each for each, many in zip(operands, batched, strict=True))
            )

        return jax.lax.map(call_one, jnp.arange(size)), all_batched

    return [y.astype(x.dtype) for y in call(x.astype(jnp.float32), chosen, *jax.tree.leaves(weights))]


def transposed_matmul(y: jax.Array, weight: PackedWeight, instruction_set: str | None = None) -> jax.Array:
    """Multiplies in float32. It unpacks one slab of the weight at a time, which stays in the cache."""
    if weight.code.is_float:
        return reference.transposed_matmul(y, weight)
    if isinstance(weight.layout, CompactLayout):
        # Without the barrier XLA may widen every layer's weights before it needs the first.
        y, weight = jax.lax.optimization_barrier((y, weight))
        weight = weight.with_layout(CpuLayout(LINE_ROWS))
    assert isinstance(weight.layout, CpuLayout)
    panels, rows = cdiv(len(y), _PANEL_TOKENS), round_up(weight.shape[0], weight.layout.rows)
    padded = jnp.pad(y.astype(jnp.float32), [(0, panels * _PANEL_TOKENS - len(y)), (0, rows - y.shape[1])])
    product = jax.ShapeDtypeStruct((len(y), weight.shape[1]), jnp.float32)
    call = jax.ffi.ffi_call(native.ffi_target("jaxq_transposed_matmul"), product, vmap_method="sequential")
    attributes = _attributes([weight], False, instruction_set or instruction_sets()[-1])
    by_panel = padded.reshape(panels, _PANEL_TOKENS, rows).swapaxes(1, 2)
    return call(by_panel, *jax.tree.leaves(weight), **attributes).astype(y.dtype)


def call_attributes(
    x: jax.Array,
    weights: Sequence[PackedWeight],
    activations: Activations | None,
    instruction_set: str | None,
) -> dict[str, Any]:
    """What the native code is told of weights that share their arithmetic."""
    name = instruction_set or instruction_sets()[-1]
    arithmetic = arithmetic_of(x, weights[0], activations, name)
    return _attributes(weights, activations in (None, "int8"), name) | {"arithmetic": int(arithmetic)}


def leaves_rounding_to_xla(x: jax.Array, weight: PackedWeight, activations: Activations | None) -> bool:
    """The kernels in floats take `x` as it is."""
    in_floats = arithmetic_of(x, weight, activations) in (_Arithmetic.FLOAT, _Arithmetic.BFLOAT16)
    return in_floats and activations in ("int8", "fp8")


def arithmetic_of(
    x: jax.Array, weight: PackedWeight, activations: Activations | None, instruction_set: str | None = None
) -> _Arithmetic:
    name = instruction_set or instruction_sets()[-1]
    if activations in (None, "int8") and _levels(weight, in_integers=True).reading < _Reading.FLOAT_TABLE:
        return _Arithmetic.INT8_DOTS if name.endswith(("-vnni", "-dotprod")) else _Arithmetic.INT8
    in_pairs = name == "avx512-vnni" and weight.code.is_float and x.dtype == jnp.bfloat16
    return _Arithmetic.BFLOAT16 if in_pairs and native.has_bfloat16() else _Arithmetic.FLOAT


def _groups_hold(weight: PackedWeight, columns: int) -> bool:
    return weight.group_size % columns == 0 or weight.group_size == weight.shape[1]


def _code(weight: PackedWeight) -> Code:
    """That of the tiles which are multiplied."""
    return widened_code(weight) if isinstance(weight.layout, CompactLayout) else weight.code


def _levels(weight: PackedWeight, in_integers: bool) -> _Levels:
    code = _code(weight)
    if code.is_integer:
        return _Levels(_Reading.INTEGER, code.step, code.offset)
    if code.is_float:
        info = jnp.finfo(code.dtype)
        step = float(info.tiny) / float(np.finfo(np.float16).tiny)
        return _Levels(_Reading.E4M3 if info.nexp == 4 else _Reading.E5M2, step)
    table = code.level_table().astype(np.float64)
    heights = table - table.min()
    if in_integers and heights.any():
        if heights.max() / (step := _common_step(heights)) < 2**8:
            return _Levels(_Reading.BYTE_TABLE, step, -table.min(), heights / step)
        # A table such as NF4's gets levels of 16 bits, 500 times finer than the rounded activations.
        step = heights.max() / (2**16 - 1)
        is_fine = np.abs(table[table != 0]).min() > 2**7 * step
        if is_fine and code.bits == 4 and _groups_hold(weight, BLOCK_COLUMNS):
            return _Levels(_Reading.SHORT_TABLE, step, -table.min(), np.round(heights / step))
    return _Levels(_Reading.FLOAT_TABLE, table=table)


def _common_step(values: np.ndarray) -> float:
    """Gives the greatest common divisor of floats."""
    numerators, denominators = zip(*(value.as_integer_ratio() for value in values.tolist()), strict=True)
    return math.gcd(*numerators) / math.lcm(*denominators)


def _attributes(weights: Sequence[PackedWeight], in_integers: bool, instruction_set: str) -> dict[str, Any]:
    """A `Form` and `Levels` for each weight, as in native/operands.h."""
    forms: list[int] = []
    numbers: list[float] = []
    for weight in weights:
        assert isinstance(weight.layout, CpuLayout | CompactLayout)
        levels, is_compact = _levels(weight, in_integers), isinstance(weight.layout, CompactLayout)
        types = [None if (a := getattr(weight, name)) is None else a.dtype.name for name in ROW_ARRAYS[1:]]
        types[0] = weight.scale_code or types[0]
        super_groups = 1 if weight.super_scales is None else weight.shape[1] // weight.super_group_size
        forms += [_code(weight).bits, levels.reading, weight.group_size, super_groups, weight.layout.rows]
        forms += [*map(_FACTOR_TYPES.index, types), is_compact]
        forms += form_numbers(weight).tolist() if is_compact else []
        numbers += [levels.step, levels.offset, *levels.table, *[0] * (_TABLE_LEVELS - len(levels.table))]
    return {
        "forms": np.array(forms, np.int32),
        "levels": np.array(numbers, np.float32),
        "instruction_set": native.INSTRUCTION_SETS.index(instruction_set.removesuffix("-vnni")),
    }
