"""Saving a module that the user has changed."""

from pathlib import Path

import jax.numpy as jnp
import pytest
from flax import nnx

import jaxq

LLAMA = Path(__file__).parents[1] / "data" / "decoders" / "llama"


def add_lora(mlp):
    mlp.up_proj = nnx.LoRA(
        64, 2, 96, base_module=mlp.up_proj, rngs=nnx.Rngs(0), a_initializer=nnx.initializers.ones
    )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_lora, r"mlp\.up_proj\.lora_a is not one of its own parameters; merge"),
        (lambda mlp: setattr(mlp, "gain", nnx.Param(jnp.ones(3))), r"mlp\.gain is not"),
        (lambda mlp: setattr(mlp, "gains", nnx.data([nnx.Param(jnp.ones(3))])), r"mlp\.gains\.0 is not"),
        (lambda mlp: delattr(mlp, "up_proj"), r"mlp\.up_proj\.bias is gone"),
        (lambda mlp: setattr(mlp.up_proj, "weight", nnx.Param(jnp.ones((3, 64)))), r"\[3, 64\].*\[96, 64\]"),
    ],
)
def test_what_a_checkpoint_cannot_hold_is_named_and_nothing_is_written(tmp_path, change, message):
    model = jaxq.load(LLAMA)
    change(model.module.model.layers[0].mlp)
    with pytest.raises(jaxq.JaxqError, match=message):
        model.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())
