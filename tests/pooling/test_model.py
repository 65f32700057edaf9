"""`model.embed`, against transformers and sentence-transformers."""

import jax
import numpy as np
import pytest

import jaxq
from jaxq import JaxqError
from jaxq.cli import main
from jaxq.formats.gguf import writer
from jaxq.formats.opening import open_text_model
from jaxq.pooling.networks import encode
from jaxq.pooling.pooling import RunningPool
from tests.kernels.quick import compiled_quickly
from tests.pooling.cases import DATA, EXPECTED, MINILM_TEXTS, TEXTS, tiny

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(autouse=True, scope="module")
def quickly():
    with compiled_quickly():
        yield


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


@pytest.mark.heavy
def test_minilm_is_transformers_own_alone_and_in_a_padded_batch():
    model = jaxq.load(MINILM, dtype="float32")
    assert (model.width, model.context) == (384, 256)
    alone = np.stack([model.embed(text) for text in MINILM_TEXTS])
    for vectors in (alone, model.embed(MINILM_TEXTS)):
        assert vectors.dtype == np.float32
        assert cosines(vectors, EXPECTED["minilm"]).min() > 0.9999
        np.testing.assert_allclose(vectors, EXPECTED["minilm"], atol=1e-5)


@pytest.mark.heavy
def test_minilm_at_eight_bits_is_close_and_a_quarter_of_the_size():
    model = jaxq.load(MINILM, quantize="q8_0")
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model.module)) < 26e6
    assert cosines(model.embed(MINILM_TEXTS[:5]), EXPECTED["minilm"][:5]).min() > 0.995


@pytest.mark.heavy
def test_convert_rounds_the_network_and_keeps_the_pipeline(tmp_path):
    assert run("convert", DATA / "bert", tmp_path / "int8", "--quantize", "int8") == 0
    vectors = jaxq.load(tmp_path / "int8", dtype="float32").embed(TEXTS)
    assert np.abs(vectors - EXPECTED["bert"]).max() > 1e-4
    assert cosines(vectors, EXPECTED["bert"]).min() > 0.995


@pytest.mark.parametrize(
    "name", ["bert", *(pytest.param(name, marks=pytest.mark.heavy) for name in ("xlm-roberta", "qwen3"))]
)
def test_each_pipeline_is_sentence_transformers_own(name):
    np.testing.assert_allclose(tiny(name).embed(TEXTS), EXPECTED[name], atol=2e-5)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_a_saved_model_gives_the_same_vectors(name, tmp_path):
    tiny(name).save(tmp_path / "saved")
    saved = jaxq.load(tmp_path / "saved", dtype="float32")
    assert saved.context == tiny(name).context
    np.testing.assert_allclose(saved.embed(TEXTS), EXPECTED[name], atol=2e-5)
    saved.save(tmp_path / "folder", format="hf")
    assert (tmp_path / "folder/modules.json").exists()
    with pytest.raises(JaxqError, match="--format hf"):
        saved.save(tmp_path / "saved.holo")


@pytest.mark.heavy
def test_a_gguf_file_names_its_pooling(tmp_path, monkeypatch):
    metadata = writer.model_metadata
    monkeypatch.setattr(writer, "model_metadata", lambda model: metadata(model) | {"qwen3.pooling_type": 3})
    writer.write_gguf(open_text_model(DATA / "qwen3").decoder(), tmp_path / "model.gguf")
    vectors = jaxq.load(tmp_path / "model.gguf", dtype="float32").embed(TEXTS)
    np.testing.assert_allclose(vectors, EXPECTED["qwen3"], atol=2e-5)


@pytest.mark.heavy
def test_a_decoder_takes_a_long_text_in_chunks_and_gives_it_again_when_its_prefix_is_cached():
    model, ids = tiny("qwen3"), np.random.default_rng(0).integers(0, 500, 700)
    last = np.asarray(model.module.model(ids[None]))[0, -1]
    for _ in range(2):
        np.testing.assert_allclose(model.embed(ids), last / np.linalg.norm(last), atol=2e-5)


@pytest.mark.heavy
def test_any_list_keeps_its_order_and_compiles_nothing_after_the_warm_up():
    model, random = jaxq.load(DATA / "bert", dtype="float32", context=16), np.random.default_rng(0)
    model.network.warm_up()
    compiled = encode._cache_size()
    rows = [random.integers(0, 60, random.integers(1, model.context + 1)) for _ in range(1200)]
    together = model.embed(rows)
    np.testing.assert_allclose(together[::60], [model.embed(row) for row in rows[::60]], atol=2e-5)
    assert encode._cache_size() == compiled


def test_states_pool_alike_however_they_are_cut():
    states = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)
    modes = open_text_model(DATA / "bert").pipeline.pooling
    whole = RunningPool()
    whole.add(states)
    for cut in range(1, 9):
        parts = RunningPool()
        parts.add(states[:cut])
        parts.add(states[cut:])
        np.testing.assert_allclose(parts.vector(modes), whole.vector(modes), atol=1e-6)


def test_texts_come_in_any_container_and_dimensions_are_normalised_again():
    model, expected = tiny("bert"), EXPECTED["bert"]
    ids = model.tokenizer.encode([f"query: {text}" for text in TEXTS])
    for texts in (tuple(TEXTS), np.array(TEXTS), iter(TEXTS), ids):
        np.testing.assert_allclose(model.embed(texts), expected, atol=2e-5)
    assert model.embed([]).shape == (0, 16)
    cut = expected[:, :5] / np.linalg.norm(expected[:, :5], axis=1, keepdims=True)
    np.testing.assert_allclose(model.embed(TEXTS, dimensions=5), cut, atol=1e-4)


@pytest.mark.parametrize(
    ("texts", "dimensions", "named"),
    [
        (["a", "a " * 41], None, "input 1 has 49 tokens, but the context holds 48"),
        (["a " * 10**6], None, "input 0 has 2,000,000 characters"),
        ([[1], []], None, "input 1 is empty"),
        ([[70]], None, "token 70, outside the vocabulary"),
        (["a", None], None, "None"),
        (None, None, "texts is None"),
        (["\ud800"], None, "not valid Unicode"),
        (["a"], 17, "from 1 to 16"),
        (["a"], 0, "from 1 to 16"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_what_cannot_be_embedded_is_refused(texts, dimensions, named):
    with pytest.raises(JaxqError, match=named):
        tiny("bert").embed(texts, dimensions=dimensions)


def test_the_context_may_rise_to_the_models_positions():
    assert jaxq.load(DATA / "bert", context=64).context == 64
    with pytest.raises(JaxqError, match="at most 64 tokens"):
        jaxq.load(DATA / "xlm-roberta", context=65)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "command", [("generate", "a"), ("image", "a", "-o", "a.png"), ("bench",), ("convert", "out.gguf")]
)
def test_commands_that_cannot_use_one_say_so(command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(command[0], DATA / "bert", *command[1:]) == 2
    message = "is an encoder" if command[0] == "convert" else "is an embedding model"
    assert message in capsys.readouterr().err


def test_inspect_shows_the_pipeline(capsys):
    assert run("inspect", DATA / "qwen3") == 0
    lines = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert (lines["kind"], lines["pooling"], lines["normalized"]) == ("embedding", "lasttoken", "yes")
