"""An engine for each replica of a mesh."""

import threading

import jax
import numpy as np
import pytest

import jaxq
from jaxq.engine.request import Request, Sampling
from tests.engine.helpers import deltas_of, tokens_of
from tests.kernels.quick import compiled_quickly
from tests.models.tiny import DECODERS


def load(mesh):
    return jaxq.load(DECODERS / "llama", dtype="float32", context=128, max_batch=2, mesh=mesh)


@pytest.fixture(scope="module")
def model():
    with compiled_quickly():
        yield load("data=2,tensor=2")


def request(seed, length=3, max_tokens=4):
    return Request(
        np.random.default_rng(seed).integers(40, size=length).tolist(), Sampling(max_tokens=max_tokens)
    )


def placed(model, requests):
    """The replica that each request goes to, when all are submitted together."""
    jobs = [model.engine.submit(one, lambda event: None) for one in requests]
    places = [
        [job in replica.batch.assigned for replica in model.engine.replicas].index(True) for job in jobs
    ]
    for job in jobs:
        job.cancelled = True
    while model.engine.step():
        pass
    return places


def test_replicas_say_what_one_device_does_and_share_the_modules_memory(model):
    requests = [request(seed) for seed in range(5)]
    assert tokens_of(model, requests) == tokens_of(load(None), requests)

    def buffers(tree):
        shards = (shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards)
        return {shard.data.unsafe_buffer_pointer() for shard in shards}

    def weights_of(runner):
        return [program.args[0] for program in (runner._head, *(stage for _, stage in runner._stages))]

    first, second = (buffers(weights_of(replica.executor.runner)) for replica in model.engine.replicas)
    assert first | second == buffers(model.module)


def test_a_request_goes_to_its_prefix_unless_that_replica_is_full(model):
    first, second = request(10, 100), request(11, 100)
    deltas_of(model, [first, second])
    assert placed(model, [first]) == [0] and placed(model, [second]) == [1]
    assert deltas_of(model, [second])[0][-1].cached_tokens == 96
    assert placed(model, [request(1), request(2), request(3), first]) == [0, 1, 0, 1]


def test_short_requests_avoid_a_long_prompt(model):
    assert placed(model, [request(20, 120), request(1), request(2)]) == [0, 1, 1]


@pytest.mark.parametrize("has_threads", [False, True])
def test_a_replica_that_is_busy_holds_up_no_other(model, monkeypatch, has_threads):
    engine, gate, busy = model.engine, threading.Event(), model.engine.replicas[0].executor
    monkeypatch.setattr(busy, "run", lambda command: gate.wait(60) and busy.runner.run(command))
    if has_threads:
        engine.start()
    try:
        finished = (index for index, delta in engine.run([request(1), request(2)]) if delta.finish_reason)
        assert next(finished) == 1
        gate.set()
        assert list(finished) == [0]
    finally:
        gate.set()
        engine.stop()


def test_every_replica_follows_the_module(model):
    requests, norm = [request(1), request(1)], model.module.model.norm.weight
    before, original = tokens_of(model, requests), norm.get_value()
    norm.set_value(-original)
    try:
        first, second = tokens_of(model, requests)
    finally:
        norm.set_value(original)
    assert first == second != before[0]
