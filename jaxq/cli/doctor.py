"""`jaxq doctor`."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
import typer

from jaxq.cli.flags import Json
from jaxq.kernels import dispatch, native
from jaxq.kernels.attention import Precision
from jaxq.kernels.matmul import Activations
from jaxq.kernels.packed import Code, PackedWeight
from jaxq.runtime import self_check
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.random_weights import random_packed
from jaxq.runtime.self_check import DECODE_AND_PREFILL, Check
from jaxq.sources import keep_compilations

_SHAPE = (389, 1024)
_ALL_ACTIVATIONS: tuple[Activations | None, ...] = (None, "float", "int8")

# A name, the code, the group size, and whether scales have two levels.
_WEIGHTS = [
    ("1bit", Code("sign", 1), 128, False),
    ("int8", Code("centered", 8), _SHAPE[1], False),
    *((f"{bits}-bit affine", Code("unsigned", bits), 64, False) for bits in (1, 2, 3, 4, 5, 6, 8)),
    *((f"Q{bits}_0", Code("centered", bits), 32, False) for bits in (4, 5, 8)),
    ("Q2_K", Code("unsigned", 2), 16, True),
    ("Q4_K", Code("unsigned", 4), 32, True),
    ("Q6_K", Code("centered", 6), 16, True),
]


def doctor(as_json: Json = False) -> None:
    """Run every kernel against its reference on this device. Exits with 1 if any is wrong."""
    keep_compilations()
    report: dict[str, Any] = {"jax": jax.__version__, "device": dispatch.target_device_kind()}
    if report["device"] == "cpu":
        report["cpu_kernel"] = native.why_unsupported() or native.instruction_sets()[-1]
    if not as_json:
        print(", ".join(f"{name}: {value}" for name, value in report.items()))
    results = []
    for check in _checks():
        passed, detail = (True, "no kernel here") if check.implementation == "xla" else check.verdict()
        names = {"operation": check.operation, "case": check.case, "implementation": check.implementation}
        results.append(names | {"ok": passed, "detail": detail})
        if not as_json:
            mark = "-" if check.implementation == "xla" else "ok" if passed else "FAILED"
            print(f"{mark:6} {check.implementation} {check.operation} ({check.case}): {detail}", flush=True)
    healthy = all(result["ok"] for result in results)
    if as_json:
        print(json.dumps(report | {"ok": healthy, "checks": results}))
    if not healthy:
        raise typer.Exit(1)


def _checks() -> Iterator[Check]:
    dtype = LoadOptions().compute_dtype
    for name, code, group_size, two_levels in _WEIGHTS:
        spec = PackedWeight.described(_SHAPE, code, group_size, jnp.float16, two_levels=two_levels)
        for activations in _ALL_ACTIVATIONS if name in ("1bit", "int8") else _ALL_ACTIVATIONS[:1]:
            for tokens in DECODE_AND_PREFILL:
                yield self_check.matmul_check(
                    name, partial(random_packed, 0, spec), spec, tokens, dtype, activations
                )
    for precision in get_args(Precision):
        yield self_check.attention_check(precision, dtype)
    for cache_dtype in (jnp.bfloat16, jnp.int8):
        for tokens in DECODE_AND_PREFILL:
            yield self_check.paged_check("float", dtype, cache_dtype, tokens)
    yield self_check.int8_matmul_check()
