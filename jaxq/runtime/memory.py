"""How much memory each device has left."""

from pathlib import Path

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxq.errors import JaxqError

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes(mesh: Mesh | None = None) -> int:
    """The least over the mesh, so that all hosts come to the same decisions."""
    devices = mesh.local_devices if mesh else jax.local_devices()[:1]
    if all(stats := [device.memory_stats() for device in devices]):
        free = min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats)
    else:
        free = _free_on_host() // len(devices)
    if mesh and mesh.is_multi_process:
        return int(multihost_utils.process_allgather(np.float32(free)).min())
    return free


def require_memory(needed: int, what: str, remedy: str, mesh: Mesh | None = None) -> None:
    if needed > (free := free_bytes(mesh)):
        where = " on each device" if mesh else ""
        raise JaxqError(
            f"{what}: {needed / 1e9:.2f} GB of memory needed{where}, {free / 1e9:.2f} GB free; {remedy}"
        )


def _free_on_host() -> int:
    free = psutil.virtual_memory().available
    # A container sees the host's memory, and is killed at its own limit.
    for limit in (_CGROUP / "memory.max", _CGROUP / "memory" / "memory.limit_in_bytes"):
        if limit.exists() and (text := limit.read_text().strip()).isdigit():
            free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free
