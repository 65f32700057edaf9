"""What is particular to the Hopper matmul. test_matmul.py checks its numbers as it does every back end's."""

import dataclasses
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq.kernels import hopper
from jaxq.kernels.bits import pack_bits
from jaxq.kernels.matmul import gpu, gpu_unpack, matmul_implementation, quantized_matmul, quantized_matmuls
from jaxq.kernels.matmul.gpu_layout import HopperLayout
from jaxq.kernels.packed import Code, PackedWeight
from tests.kernels.gpu_harness import by_thread, compile_for_h100, interpreted

# The code, the group size, whether it has biases, and whether it has two levels of scale.
FORMATS = {
    "1bit": (Code("sign", 1), 128, False, False),
    "int3": (Code("unsigned", 3), 64, True, False),
    "int4": (Code("unsigned", 4), 64, True, False),
    "int7-row": (Code("unsigned", 7), None, True, False),
    "q2_k": (Code("unsigned", 2), 16, True, True),
    "q5_k": (Code("unsigned", 5), 32, True, True),
    "q6_k": (Code("centered", 6), 16, False, True),
    "q8_0": (Code("centered", 8), 32, False, False),
    "int8": (Code("centered", 8), None, False, False),
    "fp8": (Code("float8_e4m3fn", 8), None, False, False),
}


