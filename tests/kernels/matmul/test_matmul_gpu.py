"""What is particular to the two GPU matmuls. test_matmul.py and test_matmul_types.py check their numbers."""

import dataclasses
import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.kernels.backends import dispatch, hopper, mma
from jaxq.kernels.matmul import (
    gpu,
    gpu_mma,
    gpu_unpack,
    matmul_implementation,
    quantized_matmul,
    quantized_matmuls,
)
from jaxq.kernels.matmul.gpu_inputs import TokenOperand
from jaxq.kernels.matmul.gpu_kernel import HopperTiles
from jaxq.kernels.matmul.gpu_layout import PLANES, HopperLayout
from jaxq.kernels.weights.bits import pack_bits
from jaxq.kernels.weights.packed import Code, PackedWeight
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES
from tests.kernels.backends import sass
from tests.kernels.backends.gpu_harness import by_thread, compile_for, interpreted
from tests.kernels.quick import compiled_quickly
from tests.kernels.weights.weight_cases import random_weight

KERNELS = {"h100": gpu, "rtx4090": gpu_mma}
slow = partial(pytest.param, marks=pytest.mark.slow)


def arranged_shapes(name, rows, columns):
    return jax.eval_shape(HopperLayout().arrange, WEIGHT_TYPES[name].describe((rows, columns)))


def normal(tokens, columns):
    return np.random.default_rng(1).normal(size=(tokens, columns)).astype(jnp.bfloat16)


def error(product, x, dense):
    expected = x.astype(np.float64) @ dense.T
    return np.linalg.norm(np.asarray(product, np.float64) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "columns", "changes"),
    [("affine3", 576, {}), ("affine7", 37, {"group_size": None}), ("q5_k", 512, {})],
)
def test_layout_keeps_every_bit(name, columns, changes):
    (weight, _), rows = random_weight(name, (70, columns), **changes), np.array([69, 0, 8, 23, 64, 8])

    @jax.jit
    def there_and_back(weight):
        arranged = weight.with_layout(HopperLayout())
        return arranged.neutral(), arranged.take(rows), weight.take(rows)

    with compiled_quickly():
        restored, taken, expected = there_and_back(weight)
    jax.tree.map(np.testing.assert_array_equal, restored, weight)
    jax.tree.map(np.testing.assert_array_equal, taken, expected)


@pytest.mark.parametrize(
    ("name", "rows", "columns"), [("q1_0", 151_669, 4096), ("q8_0", 960, 576), ("q2_k", 64, 256)]
)
def test_layout_is_no_larger_than_the_neutral_one(name, rows, columns):
    assert (
        arranged_shapes(name, rows, columns).nbytes
        < 1.001 * WEIGHT_TYPES[name].describe((rows, columns)).nbytes
    )


@pytest.mark.parametrize("dtype", [jnp.uint16, jnp.int8])
def test_the_interpreter_reads_words_as_the_registers_hold_them(dtype):
    """On the chip `as_operand` only renames registers. The interpreter has none, and runs other code."""
    planes = np.random.default_rng(0).integers(0, 2**32, (3, 256), np.uint32)
    with interpreted():
        operand = np.asarray(gpu_unpack.as_operand(planes, dtype))
    registers = by_thread(operand, hopper.operand_layout(dtype)).view(np.uint32)
    np.testing.assert_array_equal(registers, by_thread(planes, PLANES))


