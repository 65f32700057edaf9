"""What `jaxq inspect` says of a set of tensors, and of each kind of manifest on its own."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import Spec, spec_bytes
from jaxq.formats.files import inside, opened, parse_json, read_text
from jaxq.formats.gguf.tensors import packed_entries
from jaxq.formats.hf import brevitas, mlx
from jaxq.formats.hf.safetensors import DTYPES_BY_NAME
from jaxq.formats.holo import manifest as holo_manifest
from jaxq.formats.holo.reader import open_holo_manifest
from jaxq.formats.opening import check_decoder
from jaxq.formats.tensors.repack import kind_of
from jaxq.kernels.weights.narrowing import describe_narrow
from jaxq.kernels.weights.packed import Code, PackedWeight
from jaxq.models.language.config import DecoderConfig

Summary = dict[str, Any]


def totals(specs: Iterable[Spec]) -> Summary:
    specs = list(specs)
    return {
        "tensors": len(specs),
        "parameters": sum(math.prod(spec.shape) for spec in specs),
        "bytes": sum(map(spec_bytes, specs)),
        "types": dict(Counter(map(kind_of, specs)).most_common()),
    }


def memory_summary(specs: Iterable[Spec]) -> Summary:
    """The bytes in a CPU's memory, and on an accelerator where they are more. No device is opened."""
    specs = list(specs)
    narrow = (describe_narrow(s) if isinstance(s, PackedWeight) and s.compact else s for s in specs)
    on_cpu, elsewhere = sum(map(spec_bytes, narrow)), sum(map(spec_bytes, specs))
    return {"bytes_in_memory": on_cpu} | (
        {"bytes_on_an_accelerator": elsewhere} if elsewhere > on_cpu else {}
    )


def gguf_types(path: Path) -> Summary:
    """A GGUF file's packed tensors by their own type, and what those cost that an accelerator widens."""
    counts: Counter[str] = Counter()
    stored: Counter[str] = Counter()
    held: Counter[str] = Counter()
    for entry, kind in packed_entries(path):
        counts[kind.name] += 1
        if kind.is_widened:
            stored[kind.name] += kind.stored_bytes(math.prod(entry.shape))
            held[kind.name] += kind.describe(math.prod(entry.shape[:-1]), entry.shape[-1]).nbytes
    costs = [f"{name}: {stored[name]:,} bytes take {held[name]:,} on an accelerator" for name in stored]
    return {"gguf_types": dict(counts.most_common())} | ({"widened": "; ".join(costs)} if costs else {})


def decoder_summary(config: DecoderConfig) -> Summary:
    return {
        "architecture": config.model_type,
        "layers": config.num_hidden_layers,
        "width": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": config.head_dim,
        "vocabulary": config.vocab_size,
        "tied_head": config.tie_word_embeddings,
    }


def manifest_summary(path: Path) -> Summary:
    """Recognises a manifest by its content, and checks what it can with no weights at hand."""
    contents = parse_json(read_text(path), path)
    if isinstance(contents, list):
        contents = {"model": {"tensors": contents}}
    manifest = Fields(contents, str(path))
    entries = list(manifest.values.values())
    if str(contents.get("format")).startswith("holo-"):
        return _holo(manifest, path)
    if isinstance(contents.get("layers"), list):
        return _mlx_snapshot(manifest)
    if entries and all(isinstance(entry, dict) for entry in entries):
        if all("tensors" in entry for entry in entries):
            return _by_component("tensor-list", contents, lambda name: _tensor_list(manifest.child(name)))
        if any("act_scale" in entry for entry in entries):
            return _brevitas(path, len(entries))
    raise JaxqError(
        f"{path}: not a manifest that jaxq knows: holo's, an MLX quantization.json, "
        "a Brevitas quant_params.json or a list of tensors"
    )


