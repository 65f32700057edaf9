"""Real processes on loopback as one server."""

import contextlib
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from scipy import special

import jaxq
from jaxq.runtime.distributed.cluster import Cluster
from jaxq.runtime.options import LoadOptions
from jaxq.serve.pod.identity import setting_facts
from tests.models import tiny
from tests.serve.process import Endpoint, Server, wait_for
from tests.serve.test_image_routes import as_png, erased, opened

DATA = Path(__file__).parents[1] / "data"
ENDLESS = {"prompt": "Count: 1, 2,", "max_tokens": 5000, "ignore_eos": True}


@pytest.fixture(autouse=True)
def hosts_compile_quickly(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def pod(*arguments, follower_arguments=None, options=lambda process: {}):
    flags = "--no-warm-up", "--coordinator", free_address(), "--processes", 2, "--process-id"
    with contextlib.ExitStack() as stack:
        hosts = [
            Server(*own, *flags, i, **options(i))
            for i, own in enumerate([arguments, follower_arguments or arguments])
        ]
        for host in hosts:
            stack.push(host)
        yield hosts


def health_of(follower):
    found = wait_for(lambda: re.search(r"health is at http://127.0.0.1:(\d+)", follower.log))
    (endpoint := Endpoint()).connect(int(found[1]))
    return endpoint.request("/health")[0]


def instrumented(folder):
    """Options for `pod`: the process indices are permuted, and each host notes whether its steps overlap."""
    environment = {"STEPS_FOLDER": str(folder), "PYTHONPATH": str(Path(__file__).parents[2])}
    return lambda process: {"module": "tests.serve.permuted_host", "environment": environment}


@pytest.mark.heavy
@pytest.mark.parametrize("mesh", ["tensor=2", pytest.param("data=2", marks=pytest.mark.slow)])
def test_two_processes_say_what_one_does_and_end_together(one_bit_tiny, mesh, tmp_path):
    prompts = ["The capital of France is", "def add(a, b):", "Once upon a time", "Water boils at"]
    source, penalty = one_bit_tiny / "mlx", {"frequency_penalty": 1.0}
    flags = "--name", "tiny", "--dtype", "float32", "--max-batch", 2, "--mesh", mesh
    with pod(source, *flags, options=instrumented(tmp_path)) as (leader, follower):
        model = jaxq.load(source, dtype="float32", max_batch=2)
        expected = model.generate(prompts, max_tokens=10, **penalty)

        def complete(prompt):
            reply = leader.client.completions.create(
                model="tiny", prompt=prompt, max_tokens=10, temperature=0, **penalty
            )
            return reply.choices[0].text

        with leader, ThreadPoolExecutor(4) as pool:
            with leader.send_without_reading("/v1/completions", ENDLESS):
                wait_for(lambda: leader.metric("jaxq_generated_tokens_total"))
                texts = pool.map(complete, prompts)
                wait_for(lambda: leader.metric("jaxq_sequences") > 1)
            assert list(texts) == expected
            wait_for(lambda: leader.metric("jaxq_kv_pages", state="used") == 0)

            # With two replicas, one of these runs on the follower alone, and its scores come over the socket.
            scored = {"prompt": ["Hi", "Hi"], "max_tokens": 3, "temperature": 0, "logprobs": 2, "echo": True}
            choices = json.loads(leader.request("/v1/completions", scored)[2])["choices"]
            first, second = (choice["logprobs"]["token_logprobs"][1:] for choice in choices)
            assert len(first) >= 3 and first == pytest.approx(second, abs=1e-4)
            assert health_of(follower) == 200
            for process in "01":
                assert "overlapped" in (tmp_path / process).read_text()

            running = pool.submit(leader.request, "/v1/completions", ENDLESS)
            wait_for(lambda: leader.metric("jaxq_sequences"))
            follower.process.kill()
            wait_for(lambda: leader.request("/health")[0] == 503)
            assert leader.process.wait(120) == 1
            status, _, body = running.result()
            assert (status, json.loads(body)["error"]["code"]) == (503, "host_lost")
            assert "a host has failed" in leader.log and "Traceback" not in leader.log


@pytest.mark.slow
def test_a_pod_drafts_with_the_models_own_head():
    heads, flags = DATA / "decoders" / "heads", ("--dtype", "float32", "--context", 128, "--max-batch", 1)
    ids = load_file(DATA / "decoders" / "qwen3.5.safetensors")["ids"][:50].tolist()
    reply = load_file(heads / "qwen3.5-expected.safetensors")["reply"][:12].tolist()
    logits = tiny.whole_pass(tiny.model("qwen3.5"), ids + reply)
    body = {"prompt": ids, "max_tokens": len(reply), "temperature": 0, "ignore_eos": True, "logprobs": 0}
    with pod(heads / "qwen3.5.gguf", *flags, "--speculate", "mtp") as hosts, hosts[0] as leader:
        status, _, text = leader.request("/v1/completions", body)
        assert status == 200, text + "".join(host.log for host in hosts)
        [choice] = json.loads(text)["choices"]
        assert leader.metric("jaxq_draft_tokens", state="drafted")
    expected = special.log_softmax(logits[49:-1], axis=1).max(1)
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_pictures_and_text_share_a_pod_which_drains_on_a_signal(one_bit_tiny):
    models = one_bit_tiny / "mlx", DATA / "flux-tiny", "--name", "text", "--name", "image"
    with pod(*models, "--mesh", "data=2") as (leader, follower), leader, ThreadPoolExecutor(2) as pool:
        picture = {"prompt": "a fox", "size": "32x32", "steps": 3, "seed": 1}
        pictures = [pool.submit(leader.request, "/v1/images/generations", picture) for _ in range(2)]
        assert leader.request("/v1/completions", ENDLESS | {"max_tokens": 20, "n": 2})[0] == 200
        first, second = (json.loads(reply.result()[2])["data"] for reply in pictures)
        assert first == second
        # A preview is a decoding, in which every host must take part.
        start, corner = Image.new("RGB", (32, 32), "teal"), Image.new("L", (32, 32))
        corner.paste(255, (0, 0, 24, 24))
        call = {"steps": 4, "seed": 1, "strength": 0.75}
        files = {"image": as_png(start), "mask": erased(start.size)}
        events = leader.client.images.edit(
            model="image", prompt="a fox", **files, stream=True, partial_images=1, extra_body=call
        )
        _, edited = (np.asarray(opened(event.b64_json), int) for event in events)
        [wanted] = jaxq.load(DATA / "flux-tiny").generate("a fox", init_image=start, mask=corner, **call)
        assert np.abs(edited - wanted).mean() < 2
        for host in (follower, leader):
            host.process.send_signal(signal.SIGTERM)
        assert [host.process.wait(60) for host in (leader, follower)] == [0, 0]


@pytest.mark.heavy
@pytest.mark.parametrize("difference", ["weights", pytest.param("--context", marks=pytest.mark.slow)])
def test_hosts_that_disagree_refuse_to_start(difference, tmp_path):
    other = shutil.copytree(DATA / "decoders" / "llama", tmp_path / "llama")
    data = (other / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    (other / "model.safetensors").write_bytes(data[:start] + bytes(len(data) - start))
    own = (other,) if difference == "weights" else (DATA / "decoders" / "llama", "--context", 64)
    with pod(DATA / "decoders" / "llama", follower_arguments=own) as hosts:
        assert [host.process.wait(120) for host in hosts] == [2, 2]
        assert all("disagree" in host.log and difference in host.log for host in hosts)


@pytest.mark.slow
def test_a_restarted_pod_serves_again_without_compiling(tmp_path, monkeypatch):
    """The loop is the supervisor: once any process has exited, it ends the group and starts another."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = "--context", 64, "--max-batch", 1, "--step-timeout", 10, "--port", port
    for name in ("JAX_COMPILATION_CACHE_DIR", "JAXQ_CACHE_LIMIT"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("JAX_EXPLAIN_CACHE_MISSES", "1")

    def own_disk(process):
        return {"environment": {"XDG_CACHE_HOME": str(tmp_path / str(process))}}

    body, replies = {"prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0, "ignore_eos": True}, []
    for fault in (signal.SIGKILL, signal.SIGSTOP, None):
        with pod(DATA / "decoders" / "llama", *flags, options=own_disk) as hosts, hosts[0] as leader:
            status, _, text = leader.request("/v1/completions", body)
            replies.append((status, json.loads(text)["choices"]))
            assert "no /health" in hosts[1].log  # The two were given one port.
            misses = [host.log.count("PERSISTENT COMPILATION CACHE MISS") for host in hosts]
            assert all(misses) if len(replies) == 1 else not any(misses), misses
            if fault:
                hosts[1].process.send_signal(fault)
                assert leader.request("/v1/completions", body)[0] == 503
                assert leader.request("/health")[0] == 503
                assert leader.process.wait(60) == 1
                assert ("--step-timeout" if fault == signal.SIGSTOP else "a host has failed") in leader.log
    assert replies == [(200, replies[0][1])] * 3


SCRIPT = """
import sys, jax, jaxq
address, process, source, out = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize(
    address, 2, int(process), cluster_detection_method="deactivate", coordinator_bind_address=address
)
model = jaxq.load(source, context=64, mesh="data=2")
model.save(out)
try:
    model.save(out)
except jaxq.JaxqError:
    print(ascii(model.generate("The", max_tokens=8, temperature=1.0, ignore_eos=True)), file=sys.stderr)
"""


@pytest.mark.slow
def test_hosts_that_run_one_script_sample_alike_and_save_once(one_bit_tiny, tmp_path):
    address, arguments = free_address(), [one_bit_tiny / "mlx", tmp_path / "saved"]
    hosts = [
        subprocess.Popen([sys.executable, "-c", SCRIPT, address, i, *arguments], stderr=subprocess.PIPE)
        for i in "01"
    ]
    try:
        first, second = (host.communicate(timeout=300)[1].splitlines()[-1] for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0] and first == second, (first, second)
    saved, original = (jaxq.load(path, context=64).logits([1, 2]) for path in arguments)
    assert (saved == original).all()


def test_hosts_compare_every_option_that_shapes_a_step():
    for options in (LoadOptions(context=64), LoadOptions(max_batch=3), LoadOptions(cache_memory=10**6)):
        assert setting_facts(options) != setting_facts(LoadOptions())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("127.0.0.1:1", None, None), "together"),
        (("127.0.0.1", 2, 0), "HOST:PORT"),
        (("127.0.0.1:70000", 2, 0), "HOST:PORT"),
        (("127.0.0.1:1", 2, 2), "the last is 1"),
    ],
)
def test_bad_cluster_flags_are_named(flags, message):
    with pytest.raises(jaxq.JaxqError, match=message):
        Cluster.parse(False, *flags)
    assert Cluster.parse(False, None, None, None) is None
