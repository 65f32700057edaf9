"""One device's share of a call of fused attention, as the back ends take it."""

from dataclasses import dataclass, field

import jax

from jaxq.kernels.attention.operands import Precision
from jaxq.kernels.fused_attention.rotary import Rotary
from jaxq.kernels.sequences import Sequences


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionStep:
    """The heads are as the projections gave them. If `sequences` is decoding, it has an entry a token."""

    q: jax.Array  # [tokens, heads, head_dim]
    k: jax.Array  # [tokens, kv_heads, head_dim]
    v: jax.Array
    rotary: Rotary  # its arrays lead with the tokens
    sequences: Sequences
    sinks: jax.Array | None  # float32 [heads]
    precision: Precision = field(metadata={"static": True})
    scale: float = field(metadata={"static": True})
    window: int | None = field(metadata={"static": True})
