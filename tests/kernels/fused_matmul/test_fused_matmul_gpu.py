"""The fused matmul's GPU kernel: interpreted against NumPy in float64, and compiled for cards."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from jax.experimental.pallas import mosaic_gpu as plgpu

from benchmarks.compiled.launches import count_launches
from jaxq.kernels.backends import dispatch, hopper, warps
from jaxq.kernels.fused_matmul import fused_matmuls, gpu_kernel
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.matmul import matmul_implementation
from jaxq.kernels.matmul.gpu_layout import PLANES, HopperLayout
from jaxq.kernels.norm import Norm
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES
from tests.kernels.backends import sass
from tests.kernels.backends.gpu_harness import by_thread, compile_for, interpreted
from tests.kernels.fused_matmul.test_fused_matmul import exact, normal, worst_error
from tests.kernels.weights.weight_cases import random_weight

slow = partial(pytest.param, marks=pytest.mark.slow)
BFLOAT16_BOUND = 8e-3


def error(names, rows, tokens, columns, fusion, dtype=jnp.bfloat16, activations=None):
    pairs = (
        random_weight(name, (n, columns), seed)
        for seed, (name, n) in enumerate(zip(names, rows, strict=True))
    )
    weights, matrices = zip(*pairs, strict=True)
    # Each token has a size of its own, which only its own norm undoes.
    x = (normal(0, tokens, columns) * np.arange(1, tokens + 1)[:, None]).astype(dtype)
    with interpreted():
        got = jax.device_get(
            jax.jit(fused_matmuls, static_argnums=(3, 4))(x, weights, fusion, activations, "gpu")
        )
    assert {each.dtype for each in got} == {x.dtype}
    return worst_error([np.float64(each) for each in got], exact(x, matrices, fusion))


@pytest.mark.heavy
def test_a_norm_before_weights_of_different_types_each_with_its_own_addend():
    """The second step has columns for two of the four warps."""
    norm = Norm(normal(3, 768, dtype=jnp.bfloat16), 0.5, 1.0)
    fusion = Fusion((normal(1, 32, dtype=np.float16), normal(2, 3, 16)), norm)
    assert error(["q4_0", "q1_0"], [32, 16], 3, 768, fusion) < BFLOAT16_BOUND


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("names", "tokens", "columns", "gating", "dtype"),
    [
        (("int8", "int8"), 2, 200, "silu", "bfloat16"),
        (("q4_k", "q6_k"), 8, 1280, "gelu", "float16"),
        (("q1_0", "q1_0"), 1, 4096, "silu", "float32"),
    ],
)
def test_a_gate(names, tokens, columns, gating, dtype):
    fusion = Fusion((normal(1, 16), normal(2, tokens, 16)), Norm(normal(3, columns), 1e-6), gating)
    assert error(names, [16, 16], tokens, columns, fusion, jnp.dtype(dtype)) < BFLOAT16_BOUND


@pytest.mark.slow
@pytest.mark.heavy
def test_a_residual_after_several_tiles_and_wide_steps():
    fusion = Fusion((normal(1, 4, 96, dtype=jnp.bfloat16),))
    assert error(["q1_0"], [96], 4, 7680, fusion, activations="float") < BFLOAT16_BOUND


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_every_type_of_weight(name):
    with dispatch.assume_device("h100"):
        if matmul_implementation(WEIGHT_TYPES[name].describe((16, 768))) != "gpu":
            pytest.skip("the matmul has no GPU kernel for it either")
    assert error([name], [16], 1, 768, Fusion((normal(1, 16) / 100,))) < BFLOAT16_BOUND


@pytest.mark.parametrize("layout", [PLANES, hopper.PER_ROW, gpu_kernel.SLABS], ids=["codes", "scales", "x"])
def test_a_warps_quarter_lies_in_its_registers_as_the_whole_does(layout):
    """On the chip `by_warp` only renames registers. The interpreter has none, and joins the quarters."""
    whole = np.arange(3 * layout.to_mgpu().base_tile_shape[-1]).reshape(3, -1)
    quarters = [by_thread(each, warps.one_warps(layout)) for each in np.split(whole, warps.WARPS, axis=1)]
    np.testing.assert_array_equal(np.concatenate(quarters), by_thread(whole, layout))


def test_ldmatrix_leaves_a_right_operand_in_the_registers():
    """By PTX's definition, lane `i` gets pair `i % 4` of row `i // 4` of each matrix."""
    x = np.arange(8 * 64).reshape(8, 64)
    loaded = np.concatenate([matrix.reshape(32, 2) for matrix in np.split(x, 8, axis=1)], axis=1)
    np.testing.assert_array_equal(loaded, by_thread(x.T, plgpu.Layout.MMA_RHS(jnp.dtype(jnp.bfloat16))))


