"""Opening, loading and converting whole pipelines."""

import dataclasses
import os
import pkgutil
import tomllib
from collections.abc import Callable
from importlib import resources
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.checkpoint import check_tensors
from jaxq.formats.files import read_fields
from jaxq.formats.orbax.store import is_store
from jaxq.image import meshes, weights
from jaxq.image.checkpoint import PipelineCheckpoint, open_stored_pipeline, write_pipeline
from jaxq.image.model import ImageModel
from jaxq.image.pipeline import Pipeline
from jaxq.models.parameters import named_parameters
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.random_weights import PREFIX, named_config, random_tensors
from jaxq.runtime.weights import quantized

_FAMILIES = {
    "flux": "jaxq.image.flux:FluxPipeline",
    "qwen-image": "jaxq.image.qwen_image:QwenImagePipeline",
    "canter": "jaxq.image.canter.pipeline:CanterPipeline",
}
_LANGUAGE_OPTIONS = ("kv_cache", "context", "max_batch", "cache_memory")


def open_pipeline(path: Any) -> PipelineCheckpoint:
    """A published folder or an Orbax checkpoint, from its headers alone."""
    if is_store(path):
        return open_stored_pipeline(path)
    for family in map(_family, _FAMILIES):
        if family.recognises(path):
            return family.read(path)
    name = read_fields(path / "model_index.json").text("_class_name")
    raise JaxqError(f"{path}: {brief(name)} is not supported; jaxq runs Canter, FLUX.1 and Qwen-Image (Edit)")


def random_pipeline(name: str, options: LoadOptions) -> PipelineCheckpoint:
    """The model of `configs/models/NAME.toml`, whose tensors are made as `options` would round them."""
    config = named_config(name)
    family, settings = config["family"], config["settings"]
    module = _family(family)(settings, {}, options.compute_dtype).module
    return PipelineCheckpoint(
        family=family,
        format="random",
        path=PREFIX + name,
        settings=settings,
        tokenizers={},
        tensors=random_tensors(module, _protecting(options, family).recipe),
    )


def prepare(checkpoint: PipelineCheckpoint, options: LoadOptions) -> tuple[Pipeline, PipelineCheckpoint]:
    """The pipeline without memory, and the checkpoint, checked against it, as the recipe rounds it."""
    _refuse_language_options(options, checkpoint.path)
    family = _family(checkpoint.family)
    try:
        pipeline = family(checkpoint.settings, checkpoint.tokenizers, options.compute_dtype)
    except JaxqError as error:
        raise JaxqError(f"{checkpoint.path}: {error}") from None
    shapes = {name: value.shape for name, value in named_parameters(pipeline.module).items()}
    check_tensors(shapes, checkpoint.tensors, checkpoint.path)
    if options.attention_scales:
        if options.attention != "float":
            raise JaxqError(
                f"attention_scales set the precision of attention: leave out {options.attention!r}"
            )
        pipeline.use_attention_scales(options.attention_scales)
    tensors = quantized(pipeline.module, checkpoint.tensors, _protecting(options, checkpoint.family))
    return pipeline, dataclasses.replace(checkpoint, tensors=tensors)


def load(
    checkpoint: PipelineCheckpoint, options: LoadOptions, check: Callable[[Pipeline], None] | None = None
) -> ImageModel:
    """`check` sees the pipeline before any weight is read, and so can refuse a job at once."""
    pipeline, checkpoint = prepare(checkpoint, options)
    if check:
        check(pipeline)
    options = meshes.on_devices(pipeline.module, checkpoint.tensors, options)
    offloading = weights.fill(pipeline, checkpoint.tensors, options, checkpoint.path)
    return ImageModel(pipeline, checkpoint, options, offloading)


def convert(
    checkpoint: PipelineCheckpoint, out: str | os.PathLike[str], options: LoadOptions, overwrite: bool = False
) -> None:
    """Writes the pipeline as Orbax, a tensor at a time."""
    write_pipeline(prepare(checkpoint, options)[1], out, overwrite=overwrite)


def _refuse_language_options(options: LoadOptions, source: str) -> None:
    defaults = LoadOptions()
    if given := [name for name in _LANGUAGE_OPTIONS if getattr(options, name) != getattr(defaults, name)]:
        raise JaxqError(f"{source} is an image model: leave out {' and '.join(given)}")


def _family(name: str) -> type[Pipeline]:
    if name not in _FAMILIES:
        raise JaxqError(f"unknown image model {brief(name)}: upgrade jaxq, which runs {', '.join(_FAMILIES)}")
    return pkgutil.resolve_name(_FAMILIES[name])


def _protecting(options: LoadOptions, family: str) -> LoadOptions:
    if options.recipe is None:
        return options
    text = (resources.files("jaxq") / f"configs/recipes/{family}.toml").read_text(encoding="utf-8")
    return dataclasses.replace(options, recipe=options.recipe.protecting(tomllib.loads(text)["layers"]))
