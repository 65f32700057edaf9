"""Writing a pipeline in any format: whole as Orbax or for diffusers, or its denoiser as a single file."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.about import About, read_licence, with_base
from jaxq.formats.comfy import writer as comfy
from jaxq.formats.comfy.networks import Architecture
from jaxq.formats.hub.download import is_remote
from jaxq.formats.model_card import History, write_card
from jaxq.formats.staging import staged
from jaxq.formats.tensors.views import unpacked
from jaxq.image.checkpoint import ATTENTION_SCALES, PipelineCheckpoint, write_pipeline
from jaxq.image.export.diffusers import require_unpacked
from jaxq.image.families import family_named
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.quantize.recipes import KEEP, Recipe

SINGLE_FILES = ("gguf", "comfy")
_ONLY_THE_DENOISER = "This file holds only the denoiser. The base has the text encoders and the autoencoder."


def require_format(checkpoint: PipelineCheckpoint, out: str | os.PathLike[str], format: str) -> None:
    """Raises unless this pipeline, in some type of weight, can be written there in that format."""
    if format == "orbax":
        return
    family = family_named(checkpoint.family)
    if family.for_diffusers is None:
        raise JaxqError(f"neither diffusers nor ComfyUI runs {family.title}: write it with --format orbax")
    if format not in ("hf", *SINGLE_FILES):
        raise JaxqError(
            f"{format} cannot hold an image model: use --format orbax or hf, or end the name in .gguf or "
            ".safetensors for the denoiser alone"
        )
    if is_remote(out):
        raise JaxqError(f"{out}: only Orbax is written to a bucket; write {format} to a local path")


def require_any_scales(checkpoint: PipelineCheckpoint, format: str) -> None:
    """Raises if the format would no longer hold these weights once calibration has moved their scales."""
    specs = (tensor.spec for tensor in checkpoint.tensors.values())
    if format == "comfy" and any(isinstance(spec, PackedWeight) and spec.code.is_float for spec in specs):
        raise JaxqError(
            "calibration gives each row a scale, and ComfyUI's fp8 has one for a matrix: calibrate to int8, "
            "or round to fp8 with `jaxq convert`"
        )


def with_spared_layers_unpacked(checkpoint: PipelineCheckpoint, recipe: Recipe) -> PipelineCheckpoint:
    """A recipe leaves a family's most sensitive layers as stored, perhaps in a type that the file lacks."""
    unprotected, tensors = replace(recipe, sensitive=()), dict(checkpoint.tensors)
    for name, tensor in tensors.items():
        layer = name.removesuffix(".weight")
        if recipe.scheme_of(layer) == KEEP and unprotected.scheme_of(layer) != KEEP:
            tensors[name] = unpacked(tensor)
    return replace(checkpoint, tensors=tensors)


def denoiser_of(checkpoint: PipelineCheckpoint) -> tuple[str, Architecture]:
    family = family_named(checkpoint.family)
    architecture = family.components[family.pipeline.denoiser].architecture
    assert architecture
    return family.pipeline.denoiser, architecture


def write_image_model(
    checkpoint: PipelineCheckpoint,
    out: str | os.PathLike[str],
    format: str,
    overwrite: bool,
    history: History,
) -> None:
    """Writes a tensor at a time, atomically, and never rounds: what the format cannot hold is an error."""
    require_format(checkpoint, out, format)
    tensors, notes = checkpoint.tensors, []
    if format == "orbax":
        write_pipeline(checkpoint, out, overwrite=overwrite)
    else:
        write = writer_of(checkpoint, format)
        if ATTENTION_SCALES in checkpoint.settings:
            message = f"{out} has no place for the attention scales: give them again when it is loaded"
            warnings.warn(message, JaxqWarning, stacklevel=2)
        sources = [checkpoint.path, *(tensor.file for tensor in tensors.values())]
        with staged(out, overwrite=overwrite, sources=sources) as new:
            write(new)
    if format in SINGLE_FILES:
        tensors, notes = checkpoint.tensors_of(denoiser_of(checkpoint)[0]), [_ONLY_THE_DENOISER]
    specs = [tensor.spec for tensor in tensors.values()]
    write_card(out, format, checkpoint.path, _about(checkpoint), specs, history, notes=notes)


def writer_of(checkpoint: PipelineCheckpoint, format: str) -> Callable[[Path], None]:
    """What makes the file or folder, in any format but Orbax."""
    if format == "hf":
        require_unpacked(checkpoint)
        lay_out = family_named(checkpoint.family).for_diffusers
        assert lay_out
        return lay_out(checkpoint).write
    denoiser, architecture = denoiser_of(checkpoint)
    tensors = architecture.for_comfy(checkpoint.tensors_of(denoiser), checkpoint.settings[denoiser])
    if format == "comfy":
        return partial(comfy.write_safetensors, tensors)
    about = with_base(_about(checkpoint), checkpoint.path)
    return partial(
        comfy.write_gguf, tensors, architecture.gguf_name, about, from_mlx=checkpoint.format == "mlx"
    )


def _about(checkpoint: PipelineCheckpoint) -> About:
    return read_licence(Path(checkpoint.path))
