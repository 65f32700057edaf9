"""The same values in another packed form, where there is one. Only `with_float16_scales` rounds."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.checkpoint import Spec, StoredTensor, Tensor
from jaxq.formats.tensors.host_bits import recoded
from jaxq.kernels.weights.codes import Code
from jaxq.kernels.weights.packed import PackedWeight

# The levels of every table that can be repacked are multiples of this.
_FINEST_LEVEL = 2**-8
_SMALLEST_NORMAL_E4M3 = 2**-6


class _Recoding(NamedTuple):
    """Code `c` becomes `table[c] + shifts`, with these scales and biases. The arrays are `[rows, groups]`."""

    table: np.ndarray
    shifts: np.ndarray | None
    scales: np.ndarray
    biases: np.ndarray | None = None


def repack(
    weight: PackedWeight, code: Code, group_size: int, dtypes: Sequence[DTypeLike]
) -> PackedWeight | None:
    """`weight` with this code and one level of scale, of the first of `dtypes` that is exact. Else None.

    Unsigned codes get biases, and the others have none. The input's order and rotation stay.
    """
    if weight.group_size % group_size or weight.code.bits > code.bits:
        return None
    if (recoding := _recoding(weight, code)) is None:
        return None
    floats = {"scales": recoding.scales, "biases": recoding.biases}
    for dtype in dtypes:
        narrowed = {name: exactly(values, dtype) for name, values in floats.items() if values is not None}
        if all(values is not None for values in narrowed.values()):
            arrays: Any = jax.tree.map(lambda v: v.repeat(weight.group_size // group_size, axis=1), narrowed)
            return PackedWeight(
                codes=_new_codes(weight, code, recoding),
                **arrays,
                order=weight.order,
                shape=weight.shape,
                code=code,
                group_size=group_size,
                rotation=weight.rotation,
            )
    return None


def _recoding(weight: PackedWeight, code: Code) -> _Recoding | None:
    # Products and sums of float32 values of like size are exact in float64.
    scales = weight.group_scales().astype(np.float64)
    if weight.zeros is not None:
        biases = -scales * weight.zeros
    else:
        biases = np.zeros_like(scales) if weight.biases is None else weight.group_biases().astype(np.float64)
    if code == weight.code and not code.is_unsigned and not biases.any():
        return _Recoding(np.arange(2**code.bits), None, scales)
    levels = weight.code.level_table().astype(np.float64) / _FINEST_LEVEL
    if not code.is_integer or weight.code.is_float or (levels % 1).any():
        return None
    # Put the levels on an even grid: each value is `rung * spacing + lowest`, for an integer `rung`.
    above = (levels - levels.min()).astype(np.int64)
    step = max(1, np.gcd.reduce(above))
    rungs, spacing = above // step, scales * step * _FINEST_LEVEL
    lowest = biases + scales * levels.min() * _FINEST_LEVEL
    if rungs.max() >= 2**code.bits:
        return None
    if code.is_unsigned:
        return _Recoding(rungs, None, spacing, lowest)
    if code.is_sign:
        return _Recoding(rungs, None, spacing / 2) if np.array_equal(-2 * lowest, spacing) else None
    # Zero may lie halfway between two rungs (signs) or an eighth of the way (IQ1), so finer grids are tried.
    # A centered code has one more level below zero than above, so the mirrored grid is tried too.
    ways = (
        _centered(sign * parts * rungs, spacing / (sign * parts), lowest, code)
        for parts in (1, 2, 8)
        for sign in (1, -1)
    )
    return next(filter(None, ways), None)


def _centered(rungs: np.ndarray, spacing: np.ndarray, lowest: np.ndarray, code: Code) -> _Recoding | None:
    """Recodes to a centered code. That has no biases, so zero must itself be a point of the grid."""
    with np.errstate(all="ignore"):
        shifts = np.where((spacing == 0) & (lowest == 0), -rungs.min(), lowest / spacing + code.offset)
        fits = (shifts % 1 == 0) & (shifts + rungs.min() >= 0) & (shifts + rungs.max() < 2**code.bits)
    return _Recoding(rungs, shifts.astype(np.uint8), spacing) if fits.all() else None


def _new_codes(weight: PackedWeight, code: Code, recoding: _Recoding) -> np.ndarray:
    table, shifts = recoding.table.astype(np.uint8), recoding.shifts
    is_same = code.bits == weight.code.bits and (shifts is None or not shifts.any())
    if is_same and np.array_equal(table, np.arange(len(table))):
        return weight.codes

    def change(codes: np.ndarray, rows: slice) -> np.ndarray:
        codes = table.take(codes)
        return codes if shifts is None else codes + shifts[rows].repeat(weight.group_size, axis=1)

    return recoded(weight.codes, weight.code.bits, code.bits, change)


def with_super_scales(weight: PackedWeight, dtype: DTypeLike) -> PackedWeight:
    """`weight` with its upper level of scales in this type, where that is exact."""
    upper = {name: getattr(weight, name) for name in ("super_scales", "super_biases")}
    narrowed: dict[str, Any] = {name: exactly(v, dtype) for name, v in upper.items() if v is not None}
    return dataclasses.replace(weight, **{name: v for name, v in narrowed.items() if v is not None})


def with_shared_scale(weights: Sequence[PackedWeight], parts: int = 1) -> list[PackedWeight] | None:
    """NVFP4 weights with one float scale for all their rows, or for each of `parts` runs of them. Else None.

    Only a group that is over ten thousand times smaller than the largest can lose bits of its scale.
    """
    own = [weight.super_scales.astype(np.float32).reshape(parts, -1) for weight in weights]
    largest, shared = np.concatenate(own, axis=1).max(1, keepdims=True), []
    for weight, scales in zip(weights, own, strict=True):
        shares = np.divide(scales, largest, out=np.ones_like(scales), where=scales != largest)
        exact = weight.scales.view(jnp.float8_e4m3fn).astype(np.float32) * shares.reshape(-1, 1)
        held = exact.astype(jnp.float8_e4m3fn)
        if ((held.astype(np.float32) != exact) & (np.abs(exact) >= _SMALLEST_NORMAL_E4M3)).any():
            return None
        upper = np.broadcast_to(largest, scales.shape).reshape(-1, 1)
        shared.append(dataclasses.replace(weight, scales=held.view(np.uint8), super_scales=upper))
    return shared


def exactly(values: np.ndarray, dtype: DTypeLike) -> np.ndarray | None:
    with np.errstate(over="ignore"):
        cast = values.astype(dtype, copy=False)
    return cast if cast is values or np.array_equal(cast.astype(values.dtype), values) else None


def with_float16_scales(name: str, tensor: StoredTensor) -> StoredTensor:
    """A packed tensor with its codes as they are, and its scales and biases rounded to float16 when read."""
    if not isinstance(tensor.spec, PackedWeight):
        return tensor

    def read() -> Tensor:
        stored = tensor.read()
        assert isinstance(stored, PackedWeight)
        weight = rounded_scales(jax.tree.map(np.asarray, stored.neutral()))
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(weight) if leaf.dtype == np.float16):
            raise JaxqError(f"{tensor.file}: the scales of tensor {name!r} are too large for float16")
        return weight

    return StoredTensor(jax.eval_shape(rounded_scales, tensor.spec), read, tensor.file)


def rounded_scales(weight: PackedWeight) -> PackedWeight:
    """Rounds scales and biases to float16. FP8 and FP4 weights keep float32, as their formats do."""
    if weight.scale_code or weight.code.is_float:
        return weight
    with np.errstate(over="ignore"):
        return jax.tree.map(
            lambda a: a.astype(np.float16) if jnp.issubdtype(a.dtype, jnp.floating) else a, weight
        )


def kind_of(spec: Spec | np.ndarray) -> str:
    """A tensor's type, in words."""
    if not isinstance(spec, PackedWeight):
        return str(spec.dtype)
    groups = "a row" if spec.group_size == spec.shape[1] > 128 else f"for {spec.group_size}"
    scale = {
        "float": f"a {spec.scales.dtype} scale",
        "zero-point": f"a zero point and a {spec.scales.dtype} scale",
        "two-level": "a two-level scale",
    }.get(spec.scaling, f"an {spec.scaling} scale")
    words = [spec.code.description, f"{scale} {groups}"]
    if spec.order is not None:
        words.append("columns reordered")
    if spec.rotation:
        words.append(f"rotated in blocks of {spec.rotation.block}")
    return ", ".join(words)


def cannot_hold(
    format: str, name: str, spec: Spec | np.ndarray, recipe: str, group_size: int, only_scales: bool = False
) -> JaxqError:
    """The error for a tensor that a format has no exact form for. `recipe` needs rows of whole groups.

    `only_scales` says that it would fit with float16 scales.
    """
    if len(spec.shape) != 2:
        remedy = "use --format orbax"
    elif spec.shape[1] % group_size:
        remedy = f"{group_size} does not divide its rows of {spec.shape[1]}, so use --format orbax"
    else:
        keeping_codes = "keep its codes with --round-scales, " if only_scales else ""
        remedy = f"{keeping_codes}round it with --quantize {recipe}, or use --format orbax"
    return JaxqError(f"{format} cannot hold the values of tensor {name!r} ({kind_of(spec)}): {remedy}")


def warn_of_widening(format: str, widened: Sequence[str]) -> None:
    if widened:
        message = (
            f"{len(widened)} tensors keep their values only in a wider {format} type, such as {widened[0]}"
        )
        warnings.warn(message, JaxqWarning, stacklevel=3)
