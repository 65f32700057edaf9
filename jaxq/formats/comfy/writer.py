"""Writing a denoiser as one file that ComfyUI opens. Its tensors already have ComfyUI's names."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Spec, StoredTensor, read_each
from jaxq.formats.comfy.tensors import CONVROT_SIZES, FORMATS, Tensors
from jaxq.formats.gguf import writer as gguf_writer
from jaxq.formats.gguf.blocks import BLOCK_TYPES
from jaxq.formats.gguf.layer_scales import layer_scale_array
from jaxq.formats.hf import safetensors
from jaxq.formats.tensors.model_form import Written
from jaxq.formats.tensors.repack import cannot_hold, kind_of
from jaxq.formats.tensors.views import in_float32
from jaxq.kernels.weights.packed import Code, PackedWeight

# Both ComfyUI-GGUF and diffusers multiply by these.
_GGUF_NAMES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
_GGUF_TYPES = [kind for kind in BLOCK_TYPES.values() if kind.name in _GGUF_NAMES.split()]
# ComfyUI-GGUF's converter keeps tensors of up to this size in float32.
_SMALL = 1024
_INT8 = Code("centered", 8)
_BESIDE_A_WEIGHT = ("weight_scale", "comfy_quant")


def write_gguf(
    tensors: Tensors, architecture: str, about: Mapping[str, Any], path: Path, from_mlx: bool
) -> None:
    written = {}
    for name, tensor in tensors.items():
        spec = tensor.spec
        if isinstance(spec, PackedWeight):
            # Its readers know neither a rotation nor a scale for a whole layer.
            if spec.is_transformed or layer_scale_array(spec) is not None:
                raise cannot_hold("an image model's GGUF", name, spec, "q8_0", 32)
        elif not name.endswith(".weight") or math.prod(spec.shape) <= _SMALL:
            tensor = in_float32(tensor)  # Only a layer decodes BF16. A learned token or table would be bytes.
        written[name] = Written(name, tensor, spec.shape)
    metadata = {f"general.{key}": value for key, value in about.items()}
    metadata = {"general.architecture": architecture, "general.quantization_version": 2, **metadata}
    gguf_writer.write_file(path, metadata, written, {}, from_mlx, _GGUF_TYPES)


def write_safetensors(tensors: Tensors, path: Path) -> None:
    """Floats are written as they are, int8 with a scale for each row, and fp8 with one scale or none."""
    names = list(tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor.spec, PackedWeight):
            _layer_settings(name, tensor.spec)  # A type that does not fit is refused before any is read.
            names += [f"{name.removesuffix('weight')}{part}" for part in _BESIDE_A_WEIGHT]
    safetensors.write_file(path, _arrays(tensors), names, {"format": "pt"})


def _arrays(tensors: Mapping[str, StoredTensor]) -> Iterator[tuple[str, np.ndarray]]:
    for name, tensor in read_each(tensors):
        if isinstance(tensor, PackedWeight):
            layer = name.removesuffix("weight")
            yield from ((layer + part, array) for part, array in _layer(name, tensor).items())
        else:
            yield name, tensor


def _layer(name: str, weight: PackedWeight) -> dict[str, np.ndarray]:
    """By the last parts of their names."""
    codes = np.ascontiguousarray(weight.codes).view(np.uint8)[:, : weight.shape[1]]
    scales = np.asarray(weight.scales, np.float32)
    settings = np.frombuffer(json.dumps(_layer_settings(name, weight)).encode(), np.uint8)
    if not weight.code.is_float:
        levels = (codes ^ np.uint8(0x80)).view(np.int8)  # From an offset of 128 to two's complement.
        return {"weight": levels, "weight_scale": scales, "comfy_quant": settings}
    if (scales != scales[0]).any():
        raise _cannot_hold(name, weight)
    levels = codes.view(weight.code.dtype)
    if scales[0] == 1:
        return {"weight": levels}
    return {"weight": levels, "weight_scale": scales[0].reshape(()), "comfy_quant": settings}


def _layer_settings(name: str, weight: PackedWeight) -> dict[str, Any]:
    stored_as = "int8" if weight.code == _INT8 else weight.code.kind
    format = next((format for format, dtype in FORMATS.items() if dtype == stored_as), None)
    has_row_scales = weight.group_size == weight.shape[1] and weight.scaling == "float"
    if format is None or not has_row_scales or weight.biases is not None or weight.order is not None:
        raise _cannot_hold(name, weight)
    if not (rotation := weight.rotation):
        return {"format": format}
    is_convrot = rotation.block in CONVROT_SIZES and rotation == rotation.of(rotation.block, kind="regular")
    if weight.code.is_float or not is_convrot:
        raise _cannot_hold(name, weight)
    return {"format": format, "convrot": True, "convrot_groupsize": rotation.block}


def _cannot_hold(name: str, spec: Spec) -> JaxqError:
    return JaxqError(
        f"ComfyUI's safetensors cannot hold tensor {name!r} ({kind_of(spec)}), only floats, int8 by rows and "
        "fp8 with one scale: round it with `jaxq convert --quantize fp8` or int8, or write a .gguf"
    )
