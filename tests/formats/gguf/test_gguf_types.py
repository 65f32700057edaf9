"""Each GGUF type against the `gguf` package, or against the published layout where no writer is public."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq
from jaxq.errors import JaxqWarning
from jaxq.formats import open_checkpoint, write_checkpoint
from jaxq.formats.gguf.blocks import BLOCK_TYPES as TYPES_BY_ID
from jaxq.formats.gguf.tensors import open_tensors
from jaxq.formats.summary import gguf_types
from jaxq.kernels.matmul import arranged_bytes
from tests.formats.samples import (
    BLOCK_TYPES,
    GRID_TYPES,
    NEWER_TYPES,
    QUANTIZED,
    Type,
    assert_refused,
    assert_same_values,
    dense,
    gguf_tensors,
    random_blocks,
    relative_error,
    write_gguf,
)

UP = "blk.0.ffn_up.weight"
Q2_0, F8_E4M3, PQ2_0, PTQ1_0 = 42, 43, 142, 143


def read_back(folder, data, kind, shape=(256, 256), **others):
    path = write_gguf(folder / "m.gguf", tensors={UP: (data, kind, shape), **others})
    return dense(open_tensors(path)[1][UP].read())


def ternary(block, highest):
    """Random digits `[rows, blocks, block]`, their scales' bytes, and the matrix that they stand for."""
    rng = np.random.default_rng(block)
    digits = rng.integers(0, highest + 1, (256, 256 // block, block))
    scales = rng.normal(0, 0.1, (256, 256 // block, 1)).astype(np.float16)
    return digits, scales.view(np.uint8), (scales.astype(np.float32) * (digits - 1)).reshape(256, 256)


def test_every_type_that_the_package_can_dequantize_is_read():
    assert {kind.name for kind in gguf.quants._type_traits} - {"BF16"} == {*BLOCK_TYPES, *NEWER_TYPES}


@pytest.mark.parametrize("name", [*BLOCK_TYPES, *NEWER_TYPES])
def test_blocks_agree_with_the_gguf_package(name):
    # Enough blocks to meet every vector of every grid.
    kind, data = TYPES_BY_ID[Type[name]], random_blocks(name, 400 if name in GRID_TYPES else 5, 768)
    weight = kind.decode(data.view(kind.dtype))
    weight.check()
    expected = gguf.dequantize(data, Type[name])
    np.testing.assert_array_equal(dense(weight), expected)
    written = kind.encode(weight).view(np.uint8)
    np.testing.assert_array_equal(gguf.dequantize(written, Type[name]), expected)
    # 256 bytes stand for only 243 runs of base-3 digits.
    assert name == "TQ1_0" or written.tobytes() == data.tobytes()
    assert kind.is_widened == (name in [*GRID_TYPES, "TQ1_0", "Q2_K"])
    assert arranged_bytes(weight) <= 1.05 * data.nbytes


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0", "MXFP4"])
def test_the_packages_own_blocks_keep_their_bytes(name):
    kind = TYPES_BY_ID[Type[name]]
    data = gguf.quantize(np.random.default_rng(0).normal(size=(8, 512)).astype(np.float32), Type[name])
    assert kind.encode(kind.decode(data.view(kind.dtype))).tobytes() == data.tobytes()


@pytest.mark.parametrize(("name", "scales"), [("MXFP4", range(250)), ("NVFP4", range(255))])
def test_every_scale_byte(name, scales):
    kind, data = TYPES_BY_ID[Type[name]], random_blocks(name, len(scales), 64)
    data[:, 0] = scales
    np.testing.assert_array_equal(
        dense(kind.decode(data.view(kind.dtype))), gguf.dequantize(data, Type[name])
    )


def test_q1_0_agrees_with_the_bytes_of_llama_cpp():
    kind = TYPES_BY_ID[Type.Q1_0]
    data = np.frombuffer(bytes.fromhex("48354f922449922449922449922449922449"), kind.dtype)
    signs = np.where((np.arange(128) % 3 == 0) | (np.arange(128) < 3), 1, -1)
    np.testing.assert_array_equal(dense(kind.decode(data[None])), [0.330078125 * signs])


def test_q2_0_agrees_with_llama_cpps_writer(tmp_path):
    stored = load_file(QUANTIZED / "expected.safetensors")
    values = read_back(tmp_path, stored["Q2_0/blocks"], Q2_0, (2, 256))
    np.testing.assert_array_equal(values, stored["Q2_0/values"])


@pytest.mark.parametrize(("kind", "block"), [(Q2_0, 64), (Q2_0, 128), (PQ2_0, 128)])
@pytest.mark.parametrize("is_last", [False, True])
def test_two_bit_streams_follow_the_specification(tmp_path, kind, block, is_last):
    digits, scales, expected = ternary(block, 3)
    codes = (digits.reshape(256, -1, block // 4, 4) @ 4 ** np.arange(4)).astype(np.uint8)
    name = "output.weight" if is_last else UP
    path = write_gguf(tmp_path / "m.gguf", tensors={name: (np.dstack([scales, codes]), kind, (256, 256))})
    np.testing.assert_array_equal(dense(open_tensors(path)[1][name].read()), expected)


def test_ptq1_0_follows_the_specification(tmp_path):
    rng = np.random.default_rng(0)
    data, scales = rng.integers(0, 256, (256, 2, 26)), ternary(128, 2)[1]
    digits = np.empty((256, 2, 128))
    for first_byte, size, count, first_weight in [(0, 16, 5, 0), (16, 8, 5, 80), (24, 2, 4, 120)]:
        for t, m in np.ndindex(count, size):
            digits[..., first_weight + size * t + m] = data[..., first_byte + m] * 3**t % 256 * 3 >> 8
    values = read_back(tmp_path, np.dstack([data.astype(np.uint8), scales]), PTQ1_0)
    np.testing.assert_array_equal(values, (scales.view(np.float16) * (digits - 1)).reshape(256, 256))
    # llama.cpp itself has only the blocks of 64.
    write_checkpoint(open_checkpoint(tmp_path / "m.gguf"), tmp_path / "back.gguf", "gguf")
    assert gguf_types(tmp_path / "back.gguf")["gguf_types"] == {"Q8_0": 7, "Q2_0": 1}
    assert_same_values(tmp_path / "back.gguf", tmp_path / "m.gguf")


@pytest.mark.parametrize("kind", ["NVFP4", "F8_E4M3"])
def test_a_layers_own_scale_multiplies_and_is_written_back(tmp_path, kind):
    if kind == "NVFP4":
        data = random_blocks(kind, 256, 256)
        unscaled, number = gguf.dequantize(data, Type.NVFP4), Type.NVFP4
    else:
        data = np.random.default_rng(0).normal(size=(256, 256)).astype(ml_dtypes.float8_e4m3fn)
        unscaled, number = data.astype(np.float32), F8_E4M3
    scales = {f"blk.0.ffn_up.{part}": (np.float32([0.3]), "F32") for part in ("scale", "input_scale")}
    with pytest.warns(JaxqWarning, match="activations"):
        np.testing.assert_allclose(read_back(tmp_path, data, number, **scales), 0.3 * unscaled, rtol=2e-7)
        write_checkpoint(open_checkpoint(tmp_path / "m.gguf"), tmp_path / "back.gguf", "gguf")
        assert_same_values(tmp_path / "back.gguf", tmp_path / "m.gguf")


def test_a_stack_of_experts_is_one_matrix(tmp_path):
    data, scales = random_blocks("NVFP4", 12, 128), np.float32([1, 2, 4])
    tensors = {
        "packed.weight": (data.reshape(3, 4, -1), "NVFP4"),
        "packed.scale": (scales, "F32"),
        "dense.weight": (np.ones((3, 4, 128), np.float16), "F16"),
    }
    stored = open_tensors(write_gguf(tmp_path / "m.gguf", tensors=tensors))[1]
    expected = gguf.dequantize(data, Type.NVFP4) * scales.repeat(4)[:, None]
    np.testing.assert_array_equal(dense(stored["packed.weight"].read()), expected)
    np.testing.assert_array_equal(dense(stored["packed.weight"].read_rows(3, 9)), expected[3:9])
    assert stored["dense.weight"].read().shape == (3, 4, 128)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({UP: (np.full((256, 8 * 17), 255, np.uint8), "MXFP4")}, ["ffn_up", "not finite"]),
        ({UP: (np.full((256, 256), 127, np.uint8), F8_E4M3, (256, 256))}, ["ffn_up", "not finite"]),
        ({UP: (np.ones((256, 54), np.uint8), Type.TQ1_0, (512, 128))}, ["ffn_up", "cannot be TQ1_0"]),
        ({UP: (np.ones((256, 80), np.uint8), Q2_0, (256, 256))}, ["corrupt"]),
        ({UP: (np.ones((256, 80), np.uint8), 200, (256, 256))}, ["ffn_up", "type 200"]),
        ({"blk.0.ffn_up.scale": (np.float32([2]), "F32")}, ["unused tensor", "ffn_up.scale"]),
        (
            {
                UP: (random_blocks("NVFP4", 256, 256), "NVFP4"),
                "blk.0.ffn_up.scale": (np.ones(3, "f4"), "F32"),
            },
            ["ffn_up.scale", "[3]"],
        ),
    ],
)
def test_refusals(tmp_path, tensors, words):
    path = write_gguf(tmp_path / "m.gguf", tensors=tensors)
    assert_refused(path, path, *words)


def test_the_summary_gives_the_cost_of_widening(tmp_path):
    summary = gguf_types(write_gguf(tmp_path / "m.gguf", ["IQ4_NL"] * 7 + ["IQ2_XXS"]))
    assert summary["gguf_types"] == {"IQ4_NL": 7, "IQ2_XXS": 1}
    # For each block: 66 bytes, against 96 of codes, 8 of scales and 2 above those.
    assert summary["widened"] == f"IQ2_XXS: {256 * 66:,} bytes take {256 * 106:,} on an accelerator"


def test_tables_go_to_mlx_in_as_many_bits_as_their_levels_need(tmp_path):
    source = write_gguf(
        tmp_path / "m.gguf", ["IQ3_S", "IQ4_NL", "IQ4_XS", "IQ2_XXS", "TQ1_0", "MXFP4", "IQ1_S"]
    )
    with pytest.warns(JaxqWarning, match="3 tensors.*wider MLX"):
        write_checkpoint(open_checkpoint(source), tmp_path / "mlx", "mlx")
    assert_same_values(tmp_path / "mlx", source)


@pytest.mark.heavy
def test_a_model_of_every_newer_type_gives_the_logits_of_its_dequantized_weights(tmp_path):
    packed = write_gguf(tmp_path / "m.gguf", NEWER_TYPES, layers=2)
    floats = {
        name: (gguf.dequantize(np.frombuffer(data, np.uint8), Type[kind]).reshape(shape[::-1]), "F32")
        for name, (kind, shape, data) in gguf_tensors(packed).items()
    }
    unpacked = write_gguf(tmp_path / "floats.gguf", tensors=floats, layers=2)
    actual, expected = (
        jaxq.load(p, dtype="float32", context=16).logits(list(range(8))) for p in (packed, unpacked)
    )
    assert relative_error(actual, expected) < 1e-4
