"""A kernel that is wrong on the device is found, and replaced loudly."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq
from jaxq.cli import doctor, main
from jaxq.formats import open_checkpoint
from jaxq.kernels import dispatch, pack
from jaxq.kernels.matmul import cpu, gpu
from jaxq.runtime import self_check
from jaxq.runtime.options import LoadOptions
from tests.kernels import gpu_harness


@pytest.fixture
def wrong_kernel(monkeypatch):
    right = cpu.matmul
    monkeypatch.setattr(cpu, "matmul", lambda *arguments: right(*arguments)[:, ::-1])
    jax.clear_caches()
    yield
    dispatch.without_kernels.set_global(frozenset())
    jax.clear_caches()


def run_doctor(capsys):
    with pytest.raises(SystemExit) as status:
        main(["doctor", "--json"])
    return status.value.code, json.loads(capsys.readouterr().out)


def test_doctor_finds_the_kernels_here_sound(capsys):
    status, report = run_doctor(capsys)
    assert (status, report["ok"]) == (0, True)
    assert {check["operation"] for check in report["checks"] if check["implementation"] == "cpu"} == {
        "matmul",
        "paged_attention",
    }


def test_doctor_finds_a_wrong_kernel(wrong_kernel, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_WEIGHTS", doctor._WEIGHTS[-1:])
    status, report = run_doctor(capsys)
    assert (status, {check["operation"] for check in report["checks"] if not check["ok"]}) == (1, {"matmul"})


def test_the_check_sees_a_launch_that_reads_the_wrong_one_of_its_weights(monkeypatch):
    weight, right = pack(np.random.default_rng(0).normal(size=(70, 128)), 4, 64), gpu.multiply
    with gpu_harness.interpreted():
        check = self_check.matmul_check("int4", lambda: weight, weight, 1, "bfloat16", None)
        assert check.verdict()[0]
        monkeypatch.setattr(gpu, "multiply", lambda x, s, ws, *more: right(x, s, [ws[0]] * len(ws), *more))
        jax.clear_caches()
        passed, detail = check.verdict()
    jax.clear_caches()
    assert not passed and detail.startswith("relative error")


def test_loading_on_an_accelerator_replaces_a_wrong_kernel(wrong_kernel, monkeypatch, one_bit_tiny):
    with (
        monkeypatch.context() as patch,
        dispatch.assume_device("cpu"),
        pytest.warns(jaxq.JaxqWarning, match="matmul FAILED"),
    ):
        patch.setattr(dispatch, "target_device_kind", lambda: "an accelerator")
        self_check.vet_kernels(
            open_checkpoint(one_bit_tiny / "mlx").tensors, LoadOptions(), heads=(4, 2, 128)
        )
    assert dispatch.without_kernels.value == {"matmul"}
    expected = load_file(one_bit_tiny / "expected.safetensors")
    logits = jaxq.load(one_bit_tiny / "mlx", context=64).logits(expected["ids"][:20])
    assert np.linalg.norm(logits - expected["logits"][:20]) < 3e-2 * np.linalg.norm(logits)
