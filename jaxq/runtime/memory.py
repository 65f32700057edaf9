"""How much memory each device has left."""

import ctypes
import gc
import os
import platform
import weakref
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxq.errors import JaxqError

_CGROUP = Path("/sys/fs/cgroup")
_POOL_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_DEFAULT_POOL_FRACTION = 0.75

_promised: weakref.WeakKeyDictionary[object, tuple[int, list[Any]]] = weakref.WeakKeyDictionary()


def promise(owner: object, nbytes: int, mesh: Mesh | None = None) -> None:
    """Counts `nbytes` on each device as taken, until `owner` makes another promise or is gone."""
    _promised[owner] = nbytes, _local_devices(mesh)


def free_bytes(mesh: Mesh | None = None) -> int:
    """What is neither in use nor promised, on the fullest device of the mesh."""
    devices = _local_devices(mesh)
    if all(stats := [device.memory_stats() for device in devices]):
        unused = [stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats]
    else:
        unused = [_free_on_host() // len(devices)] * len(devices)
    promises = list(_promised.values())
    promised = [sum(nbytes for nbytes, where in promises if device in where) for device in devices]
    return least_over_hosts(max(int(np.subtract(unused, promised).min()), 0), mesh)


def least_over_hosts(nbytes: int, mesh: Mesh | None) -> int:
    """One figure for all hosts, so that they come to the same decisions."""
    if mesh and mesh.is_multi_process:
        return int(multihost_utils.process_allgather(np.float32(nbytes)).min())
    return nbytes


def require_memory(needed: int, what: str, remedy: str, mesh: Mesh | None = None) -> None:
    if needed <= (free := free_bytes(mesh)):
        return
    if needed <= free + (outside := _outside_the_pool(_local_devices(mesh)[0])):
        remedy = (
            f"JAX's preallocated pool leaves out another {outside / 1e9:.2f} GB of the card: "
            f"raise {_POOL_VARIABLE}, as to 0.95, or {remedy}"
        )
    where = " on each device" if mesh else ""
    raise JaxqError(
        f"{what}: {needed / 1e9:.2f} GB of memory needed{where}, {free / 1e9:.2f} GB free; {remedy}"
    )


def _local_devices(mesh: Mesh | None) -> list[Any]:
    return mesh.local_devices if mesh else jax.local_devices()[:1]


def _outside_the_pool(device: Any) -> int:
    """The part of a GPU's memory that JAX's allocator may not use."""
    if device.platform != "gpu" or not (stats := device.memory_stats()):
        return 0
    setting = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(_POOL_VARIABLE)
    return max(int(stats["bytes_limit"] * (1 / float(setting or _DEFAULT_POOL_FRACTION) - 1)), 0)


def _free_on_host() -> int:
    free = psutil.virtual_memory().available
    # A container sees the host's memory, and is killed at its own limit.
    for limit in (_CGROUP / "memory.max", _CGROUP / "memory" / "memory.limit_in_bytes"):
        if limit.exists() and (text := limit.read_text().strip()).isdigit():
            free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free


def return_freed_memory() -> None:
    """Arrays may be held by cycles, and glibc keeps what small ones have freed until it is asked for it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
