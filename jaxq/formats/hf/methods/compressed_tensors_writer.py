"""Writing a folder's weights for transformers and vLLM, with the packed ones as compressed-tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Spec, read_each
from jaxq.formats.hf import safetensors
from jaxq.formats.tensors.model_form import Written
from jaxq.formats.tensors.repack import kind_of, with_shared_scale
from jaxq.kernels.weights.bits import pack_bits
from jaxq.kernels.weights.codes import E2M1
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.rows import take_rows

_INTEGERS, _FP8, _NVFP4 = "pack-quantized", "float-quantized", "nvfp4-pack-quantized"
_SUFFIXES = ("_packed", "_scale", "_shape", "_zero_point", "_global_scale")
# vLLM joins these layers, and then has one NVFP4 scale for them all.
_JOINED = re.compile(
    r"(.*)\.(?:([qkv]_proj|query|key|value)|(gate_proj|up_proj)|(in_proj_qkv|in_proj_z))\.weight"
)
_BLOCK = re.compile(r"(?:.*\.)?(layers?)\.([0-9]+)\.(.+)")
_WIDEST_GROUP = 128


class WeightScheme(NamedTuple):
    """A `group_size` of None is a whole row."""

    format: str
    bits: int
    group_size: int | None
    symmetric: bool = True

    def settings(self) -> dict[str, Any]:
        is_fp4 = self.format == _NVFP4
        return {
            "num_bits": self.bits,
            "type": "int" if self.format == _INTEGERS else "float",
            "symmetric": self.symmetric,
            "strategy": "tensor_group" if is_fp4 else "group" if self.group_size else "channel",
            "group_size": self.group_size,
            "dynamic": False,
        }


def write_weights(
    written: Mapping[str, Written], path: Path, in_floats: Sequence[str], pools: bool
) -> dict[str, Any]:
    """Gives what `config.json` must say. A stack of experts whose name ends in `.weight` is written apart.

    `in_floats` are patterns for the modules that stay in floats, beside the decoder's own that are dense.
    A model that `pools` is unpacked as transformers loads it, and that takes one scheme for all layers:
    sentence-transformers passes over the hook that would unpack it later.
    """
    schemes = {name: _scheme(entry) for name, entry in written.items() if _is_packed(entry.tensor.spec)}
    own = {
        name: entry
        for name, entry in written.items()
        if not any(re.match(other, name) for other in in_floats)
    }
    schemes |= _common_to_experts(own, schemes)
    if pools:
        schemes |= _one_scheme(own, schemes)

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in _read_with_shared_scales(written, schemes):
            names = _names(name, written[name])
            if name not in schemes:
                shape = written[name].shape[_is_stack(name) :]
                yield from zip(names, tensor.reshape(len(names), *shape), strict=True)
                continue
            rows = tensor.shape[0] // len(names)
            for index, own in enumerate(names):
                parts = _parts(take_rows(tensor, slice(index * rows, (index + 1) * rows)), schemes[name])
                yield from ((own + suffix, array) for suffix, array in parts.items())

    most_names = [
        own + suffix
        for name, entry in written.items()
        for own in _names(name, entry)
        for suffix in (_SUFFIXES if name in schemes else [""])
    ]
    safetensors.write_file(path, arrays(), most_names, {"format": "pt"})
    if not schemes:
        return {}
    return {
        "quantization_config": _settings(own, schemes, in_floats) | ({"dequantize": True} if pools else {})
    }


def cannot_hold(entry: Written, cause: str = "") -> JaxqError:
    spec = entry.tensor.spec
    recipe = "w8a16" if isinstance(spec, PackedWeight) and spec.code.bits > 4 else "w4a16"
    return JaxqError(
        f"hf cannot hold the values of tensor {entry.name!r} ({cause or kind_of(spec)}): round them with "
        f"--quantize {recipe}, or unpack them with --quantize bf16"
    )


def _is_packed(spec: Spec) -> bool:
    return isinstance(spec, PackedWeight)


def _is_stack(name: str) -> bool:
    return ".experts." in name and name.endswith(".weight")


def _names(name: str, entry: Written) -> list[str]:
    if not _is_stack(name):
        return [name]
    return [name.replace(".experts.", f".experts.{expert}.") for expert in range(entry.shape[0])]


def _scheme(entry: Written) -> WeightScheme:
    spec: Any = entry.tensor.spec
    code, is_plain = spec.code, not spec.is_transformed and spec.biases is None
    if is_plain and (code, spec.group_size, spec.scale_code) == (E2M1, 16, "e4m3"):
        return WeightScheme(_NVFP4, 4, 16)
    if is_plain and code.kind == "float8_e4m3fn" and spec.has_one_group:
        return WeightScheme(_FP8, 8, None)
    if is_plain and (code.kind, spec.scaling) in (("centered", "float"), ("unsigned", "zero-point")):
        by_row = spec.has_one_group and (spec.group_size > _WIDEST_GROUP or _WIDEST_GROUP % spec.group_size)
        return WeightScheme(_INTEGERS, code.bits, None if by_row else spec.group_size, spec.zeros is None)
    raise cannot_hold(entry)


def _common_to_experts(
    written: Mapping[str, Written], schemes: Mapping[str, WeightScheme]
) -> dict[str, WeightScheme]:
    """Both runtimes read all experts by one scheme."""
    stacks = list(filter(_is_stack, written))
    if not (packed := {name: schemes[name] for name in stacks if name in schemes}):
        return {}
    if len(packed) < len(stacks):
        raise cannot_hold(written[min(packed)], "only some of the experts are packed")
    if not all(scheme.symmetric for scheme in packed.values()):
        raise cannot_hold(written[min(packed)], "transformers reads no zero points for experts")
    return _one_scheme(written, packed)


def _one_scheme(
    written: Mapping[str, Written], schemes: Mapping[str, WeightScheme]
) -> dict[str, WeightScheme]:
    """Splits wider groups to the narrowest size, which changes no value."""
    if len(set(schemes.values())) <= 1:
        return {}
    if len({scheme._replace(group_size=None) for scheme in schemes.values()}) > 1:
        raise cannot_hold(written[min(schemes)], "transformers needs one type for it and its like")
    group_size = math.gcd(*(getattr(written[name].tensor.spec, "group_size", 0) for name in schemes))
    return {name: scheme._replace(group_size=group_size) for name, scheme in schemes.items()}


def _read_with_shared_scales(
    written: Mapping[str, Written], schemes: Mapping[str, WeightScheme]
) -> Iterator[tuple[str, Any]]:
    """Each tensor in turn. NVFP4 layers that vLLM joins are held back until they can be given one scale."""
    sets = defaultdict(list)
    for name in written:
        joined = _JOINED.fullmatch(name) if name in schemes and schemes[name].format == _NVFP4 else None
        sets[(joined[1], joined.lastindex) if joined else name].append(name)
    tensors = read_each({name: written[name].tensor for names in sets.values() for name in names})
    for names in sets.values():
        values: Any = [next(tensors)[1] for _ in names]
        if getattr(values[0], "scale_code", None) and not (values := with_shared_scale(values)):
            raise cannot_hold(written[names[0]], "its NVFP4 scale differs from row to row or layer to layer")
        yield from zip(names, values, strict=True)
    next(tensors, None)  # This ends its progress bar.


def _parts(weight: PackedWeight, scheme: WeightScheme) -> dict[str, np.ndarray]:
    """A layer's arrays, by what follows `.weight` in their names. The codes are the same stream of bits."""
    columns = weight.shape[1]
    as_bytes = np.ascontiguousarray(weight.codes).view(np.uint8)[:, : columns * scheme.bits // 8]
    if scheme.format == _FP8:
        return {"": as_bytes.view(ml_dtypes.float8_e4m3fn), "_scale": weight.scales}
    if scheme.format == _NVFP4:
        return {
            "_packed": as_bytes,
            "_scale": weight.scales.view(ml_dtypes.float8_e4m3fn),
            "_global_scale": 1 / weight.super_scales[0].astype(np.float32),
        }
    repeats = weight.group_size // (scheme.group_size or columns)
    parts = {
        "_packed": weight.codes.view(np.int32),
        "_scale": weight.scales.repeat(repeats, axis=1),
        "_shape": np.array(weight.shape, np.int64),
    }
    if weight.zeros is not None:
        parts["_zero_point"] = pack_bits(weight.zeros.repeat(repeats, axis=1).T, scheme.bits).T.astype(
            np.int32
        )
    return parts


def _settings(
    written: Mapping[str, Written], schemes: Mapping[str, WeightScheme], in_floats: Sequence[str]
) -> dict[str, Any]:
    layers = defaultdict(list)
    for name, scheme in schemes.items():
        layers[scheme].append(name)
    groups = {
        f"group_{index}": {
            # With several groups, vLLM would give a class's scheme to every layer that it has joined.
            "targets": _patterns(names) if len(layers) > 1 else ["Linear"],
            "weights": scheme.settings(),
            "input_activations": None,
            "format": scheme.format,
        }
        for index, (scheme, names) in enumerate(layers.items())
    }
    dense = [
        name
        for name, entry in written.items()
        if name not in schemes and (len(entry.shape) == 2 or ".experts." in name)
    ]
    formats = {scheme.format for scheme in layers}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": list(dict.fromkeys([*(f"re:{pattern}" for pattern in in_floats), *_patterns(dense)])),
    }


def _patterns(names: Iterable[str]) -> list[str]:
    """Targets for these tensors' modules. They leave the prefix open, since each runtime has its own."""
    patterns, blocks = [], defaultdict(list)
    for name in names:
        module = name.removesuffix(".weight")
        if ".experts." in name:
            patterns.append(r"re:.*\.experts(\..*)?$")
        elif block := _BLOCK.fullmatch(module):
            blocks[block[1], block[3]].append(block[2])
        else:
            patterns.append(rf"re:(.*\.)?{module.rpartition('.')[2]}$")
    for (word, layer), numbers in blocks.items():
        patterns.append(rf"re:(.*\.)?{word}\.({'|'.join(sorted(numbers, key=int))})\.{re.escape(layer)}$")
    return list(dict.fromkeys(patterns))
