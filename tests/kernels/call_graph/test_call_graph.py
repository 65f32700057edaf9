"""A function gives the same bits in graphs as it does call by call."""

import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq.kernels import quantized_matmul
from jaxq.kernels.call_graph import in_graphs
from jaxq.kernels.call_graph.addresses import address_table
from jaxq.kernels.fused_attention import fused_attention
from jaxq.kernels.fused_attention.rotary import Rotary
from jaxq.kernels.fused_matmul import fused_matmuls
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.matmul import arrange
from jaxq.kernels.norm import Norm
from tests.kernels.paged_attention.paged_cases import Step
from tests.kernels.quick import compiled_quickly
from tests.kernels.weights.weight_cases import random_weight

WIDTH = 64
X = np.random.default_rng(0).standard_normal((3, WIDTH), np.float32)


@pytest.fixture(scope="module")
def parameters():
    with compiled_quickly():
        weights = [arrange(random_weight(name, (WIDTH, WIDTH))[0]) for name in ("q4_0", "q8_0")]
        yield weights, jnp.linspace(0.5, 1.5, WIDTH, dtype=jnp.bfloat16)


def in_graphs_and_plainly(function, parameters, *arguments):
    """Asserts that both agree. Gives the compiled program's native calls, by name."""
    leaves, structure = jax.tree.flatten(parameters)
    like = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]

    def of_leaves(leaves, *arguments):
        return function(jax.tree.unflatten(structure, leaves), *arguments)

    table = address_table(leaves)
    program = jax.jit(lambda table, *given: in_graphs(of_leaves, table, like, *given)).lower(
        table, *arguments
    )
    got, expected = program.compile()(table, *arguments), jax.jit(of_leaves)(leaves, *arguments)
    jax.tree.map(np.testing.assert_array_equal, got, expected)
    return re.findall(r"custom_call @(jaxq_\w+)", program.as_text())


def test_a_chain_of_calls_and_reshapes_is_one_call(parameters):
    def chain(parameters, x):
        weights, gain = parameters
        for weight in weights * 3:
            [x] = fused_matmuls(x[None], [weight], Fusion((x[None],), Norm(gain, 1e-6)))
            x = x[0]
        return x

    assert in_graphs_and_plainly(chain, parameters, X) == ["jaxq_call_graph"]


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(parameters, seed):
    """Each step reads any earlier values, so memory is reused while others are live, and XLA cuts graphs."""

    def program(parameters, x):
        (weights, gain), values, rng = parameters, [x], np.random.default_rng(seed)
        for _ in range(24):
            a, b = (values[index] for index in rng.integers(max(0, len(values) - 5), len(values), size=2))
            kind = rng.integers(8)
            if kind == 0:
                values.append(jnp.maximum(a, gain))
            elif kind == 1:
                values += fused_matmuls(a, weights, Fusion((b, gain), Norm(gain, 1e-6)))
            else:
                values += fused_matmuls(a, [weights[kind % 2]], Fusion((b,), Norm(gain, 1e-6)))
        return values[-1], values[rng.integers(len(values))], values[-1], gain

    assert set(in_graphs_and_plainly(program, parameters, X)) == {"jaxq_call_graph"}


def test_a_native_call_inside_a_loop_gets_copies(parameters):
    def looped(parameters, x):
        return jax.lax.map(lambda row: quantized_matmul(row, parameters[0][0]), x)

    assert "jaxq_matmul" in in_graphs_and_plainly(looped, parameters, X)


def test_a_cache_that_is_written_twice_and_still_read(parameters):
    q, k, v, cache, sequences = Step([5, 0], [1, 2], 3, heads=(2, 1, 32), dtype="float32").operands()
    rotary = Rotary(np.ones((3, 16), np.float32), np.zeros((3, 16), np.float32))

    def attend(parameters, q, k, v, cache, sequences):
        first, once = fused_attention(q, k, v, rotary, cache, sequences)
        second, twice = fused_attention(first, v, k, rotary, once, sequences)
        third, beside = fused_attention(second, k, k, rotary, cache, sequences)
        return third, cache, once, twice, beside

    in_graphs_and_plainly(attend, parameters, q, k, v, cache, sequences)


def test_the_table_keeps_its_arrays_until_it_goes():
    memory = np.arange(4096, dtype=np.float32)
    alive, table = weakref.ref(memory), address_table([memory])
    del memory
    gc.collect()
    assert alive() is not None
    del table
    jax.device_put(0).block_until_ready()  # JAX lets go of a buffer's host memory at its next call.
    gc.collect()
    assert alive() is None


def test_a_donated_or_deleted_weight_is_still_read_as_it_was():
    donated, deleted = jnp.arange(4096.0), jnp.arange(4096.0) + 1
    table, like = address_table([donated, deleted]), [jax.ShapeDtypeStruct((4096,), jnp.float32)] * 2
    jax.jit(lambda array: array * 0, donate_argnums=0)(donated).block_until_ready()
    deleted.delete()
    others = [jnp.zeros(4096) for _ in range(8)]
    got = jax.jit(lambda table: in_graphs(lambda held: held[0] + held[1], table, like))(table)
    np.testing.assert_array_equal(got, 2 * np.arange(4096.0) + 1 + others[0])
