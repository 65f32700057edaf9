"""Holds what a run needs again later. A bounded part stays in memory, and the rest waits in a file."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, overload

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from jaxq.errors import JaxqError
from jaxq.kernels.backends import dispatch
from jaxq.runtime import memory

# On a CPU the file is nearly as quick as memory, since the system caches it in whatever memory is free.
_CPU_BYTES = 2**28
_ACCELERATOR_SHARE = 0.4
# A smaller array is not worth a read.
_FEWEST_BYTES = 2**12
# XLA uses memory in place only if it starts on a cache line.
_ALIGNMENT = 64
_GROWTH_BETWEEN_TRIMS = 2**27


class Scratch:
    """The file lies in `folder`, or the system's temporary one. It has no name, so a kill leaves nothing."""

    def __init__(self, folder: Path | None, mesh: Mesh | None = None) -> None:
        on_cpu = dispatch.target_chip().platform == "cpu"
        self._room = _CPU_BYTES if on_cpu else int(memory.free_bytes(mesh) * _ACCELERATOR_SHARE)
        self._folder = folder or Path(tempfile.gettempdir())
        self._file: IO[bytes] | None = None
        self._end = self._least_resident = 0
        self._process = psutil.Process()
        self._gaps: defaultdict[int, list[int]] = defaultdict(list)  # Offsets, by size.

    def keep[T](self, tree: T) -> "ScratchTree[T]":
        """Its room, in memory or in the file, is free again once the result is dropped."""
        self.trim_heap()
        leaves, structure = jax.tree.flatten(tree)
        return ScratchTree(self, structure, list(map(self._keep_array, leaves)))

    def keep_each[T](self, trees: Iterable[T]) -> "LazySequence[T]":
        return LazySequence(list(map(self.keep, trees)))

    def trim_heap(self) -> None:
        """glibc reuses XLA's aligned buffers badly, and would grow by gigabytes. All loops come by here."""
        resident = self._process.memory_info().rss
        self._least_resident = min(self._least_resident, resident)
        if resident > self._least_resident + _GROWTH_BETWEEN_TRIMS:
            memory.trim_heap()
            self._least_resident = self._process.memory_info().rss

    def _keep_array(self, array: Any) -> Callable[[], Any]:
        def held() -> Any:
            return array

        if (nbytes := getattr(array, "nbytes", 0)) < _FEWEST_BYTES:
            return held
        if nbytes <= self._room:
            self._change_room(-nbytes)
            weakref.finalize(held, self._change_room, nbytes)
            return held
        offset = self._write(np.asarray(array))
        read: Callable[[], Any] = partial(self._read, offset, array.shape, array.dtype)
        if isinstance(array, jax.Array):
            read = partial(_on_devices, read, array.sharding if array.committed else None)
        weakref.finalize(read, self._gaps[nbytes].append, offset)
        return read

    def _change_room(self, nbytes: int) -> None:
        self._room += nbytes

    def _write(self, array: np.ndarray) -> int:
        gaps = self._gaps[array.nbytes]
        offset = gaps.pop() if gaps else self._end
        self._end = max(self._end, offset + array.nbytes)
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  It outlives this call.
                weakref.finalize(self, self._file.close)
            self._file.seek(offset)
            self._file.write(array.ravel().view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise JaxqError(
                f"{self._folder} cannot take {self._end / 1e9:.1f} GB of scratch data ({error.strerror}): "
                "make room, write the result elsewhere, or give fewer --samples"
            ) from None
        return offset

    def _read(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = int(np.prod(shape)) * dtype.itemsize
        padded = np.empty(nbytes + _ALIGNMENT, np.uint8)
        data = padded[-padded.ctypes.data % _ALIGNMENT :][:nbytes]
        assert self._file
        self._file.seek(offset)
        self._file.readinto(data.data)  # type: ignore[attr-defined]
        return data.view(dtype).reshape(shape)


class ScratchTree[T]:
    """Calling it gives the tree back, with each array where it was."""

    def __init__(self, scratch: Scratch, structure: Any, leaves: list[Callable[[], Any]]) -> None:
        self.scratch, self._structure, self._leaves = scratch, structure, leaves

    def __call__(self) -> T:
        self.scratch.trim_heap()
        return jax.tree.unflatten(self._structure, [leaf() for leaf in self._leaves])


class LazySequence[T](Sequence[T]):
    """A sequence that makes or reads an item each time it is asked for, and holds none."""

    def __init__(self, makers: Sequence[Callable[[], T]]) -> None:
        self.makers = makers

    def __len__(self) -> int:
        return len(self.makers)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> "LazySequence[T]": ...

    def __getitem__(self, index: int | slice) -> "T | LazySequence[T]":
        return LazySequence(self.makers[index]) if isinstance(index, slice) else self.makers[index]()

    def __iter__(self) -> Any:
        return (make() for make in self.makers)


def _on_devices(read: Callable[[], np.ndarray], sharding: Any) -> jax.Array:
    return jax.device_put(read(), sharding, may_alias=True)
