"""What a fused matmul does before its products, and after them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import jax

from jaxq.kernels.norm import Norm

Gating = Literal["silu", "gelu"]

# GELU is the approximation by tanh.
GATINGS: dict[Gating, Callable[[jax.Array], jax.Array]] = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fusion:
    """`addends` has an entry for each weight: None, a bias `[out]`, or `[..., out]`, as a residual is.

    With `gating` there are two weights, the gate's and then the other, and one result.
    """

    addends: tuple[jax.Array | None, ...]
    norm: Norm | None = None
    gating: Gating | None = field(default=None, metadata={"static": True})

    @property
    def is_empty(self) -> bool:
        return self.norm is None and self.gating is None and all(each is None for each in self.addends)

    def prologue(self, x: jax.Array) -> jax.Array:
        return x if self.norm is None else self.norm(x)

    def epilogue(self, products: Sequence[jax.Array]) -> list[jax.Array]:
        sums = [
            y if addend is None else (y + addend).astype(y.dtype)
            for y, addend in zip(products, self.addends, strict=True)
        ]
        if self.gating is None:
            return sums
        gate, up = sums
        return [GATINGS[self.gating](gate) * up]
