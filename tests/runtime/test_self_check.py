"""A kernel that is wrong, aborts or hangs on the device is found, and replaced loudly."""

import functools
import json
import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq
from jaxq.cli import main
from jaxq.kernels.backends import dispatch
from jaxq.kernels.fused_matmul import cpu as fused_cpu
from jaxq.kernels.matmul import cpu, gpu, tpu
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES
from jaxq.runtime.cache import disk_cache
from jaxq.runtime.self_check import at_load as self_check
from jaxq.runtime.self_check import cases as check_cases
from jaxq.runtime.self_check import checks, verdicts
from jaxq.runtime.self_check.isolation import Outcome, isolated
from tests.kernels.backends import gpu_harness
from tests.kernels.quick import compiled_quickly
from tests.runtime import faulty_kernels

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    dispatch.without_kernels.set_global(frozenset())


@pytest.fixture
def in_this_process(monkeypatch):
    """As on a TPU, which no second process can open."""
    monkeypatch.setattr(self_check, "_run", lambda missing: map(self_check._run_here, missing))


def turned_off():
    return {variant for backend, variant in dispatch.without_kernels.value if backend == "copy.fast"}


@pytest.mark.heavy
def test_an_abort_costs_one_variant_of_one_kernel_and_the_verdicts_are_kept(tmp_path):
    log = tmp_path / "log"
    pending = [faulty_kernels.check(fault, log) for fault in ("aborts", "sound")]
    for _ in range(2):
        dispatch.without_kernels.set_global(frozenset())
        with pytest.warns(jaxq.JaxqWarning, match=r"copy.fast FAILED ITS CHECK for aborts.*Aborted"):
            self_check.check_kernels(pending)
        assert dispatch.without_kernels.value == {("copy.fast", "aborts")}
        assert log.read_text().splitlines() == ["aborts fast", "sound fast", "aborts slow"]


@pytest.mark.heavy
def test_a_hang_costs_one_item():
    hung, sound = isolated(functools.partial(map, time.sleep), [[0, 600], [0, 0]], seconds=4)
    assert [(each.ending, len(each.yielded)) for each in (hung, sound)] == [("hung", 1), ("finished", 2)]


@pytest.mark.parametrize("fault", ["one wrong tile", "nan"])
def test_a_few_wrong_outputs_among_millions_fail(fault, in_this_process, tmp_path):
    with pytest.warns(jaxq.JaxqWarning, match="FAILED.*relative error"):
        self_check.check_kernels([faulty_kernels.check(each, tmp_path / "log") for each in (fault, "sound")])
    assert turned_off() == {fault}


def test_a_failure_of_the_reference_blames_no_kernel(in_this_process, tmp_path):
    check = faulty_kernels.check("no reference", tmp_path / "log")
    with pytest.warns(jaxq.JaxqWarning, match="1 of the kernels' checks could not be run"):
        self_check.check_kernels([check])
    assert not turned_off() and verdicts.read(check) is None


def test_a_damaged_or_unwritable_cache_only_costs_time(in_this_process, tmp_path, monkeypatch):
    log = tmp_path / "log"
    self_check.check_kernels([faulty_kernels.check("sound", log)])
    [kept] = disk_cache.entries("verdicts")
    kept.write_bytes(kept.read_bytes()[:9])
    self_check.check_kernels([faulty_kernels.check("sound", log)])
    monkeypatch.setenv("XDG_CACHE_HOME", str(log))
    self_check.check_kernels([faulty_kernels.check("sound", log)])
    assert log.read_text().splitlines() == ["sound fast"] * 3


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "last_words"), [("aborts", ""), pytest.param("hangs", "start again", marks=pytest.mark.slow)]
)
def test_where_a_kernel_ends_the_process_the_next_start_does_without_it(
    fault, last_words, in_this_process, tmp_path
):
    program = f"""
import os, sys
from jaxq.runtime.self_check import at_load as self_check, checks
from tests.runtime.faulty_kernels import check
sys.excepthook = lambda kind, error, _: (print(error, flush=True), os._exit(2))
self_check._run_here(check("sound", os.devnull))
checks.SECONDS = 1.5
self_check._run_here(check({fault!r}, {str(tmp_path / "log")!r}))
"""
    if fault == "aborts":  # The first ending blames no kernel.
        verdicts.note_start(faulty_kernels.check(fault, tmp_path / "log"), (("copy.fast", fault),))
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode and last_words in ended.stdout
    with pytest.warns(jaxq.JaxqWarning, match="FAILED"):
        self_check.check_kernels([faulty_kernels.check(fault, tmp_path / "log")])
    assert turned_off() == {fault}


