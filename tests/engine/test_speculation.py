"""Drafts change the speed, and never the tokens."""

import dataclasses
import json
from collections import Counter

import numpy as np
import pytest
from scipy import special, stats

import jaxq
from jaxq import JaxqError
from jaxq.engine.request import Request, Sampling
from jaxq.engine.runner.buckets import Buckets
from jaxq.engine.speculation.ngrams import NgramIndex
from jaxq.engine.speculation.speculation import Speculation
from tests.engine.helpers import Only, Spelling, compilations, deltas_of, only_pages, tokens_of
from tests.kernels.quick import compiled_quickly
from tests.models.tiny import DECODERS
from tests.serve.in_process import ScriptedServer
from tests.training import tiny

heavy = pytest.mark.heavy
PROMPTS = [np.random.default_rng(seed).integers(100, size=20 + 9 * seed).tolist() for seed in range(4)]


class Informant:
    """It knows each request's true tokens, and gets some of them wrong."""

    cost = 0.0

    def __init__(self, replies, wrong_share):
        self._replies, self._wrong_share, self._generator = replies, wrong_share, np.random.default_rng(0)

    def may_propose(self, job):
        return True

    def propose(self, lengths):
        return {job: self._draft(job, length) for job, length in lengths.items()}

    def forget(self, job):
        pass

    def _draft(self, job, length):
        true = self._replies[tuple(job.request.prompt)][job.generated :][:length]
        return [token ^ (self._generator.random() < self._wrong_share) for token in true]


@pytest.fixture(autouse=True, scope="module")
def quickly():
    with compiled_quickly():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="module")
def model(folder):
    return jaxq.load(folder, "q8_0", speculate="NGram", max_batch=16)


def with_and_without_drafts(model, make_requests, wrong_share=0.2, drafter=None):
    """Each request's deltas both ways, and the counts of drafted and accepted tokens."""
    engine, replica = model.engine, model.engine.replicas[0]
    own, replica.speculation = replica.speculation, None
    plain = deltas_of(model, requests := make_requests())
    replies = {
        tuple(one.prompt): [d.token for d in deltas] for one, deltas in zip(requests, plain, strict=True)
    }
    replica.speculation = counts = Speculation(drafter or Informant(replies, wrong_share), engine.runner.plan)
    engine.schedulers[0].forget_prefixes()
    try:
        drafted = deltas_of(model, make_requests())
    finally:
        replica.speculation = own
    assert all(scheduler.free_pages == scheduler.pages for scheduler in engine.schedulers)
    return [
        [[dataclasses.replace(d, cached_tokens=0) for d in one] for one in way] for way in (plain, drafted)
    ], counts


def with_every_option():
    samplings = [
        Sampling(max_tokens=30, temperature=1.0, top_k=20, seed=1),
        Sampling(
            max_tokens=25, presence_penalty=1.0, repetition_penalty=1.5, min_tokens=9, stop_token_ids=[3]
        ),
        Sampling(max_tokens=16, temperature=1.0, seed=2),
        Sampling(max_tokens=14, temperature=2.0, seed=3, stop_token_ids=[5], min_tokens=6),
    ]
    extras = [
        {"top_logprobs": 2},
        {},
        {"constraint": Spelling(range(40, 60)), "top_logprobs": 0},
        {"constraint": Only(4, 5)},
    ]
    return [
        Request(p, sampling, **more)
        for p, sampling, more in zip([*PROMPTS[:3], [7]], samplings, extras, strict=True)
    ]


@heavy
def test_a_batch_with_grammars_penalties_and_scores_gives_the_very_same_deltas(model):
    (plain, drafted), counts = with_and_without_drafts(model, with_every_option)
    assert drafted == plain
    assert 10 < counts.accepted < counts.drafted


