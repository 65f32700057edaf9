"""The fused matmul on the CPU and as XLA, against NumPy in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxq.kernels.backends import dispatch
from jaxq.kernels.fused_matmul import cpu, fused_matmuls
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.matmul import arrange
from jaxq.kernels.matmul.cpu import instruction_sets
from jaxq.kernels.norm import Norm
from tests.kernels.quick import compiled_quickly
from tests.kernels.weights.weight_cases import random_weight

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


@pytest.fixture(autouse=True, scope="module")
def quickly():
    with compiled_quickly():
        yield


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def exact(x, matrices, fusion):
    x = np.float64(x)
    if norm := fusion.norm:
        x = (
            x
            / np.sqrt((x**2).mean(-1, keepdims=True) + norm.epsilon)
            * (norm.offset + np.float64(norm.weight))
        )
    sums = [
        x @ m.T + (0 if a is None else np.float64(a)) for m, a in zip(matrices, fusion.addends, strict=True)
    ]
    return [ACTIVATIONS[fusion.gating](sums[0]) * sums[1]] if fusion.gating else sums


def worst_error(got, expected):
    assert [y.shape for y in got] == [y.shape for y in expected]
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, expected, strict=True))


def case(kind, tokens):
    """Rows that fill no tile, and each type of gain and addend. The epsilon is large enough to matter."""
    names, shapes, fusion = {
        "qkv": (
            ["q4_k", "q4_k", "q6_k"],
            [(70, 256), (19, 256), (19, 256)],
            Fusion(
                (normal(1, 70, dtype=np.float16), None, normal(2, tokens, 19)),
                Norm(normal(3, 256, dtype=ml_dtypes.bfloat16), 0.5, 1.0),
            ),
        ),
        "silu": (
            ["q1_0"] * 2,
            [(1100, 384)] * 2,
            Fusion((None, normal(1, tokens, 1100)), Norm(normal(3, 384), 1e-6), "silu"),
        ),
        "gelu": (
            ["int8"] * 2,
            [(337, 100)] * 2,
            Fusion((normal(1, 337), None), Norm(normal(3, 100, dtype=np.float16), 1e-6), "gelu"),
        ),
        "residual": (["q4_0"], [(300, 224)], Fusion((normal(1, tokens, 300),))),
    }[kind]
    pairs = [
        random_weight(name, shape, seed) for seed, (name, shape) in enumerate(zip(names, shapes, strict=True))
    ]
    return 3 * normal(0, tokens, shapes[0][1]), *map(list, zip(*pairs, strict=True)), fusion


KINDS = ("qkv", "silu", "gelu", "residual")


@pytest.mark.parametrize("kind", KINDS)
def test_every_instruction_set_is_exact_in_floats_and_close_in_int8(kind):
    x, weights, matrices, fusion = case(kind, 70)
    weights, expected = [arrange(weight) for weight in weights], exact(x, matrices, fusion)
    for name in instruction_sets():
        assert worst_error(cpu.matmuls(x, weights, fusion, "float", name), expected) < 1e-5
        assert worst_error(cpu.matmuls(x, weights, fusion, None, name), expected) < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_has_the_same_bits_in_any_batch(kind):
    x, weights, _, fusion = case(kind, 70)
    weights = [arrange(weight) for weight in weights]
    together = fused_matmuls(x, weights, fusion, implementation="cpu")
    for own in (slice(69, 70), slice(3, 8)):
        part = jax.tree.map(lambda array, own=own: array[own] if array.ndim == 2 else array, fusion)
        for alone, whole in zip(fused_matmuls(x[own], weights, part, None, "cpu"), together, strict=True):
            np.testing.assert_array_equal(alone, whole[own])


@pytest.mark.parametrize("kind", ["qkv", "gelu"])
def test_the_reference(kind):
    x, weights, matrices, fusion = case(kind, 3)
    got = jax.jit(partial(fused_matmuls, activations="float", implementation="xla"))(x, weights, fusion)
    assert worst_error(got, exact(x, matrices, fusion)) < 1e-5


def test_large_gates_do_not_overflow():
    x, weights, matrices, fusion = case("silu", 2)
    fusion = Fusion((300 * normal(4, 1100), None), fusion.norm, "silu")
    with np.errstate(over="ignore"):
        assert (
            worst_error(fused_matmuls(x, weights, fusion, "float", "cpu"), exact(x, matrices, fusion)) < 1e-5
        )


def test_a_gate_of_another_type_than_its_partner_takes_the_unfused_kernel():
    weights, matrices = zip(*(random_weight(name, (20, 256)) for name in ("q4_k", "q6_k")), strict=True)
    x, fusion = normal(0, 2, 256), Fusion((None, None), gating="silu")
    with dispatch.recording() as chosen:
        got = jax.jit(partial(fused_matmuls, activations="float"))(x, weights, fusion)
    assert chosen == {"fused_matmul": {"xla"}, "matmul": {"cpu"}}
    assert worst_error(got, exact(x, matrices, fusion)) < 1e-5


def test_gradients_are_those_of_the_dense_form():
    x, weights, matrices, fusion = case("gelu", 3)

    def dense(x, fusion):
        return fusion.epilogue([fusion.prologue(x) @ np.float32(matrix).T for matrix in matrices])

    def gradients(function):
        return jax.tree.leaves(
            jax.jit(jax.grad(lambda *a: jnp.sin(function(*a)[0]).sum(), (0, 1)))(x, fusion)
        )

    got = gradients(lambda x, fusion: fused_matmuls(x, weights, fusion, "float", "cpu"))
    assert worst_error([np.float64(each) for each in got], gradients(dense)) < 1e-3  # The gain is float16.


def test_an_addend_of_another_shape_is_refused():
    x, weights, _, _ = case("residual", 3)
    with pytest.raises(ValueError, match=r"an addend is \[2, 300\]"):
        fused_matmuls(x, weights, Fusion((normal(0, 2, 300),)))
