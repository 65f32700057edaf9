"""How much memory the device has left."""

from pathlib import Path

import jax
import psutil

from jaxq.errors import JaxqError

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    free = psutil.virtual_memory().available
    # A container sees the host's memory, and is killed at its own limit.
    for limit in (_CGROUP / "memory.max", _CGROUP / "memory" / "memory.limit_in_bytes"):
        if limit.exists() and (text := limit.read_text().strip()).isdigit():
            free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free


def require_memory(needed: int, what: str, remedy: str) -> None:
    if needed > (free := free_bytes()):
        raise JaxqError(f"{what}: {needed / 1e9:.2f} GB of memory needed, {free / 1e9:.2f} GB free; {remedy}")
