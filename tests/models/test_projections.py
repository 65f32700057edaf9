"""Layers that run fused, against NumPy in float64."""

import jax
import numpy as np
import pytest

from jaxq.kernels.backends import dispatch
from jaxq.models.language.blocks import GatedMLP
from jaxq.models.layers.adapters import LowRank, with_updates
from jaxq.models.layers.basic import RMSNorm
from jaxq.models.parameters import assign
from tests.kernels.weights.test_packed import divided, transformed
from tests.kernels.weights.weight_cases import random_weight

WIDTH, INNER, RANK = 256, 256, 4
NAMES = ("gate_proj", "up_proj", "down_proj")


@pytest.mark.parametrize("form", ["plain", "rotated", "on a mesh"])
def test_biases_and_lora_leave_an_mlp_fused(form):
    rng = np.random.default_rng(0)
    mlp, norm, updates, exact = GatedMLP(WIDTH, INNER, bias=True), RMSNorm(WIDTH, 1e-6), {}, {}
    x, gain = rng.standard_normal((1, 3, WIDTH), np.float32), rng.standard_normal(WIDTH, np.float32)
    assign(norm, {"weight": gain})
    for seed, name in enumerate(NAMES):
        weight, dense = random_weight("q4_0", (INNER, WIDTH), seed)
        if form == "rotated":
            weight, dense = transformed(weight, dense, permuted=False)
        if form == "on a mesh":
            weight = divided(weight, "in" if name == "down_proj" else "out", 2)
        bias, down, up = (rng.standard_normal(s, np.float32) for s in (WIDTH, (RANK, WIDTH), (WIDTH, RANK)))
        assign(mlp, {f"{name}.weight": weight, f"{name}.bias": bias})
        getattr(mlp, name).activations = "float"
        updates[name], exact[name] = [LowRank(down, up, np.float32(0.02))], (dense + 0.02 * up @ down, bias)

    with dispatch.recording() as chosen:
        got = jax.jit(lambda mlp, norm: mlp(x, norm, residual=x))(with_updates(mlp, updates), norm)

    def layer(name, x):
        return x @ exact[name][0].T + exact[name][1]

    normed = x / np.sqrt((np.float64(x) ** 2).mean(-1, keepdims=True) + 1e-6) * gain
    gate = layer("gate_proj", normed)
    expected = x + layer("down_proj", gate / (1 + np.exp(-gate)) * layer("up_proj", normed))
    assert np.linalg.norm(got - expected) < 1e-5 * np.linalg.norm(expected)
    # On a mesh the parts of `down_proj` are summed before anything is added to them.
    assert chosen == {"fused_matmul": {"cpu"}} | ({"matmul": {"cpu"}} if form == "on a mesh" else {})
