"""The conformance suite of the gated delta rule and its convolution, against a recurrence in float64."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxq.kernels.backends import native
from jaxq.kernels.delta_rule import causal_conv, cpu, example, gated_delta_rule
from jaxq.kernels.delta_rule.chunks import DeltaOperands
from jaxq.kernels.sequences import Sequences
from tests.kernels.attention.attention_cases import ACCELERATORS, gaussian, relative_error, running
from tests.kernels.backends.gpu_harness import compile_for
from tests.kernels.backends.tpu_harness import lower_for
from tests.kernels.quick import compiled_quickly

heavy = pytest.mark.heavy
IMPLEMENTATIONS = ("cpu", pytest.param("xla", marks=heavy))
BOUND = 2e-6

# Slot 0 is read twice and stays, slot 7 holds NaN that a new sequence must not see, and slot 8 is left alone.
SLOTS = np.int32([[0, 1], [7, 7], [-3, 99], [0, 2], [3, 3], [4, 5]])
STEPS = {
    "decoding": (6, Sequences(SLOTS, *np.int32([[9, 0, 5, 9, 2, 40], [1, 1, 0, 1, 1, 1]]), decoding=True)),
    "mixed": (150, Sequences(SLOTS, *np.int32([[9, 0, 5, 9, 2, 31], [1, 70, 0, 2, 1, 66]]))),
}


@pytest.fixture(autouse=True, scope="module")
def tiny_programs():
    with compiled_quickly():
        yield


def operands(batch, tokens, key_heads=2, value_heads=4, dk=24, dv=32):
    """The keys are much alike, which is hardest on the chunked form. Decays range from none to total."""
    keys, gates = (batch, tokens, key_heads, dk), (batch, tokens, value_heads)
    q, k, v, log_decay, beta = gaussian(0, keys, keys, (*gates, dv), gates, gates)
    k = (k + 2) / np.linalg.norm(k + 2, axis=-1, keepdims=True)
    return DeltaOperands(q, k, v, -np.exp(3 * log_decay - 5), 1 / (1 + np.exp(-2 * beta)))


def recurrence(q, k, v, log_decay, beta, state):
    q, k = (np.repeat(array, v.shape[1] // k.shape[1], axis=1) for array in (q, k))
    state, outputs = np.float64(state), np.zeros(v.shape)
    for t in range(len(v)):
        state = state * np.exp(np.float64(log_decay[t]))[:, None, None]
        update = beta[t][:, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state = state + np.einsum("hk,hv->hkv", k[t], update)
        outputs[t] = np.einsum("hk,hkv->hv", q[t], state)
    return outputs, state


def convolution(weight, x, state):
    inputs = np.concatenate([state, x], dtype=np.float64)
    channels = [np.correlate(inputs[:, channel], taps) for channel, taps in enumerate(weight)]
    return np.stack(channels, axis=1), inputs[len(x) :]


def stale_pool(*shape):
    (pool,) = gaussian(1, (9, *shape))
    pool[7] = np.nan
    return pool


def assert_step(definition, arrays, pool, sequences, results):
    """`results` are the output and the pool after one replica's step."""
    (output,), written = jax.device_get(results)
    offsets = np.arange(6) if sequences.decoding else np.cumsum(sequences.counts) - sequences.counts
    padding, untouched = np.ones(len(output), bool), np.ones(len(pool), bool)
    for row in np.flatnonzero(sequences.counts):
        own, (source, target) = slice(offsets[row], offsets[row] + sequences.counts[row]), SLOTS[row]
        state = pool[source] if sequences.starts[row] else np.zeros_like(pool[0])
        want, state = definition(*(array[0, own] for array in arrays), state)
        assert relative_error(output[own], want) < BOUND
        assert relative_error(written[target], state) < BOUND
        padding[own], untouched[target] = False, False
    assert not output[padding].any()
    np.testing.assert_array_equal(written[untouched], pool[untouched])


@heavy
def test_whole_sequences_go_on_from_a_state():
    tokens, (state,) = operands(2, 150, dv=8), gaussian(1, (2, 4, 24, 8))
    for given, start in [(state, state), (None, 0 * state)]:
        results = gated_delta_rule(*tokens, given)
        for row in range(2):
            wanted = recurrence(*(array[row] for array in tokens), start[row])
            for got, want in zip(results, wanted, strict=True):
                assert relative_error(np.asarray(got)[row], want) < BOUND


@heavy
def test_gradients_match_differences_of_the_recurrence():
    tokens, state = operands(1, 70, dv=8), np.zeros((4, 24, 8))
    weights, *directions = gaussian(2, tokens.v.shape, *(array.shape for array in tokens))
    gradients = jax.jit(jax.grad(lambda tokens: (gated_delta_rule(*tokens)[0] * weights).sum()))(tokens)
    for name, gradient, direction in zip(DeltaOperands._fields, gradients, directions, strict=True):
        ends = [
            tokens._replace(**{name: getattr(tokens, name) + np.float64(direction) * h})
            for h in (1e-6, -1e-6)
        ]
        high, low = ((recurrence(*(array[0] for array in end), state)[0] * weights).sum() for end in ends)
        assert np.vdot(gradient, direction) == pytest.approx((high - low) / 2e-6, rel=1e-3), name


