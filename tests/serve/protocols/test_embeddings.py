"""`/v1/embeddings`, through the `openai` client."""

import base64

import numpy as np
import openai
import pytest

from jaxq.cli.serve import _load_all, _open_all
from jaxq.runtime.options import LoadOptions
from jaxq.serve.protocols import embeddings
from tests.kernels.quick import compiled_quickly
from tests.serve.in_process import ScriptedServer
from tests.text.embeddings.cases import DATA, EXPECTED, TEXTS, tiny
from tests.text.scripted import scripted_model

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def served():
    with (
        compiled_quickly(),
        ScriptedServer(
            scripted_model(), aliases={"text-embedding-*": None}, others={"e": tiny("bert")}
        ) as running,
    ):
        yield running


def vectors(reply):
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data])


def test_texts_and_tokens_give_the_models_vectors_in_either_encoding(served):
    create, ids = served.client.embeddings.create, tiny("bert").checked(TEXTS, None)
    for inputs in (TEXTS, ids):
        for encoding in (openai.omit, "float"):
            reply = create(model="text-embedding-3-small", input=inputs, encoding_format=encoding, user="me")
            np.testing.assert_allclose(vectors(reply), EXPECTED["bert"], atol=2e-5)
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
            assert (reply.model, reply.object) == ("e", "list")
    for lone in (TEXTS[2], ids[2]):
        [entry] = create(model="e", input=lone, encoding_format="base64").data
        decoded = np.frombuffer(base64.b64decode(entry.embedding), "<f4")
        np.testing.assert_allclose(decoded, EXPECTED["bert"][2], atol=2e-5)


def test_many_inputs_keep_their_order_and_take_dimensions(served):
    cut = EXPECTED["bert"][:, :4] / np.linalg.norm(EXPECTED["bert"][:, :4], axis=1, keepdims=True)
    reply = served.client.embeddings.create(model="e", input=TEXTS * 100, dimensions=4)
    np.testing.assert_allclose(vectors(reply), np.tile(cut, (100, 1)), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"input": ["a", "a " * 100]}, "input 1 has 108 tokens"),
        ({"input": []}, "input"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": [[100257]]}, "this model's own ids"),
        ({"dimensions": 17}, "from 1 to 16"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"truncate_prompt_tokens": 8}, "truncate_prompt_tokens"),
        ({"input_type": "query"}, "a prefix"),
        ({"model": "m"}, "one of its models: e"),
    ],
)
def test_mistakes_are_named(served, changes, named):
    status, reply = served.post("/v1/embeddings", {"input": "a"} | changes)
    assert status == 400 and named in reply["error"]["message"]


def test_the_queue_is_bounded_and_empties(served, monkeypatch):
    for places, status in ((0, 429), (1, 200), (1, 200)):
        monkeypatch.setattr(embeddings, "MAX_REQUESTS", places)
        assert served.post("/v1/embeddings", {"input": TEXTS})[0] == status


def test_the_model_is_listed_and_does_not_chat(served):
    entry = served.client.models.retrieve("e")
    assert (entry.kind, entry.dimensions, entry.context) == ("embedding", 16, 48)
    with pytest.raises(openai.BadRequestError, match="one of its models: m"):
        served.client.chat.completions.create(model="e", messages=[{"role": "user", "content": "Hi"}])


def test_beside_a_language_model_it_keeps_its_own_context(one_bit_tiny):
    options = LoadOptions.parse(context=512)
    loaded = _load_all(_open_all({"chat": one_bit_tiny / "mlx", "e": DATA / "bert"}, options), options)
    assert [model.context for model in loaded.values()] == [512, 48]
