from pathlib import Path

import jax
import numpy as np
import pytest

import jaxq
from jaxq.formats import StoredTensor, open_checkpoint
from jaxq.formats.checkpoint import HEAD
from jaxq.formats.tensors import views as row_blocks
from jaxq.kernels import PackedWeight, pack
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES
from jaxq.quantize.recipes import read_recipe
from jaxq.quantize.schemes import SCHEMES
from jaxq.runtime.options import LoadOptions
from jaxq.text.loading import quantized_checkpoint
from tests.kernels.weights.weight_cases import random_weight, transformed

LLAMA = Path(__file__).parents[1] / "data" / "decoders" / "llama"
EMBEDDING, UP, DOWN = (
    f"model.{name}.weight" for name in ("embed_tokens", "layers.0.mlp.up_proj", "layers.0.mlp.down_proj")
)
RECIPE = 'default = "int4"\nactivations = "float"\n\n[layers]\n"*.down_proj" = "int8"\n"lm_head" = "keep"\n'


def in_memory(weight):
    return StoredTensor(jax.eval_shape(lambda: weight), lambda: weight, "memory")


def tensors_under(recipe, source=LLAMA):
    return quantized_checkpoint(open_checkpoint(source), LoadOptions(recipe=read_recipe(recipe))).tensors


# The recipe, the bits, the groups of rows of 64 and of 96, and the relative error on Gaussian weights.
@pytest.mark.parametrize(
    ("recipe", "bits", "groups", "error"),
    [
        ("int8", 8, (64, 96), 0.008),
        ("fp8", 8, (64, 96), 0.03),
        ("fp8-fnuz", 8, (64, 96), 0.03),
        ("int4", 4, (64, 32), 0.1),
        ("int3", 3, (64, 32), 0.21),
        ("int2", 2, (64, 32), 0.45),
        ("1bit", 1, (64, 32), 0.62),
        ("q8_0", 8, (32, 32), 0.007),
        ("Q4_0", 4, (32, 32), 0.1),
    ],
)
def test_each_recipe_has_its_bits_groups_and_error(recipe, bits, groups, error):
    tensors, dense = tensors_under(recipe), open_checkpoint(LLAMA).tensors[UP].read().astype(np.float32)
    assert (tensors[UP].spec.group_size, tensors[DOWN].spec.group_size) == groups
    assert (tensors[UP].spec.code.bits, tensors[EMBEDDING].spec.code.bits) == (
        bits,
        8 if recipe == "Q4_0" else bits,
    )
    assert (
        error / 2
        < np.linalg.norm(jax.jit(PackedWeight.unpack)(tensors[UP].read()) - dense) / np.linalg.norm(dense)
        < error
    )


# The groups of rows of 64 and of 96, and a bound on the relative error of Gaussian weights.
@pytest.mark.parametrize(
    ("recipe", "groups", "error"),
    [("w8a16", (64, 32), 0.0061), ("w4a16", (64, 32), 0.102), ("nvfp4", (16, 16), 0.095)],
)
def test_recipes_for_compressed_tensors_spare_the_tables(recipe, groups, error):
    tensors, stored = tensors_under(recipe), open_checkpoint(LLAMA).tensors
    assert (tensors[UP].spec.group_size, tensors[DOWN].spec.group_size) == groups
    assert [tensors[name].spec for name in (EMBEDDING, HEAD)] == [
        stored[name].spec for name in (EMBEDDING, HEAD)
    ]
    rounded, dense = tensors[UP].read(), stored[UP].read().astype(np.float32)
    rounded.check()
    assert (
        error / 2
        < np.linalg.norm(jax.jit(PackedWeight.unpack)(rounded) - dense) / np.linalg.norm(dense)
        < error
    )


