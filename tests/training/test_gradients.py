"""Each operation on a packed weight has the gradients of the same operation on its dense values."""

import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxq.kernels import quantized_matmul
from jaxq.kernels.matmul import arrange
from jaxq.kernels.weights.bits import pack_bits
from jaxq.kernels.weights.packed import Code, PackedWeight
from jaxq.kernels.weights.split import Split, divide
from jaxq.models.layers.basic import Embedding
from jaxq.training.taps import with_values
from tests.training import tiny

ROWS, COLUMNS = 24, 256
IDS = np.array([[3, 23, 3, 0]])
# The code, the group size, and whether there are two levels of scale.
KINDS = {
    "signs": (Code("sign", 1), 128, False),
    "affine": (Code("unsigned", 3), 64, False),
    "centered": (Code("centered", 4), 32, False),
    "fp8": (Code("float8_e4m3fn", 8), COLUMNS, False),
    "two levels": (Code("unsigned", 4), 32, True),
}


def random_weight(kind):
    """A weight, its float arrays, and a function from those to the dense matrix that uses nothing of jaxq."""
    (code, size, two_levels), rng = KINDS[kind], np.random.default_rng(0)
    codes = rng.integers(0, min(2**code.bits, 120), (ROWS, COLUMNS), np.uint8)
    levels = {
        "sign": 2.0 * codes - 1,
        "centered": codes - 8.0,
        "unsigned": codes,
        "float8_e4m3fn": codes.view(jnp.float8_e4m3fn),
    }[code.kind].astype(np.float32)
    names = ["scales", "biases"][: 1 + (code.kind == "unsigned")]
    small = {name: rng.integers(1, 64, (ROWS, COLUMNS // size), np.int8) for name in names if two_levels}
    shape = ROWS, 1 if two_levels else COLUMNS // size
    floats = {"super_" * two_levels + name: rng.standard_normal(shape, np.float32) for name in names}

    def dense(floats):
        groups = [small[name] * floats[f"super_{name}"] if two_levels else floats[name] for name in names]
        scales, *biases = (jnp.repeat(values, size, axis=1) for values in groups)
        return levels * scales + sum(biases)

    static = {"shape": (ROWS, COLUMNS), "code": code, "group_size": size}
    return PackedWeight(codes=pack_bits(codes, code.bits), **static, **small, **floats), floats, dense


def assert_close(got, expected):
    for one, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(np.asarray(one) - wanted) < 1e-5 * np.linalg.norm(wanted)


def pulled_back(operations, *inputs):
    """Each operation's gradients, for a cotangent that is fixed and uneven."""

    def gradients(operation):
        result, pull_back = jax.vjp(operation, *inputs)
        return pull_back(jnp.cos(jnp.arange(result.size)).reshape(result.shape))

    return list(map(gradients, operations))


@pytest.mark.parametrize("kind", KINDS)
def test_products_look_ups_and_unpacking(kind):
    weight, floats, dense = random_weight(kind)
    x = np.random.default_rng(1).standard_normal((5, COLUMNS), np.float32)

    def laid_out(floats):
        return arrange(dataclasses.replace(weight, **floats))

    def table(floats):
        return with_values(Embedding(ROWS, COLUMNS), {"weight": laid_out(floats)})

    products = [
        lambda x, f: quantized_matmul(x, laid_out(f)),
        lambda x, f: quantized_matmul(x, laid_out(f), "int8", "xla"),
        lambda x, f: table(f).attend(x),
    ]
    got, (expected,) = jax.jit(
        lambda *inputs: (pulled_back(products, *inputs), pulled_back([lambda x, f: x @ dense(f).T], *inputs))
    )(x, floats)
    assert_close(got, [expected] * len(products))
    reads = [lambda f: laid_out(f).unpack(), lambda f: table(f)(IDS, jnp.float32)]
    assert_close(
        *jax.jit(lambda f: [pulled_back(ops, f) for ops in (reads, [dense, lambda f: dense(f)[IDS]])])(floats)
    )


@pytest.mark.parametrize("dimension", ["out", "in"])
def test_a_product_over_two_devices(dimension):
    weight, floats, dense = random_weight("affine")
    x = np.random.default_rng(1).standard_normal((5, COLUMNS), np.float32)
    whole = PackedWeight.abstract(weight.shape, weight.code, weight.group_size, np.float32)
    split = Split(dimension, Mesh(jax.devices()[:2], ("tensor",)), "tensor")
    divided = divide(whole, lambda start, stop: jax.tree.map(lambda a: a[start:stop], weight), split)

    def product(x, floats):
        parts = dataclasses.replace(divided.parts, **floats)
        return dataclasses.replace(divided, parts=parts).multiply(x, quantized_matmul)

    own = {name: getattr(divided.parts, name) for name in floats}
    [(by_x, by_part)] = jax.device_get(jax.jit(lambda *inputs: pulled_back([product], *inputs))(x, own))
    joined = {name: np.concatenate(parts, int(dimension == "in")) for name, parts in by_part.items()}
    expected = jax.jit(lambda *inputs: pulled_back([lambda x, f: x @ dense(f).T], *inputs))(x, floats)
    assert_close((by_x, joined), expected)


@pytest.mark.heavy
def test_the_manuals_example_lowers_its_loss(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/quantizing/own-loop.md").read_text(encoding="utf-8")
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if "jax.grad" in code)
    folder, names = tiny.write_model(tmp_path / "tiny"), {}
    exec(example.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(str(folder))), names)
    logits = names["model"].logits(names["ids"][0, :-1])
    after = -np.take_along_axis(jax.nn.log_softmax(logits), names["ids"][0, 1:, None], axis=1).mean()
    assert after < 0.95 * jax.jit(names["loss"])(names["start"])
