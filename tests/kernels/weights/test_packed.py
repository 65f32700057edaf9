"""The packed weight in each of its forms: its values, its rows on the host, and its parts on a mesh."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh

from jaxq.kernels import matmul_implementation, quantized_matmul
from jaxq.kernels.backends import dispatch
from jaxq.kernels.matmul import arrange, quantized_matmuls
from jaxq.kernels.weights.codes import Code
from jaxq.kernels.weights.rotation import Rotation
from jaxq.kernels.weights.rows import join_rows, permute_columns, take_rows
from jaxq.kernels.weights.split import Split, divide
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES, WeightType
from jaxq.models.layers.basic import Embedding, Linear
from jaxq.models.layers.projections import fused_projections
from jaxq.models.parameters import assign, value_of
from jaxq.runtime.random_weights import random_packed
from tests.kernels.quick import compiled_quickly
from tests.kernels.weights.weight_cases import random_weight, transformed


@pytest.fixture(autouse=True, scope="module")
def quickly():
    with compiled_quickly():
        yield


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def assert_close(got, expected, tolerance=2e-6):
    assert np.shape(got) == np.shape(expected)
    assert np.linalg.norm(np.asarray(got, float) - expected) <= tolerance * np.linalg.norm(expected)


def assert_same(got, expected):
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), jax.device_get(got), expected)


def described(weight):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), weight)


unpack = jax.jit(lambda weight: weight.unpack())


def test_every_type_unpacks_to_its_values():
    cases = {name: random_weight(name) for name in WEIGHT_TYPES}
    unpacked = jax.jit(lambda weights: {name: weight.unpack() for name, weight in weights.items()})(
        {name: weight for name, (weight, _) in cases.items()}
    )
    for name, (weight, dense) in cases.items():
        weight.check()
        assert_close(unpacked[name], dense, 1e-7)
        if weight.biases is None and WEIGHT_TYPES[name].scale_dtype != "float32":
            np.testing.assert_array_equal(unpacked[name], dense, err_msg=name)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", "gptq4", "q4_k"])
def test_scales_on_the_host_are_those_on_the_device(name):
    weight, _ = random_weight(name)
    on_host = weight.group_scales(), weight.group_biases()
    assert isinstance(on_host[0], np.ndarray)
    assert_same(jax.jit(lambda weight: (weight.group_scales(), weight.group_biases()))(weight), on_host)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", "gptq4", "iq2_xs"])
def test_random_weights_keep_activations_near_one(name):
    spec = permute_columns(WEIGHT_TYPES[name].describe((32, 256)), np.arange(256)[::-1])
    weight = random_packed(0, spec)
    assert sorted(np.asarray(weight.order)) == list(range(256))
    assert 0.5 < np.linalg.norm(np.asarray(unpack(weight)), axis=1).mean() < 2


@pytest.mark.parametrize("kernel", ["cpu", "tpu", "gpu"])
def test_a_type_that_no_kernel_lists_runs_on_the_reference(kernel):
    weight, dense = random_weight(WeightType(Code.of_levels(normal(32)), 32))
    assert matmul_implementation(weight) == "xla"
    assert_close(quantized_matmul(normal(2, 256), weight), normal(2, 256) @ dense.T)
    with pytest.raises(NotImplementedError, match="5-bit table"):
        matmul_implementation(weight, implementation=kernel)


TRANSFORMS = {
    "permuted": {"block": 0},
    "rotated": {"permuted": False, "block": 128},
    "regular": {"permuted": False, "block": 64, "kind": "regular", "signed": False},
    "both": {},
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transformed_weight_is_its_true_matrix(transform):
    weight, dense = transformed(*random_weight("q2_0"), **TRANSFORMS[transform])
    plain, plain_dense = random_weight("q2_0", seed=1)
    x, rows = normal(3, 256), np.array([5, 0, 18])

    @jax.jit
    def uses(weight):
        arranged = arrange(weight)
        products = quantized_matmuls(x, [arranged, arranged, plain], "float")
        by_x = jax.grad(lambda x: quantized_matmul(x, arranged, "float").sum())(x)
        return arranged.neutral(), arranged.take(rows).unpack(), products, by_x[0]

    restored, taken, products, by_x = uses(weight)
    assert_same(restored, weight)
    assert_close(taken, dense[rows])
    assert_close(products, [x @ matrix.T for matrix in (dense, dense, plain_dense)])
    assert_close(by_x, dense.sum(0))


@pytest.mark.parametrize("chip", ["cpu", "h100"])
def test_both_forms_of_the_rotation_are_the_hadamard_matrix(chip):
    weight, stored = random_weight("int8", (3, 128))
    for block, kind in [(2, "sylvester"), (128, "sylvester"), (64, "regular")]:
        rotated, dense = transformed(weight, stored, permuted=False, block=block, kind=kind)
        with dispatch.assume_device(chip):
            assert_close(jax.jit(rotated.rotation.apply)(dense), stored)


def test_rows_and_columns_move_on_the_host():
    weight, dense = transformed(*random_weight("nvfp4"))
    rows, columns = np.array([3, 3, 18, 0]), np.random.default_rng(0).permutation(256)

    def moved(tensor):
        return permute_columns(join_rows([take_rows(tensor, rows), take_rows(tensor, slice(2, 9))]), columns)

    expected = np.concatenate([dense[rows], dense[2:9]])[:, columns]
    np.testing.assert_array_equal(moved(dense), expected)
    assert_close(unpack(moved(weight)), expected)
    assert moved(described(weight)) == described(moved(weight))
    assert moved(described(dense)) == described(expected)


@pytest.mark.parametrize(
    ("name", "moves"), [("q5_1", True), ("nvfp4", True), ("int8", True), ("q4_k", False)]
)
def test_whole_groups_move_and_leave_no_permutation(name, moves):
    weight, dense = random_weight(name, (3, 256))
    columns = np.arange(256).reshape(4, 64)[[2, 0, 3, 1]].ravel()
    moved = permute_columns(weight, columns)
    assert (moved.order is None) == moves
    assert permute_columns(described(weight), columns) == described(moved)
    assert_close(unpack(moved), dense[:, columns])
    assert_same(permute_columns(moved, np.argsort(columns)), weight)


def test_unlike_rows_are_not_joined():
    weight, dense = transformed(*random_weight("q4_0"), block=0)
    with pytest.raises(ValueError, match="order"):
        join_rows([weight, dataclasses.replace(weight, order=weight.order[::-1])])
    for other in (dense, weight.untransformed(), dataclasses.replace(weight, scales=normal(19, 8))):
        with pytest.raises(ValueError, match="type"):
            join_rows([weight, other])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"biases": np.ones((19, 2), np.float16)}, "without biases"),
        ({"zeros": np.ones((19, 2), np.int32)}, "zeros should be uint8"),
        ({"order": np.arange(255, dtype=np.int32)}, r"order should be int32 \[256\]"),
        ({"scale_code": "e8m0"}, "super scales"),
        ({"rotation": Rotation.of(512)}, "512 do not divide"),
        ({"rotation": Rotation.of(64, np.ones(128))}, "128 columns"),
    ],
)
def test_a_weight_that_contradicts_itself_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(random_weight("gptq4")[0], **changes).check()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(Code, "table", 2, (0.0, 1.0)), "4 levels, not 2"),
        (partial(Code.of_levels, [0, np.nan]), "finite"),
        (lambda: Code.of_levels([0, 1, 3]).step, "not evenly spaced"),
        (partial(Rotation.of, 32, kind="regular"), "power of 4, not 32"),
        (partial(Rotation.of, 2, [1, 0]), "1 and -1"),
    ],
)
def test_bad_codes_and_rotations_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def divided(weight, dimension, devices, sections=()):
    split = Split(dimension, Mesh(jax.devices()[:devices], ("tensor",)), "tensor", sections)
    return divide(described(weight), lambda start, stop: take_rows(weight, slice(start, stop)), split)


def holding(layer, weight):
    layer.activations = "float"
    assign(layer, {"weight": weight})
    return layer


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "dimension", "devices", "sections"),
    [
        ("nvfp4", "in", 3, ()),
        ("mxfp4", "in", 2, (64, 192)),
        ("int8", "in", 2, ()),
        ("gptq4", "out", 3, ()),
        ("iq4_xs", "out", 2, (4, 16)),
    ],
)
def test_a_transformed_weight_on_a_mesh(name, dimension, devices, sections):
    """The product, its gradients after a step that keeps shared scales equal, and the weight as stored."""
    weight, dense = transformed(*random_weight(name, (20, 256), scale_dtype="float32"), block=256)
    x, cotangent = normal(3, 256), normal(3, 20)

    @jax.jit
    def uses(layer):
        structure, floats, rest = nnx.split(layer, nnx.Param, ...)
        y, pull_back = jax.vjp(lambda floats: nnx.merge(structure, floats, rest)(x), floats)
        gradient = nnx.merge(structure, *pull_back(cotangent), rest)
        return y, value_of(layer.weight).neutral(), value_of(gradient.weight).neutral()

    y, restored, gradient = uses(holding(Linear(256, 20), divided(weight, dimension, devices, sections)))
    assert_close(y, x @ dense.T)
    assert_same(restored, weight)
    field = "scales" if weight.super_scales is None else "super_scales"

    def loss(scales):
        return (x @ dataclasses.replace(weight, **{field: scales}).unpack().T * cotangent).sum()

    expected = jax.jit(jax.grad(loss))(getattr(weight, field))
    assert_close(getattr(gradient, field), np.asarray(expected, float))


def test_a_rotated_embedding_and_its_tied_head_on_a_mesh():
    weight, dense = transformed(*random_weight("pq2_0"), permuted=False)
    other, other_dense = transformed(*random_weight("pq2_0", seed=1), block=0)
    ids, x = np.array([[18, 0, 7]]), normal(2, 256)
    table = holding(Embedding(19, 256), divided(weight, "out", 2))
    layers = [holding(Linear(256, 19), divided(each, "out", 2)) for each in (weight, other)]
    rows, logits, products = jax.jit(
        lambda table, layers: (table(ids, jnp.float32), table.attend(x), fused_projections(x, *layers))
    )(table, layers)
    assert_close(rows, dense[ids])
    assert_close([logits, *products], [x @ matrix.T for matrix in (dense, dense, other_dense)])
