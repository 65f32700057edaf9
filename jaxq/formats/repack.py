"""The same values in another packed form, where there is one. Nothing here rounds."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Spec
from jaxq.formats.host_bits import pack_bytes, slabs, unpack_bytes
from jaxq.kernels.packed import Code, PackedWeight


def repack(
    weight: PackedWeight, code: Code, group_size: int, dtypes: Sequence[DTypeLike]
) -> PackedWeight | None:
    """`weight` with this code and one level of scale, of the first of `dtypes` that is exact. Else None.

    Unsigned codes get biases, and the others have none.
    """
    if weight.code.is_float or weight.code.bits > code.bits or weight.group_size % group_size:
        return None
    scales = _per_group(weight.scales, weight.super_scales)
    biases = None if weight.biases is None else _per_group(weight.biases, weight.super_biases)
    source = weight.code
    if code.kind == "unsigned":
        # Sums of two float32 values of like size are exact in float64.
        start = (
            -source.offset * scales if biases is None else biases.astype(np.float64) - source.offset * scales
        )
        floats, step, shift = [scales * source.step, start], 1, 0
    else:
        if source.kind == "unsigned":
            source = Code("sign" if source.bits == 1 else "centered", source.bits)
            scales = scales / source.step
            biases = source.offset * scales + (0 if biases is None else biases.astype(np.float64))
        if biases is not None and biases.any():
            return None
        floats, step, shift = [scales], source.step // code.step, code.offset - source.offset
    for dtype in dtypes:
        narrowed = [exactly(values, dtype) for values in floats]
        if all(values is not None for values in narrowed):
            scales, *rest = (np.repeat(v, weight.group_size // group_size, axis=1) for v in narrowed)  # type: ignore[arg-type]
            return PackedWeight(
                codes=_recoded(weight, code.bits, step, shift),
                scales=scales,
                biases=rest[0] if rest else None,
                shape=weight.shape,
                code=code,
                group_size=group_size,
            )
    return None


def with_super_scales(weight: PackedWeight, dtype: DTypeLike) -> PackedWeight:
    """`weight` with its upper level of scales in this type, where that is exact."""
    upper = {name: getattr(weight, name) for name in ("super_scales", "super_biases")}
    narrowed: dict[str, Any] = {name: exactly(v, dtype) for name, v in upper.items() if v is not None}
    return dataclasses.replace(weight, **{name: v for name, v in narrowed.items() if v is not None})


def exactly(values: np.ndarray, dtype: DTypeLike) -> np.ndarray | None:
    with np.errstate(over="ignore"):
        cast = values.astype(dtype, copy=False)
    return cast if cast is values or np.array_equal(cast.astype(values.dtype), values) else None


def _per_group(values: np.ndarray, multipliers: np.ndarray | None) -> np.ndarray:
    values = values.astype(np.float32)
    if multipliers is None:
        return values
    return values * np.repeat(multipliers.astype(np.float32), values.shape[1] // multipliers.shape[1], axis=1)


def _recoded(weight: PackedWeight, bits: int, step: int, shift: int) -> np.ndarray:
    if bits == weight.code.bits:
        return weight.codes
    words = np.empty((weight.shape[0], weight.shape[1] * bits // 32), np.uint32)
    for rows in slabs(weight.shape):
        words[rows] = pack_bytes(unpack_bytes(weight.codes[rows], weight.code.bits) * step + shift, bits)
    return words


def kind_of(spec: Spec | np.ndarray) -> str:
    """A tensor's type, in words."""
    if not isinstance(spec, PackedWeight):
        return str(spec.dtype)
    kind = {"unsigned": "affine", "centered": "symmetric", "sign": "signs"}.get(
        spec.code.kind, spec.code.kind
    )
    groups = "a row" if spec.group_size == spec.shape[1] > 128 else f"for {spec.group_size}"
    levels = f"a {spec.scales.dtype} scale" if spec.super_scales is None else "a two-level scale"
    return f"{spec.code.bits}-bit {kind}, {levels} {groups}"


def cannot_hold(format: str, name: str, spec: Spec | np.ndarray, recipe: str, group_size: int) -> JaxqError:
    """The error for a tensor that a format has no exact form for. `recipe` needs rows of whole groups."""
    if len(spec.shape) != 2:
        remedy = "use --format orbax"
    elif spec.shape[1] % group_size:
        remedy = f"{group_size} does not divide its rows of {spec.shape[1]}, so use --format orbax"
    else:
        remedy = f"round it with --quantize {recipe}, or use --format orbax"
    return JaxqError(f"{format} cannot hold the values of tensor {name!r} ({kind_of(spec)}): {remedy}")
