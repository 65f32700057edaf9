"""The image model that `jaxq.load` gives."""

import copy
import inspect
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from jaxq.errors import JaxqError
from jaxq.formats.model_card import AS_LOADED
from jaxq.formats.staging import require_inputs_kept
from jaxq.formats.writing import format_for
from jaxq.image import notices
from jaxq.image import request as requests
from jaxq.image.checkpoint import PipelineCheckpoint, published_name
from jaxq.image.export import write_image_model
from jaxq.image.pipeline import ImagePipeline
from jaxq.image.request import ImageRequest
from jaxq.image.weights import Offloading
from jaxq.kernels.backends.mesh import devices_along
from jaxq.media import pictures
from jaxq.runtime.distributed.hosts import agreed_seed, write_on_first_host
from jaxq.runtime.loaded import LoadedModel
from jaxq.runtime.memory import free_bytes
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.placement import to_device
from jaxq.runtime.weights import stored_tensors

# More pictures than this at once fill the memory and are no faster.
_BATCH_PIXELS = 2 * 1024**2

Texts = str | Sequence[str]
Pictures = pictures.Source | Sequence[pictures.Source]


@dataclass(frozen=True)
class Progress:
    """`step` of `steps` is done. A long list of prompts runs in batches, and their steps add up.

    `preview()` gives the present batch as it looks so far. For most models that costs a decoding of each.
    """

    step: int
    steps: int
    preview: Callable[[], list[Image.Image]]


type Work[Result] = Generator[Progress | None, None, Result]


class ImageModel(LoadedModel):
    """Made by `jaxq.load`. `pipeline`, `options`, `offloading` and `to_checkpoint` are not public."""

    kind = "image"

    def __init__(
        self,
        pipeline: ImagePipeline,
        checkpoint: PipelineCheckpoint,
        options: LoadOptions,
        offloading: Offloading,
    ) -> None:
        self.pipeline, self._checkpoint, self.options = pipeline, checkpoint, options
        self.offloading = offloading

    @property
    def module(self) -> Any:
        """The Flax NNX module, with an attribute for each network."""
        return self.pipeline.module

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
        init_image: pictures.Source | None = None,
        strength: float | None = None,
        mask: pictures.Source | None = None,
        output: Literal["image", "latent"] = "image",
        offload: bool = False,
        on_step: Callable[[Progress], object] | None = None,
        adapter: str | Sequence[str] | None = None,
        adapter_scale: float | Sequence[float] | None = None,
        **options: Any,
    ) -> Any:
        """A list with a PIL image for each prompt, or with `output="latent"` an array shaped like `noise`.

        Picture `i` has the seed `seed + i`. `noise` `[batch, channels, h, w]` replaces the starting noise,
        and gives the size. `images` are the pictures that an Edit model changes. `offload` moves the text
        encoders to host memory once they have been used. `on_step` may raise to stop the work. `adapter`
        names one or several of the LoRAs that were loaded, and `adapter_scale` is the strength of each.
        `options` are the model's own.

        With `init_image`, sampling starts from that picture, and runs the share `strength` of its steps.
        `mask` is then white where the picture is repainted, and black where it is kept.
        """

        def report(done: Progress | None) -> None:
            if done and on_step:
                on_step(done)

        work = stepwise(
            self,
            prompts,
            height=height,
            width=width,
            steps=steps,
            guidance=guidance,
            negative_prompt=negative_prompt,
            seed=seed,
            noise=noise,
            images=images,
            init_image=init_image,
            strength=strength,
            mask=mask,
            output=output,
            offload=offload,
            adapter=adapter,
            adapter_scale=adapter_scale,
            **options,
        )
        return drain(work, report)

    def save(
        self, path: str | os.PathLike[str], *, format: str | None = None, overwrite: bool = False
    ) -> None:
        """Writes the present weights, without rounding them. By default the `format` follows the ending.

        `"orbax"`, which may go to `gs://`, and `"hf"`, for diffusers, hold the whole pipeline. A `.gguf` or
        `.safetensors` file holds the denoiser, as ComfyUI names it.
        """
        format = format_for(path, format)
        require_inputs_kept([path], self.options.inputs)
        checkpoint = self.to_checkpoint()
        write_on_first_host(
            lambda tensors: write_image_model(
                replace(checkpoint, tensors=tensors), path, format, overwrite, AS_LOADED
            ),
            checkpoint.tensors,
        )

    def to_checkpoint(self) -> PipelineCheckpoint:
        """The pipeline's checkpoint, with the module's present weights."""
        if source := dict(self.options.adapters).get(None):
            raise JaxqError(
                f"a checkpoint cannot hold the adapter {source}: load the model without it to save or "
                "calibrate it, and give the adapter again when the result is loaded, or else merge it with "
                "`jaxq convert --adapter`"
            )
        self.offloading.before_saving()
        return replace(self._checkpoint, tensors=stored_tensors(self.module, self._checkpoint.tensors))


