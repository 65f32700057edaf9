"""What the FLUX.1 and Qwen-Image pipelines share: the schedule, the step and the decoding."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.fields import Fields
from jaxq.image import notices
from jaxq.image.diffusers import parse_config
from jaxq.image.pipeline import Pipeline
from jaxq.image.request import MAX_SIDE, Request, checked_integer, checked_side
from jaxq.image.solvers import State, euler
from jaxq.image.tiles import decode_in_tiles
from jaxq.models.image.joint_attention import Context, Modulations
from jaxq.models.image.token_shares import gathered

PIXELS_PER_LATENT = 8
PIXELS_PER_TOKEN = 16

# A third of the weights only make modulations. They are read once for this many steps, in one shape.
_TIMES_AT_ONCE = 16
_MIN_TILE = 64
_AUTOMATIC_TILES = (1024, 512, 256)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """diffusers' `FlowMatchEulerDiscreteScheduler`: even times, shifted towards noise for larger pictures."""

    shift: float = 1.0
    use_dynamic_shifting: bool = False
    base_shift: float = 0.5
    max_shift: float = 1.15
    base_image_seq_len: int = 256
    max_image_seq_len: int = 4096
    shift_terminal: float = 0.0

    def __post_init__(self) -> None:
        if self.use_dynamic_shifting and self.max_image_seq_len == self.base_image_seq_len:
            raise ValueError("max_image_seq_len should differ from base_image_seq_len")

    @classmethod
    def parse(cls, fields: Fields) -> "Schedule":
        off = (
            "invert_sigmas",
            "stochastic_sampling",
            "use_beta_sigmas",
            "use_exponential_sigmas",
            "use_karras_sigmas",
        )
        return parse_config(
            cls,
            fields,
            _class_name="FlowMatchEulerDiscreteScheduler",
            time_shift_type="exponential",
            num_train_timesteps=1000,
            **dict.fromkeys(off, False),
        )

    def times(self, steps: int, tokens: int) -> np.ndarray:
        """`steps + 1` times from 1 to 0."""
        shift = self.shift
        if self.use_dynamic_shifting:
            growth = (tokens - self.base_image_seq_len) / (self.max_image_seq_len - self.base_image_seq_len)
            shift = math.exp(self.base_shift + (self.max_shift - self.base_shift) * growth)
        even = 1 - np.arange(steps) / steps
        times = shift * even / (1 + (shift - 1) * even)
        if self.shift_terminal and steps > 1:
            times = 1 - (1 - times) * (1 - self.shift_terminal) / (1 - times[-1])
        return np.append(times, 0).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class FlowOptions:
    max_sequence_length: int | None = None
    """The most tokens of a prompt that are read."""

    tile: int | None = None
    """The side, in pixels, of the tiles in which the picture is decoded."""

    def __post_init__(self) -> None:
        if self.max_sequence_length is not None:
            checked_integer("max_sequence_length", self.max_sequence_length, 2, 1024)
        if self.tile is not None:
            checked_side("tile", checked_integer("tile", self.tile, _MIN_TILE, MAX_SIDE), PIXELS_PER_TOKEN)


