"""A single file's tensors under their stored names, with each quantized layer as one packed weight."""

import dataclasses
import math
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import StoredTensor, by_rows, require_finite
from jaxq.formats.files import opened, parse_json
from jaxq.formats.gguf import header as gguf_header
from jaxq.formats.gguf import tensors as gguf_tensors
from jaxq.formats.hf import safetensors
from jaxq.formats.hub.shards import refuse_pickle, shards_of
from jaxq.formats.tensors.host_bits import as_words
from jaxq.formats.tensors.views import rearranged
from jaxq.kernels.weights.packed import Code, PackedWeight
from jaxq.kernels.weights.rotation import Rotation

Tensors = dict[str, StoredTensor]

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_FP8_TYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
FORMATS = {"float8_e4m3fn": "float8_e4m3fn", "float8_e5m2": "float8_e5m2", "int8_tensorwise": "int8"}
CONVROT_SIZES = (4, 16, 64, 256, 1024, 4096)
_WEIGHT_SCALES = ("weight_scale", "scale_weight")
# These serve only to round the activations, which jaxq leaves more precise.
_INPUT_SCALES = (".input_scale", ".scale_input")
_MAX_SETTINGS_BYTES = 2**16


def open_single_file(path: Path) -> tuple[str, Tensors]:
    """The file's format, `gguf` or `safetensors`, and its tensors."""
    with opened(path) as file:
        start = file.read(64)
    if start.startswith(gguf_header.MAGIC):
        return "gguf", _open_gguf(path)
    if safetensors.is_safetensors(start):
        return "safetensors", _open_safetensors(path)
    refuse_pickle(path)
    raise safetensors.unrecognised(path, start, "a GGUF or safetensors file")


def _open_gguf(path: Path) -> Tensors:
    metadata, tensors = gguf_tensors.open_tensors(path)
    shapes = metadata.under(_ORIGINAL_SHAPE)
    return {
        name: _reshaped(name, tensor, shapes.shape(name)) if name in shapes else tensor
        for name, tensor in tensors.items()
    }


