"""The conformance suite of `quantized_matmul`: every back end, against NumPy in float64."""

import contextlib
import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxq.kernels import dispatch, matmul_implementation, pack, quantized_matmul
from jaxq.kernels.bits import word_count
from jaxq.kernels.matmul import arrange, reference
from jaxq.kernels.packed import Code, PackedWeight
from jaxq.kernels.split import Split, divide
from tests.kernels import gpu_harness, tpu_harness

# The code, the group size (None: a row), the shape, the type of the scales, and whether they have two levels.
WEIGHTS = {
    "signs": (Code("sign", 1), 128, (131, 384), np.float16, False),
    "affine1": (Code("unsigned", 1), 32, (5, 96), np.float32, False),
    "affine2": (Code("unsigned", 2), 128, (67, 256), np.float16, False),
    "affine3": (Code("unsigned", 3), 64, (33, 576), ml_dtypes.bfloat16, False),
    "affine4": (Code("unsigned", 4), 64, (129, 192), ml_dtypes.bfloat16, False),
    "affine5": (Code("unsigned", 5), 32, (1, 160), np.float16, False),
    "affine6": (Code("unsigned", 6), 32, (9, 96), np.float32, False),
    "affine7": (Code("unsigned", 7), 64, (9, 64), np.float32, False),
    "affine8": (Code("unsigned", 8), 32, (70, 96), np.float32, False),
    "q4_0": (Code("centered", 4), 32, (65, 224), np.float16, False),
    "int8": (Code("centered", 8), None, (37, 100), np.float32, False),
    "q4_k": (Code("unsigned", 4), 32, (19, 512), np.float16, True),
    "q6_k": (Code("centered", 6), 16, (19, 256), np.float16, True),
}
INTERPRETERS = {"tpu": tpu_harness.interpreted, "gpu": gpu_harness.interpreted}
# The interpreters are slow, and a kernel's forms share their unpacking: these take only one.
ONE_FORM = {"affine1": [67], "affine2": [3], "affine3": [3], "affine5": [67], "affine6": [3], "affine7": [67]}


@pytest.fixture(params=["xla", "cpu", "tpu", "gpu"])
def implementation(request):
    with INTERPRETERS.get(request.param, contextlib.nullcontext)():
        yield request.param


