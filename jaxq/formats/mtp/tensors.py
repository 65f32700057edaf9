"""What every format's head is read into: tensors under transformers' names, which start with `mtp.`.

A head is named much as a decoder of one layer is, so the readers and writers of decoders serve it too.
"""

import dataclasses
from collections.abc import Mapping

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import StoredTensor, check_tensors, finite_floats
from jaxq.formats.tensors.model_form import Tensors
from jaxq.models.language.config import FULL_ATTENTION, DecoderConfig
from jaxq.models.language.families import FAMILIES
from jaxq.models.language.multi_token_head import MultiTokenHead
from jaxq.models.parameters import named_parameters, under

HEAD_PREFIX = "mtp."
_TRUNK_PREFIX = "model."


def may_have_head(config: DecoderConfig) -> bool:
    return FAMILIES[config.model_type].multi_token_head is not None


def abstract_head(config: DecoderConfig) -> MultiTokenHead:
    if (make := FAMILIES[config.model_type].multi_token_head) is None:
        raise JaxqError(f"jaxq runs the multi-token head of Qwen3.5 and later, not of {config.model_type}")
    return make(config)


def one_layer(config: DecoderConfig) -> DecoderConfig:
    """The config of a decoder whose only block is like the head's."""
    return dataclasses.replace(config, num_hidden_layers=1, layer_types=(FULL_ATTENTION,))


def as_trunk(head: Mapping[str, StoredTensor]) -> Tensors:
    return {_TRUNK_PREFIX + name: tensor for name, tensor in under(HEAD_PREFIX, head).items()}


def as_head(trunk: Mapping[str, StoredTensor]) -> Tensors:
    return {HEAD_PREFIX + name.removeprefix(_TRUNK_PREFIX): tensor for name, tensor in trunk.items()}


def checked_head(head: Mapping[str, StoredTensor], config: DecoderConfig, path: object) -> Tensors:
    """The tensors, if they are those that the model's config calls for. Reading them checks their values."""
    parameters = named_parameters(abstract_head(config))
    check_tensors({HEAD_PREFIX + name: spec.shape for name, spec in parameters.items()}, head, path)
    return {name: finite_floats(name, tensor) for name, tensor in head.items()}
