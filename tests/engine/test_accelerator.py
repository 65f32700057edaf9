"""The engine as it runs on an accelerator, with the CPU or an interpreter in its place."""

from collections import Counter
from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq
from jaxq.engine.engine import Engine
from jaxq.engine.request import Request, Sampling
from jaxq.engine.runner.buckets import Buckets
from jaxq.engine.runner.runner import Runner
from jaxq.engine.runner.step import Step
from jaxq.kernels.backends import dispatch
from tests.engine.helpers import Spelling, compilations, deltas_of, tokens_of, varied_requests
from tests.kernels.backends import gpu_harness, tpu_harness
from tests.models.tiny import DECODERS, error, whole_pass

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("as_on_an_accelerator")]


def load(mesh=None):
    return jaxq.load(DECODERS / "llama", dtype="float32", context=64, mesh=mesh)


def watch_steps(engine):
    steps = []

    def run(executor, command):
        if isinstance(command, Step):
            steps.append(command)
        return executor.runner.run(command)

    for replica in engine.replicas:
        replica.executor.run = partial(run, replica.executor)
    return steps


def test_a_thousand_requests_fill_the_batch_and_each_says_what_it_says_alone():
    model, rng = load(), np.random.default_rng(0)
    prompts = [rng.integers(60, size=size).tolist() for size in rng.integers(1, 50, size=40)]
    alone = [tokens_of(model, [Request(prompt, Sampling(max_tokens=12))])[0] for prompt in prompts]
    asked = list(
        zip(rng.integers(40, size=1000).tolist(), rng.integers(4, 13, size=1000).tolist(), strict=True)
    )
    steps = watch_steps(model.engine)
    replies = tokens_of(model, [Request(prompts[i], Sampling(max_tokens=count)) for i, count in asked])
    assert replies == [alone[i][:count] for i, count in asked]
    assert max(np.count_nonzero(step.counts) for step in steps) == 256
    assert {(False, 2048), (True, 256)} <= {(step.decoding, step.tokens.size) for step in steps}
    assert len(steps) < 60


def test_a_decoding_step_is_one_program_and_one_upload_with_the_cheapest_sampler():
    calls = []

    def launch(program, *arguments, **static):
        uploads = sum(isinstance(argument, np.ndarray) for argument in arguments)
        calls.append((program.__name__, static.get("sampler"), uploads))
        return program(*arguments, **static)

    model = load()
    engine = Engine(Runner(model.module, model.engine.runner.plan, [], launch))
    for options, tokens in [({"top_k": 3}, 4), ({}, 7), ({"temperature": 0}, 12)]:
        engine.submit(
            Request([1, 2], Sampling(**{"temperature": 1} | options, max_tokens=tokens)), lambda _: None
        )
    engine.step()
    calls.clear()
    while engine.step():
        pass
    assert Counter(calls) == {
        ("decode", "filtered", 1): 3,
        ("decode", "plain", 1): 3,
        ("decode", "greedy", 1): 5,
    }


def test_a_suppressed_token_is_never_chosen_and_keeps_its_score():
    model, request = load(), Request([1, 2], Sampling(max_tokens=2), top_logprobs=2)
    [plain] = tokens_of(model, [request])
    runner_up = model.logits([1, 2])[-1].argsort()[-2]
    suppressed = [plain[0], model.logits([1, 2, runner_up])[-1].argmax().item()]
    model.engine = Engine(Runner(model.module, model.engine.runner.plan, [], suppressed=suppressed))
    [deltas] = deltas_of(model, [request])
    assert [delta.score.top[0][0] for delta in deltas] == suppressed
    assert not {delta.token for delta in deltas} & set(suppressed)


@pytest.mark.parametrize("mesh", [pytest.param(None, marks=pytest.mark.slow), "data=2,tensor=2"])
def test_after_warm_up_a_mesh_compiles_nothing_and_its_overlapped_steps_are_right(mesh, monkeypatch):
    prompts = [np.random.default_rng(n).integers(60, size=n).tolist() for n in (1, 40, 5, 33, 50, 9, 2, 45)]
    monkeypatch.setattr(
        Buckets, "for_device", lambda *_: Buckets((2,), (64,), on_accelerator=True, max_batch=2)
    )
    model = load(mesh)
    model.engine.warm_up()
    steps = watch_steps(model.engine)
    with compilations() as compiled:
        deltas_of(model, varied_requests(prompts, 8))
        replies = tokens_of(model, [Request(prompt, Sampling(max_tokens=8)) for prompt in prompts])
    assert not compiled and any((step.tokens < 0).any() for step in steps)
    whole = load()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert (
            whole_pass(whole, np.resize(prompt + reply, 64)).argmax(-1)[len(prompt) - 1 :][:8].tolist()
            == reply
        )


@pytest.mark.parametrize(("name", "harness"), [("tpu", tpu_harness), ("gpu", gpu_harness)])
@pytest.mark.parametrize("lengths", [(1, 1), pytest.param((31, 4), marks=pytest.mark.slow)])
def test_a_whole_model_decodes_through_each_interpreter(name, harness, lengths, one_bit_tiny):
    # A GPU's fused kernels have many small blocks, which take the interpreter too long for the default tier.
    off = frozenset(
        {"fused_matmul.gpu", "fused_attention.gpu", "fused_attention.gpu_mma"} if max(lengths) == 1 else ()
    )
    stored = load_file(one_bit_tiny / "expected.safetensors")
    ids, expected = stored["ids"].tolist(), jax.nn.log_softmax(stored["logits"])
    with harness.interpreted(), dispatch.without_kernels(off), dispatch.recording() as chosen:
        model = jaxq.load(one_bit_tiny / "model-Q1_0.gguf", dtype="bfloat16", context=64, max_batch=2)
        # Both are led along the stored text. Prompts of one token need only the decoding program.
        requests = [
            Request(ids[:length], Sampling(max_tokens=3), constraint=Spelling(ids[length:]), top_logprobs=20)
            for length in lengths
        ]
        replies = deltas_of(model, requests)
    assert chosen["matmul"] == chosen.get("paged_attention", chosen["fused_attention"]) == {name}
    assert name != "tpu" or chosen["fused_matmul"] == {name}
    for length, deltas in zip(lengths, replies, strict=True):
        for position, delta in enumerate(deltas, length - 1):
            tokens, logprobs = zip(*delta.score.top, strict=True)
            assert error(np.array(logprobs), expected[position, np.array(tokens)]) < 3e-2
