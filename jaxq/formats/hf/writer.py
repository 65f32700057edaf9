"""Writing a folder for mlx-lm."""

import dataclasses
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.checkpoint import EMBEDDING, Checkpoint, read_each
from jaxq.formats.files import write_json
from jaxq.formats.hf import safetensors
from jaxq.formats.hf.config import config_json
from jaxq.formats.hf.mlx import BITS, FLOAT_MODES, GROUP_SIZES, NVFP4_RANGE
from jaxq.formats.hf.names import mlx_tensors
from jaxq.formats.tensors.model_form import Written
from jaxq.formats.tensors.repack import cannot_hold, repack, warn_of_widening
from jaxq.formats.tensors.views import unpacked_unless
from jaxq.formats.tokenizers.hf import write_vocabulary
from jaxq.formats.vision.folder import PREPROCESSOR, multimodal_json, preprocessor_json
from jaxq.kernels.weights.codes import Code
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES

_PARTS = ("weight", "scales", "biases", "global_scale", "signs")


class _Packing(NamedTuple):
    group_size: int
    bits: int
    mode: str = "affine"

    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value != "affine"}


def write_mlx(checkpoint: Checkpoint, folder: Path) -> None:
    """With a tower, the folder is one for mlx-vlm."""
    tower = checkpoint.open_tower() if checkpoint.open_tower else None
    tower = tower and tower.unpacked_unless(_can_hold)
    config = config_json(checkpoint.config, checkpoint.path)
    if checkpoint.open_head:
        head = unpacked_unless(checkpoint.open_head(), _can_hold)
        checkpoint = dataclasses.replace(checkpoint, tensors={**checkpoint.tensors, **head})
        config["text_config"]["mtp_num_hidden_layers"] = 1
    written = mlx_tensors(checkpoint, tower)
    folder.mkdir()
    if tower:
        config = multimodal_json(tower, checkpoint, config)
        write_json(folder / PREPROCESSOR, preprocessor_json(tower))
    config |= {"general": dict(checkpoint.about)} | _rotation_settings(written)
    if packings := _write_weights(written, folder / "model.safetensors"):
        usual = Counter(packings.values()).most_common(1)[0][0]
        others = {layer: packing.settings() for layer, packing in packings.items() if packing != usual}
        config["quantization"] = config["quantization_config"] = usual.settings() | others
    if checkpoint.vocabulary:
        config |= write_vocabulary(checkpoint.vocabulary, folder, checkpoint.path)
    write_json(folder / "config.json", config)


def _rotation_settings(written: Mapping[str, Written]) -> dict[str, Any]:
    """The list of rotated layers, as PrismML's configs have it."""
    modules = []
    for name, entry in written.items():
        if isinstance(spec := entry.tensor.spec, PackedWeight) and spec.rotation:
            if spec.rotation.kind != "sylvester":
                raise JaxqError(f"MLX cannot hold the rotation of tensor {entry.name!r}; use --format orbax")
            path, block = name.removesuffix(".weight"), spec.rotation.block
            modules.append(
                {"path": path, "block": block, "embedding": entry.name == EMBEDDING, "dtype": "float16"}
            )
    if not modules:
        return {}
    message = f"{len(modules)} layers rotate their input: jaxq reads their signs, but mlx-lm will refuse them"
    warnings.warn(message, JaxqWarning, stacklevel=3)
    return {"schema_version": 2, "modules": modules}


def _write_weights(written: Mapping[str, Written], path: Path) -> dict[str, _Packing]:
    """Gives each packed layer's settings."""
    packings, widened = {}, []

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in read_each({name: entry.tensor for name, entry in written.items()}):
            if not isinstance(tensor, PackedWeight):
                yield name, tensor.reshape(written[name].shape)
                continue
            layer = name.removesuffix(".weight")
            packings[layer], parts = _layer(written[name], tensor)
            yield from ((f"{layer}.{part}", array) for part, array in parts.items())
            if packings[layer].bits > tensor.code.bits:
                widened.append(f"{layer} ({tensor.code.bits}-bit) in {packings[layer].bits} bits")

    packed = [name for name, entry in written.items() if isinstance(entry.tensor.spec, PackedWeight)]
    most_names = [*written, *(f"{name}.{part}" for name in packed for part in _PARTS)]
    safetensors.write_file(path, arrays(), most_names, {"format": "mlx"})
    warn_of_widening("MLX", widened)
    return packings


def _can_hold(weight: PackedWeight) -> bool:
    rows = weight.shape[:1]
    return weight.order is None and bool(_in_float_mode(weight, rows) or _in_affine_mode(weight, rows))


def _layer(entry: Written, weight: PackedWeight) -> tuple[_Packing, dict[str, np.ndarray]]:
    """A packed layer's settings, and its arrays by the last parts of their names."""
    leading, held = entry.shape[:-1], None
    # MLX has no place for a permutation of the input.
    if weight.order is None:
        held = _in_float_mode(weight, leading) or _in_affine_mode(weight, leading)
    if held is None:
        bits = weight.code.bits
        raise cannot_hold("MLX", entry.name, weight, f"int{bits}" if bits in (2, 3, 4) else "int8", 32)
    packing, arrays = held
    if weight.rotation:
        arrays["signs"] = weight.rotation.signs(weight.shape[1])
    return packing, arrays


def _in_float_mode(weight: PackedWeight, leading: tuple[int, ...]) -> tuple[_Packing, dict[str, Any]] | None:
    own = weight.code, weight.group_size, weight.scaling
    for mode in FLOAT_MODES:
        kind = WEIGHT_TYPES[mode]
        if own != (kind.code, kind.group_size, kind.scaling):
            continue
        packing = _Packing(weight.group_size, weight.code.bits, mode)
        arrays = {"weight": weight.codes.reshape(*leading, -1), "scales": weight.scales.reshape(*leading, -1)}
        if (weight.super_scales == 1).all():
            return packing, arrays
        # mlx-lm has a scale above the groups' only for stacks of experts.
        if mode == "nvfp4" and len(leading) == 2:
            by_expert = weight.super_scales.astype(np.float32).reshape(leading)
            largest = by_expert[:, :1] * NVFP4_RANGE
            if (largest / NVFP4_RANGE == by_expert).all():
                return packing, arrays | {"global_scale": largest[:, 0]}
    return None


def _in_affine_mode(weight: PackedWeight, leading: tuple[int, ...]) -> tuple[_Packing, dict[str, Any]] | None:
    own = (weight.scales if weight.super_scales is None else weight.super_scales).dtype
    # float32 scales make MLX compute in float32, so signs from holo go back to their 16 bits.
    dtypes = [np.float16 if weight.code.bits == 1 and own == np.float32 else own, np.float32]
    group_size = math.gcd(weight.group_size, max(GROUP_SIZES))
    for bits in BITS if group_size in GROUP_SIZES else ():
        if affine := repack(weight, Code("unsigned", bits), group_size, dtypes):
            arrays = {"weight": affine.codes, "scales": affine.scales, "biases": affine.biases}
            return _Packing(group_size, bits), {key: a.reshape(*leading, -1) for key, a in arrays.items()}
    return None
