"""The accelerator's one command, rehearsed through the interpreters on a bare machine."""

import json
import subprocess
import sys
import time

import pytest

from benchmarks import accelerator, accelerator_rows
from jaxq.kernels.backends import dispatch
from jaxq.runtime.self_check import cases
from jaxq.runtime.self_check.isolation import Outcome
from tests import bare_machine

# The first row aborts, the second is wrong, and the rest are right but take no kernel's time.
FAULTS = """
import os, pathlib
if "jaxq.runtime.self_check.isolation" in sys.orig_argv:
    import jaxq.kernels

    def product(x, weight, **_):
        tally = pathlib.Path(__file__).with_name("tally")
        tally.write_text(calls := tally.read_text() + "|" if tally.exists() else "|")
        if len(calls) == 1:
            os.abort()
        return x @ weight.unpack(x.dtype).T * (1.1 if len(calls) == 2 else 1)

    jaxq.kernels.quantized_matmul = product
"""


def run(folder, *arguments, faults=""):
    command = [sys.executable, "-m", "benchmarks.accelerator", "--out", folder / "out", *arguments]
    absent = ["typer"] if "flux-int8" in arguments else ["typer", "PIL"]
    environment = bare_machine.environment(folder, faults, also_absent=absent)
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    written = folder / "out" / "results.jsonl"
    return process, list(map(json.loads, written.read_text().splitlines())) if written.exists() else []


@pytest.mark.heavy
def test_it_fails_without_an_accelerator(tmp_path):
    process, results = run(tmp_path, "int4")
    assert (process.returncode, results) == (1, []) and "no accelerator" in process.stderr


@pytest.mark.parametrize(
    ("chip", "groups", "kernels"),
    [
        pytest.param("rtx4090", ["int4"], ["matmul.gpu_mma"], marks=pytest.mark.heavy),
        pytest.param("rtx4090", ["fused"], ["matmul.gpu_mma"], marks=pytest.mark.slow),
        pytest.param("v5e", ["int4", "attention"], ["matmul.tpu"], marks=pytest.mark.slow),
        pytest.param(
            "h100", ["matmul", "attention"], ["matmul.gpu", "matmul.gpu_mma"], marks=pytest.mark.slow
        ),
    ],
)
def test_it_checks_the_kernels_and_then_times_them(chip, groups, kernels, tmp_path):
    process, results = run(
        tmp_path, "--rehearse", chip, "--only", "matmul q1_0, 1 tokens, activations open", "kernels", *groups
    )
    assert process.returncode == 0, process.stderr
    checks, rows = results[: len(kernels)], results[len(kernels) :]
    assert [(check["kernel"], check["result"]) for check in checks] == [(name, "passed") for name in kernels]
    assert rows and all(row["jaxq"] > 0 and row["share"] > 0 for row in rows)
    assert f"{len(kernels)} of {len(kernels)} checks passed" in (tmp_path / "out" / "report.md").read_text()


@pytest.mark.slow
def test_an_abort_and_a_wrong_result_each_cost_one_row(tmp_path):
    process, rows = run(tmp_path, "--rehearse", "h100", "matmul", faults=FAULTS)
    assert process.returncode == 1 and [row["ok"] for row in rows] == [False, False, True, True, True]
    assert "Aborted" in rows[0]["note"] and "jaxq is wrong" in rows[1]["note"] and rows[1]["jaxq"] is None


@pytest.mark.slow
@pytest.mark.parametrize("group", ["decode", "flux-int8"])
def test_a_whole_model_is_checked_and_timed(group, tmp_path):
    process, rows = run(tmp_path, "--rehearse", "h100", group)
    assert process.returncode == 0 and all(row["jaxq"] > 0 for row in rows), process.stderr


@pytest.fixture
def scripted(monkeypatch, tmp_path):
    """The command on a device whose rows end at once, except those in `hangs`. `ran` has those begun."""

    def command(*arguments):
        command.ran = []
        return accelerator.main(["matmul", "--out", str(tmp_path), *arguments])

    def isolated(work, items, *settings):
        for item in items:
            if work is cases.survey:
                yield Outcome(item, [{"platform": "gpu", "device": command.device, "jax": "1"}])
            else:
                command.ran.append(item.row.name)
                time.sleep(60 * (item.row.name in command.hangs))
                yield Outcome(item, [item.row])

    command.device, command.hangs = "H100", []
    monkeypatch.setattr(accelerator, "isolated", isolated)
    monkeypatch.setattr(accelerator, "keep_compilations", lambda: None)
    return command


def test_a_run_stops_at_its_deadline_and_resumes_where_it_stopped(scripted, tmp_path):
    names, results = [case.row.name for case in accelerator_rows.GROUPS["matmul"]], tmp_path / "results.jsonl"
    scripted.hangs = names[2:]
    assert scripted("--deadline", "1") == accelerator.OUT_OF_TIME and scripted.ran == names[:3]
    results.write_text(results.read_text() + '{"name": "cut sh')
    scripted.hangs = []
    assert scripted("--resume") == 0 and scripted.ran == names[2:]
    assert [json.loads(line)["name"] for line in results.read_text().splitlines()] == names
    assert all(name in (tmp_path / "report.md").read_text() for name in names)


def test_earlier_results_are_neither_lost_nor_mixed_with_another_devices(scripted, tmp_path):
    scripted()
    before, scripted.device = (tmp_path / "results.jsonl").read_text(), "B200"
    with pytest.raises(SystemExit, match="not from B200"):
        scripted("--resume")
    assert scripted() == 0 and [file.read_text() for file in tmp_path.glob("results-*.jsonl")] == [before]


@pytest.mark.parametrize("chip", ["h100", "v5e"])
def test_the_first_group_is_a_small_part_and_no_two_results_share_a_key(chip):
    with dispatch.assume_device(chip):
        (_, *first), (_, *every) = cases.survey(accelerator.FIRST_CHECKS), cases.survey([])
    assert {"matmul", "attention", "paged_attention"} <= {check.operation for check in first}
    assert len(first) < len(every) / 3
    keys = [*map(accelerator._key, every), *(c.row.name for g in accelerator_rows.GROUPS.values() for c in g)]
    assert len(set(keys)) == len(keys)