def stepwise(
    model: ImageModel,
    prompts: Texts,
    *,
    noise: ArrayLike | None = None,
    output: Literal["image", "latent"] = "image",
    offload: bool = False,
    **arguments: Any,
) -> Work[Any]:
    """`generate`, in pieces: each encoding, step and decoding is one `next()`. Only steps yield a `Progress`.

    Given the same arguments, every host does the same work on its devices, and raises in the same piece.
    """
    pipeline = model.pipeline
    if output not in ("image", "latent"):
        raise JaxqError(f"output is {output!r}: choose 'image' or 'latent'")
    if noise is not None:
        noise = np.asarray(noise, np.float32)
        implied = _implied_by(noise, pipeline)
        arguments |= {name: value for name, value in implied.items() if arguments.get(name) is None}
    if arguments.get("seed") is None:
        arguments["seed"] = agreed_seed()
    request = pipeline.request(prompts, **arguments)
    latent = yield from _sample(model, request, noise, offload)
    if output == "latent":
        return latent
    request = _fit_decoding(model, request)
    settings = _loaded_with(model) | ({} if noise is None else {"noise": "given"})
    made = []
    for index in range(len(latent)):
        picture = _picture(pipeline, request[index : index + 1], latent[index : index + 1])
        made.append(pictures.with_settings(picture, settings | request.settings(index)))
        yield None
    return made


def drain[Piece, Result](work: Generator[Piece, None, Result], on_piece: Callable[[Piece], object]) -> Result:
    """Runs `work` to its end, and returns its result. `on_piece` may raise to stop it."""
    with closing(work):
        while True:
            try:
                piece = next(work)
            except StopIteration as stop:
                return stop.value
            on_piece(piece)


def own_options(options: dict[str, Any]) -> dict[str, Any]:
    """Checks options from a command or a request: none may have the name of an argument of `generate`."""
    if taken := sorted(options.keys() & inspect.signature(ImageModel.generate).parameters.keys()):
        raise JaxqError(f"{taken[0]!r} is not one of a model's own options: leave it out of them")
    return options


def _loaded_with(model: ImageModel) -> dict[str, Any]:
    """Pictures get passed around, so they carry names and no paths."""
    options = model.options
    settings = {
        "model": published_name(model._checkpoint.path),
        "parts": {part: published_name(source) for part, source in options.parts},
        "adapters": {name or "": published_name(source) for name, source in options.adapters},
        "quantize": published_name(options.recipe.name) if options.recipe else None,
        "dtype": options.compute_dtype.name,
        "attention": options.attention,
        "attention_scales": options.attention_scales.name if options.attention_scales else None,
    }
    return {key: value for key, value in settings.items() if value}


def _implied_by(noise: np.ndarray, pipeline: ImagePipeline) -> dict[str, int]:
    if noise.ndim != 4 or not np.isfinite(noise).all():
        raise JaxqError(f"noise is {list(noise.shape)}: give finite values [batch, channels, h, w]")
    multiple = pipeline.size_multiple
    factor = multiple // pipeline.latent_shape(multiple, multiple)[1]
    return {"height": noise.shape[2] * factor, "width": noise.shape[3] * factor, "seed": 0}


def _sample(
    model: ImageModel, request: ImageRequest, noise: np.ndarray | None, offload: bool
) -> Work[jax.Array]:
    pipeline, options = model.pipeline, model.options
    count, shape = len(request.prompts), pipeline.latent_shape(request.height, request.width)
    if noise is not None and noise.shape != (count, *shape):
        raise JaxqError(f"noise is {list(noise.shape)}: for these prompts and size give {[count, *shape]}")
    size = max(_BATCH_PIXELS // (request.height * request.width), 1) * devices_along(options.mesh, "batch")
    parts = [slice(start, start + size) for start in range(0, count, size)]
    encoded, latents = [], []
    for part in parts:
        model.offloading.before_encoding()
        encoded.append(jax.block_until_ready(_adapted(model, request).encode(request[part])))
        yield None
    model.offloading.after_encoding(offload)
    model.offloading.before_denoising()
    pipeline, steps = _adapted(model, request), request.steps - request.first_step
    for number, part in enumerate(parts):
        start = requests.normal(request[part].keys(0), shape) if noise is None else noise[part]
        start = to_device(start, replace(options, dtype="float32"))
        for step, state in enumerate(pipeline.denoise(request[part], encoded.pop(0), start), 1):
            _check_finite(state.latent, f"the latent is not finite after step {step} of {steps}")
            preview = partial(_previews, model, request[part], state.estimate)
            yield Progress(number * steps + step, len(parts) * steps, preview)
        latents.append(state.latent)
    return jnp.concatenate(latents)


def _adapted(model: ImageModel, request: ImageRequest) -> ImagePipeline:
    """The pipeline with the request's adapters, over the weights wherever they are now."""
    pipeline = copy.copy(model.pipeline)
    pipeline.module = pipeline.adapters.applied(pipeline.module, request.adapters, model.options)
    return pipeline


def _fit_decoding(model: ImageModel, request: ImageRequest) -> ImageRequest:
    mesh = model.options.mesh
    return model.pipeline.fit_decoding(request, free_bytes(mesh) * devices_along(mesh, "tokens"))


def _previews(model: ImageModel, request: ImageRequest, estimate: jax.Array) -> list[Image.Image]:
    pipeline = model.pipeline
    if pipeline.can_preview:
        return list(map(pictures.to_picture, np.asarray(pipeline.preview(estimate))))
    with notices.collecting([]):  # The final decoding gives the warnings.
        request = _fit_decoding(model, request)
    return [_picture(pipeline, request[i : i + 1], estimate[i : i + 1]) for i in range(len(estimate))]


def _picture(pipeline: ImagePipeline, request: ImageRequest, latent: jax.Array) -> Image.Image:
    pixels = np.asarray(pipeline.decode(request, latent), np.float32)
    _check_finite(pixels, "the decoder's picture is not finite")
    return pictures.to_picture(pixels[0])


def _check_finite(values: ArrayLike, problem: str) -> None:
    if not np.isfinite(np.asarray(values)).all():
        raise JaxqError(f"{problem}: lower the guidance, or raise the precision (dtype, attention, quantize)")
