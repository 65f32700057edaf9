"""The CPU kernel on every instruction set that this machine has, against NumPy in float64."""

import dataclasses
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxq.kernels import native
from jaxq.kernels.matmul import cpu, matmul_implementation, quantized_matmul
from jaxq.kernels.packed import Code, PackedWeight


class Case(NamedTuple):
    kind: str
    bits: int
    group_size: int
    columns: int
    dtype: str = "float16"
    two_levels: bool = False
    rows: int = 83

    def __str__(self):
        return "-".join(map(str, self))


SIGNS = Case("sign", 1, 128, 384)
Q4_0 = Case("centered", 4, 32, 160)
INT8 = Case("centered", 8, 101, 101, "float32")
CASES = [
    SIGNS,
    Case("sign", 1, 64, 192, "float32"),
    Case("sign", 1, 203, 203, "bfloat16"),
    Case("sign", 1, 16, 80),
    Case("unsigned", 1, 32, 96, "bfloat16"),
    Case("unsigned", 1, 256, 512),
    Case("unsigned", 2, 64, 192, "bfloat16"),
    Case("unsigned", 2, 16, 512, two_levels=True),
    Case("unsigned", 3, 128, 256, "float32"),
    Case("centered", 3, 16, 512, two_levels=True),
    Q4_0,
    Case("unsigned", 4, 48, 144),
    Case("unsigned", 5, 32, 512, two_levels=True),
    Case("centered", 5, 37, 37, "float32"),
    Case("centered", 6, 16, 512, two_levels=True),
    Case("unsigned", 6, 64, 128),
    Case("centered", 7, 32, 96),
    Case("unsigned", 8, 16, 48, "bfloat16"),
    Case("centered", 8, 32, 160),
    INT8,
]
# One for each kernel and kind of tile.
EXAMPLES = [SIGNS, Q4_0, INT8]


