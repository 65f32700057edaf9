"""Opening and loading whole pipelines."""

import dataclasses
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.adapters.lora import StoredLoRA, open_lora
from jaxq.formats.checkpoint import check_tensors
from jaxq.formats.files import read_fields, stamping
from jaxq.formats.hub.download import locate_file
from jaxq.formats.orbax.store import is_store
from jaxq.formats.tensors.views import unpacked
from jaxq.image import weights
from jaxq.image.adapters import PipelineAdapters
from jaxq.image.checkpoint import ATTENTION_SCALES, PipelineCheckpoint, open_stored_pipeline
from jaxq.image.families import ImageFamily, families, family_named
from jaxq.image.loading import diffusers, meshes
from jaxq.image.loading.components import locate_parts, require_known
from jaxq.image.loading.lora_names import match_layers
from jaxq.image.model import ImageModel
from jaxq.image.pipeline import ImagePipeline
from jaxq.models.layers.basic import packable_layers
from jaxq.models.parameters import named_parameters
from jaxq.quantize.recipes import KEEP, Recipe
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.random_weights import PREFIX, named_config, random_tensors
from jaxq.runtime.weights import quantized


@stamping()
def open_pipeline(path: Any, parts: Iterable[tuple[str, str]] = ()) -> PipelineCheckpoint:
    """A published folder or an Orbax checkpoint, from its headers alone. `parts` replace its components."""
    if is_store(path):
        return _with_parts(open_stored_pipeline(path), dict(parts))
    for family in families().values():
        if family.recognises(path):
            read = family.read_folder or partial(_read_components, family)
            return read(path, dict(parts))
    diffusers.refuse_mflux(path / "transformer")
    name = read_fields(path / "model_index.json").text("_class_name")
    titles = ", ".join(sorted(family.title for family in families().values()))
    raise JaxqError(f"{path}: {brief(name)} is not supported; jaxq runs {titles}")


def _read_components(family: ImageFamily, folder: Path, parts: Mapping[str, str]) -> PipelineCheckpoint:
    """Reads a folder in the layout of diffusers. The weights that `parts` replace are not opened."""
    settings, name = family.read_index(folder), family.pipeline.family
    components = family.components_for(settings)
    require_known(parts, components)
    checkpoint = PipelineCheckpoint(
        family=name, format="", path=str(folder), settings=settings, tokenizers={}, tensors={}
    )
    for part, component in components.items():
        read = component.left_out if part in parts else component.from_folder
        checkpoint = read(checkpoint, part, diffusers.component_folder(folder, part))
    return _with_parts(dataclasses.replace(checkpoint, format=diffusers.format_of(checkpoint.tensors)), parts)


def _with_parts(checkpoint: PipelineCheckpoint, parts: Mapping[str, str]) -> PipelineCheckpoint:
    family = family_named(checkpoint.family)
    components = family.components_for(checkpoint.settings)
    if parts and not components:
        raise JaxqError(f"{checkpoint.path}: {checkpoint.family} takes parts only with its published folder")
    located, result = locate_parts(parts, components), checkpoint
    for name, source in located.items():
        result = components[name].from_part(result, name, source)
    return family.after_parts(checkpoint, result, located) if family.after_parts else result


def random_pipeline(name: str, options: LoadOptions) -> PipelineCheckpoint:
    """The model of `configs/models/NAME.toml`, whose tensors are made as `options` would round them.

    A config that is `like` another takes its settings. Its own `layers` say how its publisher quantized it.
    """
    own = named_config(name)
    config = named_config(own["like"]) if "like" in own else own
    family, settings = family_named(config["family"]).pipeline, config["settings"]
    recipe = protecting(options, family.family).recipe
    if recipe is None and "layers" in own:
        recipe = Recipe(name, default=KEEP, layers=tuple(own["layers"].items()))
    checkpoint = PipelineCheckpoint(
        family=family.family,
        format="random",
        path=PREFIX + name,
        settings=settings,
        tokenizers={},
        tensors=random_tensors(family(settings, {}, options.compute_dtype).module, recipe),
    )
    return _with_parts(checkpoint, dict(options.parts))