@pytest.mark.heavy
def test_a_kernel_that_fails_on_one_host_is_turned_off_on_all(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    program = f"""
import sys, jax
rank, address = int(sys.argv[1]), "127.0.0.1:{port}"
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from jaxq.kernels.backends import dispatch
from jaxq.runtime.self_check import at_load as self_check
from tests.runtime import faulty_kernels
self_check._run = lambda missing: map(self_check._run_here, missing)
if rank == 0:
    faulty_kernels._misbehave = lambda fault, x: x
self_check.check_kernels([faulty_kernels.check("nan", "{tmp_path}/log")])
print(sorted(dispatch.without_kernels.value))
"""
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", program, str(rank)],
            cwd=ROOT,
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XDG_CACHE_HOME": str(tmp_path / str(rank))},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        lines = [host.communicate(timeout=180)[0].splitlines()[-1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert lines == ["[('copy.fast', 'nan')]"] * 2


@pytest.mark.heavy
def test_loading_checks_the_engines_own_shapes_and_replaces_a_kernel_that_is_wrong_at_one(
    in_this_process, monkeypatch, one_bit_tiny
):
    """The fused kernel and its fallback are right for all but one bucket of tokens, which the engine runs."""
    seen = []
    monkeypatch.setattr(self_check, "_is_wanted", lambda: True)
    with monkeypatch.context() as patch:
        patch.setattr(self_check, "check_kernels", seen.extend)
        jax.clear_caches()
        jaxq.load(one_bit_tiny / "mlx", context=64, max_batch=2)
    assert {check.operation for check in seen} == {"matmul", "fused_matmul", "fused_attention"}
    matmuls = [check for check in seen if check.operation == "fused_matmul"]
    most = min(tokens for check in matmuls if (tokens := check.arguments["x"].shape[0]) >= 60)

    def wrong(right, x, *arguments):
        return [y[:, ::-1] if len(x) == most else y for y in right(x, *arguments)]

    for module in (fused_cpu, cpu):
        monkeypatch.setattr(module, "matmuls", partial(wrong, module.matmuls))
    jax.clear_caches()
    with compiled_quickly(), pytest.warns(jaxq.JaxqWarning, match="FAILED") as warned:
        self_check.check_kernels([check for check in matmuls if check.arguments["x"].shape[0] == most][:1])
    assert [str(warning.message).split()[2] for warning in warned] == ["fused_matmul.cpu", "matmul.cpu"]
    monkeypatch.setattr(self_check, "_is_wanted", lambda: False)
    expected = load_file(one_bit_tiny / "expected.safetensors")
    with compiled_quickly():
        logits = jaxq.load(one_bit_tiny / "mlx", context=64, max_batch=2).logits(expected["ids"][:60])
    jax.clear_caches()
    assert np.linalg.norm(logits - expected["logits"][: len(logits)]) < 3e-2 * np.linalg.norm(logits)


@pytest.mark.heavy
def test_the_check_sees_a_launch_that_reads_the_wrong_one_of_its_weights(monkeypatch):
    weights, right = [WEIGHT_TYPES["q1_0"].describe((9, 128))] * 2, gpu.multiply
    monkeypatch.setattr(gpu, "multiply", lambda x, s, ws, *more: right(x, s, [ws[0]] * len(ws), *more))
    with gpu_harness.interpreted():
        kernels, error = checks.run(check_cases.of_weight("q1_0", weights, 1, "bfloat16", None))
    assert dict(kernels).keys() == {"matmul.gpu"} and error > 0.5


def test_a_sound_kernel_outlives_a_preemption_during_its_check(in_this_process, tmp_path):
    check = faulty_kernels.check("sound", tmp_path / "log")
    verdicts.note_start(check, (("copy.fast", "sound"),))
    self_check.check_kernels([check])
    assert not turned_off() and verdicts.read(check).result == "passed"


def test_clearing_the_cache_forgets_verdicts(tmp_path):
    check = faulty_kernels.check("nan", tmp_path / "log")
    verdicts.write(checks.Verdict(check, "failed", (("copy.fast", "nan"),), "wrong"))
    assert verdicts.read(check).kernels == (("copy.fast", "nan"),)
    with pytest.raises(SystemExit, match="0"):
        main(["cache", "--clear"])
    assert verdicts.read(check) is None


@pytest.mark.parametrize(
    ("error", "result"),
    [
        (
            "XLA:TPU compile permanent error. Ran out of memory in memory space vmem. Used 22M of 16M",
            "failed",
        ),
        ("Ran out of memory in memory space smem", "failed"),
        ("Shared memory size limit exceeded: requested 262144, available: 232448", "failed"),
        ("Ran out of memory in memory space hbm. Used 17G of 15G hbm, and 2M of vmem", "unknown"),
        ("Out of memory while trying to allocate 1244659712 bytes.", "unknown"),
    ],
)
def test_a_kernel_is_blamed_for_the_chips_memory_and_not_for_the_devices(error, result):
    outcome = Outcome(
        None, [(("copy.fast", "wide"),)], "raised", f"JaxRuntimeError: RESOURCE_EXHAUSTED: {error}"
    )
    assert checks.judge(outcome).result == result


@pytest.mark.parametrize(("kind", "mebibytes"), [("TPU v4", 12), ("TPU v5 lite", 48), ("TPU v5", 48)])
def test_kernels_ask_for_no_more_vmem_than_the_chip_has(kind, mebibytes):
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("device",), abstract_device=device)):
        asked = tpu.compiler_params(1, WEIGHT_TYPES["q1_0"].describe((128, 128)), []).vmem_limit_bytes
    assert asked == mebibytes * 2**20


