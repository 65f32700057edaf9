"""What a block keeps between steps: how it declares that, and how it gets it.

A spec makes its own arrays with `empty`, and `axes` says how a mesh divides them. A block's `cache_spec` is
one spec, or a tuple of several. The block then gets a `LayerCache` for each, and returns a state for each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxq.kernels.backends.mesh import Axis
from jaxq.kernels.paged_attention import PAGE_SIZE, PagedCache, Sequences


@dataclass(frozen=True)
class KVCacheSpec:
    """Keys and values, in pages. With a `window`, older ones than that are never read again."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    lanes: int = 1  # The engine sets it, where a mesh has more devices than there are heads.
    is_recurrent: ClassVar[bool] = False

    def empty(self, pages: int, dtype: DTypeLike, devices: int, key_sample: jax.Array | None) -> PagedCache:
        """So many `devices` divide the heads. `key_sample` holds typical keys, if they are to be centred."""
        return PagedCache.empty(
            pages, PAGE_SIZE, self.kv_heads, self.head_dim, dtype, key_sample, devices, self.lanes
        )

    def axes(self, state: PagedCache) -> PagedCache:
        return state.axes()


@dataclass(frozen=True)
class ArraySpec:
    """One sequence's part of an array of state. `axes` are the logical names of its leading axes."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    axes: tuple[Axis | None, ...] = ()


@dataclass(frozen=True)
class RecurrentSpec:
    """State whose size does not grow with the sequence. `arrays` is a tuple, named or not, of `ArraySpec`s.

    The block gets that tuple with arrays `[replicas * slots, *shape]`. Each sequence reads the slot
    `page_table[:, 0]`, or zeros if its `starts` is 0, and writes the slot `page_table[:, 1]`, unless its
    `counts` is 0. Like pages, slots are counted within a replica's share. No other slot may change.
    Where a draft is verified the table is wider, and the state after token `i` goes to column `1 + i`.
    """

    arrays: Any
    window: ClassVar[None] = None
    is_recurrent: ClassVar[bool] = True

    def empty(self, slots: int, dtype: DTypeLike, devices: int, key_sample: None) -> Any:
        return jax.tree.map(lambda array: jnp.zeros((slots, *array.shape), array.dtype), self.arrays)

    def axes(self, state: Any) -> Any:
        return jax.tree.map(lambda array: P("batch", *array.axes), self.arrays)


# None is for a block that keeps nothing, as when it reads the pages of an earlier one.
CacheSpec = KVCacheSpec | RecurrentSpec | None


def map_specs(function: Callable[..., Any], specs: Any, *others: Any) -> Any:
    """`function(spec, ...)` for each of the nested `specs`, and the matching part of each of `others`."""
    return jax.tree.map(function, specs, *others, is_leaf=lambda spec: spec is None)


class LayerCache(NamedTuple):
    """One block's state, as its `CacheSpec` describes it, and where in it this step's sequences lie.

    A block that keeps nothing gets None for its `state`, and the `sequences` of full attention.
    """

    state: Any
    sequences: Sequences


class KeysAndValues(NamedTuple):
    """The state that attention returns when it runs without a cache."""

    keys: jax.Array
    values: jax.Array
