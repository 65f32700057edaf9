"""The engine on a tiny model, through the Python interface where that is enough."""

import concurrent.futures
from unittest import mock

import jax
import numpy as np
import pytest

import jaxq
from jaxq.engine import kv_cache
from jaxq.engine.request import Request, Sampling

PROMPTS = [
    np.random.default_rng(n).integers(500, size=n).tolist() for n in (1, 5, 32, 33, 70, 129, 150, 9, 40)
]
SAMPLED = {"max_tokens": 40, "temperature": 1.0, "top_p": 0.95, "seed": 7, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(one_bit_tiny):
    return jaxq.load(one_bit_tiny / "mlx", context=200)


def deltas_of(model, requests):
    collected = [[] for _ in requests]
    for index, delta in model.engine.run(requests):
        collected[index].append(delta)
    return collected


def scored_tokens(model, prompts):
    requests = [Request(prompt, Sampling(**SAMPLED), top_logprobs=0) for prompt in prompts]
    return [[delta.score[:2] for delta in deltas] for deltas in deltas_of(model, requests)]


def test_decoding_through_the_cache_agrees_with_the_uncached_module(one_bit_tiny):
    exact = jaxq.load(one_bit_tiny / "mlx", dtype="float32", context=200)
    [generated] = scored_tokens(exact, [PROMPTS[5]])
    tokens, logprobs = map(list, zip(*generated, strict=True))
    logits = jax.jit(lambda module, ids: module(ids))(exact.module, np.array([PROMPTS[5] + tokens]))[
        0, 128:-1
    ]
    np.testing.assert_allclose(
        logprobs, jax.nn.log_softmax(logits)[np.arange(40), np.array(tokens)], atol=1e-4
    )


def test_a_seed_gives_the_same_tokens_alone_in_a_crowd_cached_and_preempted(model, one_bit_tiny, monkeypatch):
    alone = [scored_tokens(model, [prompt])[0] for prompt in PROMPTS]
    monkeypatch.setattr(kv_cache, "_CPU_SHARED_BYTES", 0)
    cramped = jaxq.load(one_bit_tiny / "mlx", context=200)
    for other in (model, cramped):
        crowd = scored_tokens(other, PROMPTS * 2)
        assert crowd == alone * 2
    [scheduler] = cramped.engine.schedulers
    assert scheduler.preemptions and scheduler.pool.free == scheduler.pool.size


def test_running_ahead_changes_no_token_and_computes_no_step_twice(model, monkeypatch):
    runner = model.engine.runner

    def replies():
        """They end early, at different times, and leave pages that later ones reuse."""
        bias = dict.fromkeys(model.tokenizer.stop_ids, 3.0)
        sampling = Sampling(max_tokens=40, temperature=1.0, seed=7, logit_bias=bias, frequency_penalty=0.5)
        requests = [
            Request(prompt, sampling, top_logprobs=0, choice=i) for i, prompt in enumerate(PROMPTS * 2)
        ]
        return [[delta.score[:2] for delta in deltas] for deltas in deltas_of(model, requests)]

    expected, [alone] = replies(), scored_tokens(model, [PROMPTS[1]])
    assert len(set(map(len, expected))) > 4
    monkeypatch.setattr(runner, "runs_ahead", True)
    assert replies() == expected
    with mock.patch.object(runner, "compute", wraps=runner.compute) as compute:
        assert scored_tokens(model, [PROMPTS[1]]) == [alone]
    on_device = [isinstance(call.args[0].tokens, jax.Array) for call in compute.call_args_list]
    # The host starts the prompt, the first decoding step, and the one that needs a new page.
    assert (len(on_device), on_device.count(False)) == (40, 3)


def test_lists_streams_and_threads_give_the_same_text(model):
    prompts = ["The ferry", [{"role": "user", "content": "Hi"}], [4, 5]]
    texts = [model.generate(prompt, **SAMPLED) for prompt in prompts]
    assert all(texts) and model.generate(prompts, **SAMPLED) == texts
    assert ["".join(model.stream(prompt, **SAMPLED)) for prompt in prompts] == texts
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **SAMPLED), prompts)) == texts
    assert model.generate(prompts[0], **SAMPLED | {"seed": 8}) != texts[0]


def test_bias_and_penalties_move_the_logits_as_openai_defines(model):
    sampling = Sampling(
        max_tokens=12, logit_bias={7: 9.0, 8: 8.5}, presence_penalty=0.7, frequency_penalty=1.3
    )
    tokens = [delta.token for delta in deltas_of(model, [Request([1, 2], sampling)])[0]]
    logits = model.logits([1, 2, *tokens])[1:-1]
    logits[:, [7, 8]] += [9.0, 8.5]
    for step, row in enumerate(logits):
        counts = np.bincount(tokens[:step], minlength=len(row))
        assert (row - 0.7 * (counts > 0) - 1.3 * counts).argmax() == tokens[step]
    assert tokens.count(7) > 1 and len(set(tokens)) > 1


def test_prompt_scores_are_complete_even_when_the_prompt_is_cached(model):
    prompt = PROMPTS[6]
    expected = jax.nn.log_softmax(model.logits(prompt))[np.arange(149), np.array(prompt[1:])]
    [deltas] = deltas_of(model, [Request(prompt, Sampling(max_tokens=0), prompt_output="scores")])
    np.testing.assert_allclose(
        [s.logprob for delta in deltas for s in delta.prompt_scores], expected, atol=1e-5
    )


def test_an_abandoned_stream_gives_its_pages_back(model):
    stream, engine = model.stream("The", ignore_eos=True), model.engine
    next(stream)
    pool = engine.schedulers[0].pool
    assert pool.free < pool.size
    del stream
    assert not engine.step() and pool.free == pool.size


def test_one_failing_request_harms_no_other(model):
    class Broken:
        def allowed(self):
            raise RuntimeError("broken grammar")

    events, expected = [], model.generate("The", **SAMPLED)
    model.engine.submit(Request([1], Sampling(), constraint=Broken()), events.append)
    assert model.generate("The", **SAMPLED) == expected
    assert [str(event) for event in events] == ["broken grammar"]


def test_the_engine_recovers_from_an_interrupted_step(model, monkeypatch):
    expected, runner = model.generate(PROMPTS[4], **SAMPLED), model.engine.runner

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runner, "choose", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.generate("The")
    assert model.generate(PROMPTS[4], **SAMPLED) == expected


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([1] * 200, {}, "200 tokens, but the context holds 200"),
        ([1] * 150, {"max_tokens": 51}, "150 tokens and max_tokens is 51"),
        ("a" * 10**7, {}, "at least"),
        ([509], {}, "token 509"),
        ([-1], {}, "token -1"),
        ("\ud800", {}, "not valid Unicode"),
        ("a", {"temperature": float("nan")}, "temperature is nan"),
        ("a", {"max_tokens": 1.5}, "whole number"),
        ("a", {"stop": [""]}, "stop takes"),
        ([{"role": "robot", "content": "a"}], {}, "'robot'"),
    ],
    ids=lambda value: str(value)[:12].encode("ascii", "replace").decode(),
)
def test_a_bad_request_is_refused_before_any_work(model, prompt, options, message):
    with pytest.raises(jaxq.JaxqError, match=message):
        model.stream(prompt, **options)
