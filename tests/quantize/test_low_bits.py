"""Two bits and fewer are only for weights that were made for them, and other programs' names get a hint."""

import json

import jax
import numpy as np
import pytest

import jaxq
from jaxq import JaxqError
from jaxq.formats.checkpoint import StoredTensor
from jaxq.quantize.recipes import read_recipe
from jaxq.runtime.options import LoadOptions
from jaxq.text.loading import quantized_checkpoint, random_checkpoint
from tests.models.tiny import DECODERS

RNG = np.random.default_rng(0)
LEVELS = {"1bit": [-1, 1], "ternary": [-1, 0, 1], "int2": [-2, -1, 0, 1]}


def rounded(values, quantize):
    values = values.astype(np.float32)
    tensor = StoredTensor(jax.ShapeDtypeStruct(values.shape, values.dtype), lambda: values, "file")
    return LoadOptions.parse(quantize).recipe.apply({"a.weight": tensor}, ["a"])["a.weight"].read()


@pytest.mark.parametrize("scheme", LEVELS)
def test_only_weights_on_the_grid_are_taken_unless_a_file_asks(scheme, tmp_path):
    ordinary = RNG.normal(size=(8, 256))
    with pytest.raises(JaxqError, match="jaxq calibrate"):
        rounded(ordinary, scheme.upper())
    on_grid = RNG.choice(LEVELS[scheme], (8, 256)) * RNG.uniform(1, 2, (8, 2)).repeat(128, axis=1)
    np.testing.assert_allclose(rounded(on_grid, scheme).unpack(), on_grid, rtol=1e-3, atol=1e-6)
    (tmp_path / "recipe.toml").write_text(f'default = "{scheme}"')
    assert rounded(ordinary, tmp_path / "recipe.toml").code.bits <= 2


def test_a_model_is_refused_at_load():
    with pytest.raises(JaxqError, match="jaxq calibrate"):
        jaxq.load(DECODERS / "mistral", "int2")


@pytest.mark.parametrize("scheme", LEVELS)
def test_random_weights_take_any_width(scheme):
    options = LoadOptions.parse(scheme)
    table = {"config": json.loads((DECODERS / "mistral" / "config.json").read_bytes())}
    tensors = quantized_checkpoint(random_checkpoint("random:tiny", table, options.recipe), options).tensors
    assert tensors["model.layers.0.mlp.up_proj.weight"].read().code.bits <= 2


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        *((name, "give int4, or q4_k_m") for name in ("4bit", "4-bit", "4", "nf4", "W4A8", "Q4_K_S", "awq")),
        *((name, "give q8_0") for name in ("8bit", "Q8", "w8a8")),
        ("q4km", "give q4_k_m"),
        ("fp8_e4m3", "give fp8"),
        ("fp32", "leave it out"),
        ("bfloat16", "give bf16"),
        ("1.58bit", "give ternary"),
        ("3.5bit", "^3.5bit chooses each layer's width"),
    ],
)
def test_another_programs_name_gets_a_hint(typed, hint):
    with pytest.raises(JaxqError, match=hint):
        read_recipe(typed)
