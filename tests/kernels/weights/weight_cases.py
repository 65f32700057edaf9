"""A random weight of any registered type, with its values worked out in float64 without jaxq."""

import dataclasses
import functools

import ml_dtypes
import numpy as np

from jaxq.kernels.weights.rotation import Rotation
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES

# Types that differ only in the numbers of their tables, or not at all, run the same code.
DISTINCT_TYPES = list(
    {
        (kind.code.kind, kind.code.bits, dataclasses.replace(kind, code=None, compact=None)): name
        for name, kind in reversed(WEIGHT_TYPES.items())
    }.values()
)[::-1]


def random_weight(name, shape=None, seed=0, tiny_row=None, **changes):
    """`name` is a key of the registry, or a `WeightType`, whose fields `changes` replace.

    Scales are as small as real ones. Rows 0 and 1 have the largest and the smallest level throughout. Those
    of `tiny_row` are a thousandth of the others. Codes and scales take any value, so it is not compact.
    """
    kind = dataclasses.replace(WEIGHT_TYPES.get(name, name), compact=None, **changes)
    spec = kind.describe(shape or (19, 2 * max(kind.column_unit, 128)))
    rng, columns = np.random.default_rng(seed), spec.shape[1]
    table = _levels(kind.code)
    finite = np.flatnonzero(np.isfinite(table)).astype(np.uint8)
    codes = rng.choice(finite, spec.shape)
    codes[:1], codes[1:2] = finite[table[finite].argmax()], finite[table[finite].argmin()]
    arrays = {"codes": bit_stream(codes, kind.code.bits)}

    def stored(field, values):
        """Stores them, and returns one for each weight."""
        if tiny_row is not None and values.dtype == float:
            values[tiny_row] *= 1e-3
        arrays[field] = values.astype(getattr(spec, field).dtype)
        return arrays[field].astype(float).repeat(columns // values.shape[1], axis=1)

    def factors(field, size):
        shape = spec.scales.shape
        if spec.super_scales is None:
            return stored(field, rng.normal(size=shape) * size)
        if kind.scaling == "two-level":
            small, typical = stored(field, rng.integers(-128, 128, shape)), 64
        elif kind.scaling == "e8m0":
            small, typical = 2.0 ** (stored(field, rng.integers(118, 123, shape)) - 127), 2**-7
        else:
            as_bytes = stored(field, rng.integers(0, 0x7F, shape)).astype(np.uint8)
            small, typical = as_bytes.view(ml_dtypes.float8_e4m3fn).astype(float), 64
        return small * stored(f"super_{field}", rng.normal(size=spec.super_scales.shape) * size / typical)

    dense = table[codes]
    if spec.zeros is not None:
        dense -= stored("zeros", rng.integers(0, len(table), spec.zeros.shape))
    dense *= factors("scales", 0.02 / table[finite].std())
    if spec.biases is not None:
        dense += factors("biases", 0.02)
    return dataclasses.replace(spec, **arrays), dense


def transformed(weight, dense, permuted=True, block=32, kind="sylvester", signed=True):
    """The same stored matrix behind a random permutation and a rotation, either of which may be left out."""
    rng, columns = np.random.default_rng(2), weight.shape[1]
    if block:
        signs = rng.choice([-1, 1], columns) if signed else None
        weight = dataclasses.replace(weight, rotation=Rotation.of(block, signs, kind))
        dense = (dense.reshape(-1, block) @ _hadamard(block, kind)).reshape(dense.shape)
        dense = dense * signs if signed else dense
    if permuted:
        weight = dataclasses.replace(weight, order=rng.permutation(columns).astype(np.int32))
        dense = dense @ np.eye(columns)[weight.order]
    return weight, dense


def bit_stream(codes, bits):
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little").reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return np.packbits(stream, axis=-1, bitorder="little").view("<u4")


def _levels(code):
    codes = np.arange(2**code.bits)
    if code.table:
        return np.array(code.table)
    if code.kind.startswith("float8"):
        return codes.astype(np.uint8).view(getattr(ml_dtypes, code.kind)).astype(float)
    return {"sign": 2.0 * codes - 1, "centered": codes - len(codes) / 2, "unsigned": 1.0 * codes}[code.kind]


def _hadamard(block, kind):
    if kind == "regular":
        seed = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2
        return functools.reduce(np.kron, [seed] * (block.bit_length() // 2))
    indices = np.arange(block)
    return (-1.0) ** np.bitwise_count(indices[:, None] & indices) / block**0.5
