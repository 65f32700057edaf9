"""The conformance suite of paged attention and its cache."""

import dataclasses
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxq.kernels import native
from jaxq.kernels.attention.paged import (
    PAGE_SIZE,
    PagedCache,
    Sequences,
    cpu,
    paged_attention,
    paged_implementation,
    reference,
)
from jaxq.kernels.attention.paged.queries import prepare
from tests.kernels.attention_cases import (
    ACCELERATORS,
    BFLOAT16_BOUND,
    BOUNDS,
    exact_attention,
    gaussian,
    relative_error,
    running,
)

IMPLEMENTATIONS = ("xla", "cpu", *ACCELERATORS)
INT8_CACHE_BOUND = 0.015

write = jax.jit(PagedCache.write)


def poisoned(cache):
    """NaN in every slot, as a failed request may leave behind."""
    stale = {
        name: np.full(array.shape, 77 if array.dtype == np.int8 else np.nan, array.dtype)
        for name in ("keys", "values", "key_scales", "value_scales")
        if (array := getattr(cache, name)) is not None
    }
    return dataclasses.replace(cache, **stale)


def filled(k, v, lengths, dtype, page_size=PAGE_SIZE, key_sample=None):
    """A cache with the first `lengths` tokens of `k` and `v` in shuffled pages, and its page table."""
    count, tokens, kv_heads, head_dim = k.shape
    entries = -(-tokens // page_size) + 1
    table = np.random.default_rng(0).permutation(count * entries).reshape(count, entries).astype(np.int32)
    table[np.arange(entries) * page_size >= np.array(lengths)[:, None]] = -5
    cache = poisoned(PagedCache.empty(count * entries, page_size, kv_heads, head_dim, dtype, key_sample))
    return write(cache, k, v, Sequences(table, np.zeros(count, np.int32), np.int32(lengths))), table


def step_error(implementation, q, k, v, starts, counts, dtype, precision="float", **options):
    """The largest of the sequences' errors, for one step of `q` over the keys up to its end."""
    starts, counts = np.int32(starts), np.int32(counts)
    with running(implementation):
        cache, table = filled(k, v, (starts + counts) * (counts > 0), dtype, **options)
        got = np.asarray(
            paged_attention(q, cache, Sequences(table, starts, counts), precision, implementation)
        )
    steps = np.arange(q.shape[1])
    real = steps < counts[:, None]
    visible = np.arange(k.shape[1]) <= (starts[:, None] + steps)[..., None]
    want = exact_attention(q, k, v, (visible & real[..., None])[:, None])
    assert got.dtype == q.dtype
    assert not got[~real].any()
    return np.max([relative_error(got[row], want[row]) for row in np.flatnonzero(counts)])


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("dtype", "precision", "heads", "head_dim", "least", "most"),
    [
        ("bfloat16", "float", (4, 1), 128, 0, BFLOAT16_BOUND),
        ("int8", "float", (6, 2), 64, 3e-3, INT8_CACHE_BOUND),
        ("int8", "int8", (2, 2), 40, 3e-3, BOUNDS["int8"]),
        ("bfloat16", "int8", (3, 1), 64, 5e-3, BOUNDS["int8"]),
        ("bfloat16", "fp8", (4, 1), 64, 0.02, BOUNDS["fp8"]),
    ],
)
def test_decoding(implementation, dtype, precision, heads, head_dim, least, most):
    shapes = (4, 1, heads[0], head_dim), *[(4, 300, heads[1], head_dim)] * 2
    q, k, v = gaussian(0, *shapes, dtype=jnp.bfloat16)
    error = step_error(implementation, q, k, v, [0, 299, 17, 64], [1, 1, 0, 1], dtype, precision)
    assert least <= error < most


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_prefill_from_any_start(implementation):
    q, k, v = gaussian(1, (2, 48, 3, 64), *[(2, 290, 1, 64)] * 2, dtype=jnp.bfloat16)
    with running(implementation):
        if paged_implementation(q, PagedCache.empty(2, PAGE_SIZE, 1, 64, "int8")) == "xla" != implementation:
            pytest.skip("this kernel only decodes")
    assert step_error(implementation, q, k, v, [0, 243], [48, 41], "int8") < INT8_CACHE_BOUND


