"""A head in safetensors: among a folder's tensors, or in a file of its own."""

import re
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

from jaxq.formats.checkpoint import OpenHead, StoredTensor
from jaxq.formats.files import read_fields
from jaxq.formats.hf.names import model_tensors
from jaxq.formats.hf.weights import open_weights
from jaxq.formats.hub.projectors import head_for
from jaxq.formats.mtp.tensors import as_head, checked_head, may_have_head, one_layer
from jaxq.formats.tensors.model_form import Tensors, converted
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.families import FAMILIES

_STORED_PREFIX = re.compile(r"^(language_model\.|model\.)*mtp\.")


def head_in_folder(
    folder: Path, stored: Mapping[str, StoredTensor], config: DecoderConfig
) -> OpenHead | None:
    """`stored` has the folder's tensors. A head's own file may be missing from its index."""
    if not may_have_head(config):
        return None
    if any(map(_STORED_PREFIX.match, stored)):
        return cache(partial(_read, folder, stored, config))
    name = head_for("config.json", [file.name for file in folder.glob("*.safetensors")])
    return cache(partial(open_safetensors_head, folder / name, config)) if name else None


def open_safetensors_head(path: Path, config: DecoderConfig) -> Tensors:
    _, stored = open_weights(path, read_fields(path.parent / "config.json", optional=True))
    return _read(path, stored, config)


def _read(path: Path, stored: Mapping[str, StoredTensor], config: DecoderConfig) -> Tensors:
    own = {_STORED_PREFIX.sub("model.", name): t for name, t in stored.items() if _STORED_PREFIX.match(name)}
    head = checked_head(as_head(model_tensors(own, one_layer(config))), config, path)
    # Only the decoder's tensors tell whether MLX has shifted the norms.
    shapes = {name: tuple(tensor.spec.shape) for name, tensor in stored.items()}
    conversions = FAMILIES[config.model_type].hf.conversions(shapes)
    return {name: converted(name, tensor, conversions, config, "read") for name, tensor in head.items()}
