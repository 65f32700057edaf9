"""The packed matmul on the CPU: C++ (`native/`) behind XLA's FFI."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels import native
from jaxq.kernels.matmul import Activations
from jaxq.kernels.matmul.cpu_layout import BLOCK_COLUMNS, LINE_ROWS, TALL_TILE_ROWS, Tiles
from jaxq.kernels.matmul.reference import rounded
from jaxq.kernels.packed import ROW_ARRAYS, Layout, PackedWeight
from jaxq.kernels.weight_types import INTEGER_CODES, Accepts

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

# As in native/kernel.h.
_FACTOR_TYPES = (None, "float32", "float16", "bfloat16", "int8", "uint8", "e8m0", "e4m3")
_Reading = IntEnum("_Reading", "INTEGER BYTE_TABLE SHORT_TABLE FLOAT_TABLE E4M3 E5M2", start=0)
_Arithmetic = IntEnum("_Arithmetic", "FLOAT INT8 INT8_VNNI BFLOAT16", start=0)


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
    by_table = weight.code.bits == 1 and _groups_hold(weight, BLOCK_COLUMNS) and weight.scaling == "float"
    return Tiles(TALL_TILE_ROWS if by_table else LINE_ROWS)


def instruction_sets() -> tuple[str, ...]:
    """The library's on this CPU, the fastest last, and one more for AVX-512's dot products."""
    return (*native.instruction_sets(), *["avx512-vnni"] * native.has_vnni())


def matmul(
    x: jax.Array, weight: PackedWeight, activations: Activations | None, instruction_set: str | None = None
) -> jax.Array:
    """`instruction_set` is the best that this CPU has, unless a test or a benchmark names another."""
    return multiply(x, weight, jnp.zeros(0, jnp.int32), 1, activations, instruction_set)


def multiply(
    x: jax.Array,
    weight: PackedWeight,
    chosen: jax.Array,
    experts: int,
    activations: Activations | None,
    instruction_set: str | None,
) -> jax.Array:
    """A row for each of `chosen`, whose neighbours may share a row of `x`. With none, for each of `x`."""
    build, _, vnni = (instruction_set or instruction_sets()[-1]).partition("-")
    levels = _levels(weight, in_integers=activations in (None, "int8"))
    in_integers = activations in (None, "int8") and levels.reading < _Reading.FLOAT_TABLE
    if in_integers:
        arithmetic = _Arithmetic.INT8_VNNI if vnni else _Arithmetic.INT8
    else:
        x = rounded(x, activations)
        in_pairs = vnni and weight.code.is_float and x.dtype == jnp.bfloat16 and native.has_bfloat16()
        arithmetic = _Arithmetic.BFLOAT16 if in_pairs else _Arithmetic.FLOAT
    attributes = _attributes(weight, levels) | {
        "experts": experts,
        "arithmetic": int(arithmetic),
        "instruction_set": native.INSTRUCTION_SETS.index(build),
    }
    rows = weight.shape[0] // experts

    @jax.custom_batching.custom_vmap
    def call(x: jax.Array, chosen: jax.Array, *leaves: jax.Array) -> jax.Array:
        product = jax.ShapeDtypeStruct((len(chosen) or len(x), rows), jnp.float32)
        return jax.ffi.ffi_call(native.ffi_target("jaxq_matmul"), product)(x, chosen, *leaves, **attributes)

    @call.def_vmap
    def call_batched(size: int, batched: list[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
        if not any(batched[2:]):
            # As more tokens, so that the weight is read once.
            x, chosen = (
                jax.lax.collapse(each if many else jax.lax.broadcast(each, (size,)), 0, 2)
                for each, many in zip(operands[:2], batched, strict=False)
            )
            return call(x, chosen, *operands[2:]).reshape(size, -1, rows), True

        def call_one(index: jax.Array) -> jax.Array:
            return call(
                *(each[index] if many else each for each, many in zip(operands, batched, strict=True))
            )

        return jax.lax.map(call_one, jnp.arange(size)), True

    return call(x.astype(jnp.float32), chosen, *jax.tree.leaves(weight)).astype(x.dtype)


def _groups_hold(weight: PackedWeight, columns: int) -> bool:
    return weight.group_size % columns == 0 or weight.group_size == weight.shape[1]


def _levels(weight: PackedWeight, in_integers: bool) -> _Levels:
    code = weight.code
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
        # Levels of 16 bits, such as NF4's then have, are 500 times finer than the rounded activations.
        step = heights.max() / (2**16 - 1)
        is_fine = np.abs(table[table != 0]).min() > 2**7 * step
        if is_fine and code.bits == 4 and _groups_hold(weight, BLOCK_COLUMNS):
            return _Levels(_Reading.SHORT_TABLE, step, -table.min(), np.round(heights / step))
    return _Levels(_Reading.FLOAT_TABLE, table=table)


def _common_step(values: np.ndarray) -> float:
    """The largest number of which all are whole multiples."""
    numerators, denominators = zip(*(value.as_integer_ratio() for value in values.tolist()), strict=True)
    return math.gcd(*numerators) / math.lcm(*denominators)


def _attributes(weight: PackedWeight, levels: _Levels) -> dict[str, Any]:
    assert isinstance(weight.layout, Tiles)
    types = [
        None if (array := getattr(weight, name)) is None else array.dtype.name for name in ROW_ARRAYS[1:]
    ]
    types[0] = weight.scale_code or types[0]
    return {
        "bits": weight.code.bits,
        "reading": int(levels.reading),
        "table": np.array(levels.table, np.float32),
        "step": np.float32(levels.step),
        "offset": np.float32(levels.offset),
        "factor_types": np.array([_FACTOR_TYPES.index(name) for name in types], np.int32),
        "group_size": weight.group_size,
        "super_groups": 1 if weight.super_scales is None else weight.shape[1] // weight.super_group_size,
        "tile_rows": weight.layout.rows,
    }