@pytest.mark.parametrize("implementation", ["xla", "cpu"])
@pytest.mark.parametrize(("page_size", "tokens"), [(PAGE_SIZE, 1), (7, 70), (200, 3)])
def test_float32_is_reference_arithmetic(implementation, page_size, tokens):
    q, k, v = gaussian(2, (2, tokens, 4, 24), *[(2, 400, 2, 24)] * 2)
    error = step_error(implementation, q, k, v, [330, 126], [tokens] * 2, "float32", page_size=page_size)
    assert error < BOUNDS["float"]


@pytest.mark.parametrize("implementation", ["xla", "cpu"])
@pytest.mark.parametrize(("dtype", "precision"), [("int8", "float"), ("bfloat16", "int8")])
def test_keys_with_large_offsets_survive_8_bits(implementation, dtype, precision):
    q, k, v, sample = gaussian(3, (1, 8, 4, 64), *[(1, 100, 2, 64)] * 2, (64, 2, 64))
    offsets = np.zeros((2, 64), np.float32)
    offsets[0, :3], offsets[1, 60:] = 400, -130
    error = partial(step_error, implementation, q, k + offsets, v, [92], [8], dtype, precision)
    assert error() > 0.2
    assert error(key_sample=sample + offsets) < BOUNDS["int8"]


@pytest.mark.parametrize("implementation", ["xla", "cpu"])
def test_large_magnitudes_stay_finite(implementation):
    q, k, v = (1e4 * x for x in gaussian(4, (2, 1, 4, 24), *[(2, 400, 2, 24)] * 2))
    assert step_error(implementation, q, k, v, [330, 126], [1, 1], "float32") < BOUNDS["float"]


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float32", "int8"), ("float16", "fp8"), ("bfloat16", "float"), ("int8", "int8")]
)
def test_every_instruction_set_computes_the_definition(dtype, precision):
    q, k, v = gaussian(5, (1, 50, 2, 96), *[(1, 200, 1, 96)] * 2)
    cache, table = filled(k, v, [170], dtype)
    sequences = Sequences(table, np.int32([120]), np.int32([50]))

    @jax.jit
    def attend(q, cache):
        queries = prepare(q, cache, sequences, precision, 1)
        kernels = [cpu.attend(queries, cache, name) for name in native.instruction_sets()]
        return reference.attend(queries, cache), kernels

    want, results = attend(q, cache)
    assert results
    for got in results:
        assert relative_error(got, want) < BOUNDS["float"]


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float32", "float"), ("bfloat16", "int8"), ("int8", "float")]
)
def test_on_the_cpu_no_bit_depends_on_the_batch_or_on_the_steps(dtype, precision):
    q, k, v, sample = gaussian(6, (9, 300, 6, 64), *[(9, 300, 2, 64)] * 2, (8, 2, 64))
    table = np.arange(90, dtype=np.int32).reshape(9, 10)

    @jax.jit
    def step(cache, q, k, v, sequences):
        cache = cache.write(k, v, sequences)
        return cache, paged_attention(q, cache, sequences, precision)

    def run(steps):
        """Sequence 0's outputs. Each step names its sequences, its padded size and its real size."""
        cache, start, outputs = PagedCache.empty(90, PAGE_SIZE, 2, 64, dtype, sample), 0, []
        for rows, size, real in steps:
            tokens = np.ix_(rows, np.minimum(start + np.arange(size), 299))
            sequences = Sequences(table[rows], np.int32([start] * len(rows)), np.int32([real] * len(rows)))
            cache, output = step(cache, q[tokens], k[tokens], v[tokens], sequences)
            outputs.append(np.asarray(output)[rows.index(0), :real])
            start += real
        return np.concatenate(outputs)

    alone, crowd = ([0], 1, 1), ([3, 1, 4, 5, 0, 2, 6, 8, 7], 1, 1)
    in_pieces = [([0], 300, 125), *[alone, crowd] * 3, ([0], 300, 160), *[crowd, alone, alone] * 3]
    np.testing.assert_array_equal(run(in_pieces), run([([0], 300, 300)]))


