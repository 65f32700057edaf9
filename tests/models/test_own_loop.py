"""`model.module` in a user's own training loop: masks, positions, and Flax's optimizer."""

import warnings

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxq
from tests.models import tiny
from tests.training.tiny import write_model

IN_EVERY_RUN = "qwen3.5"  # It has attention, a convolution and a recurrent state.
LENGTHS = 70, 30  # The first is longer than a chunk of the delta rule.


@jax.jit
def call(module, ids, positions=None, mask=None):
    return module(ids, positions, mask=mask)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=pytest.mark.heavy if n == IN_EVERY_RUN else pytest.mark.slow)
        for n in tiny.FAMILIES
    ],
)
def test_padded_and_packed_sequences_have_the_logits_of_transformers(name):
    expected, (long, short) = tiny.expected(name), LENGTHS
    mask = np.array(
        [
            [0] * short + [1] * long + [0] * 4,
            [2] * short + [1] * long + [0] * 4,
            np.random.default_rng(0).permutation([1] * long + [2] * short + [0] * 4),
        ]
    )
    ids, sequences = (
        np.full(mask.shape, 7),
        [(row, one) for row, own in enumerate(mask) for one in set(own) - {0}],
    )
    for row, one in sequences:
        ids[row, mask[row] == one] = expected["ids"][: LENGTHS[one - 1]]
    logits = np.asarray(call(tiny.model(name).module, ids, mask=mask))
    assert np.isfinite(logits).all()
    for row, one in sequences:
        assert tiny.error(logits[row, mask[row] == one], expected["logits"][: LENGTHS[one - 1]]) < 1e-4


@pytest.mark.slow
def test_positions_are_honoured_beside_a_mask(tmp_path):
    module = jaxq.load(write_model(tmp_path / "tiny"), dtype="float32").module
    ids, positions = np.array([[3, 4, 5, 6, 0]]), np.array([[0, 1, 9, 30, 0]])
    expected = call(module, ids, positions)[:, :4]
    assert tiny.error(call(module, ids, positions, ids > 0)[:, :4], expected) < 1e-5
    assert tiny.error(call(module, ids, None, ids > 0)[:, :4], expected) > 1e-2
    with pytest.raises(jaxq.JaxqError, match=r"mask has the shape \[1, 5, 5\]: give that of ids"):
        module(ids, mask=np.ones((1, 5, 5)))


@pytest.mark.slow
def test_flaxs_optimizer_trains_a_packed_model(tmp_path):
    model, ids = jaxq.load(write_model(tmp_path / "tiny"), "q4_0"), np.array([[3, 9, 4, 1, 5, 0, 0]])

    def loss_of(module):
        logits = module(ids[:, :-1], mask=ids[:, :-1] > 0)
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean(where=ids[:, 1:] > 0)

    @nnx.jit
    def step(module, optimizer):
        loss, gradients = nnx.value_and_grad(loss_of)(module)
        optimizer.update(module, gradients)
        return loss

    with warnings.catch_warnings(action="error", category=jaxq.JaxqWarning):
        nnx.eval_shape(loss_of, model.module)
    with pytest.warns(jaxq.JaxqWarning, match=r"module\.train\(\)"):
        nnx.eval_shape(nnx.grad(loss_of), model.module)
    model.module.train()
    optimizer = nnx.Optimizer(model.module, optax.adamw(2e-3), wrt=nnx.Param)
    with warnings.catch_warnings(action="error", category=jaxq.JaxqWarning):
        losses = [step(model.module, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 4
    model.save(tmp_path / "trained")
    assert jaxq.load(tmp_path / "trained").logits(ids[0, :4]).argmax(-1).tolist() == [9, 4, 1, 5]
