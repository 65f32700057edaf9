"""Rotary position embeddings, and the ways in which checkpoints stretch them to longer contexts."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np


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


RopeScaling = Yarn | Llama3 | Divided


def frequencies(head_dim: int, base: float, scaling: RopeScaling | None = None) -> np.ndarray:
    """Radians a position for each pair, `[head_dim / 2]`."""
    unscaled = base ** (-np.arange(0, head_dim, 2) / head_dim)
    return unscaled if scaling is None else unscaled / scaling.divisors(unscaled, base)


def rotation(angles: jax.Array, scaling: RopeScaling | None = None) -> tuple[jax.Array, jax.Array]:
    """The cosines and sines that `rotate_halves` takes. YaRN lengthens them at every position."""
    magnitude = scaling.magnitude if isinstance(scaling, Yarn) else 1.0
    return jnp.cos(angles) * magnitude, jnp.sin(angles) * magnitude


def rotate_halves(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Turns element `i` of `x` `[..., heads, d]` with element `i + d / 2`, by angles `[..., d / 2]`."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
