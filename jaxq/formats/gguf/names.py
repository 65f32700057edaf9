"""A family's tensors as GGUF has them: under other names, and some with other values."""

import re
from collections.abc import Mapping

import jax
import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import Checkpoint, StoredTensor, check_tensors
from jaxq.formats.tensor_forms import (
    Tensors,
    Written,
    conversion_of,
    converted,
    decoder_shapes,
    in_float32,
    in_model_form,
    stacked_shape,
)
from jaxq.kernels.packed import PackedWeight
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.families import FAMILIES
from jaxq.models.language.family import GgufForm

# llama.cpp needs routers, convolutions and biases in float32.
_IN_FLOAT32 = r"ffn_gate_inp|ssm_conv1d|\.bias$"


def translate(name: str, names: Mapping[str, str]) -> str | None:
    """Looks a tensor or its layer up, in a table that has `#` for the block's number."""
    block = re.search(r"[0-9]+", name)
    number = block[0] if block else "#"
    pattern = name.replace(number, "#", 1)
    layer, _, part = pattern.rpartition(".")
    if pattern in names:
        return names[pattern].replace("#", number)
    if layer in names and part in ("weight", "bias"):
        return f"{names[layer]}.{part}".replace("#", number)
    return None


def gguf_name(name: str, form: GgufForm) -> str:
    return translate(name, form.names) or name


def model_tensors(stored: Mapping[str, StoredTensor], config: DecoderConfig, metadata: Fields) -> Tensors:
    form = FAMILIES[config.model_type].gguf
    names = {theirs: ours for ours, theirs in form.names.items()} | dict(form.other_names)
    tensors: Tensors = {}
    for stored_name, tensor in stored.items():
        if not (name := translate(stored_name, names)):
            raise JaxqError(
                f"{tensor.file}: unused tensor {brief(stored_name)}: {form.architecture} has no such tensor"
            )
        if tensors.setdefault(name, tensor) is not tensor:
            raise JaxqError(f"{tensor.file}: tensor {brief(name)} is stored twice, under two names")
    tensors = in_model_form(tensors, config)
    # A conversion needs the shape that the config calls for.
    check_tensors(decoder_shapes(config), tensors, metadata.where, lambda name: gguf_name(name, form))
    for name, tensor in tensors.items():
        key = _exempting_key(name, tensor, form)
        if not (key and metadata.flag(key)):
            tensors[name] = converted(name, tensor, form.conversions, config, "read")
    return tensors


def gguf_tensors(checkpoint: Checkpoint) -> dict[str, Written]:
    """The inverse of `model_tensors`."""
    config, form, written = checkpoint.config, FAMILIES[checkpoint.config.model_type].gguf, {}
    for name, tensor in checkpoint.tensors.items():
        stored_name = gguf_name(name, form)
        if not _exempting_key(name, tensor, form):
            tensor = converted(name, tensor, form.conversions, config, "write")
        shape = stacked_shape(name, tensor, config)
        if re.search(_IN_FLOAT32, stored_name):
            tensor = _unpacked(tensor) if isinstance(tensor.spec, PackedWeight) else in_float32(tensor)
        written[stored_name] = Written(name, tensor, shape)
    return written


def _exempting_key(name: str, tensor: StoredTensor, form: GgufForm) -> str | None:
    is_rotated = isinstance(tensor.spec, PackedWeight) and tensor.spec.rotation is not None
    conversion = conversion_of(name, form.conversions) if is_rotated else None
    return conversion.unless_rotated if conversion else None


def _unpacked(tensor: StoredTensor) -> StoredTensor:
    def read() -> np.ndarray:
        weight = tensor.read()
        assert isinstance(weight, PackedWeight)
        return np.asarray(weight.unpack())

    return StoredTensor(jax.ShapeDtypeStruct(tensor.spec.shape, np.float32), read, tensor.file)
