"""The self-check's verdicts, kept between starts. Like the compilation cache, they are only ever a help."""

import contextlib
import hashlib
import json
import os
import socket
from functools import cache
from pathlib import Path

import jax

from jaxq import kernels
from jaxq.kernels.dispatch import Kernel
from jaxq.runtime.checks import Check, Verdict


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxq" / "verdicts"


def read(check: Check) -> Verdict | None:
    for path in (_path(check), _note_path(check)):
        with contextlib.suppress(OSError, ValueError, TypeError):
            result, names, detail = json.loads(path.read_bytes())
            return Verdict(check, result, tuple((backend, variant) for backend, variant in names), detail)
    return None


def write(verdict: Verdict) -> None:
    if verdict.result != "unknown":
        _write(_path(verdict.check), verdict)


def note_start(check: Check, running: tuple[Kernel, ...]) -> None:
    """Until `note_end`, a later start on this device takes these kernels to have failed."""
    _write(_note_path(check), Verdict(check, "failed", running, "an earlier process ended while it ran"))


def note_end(check: Check) -> None:
    with contextlib.suppress(OSError):
        _note_path(check).unlink()


def _write(path: Path, verdict: Verdict) -> None:
    # A file that is cut short is no JSON, and reads as none.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([verdict.result, verdict.kernels, verdict.detail]), encoding="utf-8")


def _path(check: Check) -> Path:
    call = (check.operation, check.arguments, check.tolerance, sorted(map(str, check.without)))
    return folder() / f"{hashlib.sha256(repr((_setting(), call)).encode()).hexdigest()[:32]}.json"


def _note_path(check: Check) -> Path:
    """Hosts may share the folder, and must not take each other's running checks for crashes."""
    return _path(check).with_suffix(f".{socket.gethostname()}.{jax.local_devices()[0].id}.running")


@cache
def _setting() -> tuple[str, ...]:
    """All else that a verdict depends on: the chip, its compiler and the kernels' source."""
    device, source = jax.local_devices()[0], hashlib.sha256()
    for file in sorted(Path(kernels.__file__).parent.rglob("*.py")):
        source.update(file.read_bytes())
    return device.device_kind, device.client.platform_version, jax.__version__, source.hexdigest()
