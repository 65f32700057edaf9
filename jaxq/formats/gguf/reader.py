"""Opening a GGUF file, whole or split."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import jax
import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import (
    EMBEDDING,
    HEAD,
    Checkpoint,
    StoredTensor,
    Tensor,
    by_rows,
    empty_rows,
    require_finite,
    stored_array,
)
from jaxq.formats.files import Fields, brief, file_size, read_array, truncated
from jaxq.formats.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, BlockType
from jaxq.formats.gguf.header import Header, TableEntry, aligned, read_header
from jaxq.formats.gguf.model import (
    CONFIG_KEYS,
    ROPE_DIVISORS,
    is_reordered,
    model_name,
    read_about,
    read_rope_scaling,
    reorder_rows,
)
from jaxq.formats.gguf.tokenizer import read_vocabulary
from jaxq.formats.hf.config import architecture, checked
from jaxq.formats.host_bits import slabs
from jaxq.formats.shards import shards_of
from jaxq.kernels.packed import PackedWeight
from jaxq.models.language.config import DecoderConfig
from jaxq.models.rope import Divided, Yarn

# Newer than the `gguf` package, or only in PrismML's fork of llama.cpp.
_OTHER_TYPES = {42: "Q2_0", 142: "PQ2_0", 143: "PTQ1_0"}


def open_gguf(path: Path) -> Checkpoint:
    headers = {path: read_header(path)}
    if (count := headers[path].metadata.count("split.count", 1)) > 1:
        headers = {shard: headers.get(shard) or read_header(shard) for shard in shards_of(path)}
        if len(headers) != count:
            raise JaxqError(f"{path}: one of {count} shards; keep them together under their published names")
    metadata = next(iter(headers.values())).metadata
    architecture(metadata, "general.architecture")
    stored: dict[str, StoredTensor] = {}
    for shard, header in headers.items():
        for name, tensor in _tensors(shard, header):
            if stored.setdefault(name, tensor) is not tensor:
                raise JaxqError(f"{shard}: tensor {brief(name)} is also in {stored[name].file}")
    divisors = stored.pop(ROPE_DIVISORS, None)
    tensors = {model_name(name, tensor.file): tensor for name, tensor in stored.items()}
    config = _config(metadata, tensors)
    if divisors:
        config = _with_divisors(config, divisors)
    return Checkpoint(
        format="gguf",
        path=str(path),
        config=config,
        vocabulary=read_vocabulary(metadata),
        tensors={name: _in_order(name, tensor, config) for name, tensor in tensors.items()},
        about=read_about(metadata),
    )


def _in_order(name: str, tensor: StoredTensor, config: DecoderConfig) -> StoredTensor:
    if not is_reordered(name, config):
        return tensor
    return StoredTensor(
        tensor.spec, lambda: reorder_rows(name, tensor.read(), config, to_gguf=False), tensor.file
    )


def _config(metadata: Fields, tensors: Mapping[str, StoredTensor]) -> DecoderConfig:
    model_type = architecture(metadata, "general.architecture")
    key = {field: f"{model_type}.{name}" for field, name in CONFIG_KEYS.items()}
    if EMBEDDING not in tensors:
        raise metadata.error("missing tensor 'token_embd.weight'")
    width, heads = metadata.size(key["hidden_size"]), metadata.size(key["num_attention_heads"])
    head_dim, context = (
        metadata.size(key["head_dim"], width // heads),
        metadata.size(key["max_position_embeddings"]),
    )
    rows = len(metadata.items("tokenizer.ggml.tokens", str, [])) or tensors[EMBEDDING].spec.shape[0]
    config = DecoderConfig(
        model_type=model_type,
        vocab_size=rows,
        hidden_size=width,
        intermediate_size=metadata.size(key["intermediate_size"]),
        num_hidden_layers=metadata.size(key["num_hidden_layers"]),
        num_attention_heads=heads,
        num_key_value_heads=metadata.size(key["num_key_value_heads"], heads),
        head_dim=head_dim,
        max_position_embeddings=context,
        rms_norm_eps=metadata.number(key["rms_norm_eps"]),
        rope_theta=metadata.number(key["rope_theta"], 10000.0),
        rope_scaling=read_rope_scaling(metadata, model_type, head_dim, context),
        tie_word_embeddings=HEAD not in tensors,
        qkv_bias=model_type == "qwen2" or "model.layers.0.self_attn.q_proj.bias" in tensors,
        output_bias="model.layers.0.self_attn.o_proj.bias" in tensors,
        mlp_bias="model.layers.0.mlp.up_proj.bias" in tensors,
    )
    return checked(config, metadata)


def _with_divisors(config: DecoderConfig, stored: StoredTensor) -> DecoderConfig:
    if isinstance(config.rope_scaling, Yarn):
        raise JaxqError(f"{stored.file}: {ROPE_DIVISORS} together with YaRN is not supported")
    pairs = config.head_dim // 2
    divisors = np.asarray(stored.read(), np.float64) if stored.spec.shape == (pairs,) else np.zeros(1)
    if not np.all(np.isfinite(divisors) & (divisors > 0)):
        raise JaxqError(f"{stored.file}: corrupt: {ROPE_DIVISORS} should be {pairs} positive numbers")
    if isinstance(config.rope_scaling, Divided):
        divisors *= config.rope_scaling.factors
    return dataclasses.replace(config, rope_scaling=Divided(tuple(divisors.tolist())))


def _tensors(path: Path, header: Header) -> Iterator[tuple[str, StoredTensor]]:
    # First, since the size of an unknown type would put the blame on the next tensor's offset.
    for entry in header.table:
        if entry.type_id not in FLOAT_TYPES and entry.type_id not in BLOCK_TYPES:
            raise _unsupported(path, entry)
    size, end = file_size(path), 0
    for entry in sorted(header.table, key=lambda entry: entry.offset):
        what, start = f"tensor {brief(entry.name)}", header.data_start + entry.offset
        if entry.offset != aligned(end, header.alignment):
            raise JaxqError(f"{path}: corrupt: {what} does not begin where the tensor before it ends")
        if kind := BLOCK_TYPES.get(entry.type_id):
            if len(entry.shape) != 2 or entry.shape[1] % kind.block_size:
                raise JaxqError(f"{path}: corrupt: {what} of shape {list(entry.shape)} cannot be {kind.name}")
            end = entry.offset + math.prod(entry.shape) // kind.block_size * kind.dtype.itemsize
            spec = kind.describe(*entry.shape)
            tensor = by_rows(spec, partial(_read_blocks, path, start, entry.name, kind, spec), str(path))
        else:
            dtype = FLOAT_TYPES[entry.type_id]
            end = entry.offset + math.prod(entry.shape) * dtype.itemsize
            tensor = stored_array(path, start, jax.ShapeDtypeStruct(entry.shape, dtype), what)
        if header.data_start + end > size:
            raise truncated(path, what)
        yield entry.name, tensor


def _read_blocks(
    path: Path, origin: int, name: str, kind: BlockType, spec: PackedWeight, start: int, stop: int
) -> Tensor:
    weight = empty_rows(spec, stop - start)
    in_row = spec.shape[1] // kind.block_size
    for rows in slabs(weight.shape, kind.code.bits):
        offset = origin + (start + rows.start) * in_row * kind.dtype.itemsize
        blocks = read_array(path, offset, (rows.stop - rows.start, in_row), kind.dtype, f"tensor {name!r}")
        for whole, part in zip(jax.tree.leaves(weight), jax.tree.leaves(kind.decode(blocks)), strict=True):
            whole[rows] = part
    return require_finite(weight, path, name)


def _unsupported(path: Path, entry: TableEntry) -> JaxqError:
    from gguf import GGMLQuantizationType

    names = {kind.value: kind.name for kind in GGMLQuantizationType} | _OTHER_TYPES
    supported = ", ".join(names[id] for id in (*FLOAT_TYPES, *BLOCK_TYPES))
    return JaxqError(
        f"{path}: tensor {brief(entry.name)} has type {names.get(entry.type_id, entry.type_id)}, "
        f"which is not supported; choose a file with only {supported}"
    )
