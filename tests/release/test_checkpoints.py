"""Checkpoints that a release wrote give the outputs that it computed from them."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq

RELEASE = Path(__file__).parents[1] / "data" / "release-0.1.0"
OUTPUTS = load_file(RELEASE / "outputs.safetensors")


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_language_models(name):
    logits = jaxq.load(RELEASE / name, dtype="float32").logits(OUTPUTS["ids"])
    assert np.linalg.norm(logits - OUTPUTS[name]) / np.linalg.norm(OUTPUTS[name]) < 1e-5


def test_an_image_model():
    model, call = (
        jaxq.load(RELEASE / "flux", dtype="float32"),
        {"height": 32, "width": 32, "steps": 2, "seed": 1},
    )
    latent = model.generate("a red fox", output="latent", **call)
    np.testing.assert_allclose(latent, OUTPUTS["flux"], rtol=0, atol=1e-4)
    [picture] = model.generate("a red fox", **call)
    np.testing.assert_allclose(np.asarray(picture, int), OUTPUTS["flux_picture"], rtol=0, atol=1)