@pytest.mark.parametrize(("fraction", "processes"), [(0.75, 4), (0.94, 2), (0.99, 1)])
def test_no_more_checks_run_together_than_fit_beside_the_pool(fraction, processes, monkeypatch):
    stats, started = {"bytes_limit": int(80e9 * fraction)}, []
    card = SimpleNamespace(
        platform="gpu", device_kind="H100", local_hardware_id=0, memory_stats=lambda: stats
    )
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", str(fraction))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.setattr(self_check, "isolated", lambda *_: [Outcome(None, ["H100"])])
    monkeypatch.setattr(checks, "isolated", lambda *arguments: started.append(arguments[-1]) or [])
    self_check._run([])
    assert started == [processes]


def test_the_checks_processes_see_only_this_ones_card(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert self_check._card_name(1) == "1"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, GPU-8f2a")
    assert self_check._card_name(1) == "GPU-8f2a"


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("JAXQ_KERNELS", "sometimes")
    with pytest.raises(jaxq.JaxqError, match="JAXQ_KERNELS is 'sometimes'"):
        self_check.check_step_kernels(lambda: None)


def run_doctor(capsys, *flags):
    with pytest.raises(SystemExit) as status:
        main(["doctor", "--json", *flags])
    return status.value.code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(
            ["--only", " Q4_K, 1 tokens", "--only", "paged_attention decoding"], marks=pytest.mark.heavy
        ),
        pytest.param([], marks=pytest.mark.slow),
    ],
)
def test_doctor_finds_the_kernels_here_sound(flags, capsys):
    status, report = run_doctor(capsys, *flags)
    assert (status, report["ok"]) == (0, True)
    on_cpu = {check["operation"] for check in report["checks"] if check["implementation"] == "cpu"}
    assert on_cpu >= {"matmul", "paged_attention"}


@pytest.mark.heavy
def test_doctor_finds_a_wrong_kernel(monkeypatch, capsys, tmp_path):
    fault = "from jaxq.kernels.matmul import cpu\nright = cpu.matmuls\n"
    fault += "cpu.matmuls = lambda *a: [-y for y in right(*a)]"
    (tmp_path / "sitecustomize.py").write_text(fault)
    monkeypatch.syspath_prepend(tmp_path)
    status, report = run_doctor(capsys, "--only", "q4_k, 1 tokens")
    assert (status, [check["kernels"] for check in report["checks"] if not check["ok"]]) == (
        1,
        [["matmul.cpu"]],
    )


def test_doctor_has_every_registered_type_for_each_of_hoppers_back_ends():
    with dispatch.assume_device("h100"):
        _, *listed = check_cases.survey(["matmul"])
    cases = {(check.case.partition(",")[0], check.without) for check in listed if check.operation == "matmul"}
    assert cases == {(name, frozenset(off)) for name in WEIGHT_TYPES for off in ([], ["matmul.gpu"])}