def test_padding_and_positions_outside_the_table_write_nothing():
    k, v = gaussian(7, *[(3, 4, 1, 32)] * 2)
    table = np.int32([[2], [0], [1]])
    cache = write(
        PagedCache.empty(3, 4, 1, 32, "float32"), k, v, Sequences(table, *np.int32([[1, 0, 3], [2, 0, 4]]))
    )
    want = np.zeros((3, 4, 32), np.float32)
    want[2, 1:3], want[1, 3] = v[0, :2, 0], v[2, 0, 0]
    np.testing.assert_array_equal(cache.values[:, 0], want)


@pytest.mark.parametrize("implementation", ["xla", "cpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_step_neither_copies_nor_converts_the_cache(implementation, dtype):
    def step(cache, q, k, sequences):
        cache = cache.write(k, k, sequences)
        return cache, paged_attention(q, cache, sequences, implementation=implementation)

    cache = jax.eval_shape(lambda: PagedCache.empty(4099, PAGE_SIZE, 3, 64, dtype))
    sequences = Sequences(np.zeros((2, 2048), np.int32), *np.ones((2, 2), np.int32))
    operands = (cache, *gaussian(0, (2, 1, 9, 64), (2, 1, 3, 64)), sequences)
    compiled = jax.jit(step, donate_argnums=0).lower(*operands).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.keys.size // 16
    entry = compiled.as_text().partition("ENTRY")[2]
    assert not re.search(r"\[4099,\S+ copy\(|= \w+\[4099,\S+ convert\(", entry)


@pytest.mark.parametrize("implementation", ["xla", "cpu"])
def test_a_cache_divided_by_head_stays_divided(implementation):
    q, k, v = gaussian(8, (2, 1, 4, 32), *[(2, 40, 2, 32)] * 2)
    cache, table = filled(k, v, [40, 9], "int8")
    sequences = Sequences(table, np.int32([39, 8]), np.int32([1, 1]))

    @jax.jit
    def step(cache):
        written = cache.write(v[:, :1], k[:, :1], sequences)
        return paged_attention(q, written, sequences, implementation=implementation)

    by_head = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("tensor",)), PartitionSpec(None, "tensor"))
    divided = jax.device_put(cache, by_head)
    compiled = step.lower(divided).compile()
    assert not re.search("all-gather|all-reduce|all-to-all", compiled.as_text())
    assert relative_error(compiled(divided), step(cache)) < BOUNDS["float"]


def test_mistakes_are_named():
    cache, sequences = PagedCache.empty(2, 4, 2, 8, "float32"), Sequences(*map(np.int32, ([[0]], [0], [1])))
    with pytest.raises(ValueError, match="cannot hold uint8"):
        PagedCache.empty(2, 4, 2, 8, "uint8")
    with pytest.raises(ValueError, match=r"key_sample is \[2, 8\]"):
        PagedCache.empty(2, 4, 2, 8, "int8", np.ones((2, 8)))
    with pytest.raises(ValueError, match=r"k is \[1, 1, 1, 8\]"):
        cache.write(np.ones((1, 1, 1, 8)), np.ones((1, 1, 1, 8)), sequences)
    with pytest.raises(ValueError, match="a multiple of 2 heads"):
        paged_attention(np.ones((1, 1, 3, 8)), cache, sequences)
    with pytest.raises(ValueError, match="q has 2 sequences"):
        paged_attention(np.ones((2, 1, 2, 8)), cache, sequences)
    with pytest.raises(NotImplementedError, match="laid out for another device"):
        paged_attention(np.ones((1, 1, 2, 8)), cache, sequences, implementation="tpu")
