"""jaxq as a model of lm-eval, against the stored answers of lm-eval's own `hf` model."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jaxq import JaxqError

registry = pytest.importorskip("lm_eval.api.registry", reason="the extra lm-eval is not installed")

from jaxq.lm_eval import JaxqLM  # noqa: E402
from tests.kernels.quick import compiled_quickly  # noqa: E402

DATA = Path(__file__).parent / "data"
EXPECTED = json.loads((DATA / "lm_eval" / "expected.json").read_bytes())


@pytest.fixture(scope="module")
def model():
    arguments = {"pretrained": DATA / "one-bit-tiny" / "mlx", "dtype": "float32", "truncate": True}
    from_the_command = {"batch_size": "auto", "device": "cuda:0", "max_length": EXPECTED["context"]}
    with compiled_quickly():
        yield registry.get_model("jaxq").create_from_arg_obj(arguments, from_the_command)


def answers(model, kind, arguments):
    return getattr(model, kind)([SimpleNamespace(args=tuple(one)) for one in arguments])


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["loglikelihood", "loglikelihood_rolling", "generate_until"])
def test_each_kind_of_request_is_answered_as_by_transformers(model, kind):
    arguments, expected = zip(*EXPECTED[kind], strict=True)
    got = answers(model, kind, arguments)
    if kind == "generate_until":
        assert got == list(expected)
    else:
        np.testing.assert_allclose(got, expected, rtol=1e-4)


def test_chats_are_rendered_as_by_transformers(model):
    chat = EXPECTED["chat"]
    assert [model.apply_chat_template(chat[:1]), model.apply_chat_template(chat, False)] == EXPECTED[
        "rendered"
    ]
    assert "a <|im_end|> b" in model.apply_chat_template([{"role": "user", "content": "a <|im_end|> b"}])


@pytest.mark.heavy
def test_repeated_samples_differ_and_follow_the_seed(model):
    def sampled():
        np.random.seed(0)
        return answers(model, "generate_until", [("The river", {"do_sample": True, "max_gen_toks": 6})] * 2)

    first, second = sampled()
    assert first != second and sampled() == [first, second]


def test_lm_evals_own_models_stay_registered():
    assert "hf" in registry.model_registry


def test_what_would_change_a_score_is_refused(model):
    with pytest.raises(JaxqError, match="or truncate=True"):
        answers(JaxqLM(model.model), "loglikelihood", [("word " * 40, " end")])
    with pytest.raises(JaxqError, match="no option num_beams"):
        answers(model, "generate_until", [("a", {"num_beams": 4, "max_gen_toks": 2})])
    with pytest.raises(JaxqError, match="no argument load_in_4bit: choose from pretrained"):
        JaxqLM("any", load_in_4bit=True)
    with pytest.raises(JaxqError, match="give --model_args pretrained="):
        JaxqLM()
