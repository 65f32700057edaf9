"""From a pipeline's checkpoint to another: rounded, merged with a LoRA, or only laid out anew."""

from collections.abc import Mapping
from dataclasses import replace

from jaxq.errors import JaxqError
from jaxq.formats.adapters.lora import StoredLoRA
from jaxq.formats.tensors.repack import with_float16_scales
from jaxq.image import export, loading
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.image.export.fp8 import with_shared_scales
from jaxq.image.pipeline import ImagePipeline
from jaxq.models.layers.basic import packable_layers
from jaxq.quantize import merging
from jaxq.quantize.recipes import KEEP
from jaxq.runtime.options import LoadOptions, Source
from jaxq.text.converting import history_of


def convert(
    checkpoint: PipelineCheckpoint,
    out: Source,
    format: str,
    options: LoadOptions,
    overwrite: bool,
    round_scales: bool,
) -> str | None:
    """Gives what there is to say of a merged adapter."""
    export.require_format(checkpoint, out, format)
    if options.attention_scales and format != "orbax":
        raise JaxqError(f"only Orbax holds attention scales: leave out {options.attention_scales}")
    pipeline, stored = loading.prepare(checkpoint, replace(options, recipe=None, adapters=()))
    updates = _updates(pipeline, stored, options, format)
    recipe, layers = loading.protecting(options, stored.family).recipe, packable_layers(pipeline.module)
    if recipe and format in export.SINGLE_FILES:
        stored = export.with_spared_layers_unpacked(stored, recipe)
        recipe = replace(recipe, sensitive=(("text_encoder*", KEEP), ("vae.*", KEEP), *recipe.sensitive))
    # ComfyUI's fp8 has no scale for each row, so those layers are rounded apart from the recipe.
    in_fp8 = {name for name in layers if format == "comfy" and recipe and recipe.scheme_of(name) == "fp8"}
    recipe = recipe and replace(recipe, layers=(*((name, KEEP) for name in in_fp8), *recipe.layers))
    tensors, survived, types = merging.merged_tensors(stored.tensors, updates, recipe, layers)
    result = replace(stored, tensors=tensors)
    if recipe and in_fp8:
        result = with_shared_scales(result, in_fp8)
        survived, types = merging.surviving(stored.tensors, result.tensors, updates, recipe)
    if round_scales:
        result = replace(result, tensors={n: with_float16_scales(n, t) for n, t in result.tensors.items()})
    export.write_image_model(result, out, format, overwrite, history_of(options, round_scales))
    return merging.in_words(survived, types) if options.adapters else None


def _updates(
    pipeline: ImagePipeline, checkpoint: PipelineCheckpoint, options: LoadOptions, format: str
) -> Mapping[str, StoredLoRA]:
    if len(options.adapters) > 1:
        raise JaxqError("a checkpoint can hold only one adapter, merged into its weights: give one")
    updates = next(iter(loading.open_adapters(pipeline, checkpoint, options).values()), {})
    outside = [layer for layer in updates if not layer.startswith(f"{pipeline.denoiser}.")]
    if outside and format in export.SINGLE_FILES:
        raise JaxqError(
            f"the adapter also changes {outside[0]}, and a single file holds only the denoiser: "
            "write the whole pipeline, with --format hf or orbax"
        )
    return updates
