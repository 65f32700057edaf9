"""What there is to check: a model's own calls, and for `jaxq doctor` every registered type on every back end.

An operation's package has a module `example`, with `example(rng, **arguments)` for the arguments that it
records, `cases(dtype)`, and perhaps `tolerance(**arguments)`. The matmuls' examples are here, since they need
random weights.
"""

import dataclasses
import importlib.util
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jaxq.kernels.backends import dispatch, native
from jaxq.kernels.backends.dispatch import KernelCall
from jaxq.kernels.fused_attention.step import AttentionStep
from jaxq.kernels.fused_matmul import fused_matmuls
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.grouped_matmul import grouped_matmul
from jaxq.kernels.matmul import Activations, quantized_matmuls
from jaxq.kernels.norm import Norm
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.random_weights import random_packed
from jaxq.runtime.self_check.checks import TOLERANCE, Check, Run

_PACKAGES = {
    "matmul": "jaxq.kernels.matmul",
    "fused_matmul": "jaxq.kernels.fused_matmul",
    "grouped_matmul": "jaxq.kernels.grouped_matmul",
    "attention": "jaxq.kernels.attention",
    "paged_attention": "jaxq.kernels.paged_attention",
    "fused_attention": "jaxq.kernels.fused_attention",
    "delta_rule": "jaxq.kernels.delta_rule",
    "int8_matmul": "jaxq.kernels.int8_matmul",
}

_SHAPE = (389, 1024)
_DECODE_AND_PREFILL = (1, 128)
# These also take the forms that round `x` to 8 bits, or keep all of it.
_OTHER_ACTIVATIONS: dict[str, tuple[Activations, ...]] = {
    "q1_0": ("float", "int8"),
    "int8": ("float", "int8"),
    "fp8": ("fp8",),
}
_FUSED_TYPES = ("q1_0", "q4_k")
_EXPERT_TYPES = ("q4_k", "mxfp4")


def of_calls(calls: Iterable[KernelCall]) -> Iterator[Check]:
    for call in calls:
        # Dense experts have no kernel, and are too large to make up.
        if call.operation != "grouped_matmul" or isinstance(call.arguments["weight"], PackedWeight):
            shapes = (f"{name} {_shape(value)}" for name, value in call.arguments.items() if _shape(value))
            yield _check(call.operation, ", ".join(shapes), call.arguments)


def of_weight(
    name: str, weights: Sequence[PackedWeight], tokens: int, dtype: Any, activations: Activations | None
) -> Check:
    x, stored = ShapeDtypeStruct((tokens, weights[0].shape[1]), dtype), [w.untransformed() for w in weights]
    case = f"{name}, {tokens} tokens, activations {activations or 'open'}"
    return _check("matmul", case, {"x": x, "weights": stored, "activations": activations})


def of_operation(operation: str, dtype: Any) -> Iterator[Check]:
    own = {"matmul": _matmul_checks, "fused_matmul": _fused_checks, "grouped_matmul": _grouped_checks}
    if operation in own:
        return own[operation](dtype)
    return (_check(operation, case, arguments) for case, arguments in _examples(operation).cases(dtype))


def survey(only: Sequence[str] | None) -> Iterator[Any]:
    """Yields a description of the device, and then its checks whose names contain any of `only`.

    An empty `only` selects all, and None selects none.
    """
    device = jax.local_devices()[0]
    description = {"jax": jax.__version__, "device": device.device_kind, "platform": device.platform}
    if device.platform == "cpu":
        description["cpu_kernel"] = native.why_unsupported() or native.instruction_sets()[-1]
    if not dispatch.kernels_are_on():
        description["JAXQ_KERNELS"] = "off"
    yield description
    for check in () if only is None else _all_checks(LoadOptions().compute_dtype):
        if not only or any(
            text.strip().lower() in f"{check.operation} {check.case}".lower() for text in only
        ):
            yield check


def _all_checks(dtype: Any) -> Iterator[Check]:
    for operation, package in _PACKAGES.items():
        # Where a chip has several back ends, each is reached by passing over those before it.
        backends = [backend.name for backend in importlib.import_module(package).OPERATION.on_target()]
        for count in range(max(len(backends), 1)):
            for check in of_operation(operation, dtype):
                yield dataclasses.replace(check, without=frozenset(backends[:count]))


def _examples(operation: str) -> Any:
    return importlib.import_module(f"{_PACKAGES[operation]}.example")


