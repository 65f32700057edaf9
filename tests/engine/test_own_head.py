"""A model's own multi-token head drafts what transformers' does, and never changes the text."""

import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq
from jaxq import JaxqError
from jaxq.engine.request import Request, Sampling
from jaxq.engine.runner.head_runner import HeadRunner
from jaxq.engine.runner.step import Step
from jaxq.engine.speculation import speculation
from jaxq.engine.speculation.speculation import Speculation
from jaxq.runtime.options import LoadOptions
from tests.engine.helpers import Only, Spelling, compilations, deltas_of, tokens_of, varied_requests
from tests.kernels.quick import compiled_quickly
from tests.models import tiny
from tests.models.tiny import DECODERS, HEADS

heavy, slow = pytest.mark.heavy, pytest.mark.slow
IDS, PROMPT_TOKENS = tiny.expected("qwen3.5")["ids"].tolist(), 50
PROMPTS = [IDS[:20], IDS[20:49]]


@pytest.fixture(autouse=True, scope="module")
def quickly():
    with compiled_quickly():
        yield


@pytest.fixture(autouse=True)
def always_drafting(monkeypatch):
    """A random head is seldom right, and would soon be left out."""
    monkeypatch.setattr(speculation, "DRAFT_LENGTHS", (0, 1, 3))
    monkeypatch.setattr(speculation._Record, "chance", 1.0)


def load(source=HEADS / "qwen3.5.gguf", *arguments, **options):
    return tiny.load(source, *arguments, **{"speculate": "mtp", "max_batch": 2, "dtype": "float32"} | options)


@pytest.fixture(scope="module")
def model():
    return load()


def afresh(model, head=True):
    """Empties the prefix cache, and gives the counts of drafted and accepted tokens from now on."""
    [replica], plan = model.engine.replicas, model.engine.runner.plan
    while model.engine.step():
        pass
    assert replica.batch.scheduler.free_pages == replica.batch.scheduler.pages
    replica.batch.scheduler.forget_prefixes()
    replica.speculation = Speculation(model.engine._drafter.placed(None), plan) if head else None
    return replica.speculation


def assert_drafts_as_transformers(model, name, monkeypatch):
    expected, prompt = (
        load_file(HEADS / f"{name}-expected.safetensors"),
        tiny.expected(name)["ids"][:PROMPT_TOKENS],
    )
    draft, seen = HeadRunner.draft, {}

    def spy(self, step, packed_inputs, shape):
        inputs, _, tokens = results = draft(self, step, packed_inputs, shape)
        position = int(np.asarray(inputs)[shape.tokens])
        seen[position - PROMPT_TOKENS] = np.asarray(tokens)[1 : step.counts[0]].tolist()
        return results

    monkeypatch.setattr(HeadRunner, "draft", spy)
    request = Request(prompt.tolist(), Sampling(max_tokens=len(expected["reply"])))
    for _ in range(2):  # The second time, the head finds its keys and values among the cached pages.
        seen.clear()
        [deltas] = deltas_of(model, [request])
        assert [delta.token for delta in deltas] == expected["reply"].tolist()
        assert sum(len(drafts) == 3 for drafts in seen.values()) > 25
        assert seen == {at: expected["drafts"][at, : len(drafts)].tolist() for at, drafts in seen.items()}
    assert deltas[-1].cached_tokens == 32


@heavy
def test_the_drafts_are_transformers(model, monkeypatch):
    afresh(model)
    assert_drafts_as_transformers(model, "qwen3.5", monkeypatch)


@slow
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_so_are_those_of_safetensors_and_of_a_file_beside_the_model(tmp_path, name, monkeypatch):
    for file in (HEADS / f"mtp-{name}.gguf", DECODERS / f"{name}.gguf"):
        shutil.copy(file, tmp_path)
    for source in (tiny.with_head(name, tmp_path), tmp_path / f"{name}.gguf"):
        assert_drafts_as_transformers(load(source), name, monkeypatch)


@slow
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_the_heads_logits_are_transformers(name):
    model = load(DECODERS / name, parts={"mtp": HEADS / f"{name}.safetensors"})

    @jax.jit
    def logits(decoder, head, ids):
        states, _ = head(decoder.model(ids[:, :-1]), *decoder.model.begin(ids[:, 1:]))
        return decoder.logits(states)[0]

    got = logits(model.module, model.engine.runner.head.module, tiny.expected(name)["ids"][None])
    assert tiny.error(got, load_file(HEADS / f"{name}-expected.safetensors")["logits"]) < 1e-5


