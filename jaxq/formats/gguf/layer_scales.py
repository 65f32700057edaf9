"""The scale above the blocks of NVFP4 and F8_E4M3: a tensor `NAME.scale`, with one value for each expert."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.checkpoint import Spec, StoredTensor, Tensor, by_rows, require_finite
from jaxq.formats.tensors.repack import with_shared_scale
from jaxq.formats.tensors.weight_only import without_activation_scales
from jaxq.kernels.weights.packed import PackedWeight


def scale_name(name: str) -> str:
    return f"{name.removesuffix('.weight')}.scale"


def layer_scale_array(spec: Spec) -> str | None:
    """Which of a weight's arrays holds the layer's scale, repeated over the rows. Most types have none."""
    if not isinstance(spec, PackedWeight):
        return None
    if spec.scale_code == "e4m3":
        return "super_scales"
    return "scales" if spec.code.is_float and spec.has_one_group else None


def with_layer_scales(stored: Mapping[str, StoredTensor], source: object) -> dict[str, StoredTensor]:
    """The tensors, with each layer's scale inside its weight."""
    scaled = {name: array for name, t in stored.items() if (array := layer_scale_array(t.spec))}
    # An image model's names are not llama.cpp's, so only a file that has these types is searched.
    has_cache_scales = any(name.endswith(".attn_k.k_scale") for name in stored)
    tensors = without_activation_scales(stored, source) if scaled or has_cache_scales else dict(stored)
    for name, array in scaled.items():
        if scale := tensors.pop(scale_name(name), None):
            tensors[name] = _scaled(name, tensors[name], array, scale)
    return tensors


def split_layer_scale(weight: PackedWeight, experts: int) -> tuple[PackedWeight, np.ndarray] | None:
    """The weight with a scale of 1, and the scale of each expert. None if an expert's rows differ in it."""
    array = layer_scale_array(weight)
    assert array
    if weight.scale_code:
        [weight] = with_shared_scale([weight], experts) or [weight]
    scales = getattr(weight, array).astype(np.float32).reshape(experts, -1)
    if (scales != scales[:, :1]).any():
        return None
    return _with_array(weight, array, np.ones((weight.shape[0], 1), np.float32)), scales[:, 0]


def _with_array(weight: Any, name: str, values: np.ndarray) -> PackedWeight:
    return dataclasses.replace(weight, **{name: values})


def _scaled(name: str, tensor: StoredTensor, array: str, scale: StoredTensor) -> StoredTensor:
    rows, shape = tensor.spec.shape[0], scale.spec.shape
    if len(shape) != 1 or rows % shape[0]:
        raise JaxqError(
            f"{scale.file}: tensor {brief(scale_name(name))} has shape {list(shape)}, "
            f"not one value for each expert of {rows} rows"
        )

    def read_rows(start: int, stop: int) -> Tensor:
        assert tensor.read_rows
        scales = np.asarray(require_finite(scale.read(), scale.file, scale_name(name)), np.float32)
        by_row = scales.repeat(rows // len(scales))[start:stop, None]
        return _with_array(tensor.read_rows(start, stop), array, by_row)

    return by_rows(tensor.spec, read_rows, tensor.file)