@heavy
def test_a_stop_string_inside_a_draft_ends_the_text_there(model):
    options = {"max_tokens": 30, "logit_bias": dict.fromkeys(b"abc", 100), "frequency_penalty": 2.0}
    whole = model.generate("abc " * 4, **options)
    requests = lambda: [model._request("abc " * 4, 30, options | {"stop": whole[9:14]})[0]]  # noqa: E731
    (plain, drafted), counts = with_and_without_drafts(model, requests, wrong_share=0)
    assert drafted == plain and counts.accepted
    assert "".join(delta.text for delta in drafted[0]) == whole.partition(whole[9:14])[0]


@heavy
@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_recurrent_state_and_windows_roll_back(name):
    model = jaxq.load(DECODERS / name, "q8_0", speculate="ngram", max_batch=2)
    requests = lambda: [Request(prompt, Sampling(max_tokens=70), top_logprobs=0) for prompt in PROMPTS[:2]]  # noqa: E731
    (plain, drafted), counts = with_and_without_drafts(model, requests)
    assert drafted == plain
    assert 30 < counts.accepted < counts.drafted


@heavy
def test_drafts_take_no_page_that_another_sequence_needs(model):
    requests = lambda: [Request(prompt[:20], Sampling(max_tokens=40)) for prompt in PROMPTS]  # noqa: E731
    expected = tokens_of(model, requests())
    with only_pages(model, 3) as scheduler:
        assert tokens_of(model, requests()) == expected
        assert scheduler.preemptions


@heavy
def test_drafting_backs_off_when_it_misses_or_the_batch_is_full(model):
    one = lambda: [Request(PROMPTS[0][:4], Sampling(max_tokens=60))]  # noqa: E731
    assert with_and_without_drafts(model, one, wrong_share=1)[1].drafted < 25
    assert with_and_without_drafts(model, one, wrong_share=0)[1].accepted > 50
    many = lambda: [Request([token], Sampling(max_tokens=20)) for token in range(9)]  # noqa: E731
    assert with_and_without_drafts(model, many, wrong_share=0)[1].drafted == 0