def with_and_without_drafts(model, make_requests, monkeypatch, is_right):
    """Compares the two, with the true tokens as drafts wherever `is_right`. It gives the drafts' counts."""
    afresh(model, head=False)
    plain = deltas_of(model, requests := make_requests())
    texts = {
        tuple(one.prompt): [*one.prompt, *(d.token for d in own)]
        for one, own in zip(requests, plain, strict=True)
    }
    counts, draft, jobs = afresh(model), HeadRunner.draft, []

    def drafting(plan, step, own_jobs, original=counts.head.drafting):
        jobs[:] = own_jobs
        return original(plan, step, own_jobs)

    def informed(self, step, packed_inputs, shape):
        inputs, sampling, drafts = draft(self, step, packed_inputs, shape)
        tokens, positions, row = np.array(drafts), np.asarray(inputs)[shape.tokens :], 0
        for job, count in zip(jobs, step.counts, strict=False):
            text = texts[tuple(job.request.prompt)]
            for own in range(row + 1, row + count):
                true = text[min(positions[own], len(text) - 1)]
                tokens[own] = true if is_right(positions[own]) else (true + 1) % 100
            row += count
        return inputs, sampling, jax.device_put(tokens, drafts.sharding if drafts.committed else None)

    monkeypatch.setattr(counts.head, "drafting", drafting)
    monkeypatch.setattr(HeadRunner, "draft", informed)
    drafted = deltas_of(model, make_requests())
    monkeypatch.setattr(HeadRunner, "draft", draft)
    assert_same(plain, drafted)
    return counts


def sampled():
    samplings = Sampling(max_tokens=60, temperature=1.0, top_k=20, seed=1), Sampling(max_tokens=45)
    return [Request(prompt, own, top_logprobs=0) for prompt, own in zip(PROMPTS, samplings, strict=True)]


def partly(position):
    return position % 7 not in (2, 3, 5) or position % 5 == 0


def assert_same(plain, drafted):
    for got, want in zip(drafted, plain, strict=True):
        assert [(d.token, d.finish_reason) for d in got] == [(d.token, d.finish_reason) for d in want]
        # In float32, a dense product's last bits depend on its batch.
        scores = [[d.score.logprob for d in deltas if d.score] for deltas in (got, want)]
        np.testing.assert_allclose(*scores, atol=1e-4)


@heavy
@pytest.mark.parametrize(
    ("is_right", "least", "most"),
    [(lambda position: True, 1, 1), (partly, 0.2, 0.8), (lambda position: False, 0, 0)],
    ids=["all right", "partly right", "all wrong"],
)
@pytest.mark.parametrize("batch", [1, pytest.param(2, marks=slow)])
def test_the_text_is_the_same_and_no_token_is_computed_twice(
    model, monkeypatch, is_right, least, most, batch
):
    runner, steps = model.engine.runner, []
    monkeypatch.setattr(runner, "run", lambda command, run=runner.run: steps.append(command) or run(command))
    counts = with_and_without_drafts(model, lambda: sampled()[:batch], monkeypatch, is_right)
    assert counts.drafted > 30 and least <= counts.accepted / counts.drafted <= most
    drafted = [step for step in steps if isinstance(step, Step)]
    drafted = drafted[next(index for index, step in enumerate(drafted) if step.verifying) :]
    assert all(step.verifying or step.decoding for step in drafted)
    # Nearly every step was launched before the host knew how the one before had ended.
    unseen = [step.drafting.first_tokens[0] < 0 for step in drafted if step.verifying]
    assert np.mean(unseen) > 0.8


@slow
def test_grammars_penalties_and_stops_go_with_drafts(model, monkeypatch):
    def requests():
        penalised = Sampling(max_tokens=25, presence_penalty=1.0, repetition_penalty=1.5)
        stopping = Sampling(max_tokens=30, temperature=2.0, seed=3, stop_token_ids=[5], min_tokens=6)
        return [
            Request(PROMPTS[0], penalised, top_logprobs=2),
            Request(PROMPTS[1], Sampling(max_tokens=16), constraint=Spelling(range(40, 60))),
            Request(IDS[60:80], stopping, constraint=Only(4, 5)),
        ]

    counts = with_and_without_drafts(model, requests, monkeypatch, partly)
    assert 10 < counts.accepted < counts.drafted


