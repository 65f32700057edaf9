"""Whole language models against the logits that transformers gave for them."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxq
from jaxq.kernels import PackedWeight
from jaxq.models.language.decoder import Decoder
from jaxq.models.parameters import named_parameters
from jaxq.runtime import memory
from jaxq.runtime.options import LoadOptions
from jaxq.sources import open_source
from jaxq.text import loading
from jaxq.training import evaluation
from jaxq.training.data.corpus import Corpus
from tests.kernels.backends import gpu_harness, tpu_harness

DECODERS = Path(__file__).parents[1] / "data" / "decoders"


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def expected(one_bit_tiny):
    return load_file(one_bit_tiny / "expected.safetensors")


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["model-Q1_0.gguf", "holo", "mlx"])
def test_one_bit_logits_from_every_format_and_after_orbax(name, one_bit_tiny, expected, tmp_path):
    jaxq.load(one_bit_tiny / name).save(tmp_path / "my model")
    text = (one_bit_tiny / "expected.txt").read_text(encoding="utf-8")
    for source in (one_bit_tiny / name, tmp_path / "my model"):
        for dtype, tolerance in [("float32", 1e-4), (None, 3e-2)]:
            model = jaxq.load(source, dtype=dtype, context=256)
            assert model.tokenizer.encode(text) == expected["ids"].tolist()
            assert error(model.logits(expected["ids"]), expected["logits"]) < tolerance
        matrices = [value for value in named_parameters(model.module).values() if len(value.shape) == 2]
        assert matrices and all(isinstance(matrix, PackedWeight) for matrix in matrices)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_biases_tying_and_rope_scaling(name):
    stored, model = load_file(DECODERS / f"{name}.safetensors"), jaxq.load(DECODERS / name, dtype="float32")
    assert error(model.logits(stored["ids"]), stored["logits"]) < 1e-4
    uncached = jax.jit(lambda module, ids: module(ids))(model.module, stored["ids"][None])
    assert error(uncached[0], stored["logits"]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("name", "harness"), [("tpu", tpu_harness), ("gpu", gpu_harness)])
def test_a_whole_model_runs_through_the_interpreters(name, harness, one_bit_tiny, expected):
    with harness.interpreted():
        model = jaxq.load(one_bit_tiny / "model-Q1_0.gguf", dtype="bfloat16", context=64)
        ids = expected["ids"][:20]
        layout = named_parameters(model.module)["lm_head.weight"].layout
        assert name in type(layout).__module__
        assert error(model.logits(ids), expected["logits"][:20]) < 3e-2


@pytest.mark.heavy
def test_training_the_module_changes_what_the_model_says_and_saves(one_bit_tiny, expected, tmp_path):
    model, ids = jaxq.load(one_bit_tiny / "mlx", dtype="float32", context=64), expected["ids"][:41]

    def loss(logits):
        return -jax.nn.log_softmax(logits)[np.arange(40), ids[1:]].mean()

    before = loss(model.logits(ids[:-1]))
    gradients = nnx.jit(nnx.grad(lambda module: loss(module(ids[None, :-1])[0])))(model.module)
    stepped = jax.tree.map(lambda p, g: p - 1e-4 * np.sign(g), nnx.state(model.module, nnx.Param), gradients)
    nnx.update(model.module, stepped)
    assert loss(model.logits(ids[:-1])) < before - 0.01
    model.save(tmp_path / "trained")
    reloaded = jaxq.load(tmp_path / "trained", dtype="float32", context=64)
    np.testing.assert_array_equal(reloaded.logits(ids), model.logits(ids))


def test_saving_keeps_the_stored_type(tmp_path):
    jaxq.load(DECODERS / "qwen2").save(tmp_path / "saved")
    tensors = open_source(tmp_path / "saved", LoadOptions()).tensors
    assert {tensor.spec.dtype.name for tensor in tensors.values()} == {"bfloat16"}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("chunks", "perplexity"), [(2, 10.4561), pytest.param(12, 18.2985, marks=pytest.mark.slow)]
)
def test_smollm2_has_transformers_perplexity(chunks, perplexity, smollm2, shared):
    model = jaxq.load(smollm2, dtype="float32", context=512)
    text = Corpus(shared / "data" / "wikitext" / "evaluation.txt")
    quality = evaluation.score(model, evaluation.read_chunks(model, text, 512, chunks))
    assert (quality.tokens, quality.perplexity) == (chunks * 255, pytest.approx(perplexity, abs=0.002))


def test_the_default_cache_fits_the_memory_there_is(monkeypatch):
    config = open_source("random:bonsai-8b", LoadOptions()).config
    plan = loading.plan_alone(Decoder(config), LoadOptions(), 800_000_000, "bonsai")
    assert 1024 < plan.context <= plan.groups[0].size * 32 < 800_000_000 / (144 * 1024)
    monkeypatch.setattr(memory, "free_bytes", lambda mesh: 2_000_000_000)
    with pytest.raises(jaxq.JaxqError, match=r"bonsai-8b with a context of 65536.*10\.8\d GB.*2\.00 GB free"):
        jaxq.load("random:bonsai-8b", context=65536)
    with pytest.raises(jaxq.JaxqError, match=r"random:bonsai-8b.*GB of memory needed.*--quantize"):
        jaxq.load("random:bonsai-8b", quantize="int8")


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int9"},
        {"dtype": "int8"},
        {"attention": "fast"},
        {"kv_cache": "fp4"},
        {"context": 257},
        {"context": 0},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(jaxq.JaxqError, match=str(*options.values())):
        jaxq.load(DECODERS / "llama", **options)