def _reshaped(name: str, tensor: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    """The converter stores some tensors in rows of 256, so that their blocks divide them."""
    spec = tensor.spec
    if not shape or math.prod(shape) != math.prod(spec.shape):
        raise JaxqError(f"{tensor.file}: corrupt: tensor {brief(name)} cannot have the shape {list(shape)}")
    # Rows stay packed if each holds a whole number of every array's entries.
    has_whole_blocks = not any(leaf.size % shape[0] for leaf in jax.tree.leaves(spec))
    if not (isinstance(spec, PackedWeight) and len(shape) == 2 and has_whole_blocks):
        return rearranged(tensor, lambda array: array.reshape(shape))

    def reshape(weight: Any) -> PackedWeight:
        arrays = jax.tree.map(lambda leaf: leaf.reshape(shape[0], -1), weight)
        return dataclasses.replace(arrays, shape=shape)

    return StoredTensor(jax.eval_shape(reshape, spec), lambda: reshape(tensor.read()), tensor.file)


def _open_safetensors(path: Path) -> Tensors:
    stored = safetensors.open_files(shards_of(path))
    settings = _layer_settings(path, stored)
    tensors = {
        name: tensor
        for name, tensor in stored.items()
        if not name.endswith((*_INPUT_SCALES, ".comfy_quant")) and name.split(".")[-1] != "scaled_fp8"
    }
    for name, tensor in list(tensors.items()):
        layer = name.removesuffix(".weight")
        scales = [tensors.pop(key) for part in _WEIGHT_SCALES if (key := f"{layer}.{part}") in tensors]
        own = settings.get(layer, Fields({}, str(path)))
        if f"{layer}.pre_quant_scale" in tensors:
            raise JaxqError(f"{path}: {brief(layer)} has a pre_quant_scale, which is not supported")
        if scales or own.values or tensor.spec.dtype.name in _FP8_TYPES:  # type: ignore[union-attr]
            tensors[name] = _quantized(name, tensor, scales[0] if scales else None, own)
    return tensors


def _layer_settings(path: Path, tensors: Tensors) -> dict[str, Fields]:
    """Each quantized layer's JSON, from the header or from a tensor of bytes beside its weight."""
    text = safetensors.read_metadata(path).text("_quantization_metadata", "{}")
    listed = Fields(parse_json(text, path), str(path)).child("layers", {})
    # The header's names may leave out the prefix that the tensors have.
    prefixes = ("", "model.diffusion_model.")
    settings = {prefix + layer: listed.child(layer) for layer in listed.values for prefix in prefixes}
    for name, tensor in tensors.items():
        if name.endswith(".comfy_quant"):
            where = f"{path}: {brief(name)}"
            if tensor.nbytes > _MAX_SETTINGS_BYTES:
                raise JaxqError(f"{where}: corrupt: it has {tensor.nbytes:,} bytes")
            values = parse_json(np.asarray(tensor.read()).tobytes().rstrip(b"\0"), where)
            settings[name.removesuffix(".comfy_quant")] = Fields(values, where)
    return settings


def _quantized(name: str, tensor: StoredTensor, scale: StoredTensor | None, settings: Fields) -> StoredTensor:
    """8-bit values times one scale, or one for each row. Without a scale, fp8 values stand for themselves."""
    spec: Any = tensor.spec
    kind = spec.dtype.name
    if "format" in settings:
        if (format := settings.text("format")) not in FORMATS:
            raise settings.error(f"the format {brief(format)} is not supported, only {', '.join(FORMATS)}")
        kind = FORMATS[format] if kind == "uint8" else kind
    if not (jnp.issubdtype(jnp.dtype(kind), jnp.floating) or (kind == "int8" and scale)):
        raise JaxqError(f"{tensor.file}: tensor {brief(name)} is {kind}: expected fp8, or int8 with a scale")
    rows = spec.shape[0] if spec.ndim else 1
    if scale and scale.spec.shape not in ((), (1,), (1, 1), (rows,), (rows, 1)):
        raise JaxqError(
            f"{tensor.file}: the scales of {brief(name)} are {list(scale.spec.shape)}, "
            "but only one for the tensor or one for each row is supported"
        )

    def scales() -> np.ndarray:
        values = np.asarray(scale.read() if scale else 1, np.float32).reshape(-1, 1)
        return np.broadcast_to(require_finite(values, tensor.file, name), (rows, 1))  # type: ignore[arg-type]

    rotation = _rotation(settings, spec)
    if spec.ndim != 2 or spec.dtype.itemsize > 1:

        def widened() -> np.ndarray:
            values = np.asarray(tensor.read()).view(kind).astype(np.float32)
            return (values.reshape(rows, -1) * scales()).reshape(spec.shape)

        return StoredTensor(jax.ShapeDtypeStruct(spec.shape, jnp.float32), widened, tensor.file)
    code = Code("centered" if kind == "int8" else kind, 8)
    packed = PackedWeight.abstract(spec.shape, code, spec.shape[1], jnp.float32)
    packed = dataclasses.replace(packed, rotation=rotation)
    return by_rows(packed, partial(_packed_rows, packed, tensor, scales), tensor.file)


def _packed_rows(
    spec: PackedWeight, tensor: StoredTensor, scales: Any, start: int, stop: int
) -> PackedWeight:
    assert tensor.read_rows
    codes = np.asarray(tensor.read_rows(start, stop)).view(np.uint8)
    if not spec.code.is_float:
        codes = codes ^ np.uint8(0x80)  # From two's complement to an offset of 128.
    shape = (stop - start, spec.shape[1])
    return dataclasses.replace(spec, codes=as_words(codes), scales=scales()[start:stop].copy(), shape=shape)


def _rotation(settings: Fields, spec: jax.ShapeDtypeStruct) -> Rotation | None:
    """Reads ConvRot's settings. It applies a Hadamard rotation to each block of a layer's inputs."""
    if not settings.flag("convrot"):
        return None
    size = settings.size("convrot_groupsize", 256)
    if spec.ndim != 2 or spec.dtype.itemsize > 1:
        raise settings.error("convrot is supported only for matrices of 8 bits")
    if size not in CONVROT_SIZES or spec.shape[1] % size:
        raise settings.error(f"convrot_groupsize {size} should be a power of 4 that divides a matrix's rows")
    return Rotation.of(size, kind="regular")
