"""Checkpoints that a release wrote give the outputs that it computed from them."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq
from jaxq import formats
from jaxq.formats.orbax.model import from_store
from jaxq.formats.orbax.store import Store, read_index
from jaxq.kernels import PackedWeight
from tests.models.tiny import DECODERS

RELEASE = Path(__file__).parents[1] / "data" / "release-0.1.0"
VERSION_2 = RELEASE.parent / "format-version-2"
OUTPUTS = load_file(RELEASE / "outputs.safetensors")


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_language_models(name):
    logits = jaxq.load(RELEASE / name, dtype="float32").logits(OUTPUTS["ids"])
    assert np.linalg.norm(logits - OUTPUTS[name]) / np.linalg.norm(OUTPUTS[name]) < 1e-5


@pytest.mark.heavy
def test_an_image_model():
    model, call = (
        jaxq.load(RELEASE / "flux", dtype="float32"),
        {"height": 32, "width": 32, "steps": 2, "seed": 1},
    )
    latent = model.generate("a red fox", output="latent", **call)
    np.testing.assert_allclose(latent, OUTPUTS["flux"], rtol=0, atol=1e-4)
    [picture] = model.generate("a red fox", **call)
    np.testing.assert_allclose(np.asarray(picture, int), OUTPUTS["flux_picture"], rtol=0, atol=1)


def test_format_version_2_keeps_its_weights():
    tensors = formats.open_checkpoint(VERSION_2 / "model").tensors
    expected = load_file(VERSION_2 / "values.safetensors")
    assert read_index(VERSION_2 / "model").size("version") == 2 and tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        value = tensor.read()
        dense = value.unpack() if isinstance(value, PackedWeight) else value
        np.testing.assert_allclose(dense, expected[name], rtol=1e-5, atol=1e-7, err_msg=name)


def test_each_familys_stored_settings_still_mean_the_same():
    stored = json.loads((VERSION_2 / "configs.json").read_text(encoding="utf-8"))
    for name, config in stored.items():
        description = {"config": config, "tokens": {}, "about": {}}
        store = Store(kind="language", description=description, texts={}, tensors={})
        assert from_store(store, name).config == formats.open_checkpoint(DECODERS / name).config