def random_weight(name, shape=None):
    """A weight with scales as small as real ones, and its values worked out without jaxq."""
    code, group_size, usual_shape, dtype, two_levels = WEIGHTS[name]
    rows, columns = shape or usual_shape
    rng, group_size = np.random.default_rng(0), group_size or columns
    codes = rng.integers(0, 2**code.bits, (rows, columns), np.uint8)
    half = 2.0 ** (code.bits - 1)
    levels = {"sign": 2.0 * codes - 1, "centered": codes - half, "unsigned": 1.0 * codes}[code.kind]
    arrays, spread = {}, {}
    for field, size in {"scales": 0.02 / half, "biases": 0.02}.items():
        if field == "biases" and code.kind != "unsigned":
            spread[field] = 0
        elif two_levels:
            arrays[field] = rng.integers(1, 64, (rows, columns // group_size), np.int8)
            supers = (rng.normal(size=(rows, columns // 256)) * size / 32).astype(dtype)
            arrays[f"super_{field}"] = supers
            spread[field] = arrays[field].repeat(group_size, 1) * supers.astype(float).repeat(256, 1)
        else:
            arrays[field] = (rng.normal(size=(rows, columns // group_size)) * size).astype(dtype)
            spread[field] = arrays[field].astype(float).repeat(group_size, 1)
    stream = np.unpackbits(codes[..., None], axis=-1, count=code.bits, bitorder="little").reshape(rows, -1)
    stream = np.pad(stream, [(0, 0), (0, 32 * word_count(columns, code.bits) - stream.shape[1])])
    words = np.packbits(stream, axis=-1, bitorder="little").view(np.uint32)
    weight = PackedWeight(codes=words, shape=(rows, columns), code=code, group_size=group_size, **arrays)
    return weight, levels * spread["scales"] + spread["biases"]


def normal(shape, dtype=np.float32):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def worst_row_error(got, expected):
    errors = np.linalg.norm(np.asarray(got, float) - expected, axis=-1)
    return (errors / np.linalg.norm(expected, axis=-1)).max()


def error(got, expected):
    return worst_row_error(np.ravel(got), np.ravel(expected))


@pytest.mark.parametrize("name", WEIGHTS)
def test_decoding_and_prefill_agree_with_numpy(name, implementation):
    weight, dense = random_weight(name)
    arranged = arrange(weight, implementation=implementation)
    for tokens in ONE_FORM.get(name, (3, 67)) if implementation in INTERPRETERS else (3, 67):
        x = normal((tokens, dense.shape[1]), ml_dtypes.bfloat16)
        y = quantized_matmul(x, arranged, implementation=implementation)
        assert (y.shape, y.dtype) == ((tokens, len(dense)), x.dtype)
        assert error(y, x.astype(float) @ dense.T) < 1e-2


@pytest.mark.parametrize("name", ["signs", "affine3", "int8", "q4_k"])
def test_a_layout_loses_nothing(name, implementation):
    weight, dense = random_weight(name)
    arranged, rows = arrange(weight, implementation=implementation), np.array([len(dense) - 1, 0, 7, 7])
    restored, taken = jax.jit(lambda w: (w.neutral(), w.take(rows).unpack()))(arranged)
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), jax.device_get(restored), weight)
    assert error(taken, dense[rows]) < 1e-6


@pytest.mark.parametrize("name", ["signs", "affine4"])
def test_float32_is_exact(name, implementation):
    weight, dense = random_weight(name)
    x = normal((2, 3, dense.shape[1]))
    assert worst_row_error(quantized_matmul(x, weight, "float", implementation), x @ dense.T) < 1e-5


@pytest.mark.parametrize("name", ["signs", "int8"])
def test_int8_activations(name, implementation):
    weight, dense = random_weight(name)
    x = normal((40, dense.shape[1])) * np.logspace(-4, 4, 40, dtype=np.float32)[:, None]
    assert 1e-4 < worst_row_error(quantized_matmul(x, weight, "int8", implementation), x @ dense.T) < 2e-2


def test_an_outlier_spoils_neither_other_channels_nor_other_tokens(implementation):
    weight, dense = random_weight("q4_0")
    # The outliers' group has no weight, so the answer rests on the small channels alone.
    weight.scales[:, 0], dense[:, :32] = 0, 0
    x = normal((4, dense.shape[1]), ml_dtypes.bfloat16)
    x[:2, 5], x[3] = 3000, 0
    y = quantized_matmul(x, weight, implementation=implementation)
    assert worst_row_error(y[:3], x[:3].astype(float) @ dense.T) < 1e-2
    assert not np.asarray(y[3], float).any()


def test_gradients_reach_the_input_the_scales_and_the_biases(implementation):
    weight, dense = random_weight("affine8")
    x, cotangent = normal((5, 96)), normal((5, 70))

    def loss(x, scales, biases):
        changed = arrange(
            dataclasses.replace(weight, scales=scales, biases=biases), implementation=implementation
        )
        return (quantized_matmul(x, changed, implementation=implementation) * cotangent).sum()

    gradients = jax.jit(jax.grad(loss, (0, 1, 2)))(x, weight.scales, weight.biases)
    by_weight, codes = (cotangent.T.astype(float) @ x).reshape(70, 3, 32), weight.codes.view(np.uint8)
    expected = cotangent @ dense, (by_weight * codes.reshape(70, 3, 32)).sum(-1), by_weight.sum(-1)
    assert max(map(error, gradients, expected)) < 1e-5


@pytest.mark.parametrize(("name", "dimension"), [("signs", "out"), ("affine3", "in"), ("int8", "in")])
def test_a_weight_split_over_two_devices(name, dimension, implementation):
    weight, dense = random_weight(name)
    mesh = Mesh(np.array(jax.devices()[:2]), ("tensor",))
    split = divide(
        jax.eval_shape(lambda: weight),
        lambda start, stop: weight.take(np.arange(start, stop)),
        Split(dimension, mesh, "tensor"),
    )
    x = normal((3, dense.shape[1]), ml_dtypes.bfloat16)
    multiply = partial(quantized_matmul, implementation=implementation)
    assert (
        error(jax.jit(lambda x, split: split.multiply(x, multiply))(x, split), x.astype(float) @ dense.T)
        < 1e-2
    )
    assert {shard.data.shape[0] for shard in split.parts.codes.addressable_shards} == {1}


@pytest.mark.parametrize("rule", ["fp8", "fp8-fnuz"])
def test_fp8_weights_take_the_reference_and_are_refused_by_a_named_kernel(rule):
    dense, x = normal((9, 100)), normal((3, 100))
    weight = pack(dense, 8, rule=rule)
    assert matmul_implementation(weight) == "xla"
    assert error(quantized_matmul(x, weight), x @ np.asarray(weight.unpack(), float).T) < 1e-6
    assert 1e-3 < error(quantized_matmul(x, weight, "fp8"), x @ dense.T) < 0.06
    with pytest.raises(NotImplementedError, match="implementation='cpu'"):
        quantized_matmul(x, weight, implementation="cpu")


def test_the_reference_unpacks_a_large_weight_in_blocks(monkeypatch):
    weight, dense = random_weight("signs")
    monkeypatch.setattr(reference, "_BLOCK_WEIGHTS", 10_000)
    x = normal((2, 384))
    assert error(jax.jit(partial(reference.matmul, activations=None))(x, weight), x @ dense.T) < 1e-6


def test_dispatch_follows_the_device_and_can_be_turned_off():
    weight, _ = random_weight("signs")
    assert matmul_implementation(weight) == "cpu"
    with dispatch.without_kernels(frozenset({"matmul"})):
        assert matmul_implementation(weight) == "xla"
        assert matmul_implementation(weight, implementation="cpu") == "cpu"


def test_no_tokens_give_no_rows():
    assert quantized_matmul(np.zeros((2, 0, 384), np.float32), random_weight("signs")[0]).shape == (2, 0, 131)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones((2, 100), np.float32), {}, "takes 384 inputs"),
        (np.ones((2, 384), np.int32), {}, "int32"),
        (np.ones((2, 384), np.float32), {"activations": "int4"}, "'int4'"),
        (np.ones((2, 384), np.float32), {"implementation": "metal"}, "'metal'"),
    ],
)
def test_bad_arguments_are_named(x, options, message):
    with pytest.raises(ValueError, match=message):
        quantized_matmul(jnp.asarray(x), random_weight("signs")[0], **options)