def _grouped_checks(dtype: Any) -> Iterator[Check]:
    for name in _EXPERT_TYPES:
        for tokens in _DECODE_AND_PREFILL:
            arguments = {
                "x": ShapeDtypeStruct((tokens, 1, _SHAPE[1]), dtype),
                "weight": WEIGHT_TYPES[name].describe((8 * 160, _SHAPE[1])),
                "chosen": ShapeDtypeStruct((tokens, 2), jnp.int32),
                "experts": 8,
                "activations": None,
            }
            yield _check("grouped_matmul", f"{name} experts, {tokens} tokens", arguments)


def _matmul_checks(dtype: Any) -> Iterator[Check]:
    for name, kind in WEIGHT_TYPES.items():
        for activations in (None, *_OTHER_ACTIVATIONS.get(name, ())):
            for tokens in _DECODE_AND_PREFILL:
                # Decoding gives several weights to one launch.
                shapes = [_SHAPE, (64, _SHAPE[1])] if tokens == 1 else [_SHAPE]
                yield of_weight(name, list(map(kind.describe, shapes)), tokens, dtype, activations)


def _fused_checks(dtype: Any) -> Iterator[Check]:
    rows, columns = 384, _SHAPE[1]
    gain: Any = ShapeDtypeStruct((columns,), dtype)
    bias: Any = ShapeDtypeStruct((rows,), dtype)
    for name, tokens in itertools.product(_FUSED_TYPES, _DECODE_AND_PREFILL):
        x, weight = ShapeDtypeStruct((tokens, columns), dtype), WEIGHT_TYPES[name].describe((rows, columns))
        residual: Any = ShapeDtypeStruct((tokens, rows), dtype)
        fusions = {
            "norm and bias": Fusion((bias, None), Norm(gain, 1e-6)),
            "norm and gate": Fusion((None, None), Norm(gain, 1e-6), "silu"),
            "residual": Fusion((residual,)),
        }
        for label, fusion in fusions.items():
            arguments = {
                "x": x,
                "weights": [weight] * len(fusion.addends),
                "fusion": fusion,
                "activations": None,
            }
            yield _check("fused_matmul", f"{name}, {label}, {tokens} tokens", arguments)


def _check(operation: str, case: str, arguments: dict[str, Any]) -> Check:
    own: dict[str, Callable[..., Run]] = {
        "matmul": _matmul_example,
        "fused_matmul": _fused_example,
        "grouped_matmul": _grouped_example,
    }
    if operation in own:
        return Check(operation, case, own[operation], arguments)
    module = _examples(operation)
    tolerance = module.tolerance(**arguments) if hasattr(module, "tolerance") else TOLERANCE
    return Check(operation, case, module.example, arguments, tolerance)


def _matmul_example(
    rng: np.random.Generator, x: Any, weights: list[PackedWeight], activations: Activations | None
) -> Run:
    multiply = partial(quantized_matmuls, _normal(rng, x), [_random_weight(rng, each) for each in weights])
    return lambda implementation: jnp.concatenate(multiply(activations, implementation), axis=1)


def _fused_example(
    rng: np.random.Generator,
    x: Any,
    weights: list[PackedWeight],
    fusion: Fusion,
    activations: Activations | None,
) -> Run:
    # An input of unit size would hide a norm that does nothing.
    inputs = _normal(rng, x) * x.dtype.type(3 if fusion.norm else 1)
    operands = [_random_weight(rng, each) for each in weights], jax.tree.map(partial(_normal, rng), fusion)
    multiply = partial(fused_matmuls, inputs, *operands, activations)
    return lambda implementation: jnp.concatenate(multiply(implementation), axis=1)


def _grouped_example(
    rng: np.random.Generator, x: Any, weight: Any, chosen: Any, experts: int, activations: Activations | None
) -> Run:
    # As in a real step, some experts are crowded, and some tokens are padding.
    choices = (rng.random(chosen.shape) ** 2 * experts).astype(np.int32)
    choices[1::7] = -1
    return partial(
        grouped_matmul, _normal(rng, x), _random_weight(rng, weight), choices, experts, activations
    )


def _random_weight(rng: np.random.Generator, like: PackedWeight) -> PackedWeight:
    spec = jax.eval_shape(PackedWeight.neutral, like)
    # The codebooks come from a package that a bare machine lacks.
    return random_packed(
        int(rng.integers(2**31)), spec if importlib.util.find_spec("gguf") else spec.not_compact()
    )


def _normal(rng: np.random.Generator, like: Any) -> Any:
    return rng.standard_normal(like.shape, np.float32).astype(like.dtype)


def _shape(value: Any) -> Any:
    if isinstance(value, AttentionStep):
        return _shape(value.q)
    return [_shape(each) for each in value] if isinstance(value, list) else list(getattr(value, "shape", ()))
