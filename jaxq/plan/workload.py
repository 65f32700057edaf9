"""What a kind of model tells the planner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import Mesh

from jaxq.plan.compiler import StepCompiler


@dataclass(frozen=True, kw_only=True)
class Workload:
    """`weights` and `cache` are descriptions with shardings. Each step hands its programs to a compiler.

    Every device reads `bytes_read` at least once for each of `unit`, such as "tokens".
    """

    mesh: Mesh
    weights: Any
    cache: Any = None
    steps: Mapping[str, Callable[[StepCompiler], object]]
    bytes_read: int
    unit: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