def prepare(checkpoint: PipelineCheckpoint, options: LoadOptions) -> tuple[ImagePipeline, PipelineCheckpoint]:
    """Builds the pipeline with no weights, checks the checkpoint against it, and applies the recipe."""
    family = family_named(checkpoint.family).pipeline
    if options.attention != "float":  # The precision that is asked for replaces the stored one.
        checkpoint = checkpoint.without_settings(ATTENTION_SCALES)
    try:
        pipeline = family(checkpoint.settings, checkpoint.tokenizers, options.compute_dtype)
    except JaxqError as error:
        raise JaxqError(f"{checkpoint.path}: {error}") from None
    pipeline.drop_absent(checkpoint.tensors.keys())
    shapes = {name: value.shape for name, value in named_parameters(pipeline.module).items()}
    check_tensors(shapes, checkpoint.tensors, checkpoint.path)
    if options.attention_scales:
        if options.attention != "float":
            raise JaxqError(
                f"attention_scales set the precision of attention: leave out {options.attention!r}"
            )
        scales = pipeline.use_attention_scales(options.attention_scales)
        checkpoint = checkpoint.with_settings(ATTENTION_SCALES, scales)
    if options.adapters:
        pipeline.adapters = PipelineAdapters(open_adapters(pipeline, checkpoint, options))
    # Some converters quantize every matrix, also those that are no layer's weight.
    packable = {f"{layer}.weight" for layer in packable_layers(pipeline.module)}
    stored = {name: t if name in packable else unpacked(t) for name, t in checkpoint.tensors.items()}
    tensors = quantized(pipeline.module, stored, protecting(options, checkpoint.family))
    return pipeline, dataclasses.replace(checkpoint, tensors=tensors)


def load(
    checkpoint: PipelineCheckpoint, options: LoadOptions, check: Callable[[ImagePipeline], None] | None = None
) -> ImageModel:
    """`check` sees the pipeline before any weight is read, and so can refuse a job at once."""
    pipeline, checkpoint = prepare(checkpoint, options)
    if check:
        check(pipeline)
    pipeline.adapters.read()
    options = meshes.on_devices(pipeline.module, checkpoint.tensors, options)
    offloading = weights.fill(pipeline, checkpoint.tensors, options, checkpoint.path)
    return ImageModel(pipeline, checkpoint, options, offloading)


def describe(checkpoint: PipelineCheckpoint) -> dict[str, Any]:
    prepare(checkpoint, LoadOptions())  # Opening a pipeline does not check its tensors.
    components = Counter(name.partition(".")[0] for name in checkpoint.tensors)
    return {"architecture": checkpoint.family, "components": dict(components)}


def open_adapters(
    pipeline: ImagePipeline, checkpoint: PipelineCheckpoint, options: LoadOptions
) -> dict[str | None, dict[str, StoredLoRA]]:
    """Each adapter's updates, by the names of the module's layers."""
    components = family_named(checkpoint.family).components.items()
    architectures = {name: one.architecture for name, one in components if one.architecture}
    if options.adapters and not architectures:
        raise JaxqError(f"{checkpoint.path}: {pipeline.family} takes no LoRA: leave out adapters")
    return {
        name: match_layers(open_lora(locate_file(source)), pipeline.module, architectures)
        for name, source in options.adapters
    }


def protecting(options: LoadOptions, family: str) -> LoadOptions:
    """The options, with a recipe that spares the family's sensitive layers."""
    if options.recipe is None:
        return options
    text = (resources.files("jaxq") / f"configs/recipes/{family}.toml").read_text(encoding="utf-8")
    sensitive = tomllib.loads(text)["layers"]
    if options.recipe.default.startswith(("q", "iq")):  # Such a recipe is for GGUF, whose 8 bits are Q8_0.
        sensitive = {layer: "q8_0" if scheme == "int8" else scheme for layer, scheme in sensitive.items()}
    return dataclasses.replace(options, recipe=options.recipe.protecting(sensitive))
