"""Kernels against their references, on the device that is here.

Compilers and interpreters cannot show how a chip behaves, so `doctor` runs these checks, and loading on an
accelerator runs those of the kernels that it chose.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq import progress
from jaxq.errors import JaxqWarning
from jaxq.formats.checkpoint import StoredTensor
from jaxq.kernels import dispatch
from jaxq.kernels.attention import Precision, attention, attention_implementation
from jaxq.kernels.attention.paged import (
    PAGE_SIZE,
    PagedCache,
    Sequences,
    paged_attention,
    paged_implementation,
)
from jaxq.kernels.dispatch import Implementation
from jaxq.kernels.int8_matmul import int8_matmul, int8_matmul_implementation
from jaxq.kernels.matmul import Activations, matmul_implementation, quantized_matmuls
from jaxq.kernels.packed import PackedWeight
from jaxq.runtime.options import LoadOptions

# Relative L2 errors. A kernel and its reference round at different places; a wrong kernel is off by about 1.
_TOLERANCE = 0.02
_FP8_TOLERANCE = 0.08
DECODE_AND_PREFILL = (1, 128)
_SECOND_WEIGHT_ROWS = 4096


@dataclass(frozen=True)
class Check:
    """`run` computes the case with the implementation that it is given."""

    operation: str
    case: str
    implementation: Implementation
    run: Callable[[Implementation], jax.Array]
    tolerance: float = _TOLERANCE

    def verdict(self) -> tuple[bool, str]:
        """Whether the kernel agrees with the reference, and the error or the failure in words."""
        try:
            got, want = (np.asarray(self.run(name), np.float64) for name in (self.implementation, "xla"))
        except Exception as error:  # A compiler or a driver may fail in any way.
            return False, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        distance = np.linalg.norm(got - want) / (np.linalg.norm(want) or 1)
        return bool(distance <= self.tolerance), f"relative error {distance:.1e}"


def matmul_check(
    name: str,
    weight: Callable[[], Any],
    spec: PackedWeight,
    tokens: int,
    dtype: Any,
    activations: Activations | None,
) -> Check:
    chosen = matmul_implementation(spec, activations)

    def run(implementation: Implementation) -> jax.Array:
        x, weights = _normal(0, (tokens, spec.shape[1]), dtype), [weight()]
        if chosen == "gpu" and tokens == 1:  # There, decoding gives several weights to one launch.
            last_rows = np.arange(spec.shape[0])[: -_SECOND_WEIGHT_ROWS - 1 : -1]
            weights.append(weights[0].take(last_rows))
        return jnp.concatenate(quantized_matmuls(x, weights, activations, implementation), axis=1)

    case = f"{name}, {tokens} tokens, activations {activations or 'open'}"
    return Check("matmul", case, chosen, run)


def attention_check(precision: Precision, dtype: Any, head_dim: int = 128) -> Check:
    q, k, v = (_normal(i, (1, 300, heads, head_dim), dtype) for i, heads in enumerate((4, 2, 2)))
    chosen = attention_implementation(q, k, precision=precision)

    def run(implementation: Implementation) -> jax.Array:
        return attention(q, k, v, precision=precision, is_causal=True, implementation=implementation)

    return Check("attention", precision, chosen, run, _FP8_TOLERANCE if precision == "fp8" else _TOLERANCE)


def paged_check(
    precision: Precision, dtype: Any, cache_dtype: Any, tokens: int, heads: tuple[int, int, int] = (8, 2, 128)
) -> Check:
    """`heads` is the number of query heads, of KV heads, and their size."""
    query_heads, kv_heads, head_dim = heads
    pages, lengths = 8, np.array([8 * PAGE_SIZE - 3, 5 * PAGE_SIZE + 1], np.int32)
    table = np.random.default_rng(0).permutation(2 * pages).astype(np.int32).reshape(2, pages)
    k, v = (_normal(i, (1, int(lengths.sum()), kv_heads, head_dim), dtype) for i in (1, 2))
    q = _normal(0, (1, 2 * tokens, query_heads, head_dim), dtype)
    empty = partial(PagedCache.empty, 2 * pages, PAGE_SIZE, kv_heads, head_dim, cache_dtype)

    @partial(jax.jit, static_argnums=0)
    def run(implementation: Implementation, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        pages, ends = jnp.asarray(table), jnp.asarray(lengths)
        cache = empty().write(k, v, Sequences(pages, 0 * ends, ends))
        last = Sequences(pages, ends - tokens, 0 * ends + tokens, decoding=tokens == 1)
        return paged_attention(q, cache, last, precision, implementation)

    case = f"{precision}, {jnp.dtype(cache_dtype).name} cache, {tokens} tokens"
    chosen = paged_implementation(q, jax.eval_shape(empty), precision)
    return Check("paged_attention", case, chosen, partial(run, q=q, k=k, v=v))


def int8_matmul_check() -> Check:
    x, weight = (
        (_normal(i, shape, jnp.float32) * 30).astype(np.int8)
        for i, shape in enumerate([(70, 300), (300, 200)])
    )
    run = partial(int8_matmul, jnp.asarray(x), jnp.int8(3), jnp.asarray(weight), jnp.int8(-2))
    return Check("int8_matmul", "exact", int8_matmul_implementation(), run, tolerance=0)


def vet_kernels(
    tensors: Mapping[str, StoredTensor], options: LoadOptions, heads: tuple[int, int, int] | None = None
) -> None:
    """On an accelerator, turns off each operation whose kernel fails. `heads` are those of a KV cache."""
    if dispatch.target_device_kind() != "cpu":
        with progress.task("Checking the kernels"):
            turn_off_failures(_checks_for(tensors, options, heads))


def turn_off_failures(checks: Iterable[Check]) -> None:
    for check in checks:
        if check.implementation == "xla":
            continue
        passed, detail = check.verdict()
        if not passed:
            dispatch.without_kernels.set_global(dispatch.without_kernels.value | {check.operation})
            warnings.warn(
                f"THE {check.implementation.upper()} KERNEL FOR {check.operation} FAILED ITS CHECK "
                f"({check.case}: {detail}). The slower XLA reference takes its place. "
                "Please report what `jaxq doctor` prints.",
                JaxqWarning,
                stacklevel=2,
            )


def _checks_for(
    tensors: Mapping[str, StoredTensor], options: LoadOptions, heads: tuple[int, int, int] | None
) -> Iterator[Check]:
    dtype = options.compute_dtype
    for name, tensor in {jax.tree.structure(t.spec): (name, t) for name, t in tensors.items()}.values():
        if isinstance(tensor.spec, PackedWeight):
            for tokens in DECODE_AND_PREFILL:
                yield matmul_check(name, tensor.read, tensor.spec, tokens, dtype, options.activations)
    yield attention_check(options.attention, dtype, heads[2] if heads else 128)
    if heads:
        for tokens in DECODE_AND_PREFILL:
            yield paged_check(options.attention, dtype, options.cache_dtype, tokens, heads)


def _normal(seed: int, shape: tuple[int, ...], dtype: Any) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)
