"""The fused matmul on the CPU. Each thread norms the tokens that it reads, and finishes its own products."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels.backends import native
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.matmul import Activations
from jaxq.kernels.matmul import cpu as matmul
from jaxq.kernels.weights.packed import PackedWeight

# In the order of `Gating` in native/kernel.h.
_GATINGS = (None, "silu", "gelu")
_ABSENT = np.zeros(0, np.float32)


def why_unsupported(
    x: jax.Array, weights: Sequence[PackedWeight], fusion: Fusion, activations: Activations | None
) -> str | None:
    if x.dtype != jnp.float32:
        return f"x is {x.dtype}, and the kernel would not round to that between its steps"
    if len({matmul.arithmetic_of(x, weight, activations) for weight in weights}) > 1:
        return "the weights are multiplied in different arithmetic"
    if matmul.leaves_rounding_to_xla(x, weights[0], activations):
        return f"XLA rounds these activations to {activations}"
    if fusion.gating and not _are_alike(*weights):
        return "the gate and its partner are of different types"
    return None


def matmuls(
    x: jax.Array,
    weights: Sequence[PackedWeight],
    fusion: Fusion,
    activations: Activations | None,
    instruction_set: str | None = None,
) -> list[jax.Array]:
    """`instruction_set` is the best that this CPU has, unless a test names another."""
    norm, outputs = fusion.norm, weights[:1] if fusion.gating else weights
    results = [jax.ShapeDtypeStruct((len(x), weight.shape[0]), jnp.float32) for weight in outputs]
    call = jax.ffi.ffi_call(native.ffi_target("jaxq_fused_matmul"), results, vmap_method="sequential")
    return list(
        call(
            x,
            norm.weight if norm else _ABSENT,
            *jax.tree.leaves(weights),
            *(_ABSENT if addend is None else addend for addend in fusion.addends),
            **matmul.call_attributes(x, weights, activations, instruction_set),
            epsilon=np.float32(norm.epsilon if norm else 0),
            offset=np.float32(norm.offset if norm else 0),
            gating=_GATINGS.index(fusion.gating),
        )
    )


def _are_alike(first: PackedWeight, second: PackedWeight) -> bool:
    def form(weight: PackedWeight) -> tuple[object, ...]:
        return jax.tree.structure(weight), *(leaf.dtype for leaf in jax.tree.leaves(weight))

    return form(first) == form(second)
