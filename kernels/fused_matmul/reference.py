"""The definition of the fused matmul: its parts one after another, with the products on their own kernel."""

from collections.abc import Sequence

import jax

from jaxq.kernels.backends.dispatch import Implementation
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.matmul import Activations, quantized_matmuls
from jaxq.kernels.weights.packed import PackedWeight


def matmuls(
    x: jax.Array,
    weights: Sequence[PackedWeight],
    fusion: Fusion,
    activations: Activations | None,
    implementation: Implementation | None = None,
) -> list[jax.Array]:
    return fusion.epilogue(quantized_matmuls(fusion.prologue(x), weights, activations, implementation))