@pytest.mark.parametrize(
    ("step", "implementation"),
    [
        *((step, "cpu") for step in STEPS),
        *(pytest.param("decoding", name, marks=heavy) for name in ("xla", *ACCELERATORS)),
        pytest.param("mixed", "xla", marks=heavy),
        *(pytest.param("mixed", name, marks=pytest.mark.slow) for name in ACCELERATORS),
    ],
)
def test_a_flat_batch_updates_its_slots(step, implementation):
    count, sequences = STEPS[step]
    dk, dv = (24, 160) if implementation in ("cpu", "xla") else (128, 128)
    tokens, pool = operands(1, count, dk=dk, dv=dv), stale_pool(4, dk, dv)
    for array in tokens:
        array[0, 2 if sequences.decoding else 140] = np.nan  # padding
    with running(implementation):
        results = gated_delta_rule(*tokens, pool, sequences, implementation=implementation)
        assert_step(recurrence, tokens, pool, sequences, results)


# The first sequence writes over the slot that it started from, and the second starts from zeros.
EVERY_STATE = Sequences(
    np.int32([[2, 0, 1, 2], [7, 7, 4, 0], [0] * 4, [5, 6, 0, 0]]), *np.int32([[9, 0, 5, 31], [3, 2, 0, 1]])
)


def assert_every_state(definition, arrays, pool, results):
    (output,), written = jax.device_get(results)
    want, token = np.float64(pool), 0
    for slots, start, count in zip(
        EVERY_STATE.page_table, EVERY_STATE.starts, EVERY_STATE.counts, strict=True
    ):
        state = pool[slots[0]] if start else np.zeros_like(pool[0])
        for slot in slots[1 : 1 + count]:
            own, state = definition(*(array[0, token : token + 1] for array in arrays), state)
            assert relative_error(output[token : token + 1], own) < BOUND
            want[slot], token = state, token + 1
    assert not output[token:].any()
    assert all(relative_error(got, own) < BOUND for got, own in zip(written, want, strict=True))


@pytest.mark.parametrize(
    "implementation",
    ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("xla", *ACCELERATORS))],
)
def test_a_wider_table_keeps_the_state_after_every_token(implementation):
    dk, dv = (128, 128) if implementation in ACCELERATORS else (24, 32)
    tokens, pool = operands(1, 8, dk=dk, dv=dv), stale_pool(4, dk, dv)
    with running(implementation):
        results = gated_delta_rule(*tokens, pool, EVERY_STATE, implementation=implementation)
        assert_every_state(recurrence, tokens, pool, results)
    if implementation not in ACCELERATORS:
        (x, weight), pool = gaussian(3, (1, 8, 40), (40, 4)), stale_pool(3, 40)
        results = causal_conv(x, weight, pool, EVERY_STATE, implementation=implementation)
        assert_every_state(partial(convolution, weight), [x], pool, results)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_one_sequences_nan_reaches_no_other(implementation):
    tokens, pool = operands(1, 150, dv=160), stale_pool(4, 24, 160)
    tokens.k[0, 69] = np.nan
    output = np.asarray(gated_delta_rule(*tokens, pool, STEPS["mixed"][1], implementation=implementation)[0])
    assert np.isnan(output[0, 69]).all()
    assert np.isfinite(output[0, 71:]).all()


def test_every_instruction_set_computes_the_definition():
    tokens, pool, sequences = operands(1, 150, dv=160), stale_pool(4, 24, 160), STEPS["mixed"][1]
    assert native.instruction_sets()
    for name in native.instruction_sets():
        advance = jax.jit(partial(cpu.advance, instruction_set=name))
        output, written = jax.device_get(
            advance(DeltaOperands(*(array[0] for array in tokens)), pool, sequences)
        )
        assert_step(recurrence, tokens, pool, sequences, ([output[:140]], written))


def test_on_the_cpu_no_bit_depends_on_the_batch_or_on_cuts_between_pages():
    tokens, pool = operands(1, 150, dv=160), stale_pool(4, 24, 160)

    def step(pool, start, count, others):
        """Tokens from `start`, after so many of another sequence."""
        sequences = Sequences(SLOTS, *np.int32([[3, start, 0, 0, 0, 0], [others, count, 0, 0, 0, 0]]))
        moved = (np.roll(array, others - start, axis=1) for array in tokens)
        output, pool = gated_delta_rule(*moved, pool, sequences)
        return np.asarray(output)[0, others : others + count], pool

    whole, _ = step(pool, 0, 140, 0)
    first, pool = step(pool, 0, 96, 5)
    np.testing.assert_array_equal(np.concatenate([first, step(pool, 96, 44, 1)[0]]), whole)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("step", STEPS)
