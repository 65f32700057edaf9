"""Fused attention on the CPU and as XLA, against NumPy in float64."""

import dataclasses
from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxq.kernels.backends import dispatch, native
from jaxq.kernels.fused_attention import cpu, fused_attention
from jaxq.kernels.fused_attention.rotary import Rotary
from jaxq.kernels.norm import Norm
from tests.kernels.paged_attention.paged_cases import INT8_CACHE_BOUND, Step
from tests.kernels.quick import compiled_quickly

MIXED = {"starts": [70, 0, 3, 150], "counts": [1, 0, 40, 5], "tokens": 50}
DECODING = {"starts": [31, 9, 200], "counts": [1, 0, 1], "tokens": 4, "decoding": True}


@pytest.fixture(autouse=True, scope="module")
def quickly():
    with compiled_quickly():
        yield


def random_rotary(tokens, head_dim, pairs, plain=False):
    rng = np.random.default_rng(1)
    angles = rng.uniform(-np.pi, np.pi, (1, tokens, pairs)).astype(np.float32)
    if plain:
        return Rotary(np.cos(angles), np.sin(angles))
    q_gain, k_gain = rng.uniform(0.5, 1.5, (2, head_dim)).astype(np.float32)
    norms = Norm(q_gain.astype(ml_dtypes.bfloat16), 0.3), Norm(k_gain - 1, 1e-6, 1.0)
    return Rotary(np.cos(angles), np.sin(angles), *norms, np.float32(rng.uniform(1, 1.3, (1, tokens))))


def turned(x, norm, rotary):
    """As complex numbers."""
    x, pairs = np.float64(x), rotary.cos.shape[-1]
    if norm:
        x = (
            x
            / np.sqrt((x**2).mean(-1, keepdims=True) + norm.epsilon)
            * (norm.offset + np.float64(norm.weight))
        )
    z = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * (rotary.cos + 1j * rotary.sin)[:, :, None]
    return np.concatenate([z.real, z.imag, x[..., 2 * pairs :]], -1)


def error(step, rotary, implementation="cpu"):
    """Of the output. `step` is given the turned queries and keys, from which it computes the exact one."""
    q, k, v, cache, sequences = step.operands()
    options = {"window": step.window, "sinks": step.sinks, "scale": step.scale}
    attend = partial(fused_attention, implementation=implementation, **options)
    output, _ = jax.jit(attend)(q, k, v, rotary, cache, sequences)
    scales = 1 if rotary.query_scales is None else rotary.query_scales[..., None, None]
    step.q = (turned(q, rotary.q_norm, rotary) * scales).astype(q.dtype)
    keys = turned(k, rotary.k_norm, rotary)
    step.k = np.array(step.k)
    for row, (start, count, offset) in enumerate(zip(step.starts, step.counts, step.offsets, strict=True)):
        step.k[row, start : start + count] = keys[0, offset : offset + count]
    return step.error_of(np.asarray(output))


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_norms_scales_and_a_partial_rope(implementation):
    step = Step(**MIXED, heads=(6, 2, 64), dtype="float32", window=50, with_sinks=True, scale=0.2)
    assert error(step, random_rotary(50, 64, pairs=12), implementation) < 1e-5


@pytest.mark.parametrize("instruction_set", native.instruction_sets())
def test_decoding_into_bfloat16(instruction_set, monkeypatch):
    monkeypatch.setattr(cpu, "attend", partial(cpu.attend, instruction_set=instruction_set))
    # The window tells the traces apart, and is too long to matter.
    window = 210 + native.instruction_sets().index(instruction_set)
    step = Step(**DECODING, heads=(3, 1, 32), dtype="float32", cache_dtype="bfloat16", window=window)
    assert error(step, random_rotary(4, 32, pairs=16, plain=True)) < 0.005


def test_a_centred_int8_cache_with_sinks():
    sample = np.random.default_rng(2).standard_normal((64, 2, 32)) * np.linspace(0.5, 4, 32) + 0.3
    step = Step(
        **MIXED, heads=(4, 2, 32), dtype="float32", cache_dtype="int8", with_sinks=True, key_sample=sample
    )
    assert error(step, random_rotary(50, 32, pairs=16)) < INT8_CACHE_BOUND


@pytest.mark.parametrize("cache_dtype", ["bfloat16", "int8"])
def test_the_cache_gets_the_very_entries_that_xla_writes(cache_dtype):
    q, k, v, cache, sequences = Step(
        **MIXED, heads=(2, 2, 32), dtype="float32", cache_dtype=cache_dtype
    ).operands()
    still = Rotary(np.ones((50, 16), np.float32), np.zeros((50, 16), np.float32))
    ours, theirs = (
        jax.jit(partial(fused_attention, implementation=name))(q, k, v, still, cache, sequences)[1]
        for name in ("cpu", "xla")
    )
    for got, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(np.float32(got), np.float32(expected))


def test_tokens_past_the_page_table_are_neither_written_nor_attended():
    q, k, v, cache, sequences = Step([28], [6], 6, heads=(2, 1, 32), dtype="float32").operands()
    short = dataclasses.replace(sequences, page_table=sequences.page_table[:, :1])
    output, written = fused_attention(q, k, v, random_rotary(6, 32, 16), cache, short, implementation="cpu")
    assert np.asarray(output[0, :4]).all() and not output[0, 4:].any()
    assert np.isfinite(written.keys).sum() == 32 * 32


def test_padded_heads_take_the_unfused_kernel():
    with dispatch.recording() as chosen:
        assert (
            error(Step(**DECODING, heads=(2, 1, 24), dtype="float32"), random_rotary(4, 24, 12), None) < 1e-5
        )
    assert chosen == {"fused_attention": {"xla"}, "paged_attention": {"cpu"}}
