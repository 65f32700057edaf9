"""The number of threads: its default, its variable, its flag, and the team that it limits."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxq
from jaxq.kernels.backends import native
from jaxq.kernels.backends.native import threads
from jaxq.runtime import threads as process
from jaxq.runtime.options import LoadOptions

ROOT = Path(__file__).parents[2]
CGROUP, V1, V2 = "proc/self/cgroup", "4:memory:/other\n2:cpu,cpuacct:/pod/box\n0::/", "0::/pod/box"


def v1(folder, quota):
    files = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000}
    return {CGROUP: V1} | {f"sys/fs/cgroup/cpu/{folder}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("allowed", "files", "expected"),
    [
        (range(16), {}, 8),
        ([0, 8, 1], {}, 2),
        ([20, 21, 22], {}, 3),  # The system does not say whose siblings these are.
        (range(16), {CGROUP: V2, "sys/fs/cgroup/pod/box/cpu.max": "max 100000"}, 8),
        (range(16), {CGROUP: V2, "sys/fs/cgroup/pod/box/cpu.max": "350000 100000"}, 3),
        (range(16), {CGROUP: V2, "sys/fs/cgroup/pod/cpu.max": "100000 50000"}, 2),
        (range(16), {CGROUP: "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (range(16), {CGROUP: "0::/", "sys/fs/cgroup/cpu.max": "1200000 100000"}, 8),
        (range(16), v1("pod/box", 400000), 4),
        (range(16), v1(".", 200000), 2),  # Docker mounts the container's group at the top.
        (range(16), v1("pod/box", -1), 8),
        (range(16), v1("other", 100000), 8),
    ],
)
def test_the_default_is_the_physical_cores_that_may_be_used(tmp_path, monkeypatch, allowed, files, expected):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    for name, text in ({siblings.format(i): f"{i % 8},{i % 8 + 8}" for i in range(16)} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert threads.usable_cores(tmp_path) == expected


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5"])
def test_a_bad_variable_is_refused_by_name(monkeypatch, setting):
    monkeypatch.setenv("JAXQ_THREADS", setting)
    with pytest.raises(jaxq.JaxqError, match=f"JAXQ_THREADS is '{setting}'"):
        LoadOptions.parse()


@pytest.mark.parametrize(
    ("flag", "environment", "team", "pool"),
    [
        (None, {}, 6, "6"),
        (3, {"JAXQ_THREADS": "5", "PJRT_NPROC": "9"}, 3, "3"),
        (None, {"JAXQ_THREADS": " 5 "}, 5, "5"),
        (None, {"NPROC": "9"}, 6, None),
    ],
)
def test_a_command_sizes_the_team_and_the_pool(monkeypatch, flag, environment, team, pool):
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(threads, "usable_cores", lambda: 6)
    monkeypatch.setattr(native, "apply_thread_count", lambda: None)
    process.use_threads(flag)
    assert (threads.thread_count(), os.environ.get("PJRT_NPROC")) == (team, pool)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it lists threads in /proc")
@pytest.mark.parametrize("count", [1, 5])
def test_the_flag_reaches_xla(one_bit_tiny, count):
    program = f"""
import json, pathlib, sys
names = lambda: [file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm")]
from jaxq.cli import main
try:
    main(["generate", sys.argv[1], "hi", "--max-tokens", "2", "--threads", "{count}"])
except SystemExit as exit:
    assert not exit.code
print("\\n" + json.dumps(names()))
"""
    command = [sys.executable, "-c", program, one_bit_tiny / "model-Q1_0.gguf"]
    # XLA's pool has at least a thread for each device, and the tests ask for several.
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    printed = subprocess.run(command, stdout=subprocess.PIPE, input=b"", env=environment, check=True)
    assert sum("XLAEigen" in name for name in json.loads(printed.stdout.splitlines()[-1])) == count


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="it compiles a driver")
def test_a_team_of_many_runs_each_task_once_and_keeps_to_its_limit(tmp_path):
    sources = [Path(__file__).with_name("team_driver.cc"), ROOT / "kernels/backends/native/team.cc"]
    flags = ["-std=c++17", "-O1", "-pthread", "-I", ROOT / "kernels", "-o", tmp_path / "driver"]
    subprocess.run(["c++", *flags, *sources], check=True)
    subprocess.run([tmp_path / "driver"], check=True, timeout=120)