def make_weight(case, seed=0):
    """A neutral weight and its float64 matrix, made without jaxq. Rows 0 and 1 have the extreme codes."""
    random = np.random.default_rng(seed)
    codes = random.integers(2**case.bits, size=(case.rows, case.columns), dtype=np.uint8)
    codes[0], codes[1] = 2**case.bits - 1, 0
    stream = np.unpackbits(codes[..., None], axis=-1, count=case.bits, bitorder="little").reshape(
        case.rows, -1
    )
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    leaves = {"codes": np.packbits(stream, axis=-1, bitorder="little").view("<u4")}

    def factors(name, size):
        """Stores them, and returns one for each weight. The smallest are subnormal in float16."""
        span = 256 if case.two_levels else case.group_size
        floats = random.normal(size=(case.rows, case.columns // span)) * size
        floats[2] *= 1e-3
        leaves[name] = floats.astype(jnp.dtype(case.dtype))
        values = leaves[name].astype(np.float64).repeat(span, axis=1)
        if case.two_levels:
            integers = random.integers(-128, 128, (case.rows, case.columns // case.group_size), np.int8)
            leaves[name], leaves[f"super_{name}"] = integers, leaves[name]
            values *= integers.repeat(case.group_size, axis=1)
        return values

    levels = {"sign": 2.0 * codes - 1, "centered": codes - 2.0 ** (case.bits - 1), "unsigned": codes}
    dense = levels[case.kind] * factors("scales", 0.01)
    if case.kind == "unsigned":
        dense += factors("biases", 0.005 * 2**case.bits)
    code = Code(case.kind, case.bits)
    return PackedWeight(**leaves, shape=dense.shape, code=code, group_size=case.group_size), dense


def make_tokens(count, columns):
    """Gaussian rows, but for one with outliers and two that drive the integer sums to their limits."""
    x = np.random.default_rng(1).normal(size=(count, columns)).astype(np.float32)
    x[1, 5::97] *= 300
    x[2], x[3] = 3, -1e-20
    return x


@jax.jit
def arranged(weight):
    return weight.with_layout(cpu.layout(weight))


@partial(jax.jit, static_argnums=2)
def products(x, weight, activations):
    return {name: cpu.matmul(x, weight, activations, name) for name in native.instruction_sets()}


def on_cpu(x, weight):
    return quantized_matmul(x, weight, implementation="cpu")


def assert_same(weight, expected):
    assert jax.tree.structure(weight) == jax.tree.structure(expected)
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), weight, expected)


def test_kernel_is_built():
    assert "portable" in native.instruction_sets()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_products(case):
    weight, dense = make_weight(case)
    weight, x = arranged(weight), make_tokens(37, case.columns)
    exact = x.astype(np.float64) @ dense.T
    for name, y in products(x, weight, "float").items():
        assert (abs(np.asarray(y) - exact) <= 1e-6 * (abs(x) @ abs(dense).T)).all(), name

    # Plain int8 in groups of 32 has errors that are uniform within a step.
    blocks = np.pad(abs(x).astype(np.float64), [(0, 0), (0, -case.columns % 32)]).reshape(len(x), -1, 32)
    steps = blocks.max(-1).repeat(32, axis=1)[:, : case.columns] / 127
    deviation = np.sqrt(steps**2 / 12 @ (dense**2).T + (1e-6 * abs(x) @ abs(dense).T) ** 2)
    for name, y in products(x, weight, "int8").items():
        errors = (np.asarray(y) - exact) / np.maximum(deviation, 1e-300)
        assert np.sqrt(np.mean(errors[4:] ** 2)) < 1.5, name
        assert abs(errors).max() < 8, name


@pytest.mark.parametrize("case", CASES, ids=str)
def test_layout_is_exact(case):
    weight, _ = make_weight(case)
    rows = np.array([82, 0, 17, 17, 63, 64, -1, -83, 500])
    restored, taken = jax.jit(lambda tiled: (tiled.neutral(), tiled.take(rows)))(arranged(weight))
    assert_same(restored, weight)
    expected = jax.tree.map(lambda leaf: leaf[np.minimum(rows, 82)], weight)
    assert_same(taken, dataclasses.replace(expected, shape=(len(rows), case.columns)))


@pytest.mark.parametrize(
    "case", [SIGNS._replace(rows=4000), INT8._replace(group_size=999, columns=999, rows=999)]
)
def test_layout_adds_little_memory(case):
    weight, _ = make_weight(case)
    assert jax.eval_shape(arranged, weight).nbytes < 1.04 * weight.nbytes


@pytest.mark.parametrize("activations", ["int8", "float"])
@pytest.mark.parametrize("case", EXAMPLES, ids=str)
def test_token_does_not_depend_on_its_batch(case, activations):
    """One token is too little work to share between threads here, and the batch is not."""
    weight, x = arranged(make_weight(case._replace(rows=300))[0]), make_tokens(70, case.columns)
    x[10, 7], x[11, -1], x[12, 40], x[13] = np.nan, np.inf, -np.inf, 0
    together = jax.device_get(products(x, weight, activations))
    for y in together.values():
        assert not np.isfinite(y[10:13]).any()
        assert np.isfinite(np.delete(y, [10, 11, 12], axis=0)).all()
        assert not y[13].any()
    for start, count in [(1, 1), (9, 1), (69, 1), (14, 7)]:
        for name, y in products(x[start : start + count], weight, activations).items():
            np.testing.assert_array_equal(y, together[name][start : start + count], err_msg=name)


def test_calls_at_the_same_time():
    weights = [arranged(make_weight(Q4_0._replace(rows=2000), seed)[0]) for seed in range(4)]
    x = make_tokens(9, Q4_0.columns)
    expected = [np.asarray(on_cpu(x, weight)) for weight in weights]
    independent = jax.jit(lambda x, weights: [on_cpu(x, weight) for weight in weights])
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: jax.device_get(independent(x, weights)), range(100)):
            np.testing.assert_array_equal(results, expected)


def test_vmap():
    weights = [make_weight(Q4_0, seed)[0] for seed in range(3)]
    stack = jax.vmap(arranged)(jax.tree.map(lambda *leaves: np.stack(leaves), *weights))
    x = make_tokens(10, Q4_0.columns).reshape(2, 5, -1)
    expected = np.stack([on_cpu(x, weight) for weight in weights])
    over_tokens, over_weights = partial(jax.vmap, in_axes=(0, None)), partial(jax.vmap, in_axes=(None, 0))
    np.testing.assert_array_equal(jax.jit(over_weights(over_tokens(on_cpu)))(x, stack), expected)
    np.testing.assert_array_equal(
        jax.jit(over_tokens(over_weights(on_cpu)))(x, stack), expected.swapaxes(0, 1)
    )


def test_shard_map():
    weight, x = arranged(make_weight(SIGNS)[0]), make_tokens(6, SIGNS.columns)
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(on_cpu, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    np.testing.assert_array_equal(jax.jit(sharded)(x, weight), on_cpu(x, weight))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_tokens_are_multiplied_in_float32(dtype):
    weight, x = arranged(make_weight(Q4_0)[0]), make_tokens(4, Q4_0.columns).astype(jnp.dtype(dtype))
    expected = np.asarray(on_cpu(x.astype(np.float32), weight)).astype(x.dtype)
    np.testing.assert_array_equal(on_cpu(x, weight), expected, strict=True)


def test_objections():
    weight, _ = make_weight(INT8)
    assert cpu.why_unsupported(weight, None) is None
    assert "fp8" in cpu.why_unsupported(weight, "fp8")
    assert "groups of 8" in cpu.why_unsupported(make_weight(Q4_0._replace(group_size=8))[0], None)
    assert "float8_e5m2" in cpu.ACCEPTS.why_not(make_weight(Q4_0._replace(dtype="float8_e5m2"))[0])


@pytest.mark.parametrize("name", ["codes", "scales", "biases", "super_scales", "super_biases"])
def test_short_buffer_is_refused(name):
    weight = jax.device_get(arranged(make_weight(Case("unsigned", 2, 16, 512, two_levels=True))[0]))
    short = dataclasses.replace(weight, **{name: getattr(weight, name)[1:]})
    with pytest.raises(jax.errors.JaxRuntimeError, match="codes" if name == "codes" else "scales or biases"):
        on_cpu(make_tokens(4, 512), short).block_until_ready()


def test_missing_library_warns_once_and_says_why(tmp_path, monkeypatch, request):
    weight, _ = make_weight(Q4_0)
    (tmp_path / "build-failure.txt").write_text("c++ could not be run")
    monkeypatch.setattr(native, "_FOLDER", tmp_path)
    native._library.cache_clear()
    request.addfinalizer(native._library.cache_clear)
    with pytest.warns(RuntimeWarning, match=r"slow XLA path.*c\+\+ could not be run"):
        assert matmul_implementation(weight) == "xla"
    with warnings.catch_warnings(action="error"), pytest.raises(NotImplementedError, match="not built"):
        matmul_implementation(weight, implementation="cpu")