@pytest.mark.parametrize("dtype", [jnp.dtype(jnp.float16), jnp.dtype(jnp.int8)])
def test_the_interpreter_reads_mmas_operands_as_the_registers_hold_them(dtype):
    bits = np.random.default_rng(0).integers(0, 64, (64, mma.FRAGMENT_BYTES), np.uint8).view(dtype)
    left = by_thread(bits, plgpu.Layout.MMA_LHS(dtype))
    np.testing.assert_array_equal(left, by_thread(bits, hopper.operand_layout(dtype)))

    x = bits[:24]
    [fragments] = np.asarray(mma.in_fragments(x))
    with interpreted():
        np.testing.assert_array_equal(mma.right_operand(fragments, dtype), x.T)
    loaded = by_thread(fragments, mma.FRAGMENTS).reshape(32, 3, 4)
    renamed = np.stack([loaded[:, tile, word] for tile, word in mma.register_order(3)], axis=1)
    np.testing.assert_array_equal(renamed, by_thread(x.T, plgpu.Layout.MMA_RHS(dtype)).view(np.uint32))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("chip", "name", "tokens", "rows", "columns", "reaches"),
    [
        ("h100", "affine3", 3, 70, 1344, lambda tiles: tiles.splits > 1),
        ("h100", "affine4", 40, 64, 896, lambda tiles: tiles.consumers == 1 and tiles.steps > tiles.slots),
        ("h100", "q1_0", 300, 130, 896, lambda tiles: tiles.consumers > 1 and tiles.steps > tiles.slots),
        ("rtx4090", "affine3", 3, 70, 1344, lambda tiles: tiles.splits * tiles.steps * tiles.columns > 1408),
        ("rtx4090", "q4_0", 70, 130, 160, lambda tiles: tiles.row_tiles == 2 and tiles.tokens == 40),
    ],
    ids=["split", "refills itself", "refilled by a producer", "split past the end", "an odd pair of tiles"],
)
def test_pipelines(chip, name, tokens, rows, columns, reaches):
    (weight, dense), x, kernel = random_weight(name, (rows, columns)), normal(tokens, columns), KERNELS[chip]
    with interpreted(chip), mock.patch.object(kernel, "multiply", wraps=kernel.multiply) as launch:
        product = jax.device_get(quantized_matmul(x, weight, implementation="gpu"))
    [tiles] = [each for each in launch.call_args.args if isinstance(each, HopperTiles | gpu_mma.MmaTiles)]
    assert reaches(tiles) and error(product, x, dense) < 5e-3


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("chip", "names", "tokens", "columns", "activations", "launches"),
    [
        ("h100", ("q1_0", "q1_0", "q1_0"), 1, 1024, None, 1),
        ("h100", ("int8", "int8", "int8"), 3, 128, "int8", 1),
        ("rtx4090", ("int8", "int8", "int8"), 3, 100, "int8", 1),
        slow("rtx4090", ("affine4", "affine4", "q8_0"), 20, 128, None, 2),
        slow("h100", ("affine4", "affine4", "affine4"), 65, 128, None, 3),
    ],
)
def test_weights_that_are_alike_share_a_launch_for_a_few_tokens(
    chip, names, tokens, columns, activations, launches
):
    pairs = [random_weight(n, (rows, columns), seed=rows) for n, rows in zip(names, (70, 64, 9), strict=True)]
    x, kernel = normal(tokens, columns), KERNELS[chip]
    with interpreted(chip), mock.patch.object(kernel, "multiply", wraps=kernel.multiply) as launch:
        products = jax.device_get(quantized_matmuls(x, [weight for weight, _ in pairs], activations, "gpu"))
    assert launch.call_count == launches
    for product, (_, dense) in zip(products, pairs, strict=True):
        assert error(product, x, dense) < 0.015


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("chip", "name", "tokens"), [("h100", "q1_0", 1), slow("rtx4090", "q1_0", 1), slow("h100", "int8", 64)]
)
def test_bonsai_8bs_q_k_and_v_compile_to_one_kernel(chip, name, tokens):
    weights = [arranged_shapes(name, rows, 4096) for rows in (4096, 1024, 1024)]
    compiled = compile_for(chip, quantized_matmuls, jax.ShapeDtypeStruct((tokens, 4096), "bfloat16"), weights)
    compiled.assert_clean()
    assert compiled.executable.as_text().count('custom_call_target="mosaic_gpu') == 1
    assert compiled.temporary_bytes < sum(weight.nbytes for weight in weights) * 0.6


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("chip", "kind", "activations"),
    [
        ("h100", "float8_e4m3fn", "fp8"),
        ("h100", "float8_e4m3fnuz", None),
        slow("rtx4090", "float8_e5m2", None),
        slow("rtx4090", "float8_e4m3fn", "fp8"),
        slow("a100", "float8_e4m3fn", "fp8"),
    ],
)
def test_every_fp8_code_is_read_exactly(chip, kind, activations):
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    codes[~np.isfinite(codes.view(jnp.dtype(kind)))] = 0
    scales = np.full((8, 1), 0.25, np.float32)
    weight = PackedWeight(
        codes=pack_bits(codes, 8), scales=scales, shape=(8, 32), code=Code(kind, 8), group_size=32
    )
    with interpreted(chip):
        product = np.asarray(
            quantized_matmul(np.eye(32, dtype=jnp.bfloat16), weight, activations, "gpu"), np.float32
        )
    np.testing.assert_array_equal(product.T, codes.view(jnp.dtype(kind)).astype(np.float32) * scales)


