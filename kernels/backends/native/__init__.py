"""The library that the package's build compiles from every `native` folder among the kernels."""

import ctypes
import functools
import platform
import warnings
from pathlib import Path

import jax

from jaxq.kernels.backends.native import threads

_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
INSTRUCTION_SETS = ("portable", "neon-dotprod") if _IS_ARM else ("portable", "avx2", "avx512")

HANDLERS = (
    "jaxq_matmul",
    "jaxq_transposed_matmul",
    "jaxq_fused_matmul",
    "jaxq_attention",
    "jaxq_paged_attention",
    "jaxq_fused_attention",
    "jaxq_delta_rule",
    "jaxq_causal_conv",
    "jaxq_copy",
    "jaxq_call_graph",
    "jaxq_error_feedback",
)
_FOLDER = Path(__file__).parent


def why_unsupported() -> str | None:
    """Why the library cannot be used, or None. The first time, the reason is also given as a warning."""
    library = _library()
    return library if isinstance(library, str) else None


def instruction_sets() -> tuple[str, ...]:
    """Those that the library can use on this CPU, the fastest last. Empty if it is not built."""
    library = _library()
    return () if isinstance(library, str) else INSTRUCTION_SETS[: library.jaxq_instruction_sets()]


def has_byte_dots(instruction_set: str) -> bool:
    """Whether this CPU adds dot products of four bytes to it: VNNI, or ARM's."""
    library, index = _library(), INSTRUCTION_SETS.index(instruction_set)
    return not isinstance(library, str) and bool(library.jaxq_has_byte_dots(index))


def has_bfloat16() -> bool:
    """Whether this CPU's AVX-512 has dot products of bfloat16."""
    library = _library()
    return not isinstance(library, str) and bool(library.jaxq_has_bfloat16())


def apply_thread_count() -> None:
    """For a change of `JAXQ_THREADS` after the library was loaded."""
    if not isinstance(library := _library(), str):
        library.jaxq_limit_threads(threads.thread_count())


def register_handlers() -> None:
    """For a program that is loaded from disk, and so has traced no `ffi_target`."""
    for symbol in HANDLERS if instruction_sets() else ():
        ffi_target(symbol)


def handler_addresses() -> list[int | None]:
    """In the order of `HANDLERS`."""
    return [ctypes.cast(getattr(_library(), symbol), ctypes.c_void_p).value for symbol in HANDLERS]


@functools.cache
def ffi_target(symbol: str) -> str:
    """Registers one of the library's handlers, and returns its name for `jax.ffi.ffi_call`."""
    jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(getattr(_library(), symbol)), platform="cpu")
    return symbol


@functools.cache
def _library() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    try:
        library = ctypes.CDLL(_FOLDER / "libjaxq.so")
    except OSError as error:
        reason = f"the CPU kernels are not built: {error}"
    else:
        library.jaxq_limit_threads(threads.thread_count())
        return library
    warnings.warn(
        f"jaxq is on the slow XLA path, because {reason}. Install it with pip or uv, which compiles them.",
        RuntimeWarning,
        stacklevel=1,
    )
    return reason