def _holo(manifest: Fields, path: Path) -> Summary:
    checkpoint = open_holo_manifest(manifest)
    check_decoder(checkpoint)
    summary = totals(tensor.spec for tensor in checkpoint.tensors.values())
    stored = {block.kappa: block.stored or 0 for block in holo_manifest.folder_blocks(manifest).values()}
    with opened(path) as file:
        pin = holo_manifest.sha256(file.read())
    fingerprint = manifest.child("frame", {}).text("fingerprint", None)
    return {
        "format": "holo",
        "name": manifest.text("model", None),
        **summary,
        "bytes": sum(stored.values()),
        "bytes_in_memory": summary["bytes"],
        **decoder_summary(checkpoint.config),
        "root": manifest.text("root"),
        "fingerprint": fingerprint,
        "pin": pin,
        "checked": f"the manifest alone: root, {'fingerprint, ' if fingerprint else ''}names and shapes",
    }


def _mlx_snapshot(manifest: Fields) -> Summary:
    components: dict[str, list[Fields]] = {}
    for layer in manifest.children("layers"):
        components.setdefault(layer.text("component", "model"), []).append(layer)

    def specs(component: str) -> list[Spec]:
        _require_distinct(components[component])
        packing = mlx.snapshot_quantization(manifest, component)
        return [
            _mlx_layer(layer, *mlx.layer_packing(packing, layer.text("name")))
            for layer in components[component]
        ]

    return _by_component("mlx", components, specs) | {
        "note": "quantized layers only; bytes assume float32 scales, whose type the manifest omits"
    }


def _mlx_layer(layer: Fields, bits: int, group_size: int) -> PackedWeight:
    shape = layer.shape("shape") if "shape" in layer else (layer.size("out_dim"), layer.size("in_dim"))
    if len(shape) != 2 or shape != (layer.size("out_dim", shape[0]), layer.size("in_dim", shape[1])):
        raise layer.error(f"the shape {list(shape)} should be [out_dim, in_dim]")
    rows, columns = shape
    if columns % group_size:
        raise layer.error(f"groups of {group_size} do not divide a row of {columns}")
    for key in ("file", "quant_file"):
        if key in layer:
            inside(Path(), layer.text(key), layer.where)
    return PackedWeight.abstract((rows, columns), Code("unsigned", bits), group_size, np.float32)


def _tensor_list(component: Fields) -> list[Spec]:
    entries, specs = component.children("tensors"), []
    _require_distinct(entries)
    for entry in entries:
        if (dtype := entry.text("dtype")) not in DTYPES_BY_NAME:
            raise entry.error(f"the type {brief(dtype)} is not supported")
        specs.append(spec := jax.ShapeDtypeStruct(entry.shape("shape"), DTYPES_BY_NAME[dtype]))
        _require_stated(entry, {"numel": spec.size, "nbytes": spec_bytes(spec)})
    summed = totals(specs)
    keys = {"tensor_count": "tensors", "parameter_count": "parameters", "total_size": "bytes"}
    _require_stated(component, {key: summed[total] for key, total in keys.items()})
    return list(specs)


def _brevitas(path: Path, entries: int) -> Summary:
    params = brevitas.read_quant_params(path)
    scales = sum(map(len, params.scales.values()))
    return {
        "format": "brevitas",
        "tensors": scales,
        "parameters": scales,
        "bytes": 4 * scales,
        "entries": entries,
        "attention_layers": len(params.scales),
        "float_layers": len(params.float_layers),
        "note": "no weights: its tensors are the float32 scales of attention",
        "checked": "the manifest alone: its scales",
    }


def _by_component(format: str, names: Iterable[str], specs_of: Callable[[str], list[Spec]]) -> Summary:
    specs = {name: specs_of(name) for name in names}
    return {
        "format": format,
        **totals(spec for component in specs.values() for spec in component),
        "components": {name: len(component) for name, component in specs.items()},
        "checked": "the manifest alone: its names, shapes and counts agree",
    }


def _require_distinct(entries: list[Fields]) -> None:
    seen = set()
    for entry in entries:
        if entry.text("name") in seen:
            raise entry.error(f"{brief(entry.text('name'))} is listed twice")
        seen.add(entry.text("name"))


def _require_stated(fields: Fields, actual: Mapping[str, int]) -> None:
    for key, value in actual.items():
        if fields.count(key, value) != value:
            raise fields.error(f"{key} is {fields.count(key)}, but the shapes give {value}")