def test_the_convolution_of_a_flat_batch(step, implementation):
    count, sequences = STEPS[step]
    (x, weight), pool = gaussian(3, (1, count, 1030), (1030, 4)), stale_pool(3, 1030)
    results = causal_conv(x, weight, pool, sequences, implementation=implementation)
    assert_step(partial(convolution, weight), [x], pool, sequences, results)


def test_the_convolution_of_whole_sequences():
    x, weight = gaussian(3, (1, 9, 10), (10, 4))
    first, state = causal_conv(x[:, :2], weight)
    rest, state = causal_conv(x[:, 2:], weight, state)
    want, last = convolution(weight, x[0], np.zeros((3, 10)))
    assert relative_error(np.concatenate([first, rest], axis=1)[0], want) < BOUND
    np.testing.assert_array_equal(state, last[None])


@heavy
@pytest.mark.parametrize("count", [1, 150])
def test_a_step_copies_no_pool(count):
    def layer(pools, x, weight, tokens, sequences):
        return causal_conv(x, weight, pools[0], sequences), gated_delta_rule(*tokens, pools[1], sequences)

    sequences = STEPS["decoding" if count == 1 else "mixed"][1]
    pools = [jax.ShapeDtypeStruct((4099, *shape), jnp.float32) for shape in [(3, 256), (4, 24, 32)]]
    arguments = (pools, *gaussian(0, (1, count, 256), (256, 4)), operands(1, count), sequences)
    compiled = jax.jit(layer, donate_argnums=0).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pools[0].size
    assert not re.search(r"\[4099,\S+ copy\(", compiled.as_text())


@heavy
def test_replicas_and_heads_divide_over_a_mesh():
    """One key head is too few for two devices, and is repeated."""
    tokens, pool, sequences = operands(2, 150, key_heads=1), stale_pool(4, 24, 32), STEPS["mixed"][1]
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "tensor"))

    def placed(tree, *spec):
        return jax.device_put(tree, NamedSharding(mesh, PartitionSpec("data", *spec)))

    pools, both = jax.tree.map(lambda array: np.concatenate([array, array]), (pool, sequences))
    arguments = (
        *placed(tokens[:2]),
        *placed(tokens[2:], None, "tensor"),
        placed(pools, "tensor"),
        placed(both),
    )
    compiled = jax.jit(gated_delta_rule).lower(*arguments).compile()
    assert not re.search("all-gather|all-reduce|all-to-all", compiled.as_text())
    output, written = jax.device_get(compiled(*arguments))
    assert_step(recurrence, [array[1:] for array in tokens], pool, sequences, (output[1:], written[9:]))


@heavy
def test_the_self_checks_example_agrees_with_the_reference():
    run = example.example(np.random.default_rng(0), **dict(example.cases(jnp.float32))["decoding"])
    assert 0 < relative_error(run("cpu"), run("xla")) < BOUND


@heavy
@pytest.mark.parametrize("chip", ["v5e", "h100", pytest.param("rtx4090", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "columns", [2, pytest.param(17, marks=pytest.mark.slow)], ids=["decoding", "verifying"]
)
def test_single_tokens_and_drafts_reach_the_accelerators_kernel(chip, columns):
    sequences = Sequences(np.zeros((64, columns), np.int32), *np.ones((2, 64), np.int32), columns == 2)
    pool = jax.ShapeDtypeStruct((256, 32, 128, 128), jnp.float32)
    arguments = (*operands(1, 64, 16, 32, 128, 128), pool, sequences)
    if chip == "v5e":
        assert 'kernel_name = "delta_rule"' in lower_for(chip, gated_delta_rule, *arguments)
        return
    compiled = compile_for(chip, gated_delta_rule, *arguments)
    compiled.assert_clean()
    # The 64 states would take 128 MiB.
    assert compiled.temporary_bytes < 2**23


def test_mistakes_are_named():
    tokens, sequences = operands(1, 6, dv=8), STEPS["decoding"][1]
    with pytest.raises(ValueError, match="3 heads, which is not a multiple of k's 2"):
        gated_delta_rule(*operands(1, 6, value_heads=3))
    with pytest.raises(ValueError, match=r"beta is \[1, 6\]"):
        gated_delta_rule(*tokens[:4], np.ones((1, 6)))
    with pytest.raises(ValueError, match="need a pool"):
        gated_delta_rule(*tokens, None, sequences)
    with pytest.raises(ValueError, match=r"not float32\[9, 4, 24, 8\]"):
        gated_delta_rule(*tokens, stale_pool(4, 8, 24), sequences)
    with pytest.raises(NotImplementedError, match="multiple of 32, not 8"):
        gated_delta_rule(*tokens, stale_pool(4, 24, 8), sequences, implementation="cpu")
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside the step's tokens or the pool"):
        jax.block_until_ready(gated_delta_rule(*operands(1, 6), stale_pool(4, 24, 32)[:7], sequences))
    with pytest.raises(ValueError, match=r"weight is \[4, 10\]"):
        causal_conv(np.ones((1, 6, 10)), np.ones((4, 10)))