def shaped(*shape):
    return ShapeDtypeStruct(shape, jnp.bfloat16)


def bonsai(part, names, tokens):
    """The arguments of one of Bonsai-8B's projections."""
    norm = Norm(shaped(4096), 1e-6)
    rows, columns, fusion = {
        "qkv": ((4096, 1024, 1024), 4096, Fusion((None,) * 3, norm)),
        "gate": ((12288, 12288), 4096, Fusion((None,) * 2, norm, "silu")),
        "down": ((4096,), 12288, Fusion((shaped(tokens, 4096),))),
    }[part]
    weights = [WEIGHT_TYPES[name].describe((n, columns)) for name, n in zip(names.split(), rows, strict=True)]
    return shaped(tokens, columns), [jax.eval_shape(HopperLayout().arrange, each) for each in weights], fusion


@pytest.mark.parametrize(
    ("tokens", "rows", "activations", "reason"),
    [(9, 16, None, "up to 8 tokens, not 9"), (1, 24, None, r"of 16, not \[24\]"), (1, 16, "int8", "as int8")],
)
def test_other_calls_are_declined_by_name(tokens, rows, activations, reason):
    operands = shaped(tokens, 128), [WEIGHT_TYPES["int8"].describe((rows, 128))], Fusion((shaped(rows),))
    with dispatch.assume_device("h100"), pytest.raises(NotImplementedError, match=reason):
        jax.eval_shape(partial(fused_matmuls, activations=activations, implementation="gpu"), *operands)


@pytest.mark.heavy
@pytest.mark.parametrize(("part", "names"), [("gate", "q1_0 q1_0"), slow("down", "q1_0")])
def test_the_one_bit_loop_is_short(part, names):
    """At 205 instructions for 16,384 weights, an H100 would issue them as fast as its memory delivers."""
    compiled = compile_for("h100", fused_matmuls, *bonsai(part, names, 2))  # The engine's smallest step.
    compiled.assert_clean()
    assert count_launches(compiled.executable.as_text()).total() == 1
    assert sass.instructions_for(16384, compiled.ptx) <= 205


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("chip", "part", "names", "tokens"),
    [
        ("h100", "qkv", "q4_k q4_k q6_k", 1),
        ("h100", "gate", "q1_0 q1_0", 8),
        ("h100", "down", "q1_0", 8),
        ("h100", "down", "int8", 2),
        ("a100", "gate", "q2_k q2_k", 4),
        ("rtx4090", "gate", "iq4_xs iq4_xs", 1),
        ("rtx4090", "down", "q1_0", 8),
        ("rtx5090", "qkv", "affine4 affine4 affine4", 8),
    ],
)
def test_a_projection_compiles_to_one_launch_with_no_spill(chip, part, names, tokens):
    compiled = compile_for(chip, fused_matmuls, *bonsai(part, names, tokens))
    compiled.assert_clean()
    assert compiled.mma_types == {"f32.bf16.bf16"}
    assert count_launches(compiled.executable.as_text()).total() == 1