@pytest.mark.parametrize(("recipe", "dtype"), [("bf16", "bfloat16"), ("F16", "float16")])
def test_float_recipes_unpack_even_what_no_recipe_would_round(recipe, dtype):
    weight, dense = transformed(*random_weight("q4_k"))
    tensors = {"layer.weight": in_memory(weight), "router.weight": in_memory(weight)}
    for tensor in read_recipe(recipe).apply(tensors, ["layer"]).values():
        assert tensor.read().dtype == tensor.spec.dtype == dtype
        np.testing.assert_allclose(
            tensor.read().astype(np.float32), dense, rtol=2**-8, atol=1e-5 * abs(dense).max()
        )


def test_f16_refuses_what_would_overflow():
    tensors = read_recipe("f16").apply({"w.weight": in_memory(np.full((2, 2), 1e5, np.float32))}, ["w"])
    with pytest.raises(jaxq.JaxqError, match="too large for f16: use bf16"):
        tensors["w.weight"].read()


@pytest.mark.heavy
def test_a_large_matrix_is_rounded_in_blocks_to_the_same_values(monkeypatch, one_bit_tiny):
    monkeypatch.setattr(row_blocks, "_BLOCK_WEIGHTS", 100 * 256)
    stored = open_checkpoint(one_bit_tiny / "mlx").tensors[EMBEDDING].read().unpack()
    np.testing.assert_array_equal(
        tensors_under("int8", one_bit_tiny / "mlx")[EMBEDDING].read().unpack(), pack(stored, 8).unpack()
    )


def test_a_weight_of_the_schemes_kind_keeps_its_codes():
    """Trained scales are float32, which GGUF cannot hold: the scheme rounds them, and nothing else."""
    trained, _ = random_weight("q4_0", scale_dtype="float32")
    rounded = SCHEMES["q4_0"].apply("w", in_memory(trained))
    assert rounded.spec == WEIGHT_TYPES["q4_0"].describe(trained.shape)
    np.testing.assert_array_equal(rounded.read().codes, trained.codes)
    np.testing.assert_array_equal(rounded.read().scales, trained.scales.astype(np.float16), strict=True)
    assert SCHEMES["q4_0"].apply("w", rounded) is rounded
    trained.scales[0, 0] = 1e6
    with pytest.raises(jaxq.JaxqError, match="too large"):
        rounded.read()


def test_a_transformed_weight_is_rounded_to_a_plain_one():
    weight, dense = transformed(*random_weight("q8_0"))
    rounded = SCHEMES["q8_0"].apply("w", in_memory(weight)).read()
    assert not rounded.is_transformed
    assert np.linalg.norm(jax.jit(PackedWeight.unpack)(rounded) - dense) < 0.007 * np.linalg.norm(dense)


@pytest.mark.heavy
def test_a_recipe_file_as_windows_saves_it(tmp_path):
    path = tmp_path / "My Recipe.TOML"
    path.write_text(
        RECIPE.replace("int4", "INT4").replace("default", "Default") + "\n\n", "utf-8-sig", newline="\r\n"
    )
    tensors = tensors_under(path)
    assert (tensors[UP].spec.code.bits, tensors[DOWN].spec.code.bits) == (4, 8)
    assert not isinstance(tensors["lm_head.weight"].spec, PackedWeight)
    assert jaxq.load(LLAMA, quantize=path).module.model.layers[0].mlp.up_proj.activations == "float"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "default"),
        ("default = int4", "not a TOML"),
        (RECIPE.replace("int4", "int9"), "'int9'"),
        (RECIPE.replace("activations", "activation"), "'activation'"),
        (RECIPE.replace("down_proj", "dwon_proj"), "matches no layer"),
        ('[layers]\nmodel.embed_tokens = "int8"', "in quotes"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(jaxq.JaxqError, match=rf"recipe\.toml.*{message}"):
        tensors_under(tmp_path / "recipe.toml")


def test_sensitive_layers_are_only_ever_raised():
    rules = {"a": "int8", "b": "keep", "c": "int2"}
    assert [read_recipe("int4").protecting(rules).scheme_of(layer) for layer in "abcd"] == [
        "int8",
        "keep",
        "int4",
        "int4",
    ]
