"""Weights that the CPU keeps in their files' bits, against the `gguf` package's dequantization."""

import dataclasses
from functools import partial

import gguf
import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxq.formats.gguf.blocks import BLOCK_TYPES
from jaxq.kernels.backends import dispatch
from jaxq.kernels.grouped_matmul import grouped_matmul
from jaxq.kernels.matmul import arrange, arranged_bytes, cpu, quantized_matmul
from jaxq.kernels.matmul.cpu_layout import CpuLayout
from jaxq.kernels.weights.rows import take_rows
from jaxq.kernels.weights.split import Split, divide
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES
from jaxq.runtime.random_weights import random_packed
from tests.formats.samples import GRID_TYPES, Type, random_blocks
from tests.kernels.matmul.test_matmul_cpu import assert_same, make_tokens, products
from tests.kernels.quick import compiled_quickly

TYPES = [*GRID_TYPES, "TQ1_0", "Q2_K"]
COMPACT = [name for name, kind in WEIGHT_TYPES.items() if kind.compact]


@pytest.fixture(autouse=True, scope="module")
def quickly():
    with compiled_quickly():
        yield


def in_tiers(names, quick):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in names]


def from_file(name, rows, columns):
    kind, data = BLOCK_TYPES[Type[name]], random_blocks(name, rows, columns)
    return kind.decode(data.view(kind.dtype)), gguf.dequantize(data, Type[name])


@pytest.mark.parametrize("name", in_tiers(TYPES, quick=["IQ1_S", "IQ2_XS", "IQ3_S", "TQ1_0"]))
def test_products(name):
    """There are enough blocks to meet every vector of every grid, and the last tile is not full."""
    weight, dense = from_file(name, 403, 768)
    x = make_tokens(9, 768)

    @jax.jit
    def all_products(x, compact, plain):
        return [
            [products(x, weight, "float"), products(x, weight, None), products(x[5:6], weight, None)]
            for weight in (compact, plain.with_layout(CpuLayout(16)))
        ]

    compact = arrange(weight)
    assert compact.nbytes == arranged_bytes(weight) * 416 // 403
    (in_floats, rounded, alone), (_, widened, _) = jax.device_get(all_products(x, compact, weight))
    for build, y in in_floats.items():
        assert (abs(y - x.astype(np.float64) @ dense.T) <= 1e-6 * (abs(x) @ abs(dense).T)).all(), build
        np.testing.assert_array_equal(rounded[build], widened[build], err_msg=build)
        np.testing.assert_array_equal(alone[build][0], rounded[build][5], err_msg=build)


@pytest.mark.parametrize("name", in_tiers(TYPES, quick=["IQ2_XS", "TQ1_0"]))
def test_the_layout_is_exact(name):
    weight, rows = from_file(name, 403, 768)[0], np.array([402, 0, 17, 17, -1, 500])
    restored, taken = jax.jit(lambda w: (w.neutral(), w.take(rows)))(arrange(weight))
    assert_same(restored, weight)
    assert_same(taken, take_rows(weight, np.minimum(rows, 402)))


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPACT)
def test_random_weights_keep_their_promise(name):
    """PTQ1_0's rows of 384 and 640 end with four lines of codes as they are, and with none."""
    for columns in (384, 640) if name == "ptq1_0" else (512,):
        weight = random_packed(0, WEIGHT_TYPES[name].describe((20, columns)))
        assert_same(arrange(weight).neutral(), weight)
        x, dense = make_tokens(5, columns)[4:], np.asarray(weight.unpack())
        assert 0.5 < np.linalg.norm(dense, axis=1).mean() < 2
        np.testing.assert_allclose(quantized_matmul(x, weight, "float"), x @ dense.T, atol=1e-5)


@pytest.mark.parametrize("name", in_tiers(["Q2_K", "IQ3_XXS"], quick=["Q2_K"]))
def test_gradients_reach_the_input_and_the_upper_scales(name):
    weight, dense = from_file(name, 20, 512)
    weight = dataclasses.replace(weight, super_scales=weight.super_scales.astype(np.float32))
    x, cotangent = make_tokens(7, 512)[4:], make_tokens(7, 20)[4:]

    def loss(x, super_scales, compact):
        return (
            quantized_matmul(x, dataclasses.replace(compact, super_scales=super_scales)) * cotangent
        ).sum()

    compact = arrange(weight)
    by_x, by_scales = jax.jit(jax.grad(loss, (0, 1)))(x, compact.super_scales, compact)
    np.testing.assert_allclose(by_x, cotangent @ dense, atol=1e-5)
    kind = BLOCK_TYPES[Type[name]]
    ones = dataclasses.replace(weight, super_scales=np.ones((20, 2), np.float16))
    ones = dataclasses.replace(ones, super_biases=jax.tree.map(np.zeros_like, ones.super_biases))
    slopes = gguf.dequantize(kind.encode(ones).view(np.uint8), Type[name])
    expected = (cotangent.T @ x * slopes).reshape(20, 2, 256).sum(-1)
    np.testing.assert_allclose(by_scales.swapaxes(1, 2).reshape(-1, 2)[:20], expected, rtol=1e-4, atol=1e-2)


def test_experts_that_begin_inside_a_tile():
    weight, dense = from_file("Q2_K", 3 * 24, 256)
    x, chosen = make_tokens(8, 256)[4:, None], np.array([[2, 0], [1, 1], [0, 2], [1, 2]])
    y = grouped_matmul(x, arrange(weight), chosen, 3, "float", "cpu")
    expected = np.einsum("ti,tkoi->tko", x[:, 0], dense.reshape(3, 24, 256)[chosen])
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["IQ1_S", "TQ1_0", "Q2_K"])
def test_padding_on_a_mesh_adds_nothing(name):
    """Zeros are no ternary code, and no vector of a grid."""
    (weight, dense), x = from_file(name, 20, 768), make_tokens(7, 768)[4:]
    split = Split("in", Mesh(np.array(jax.devices()[:2]), ("tensor",)), "tensor")
    divided = divide(jax.eval_shape(lambda: weight), lambda a, b: take_rows(weight, slice(a, b)), split)

    @jax.jit
    def uses(divided):
        placed = dataclasses.replace(divided, parts=split.each_part(arrange, divided.parts))
        return placed.multiply(x, partial(quantized_matmul, activations="float")), placed.neutral()

    y, restored = uses(divided)
    np.testing.assert_allclose(y, x @ dense.T, atol=1e-5)
    assert_same(jax.device_get(restored), weight)


@pytest.mark.parametrize("chip", ["h100", "v5e"])
def test_an_accelerator_keeps_a_code_for_each_weight(chip):
    spec = WEIGHT_TYPES["iq2_xxs"].describe((128, 512))
    assert arranged_bytes(spec) == 128 * 2 * 66
    with dispatch.assume_device(chip):
        assert arranged_bytes(spec) == spec.nbytes


def test_a_form_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="no compact form 'iq2_xs'"):
        dataclasses.replace(WEIGHT_TYPES["iq2_xxs"].describe((16, 256)), compact="iq2_xs").check()
    compact = jax.device_get(arrange(from_file("Q2_K", 20, 512)[0]))
    short = dataclasses.replace(compact, biases=compact.biases[:, 1:])
    with pytest.raises(jax.errors.JaxRuntimeError, match="scales or biases"):
        cpu.matmul(make_tokens(4, 512), short, None).block_until_ready()
