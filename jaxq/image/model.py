"""The image model that `jaxq.load` gives."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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
from jaxq.image.weights import stored_tensors

# More pictures than this at once fill the memory and are no faster.
_BATCH_PIXELS = 2 * 1024**2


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
        prompts: str | Sequence[str],
        *,
        height: int | None = None,
        width: int | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        negative_prompt: str | Sequence[str] | None = None,
        seed: int | None = None,
        noise: ArrayLike | None = None,
        images: pictures.Source | Sequence[pictures.Source] | None = None,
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
        request = self._request(
            prompts, height, width, steps, guidance, negative_prompt, seed, images, options
        )
        latent_shape = self._pipeline.latent_shape(request.height, request.width)
        if noise is not None and noise.shape != (shape := (len(request.prompts), *latent_shape)):
            raise JaxqError(
                f"noise is {list(noise.shape)}, but these prompts and this size need {list(shape)}"
            )

        size = max(_BATCH_PIXELS // (request.height * request.width), 1)
        parts = [slice(start, start + size) for start in range(0, len(request.prompts), size)]
        encoded = [self._pipeline.encode(request[part]) for part in parts]
        if offload:
            self._offload_text_encoders()
        latents = []
        for number, part in enumerate(parts):
            start = requests.normal(request[part].keys(0), latent_shape) if noise is None else noise[part]
            for step, state in self._finite_steps(request[part], encoded.pop(0), jnp.asarray(start)):
                if on_step:
                    done, total = number * request.steps + step, len(parts) * request.steps
                    on_step(Progress(done, total, self._previewer(state.estimate)))
            latents.append(state.latent)
        latent = jnp.concatenate(latents)
        if output == "latent":
            return latent
        return [self._picture(request, latent, index) for index in range(len(latent))]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an Orbax checkpoint of the whole pipeline, to a local path or `gs://`."""
        write_pipeline(replace(self._checkpoint, tensors=stored_tensors(self.module)), path)

    def _size_for(self, noise: np.ndarray, height: int | None, width: int | None) -> tuple[int, int]:
        if noise.ndim != 4 or not np.isfinite(noise).all():
            raise JaxqError(f"noise is {list(noise.shape)}: give finite values [batch, channels, h, w]")
        multiple = self._pipeline.size_multiple
        factor = multiple // self._pipeline.latent_shape(multiple, multiple)[1]
        return (
            noise.shape[2] * factor if height is None else height,
            noise.shape[3] * factor if width is None else width,
        )

    def _request(
        self,
        prompts: str | Sequence[str],
        height: int | None,
        width: int | None,
        steps: int | None,
        guidance: float | None,
        negative_prompt: str | Sequence[str] | None,
        seed: int | None,
        images: Any,
        options: Mapping[str, Any],
    ) -> Request:
        texts = requests.checked_texts("the prompt", prompts)
        sources = () if images is None else images if isinstance(images, list | tuple) else [images]
        references = tuple(map(pictures.read_picture, sources))
        defaults, multiple = self._pipeline.defaults(references), self._pipeline.size_multiple
        if guidance is None and negative_prompt is not None:
            guidance = defaults.guidance_with_negative_prompt
        request = Request(
            prompts=texts,
            negative_prompts=requests.checked_negatives(negative_prompt, len(texts)),
            seeds=requests.checked_seeds(seed, len(texts)),
            width=requests.checked_side("width", defaults.width if width is None else width, multiple),
            height=requests.checked_side("height", defaults.height if height is None else height, multiple),
            steps=requests.checked_integer(
                "steps", defaults.steps if steps is None else steps, 1, requests.MAX_STEPS
            ),
            guidance=requests.checked_number("guidance", defaults.guidance if guidance is None else guidance),
            images=references,
            options=requests.checked_options(self._pipeline.Options, options),
        )
        self._pipeline.check(request)
        return request

    def _offload_text_encoders(self) -> None:
        """Their arrays become NumPy's, which jit lends to the device for the length of a call."""
        for name in self._pipeline.text_encoders:
            setattr(self.module, name, jax.device_get(getattr(self.module, name)))

    def _finite_steps(self, request: Request, encoded: Any, noise: jax.Array) -> Iterator[tuple[int, Any]]:
        for step, state in enumerate(self._pipeline.denoise(request, encoded, noise), 1):
            _check_finite(state.latent, f"the latent is not finite after step {step} of {request.steps}")
            yield step, state

    def _previewer(self, estimate: jax.Array) -> Callable[[], list[Image.Image]]:
        return lambda: list(map(pictures.to_picture, np.asarray(self._pipeline.preview(estimate))))

    def _picture(self, request: Request, latent: jax.Array, index: int) -> Image.Image:
        one = slice(index, index + 1)
        pixels = np.asarray(self._pipeline.decode(request[one], latent[one]), np.float32)
        _check_finite(pixels, "the decoder's picture is not finite")
        settings = self._loaded_with | request.settings(index)
        return pictures.with_settings(pictures.to_picture(pixels[0]), settings)


def _check_finite(values: ArrayLike, problem: str) -> None:
    if not np.isfinite(values).all():
        raise JaxqError(f"{problem}: lower the guidance, or raise the precision (dtype, attention, quantize)")
