"""Which implementation of an operation runs: the one named, or the best for the target device."""

import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, get_args

import jax

Implementation = Literal["xla", "tpu", "gpu", "cpu"]

# JAX user contexts are part of jit's cache key, so a change of either takes effect in traced functions.

# `with assume_device("tpu"):` makes automatic choices as on that device, for the interpreters.
assume_device = jax.make_user_context(None)

# `with without_kernels(frozenset({"matmul"})):` keeps automatic choices off those operations' kernels.
without_kernels = jax.make_user_context(frozenset())

_record: ContextVar[dict[str, set[str]] | None] = ContextVar("record", default=None)


@contextmanager
def recording() -> Iterator[dict[str, set[str]]]:
    """The automatic choices that traces make meanwhile, by operation."""
    token = _record.set(record := dict[str, set[str]]())
    try:
        yield record
    finally:
        _record.reset(token)


def target_device_kind() -> str:
    """The device that the current trace is for, which need not be present."""
    if device := jax.sharding.get_abstract_mesh().abstract_device:
        return device.device_kind
    default = jax.config.jax_default_device
    return (default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]).device_kind


def target_implementation() -> Implementation:
    """The family of kernels that the target device runs."""
    if assume_device.value:
        return assume_device.value
    kind = target_device_kind()
    if kind == "cpu":
        return "cpu"
    if kind.startswith("TPU"):
        return "tpu"
    # Only Hopper has wgmma, and Mosaic GPU aborts the process on what it cannot compile.
    return "gpu" if re.search(r"\bG?H(20|100|200|800)\b", kind) else "xla"


def choose(
    operation: str, requested: Implementation | None, why_unsupported: Callable[[Implementation], str | None]
) -> Implementation:
    """`requested`, or else the target's kernel, or else `"xla"`.

    `why_unsupported` says why an implementation cannot take the call, or None if it can. A requested
    implementation is never replaced: its why_unsupported is raised.
    """
    if requested is None:
        best = "xla" if operation in without_kernels.value else target_implementation()
        chosen = best if best == "xla" or why_unsupported(best) is None else "xla"
        if (record := _record.get()) is not None:
            record.setdefault(operation, set()).add(chosen)
        return chosen
    if requested not in get_args(Implementation):
        raise ValueError(f"unknown implementation {requested!r}: choose from {get_args(Implementation)}")
    if requested != "xla" and (reason := why_unsupported(requested)):
        raise NotImplementedError(f"{operation} cannot run with implementation={requested!r}: {reason}")
    return requested


def backend(package: str, implementation: Implementation) -> Any:
    """An operation's module for one implementation. Imported late, since Pallas takes long to import."""
    return importlib.import_module(f"{package}.{'reference' if implementation == 'xla' else implementation}")