@slow
def test_a_draft_that_crosses_a_page_leaves_its_checkpoint(model, monkeypatch):
    request = Request(PROMPTS[0], Sampling(max_tokens=55))
    afresh(model, head=False)
    text = PROMPTS[0] + tokens_of(model, [request])[0]
    for is_right in (lambda position: True), partly:
        with_and_without_drafts(model, lambda: [request], monkeypatch, is_right)
        next_turn = Request(text, Sampling(max_tokens=4), top_logprobs=0)
        resumed = deltas_of(model, [next_turn])
        assert resumed[0][-1].cached_tokens == 64
        afresh(model, head=False)
        assert_same(deltas_of(model, [next_turn]), resumed)


@slow
def test_preemption_and_long_prompts_among_drafts(model, monkeypatch):
    def requests():
        prompts = [IDS[:20], IDS[5:145], IDS[30:60], IDS[70:75]]
        return [
            Request(p, Sampling(max_tokens=70, temperature=1.0, seed=len(p)), top_logprobs=0) for p in prompts
        ]

    [scheduler] = model.engine.schedulers
    pool = scheduler.allocators[0].pool
    monkeypatch.setattr(pool, "size", 7)
    taken = pool.allocate(pool.free - 7)
    before = scheduler.preemptions
    counts = with_and_without_drafts(model, requests, monkeypatch, partly)
    pool.release(taken)
    assert counts.accepted > 50 and scheduler.preemptions > before + 1


@slow
@pytest.mark.parametrize("where", ["cpu", "accelerator", "mesh"])
def test_nothing_compiles_after_warm_up(where, request):
    if where == "accelerator":
        request.getfixturevalue("as_on_an_accelerator")
    model = load(max_batch=4, mesh="tensor=2" if where == "mesh" else None)
    model.engine.warm_up()
    prompts = [IDS[i : i + length] for i, length in enumerate([3, 140, 17, 33, 9, 64, 2] * 2)]
    with compilations() as compiled:
        for count in (1, 2, 3, 4, 14):
            deltas_of(model, varied_requests(prompts, count))
            deltas_of(model, [Request(p, Sampling(max_tokens=9, temperature=1.0)) for p in prompts[:count]])
    assert not compiled and model.engine.speculations[0].drafted > 100


@slow
@pytest.mark.parametrize("where", ["accelerator", "mesh"])
def test_the_drafts_and_the_text_are_the_same_elsewhere(where, request, monkeypatch):
    if where == "accelerator":
        request.getfixturevalue("as_on_an_accelerator")
    model = load(mesh="tensor=2" if where == "mesh" else None)
    assert_drafts_as_transformers(model, "qwen3.5", monkeypatch)
    assert with_and_without_drafts(model, sampled, monkeypatch, partly).accepted > 20


@slow
def test_a_quantized_model_rounds_its_head_and_repeats_every_bit(monkeypatch):
    model = load(DECODERS / "qwen3.5-mlx", speculate=HEADS / "mtp-qwen3.5.gguf", dtype=None)
    assert model.engine.runner.head.module.fc.weight.code.bits == 8
    drafted = deltas_of(model, sampled())
    assert model.engine.speculations[0].drafted > 100
    afresh(model, head=False)
    assert drafted == deltas_of(model, sampled())


def test_a_model_without_a_head_is_refused():
    with pytest.raises(JaxqError, match="has no multi-token head: put its mtp- file beside it"):
        jaxq.load(DECODERS / "qwen3.5", speculate="MTP")
    with pytest.raises(JaxqError, match="and later, not of mistral"):
        jaxq.load(DECODERS / "mistral", speculate="mtp")


def test_naming_a_head_turns_it_on():
    by_part, as_draft = (
        LoadOptions.parse(parts={"mtp": "a/mtp-b.gguf"}),
        LoadOptions.parse(speculate="a/mtp-b.gguf"),
    )
    assert by_part == as_draft and by_part.speculate == "mtp"
