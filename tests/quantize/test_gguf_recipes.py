"""The K types, IQ4_XS and ternary weights, as `gguf`'s own reader decodes them."""

import gguf
import jax
import numpy as np
import pytest

from jaxq.formats import StoredTensor
from jaxq.formats.gguf.writer import _fits
from jaxq.quantize.recipes import read_recipe
from jaxq.quantize.schemes import SCHEMES, scheme_like

GAUSSIAN = np.random.default_rng(0).normal(0, 0.05, (16, 512)).astype(np.float32)
# The relative errors of llama.cpp's own quantizer on that matrix.
PEER_ERRORS = {
    "q2_k": 0.2928,
    "q3_k": 0.1513,
    "q4_k": 0.0707,
    "q5_k": 0.0359,
    "q6_k": 0.0175,
    "iq4_xs": 0.0764,
    "iq4_nl": 0.0757,
    "q5_0": 0.0419,
    "q5_1": 0.0375,
}


def written(scheme, weight):
    """The GGUF type's name, and the values that `gguf` reads from its blocks."""
    packed = SCHEMES[scheme].apply("w", StoredTensor(jax.eval_shape(lambda: weight), weight.copy, "")).read()
    kind, blocks = next(_fits(packed))
    values = gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType(kind.id))
    np.testing.assert_allclose(
        values, jax.jit(type(packed).unpack)(packed), rtol=0, atol=1e-6 * abs(weight).max()
    )
    spec = jax.eval_shape(lambda: packed)
    assert scheme_like(spec).describe(spec) == spec
    return kind.name, values


@pytest.mark.parametrize("scheme", PEER_ERRORS)
def test_each_type_is_as_close_as_llama_cpps_own_rounding(scheme):
    name, values = written(scheme, GAUSSIAN)
    assert name == scheme.upper()
    assert np.linalg.norm(values - GAUSSIAN) / np.linalg.norm(GAUSSIAN) < 1.03 * PEER_ERRORS[scheme]


@pytest.mark.parametrize("scheme", ["q2_k", "q4_k", "q6_k", "iq4_xs"])
def test_rows_of_zeros_of_one_sign_and_with_outliers_keep_their_values(scheme):
    weight = GAUSSIAN.copy()
    weight[0], weight[1], weight[2], weight[3], weight[4, 7] = (
        0,
        0.25,
        abs(weight[2]) + 1,
        -abs(weight[3]),
        30,
    )
    _, values = written(scheme, weight)
    assert not values[0].any()
    errors = np.linalg.norm(values - weight, axis=1)[1:] / np.linalg.norm(weight[1:], axis=1)
    assert errors.max() < 1.5 * PEER_ERRORS[scheme]


def test_ternary_has_three_levels_and_is_a_q2_0_in_gguf():
    packed = (
        SCHEMES["ternary"]
        .apply("w", StoredTensor(jax.eval_shape(lambda: GAUSSIAN), GAUSSIAN.copy, ""))
        .read()
    )
    values = np.asarray(packed.unpack())
    assert set(np.unique(values / packed.scales.repeat(128, axis=1))) == {-1, 0, 1}
    # The best three levels for a Gaussian leave an error of 0.436.
    assert np.linalg.norm(values - GAUSSIAN) / np.linalg.norm(GAUSSIAN) < 0.46
    assert next(_fits(packed))[0].name == "Q2_0"


def test_rows_that_do_not_divide_by_256_take_llama_cpps_fallbacks():
    fallbacks = {
        "q2_k": "q4_0",
        "q3_k": "q4_0",
        "q4_k": "q5_0",
        "q5_k": "q5_1",
        "q6_k": "q8_0",
        "iq4_xs": "iq4_nl",
    }
    spec = jax.ShapeDtypeStruct((8, 576), np.float32)
    assert all(
        SCHEMES[one].describe(spec) == SCHEMES[other].describe(spec) for one, other in fallbacks.items()
    )


def test_a_mixture_widens_the_layers_that_llama_cpp_does():
    """As in its own files of SmolLM2-135M, which has 30 blocks and a tied embedding."""
    rows = {"self_attn.q_proj": 576, "self_attn.k_proj": 192, "self_attn.v_proj": 192, "mlp.down_proj": 576}
    shapes = {
        f"model.layers.{i}.{layer}.weight": (size, 576) for i in range(30) for layer, size in rows.items()
    }

    def blocks_with(scheme, layer, recipe):
        own = read_recipe(recipe).for_shapes(shapes)
        assert own.scheme_of("model.embed_tokens") == "q6_k"
        return [i for i in range(30) if own.scheme_of(f"model.layers.{i}.{layer}") == scheme]

    assert blocks_with("q6_k", "mlp.down_proj", "Q4_K_M") == [
        0,
        1,
        2,
        5,
        8,
        11,
        14,
        17,
        20,
        23,
        26,
        27,
        28,
        29,
    ]
    assert blocks_with("q5_k", "self_attn.v_proj", "q3_k_m") == [0, 1]
    assert blocks_with("q5_k", "mlp.down_proj", "q3_k_m") == [0]
    untied = read_recipe("q2_k").for_shapes(shapes | {"lm_head.weight": (9, 576)})
    assert (untied.scheme_of("lm_head"), untied.scheme_of("model.embed_tokens")) == ("q6_k", "q2_k")
