"""Writing a folder for mlx-lm. With no packed tensor it is an ordinary Hugging Face folder."""

from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq.formats.checkpoint import Checkpoint, read_each
from jaxq.formats.files import write_json
from jaxq.formats.hf import safetensors
from jaxq.formats.hf.config import config_json
from jaxq.formats.hf.mlx import BITS, GROUP_SIZES
from jaxq.formats.hf.vocabulary import write_vocabulary
from jaxq.formats.repack import cannot_hold, repack
from jaxq.kernels.packed import Code, PackedWeight

# More than a header's entry takes, apart from its name.
_ENTRY_BYTES = 128


def write_mlx(checkpoint: Checkpoint, folder: Path) -> None:
    config = config_json(checkpoint.config, checkpoint.path) | {"general": dict(checkpoint.about)}
    folder.mkdir()
    if packings := _write_weights(checkpoint, folder / "model.safetensors"):
        usual = Counter(packings.values()).most_common(1)[0][0]
        others = {layer: _packing(*packing) for layer, packing in packings.items() if packing != usual}
        config["quantization"] = config["quantization_config"] = _packing(*usual) | others
    if checkpoint.vocabulary:
        config |= write_vocabulary(checkpoint.vocabulary, folder, checkpoint.path)
    write_json(folder / "config.json", config)


def _packing(group_size: int, bits: int) -> dict[str, Any]:
    return {"group_size": group_size, "bits": bits}


def _write_weights(checkpoint: Checkpoint, path: Path) -> dict[str, tuple[int, int]]:
    """Gives each packed layer's group size and bits."""
    specs, packings = {}, {}
    # The scales' type depends on their values, so the header goes in last.
    room = 64 + sum(
        (len(name) + _ENTRY_BYTES) * (3 if isinstance(t.spec, PackedWeight) else 1)
        for name, t in checkpoint.tensors.items()
    )
    room += -room % 8
    with path.open("wb") as file:
        file.seek(room)
        for name, tensor in read_each(checkpoint.tensors):
            arrays: dict[str, Any] = {name: tensor}
            if isinstance(tensor, PackedWeight):
                layer, weight = name.removesuffix(".weight"), _affine(name, tensor)
                arrays = {
                    name: weight.codes,
                    f"{layer}.scales": weight.scales,
                    f"{layer}.biases": weight.biases,
                }
                packings[layer] = weight.group_size, weight.code.bits
            for key, array in arrays.items():
                specs[key] = jax.ShapeDtypeStruct(array.shape, array.dtype)
                file.write(np.ascontiguousarray(array).view(np.uint8).data)
        file.seek(0)
        file.write(safetensors.header_bytes(specs, {"format": "mlx"}, room))
    return packings


def _affine(name: str, weight: PackedWeight) -> PackedWeight:
    code = Code("unsigned", min(bits for bits in BITS if bits >= weight.code.bits))
    own = (weight.scales if weight.super_scales is None else weight.super_scales).dtype
    # float32 scales make MLX compute in float32, so signs from holo go back to their 16 bits.
    dtypes = [np.float16 if code.bits == 1 and own == np.float32 else own, np.float32]
    for group_size in GROUP_SIZES:
        if repacked := repack(weight, code, group_size, dtypes):
            return repacked
    raise cannot_hold("MLX", name, weight, f"int{code.bits}" if code.bits in (2, 3, 4) else "int8", 32)
