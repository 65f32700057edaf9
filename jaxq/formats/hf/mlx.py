"""MLX's affine quantization: `weight`, `scales` and `biases` arrays as one packed weight."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats import shards
from jaxq.formats.checkpoint import StoredTensor, Tensor, by_rows, require_finite
from jaxq.formats.hf import safetensors
from jaxq.kernels.packed import Code, PackedWeight

BITS = (1, 2, 3, 4, 5, 6, 8)
GROUP_SIZES = (128, 64, 32)


def open_tensors(
    source: str | os.PathLike[str] | Iterable[Path], quantization: Fields | None = None
) -> dict[str, StoredTensor]:
    """The tensors of a folder's model, or of the given safetensors files, whatever the architecture.

    With a `quantization`, each layer that has `.scales` becomes one packed `.weight`.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        source = shards.weight_files(path) if path.is_dir() else shards.shards_of(path)
    tensors = safetensors.open_files(source)
    if quantization is not None:
        for layer in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
            tensors[f"{layer}.weight"] = _packed(layer, tensors, *layer_packing(quantization, layer))
            del tensors[f"{layer}.scales"], tensors[f"{layer}.biases"]
    return tensors


def config_quantization(config: Fields) -> Fields | None:
    """The `quantization` of an MLX `config.json`. Other libraries' schemes are refused."""
    if "quantization" in config:
        return config.child("quantization")
    if "quantization_config" not in config:
        return None
    other = config.child("quantization_config")
    if "quant_method" in other or "bits" not in other:
        raise config.error(
            f"{brief(other.text('quant_method', 'this'))} quantization is not supported; "
            "use the model's unquantized, GGUF or MLX checkpoint"
        )
    return other


def snapshot_quantization(manifest: Fields, component: str) -> Fields:
    """What an image snapshot's `quantization.json` says of one component, in the form of `config.json`."""
    defaults = {key: manifest.values.get(key) for key in ("bits", "group_size", "mode")}
    layers = {
        layer.text("name"): {**defaults, **layer.values}
        for layer in manifest.children("layers")
        if layer.text("component", component) == component
    }
    return Fields({**layers, **defaults}, manifest.where)


def layer_packing(quantization: Fields, layer: str) -> tuple[int, int]:
    """A layer's bits and group size."""
    own = quantization.child(layer) if isinstance(quantization.values.get(layer), dict) else quantization
    if (mode := own.text("mode", "affine")) != "affine":
        raise own.error(f"MLX's {brief(mode)} mode is not supported, only 'affine'")
    bits, group_size = ((own if key in own else quantization).size(key) for key in ("bits", "group_size"))
    if bits not in BITS:
        raise own.error(f"bits should be one of {BITS}, not {bits}")
    return bits, group_size


def _packed(layer: str, tensors: Mapping[str, StoredTensor], bits: int, group_size: int) -> StoredTensor:
    name, file = f"{layer}.weight", tensors[f"{layer}.scales"].file
    parts = [f"{layer}.{part}" for part in ("weight", "scales", "biases")]
    if missing := [part for part in parts if part not in tensors]:
        raise JaxqError(f"{file}: missing tensor {brief(missing[0])}, which a quantized layer needs")
    codes, scales, biases = (tensors[part] for part in parts)
    if len(scales.spec.shape) != 2:
        raise JaxqError(f"{file}: tensor {brief(parts[1])} has shape {list(scales.spec.shape)}, not a matrix")
    rows, groups = scales.spec.shape
    spec = PackedWeight(
        codes=codes.spec,
        scales=scales.spec,
        biases=biases.spec,
        shape=(rows, groups * group_size),
        code=Code("unsigned", bits),
        group_size=group_size,
    )
    try:
        spec.check()
    except ValueError as error:
        raise JaxqError(
            f"{codes.file}: tensor {brief(name)} has the wrong shape or type for {bits} bits "
            f"in groups of {group_size}: {error}"
        ) from None

    # The description depends on it, so 1-bit scales are the one thing that is read on opening.
    if bits == 1 and _are_signs(scales.read(), biases.read()):
        spec = dataclasses.replace(spec, code=Code("sign", 1), scales=biases.spec, biases=None)

    def read_rows(start: int, stop: int) -> Tensor:
        def rows_of(part: StoredTensor) -> Any:
            assert part.read_rows
            return part.read_rows(start, stop)

        weight = dataclasses.replace(spec, codes=rows_of(codes), shape=(stop - start, spec.shape[1]))
        if spec.biases is None:
            weight = dataclasses.replace(weight, scales=-rows_of(biases))
        else:
            weight = dataclasses.replace(weight, scales=rows_of(scales), biases=rows_of(biases))
        return require_finite(weight, file, name)

    return by_rows(spec, read_rows, codes.file)


def _are_signs(scales: Any, biases: Any) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(scales.astype(np.float32), -2 * biases.astype(np.float32))
