"""Float attention on the GPU: cuDNN's flash attention."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq.kernels.attention.inputs import Inputs
from jaxq.kernels.attention.levels import Precision
from jaxq.kernels.attention.operands import Operands, Tiles


def why_unsupported(inputs: Inputs, precision: Precision) -> str | None:
    if jax.default_backend() != "gpu":
        return "cuDNN does not compile without a GPU"
    if inputs.q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN takes bfloat16 or float16, not {inputs.q.dtype}"
    return None if inputs.keep is None else "cuDNN takes a padding mask only as a queries by keys array"


def tiles(inputs: Inputs, precision: Precision) -> Tiles:
    return Tiles(queries=1, keys=1, head_dim=8)


def attend(operands: Operands, dtype: DTypeLike) -> jax.Array:
    q, k, v = (x.swapaxes(1, 2) for x in (operands.q, operands.k, operands.v))
    return jax.nn.dot_product_attention(
        q, k, v, scale=operands.scale, is_causal=operands.is_causal, implementation="cudnn"
    ).swapaxes(1, 2)