def random_weight(name, rows, columns, seed=0):
    code, group_size, has_biases, two_levels = FORMATS[name]
    group_size, rng = group_size or columns, np.random.default_rng(seed)

    def floats(size):
        return rng.normal(0, 0.01, (rows, columns // size)).astype(np.float16)

    def per_group():
        return (
            rng.integers(-32, 32, (rows, columns // group_size), np.int8)
            if two_levels
            else floats(group_size)
        )

    return PackedWeight(
        codes=pack_bits(rng.integers(0, 2**code.bits, (rows, columns)), code.bits),
        scales=per_group(),
        biases=per_group() if has_biases else None,
        super_scales=floats(256) if two_levels else None,
        super_biases=floats(256) if two_levels and has_biases else None,
        shape=(rows, columns),
        code=code,
        group_size=group_size,
    )


def arranged_shapes(name, rows, columns):
    row = random_weight(name, 1, columns)
    leaves = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((rows, leaf.shape[1]), leaf.dtype), row)
    return jax.eval_shape(HopperLayout().arrange, dataclasses.replace(leaves, shape=(rows, columns)))


@pytest.mark.parametrize(("name", "columns"), [("1bit", 384), ("int3", 576), ("int7-row", 37), ("q5_k", 512)])
def test_layout_keeps_every_bit(name, columns):
    weight, rows = random_weight(name, 70, columns), np.array([69, 0, 8, 23, 64, 8])

    @jax.jit
    def there_and_back(weight):
        arranged = weight.with_layout(HopperLayout())
        return arranged.neutral(), arranged.take(rows)

    restored, taken = there_and_back(weight)
    jax.tree.map(np.testing.assert_array_equal, restored, weight)
    jax.tree.map(np.testing.assert_array_equal, taken, weight.take(rows))


@pytest.mark.parametrize(
    ("name", "rows", "columns"), [("1bit", 151_669, 4096), ("q8_0", 960, 576), ("q2_k", 64, 256)]
)
def test_layout_is_no_larger_than_the_neutral_one(name, rows, columns):
    assert arranged_shapes(name, rows, columns).nbytes < 1.001 * rows * random_weight(name, 1, columns).nbytes


@pytest.mark.parametrize("dtype", [jnp.uint16, jnp.int8])
def test_the_interpreter_reads_words_as_the_registers_hold_them(dtype):
    """On the chip `as_operand` only renames registers. The interpreter has none, and runs other code."""
    planes = np.random.default_rng(0).integers(0, 2**32, (3, 256), np.uint32)
    with interpreted():
        operand = np.asarray(gpu_unpack.as_operand(planes, dtype))
    registers = by_thread(operand, hopper.operand_layout(dtype)).view(np.uint32)
    np.testing.assert_array_equal(registers, by_thread(planes, gpu_unpack.PLANES))


@pytest.mark.parametrize(
    ("name", "tokens", "rows", "columns", "reaches"),
    [
        ("int3", 3, 70, 1344, lambda tiles: tiles.splits > 1),
        ("int4", 40, 64, 896, lambda tiles: tiles.consumers == 1 and tiles.steps > tiles.slots),
        ("1bit", 300, 130, 896, lambda tiles: tiles.consumers > 1 and tiles.steps > tiles.slots),
    ],
    ids=["split", "refills itself", "refilled by a producer"],
)
def test_pipelines(name, tokens, rows, columns, reaches):
    weight = random_weight(name, rows, columns)
    x = np.random.default_rng(1).normal(size=(tokens, columns)).astype(jnp.bfloat16)
    assert reaches(gpu.choose_tiles(x, [arranged_shapes(name, rows, columns)], exact=False))
    with interpreted():
        product = np.asarray(quantized_matmul(x, weight, implementation="gpu"), np.float64)
    expected = x.astype(np.float64) @ np.asarray(jax.jit(PackedWeight.unpack)(weight)).T
    assert np.linalg.norm(product - expected) < 5e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("names", "tokens", "columns", "activations", "launches"),
    [
        (("1bit", "1bit", "1bit"), 1, 1024, None, 1),
        (("int8", "int8", "int8"), 3, 128, "int8", 1),
        (("int4", "int4", "q8_0"), 20, 128, None, 2),
        (("int4", "int4", "int4"), 65, 128, None, 3),
    ],
)
def test_weights_that_are_alike_share_a_launch_for_a_few_tokens(
    names, tokens, columns, activations, launches
):
    weights = [random_weight(n, rows, columns, seed=rows) for n, rows in zip(names, (70, 64, 9), strict=True)]
    x = np.random.default_rng(1).normal(size=(tokens, columns)).astype(jnp.bfloat16)
    multiply = partial(quantized_matmuls, activations=activations, implementation="gpu")
    with interpreted(), mock.patch.object(gpu, "multiply", wraps=gpu.multiply) as launch:
        products = jax.device_get(multiply(x, weights))
    assert launch.call_count == launches
    for product, weight in zip(products, weights, strict=True):
        expected = x.astype(np.float64) @ np.asarray(jax.jit(PackedWeight.unpack)(weight)).T
        assert np.linalg.norm(product.astype(np.float64) - expected) < 0.015 * np.linalg.norm(expected)


@pytest.mark.parametrize(("name", "tokens"), [("1bit", 1), ("int8", 64)])
def test_bonsai_8bs_q_k_and_v_compile_to_one_kernel(name, tokens):
    weights = [arranged_shapes(name, rows, 4096) for rows in (4096, 1024, 1024)]
    compiled = compile_for_h100(quantized_matmuls, jax.ShapeDtypeStruct((tokens, 4096), "bfloat16"), weights)
    compiled.assert_clean()
    assert compiled.executable.as_text().count('custom_call_target="mosaic_gpu') == 1
    assert compiled.temporary_bytes < sum(weight.nbytes for weight in weights) / 2


@pytest.mark.parametrize(
    ("kind", "activations"), [("float8_e4m3fn", "fp8"), ("float8_e4m3fn", None), ("float8_e4m3fnuz", None)]
)
def test_every_fp8_code_is_read_exactly(kind, activations):
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    codes[np.isnan(codes.view(jnp.dtype(kind)))] = 0
    scales = np.full((8, 1), 0.25, np.float32)
    weight = PackedWeight(
        codes=pack_bits(codes, 8), scales=scales, shape=(8, 32), code=Code(kind, 8), group_size=32
    )
    with interpreted():
        product = np.asarray(
            quantized_matmul(np.eye(32, dtype=jnp.bfloat16), weight, activations, "gpu"), np.float32
        )
    np.testing.assert_array_equal(product.T, codes.view(jnp.dtype(kind)).astype(np.float32) * scales)


@pytest.mark.parametrize(("rows", "columns"), [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)])
def test_decoding_occupies_every_multiprocessor(rows, columns):
    weight = arranged_shapes("1bit", rows, columns)
    tiles = gpu.choose_tiles(jax.ShapeDtypeStruct((1, columns), jnp.bfloat16), [weight], exact=False)
    assert tiles.splits * len(weight.codes) >= 2 * hopper.MULTIPROCESSORS


def test_other_groups_are_refused_by_name():
    weight = dataclasses.replace(random_weight("int4", 4, 192), group_size=96)
    with pytest.raises(NotImplementedError, match="power of two from 8, not 96"):
        matmul_implementation(weight, implementation="gpu")


@pytest.mark.parametrize(
    ("name", "tokens", "rows", "columns", "activations", "dtype", "types"),
    [
        ("1bit", 1, 6144, 4096, None, "bfloat16", "f32.bf16.bf16"),
        ("1bit", 16, 4096, 12288, None, "bfloat16", "f32.bf16.bf16"),
        ("1bit", 1, 151_669, 4096, None, "bfloat16", "f32.bf16.bf16"),
        ("1bit", 4096, 24576, 4096, None, "bfloat16", "f32.bf16.bf16"),
        ("int4", 1, 12288, 4096, None, "bfloat16", "f32.bf16.bf16"),
        ("q5_k", 256, 151_669, 4096, None, "bfloat16", "f32.bf16.bf16"),
        ("q8_0", 64, 12288, 4096, "float", "bfloat16", "f32.bf16.bf16"),
        ("q6_k", 20, 12288, 4096, "float", "float32", "f32.bf16.bf16"),
        ("int8", 4096, 12288, 4096, "int8", "bfloat16", "s32.s8.s8"),
        ("fp8", 40, 12288, 4096, "fp8", "bfloat16", "f32.e4m3.e4m3"),
        ("fp8", 1, 12288, 4096, None, "bfloat16", "f32.bf16.bf16"),
    ],
)
def test_compiles_at_bonsai_8b_shapes(name, tokens, rows, columns, activations, dtype, types):
    x, weight = jax.ShapeDtypeStruct((tokens, columns), dtype), arranged_shapes(name, rows, columns)
    compiled = compile_for_h100(partial(quantized_matmul, activations=activations), x, weight)
    compiled.assert_clean()
    assert compiled.wgmma_types == {types}
    # An unpacked weight takes at least a byte a value. Decoding has no room even for a packed copy.
    assert compiled.temporary_bytes < (weight.nbytes / 2 if tokens <= 16 else rows * columns / 2)
