"""From a language model's checkpoint to the model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxq.errors import JaxqError
from jaxq.formats import Checkpoint
from jaxq.formats.files import Fields
from jaxq.formats.hf_config import decoder_config
from jaxq.loading import weights
from jaxq.loading.options import LoadOptions
from jaxq.loading.random_weights import random_tensors
from jaxq.loading.self_check import vet_kernels
from jaxq.models.decoder import Decoder
from jaxq.quantize.recipes import Recipe, read_recipe
from jaxq.text.cache import plan_cache
from jaxq.text.model import LanguageModel


def load(checkpoint: Checkpoint, options: LoadOptions) -> LanguageModel:
    if options.attention_scales:
        raise JaxqError(f"attention_scales are for FLUX, and {checkpoint.path} is a language model")
    module = Decoder(checkpoint.config, options.compute_dtype)
    tensors = weights.quantized(module, checkpoint.tensors, options)
    weight_bytes = sum(weights.device_bytes(tensor.spec, options) for tensor in tensors.values())
    plan = plan_cache(checkpoint.config, options, weight_bytes, checkpoint.path)
    config = checkpoint.config
    vet_kernels(tensors, options, (config.num_attention_heads, config.num_key_value_heads, config.head_dim))
    weights.fill(module, tensors, options, checkpoint.path)
    return LanguageModel(module, checkpoint, plan)


def quantized_checkpoint(checkpoint: Checkpoint, options: LoadOptions) -> Checkpoint:
    """`checkpoint` with tensors that are rounded as they are read."""
    tensors = weights.quantized(Decoder(checkpoint.config), checkpoint.tensors, options)
    return dataclasses.replace(checkpoint, tensors=tensors)


def random_checkpoint(source: str, table: Mapping[str, Any], recipe: Recipe | None) -> Checkpoint:
    config = decoder_config(Fields(table["config"], source))
    tensors = random_tensors(Decoder(config), recipe or read_recipe(table["quantize"]))
    return Checkpoint(format="random", path=source, config=config, vocabulary=None, tensors=tensors)
