"""Checks the arguments of `jax.nn.dot_product_attention`, and brings them into one form."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inputs:
    q: jax.Array  # [batch, queries, heads, head_dim]
    k: jax.Array  # [batch, keys, kv_heads, head_dim]
    v: jax.Array  # like k
    keep: jax.Array | None  # bool [batch, keys]: False for padding
    mask: jax.Array | None  # bool, broadcasts to [batch, heads, queries, keys]; None if `keep` says it all
    bias: jax.Array | None  # broadcasts likewise
    scale: float = field(metadata={"static": True})
    is_causal: bool = field(metadata={"static": True})


def checked_inputs(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    key_value_seq_lengths: ArrayLike | None = None,
) -> Inputs:
    q, k, v = (x[None] if x.ndim == 3 else x for x in map(jnp.asarray, (query, key, value)))
    _check_operands(q, k, v)
    (batch, queries, heads, head_dim), keys = q.shape, k.shape[1]
    logits_shape = (batch, heads, queries, keys)
    bias, mask = _per_logit("bias", bias, logits_shape), _per_logit("mask", mask, logits_shape)
    keep = None
    if mask is not None:
        if mask.dtype != bool:
            raise ValueError(f"mask is {mask.dtype}: pass booleans, True where a key is attended to")
        # A key that no query sees is padding, whatever the mask's form.
        keep = jnp.broadcast_to(mask.any((1, 2)), (batch, keys))
        mask = None if mask.shape[1:3] == (1, 1) else mask
    if key_value_seq_lengths is not None:
        within = within_lengths("key_value_seq_lengths", key_value_seq_lengths, batch, keys)
        keep = within if keep is None else keep & within
    scale = head_dim**-0.5 if scale is None else float(scale)
    return Inputs(q, k, v, keep, mask, bias, scale, bool(is_causal))


def within_lengths(name: str, lengths: ArrayLike, batch: int, tokens: int) -> jax.Array:
    lengths = jnp.asarray(lengths)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"{name} is {lengths.dtype}{list(lengths.shape)}: pass integers of shape [{batch}]")
    return jnp.arange(tokens) < lengths[:, None]


def _check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    shapes = f"q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"{shapes}: each must be [batch, tokens, heads, head_dim], or lack only the batch")
    if k.shape != v.shape or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(f"{shapes}: k and v must be alike, with the batch and head size of q")
    if 0 in k.shape[2:] or q.shape[2] % k.shape[2]:
        raise ValueError(f"{shapes}: heads must not be empty, and q's must be a multiple of k's in number")
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating) and q.dtype.itemsize > 1):
        raise ValueError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}: cast them to one float type")


def _per_logit(name: str, array: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    if array is None:
        return None
    array = jnp.asarray(array)
    sizes = (1,) * (4 - array.ndim) + array.shape
    if len(sizes) > 4 or any(size not in (1, full) for size, full in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"{name} is {list(array.shape)}: it must broadcast to [batch, heads, queries, keys], "
            f"which is {list(shape)}"
        )
    return array.reshape(sizes)
