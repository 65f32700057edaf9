"""How many threads the CPU kernels use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

VARIABLE = "JAXQ_THREADS"


def thread_count() -> int:
    """`JAXQ_THREADS`, or else the physical cores that the process may use."""
    if not (setting := os.environ.get(VARIABLE, "").strip()):
        return usable_cores()
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"{VARIABLE} is {setting!r}: set it to a whole number of 1 or more")
    return int(setting)


def usable_cores(root: Path = Path("/")) -> int:
    """A core's second thread shares its vector units. Threads past a quota get the whole process paused."""
    if not hasattr(os, "sched_getaffinity"):
        import psutil  # A bare Linux machine need not have it.

        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_text(root / siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)}
    return max(1, math.floor(min([len(cores), *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """In cores. Those of the process's cgroup and of each above it apply."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controller. A container may have its own group mounted as the top one.
        mount, own = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), Path(group.lstrip("/"))
        for folder in (mount / each for each in (own, *own.parents)):
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            numbers = [word for name in files for word in _text(folder / name).split()]
            # No limit is "max" or -1.
            if len(numbers) == 2 and numbers[0].isdecimal():
                yield int(numbers[0]) / int(numbers[1])


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""
