"""From a language model's checkpoint to the model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxq.engine.kv_cache import described_caches, plan_cache
from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.formats import Checkpoint
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.hf.config import decoder_config
from jaxq.models.language.decoder import Decoder
from jaxq.quantize.recipes import Recipe, read_recipe
from jaxq.runtime import memory, weights
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.placement import bytes_per_device, device_bytes, splits
from jaxq.runtime.random_weights import random_tensors
from jaxq.runtime.self_check import vet_kernels
from jaxq.text.model import LanguageModel


def load(checkpoint: Checkpoint, options: LoadOptions) -> LanguageModel:
    config, options = checkpoint.config, options.on_devices(default_mesh)
    module, tensors = prepare(checkpoint, options)
    divided = splits(module, options)
    weight_bytes = sum(device_bytes(t.spec, options, divided.get(name)) for name, t in tensors.items())
    plan = plan_cache(config, options, memory.free_bytes(options.mesh) - weight_bytes, checkpoint.path)
    module.model.context = plan.context
    memory.require_memory(
        weight_bytes + bytes_per_device(described_caches(config, plan)),
        f"{checkpoint.path} with a context of {plan.context} tokens",
        "choose fewer bits with --quantize, a shorter --context, or a smaller model",
        options.mesh,
    )
    vet_kernels(tensors, options, (config.num_attention_heads, config.num_key_value_heads, config.head_dim))
    weights.fill(module, tensors, options, checkpoint.path)
    return LanguageModel(module, checkpoint, plan, options)


def prepare(checkpoint: Checkpoint, options: LoadOptions) -> tuple[Decoder, Mapping[str, StoredTensor]]:
    """The module without memory, and its tensors as the recipe rounds them."""
    if options.attention_scales:
        raise JaxqError(f"attention_scales are for FLUX, and {checkpoint.path} is a language model")
    if options.parts or options.adapters:
        argument = "parts" if options.parts else "adapters"
        raise JaxqError(f"{argument} are for image models, and {checkpoint.path} is a language model")
    module = Decoder(checkpoint.config, options.compute_dtype)
    return module, weights.quantized(module, checkpoint.tensors, options)


def default_mesh(devices: int) -> dict[str, int]:
    """A token's time is that of reading the weights, which only the tensor axis divides."""
    return {"tensor": devices}


def quantized_checkpoint(checkpoint: Checkpoint, options: LoadOptions) -> Checkpoint:
    """`checkpoint` with tensors that are rounded as they are read."""
    tensors = weights.quantized(Decoder(checkpoint.config), checkpoint.tensors, options)
    return dataclasses.replace(checkpoint, tensors=tensors)


def random_checkpoint(source: str, table: Mapping[str, Any], recipe: Recipe | None) -> Checkpoint:
    config = decoder_config(Fields(table["config"], source))
    tensors = random_tensors(Decoder(config), recipe or read_recipe(table["quantize"]))
    return Checkpoint(format="random", path=source, config=config, vocabulary=None, tensors=tensors)
