"""Writes `exports.safetensors`: what diffusers computes with jaxq's exports of the tiny pipelines.

Its argument is a folder that `python -m tests.image.export.export_cases` has filled. Needs torch,
torchvision, transformers, diffusers, gguf and ml_dtypes. Run it from another directory: transformers looks
for a package named `kernels`.
"""

import inspect
import sys
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from diffusers.loaders import single_file_model
from diffusers.quantizers.gguf import utils as gguf_utils
from safetensors.numpy import load_file, save_file

sys.path.append(str(Path(__file__).parents[3]))
from tests.image.export import export_cases as cases

STORED, EXPORTS = Path(__file__).with_name("exports.safetensors"), Path(sys.argv[1])
torch.set_num_threads(1)
torch.set_grad_enabled(False)


def narrow_flux(width):
    """diffusers' converter for FLUX.1 has the real width written into it."""
    entry = single_file_model.SINGLE_FILE_LOADABLE_CLASSES["FluxTransformer2DModel"]
    convert = entry["checkpoint_mapping_fn"]
    scope = dict(convert.__globals__)
    exec(inspect.getsource(convert).replace("3072", str(width)), scope)
    entry["checkpoint_mapping_fn"] = scope[convert.__name__]


def dequantize_exactly():
    """diffusers multiplies a block's levels by its scale in float16, whatever the type of the arithmetic."""
    for kind, function in gguf_utils.dequantize_functions.items():
        gguf_utils.dequantize_functions[kind] = partial(function, dtype=torch.float32)


def narrow_references(pipeline):
    """Edit's pipeline has the areas of its input pictures written into it."""
    module = sys.modules[type(pipeline).__module__]
    module.VAE_IMAGE_SIZE = cases.REFERENCE_SIDE**2


def edit_as_trained(folder, pipeline):
    """transformers 5 gives pictures their positions only if told where they are, which diffusers omits."""

    def with_token_types(encoder, arguments, named):
        is_picture = named["input_ids"] == encoder.config.image_token_id
        return arguments, named | {"mm_token_type_ids": is_picture.int()}

    pipeline.text_encoder.register_forward_pre_hook(with_token_types, with_kwargs=True)
    # torchvision resizes a little differently.
    pictures = transformers.AutoImageProcessor.from_pretrained(folder / "processor", backend="pil")
    pipeline.processor.image_processor = pictures


def require_whole(folder, pipeline):
    """transformers would leave a missing tensor random."""
    for name, component in pipeline.components.items():
        if isinstance(component, torch.nn.Module):
            _, found = type(component).from_pretrained(folder / name, output_loading_info=True)
            assert not found["missing_keys"] and not found["unexpected_keys"], (folder, name, found)


def picture(family, pipeline):
    noise = torch.tensor(cases.noise(family))
    if family not in ("z-image", "klein"):
        noise = pipeline._pack_latents(noise, *noise.shape)
    call = {"height": cases.SIDE, "width": cases.SIDE, "num_inference_steps": cases.STEPS, "latents": noise}
    if family in cases.EDITING:
        narrow_references(pipeline)
        call["image"] = [cases.reference()]
    if family == "qwen-image-2.1":
        call["output_resolution"] = cases.REFERENCE_SIDE
    if "qwen" not in family:
        call["guidance_scale"] = 2.5
    return pipeline(prompt=cases.PROMPT, **call, output_type="np").images[0].astype(np.float16)


def pictures(family):
    folder = EXPORTS / f"{family}.hf"
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    require_whole(folder, pipeline)
    if family == "qwen-image-edit":
        edit_as_trained(folder, pipeline)
    yield "hf", picture(family, pipeline)
    open_file = type(pipeline.transformer).from_single_file
    options = {"config": str(folder), "subfolder": "transformer", "dtype": torch.float32}
    packed = {"quantization_config": diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)}
    for ending, own in (("gguf", packed), ("safetensors", {})):
        pipeline.transformer = open_file(str(EXPORTS / f"{family}.{ending}"), **options, **own)
        yield ending, picture(family, pipeline)


narrow_flux(64)
dequantize_exactly()
expected = load_file(STORED) if STORED.exists() else {}
for name in sys.argv[2:] or cases.LATENTS:
    expected |= {f"{name}.{ending}": np.ascontiguousarray(pixels) for ending, pixels in pictures(name)}
    save_file(expected, STORED)
