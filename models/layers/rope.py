"""Rotary position embeddings, and the ways in which checkpoints stretch them to longer contexts."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

# The divisor by which GGUF stops a pair from turning.
STANDSTILL = 1e30


@dataclass(frozen=True)
class Yarn:
    """Slows the pairs that turn fewer than `beta_slow` times in the original context, up to `beta_fast`."""

    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True

    def divisors(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_context / (2 * math.pi * turns), base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = np.clip((np.arange(pairs) - first) / max(last - first, 1e-3), 0, 1)
        return 1 / (1 - slowed + slowed / self.factor)

    @property
    def magnitude(self) -> float:
        return self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))


@dataclass(frozen=True)
class Llama3:
    """Slows the pairs that turn fewer than `low_freq_factor` times, up to `high_freq_factor`."""

    factor: float
    original_context: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def divisors(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        turns = self.original_context * frequencies / (2 * math.pi)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return 1 / (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class Divided:
    """A divisor for each pair: linear scaling, and the form in which GGUF stores Llama 3's."""

    factors: tuple[float, ...]

    def divisors(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        return np.array(self.factors)


@dataclass(frozen=True)
class LongRope:
    """Two sets of divisors. A model takes one for its whole context, so that cached keys stay valid."""

    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_context: int
    attention_factor: float

    def for_context(self, context: int) -> Divided:
        return Divided(self.long_factor if context > self.original_context else self.short_factor)


@dataclass(frozen=True)
class Proportional:
    """Only the fastest `share` of the pairs turn, at the rates that they have in a whole head."""

    share: float

    def divisors(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        pairs = len(frequencies)
        return np.where(np.arange(pairs) < int(self.share * pairs), 1.0, STANDSTILL)


RopeScaling = Yarn | Llama3 | Divided | LongRope | Proportional

# Cosines and sines, `[..., pairs]`.
Rotation = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class Rope:
    """Turns the first `dim` elements of each head."""

    dim: int
    base: float
    scaling: RopeScaling | None = None

    def angles(self, positions: jax.Array, context: int) -> jax.Array:
        """`[..., dim / 2]`, in a model that was loaded for `context` tokens."""
        scaling = self.scaling.for_context(context) if isinstance(self.scaling, LongRope) else self.scaling
        return positions[..., None] * frequencies(self.dim, self.base, scaling)

    def rotation(self, angles: jax.Array) -> Rotation:
        """What `rotate_halves` takes. YaRN and LongRoPE lengthen it at every position."""
        cos, sin = rotation(angles)
        match self.scaling:
            case Yarn(magnitude=magnitude) | LongRope(attention_factor=magnitude):
                return cos * magnitude, sin * magnitude
        return cos, sin


def mrope_angles(angles: jax.Array, sections: tuple[int, ...], interleaved: bool) -> jax.Array:
    """M-RoPE: of `angles` `[3, ..., pairs]` by time, row and column, each pair takes one.

    `sections` says how many pairs each of the three gets: one after another, or else in turns.
    """
    pairs = np.arange(angles.shape[-1])
    if interleaved:
        axes = np.where(pairs // 3 < np.array(sections)[pairs % 3], pairs % 3, 0)
    else:
        axes = np.repeat(np.arange(3), sections)
    return jnp.where(axes == 0, angles[0], jnp.where(axes == 1, angles[1], angles[2]))


def linear_scaling(factor: float, dim: int) -> Divided | None:
    return None if factor == 1 else Divided((factor,) * (dim // 2))


def linear_factor(scaling: RopeScaling | None) -> float | None:
    """The inverse of `linear_scaling`."""
    if isinstance(scaling, Divided) and min(scaling.factors) == max(scaling.factors) != 1:
        return float(scaling.factors[0])
    return None


def frequencies(
    head_dim: int, base: float, scaling: Yarn | Llama3 | Divided | Proportional | None = None
) -> np.ndarray:
    """Radians a position for each pair, `[head_dim / 2]`."""
    unscaled = base ** (-np.arange(0, head_dim, 2) / head_dim)
    return unscaled if scaling is None else unscaled / scaling.divisors(unscaled, base)


def rotation(angles: jax.Array) -> Rotation:
    return jnp.cos(angles), jnp.sin(angles)