@heavy
@pytest.mark.parametrize("name", [None, pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_a_model_that_drafts_for_itself_is_always_right(folder, name):
    source = DECODERS / name if name else folder
    model = jaxq.load(source, dtype="float32", speculate=source, max_batch=2)
    drafter, drafter.cost = model.engine.speculations[0].drafter, 0.0
    samplings = Sampling(max_tokens=30), Sampling(max_tokens=20, temperature=1.0, seed=5)
    requests = lambda: list(map(Request, PROMPTS, samplings))  # noqa: E731
    (plain, drafted), counts = with_and_without_drafts(model, requests, drafter=drafter)
    assert drafted == plain
    assert 30 < counts.accepted == counts.drafted
    assert drafter._scheduler.free_pages == drafter._scheduler.pages


@heavy
def test_sampled_speculation_keeps_the_distribution(model):
    """The odds of three tokens in a row, from the logits alone, against 1,500 replies with n-gram drafts."""
    prompt, allowed = [4, 5, 5, 4, 4, 4, 5, 4, 5, 5, 5, 4, 4, 5, 4], [4, 5]
    odds = {}
    for reply in np.ndindex(2, 2, 2):
        tokens = [allowed[choice] for choice in reply]
        shares = special.softmax(model.logits(prompt + tokens)[-4:-1, allowed] / 2, axis=1)
        odds[tuple(tokens)] = shares[[0, 1, 2], reply].prod(dtype=float)
    bias, counts, seen = dict.fromkeys(allowed, 100), model.engine.speculations[0], Counter()
    before = counts.drafted, counts.accepted
    for seeds in np.arange(1500).reshape(-1, 2).tolist():
        requests = [
            Request(prompt, Sampling(max_tokens=3, temperature=2.0, logit_bias=bias, seed=s)) for s in seeds
        ]
        seen.update(map(tuple, tokens_of(model, requests)))
    drafted, accepted = np.subtract((counts.drafted, counts.accepted), before)
    assert drafted > 1200 and 0.1 < accepted / drafted < 0.9
    expected = np.array(list(odds.values()))
    assert stats.chisquare([seen[reply] for reply in odds], 1500 * expected / expected.sum()).pvalue > 0.001


@heavy
def test_nothing_compiles_after_warm_up_and_metrics_give_the_share_accepted(model):
    model.engine.warm_up(everything=False)
    assert model.engine.pending_warm_ups
    while model.engine.pending_warm_ups:
        model.engine.replicas[0].warm_up_next()
    [counts] = model.engine.speculations
    with compilations() as compiled, ScriptedServer(model) as server:
        body = {
            "model": "m",
            "prompt": "ab" * 8,
            "max_tokens": 30,
            "temperature": 0,
            "logit_bias": {"97": 100},
        }
        assert server.post("/v1/completions", body)[1]["choices"][0]["text"] == "a" * 30
        metrics = dict(line.rsplit(" ", 1) for line in server.request("/metrics")[2].splitlines())
    assert not compiled and counts.accepted > 20
    assert float(metrics['jaxq_draft_acceptance{model="m"}']) == counts.accepted / counts.drafted


@heavy
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_drafts_take_turns_with_overlapped_steps(folder):
    model = jaxq.load(folder, dtype="float32", speculate="ngram", max_batch=2)
    requests = lambda: [Request(p, Sampling(max_tokens=24, temperature=1.0, seed=0)) for p in PROMPTS[:2]]  # noqa: E731
    (plain, drafted), counts = with_and_without_drafts(model, requests, wrong_share=0.5)
    assert drafted == plain and counts.accepted


@pytest.mark.slow
def test_a_draft_model_on_a_mesh(folder):
    model = jaxq.load(folder, dtype="float32", speculate=folder, mesh="tensor=2,data=2")
    requests = [Request(prompt, Sampling(max_tokens=12)) for prompt in PROMPTS[:3]]
    assert tokens_of(model, requests) == tokens_of(jaxq.load(folder, dtype="float32"), requests)
    accepted = [counts.accepted for counts in model.engine.speculations]
    assert all(accepted) and sum(accepted) > 12


def test_an_ngram_draft_follows_the_latest_of_the_longest_matches():
    generator, tokens, index = np.random.default_rng(0), [], NgramIndex()
    for _ in range(300):
        tokens += generator.integers(2, size=generator.integers(1, 4)).tolist()
        matches = [
            e for size in (3, 8) for e in range(size, len(tokens)) if tokens[e - size : e] == tokens[-size:]
        ]
        assert index.draft(tokens, 5) == ((tokens[matches[-1] :] * 5)[:5] if matches else [])


def test_a_step_waits_only_where_some_next_token_would_give_a_draft():
    tokens, index, waits = np.random.default_rng(0).integers(6, size=80).tolist(), NgramIndex(), []
    for end in range(1, len(tokens)):
        waits.append(index.may_match(tokens[:end]))
        assert waits[-1] == any(NgramIndex().draft([*tokens[:end], token], 1) for token in range(6))
    assert 10 < sum(waits) < 70


def test_a_draft_model_with_another_vocabulary_is_refused(folder, tmp_path):
    with pytest.raises(JaxqError, match=r"another vocabulary \(101 tokens, not 256\)"):
        jaxq.load(folder, speculate=DECODERS / "mistral")
    other = tiny.write_model(tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_bytes())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(JaxqError, match="token 97 is 'b', not 'a'"):
        jaxq.load(folder, speculate=other)
    with pytest.raises(JaxqError, match='speculate takes "ngram", "mtp" or a language model'):
        jaxq.load(folder, speculate="ngrams")


def test_a_batch_of_one_still_has_rows_for_a_draft():
    buckets = Buckets.for_device(1, speculates=True)
    assert (buckets.max_batch, buckets.rows[-1], buckets.tokens[0]) == (1, 16, 2)
