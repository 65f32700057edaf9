"""Chooses an operation's back end: the first in its list that the chip has and that accepts the call."""

import dataclasses
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import jax

from jaxq.kernels.backends import chips
from jaxq.kernels.backends.chips import Chip, Feature

Implementation = Literal["xla", "tpu", "gpu", "cpu"]
# A back end's name and one of its variants.
Kernel = tuple[str, str]

# JAX user contexts are part of jit's cache key, so a change of either takes effect in traced functions.

# `with assume_device("a100"):` makes choices as on that chip of `configs/chips.toml`, for the interpreters.
# An implementation's name stands for a chip that has it.
assume_device = jax.make_user_context(None)
_STAND_INS = {"gpu": "h100", "tpu": "v5e"}

# `with without_kernels(frozenset({"matmul"})):` keeps automatic choices off some kernels. An entry is an
# operation's name, a back end's, or a `Kernel`.
without_kernels = jax.make_user_context(frozenset())

_SWITCH = {"on": True, "1": True, "true": True, "off": False, "0": False, "false": False}


@dataclass(frozen=True)
class Backend:
    """A module in an operation's package, and what it `needs` of the chip. It can be static under `jit`."""

    file: str
    needs: Feature | None
    operation: str = ""
    package: str = ""

    @property
    def name(self) -> str:
        return f"{self.operation}.{self.file}"

    @property
    def implementation(self) -> Implementation:
        """Its public name, which several back ends may share."""
        if self.needs is None:
            return "xla"
        return self.needs if self.needs in ("cpu", "tpu") else "gpu"

    @property
    def module(self) -> Any:
        """Imported late, since Pallas takes long to import."""
        return importlib.import_module(f"{self.package}.{self.file}")


class Operation:
    """An operation's back ends, best first. The package's `reference` comes last, and takes every call."""

    def __init__(self, name: str, package: str, backends: Sequence[Backend]) -> None:
        self.name = name
        self.backends = [dataclasses.replace(each, operation=name, package=package) for each in backends]
        self.reference = Backend("reference", None, name, package)

    def choose(
        self,
        requested: Implementation | None,
        why_unsupported: Callable[[Backend], str | None] = lambda backend: None,
        variant: str = "",
    ) -> Backend:
        """The back end for one call. A `requested` implementation is never replaced: its refusal is raised.

        `why_unsupported` says why a back end cannot take the call, or None if it can. `variant` names the
        code that a kernel generates for it, such as the weight's type: a failed self-check turns off no more.
        """
        if requested is not None:
            return self._requested(requested, why_unsupported, variant)
        allowed = (each for each in self.on_target() if kernels_are_on() and not _is_off(each, variant))
        chosen = next((each for each in allowed if why_unsupported(each) is None), self.reference)
        if (record := _record.get()) is not None:
            record.choices.setdefault(self.name, set()).add(chosen.implementation)
            if chosen.implementation != "xla":
                record.kernels.add((chosen.name, variant))
        return chosen

    def record_call(self, **arguments: Any) -> None:
        """Notes one device's arguments, so that the self-check can run the kernel at these very shapes."""
        if (record := _record.get()) is not None:
            call = KernelCall(self.name, jax.tree.map(_described, arguments))
            if call not in record.calls:
                record.calls.append(call)

    def on_target(self) -> list[Backend]:
        """The back ends that the target chip has."""
        chip = target_chip()
        return [each for each in self.backends if each.needs is None or chip.has(each.needs)]

    def _requested(
        self, requested: Implementation, why_unsupported: Callable[[Backend], str | None], variant: str
    ) -> Backend:
        if requested not in get_args(Implementation):
            raise ValueError(f"unknown implementation {requested!r}: choose from {get_args(Implementation)}")
        # On another platform the caller is laying weights out for the kernel, or interpreting it.
        chip = target_chip()
        backends = self.on_target() if chip.platform == requested else self.backends
        candidates = [each for each in (*backends, self.reference) if each.implementation == requested]
        reason = f"it has no such kernel for {chip.kind}"
        for each in sorted(candidates, key=lambda each: each != self.reference and _is_off(each, variant)):
            if each == self.reference or (refusal := why_unsupported(each)) is None:
                return each
            reason = refusal
        raise NotImplementedError(f"{self.name} cannot run with implementation={requested!r}: {reason}")


@dataclass(frozen=True)
class KernelCall:
    """An operation's arguments, with descriptions in place of arrays."""

    operation: str
    arguments: dict[str, Any]


@dataclass
class Record:
    """The implementations and the kernels that operations chose by themselves, and the distinct calls."""

    choices: dict[str, set[str]] = field(default_factory=dict)
    kernels: set[Kernel] = field(default_factory=set)
    calls: list[KernelCall] = field(default_factory=list)


_record: ContextVar[Record | None] = ContextVar("record", default=None)


@contextmanager
def _recording() -> Iterator[Record]:
    token = _record.set(record := Record())
    try:
        yield record
    finally:
        _record.reset(token)


@contextmanager
def unrecorded() -> Iterator[None]:
    """For asking which kernel an operation would take, without taking it."""
    with _recording():
        yield


@contextmanager
def recording() -> Iterator[dict[str, set[str]]]:
    """The automatic choices that traces make meanwhile, by operation."""
    with _recording() as record:
        yield record.choices


def calls_of(trace: Callable[[], object]) -> list[KernelCall]:
    """The distinct calls of operations in what `trace` traces."""
    with _recording() as record:
        trace()
    return record.calls


def kernels_of(function: Callable[[], object]) -> tuple[Kernel, ...]:
    """The kernels that `function` would choose. It is traced, and not run."""
    with _recording() as record:
        jax.eval_shape(lambda: function())  # A new function, so that no earlier trace is reused.
    return tuple(sorted(record.kernels))


def kernels_are_on() -> bool:
    """`JAXQ_KERNELS=off` keeps every automatic choice on XLA."""
    setting = os.environ.get("JAXQ_KERNELS", "").strip().lower() or "on"
    if setting not in _SWITCH:
        raise ValueError(f"JAXQ_KERNELS is {setting!r}: set it to on or off")
    return _SWITCH[setting]


def target_device_kind() -> str:
    """The device that the current trace is for, which need not be present."""
    return _target_device().device_kind


def target_chip() -> Chip:
    """The chip whose kernels the current trace takes."""
    if assumed := assume_device.value:
        name = _STAND_INS.get(assumed, assumed)
        return chips.named(name) if name in chips.table() else Chip(assumed, assumed)
    return chips.of_device(_target_device())


def _target_device() -> Any:
    if device := jax.sharding.get_abstract_mesh().abstract_device:
        return device
    default = jax.config.jax_default_device
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def _is_off(backend: Backend, variant: str) -> bool:
    return not without_kernels.value.isdisjoint({backend.operation, backend.name, (backend.name, variant)})


def _described(leaf: Any) -> Any:
    is_array = hasattr(leaf, "shape") and not isinstance(leaf, type)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_array else leaf
