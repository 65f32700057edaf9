"""How large a decoder's caches are, from what its blocks declare and the memory that there is."""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxq.engine.runner.buckets import DRAFT_LENGTHS, Buckets
from jaxq.engine.runner.kv_cache import abstract_cache, empty_cache, key_samples
from jaxq.engine.scheduler.allocators import Allocator, PageAllocator, StateAllocator
from jaxq.engine.scheduler.scheduler import Scheduler
from jaxq.errors import JaxqError
from jaxq.formats.mtp.tensors import abstract_head
from jaxq.kernels.backends.mesh import devices_along
from jaxq.kernels.backends.tiles import cdiv
from jaxq.kernels.paged_attention import PAGE_SIZE
from jaxq.kernels.paged_attention.heads import most_lanes
from jaxq.models.language.cache import CacheSpec, KVCacheSpec, map_specs
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.decoder import Decoder
from jaxq.models.language.trunk import Trunk
from jaxq.runtime.memory import CAN_LEAVE_UNTOUCHED, divide_surplus
from jaxq.runtime.options import MTP, LoadOptions
from jaxq.runtime.placement import bytes_per_device

# A CPU's memory is shared with everything else that the user runs, so by default the cache holds one
# context, which takes memory only as it is used, or this much for each sequence of a batch.
_CPU_BYTES_PER_SEQUENCE = 2**24
_CPU_BYTES_PER_RECURRENT_SEQUENCE = 2**26
_CPU_FEWEST_SEQUENCES = 16  # A smaller batch keeps this much, for its prefix cache.

# Room for a few thousand tokens: the part of a CPU's cache that is counted on before it is used.
CPU_ASSURED_BYTES = 2**30

