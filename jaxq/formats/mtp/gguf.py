"""A head in GGUF: one more block after the decoder's, in the model's file or in an `mtp-` file."""

import dataclasses
import re
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Checkpoint, OpenHead, StoredTensor
from jaxq.formats.gguf.names import gguf_tensors, model_name
from jaxq.formats.gguf.tensors import open_tensors
from jaxq.formats.hub.projectors import head_for
from jaxq.formats.mtp.tensors import as_head, as_trunk, checked_head, may_have_head, one_layer
from jaxq.formats.tensors.model_form import Tensors, Written, converted, in_model_form
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.families import FAMILIES

# The tensors outside the head's block, as if the head were a decoder of one layer.
_NAMES = {
    "model.fc.weight": "blk.0.nextn.eh_proj.weight",
    "model.pre_fc_norm_embedding.weight": "blk.0.nextn.enorm.weight",
    "model.pre_fc_norm_hidden.weight": "blk.0.nextn.hnorm.weight",
    "model.norm.weight": "blk.0.nextn.shared_head_norm.weight",
}
# Some files repeat the decoder's two tables for the head.
_COPIES = ("blk.0.nextn.embed_tokens.weight", "blk.0.nextn.shared_head_head.weight")
_IN_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.(.*)")


def head_within(path: Path, stored: Mapping[str, StoredTensor], config: DecoderConfig) -> OpenHead | None:
    own = _after_the_decoder(stored, config) if may_have_head(config) else {}
    return cache(partial(_read, path, own, config)) if own else None


def head_beside(path: Path, config: DecoderConfig) -> OpenHead | None:
    """The `mtp-` file that goes with the model at `path`, whose folder may be named for its type."""
    if not may_have_head(config):
        return None
    folder = path.absolute().parent
    patterns = "*.gguf", "[mM][tT][pP]/*.gguf"
    files = [file for near in (folder, folder.parent) for pattern in patterns for file in near.glob(pattern)]
    names = [file.relative_to(folder.parent).as_posix() for file in files]
    name = head_for(path.absolute().relative_to(folder.parent).as_posix(), names)
    return cache(partial(open_gguf_head, folder.parent / name, config)) if name else None


def open_gguf_head(path: Path, config: DecoderConfig) -> Tensors:
    if not (own := _after_the_decoder(open_tensors(path)[1], config)):
        raise JaxqError(f"{path} has no multi-token head for a model of {config.num_hidden_layers} layers")
    return _read(path, own, config)


def gguf_head_tensors(checkpoint: Checkpoint, head: Tensors) -> dict[str, Written]:
    config = checkpoint.config
    alone = dataclasses.replace(checkpoint, config=one_layer(config), tensors=as_trunk(head))
    return {
        _NAMES.get(entry.name, name).replace("blk.0.", f"blk.{config.num_hidden_layers}."): entry
        for name, entry in gguf_tensors(alone).items()
    }


def head_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that a head changes in a decoder's `metadata`."""
    prefix = metadata["general.architecture"]
    return {
        f"{prefix}.block_count": metadata[f"{prefix}.block_count"] + 1,
        f"{prefix}.nextn_predict_layers": 1,
        f"{prefix}.attention.recurrent_layers": [*metadata[f"{prefix}.attention.recurrent_layers"], False],
    }


def _after_the_decoder(stored: Mapping[str, StoredTensor], config: DecoderConfig) -> Tensors:
    """The tensors of the later blocks, numbered from zero."""
    own = {}
    for name, tensor in stored.items():
        if (block := _IN_BLOCK.fullmatch(name)) and (number := int(block[1]) - config.num_hidden_layers) >= 0:
            own[f"blk.{number}.{block[2]}"] = tensor
    return own


def _read(path: Path, own: Tensors, config: DecoderConfig) -> Tensors:
    form, ours = FAMILIES[config.model_type].gguf, {theirs: name for name, theirs in _NAMES.items()}
    trunk = {
        ours.get(name) or model_name(name, form) or name: tensor
        for name, tensor in own.items()
        if name not in _COPIES
    }
    head = checked_head(as_head(in_model_form(trunk, one_layer(config))), config, path)
    return {name: converted(name, tensor, form.conversions, config, "read") for name, tensor in head.items()}
