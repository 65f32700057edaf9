"""What a block keeps between steps: how it declares that, and how it gets it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxq.kernels.attention.paged import Sequences


@dataclass(frozen=True)
class KVCacheSpec:
    """Keys and values, in pages. With a `window`, older ones than that are never read again."""

    kv_heads: int
    head_dim: int
    window: int | None = None


CacheSpec = KVCacheSpec


class LayerCache(NamedTuple):
    """One block's state, as its `CacheSpec` describes it, and where in it this step's sequences lie."""

    state: Any
    sequences: Sequences


class KeysAndValues(NamedTuple):
    """The state that attention returns when it runs without a cache."""

    keys: jax.Array
    values: jax.Array