# A sequence's own state, and its checkpoints: where it branches, near its prompt's end, and the latest.
_LEAST_SLOTS = 4
# Each drafted token takes a slot. With these, one sequence can draft 7 tokens, two 3 each, and four 1 each.
_DRAFT_SLOTS = 8


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a page table, with `size` pages (or slots) of `page_bytes` on each device."""

    specs: tuple[CacheSpec, ...]
    window: int | None
    is_recurrent: bool
    page_bytes: int
    size: int = 0
    draft_slots: int = 0

    def allocators(self) -> list[Allocator]:
        """Each lane has `size` pages of its own. All lanes share the slots."""
        if not isinstance(spec := self.specs[0], KVCacheSpec):
            return [StateAllocator(self.size, PAGE_SIZE)]
        return [PageAllocator(self.size, PAGE_SIZE, self.window, lane) for lane in range(spec.lanes)]

    def least(self, context: int, buckets: Buckets) -> int:
        """The size in which one sequence fits."""
        if self.is_recurrent:
            return _LEAST_SLOTS + self.draft_slots
        reach = context if self.window is None else self.window + buckets.all_tokens[-1] + PAGE_SIZE
        return cdiv(min(context, reach), PAGE_SIZE)

    def most(self, context: int, buckets: Buckets) -> int:
        """The size for a full batch. Windows and state get as much again, for the prefix cache."""
        if self.is_recurrent:
            return _LEAST_SLOTS + 2 * (buckets.max_batch + self.draft_slots)
        reach = context if self.window is None else min(context, 2 * (self.window + PAGE_SIZE))
        return max(self.least(context, buckets), buckets.max_batch * cdiv(reach, PAGE_SIZE))


@dataclass(frozen=True)
class CachePlan:
    """`context` is the most tokens in one request. Each replica has all of `groups` to itself."""

    config: DecoderConfig
    context: int
    buckets: Buckets
    specs: tuple[Any, ...]  # Each block's `cache_spec`.
    groups: tuple[CacheGroup, ...]
    dtype: jnp.dtype
    centres_keys: bool
    mesh: Mesh | None = None
    is_room_to_grow: bool = False  # Nobody asked for this size, and it takes memory only as it is used.
    verifies_drafts: bool = False
    head_spec: CacheSpec = None  # Of the multi-token head, if that drafts. It counts to one of `groups`.

    @property
    def nbytes(self) -> int:
        """On each device."""
        return sum(group.size * group.page_bytes for group in self.groups)

    @property
    def table_widths(self) -> tuple[int, ...]:
        """A recurrent table has two entries: the slot to read, and the slot to write."""
        return tuple(2 if group.is_recurrent else cdiv(self.context, PAGE_SIZE) for group in self.groups)

    @property
    def verifying_table_widths(self) -> tuple[int, ...]:
        """There, a recurrent table also has a slot for each drafted token."""
        pairs = zip(self.groups, self.table_widths, strict=True)
        return tuple(width + DRAFT_LENGTHS[-1] * group.is_recurrent for group, width in pairs)

    def longest_draft(self, sequences: int) -> int:
        """What the rows and the slots allow each of so many sequences. Some slots are left to checkpoints."""
        slots = [group.size - _LEAST_SLOTS for group in self.groups if group.is_recurrent]
        return min([self.buckets.draft_rows, *slots]) // sequences - 1

    def scheduler(self) -> Scheduler:
        """A new scheduler, for one replica."""
        allocators, buckets = [one for group in self.groups for one in group.allocators()], self.buckets
        whole_pictures = bool(self.config.bidirectional_layers)
        return Scheduler(
            allocators, buckets.max_batch, buckets.token_budget, buckets.step_size, whole_pictures
        )

    def group_of(self, spec: CacheSpec) -> int:
        """A layer that keeps nothing counts to the first group."""
        return next((index for index, group in enumerate(self.groups) if spec in group.specs), 0)

    def abstract_caches(self) -> list[Any]:
        """What `empty_caches` gives, without memory."""

        def describe(spec: CacheSpec) -> Any:
            return abstract_cache(spec, self._size(spec), self.dtype, self.centres_keys, self.mesh)

        return map_specs(describe, list(self.specs))

    def empty_caches(self, trunk: Trunk, sample_ids: list[int]) -> list[Any]:
        """Each block's state. Where keys get rounded, their usual offsets are measured on `sample_ids`."""

        def make(spec: CacheSpec, sample: jax.Array | None = None) -> Any:
            return empty_cache(spec, self._size(spec), self.dtype, sample, self.mesh)

        if self.centres_keys:
            return map_specs(make, list(self.specs), key_samples(trunk, sample_ids))
        return map_specs(make, list(self.specs))

    def head_cache(self, is_abstract: bool = False) -> Any:
        """Its keys are never centred, since they decide only drafts."""
        spec, size = self.head_spec, self._size(self.head_spec)
        if is_abstract:
            return abstract_cache(spec, size, self.dtype, False, self.mesh)
        return empty_cache(spec, size, self.dtype, None, self.mesh)

    def _size(self, spec: CacheSpec) -> int:
        return self.groups[self.group_of(spec)].size


def plan_cache(decoder: Decoder, options: LoadOptions, allowance: int, source: str) -> CachePlan:
    """The cache within `allowance` bytes on each device, or the least that holds the context asked for.

    The options' `cache_memory` takes the place of `allowance`, and is used in full.
    """
    longest, default = decoder.config.longest_context, decoder.config.default_context
    buckets = Buckets.for_device(options.max_batch, bool(options.speculate))
    buckets = buckets.with_whole_pictures(decoder.config.bidirectional_spans)
    if options.context and options.context > longest:
        raise JaxqError(f"context is {options.context}, but {source} was made for at most {longest} tokens")
    head_spec = abstract_head(decoder.config).cache_spec if options.speculate == MTP else None
    specs = tuple(block.cache_spec for block in decoder.model.layers)
    specs, head_spec = _with_lanes((specs, head_spec), options.mesh)
    groups = _groups((specs, head_spec), options, options.context or default)
    context_bytes = batch_bytes = options.cache_memory or max(allowance, 0)
    follows_host_memory = not buckets.on_accelerator and not options.cache_memory
    grows_with_use = CAN_LEAVE_UNTOUCHED and options.mesh is None
    if follows_host_memory:
        is_hybrid = any(group.is_recurrent for group in groups)
        each = _CPU_BYTES_PER_RECURRENT_SEQUENCE if is_hybrid else _CPU_BYTES_PER_SEQUENCE
        if not grows_with_use:
            context_bytes = min(context_bytes, CPU_ASSURED_BYTES + _least_bytes(groups, 0, buckets))
        batch_bytes = min(batch_bytes, each * max(buckets.max_batch, _CPU_FEWEST_SEQUENCES))
    context = options.context or _longest_context(groups, default, buckets, context_bytes)
    if follows_host_memory and not options.context and context < default:
        context = _rounded_down(context)
    least = _least_bytes(groups, context, buckets)
    if options.cache_memory and least > options.cache_memory:
        raise JaxqError(
            f"cache_memory is {options.cache_memory:,} bytes, but {source} needs {least:,} for a context of "
            f"{context} tokens: give more, or a shorter --context"
        )
    sized = _sized(groups, context, buckets, batch_bytes - least, fill=bool(options.cache_memory))
    centres_keys = options.kv_cache == "int8" or options.attention != "float"
    is_room_to_grow = follows_host_memory and grows_with_use and not options.context
    return CachePlan(
        decoder.config,
        context,
        buckets,
        specs,
        sized,
        options.cache_dtype,
        centres_keys,
        options.mesh,
        is_room_to_grow,
        verifies_drafts=bool(options.speculate),
        head_spec=head_spec,
    )


