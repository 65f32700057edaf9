"""Loading on an accelerator first compares the kernels that the model will run with their references.

Compilers and interpreters cannot show how a chip behaves. A kernel that is wrong, aborts or hangs is turned
off for that variant, such as one type of weight, on all hosts. The next back end in its list is then checked.
"""

import dataclasses
import json
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax

from jaxq import progress
from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.checkpoint import StoredTensor
from jaxq.kernels.backends import dispatch
from jaxq.kernels.backends.dispatch import Kernel
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.runtime import memory
from jaxq.runtime.distributed import hosts
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.self_check import cases, checks, verdicts
from jaxq.runtime.self_check.checks import Check, Verdict
from jaxq.runtime.self_check.isolation import Outcome, in_one_line, isolated

_FEW_AND_MANY_TOKENS = (1, 512)
# Where a fused kernel is turned off, its check goes on to the kernels of this operation.
_UNFUSED = {"fused_matmul": "matmul", "fused_attention": "paged_attention"}


def check_step_kernels(trace: Callable[[], object]) -> None:
    """Checks each distinct call of a kernel in what `trace` traces, at its very shapes."""
    if _is_wanted():
        check_kernels(list(cases.of_calls(dispatch.calls_of(trace))))


def check_model_kernels(tensors: Mapping[str, StoredTensor], options: LoadOptions) -> None:
    """For a model whose shapes each request sets: checks each of its weights' shapes, and attention."""
    if not _is_wanted():
        return
    dtype = options.compute_dtype
    packed = [tensor.spec for tensor in tensors.values() if isinstance(tensor.spec, PackedWeight)]
    matmuls = [
        cases.of_weight(f"weight {list(weight.shape)}", [weight], tokens, dtype, options.activations)
        for weight in {jax.tree.structure(spec): spec for spec in packed}.values()
        for tokens in _FEW_AND_MANY_TOKENS
    ]
    precisions = ("float", options.attention)
    attentions = cases.of_operation("attention", dtype)
    check_kernels([*matmuls, *(check for check in attentions if check.arguments["precision"] in precisions)])


def check_kernels(pending: Sequence[Check]) -> None:
    """Turns off each kernel that fails one of these checks on any host."""
    while True:
        pending = [dataclasses.replace(check, without=_off_for(check)) for check in pending]
        found = _together(lambda: _verdicts(pending))  # noqa: B023 (called at once)
        if unknown := [verdict for verdict in found if verdict.result == "unknown"]:
            _warn(f"{len(unknown)} of the kernels' checks could not be run", unknown[0])
        failed = {
            kernel: verdict for verdict in found if verdict.result == "failed" for kernel in verdict.kernels
        }
        for (backend, variant), verdict in failed.items():
            kept = "The verdict is kept until `jaxq cache --clear`. "
            _warn(
                f"THE KERNEL {backend} FAILED ITS CHECK for {variant}, and a slower one takes its place",
                verdict,
                kept,
            )
        if not (turned_off := _on_any_host(failed) - dispatch.without_kernels.value):
            return
        dispatch.without_kernels.set_global(dispatch.without_kernels.value | turned_off)
        pending = [verdict.check for verdict in found if turned_off.intersection(verdict.kernels)]


def _is_wanted() -> bool:
    try:
        are_on = dispatch.kernels_are_on()
    except ValueError as error:
        raise JaxqError(str(error)) from None
    if jax.process_count() > 1:
        hosts.require_agreement({"JAXQ_KERNELS": "on" if are_on else "off"})
    return are_on and dispatch.target_device_kind() != "cpu"


def _off_for(check: Check) -> frozenset[str | Kernel]:
    """Only the disabled kernels of this check's operation, so that others leave its cache key alone."""
    names = (
        (entry, entry if isinstance(entry, str) else entry[0]) for entry in dispatch.without_kernels.value
    )
    operations = check.operation, _UNFUSED.get(check.operation)
    return frozenset(entry for entry, name in names if name.partition(".")[0] in operations)


def _verdicts(pending: Sequence[Check]) -> list[Verdict]:
    cached = [verdicts.read(check) for check in pending]
    found = [verdict for verdict in cached if verdict]
    if missing := [check for check, verdict in zip(pending, cached, strict=True) if verdict is None]:
        with progress.task("Checking the kernels, once for this model and chip", len(missing)) as advance:
            for verdict in _run(missing):
                verdicts.write(verdict)
                found.append(verdict)
                advance(1)
    return found


def _run(missing: Sequence[Check]) -> Iterator[Verdict]:
    device, environment = jax.local_devices()[0], checks.child_environment()
    if device.platform == "gpu":
        environment["CUDA_VISIBLE_DEVICES"] = _card_name(device.local_hardware_id)
    # No second process can open this one's TPU, nor a GPU in exclusive mode.
    if device.platform != "tpu":
        [probe] = isolated(device_kind, [None], checks.SECONDS, environment)
        if probe.yielded == [device.device_kind]:
            return checks.run_isolated(missing, device.platform, environment, memory.outside_the_pool(device))
    return map(_run_here, missing)


def _card_name(ordinal: int) -> str:
    """The card's entry for `CUDA_VISIBLE_DEVICES`. Its ordinal counts only the cards that are visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[ordinal].strip() if visible else str(ordinal)


def device_kind(_: None) -> Iterator[str]:
    yield jax.local_devices()[0].device_kind


def _run_here(check: Check) -> Verdict:
    """Runs a check in this process. It leaves a note, by which later starts detect an abort or a hang."""
    outcome = Outcome(check)

    @hosts.compiling_alike()
    def work() -> None:
        try:
            for value in checks.run(check):
                if not outcome.yielded:
                    verdicts.note_start(check, value)
                outcome.yielded.append(value)
        except Exception as error:  # A compiler or a driver may fail in any way.
            outcome.ending, outcome.detail = "raised", in_one_line(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        thread.join(2 * checks.SECONDS)
    finally:
        verdicts.note_end(check)
    if thread.is_alive():
        outcome.ending, outcome.detail = "hung", f"no answer in {2 * checks.SECONDS:g} s"
        verdicts.write(checks.judge(outcome))
        raise JaxqError(
            f"the check of {check.operation} ({check.case}) hangs, and holds the device: start again, which "
            "turns that kernel off, or set JAXQ_KERNELS=off"
        )
    return checks.judge(outcome)


def _together(work: Callable[[], list[Verdict]]) -> list[Verdict]:
    return hosts.on_all_hosts(work) if jax.process_count() > 1 else work()


def _on_any_host(kernels: Iterable[Kernel]) -> frozenset[Kernel]:
    if jax.process_count() == 1:
        return frozenset(kernels)
    messages = hosts.from_each_host(json.dumps(list(kernels)).encode())
    return frozenset((backend, variant) for message in messages for backend, variant in json.loads(message))


def _warn(headline: str, verdict: Verdict, more: str = "") -> None:
    message = f"{headline} ({verdict.check.case}: {verdict.detail}). {more}"
    warnings.warn(f"{message}Please report what `jaxq doctor` prints.", JaxqWarning, stacklevel=4)
