"""A model's weights in the CPU kernels' layout, kept on disk and mapped from there."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq.formats.checkpoint import Checkpoint, StoredTensor
from jaxq.kernels import dispatch
from jaxq.runtime import disk_cache, memory
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.placement import description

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
    """What `place` gives, from the disk if an earlier launch left it there.

    `checkpoint` must be as it was opened, and `tensors` are its own, as the options' recipe rounds them.
    """
    is_one_cpu = options.mesh is None and dispatch.target_chip().platform == "cpu"
    if not (
        is_one_cpu
        and _FEWEST_BYTES <= sum(tensor.nbytes for tensor in tensors.values()) <= disk_cache.limit()
    ):
        return place()
    described, structure = jax.tree.flatten(
        {name: description(t.spec, options) for name, t in tensors.items()}
    )
    types = [(leaf.shape, leaf.dtype.name) for leaf in described]

    def key() -> str | None:
        stamps = _source_stamps(checkpoint)
        return disk_cache.key_of(stamps, options.recipe, structure, types) if stamps else None

    def mapped(name: str) -> dict[str, Any] | None:
        entry = disk_cache.read("weights", name)
        return None if entry is None else jax.tree.unflatten(structure, _arrays_in(entry, described))

    if (before := key()) and (kept := mapped(before)):
        return kept
    placed = place()
    # A file that changed meanwhile may have given a mixture of two versions.
    if not before or key() != before:
        return placed
    if not disk_cache.write("weights", before, _pieces(jax.tree.leaves(placed))):
        return placed
    del placed  # Mapped weights are read faster, and both copies at once would double the peak.
    memory.return_freed_memory()
    return mapped(before) or place()


def _source_stamps(checkpoint: Checkpoint) -> list[tuple[Any, ...]]:
    """Of its tensors' files, and of the settings beside them. Empty if it is not on this machine's disk."""
    path = Path(checkpoint.path)
    files = {Path(tensor.file) for tensor in checkpoint.tensors.values()}
    try:
        others = path.rglob("*") if path.is_dir() else [path, *path.parent.glob("*.json")]
        return disk_cache.file_stamps(file.absolute() for file in {*files, *filter(Path.is_file, others)})
    except OSError:
        return []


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
