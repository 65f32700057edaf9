"""A plain read of memory, which is the limit of decoding. It is compiled for this CPU with `$CC`."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jaxq.kernels.backends.native.threads import thread_count

_LINE_WORDS = 8
# One sequential stream leaves much of a core's bandwidth unused. The best number differs by processor.
_STREAMS = (1, 2, 4, 8, 16)


def bandwidth() -> float:
    """Gigabytes a second with the best number of streams, on jaxq's threads, of more than a cache holds."""
    threads, read = thread_count(), _compiled()
    share = max(2**30 // threads, 2**26) // (8 * _LINE_WORDS)

    def rate(streams: int) -> float:
        # Streams that lie a power of two apart would fall into the same sets of the cache.
        lines = share // streams - 17
        start = time.perf_counter()
        total = sum(pool.map(lambda array: read(array.ctypes.data, streams, lines), arrays))
        seconds = time.perf_counter() - start
        assert total == threads * streams * lines * _LINE_WORDS
        return 8 * total / seconds / 1e9

    with ThreadPoolExecutor(threads) as pool:
        # NumPy asks for huge pages. Its arrays need not start on a line.
        spacious = pool.map(lambda _: np.ones((share + 1) * _LINE_WORDS, np.uint64), range(threads))
        arrays = [array[-array.ctypes.data // 8 % _LINE_WORDS :] for array in spacious]
        return max(map(rate, 2 * _STREAMS))


@functools.cache
def _compiled() -> Callable[[int, int, int], int]:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-O2", native, "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*compiler, Path(__file__).with_suffix(".c"), "-o", f"{folder}/read.so"], check=True)
        read = ctypes.CDLL(f"{folder}/read.so").read_lines
    read.argtypes, read.restype = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t], ctypes.c_uint64
    return read
