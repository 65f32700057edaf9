"""Statistics of a layer's inputs: GPTQ's Hessian, a correction for earlier errors, and AWQ-like scales."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels.backends import dispatch

# Added to the Hessian as a share of its own diagonal, since a few inputs may dwarf the mean.
DAMPING = 0.03
# The gradients at drawn tokens are far noisier than the inputs.
FISHER_DAMPING = 0.4
# The damping of the regression that corrects the errors of earlier layers.
_RIDGE = 0.1
# `balance` takes the root of a ratio of norms, which is this power of a ratio of sums of squares.
_BALANCE_EXPONENT = 0.25

# A token counts for at most this many typical ones. Attention sinks are thousands of times larger.
_HEAVIEST_TOKEN = 16


class Seen(NamedTuple):
    """A layer's inputs `[..., in]`, and the stream `[..., out]` to which its output is added, if known."""

    inputs: jax.Array
    stream: jax.Array | None


class Moments(NamedTuple):
    """Sums over tokens of `x xᵀ` and `miss xᵀ`.

    `x` is the input in the quantized model, and `miss` is what would bring that model back to the original:
    added to the layer's output if its stream is known, and else, which costs less, to `x`.
    """

    hessian: jax.Array
    drift: jax.Array

    @classmethod
    def none(cls, seen: Seen) -> "Moments":
        width = seen.inputs.shape[-1]
        missed = width if seen.stream is None else seen.stream.shape[-1]
        return cls(jnp.zeros((width, width)), jnp.zeros((missed, width)))


def moments(weight: jax.Array, original: Seen, quantized: Seen) -> Moments:
    original, quantized = jax.tree.map(
        lambda x: x.reshape(-1, x.shape[-1]).astype(jnp.float32), (original, quantized)
    )
    excess = jnp.stack([_excess(x) for x in jax.tree.leaves(original)]).max(0)
    weights = jax.lax.rsqrt(excess)[:, None]
    miss = original.inputs - quantized.inputs
    if original.stream is not None and quantized.stream is not None:
        miss = jnp.einsum("ti,oi->to", miss, weight) + original.stream - quantized.stream
    x = quantized.inputs * weights
    return Moments(_sum_of_products(x, x), _sum_of_products(miss * weights, x))


def second_moment(x: jax.Array) -> jax.Array:
    """The sum of `x xᵀ` over the tokens of `x` `[..., width]`."""
    x = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    x *= jax.lax.rsqrt(_excess(x))[:, None]
    return _sum_of_products(x, x)


@jax.jit(static_argnames="has_stream")
def corrected(weight: jax.Array, most: Moments, rest: Moments, has_stream: bool) -> jax.Array:
    """`weight`, moved to undo the errors of earlier layers.

    A regression on few tokens fits their noise. So it is made on `most` of them, and taken only as far as
    it then helps on the `rest`.
    """
    with jax.default_matmul_precision("highest"):
        if not has_stream:
            most, rest = (Moments(hessian, weight @ drift) for hessian, drift in (most, rest))
        move = _regression(most)
        share = jnp.vdot(move, rest.drift) / jnp.vdot(move @ rest.hessian, move)
    return weight + jnp.clip(jnp.nan_to_num(share), 0, 1) * move


@jax.jit(donate_argnums=0)
def joint_hessian(most: jax.Array, rest: jax.Array) -> jax.Array:
    return damped(most + rest, DAMPING)


@jax.jit(static_argnums=3)
def balance(weight: jax.Array, hessian: jax.Array, sources: np.ndarray, count: int) -> jax.Array:
    """Factors by which to divide the source's `count` channels, and multiply the columns that read them.

    A group's step grows with its weights `w` and its loss with its inputs `x`. The product of the two sums
    of squares is least when each column is multiplied by the root of `|x| / |w|`.
    """
    energy, size = (
        jax.ops.segment_sum(values, sources, count) for values in (jnp.diag(hessian), (weight**2).sum(0))
    )
    logs = jnp.nan_to_num(jnp.log(energy / size), posinf=0, neginf=0) * _BALANCE_EXPONENT
    # A fused projection also has channels that these columns do not read.
    is_read = jnp.zeros(count, bool).at[sources].set(True)
    middle = jnp.nanmedian(jnp.where(is_read, logs, jnp.nan))
    return jnp.where(is_read, jnp.exp(jnp.clip(logs - middle, -2, 2)), 1)


@jax.jit
def damped(hessian: jax.Array, share: float) -> jax.Array:
    diagonal = jnp.diag(hessian)
    # The floor is for inputs that were always zero.
    return hessian + jnp.diag(share * diagonal + 1e-3 * jnp.median(diagonal) + 1e-20)


def _regression(sums: Moments) -> jax.Array:
    factor = jax.lax.linalg.cholesky(damped(sums.hessian, _RIDGE), symmetrize_input=False)
    return jax.scipy.linalg.cho_solve((factor, True), sums.drift.T).T


def _sum_of_products(a: jax.Array, b: jax.Array) -> jax.Array:
    """`aᵀ b`. A CPU takes it three times as fast in int8, whose noise is far below the damping."""
    if dispatch.target_chip().platform != "cpu":
        return jnp.matmul(a.T, b, precision="highest")
    largest = min(127, math.isqrt((2**31 - 1) // len(a)))  # The sums must fit.

    def rounded(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        steps = jnp.abs(x).max(0) / largest
        return jnp.round(x / jnp.where(steps == 0, 1, steps)).astype(jnp.int8), steps

    (a, of_a), (b, of_b) = rounded(a), rounded(b)
    # Given `a.T`, XLA would widen both to int32 and take ten times as long.
    sums = jnp.einsum("ta,tb->ab", a, b, precision="default", preferred_element_type=jnp.int32)
    return sums * of_a[:, None] * of_b


def _excess(x: jax.Array) -> jax.Array:
    """What to divide each token's square by, so that none counts for more than `_HEAVIEST_TOKEN` medians."""
    energy = jnp.square(x).sum(-1)
    return jnp.maximum(energy / (_HEAVIEST_TOKEN * jnp.median(energy) + 1e-20), 1)