def _with_lanes(specs: tuple[Any, ...], mesh: Mesh | None) -> tuple[Any, ...]:
    """A sequence keeps one lane in all layers, so the number of lanes must suit them all."""
    paged = [spec for spec in jax.tree.leaves(specs) if isinstance(spec, KVCacheSpec)]
    lanes = math.gcd(*(most_lanes(spec.kv_heads, devices_along(mesh, "heads")) for spec in paged))
    return jax.tree.map(
        lambda spec: replace(spec, lanes=lanes) if isinstance(spec, KVCacheSpec) else spec, specs
    )


def _groups(specs: tuple[Any, ...], options: LoadOptions, context: int) -> list[CacheGroup]:
    """Full attention comes first. A window that the context never outgrows counts as none."""
    by_kind = defaultdict(list)
    for spec in jax.tree.leaves(specs):
        window = spec.window if spec.window and spec.window < context else 0
        by_kind[spec.is_recurrent, window].append(spec)
    page_bytes = {
        spec: bytes_per_device(abstract_cache(spec, 1, options.cache_dtype, False, options.mesh))
        for spec in set(jax.tree.leaves(specs))
    }
    draft_slots = _DRAFT_SLOTS if options.speculate else 0
    return [
        CacheGroup(
            tuple(own),
            window or None,
            is_recurrent,
            sum(page_bytes[spec] for spec in own),
            draft_slots=draft_slots,
        )
        for (is_recurrent, window), own in sorted(by_kind.items())
    ]


def _least_bytes(groups: list[CacheGroup], context: int, buckets: Buckets) -> int:
    return sum(group.least(context, buckets) * group.page_bytes for group in groups)


def _longest_context(groups: list[CacheGroup], longest: int, buckets: Buckets, nbytes: int) -> int:
    counts = range(1, cdiv(longest, PAGE_SIZE) + 1)
    pages = bisect.bisect(counts, nbytes, key=lambda count: _least_bytes(groups, count * PAGE_SIZE, buckets))
    return min(longest, max(pages, 1) * PAGE_SIZE)


def _rounded_down(context: int) -> int:
    """Keeps the three highest bits, so that slightly less free memory does not compile other programs."""
    step = max(2 ** context.bit_length() // 8, PAGE_SIZE)
    return context // step * step


def _sized(
    groups: list[CacheGroup], context: int, buckets: Buckets, surplus: int, fill: bool
) -> tuple[CacheGroup, ...]:
    """Each group gets its least size and an equal part of `surplus` bytes, or as much as it wants."""
    sizes = [group.least(context, buckets) for group in groups]
    wants: list[float] = [
        (group.most(context, buckets) - size) * group.page_bytes
        for group, size in zip(groups, sizes, strict=True)
    ]
    if fill:
        wants[0] = math.inf

    def take(index: int, share: int) -> int:
        extra = int(min(wants[index], share)) // groups[index].page_bytes
        sizes[index] += extra
        return extra * groups[index].page_bytes

    divide_surplus(surplus, wants, take)
    return tuple(replace(group, size=size) for group, size in zip(groups, sizes, strict=True))
