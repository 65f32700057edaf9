"""The packed matmul on the CPU."""

from jaxq.kernels.matmul import Activations
from jaxq.kernels.packed import PackedWeight


def objection(weight: PackedWeight, activations: Activations | None) -> str | None:
    return "the CPU kernel is not built"
