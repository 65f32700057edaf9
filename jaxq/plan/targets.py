"""The slices of `configs/slices.toml`, as devices that can be compiled for but not run."""

import importlib.util
import os
import tomllib
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import resources
from typing import Any

import jax
from jax.experimental import topologies

from jaxq.errors import JaxqError

_COMPILERS = {"tpu": "libtpu", "cuda": "jax_cuda13_plugin"}

# Without these libtpu asks the cloud's metadata server what it runs on, and locks the machine's chips.
_NO_TPU_HERE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@dataclass(frozen=True, kw_only=True)
class Target:
    """`memory` and `bandwidth` are those of one device, in bytes and bytes a second."""

    chip: str
    size: int
    topology: str
    platform: str
    memory: int
    bandwidth: float
    target_config: str | None = None

    @property
    def name(self) -> str:
        return "h100" if (self.chip, self.size) == ("h100", 1) else f"{self.chip}-{self.size}"

    @cached_property
    def devices(self) -> list[Any]:
        if importlib.util.find_spec(_COMPILERS[self.platform]) is None:
            raise JaxqError(f"the compiler for {self.name} is missing: install jaxq with its extra, [plan]")
        if self.platform == "tpu":
            whole = topologies.get_topology_desc(f"{self.chip}:{self.topology}", "tpu")
        else:
            whole = topologies.get_topology_desc(
                self.chip, self.platform, target_config=self.target_config, topology=self.topology
            )
        return whole.devices[: self.size]

    def larger(self) -> list["Target"]:
        return [other for other in _targets() if other.chip == self.chip and other.size > self.size]


def find_target(name: str) -> Target:
    wanted = name.strip().lower().replace("v5litepod", "v5e")
    for target in _targets():
        if f"{target.chip}-{target.size}" in (wanted, f"{wanted}-1"):
            return target
    raise JaxqError(f"unknown target {name!r}: choose from {', '.join(target.name for target in _targets())}")


def leave_accelerators_alone() -> None:
    """Call it before JAX has looked for devices."""
    os.environ.update(_NO_TPU_HERE)
    jax.config.update("jax_platforms", "cpu")
    # A program for an absent device can be written to the cache, but not read back.
    jax.config.update("jax_enable_compilation_cache", False)


@cache
def _targets() -> list[Target]:
    chips = tomllib.loads((resources.files("jaxq") / "configs/slices.toml").read_text(encoding="utf-8"))
    return [
        Target(chip=chip, size=int(size), topology=topology, **figures)
        for chip, figures in chips.items()
        for size, topology in figures.pop("slices").items()
    ]
