"""Fused attention's GPU kernels: interpreted against NumPy in float64, and compiled for cards."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct

from benchmarks.compiled.launches import count_launches
from jaxq.kernels.backends import dispatch
from jaxq.kernels.fused_attention import fused_attention
from jaxq.kernels.fused_attention.rotary import Rotary
from jaxq.kernels.norm import Norm
from jaxq.kernels.paged_attention import PAGE_SIZE, PagedCache, Sequences
from tests.kernels.attention.attention_cases import BFLOAT16_BOUND, running
from tests.kernels.backends.gpu_harness import compile_for
from tests.kernels.fused_attention.test_fused_attention import error, random_rotary
from tests.kernels.paged_attention.paged_cases import INT8_CACHE_BOUND, Step

pytestmark = pytest.mark.heavy
slow = partial(pytest.param, marks=pytest.mark.slow)

BONSAI = (32, 8, 128)


def decoding(starts, heads, counts=None, **options):
    return Step(starts, counts or [1] * len(starts), len(starts), heads, decoding=True, **options)


@pytest.mark.parametrize("kernel", ["gpu", slow("mma")])
def test_norms_a_partial_rope_sinks_and_two_splits(kernel):
    """The new token is alone in the second split, is padding, and is all that there is."""
    step = decoding([64, 9, 0], (3, 1, 64), [1, 0, 1], with_sinks=True, scale=0.2, capacity=512)
    with running(kernel):
        assert error(step, random_rotary(3, 64, pairs=16), "gpu") < BFLOAT16_BOUND


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["gpu", "mma"])
@pytest.mark.parametrize(
    ("starts", "heads", "options"),
    [
        ([150, 31], (4, 2, 128), {"window": 70}),
        ([70], (1, 1, 256), {"dtype": "float16"}),
        ([599], (4, 1, 64), {"capacity": 1280}),
    ],
    ids=["one split and a window", "two strips", "five splits"],
)
def test_a_whole_rope_without_norms(kernel, starts, heads, options):
    step = decoding(starts, heads, **options)
    with running(kernel):
        assert error(step, random_rotary(len(starts), heads[2], heads[2] // 2, True), "gpu") < BFLOAT16_BOUND


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["gpu", "mma"])
def test_a_centred_int8_cache_with_sinks(kernel):
    sample = np.random.default_rng(2).standard_normal((64, 2, 64)) * np.linspace(0.5, 4, 64) + 0.3
    step = decoding([5], (4, 2, 64), cache_dtype="int8", with_sinks=True, key_sample=sample)
    with running(kernel):
        assert error(step, random_rotary(1, 64, pairs=32), "gpu") < INT8_CACHE_BOUND


@pytest.mark.slow
@pytest.mark.parametrize("cache_dtype", ["int8", "bfloat16"])
def test_the_cache_gets_the_very_entries_that_xla_writes(cache_dtype):
    """The rotation is a quarter turn, which rounds nothing."""
    sample = np.random.default_rng(2).standard_normal((64, 2, 64)) * np.linspace(0.5, 4, 64) + 0.3
    step = decoding([33, 7], (2, 2, 64), [1, 0], cache_dtype=cache_dtype, key_sample=sample)
    rotary = Rotary(np.zeros((2, 32), np.float32), np.ones((2, 32), np.float32))
    with running("gpu"):
        q, k, v, cache, sequences = step.operands()
        ours, theirs = (
            jax.device_get(
                jax.jit(partial(fused_attention, implementation=name))(q, k, v, rotary, cache, sequences)[1]
            )
            for name in ("gpu", "xla")
        )
    for got, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(np.float32(got), np.float32(expected))


def engine_step(chip, tokens, heads=BONSAI, cache_dtype="bfloat16", pairs=None):
    """The arguments' shapes for a decoding step with contexts of 65,536. Rounded keys are centred."""
    with dispatch.assume_device(chip):
        cache = jax.eval_shape(lambda: PagedCache.empty(4096, PAGE_SIZE, *heads[1:], cache_dtype))
    if cache_dtype == "int8":
        by_channel = ShapeDtypeStruct(heads[1:], jnp.float32)
        cache = dataclasses.replace(cache, key_offset=by_channel, key_spread=by_channel)
    q, k = (ShapeDtypeStruct((1, tokens, count, heads[2]), jnp.bfloat16) for count in heads[:2])
    table, counts = (ShapeDtypeStruct(shape, jnp.int32) for shape in [(tokens, 2048), (tokens,)])
    angles = ShapeDtypeStruct((1, tokens, pairs or heads[2] // 2), jnp.float32)
    norm = Norm(ShapeDtypeStruct(heads[2:], jnp.bfloat16), 1e-6)
    return q, k, k, Rotary(angles, angles, norm, norm), cache, Sequences(table, counts, counts, decoding=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "sizes", "kernels"),
    [
        ("h100", (1,), 2),
        ("h100", (256, BONSAI, "int8"), 1),
        ("h100", (1, (16, 2, 256), "bfloat16", 32), 2),
        ("h100", (8, (28, 4, 128)), 2),
        ("a100", (8, (16, 4, 256), "int8"), 2),
        ("rtx4090", (1,), 2),
        ("rtx4090", (64, (16, 4, 256)), 1),
        ("rtx5090", (1, (64, 8, 64)), 2),
    ],
)
def test_a_step_compiles_with_no_spill_and_no_scatter(chip, sizes, kernels):
    """The second kernel joins the splits. Neither may be given the page table where it lies, unaligned."""
    *operands, sequences = engine_step(chip, *sizes)
    table = sequences.page_table

    def step(upload, *operands):
        own = dataclasses.replace(operands[-1], page_table=upload[1:].reshape(table.shape))
        return fused_attention(*operands[:-1], own)

    compiled = compile_for(chip, step, ShapeDtypeStruct((1 + table.size,), table.dtype), *operands, sequences)
    compiled.assert_clean()
    text = compiled.executable.as_text()
    assert count_launches(text)["custom-call"] == kernels
    assert "scatter(" not in text and "dynamic_slice_fusion" not in text


@pytest.mark.parametrize(
    ("heads", "pairs", "reason"), [((2, 1, 96), 48, "heads of 96"), ((2, 1, 64), 12, "of 16, not 12")]
)
def test_other_calls_are_declined_by_name(heads, pairs, reason):
    with dispatch.assume_device("h100"), pytest.raises(NotImplementedError, match=reason):
        operands = engine_step("h100", 1, heads, pairs=pairs)
        jax.eval_shape(partial(fused_attention, implementation="gpu"), *operands)
