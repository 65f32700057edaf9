"""A pipeline's folder in the layout of diffusers: a subfolder for each network, tokenizer and scheduler."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np

from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.files import read_fields, read_json
from jaxq.formats.hf import mlx

# Far past any real model. It keeps a corrupt config from taking minutes to refuse.
_MAX_DEPTH = 256
_DEPTH = re.compile(r"depth|layers|blocks")


def pipeline_class(folder: Path) -> str | None:
    return read_fields(folder / "model_index.json", optional=True).text("_class_name", None)


def read_configs(folder: Path, *networks: str) -> dict[str, Any]:
    configs = {network: read_json(folder / network / "config.json") for network in networks}
    return configs | {"scheduler": read_json(folder / "scheduler" / "scheduler_config.json")}


def read_network(
    folder: Path, network: str, rename: Callable[[str], str | None] = str
) -> dict[str, StoredTensor]:
    """A network's tensors under its name, packed if MLX quantized them. `rename` gives None to drop one."""
    if (manifest := folder / "quantization.json").exists():
        quantization: Fields | None = mlx.snapshot_quantization(read_fields(manifest), network)
    else:
        quantization = mlx.config_quantization(read_fields(folder / network / "config.json"))
    tensors = mlx.open_tensors(folder / network, quantization)
    return {f"{network}.{new}": tensor for name, tensor in tensors.items() if (new := rename(name))}


def format_of(tensors: Mapping[str, StoredTensor]) -> str:
    is_dense = all(isinstance(tensor.spec, jax.ShapeDtypeStruct) for tensor in tensors.values())
    return "safetensors" if is_dense else "mlx"


def rearranged(tensor: StoredTensor, rearrange: Callable[[np.ndarray], np.ndarray]) -> StoredTensor:
    """A dense tensor that is sliced or reshaped as it is read."""
    shape = rearrange(np.broadcast_to(False, tensor.spec.shape)).shape
    spec = jax.ShapeDtypeStruct(shape, tensor.spec.dtype)  # type: ignore[union-attr]
    return StoredTensor(spec, lambda: np.ascontiguousarray(rearrange(np.asarray(tensor.read()))), tensor.file)


def parse_config[Config](kind: type[Config], fields: Fields, **only: Any) -> Config:
    """The dataclass `kind`, whose fields are named as the config's keys.

    `only` has the keys of which jaxq supports just one value.
    """
    for key, value in only.items():
        if key in fields and fields.values[key] != value:
            raise fields.error(f"{key} is {brief(fields.values[key])}, but jaxq supports only {value!r}")
    values = {
        field.name: _value(fields, field.name, field.type)
        for field in dataclasses.fields(kind)  # type: ignore[arg-type]
        if field.name in fields or field.default is dataclasses.MISSING
    }
    try:
        return kind(**values)
    except ValueError as error:
        raise fields.error(str(error)) from None


def _value(fields: Fields, key: str, kind: Any) -> Any:
    if kind is int:
        if (size := fields.size(key)) > _MAX_DEPTH and _DEPTH.search(key):
            raise fields.error(f"{key} is {size}, past the limit of {_MAX_DEPTH}")
        return size
    if kind in (bool, float):
        return fields.flag(key) if kind is bool else fields.number(key)
    return tuple(fields.items(key, get_args(kind)[0]))
