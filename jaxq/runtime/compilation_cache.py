"""JAX's persistent compilation cache, made only ever a help.

JAX writes an entry in place and never replaces one. A full disk or a killed process leaves half an entry, on
which every later start would warn and compile again. JAX has no hook for this, so two of its functions are
wrapped.
"""

import contextlib
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from jaxq.runtime import disk_cache

_read_entry = compilation_cache.get_executable_and_time
_write_entry = compilation_cache.put_executable_and_time
_is_passed_over = ContextVar("is_passed_over", default=False)


def keep_compilations() -> None:
    """Turns the cache on, unless the user has set it up or turned it off."""
    if not jax.config.jax_raise_persistent_cache_errors:
        compilation_cache.get_executable_and_time = _read_or_discard
        compilation_cache.put_executable_and_time = _write_or_discard
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(disk_cache.folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # XLA would keep a GPU's tuning results there too, from inside the compiler and so past these guards.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        # JAX decides at its first compilation whether there is a cache.
        compilation_cache.reset_cache()


def compile_afresh(lowered: Any) -> Any:
    """Past every cache: a CPU executable that was read from one lacks the code that serializing needs."""
    token = _is_passed_over.set(True)
    try:
        # This is the default. Naming it sets the result apart from JAX's own copies in memory.
        return lowered.compile({"xla_embed_ir_in_executable": False})
    finally:
        _is_passed_over.reset(token)


def can_compile_afresh() -> bool:
    return compilation_cache.get_executable_and_time is _read_or_discard


def _read_or_discard(cache_key: str, *arguments: Any, **options: Any) -> Any:
    if _is_passed_over.get():
        return None, None
    try:
        return _read_entry(cache_key, *arguments, **options)
    except Exception as error:  # From the disk, the decompressor or XLA.
        _discard(cache_key, error)
        return None, None


def _write_or_discard(cache_key: str, *arguments: Any, **options: Any) -> None:
    if _is_passed_over.get():
        return
    try:
        _write_entry(cache_key, *arguments, **options)
    except OSError as error:
        _discard(cache_key, error)


def _discard(cache_key: str, error: Exception) -> None:
    folder = jax.config.jax_compilation_cache_dir
    with contextlib.suppress(OSError):
        (Path(folder) / f"{cache_key}-cache").unlink()
    if isinstance(error, OSError):
        disk_cache.warn_once(
            f"jaxq: compiled programs cannot be kept in {folder} ({error.strerror}): starts will be slower"
        )
