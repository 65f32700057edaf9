"""Rounding with error feedback, and the regression that undoes earlier layers' errors."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxq.formats import StoredTensor
from jaxq.kernels.weights.rotation import Rotation
from jaxq.quantize.schemes import SCHEMES
from jaxq.training.calibration.gptq import gptq_round
from jaxq.training.calibration.moments import Seen, corrected, moments

ROWS, COLUMNS = 16, 256


@pytest.fixture(scope="module")
def layer():
    """A weight with a row of zeros, and the Hessian of inputs that are correlated and uneven."""
    rng = np.random.default_rng(0)
    weight = rng.normal(0, 0.05, (ROWS, COLUMNS)).astype(np.float32)
    weight[5] = 0
    inputs = rng.normal(size=(600, 48)) @ rng.normal(size=(48, COLUMNS)) + rng.normal(size=(600, COLUMNS))
    inputs *= np.exp(rng.normal(size=COLUMNS) / 2)
    return weight, (inputs.T @ inputs).astype(np.float32)


def loss(values, weight, hessian):
    error = np.asarray(values, float) - weight
    return np.vdot(error @ hessian, error)


@pytest.mark.parametrize(
    "scheme",
    [
        "int8",
        "fp8",
        "fp8-fnuz",
        "q8_0",
        "q4_0",
        "int4",
        "int2",
        "1bit",
        "ternary",
        "q2_k",
        "q3_k",
        "iq4_xs",
        "nvfp4",
    ],
)
def test_feedback_halves_the_error_and_keeps_to_the_format(scheme, layer):
    weight, hessian = layer
    plain = SCHEMES[scheme].apply("w", StoredTensor(jax.ShapeDtypeStruct(weight.shape, "f"), weight.copy, ""))

    @jax.jit
    def both(plain_weight):
        fitted = gptq_round(weight, hessian, plain.spec)
        return fitted.packed(), fitted.packed().unpack(), fitted.dense(), plain_weight.unpack()

    packed, stored, learned, rounded = jax.device_get(both(plain.read()))
    assert jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), packed) == plain.spec
    np.testing.assert_allclose(stored, learned, rtol=0, atol=1e-7)
    assert not stored[5].any()
    assert loss(stored, *layer) < 0.5 * loss(rounded, *layer)


def test_feedback_is_the_textbooks_given_its_scales(layer):
    """Each column is rounded, then the later ones are solved for anew, in float64."""
    weight, hessian = layer[0][6:], layer[1].astype(float)
    spec = SCHEMES["q4_0"].describe(jax.ShapeDtypeStruct(weight.shape, "f"))
    fitted = jax.device_get(gptq_round(weight, layer[1], spec))
    energy, steps = np.diag(hessian), fitted.grid.scales.repeat(32, axis=1)
    order = np.lexsort((-energy, -energy.reshape(-1, 32).sum(1).repeat(32)))
    values, levels = weight.astype(float), np.zeros(weight.shape)
    for count, column in enumerate(order, 1):
        levels[:, column] = np.clip(np.round(values[:, column] / steps[:, column]), -8, 7)
        done, left = order[:count], order[count:]
        owed = (weight - levels * steps)[:, done] @ hessian[done][:, left]
        values[:, left] = weight[:, left] + np.linalg.solve(hessian[left][:, left], owed.T).T
    np.testing.assert_array_equal(np.clip(np.round(fitted.units), -8, 7), levels)


@pytest.mark.parametrize("scheme", ["q4_0", "q4_k"])
def test_rows_make_up_for_one_another_where_the_fisher_information_is_known(scheme, layer):
    """70 rows, which are not whole runs, and gradients that lie mostly in a few directions."""
    rng, hessian = np.random.default_rng(1), layer[1]
    weight = rng.normal(0, 0.05, (70, COLUMNS)).astype(np.float32)
    gradients = rng.normal(size=(400, 8)) @ rng.normal(size=(8, 70)) + rng.normal(size=(400, 70))
    fisher, spec = (gradients.T @ gradients).astype(np.float32), SCHEMES[scheme].describe(weight)

    @jax.jit
    def errors(weight):
        return [gptq_round(weight, hessian, spec, own).packed().unpack() - weight for own in (None, fisher)]

    one_sided, two_sided = (
        np.vdot(fisher @ error, error @ hessian) for error in jax.device_get(errors(weight))
    )
    assert two_sided < 0.5 * one_sided


def test_a_rotation_spreads_outliers(layer):
    weight, hessian = layer[0].copy(), layer[1]
    weight[:, ::64] *= 12
    plain = SCHEMES["int2"].describe(weight)
    specs = plain, dataclasses.replace(plain, rotation=Rotation(64))
    losses = [loss(gptq_round(weight, hessian, spec).packed().unpack(), weight, hessian) for spec in specs]
    assert losses[1] < 0.8 * losses[0]


@pytest.mark.parametrize("has_stream", [False, True])
def test_the_regression_undoes_a_linear_error_and_ignores_noise(has_stream):
    rng = np.random.default_rng(0)
    weight, bend, leak = (rng.normal(0, 0.1, shape) for shape in [(8, 32), (32, 32), (32, 8)])
    x, stream = rng.normal(size=(800, 32)), rng.normal(size=(800, 8))

    @jax.jit
    def fit(inputs, streams):
        def of(part):
            pairs = (x, stream), (inputs, streams)
            return moments(weight, *(Seen(a[part], b[part] if has_stream else None) for a, b in pairs))

        return corrected(weight, of(slice(600)), of(slice(600, None)), has_stream)

    inputs, streams = x + x @ bend / 2, stream + has_stream * x @ leak
    before, after = (
        np.linalg.norm(inputs @ w.T + streams - x @ weight.T - stream) for w in (weight, fit(inputs, streams))
    )
    assert after < 0.25 * before
    noisy = x + 0.02 * rng.normal(size=x.shape)
    overfitted = np.linalg.lstsq(noisy, x @ weight.T)[0].T
    assert np.linalg.norm(fit(noisy, stream) - weight) < 0.5 * np.linalg.norm(overfitted - weight)
