"""The TPU's fused matmul in the interpreter, against NumPy in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq.kernels.backends import dispatch
from jaxq.kernels.fused_matmul import fused_matmuls
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.norm import Norm
from tests.kernels.attention.attention_cases import relative_error
from tests.kernels.backends import tpu_cases
from tests.kernels.backends.tpu_harness import interpreted
from tests.kernels.fused_matmul.test_fused_matmul import exact
from tests.kernels.weights.weight_cases import random_weight

pytestmark = pytest.mark.heavy
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("chip", "rows", "columns", "tokens", "dtype", "gating"),
    [
        # The weights have several blocks with ragged ends, and do not all take the same form.
        ("v5e", {"q1_0": 650, "q8_0": 70, "nf4": 130}, 256, 3, np.float32, None),
        slow("v5e", {"q4_k": 600, "q6_k": 600}, 2304, 1, np.float32, "silu"),
        slow("v6e", {"q4_0": 200, "affine4": 200}, 192, 40, jnp.bfloat16, "gelu"),
        slow("v6e", {"q8_0": 300, "q4_0": 64, "q1_0": 64}, 384, 2, jnp.bfloat16, None),
        slow("v5e", {"int8": 100}, 72, 5, np.float32, None),
    ],
)
@pytest.mark.parametrize("has_norm", [True, slow(False)])
def test_the_matmul_takes_in_its_norm_addends_and_gate(chip, rows, columns, tokens, dtype, gating, has_norm):
    rng = np.random.default_rng(0)
    weights, dense = zip(
        *(random_weight(name, (count, columns)) for name, count in rows.items()), strict=True
    )
    x = (3 * rng.standard_normal((tokens, columns))).astype(dtype)
    norm = Norm(rng.uniform(-0.5, 0.5, columns).astype(np.float16), 0.5, offset=1.0) if has_norm else None
    residual, bias = rng.standard_normal((tokens, len(dense[0]))), rng.standard_normal(len(dense[-1]))
    fusion = Fusion((residual.astype(dtype), None, bias.astype(np.float16))[: len(rows)], norm, gating)
    with interpreted(chip):
        results = fused_matmuls(x, weights, fusion, implementation="tpu")
    for got, want in zip(results, exact(x, dense, fusion), strict=True):
        assert got.dtype == x.dtype
        assert relative_error(got, want) < (1e-5 if dtype == np.float32 else 1e-2)


@pytest.mark.parametrize(
    ("tokens", "kernel"),
    [(1, "fused_matmul"), (256, "fused_matmul"), (1024, "matmul")],
)
def test_more_than_a_block_of_tokens_is_left_to_the_plain_matmul(tokens, kernel):
    with dispatch.assume_device("v5e"):
        function, *shapes = tpu_cases.fused(["q1_0"], tokens, [4096])
        assert [
            name for name, _ in dispatch.kernels_of(lambda: jax.eval_shape(partial(function), *shapes))
        ] == [f"{kernel}.tpu"]