@pytest.mark.parametrize(("rows", "columns"), [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)])
def test_decoding_occupies_every_multiprocessor(rows, columns):
    weight, x = arranged_shapes("q1_0", rows, columns), jax.ShapeDtypeStruct((1, columns), jnp.bfloat16)
    with dispatch.assume_device("h100"):
        assert gpu.choose_tiles(x, [weight], exact=False).splits * len(weight.codes) >= 2 * 132
    with dispatch.assume_device("rtx5090"):
        tiles = gpu_mma.choose_tiles(TokenOperand(x, x.dtype), weight, len(weight.codes), 8, may_pair=False)
        assert tiles.splits * len(weight.codes) >= 2 * 170


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(("name", "columns"), [("q1_0", 1024), ("affine2", 512)])
def test_a_wide_step_is_multiplied_in_parts(name, columns, monkeypatch):
    """Three steps refill two slots, and the last is partly past the end."""
    monkeypatch.setattr(gpu.gpu_inputs, "steps_of_a_split", lambda *_: 3 * columns // 256)
    monkeypatch.setattr(gpu, "_MOST_SLOTS", 2)
    (weight, dense), x = random_weight(name, (20, 3 * columns - 384)), normal(2, 3 * columns - 384)
    with interpreted(), mock.patch.object(gpu, "multiply", wraps=gpu.multiply) as launch:
        product = jax.device_get(quantized_matmul(x, weight, implementation="gpu"))
    assert launch.call_args.args[3].columns == columns and error(product, x, dense) < 5e-3


@pytest.mark.slow
@pytest.mark.heavy
def test_hoppers_one_bit_loop_is_short_and_leaves_room_for_four_blocks():
    x, weight = jax.ShapeDtypeStruct((1, 4096), "bfloat16"), arranged_shapes("q1_0", 151_669, 4096)
    compiled = compile_for("h100", quantized_matmul, x, weight)
    assert sass.instructions_for(16384, compiled.ptx) <= 220
    assert int(re.search(r"Used (\d+) registers", compiled.ptxas)[1]) <= 128


def test_other_groups_are_refused_by_name():
    weight = dataclasses.replace(WEIGHT_TYPES["affine4"], group_size=96).describe((4, 192))
    with pytest.raises(NotImplementedError, match="power of two from 8, not 96"):
        matmul_implementation(weight, implementation="gpu")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("chip", "name", "tokens", "rows", "columns", "activations", "dtype", "types"),
    [
        ("h100", "q1_0", 4096, 24576, 4096, None, "bfloat16", "f32.bf16.bf16"),
        slow("h100", "int8", 4096, 12288, 4096, "int8", "bfloat16", "s32.s8.s8"),
        ("h100", "fp8", 40, 12288, 4096, "fp8", "bfloat16", "f32.e4m3.e4m3"),
        ("a100", "q1_0", 4096, 24576, 4096, None, "bfloat16", "f32.bf16.bf16"),
        slow("rtx4090", "fp8", 40, 12288, 4096, "fp8", "bfloat16", "f32.e4m3.e4m3"),
        *(
            slow(chip, *case)
            for chip in ("h100", "a100", "rtx4090", "rtx5090")
            for case in [
                ("q1_0", 16, 4096, 12288, None, "bfloat16", "f32.bf16.bf16"),
                ("q1_0", 1, 151_669, 4096, None, "bfloat16", "f32.bf16.bf16"),
                ("q5_k", 256, 151_669, 4096, None, "bfloat16", "f32.bf16.bf16"),
                ("q8_0", 64, 12288, 4096, "float", "bfloat16", "f32.bf16.bf16"),
                ("q6_k", 20, 12288, 4096, "float", "float32", "f32.bf16.bf16"),
                ("int8", 512, 12288, 4096, "int8", "bfloat16", "s32.s8.s8"),
            ]
        ),
    ],
)
def test_compiles_at_bonsai_8b_shapes(chip, name, tokens, rows, columns, activations, dtype, types):
    x, weight = jax.ShapeDtypeStruct((tokens, columns), dtype), arranged_shapes(name, rows, columns)
    compiled = compile_for(chip, partial(quantized_matmul, activations=activations), x, weight)
    compiled.assert_clean()
    assert compiled.wgmma_types | compiled.mma_types == {types}
    # The mma kernel reads a reordered copy of x.
    x_bytes = 0 if chip == "h100" else x.size * x.dtype.itemsize
    # An unpacked weight takes at least a byte a value. Decoding has no room even for a packed copy.
    assert compiled.temporary_bytes - x_bytes < (weight.nbytes / 2 if tokens <= 16 else rows * columns / 2)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["q1_0", *map(slow, ("q4_k", "affine3", "iq4_xs", "gptq4"))])
def test_xla_compiles_one_token_without_writing_the_matrix_out(name):
    weight, x = WEIGHT_TYPES[name].describe((12288, 4096)), jax.ShapeDtypeStruct((1, 4096), "bfloat16")
    compiled = compile_for("rtx4090", partial(quantized_matmul, implementation="xla"), x, weight)
    assert compiled.temporary_bytes < weight.nbytes / 2
