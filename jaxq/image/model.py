"""The image model that `jaxq.load` gives."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from jaxq.errors import JaxqError
from jaxq.image import pictures
from jaxq.image import request as requests
from jaxq.image.checkpoint import PipelineCheckpoint, write_pipeline
from jaxq.image.pipeline import Pipeline
from jaxq.image.request import Request
from jaxq.image.solvers import State
from jaxq.image.weights import stored_tensors

# More pictures than this at once fill the memory and are no faster.
_BATCH_PIXELS = 2 * 1024**2

Texts = str | Sequence[str]
Pictures = pictures.Source | Sequence[pictures.Source]


@dataclass(frozen=True)
class Progress:
    """`step` of `steps` is done. A long list of prompts runs in batches, and their steps add up.

    `preview()` gives small pictures of the present batch, if the model `has_preview`.
    """

    step: int
    steps: int
    preview: Callable[[], list[Image.Image]]


class ImageModel:
    def __init__(
        self, pipeline: Pipeline, checkpoint: PipelineCheckpoint, loaded_with: Mapping[str, Any]
    ) -> None:
        """`loaded_with` names the model and how it was loaded, for the settings that pictures carry."""
        self._pipeline, self._checkpoint, self._loaded_with = pipeline, checkpoint, dict(loaded_with)

    @property
    def module(self) -> Any:
        """The Flax NNX module, with an attribute for each network."""
        return self._pipeline.module

    @property
    def has_preview(self) -> bool:
        return self._pipeline.has_preview

    def generate(
        self,
        prompts: Texts,
        *,
        height: int | None = None,
        width: int | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        negative_prompt: Texts | None = None,
        seed: int | None = None,
        noise: ArrayLike | None = None,
        images: Pictures | None = None,
        output: Literal["image", "latent"] = "image",
        offload: bool = False,
        on_step: Callable[[Progress], object] | None = None,
        **options: Any,
    ) -> Any:
        """A list with a PIL image for each prompt, or with `output="latent"` an array shaped like `noise`.

        Picture `i` has the seed `seed + i`. `noise` `[batch, channels, h, w]` replaces the starting noise,
        and gives the size. `images` are the pictures that an Edit model changes. `offload` moves the text
        encoders to host memory once they have been used. `on_step` may raise to stop the work. `options` are
        the model's own.
        """
        if output not in ("image", "latent"):
            raise JaxqError(f"output is {output!r}: choose 'image' or 'latent'")
        if noise is not None:
            noise = np.asarray(noise, np.float32)
            height, width = self._size_for(noise, height, width)
            seed = 0 if seed is None else seed
        request = self._pipeline.request(
            prompts,
            height=height,
            width=width,
            steps=steps,
            guidance=guidance,
            negative_prompt=negative_prompt,
            seed=seed,
            images=images,
            **options,
        )
        latent = self._sample(request, noise, offload, on_step)
        if output == "latent":
            return latent
        settings = self._loaded_with | ({} if noise is None else {"noise": "given"})
        return [
            pictures.with_settings(self._picture(request, latent, index), settings | request.settings(index))
            for index in range(len(latent))
        ]

    def check(self, prompts: Texts, **arguments: Any) -> None:
        """Raises what `generate` would for these sizes, steps, prompts, pictures and options, at no cost."""
        self._pipeline.request(prompts, **arguments)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes an Orbax checkpoint of the whole pipeline, to a local path or `gs://`."""
        tensors = stored_tensors(self.module, self._checkpoint.tensors)
        write_pipeline(replace(self._checkpoint, tensors=tensors), path, overwrite=overwrite)

    def _size_for(self, noise: np.ndarray, height: int | None, width: int | None) -> tuple[int, int]:
        if noise.ndim != 4 or not np.isfinite(noise).all():
            raise JaxqError(f"noise is {list(noise.shape)}: give finite values [batch, channels, h, w]")
        multiple = self._pipeline.size_multiple
        factor = multiple // self._pipeline.latent_shape(multiple, multiple)[1]
        return (
            noise.shape[2] * factor if height is None else height,
            noise.shape[3] * factor if width is None else width,
        )

    def _sample(
        self,
        request: Request,
        noise: np.ndarray | None,
        offload: bool,
        on_step: Callable[[Progress], object] | None,
    ) -> jax.Array:
        count, shape = len(request.prompts), self._pipeline.latent_shape(request.height, request.width)
        if noise is not None and noise.shape != (count, *shape):
            raise JaxqError(
                f"noise is {list(noise.shape)}: for these prompts and size give {[count, *shape]}"
            )
        size = max(_BATCH_PIXELS // (request.height * request.width), 1)
        parts = [slice(start, start + size) for start in range(0, count, size)]
        encoded = [self._pipeline.encode(request[part]) for part in parts]
        if offload:
            self._offload_text_encoders()
        latents = []
        for number, part in enumerate(parts):
            start = (
                requests.normal(request[part].keys(0), shape) if noise is None else jnp.asarray(noise[part])
            )
            for step, state in self._finite_steps(request[part], encoded.pop(0), start):
                if on_step:
                    done, total = number * request.steps + step, len(parts) * request.steps
                    on_step(Progress(done, total, partial(self._previews, state.estimate)))
            latents.append(state.latent)
        return jnp.concatenate(latents)

    def _offload_text_encoders(self) -> None:
        """Their arrays become NumPy's, which jit lends to the device for the length of a call."""
        for name in self._pipeline.text_encoders:
            setattr(self.module, name, jax.device_get(getattr(self.module, name)))

    def _finite_steps(self, request: Request, encoded: Any, noise: jax.Array) -> Iterator[tuple[int, State]]:
        for step, state in enumerate(self._pipeline.denoise(request, encoded, noise), 1):
            _check_finite(state.latent, f"the latent is not finite after step {step} of {request.steps}")
            yield step, state

    def _previews(self, estimate: jax.Array) -> list[Image.Image]:
        return list(map(pictures.to_picture, np.asarray(self._pipeline.preview(estimate))))

    def _picture(self, request: Request, latent: jax.Array, index: int) -> Image.Image:
        one = slice(index, index + 1)
        pixels = np.asarray(self._pipeline.decode(request[one], latent[one]), np.float32)
        _check_finite(pixels, "the decoder's picture is not finite")
        return pictures.to_picture(pixels[0])


def own_options(options: dict[str, Any]) -> dict[str, Any]:
    """Options that came from outside Python, unless one would take the place of an argument of `generate`."""
    if taken := sorted(options.keys() & inspect.signature(ImageModel.generate).parameters.keys()):
        raise JaxqError(f"{taken[0]!r} is not one of a model's own options: leave it out of them")
    return options


def _check_finite(values: ArrayLike, problem: str) -> None:
    if not np.isfinite(values).all():
        raise JaxqError(f"{problem}: lower the guidance, or raise the precision (dtype, attention, quantize)")
