"""The TPU's fused attention in the interpreter, against NumPy in float64."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest

from jaxq.kernels.backends import dispatch
from jaxq.kernels.fused_attention import fused_attention
from jaxq.kernels.fused_attention.rotary import Rotary
from jaxq.kernels.norm import Norm
from jaxq.kernels.paged_attention import tpu as paged
from tests.kernels.attention.attention_cases import BFLOAT16_BOUND, BOUNDS, relative_error
from tests.kernels.backends import tpu_cases
from tests.kernels.backends.tpu_harness import interpreted
from tests.kernels.fused_attention.test_fused_attention import turned
from tests.kernels.paged_attention.paged_cases import INT8_CACHE_BOUND, Step, scattered

pytestmark = pytest.mark.heavy
slow = partial(pytest.param, marks=pytest.mark.slow)


def stored_values(cache):
    """Keys and values in float32, times their scales."""
    pages, heads, size, _ = cache.keys.shape

    def scaled(levels, scales):
        if scales is None:
            return np.float32(levels)
        return levels * scales.reshape(pages, -1)[:, : heads * size].reshape(pages, heads, size, 1)

    return np.stack([scaled(cache.keys, cache.key_scales), scaled(cache.values, cache.value_scales)])


CENTRED = {
    "key_sample": np.random.default_rng(0).normal(0.3, [1] * 63 + [5], (50, 3, 64)),
    "with_sinks": True,
}


@pytest.mark.parametrize(
    ("starts", "heads", "pairs", "options", "precision", "bound"),
    [
        # None is an unused entry. The new key lies at either end of a block, and within one.
        ([511, None, 512, 37], (4, 2, 128), 64, {"page_size": 128}, "float", BFLOAT16_BOUND),
        slow([300, 0, 63], (9, 3, 64), 16, {"cache_dtype": "int8", **CENTRED}, "float", INT8_CACHE_BOUND),
        slow(
            [*range(15), None, 40, None, 31], (2, 1, 128), 64, {"dtype": "float32"}, "float", BOUNDS["float"]
        ),
        slow([600], (10, 1, 256), 32, {"window": 300, "with_sinks": True}, "float", BFLOAT16_BOUND),
        slow([70, 9], (5, 5, 128), 64, {"cache_dtype": "int8"}, "int8", BOUNDS["int8"]),
        slow([70, 9], (6, 3, 64), 0, CENTRED, "fp8", BOUNDS["fp8"]),
    ],
)
def test_attention_takes_in_norms_rope_and_the_write(
    starts, heads, pairs, options, precision, bound, monkeypatch
):
    monkeypatch.setattr(paged, "_block_keys", lambda cache, capacity: paged.CHUNK_KEYS)
    counts, starts = [int(start is not None) for start in starts], [start or 0 for start in starts]
    step, rng = Step(starts, counts, len(starts), heads, decoding=True, **options), np.random.default_rng(1)
    angles = rng.uniform(-3, 3, (1, len(starts), pairs)).astype(np.float32)
    gains = rng.uniform(0.5, 1.5, (2, heads[2])).astype(step.q.dtype)
    q_norm, k_norm = (Norm(gain, 0.5) if pairs != 32 else None for gain in gains)
    query_scales = rng.uniform(0.5, 1.5, angles.shape[:2]).astype(np.float32)
    rotary = Rotary(np.cos(angles), np.sin(angles), q_norm, k_norm, query_scales)
    with interpreted():
        q, k, v, cache, sequences = step.operands()
        call = partial(fused_attention, window=step.window, sinks=step.sinks)
        operands = q, k, v, rotary, cache, sequences, precision, "tpu"
        output, written = jax.device_get(jax.jit(call, static_argnums=(6, 7))(*operands))

    step.q = (turned(q, q_norm, rotary) * query_scales[..., None, None]).astype(q.dtype)
    keys = turned(k, k_norm, rotary).astype(k.dtype)
    live = np.flatnonzero(counts)
    step.k[live, np.take(starts, live)] = keys[0, live]
    assert step.error_of(output) < bound

    before, got, want = map(
        stored_values, jax.device_get((cache, written, scattered(cache, keys, v, sequences)))
    )
    is_new = ~np.isclose(before, want, rtol=0, atol=0, equal_nan=True).all(-1)
    assert is_new.sum() == 2 * len(live) * heads[1]
    np.testing.assert_array_equal(got[~is_new], before[~is_new])
    assert relative_error(got[is_new], want[is_new]) < min(bound, 1e-2)


def test_a_prompt_is_left_to_paged_attention():
    with dispatch.assume_device("v5e"):
        function, *shapes, sequences = tpu_cases.fused_decoding("bfloat16", 4)
        for decoding, kernel in ((True, "fused_attention.tpu"), (False, "paged_attention.tpu")):
            table = dataclasses.replace(sequences, decoding=decoding)
            chosen = dispatch.kernels_of(partial(jax.eval_shape, partial(function), *shapes, table))
            assert [name for name, _ in chosen] == [kernel]
