"""A model's weights in the CPU kernels' layout, kept on disk and mapped from there."""

import hashlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq.formats.checkpoint import Checkpoint, StoredTensor
from jaxq.formats.tensors.stamped import stamps_of
from jaxq.kernels.backends import dispatch
from jaxq.runtime import memory
from jaxq.runtime.cache import disk_cache
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.placement import description, device_bytes

# XLA uses memory in place only if it starts on a cache line.
_ALIGNMENT = 64
# A smaller model loads about as quickly from its own files.
_FEWEST_BYTES = 2**24


def kept_weights(
    checkpoint: Checkpoint,
    tensors: Mapping[str, StoredTensor],
    options: LoadOptions,
    place: Callable[[], dict[str, Any]],
) -> dict[str, Any]:
    """Maps the weights that an earlier launch left on disk, or else calls `place` and keeps its result.

    `checkpoint` must be as it was opened, and `tensors` are its own, as the options' recipe rounds them.
    """
    is_one_cpu = options.mesh is None and dispatch.target_chip().platform == "cpu"
    nbytes, stamps = sum(device_bytes(t.spec, options) for t in tensors.values()), stamps_of(checkpoint)
    if not (is_one_cpu and stamps and _FEWEST_BYTES <= nbytes <= disk_cache.limit()):
        return place()
    described, structure = jax.tree.flatten(
        {name: description(t.spec, options) for name, t in tensors.items()}
    )
    types = [(leaf.shape, leaf.dtype.name) for leaf in described]
    # A file is the same under any of its paths.
    files = sorted(stamp._replace(path="") for stamp in stamps)
    if not (version := disk_cache.key_of(files, options.recipe, structure, types)):
        return place()
    source = _source_key(checkpoint, options)
    key = f"{source}-{version}"

    def mapped() -> dict[str, Any] | None:
        if (entry := disk_cache.read("weights", key)) is None:
            return None
        memory.reserve(entry.obj, len(entry))  # The system counts a mapped file's memory as available.
        return jax.tree.unflatten(structure, _arrays_in(entry, described))

    if kept := mapped():
        return kept
    placed = place()
    disk_cache.remove("weights", source)
    if not disk_cache.write("weights", key, _pieces(jax.tree.leaves(placed))):
        return placed
    del placed  # Mapped weights are read faster, and both copies at once would double the peak.
    memory.return_freed_memory()
    return mapped() or place()


def _source_key(checkpoint: Checkpoint, options: LoadOptions) -> str:
    """This part of the key survives a change of the files or of jaxq, so a new entry replaces the old."""
    facts = Path(checkpoint.path).resolve(), options.recipe and options.recipe.name, options.dtype
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _pieces(arrays: list[jax.Array]) -> list[Any]:
    pieces: list[Any] = []
    for array in arrays:
        pieces += [np.asarray(array).reshape(-1).view(np.uint8), bytes(-array.nbytes % _ALIGNMENT)]
    return pieces


def _arrays_in(entry: memoryview, described: list[Any]) -> list[jax.Array]:
    arrays, start = [], 0
    for leaf in described:
        size = math.prod(leaf.shape) * leaf.dtype.itemsize
        arrays.append(np.frombuffer(entry, np.uint8, size, start).view(leaf.dtype).reshape(leaf.shape))
        start += size + -size % _ALIGNMENT
    return jax.device_put(arrays, may_alias=True)