class FlowPipeline(Pipeline):
    """With classifier-free guidance, the rows of the negative prompts follow those of the prompts."""

    denoiser = "transformer"

    keeps_velocity_norm: ClassVar[bool] = False

    schedule: Schedule

    @abstractmethod
    def context(self, request: Request, encoded: Any) -> Context: ...

    @abstractmethod
    def modulations(self, request: Request, encoded: Any, times: np.ndarray) -> Modulations: ...

    @abstractmethod
    def cfg_scale(self, request: Request) -> float: ...

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return self.module.vae.latent_channels, height // PIXELS_PER_LATENT, width // PIXELS_PER_LATENT

    def texts(self, request: Request) -> tuple[str, ...]:
        negatives = request.negative_prompts if self.cfg_scale(request) > 1 else None
        return request.prompts + (negatives or ())

    def times(self, request: Request) -> np.ndarray:
        return self.schedule.times(request.steps, math.prod(token_grid(request)))

    def denoiser_arguments(
        self, request: Request, encoded: Any, latent: jax.Array, step: int
    ) -> tuple[Any, ...]:
        context = self.context(request, encoded)
        modulations = self.modulations(request, encoded, self.times(request)[step : step + 1])
        return (
            jnp.tile(to_tokens(latent), (len(context.text) // len(latent), 1, 1)),
            context,
            modulations.at(0),
        )

    def denoise(self, request: Request, encoded: Any, noise: jax.Array) -> Iterator[State]:
        times, context, scale = self.times(request), self.context(request, encoded), self.cfg_scale(request)

        @functools.lru_cache(maxsize=1)
        def modulations(group: int) -> Modulations:
            return self.modulations(
                request, encoded, np.resize(times[group * _TIMES_AT_ONCE :], _TIMES_AT_ONCE)
            )

        def velocity(latent: jax.Array, step: int) -> jax.Array:
            group, index = divmod(step, _TIMES_AT_ONCE)
            return guided_velocity(
                self.module.transformer,
                latent,
                context,
                modulations(group),
                index,
                scale,
                self.keeps_velocity_norm,
            )

        return euler(velocity, noise, times)

    def fit_decoding(self, request: Request, free_bytes: int) -> Request:
        pixels = free_bytes // self.module.vae.decoding_bytes_per_pixel
        if request.options.tile is not None or request.height * request.width <= pixels:
            return request
        tile = next((side for side in _AUTOMATIC_TILES if side**2 <= pixels), _AUTOMATIC_TILES[-1])
        if tile >= max(request.height, request.width):
            return request
        notices.warn(
            f"decoding {request.width} x {request.height} at once needs more than the "
            f"{free_bytes / 1e9:.1f} GB that are free, so jaxq decodes it in tiles of {tile}"
        )
        return dataclasses.replace(request, options=dataclasses.replace(request.options, tile=tile))

    def decode(self, request: Request, latent: jax.Array) -> Any:
        if request.options.tile is None:
            return self.module.vae.decode(latent)
        tile = request.options.tile // PIXELS_PER_LATENT
        return decode_in_tiles(self.module.vae.decode, np.asarray(latent), tile, PIXELS_PER_LATENT)


def token_grid(request: Request) -> tuple[int, int]:
    return request.height // PIXELS_PER_TOKEN, request.width // PIXELS_PER_TOKEN


@jax.jit(static_argnames="keeps_norm")
def guided_velocity(
    transformer: Any,
    latent: jax.Array,
    context: Context,
    modulations: Modulations,
    index: int,
    scale: float,
    keeps_norm: bool,
) -> jax.Array:
    """The one compiled step. `keeps_norm` gives each token's velocity the length of its unguided one."""
    batch, channels, height, width = latent.shape
    branches = len(context.text) // batch
    tokens = jnp.tile(to_tokens(latent), (branches, 1, 1))
    velocity = transformer(tokens, context, modulations.at(index)).astype(jnp.float32)
    if branches == 2:
        positive, negative = jnp.split(velocity, 2)
        velocity = negative + scale * (positive - negative)
        if keeps_norm:
            wanted, length = (jnp.linalg.norm(v, axis=-1, keepdims=True) for v in (positive, velocity))
            velocity *= wanted / length
    cells = velocity.reshape(batch, height // 2, width // 2, channels, 2, 2)
    return gathered(cells.transpose(0, 3, 1, 4, 2, 5).reshape(latent.shape))


@jax.jit
def to_tokens(latent: jax.Array) -> jax.Array:
    """A token for each 2 x 2 cell, row by row, ordered (channel, y, x)."""
    batch, channels, height, width = latent.shape
    cells = latent.reshape(batch, channels, height // 2, 2, width // 2, 2)
    return cells.transpose(0, 2, 4, 1, 3, 5).reshape(batch, -1, 4 * channels)
