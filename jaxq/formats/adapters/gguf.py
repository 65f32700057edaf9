"""llama.cpp's adapter: a GGUF file with two factors for each layer, in the order of the base's GGUF."""

import dataclasses
import re
import warnings
from functools import partial
from pathlib import Path

import numpy as np

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.fields import brief
from jaxq.formats.about import with_base
from jaxq.formats.adapters.base import StoredAdapter
from jaxq.formats.adapters.lora import StoredLoRA, lora_layers
from jaxq.formats.checkpoint import Checkpoint
from jaxq.formats.gguf.names import gguf_name, model_name
from jaxq.formats.gguf.tensors import open_tensors
from jaxq.formats.gguf.writer import write_file
from jaxq.formats.tensors.model_form import Written, conversion_of, converted, decoder_shapes
from jaxq.formats.tensors.views import changed, in_float32, transposed
from jaxq.models.language.adapters import EMBEDDING, HEAD
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.families import FAMILIES

_FACTOR = re.compile(r"(.+\.weight)\.lora_([ab])")


def read_gguf_adapter(file: Path, base: Checkpoint) -> StoredAdapter:
    metadata, stored = open_tensors(file)
    config, vocabulary = base.config, base.vocabulary
    form = FAMILIES[config.model_type].gguf
    if metadata.text("general.type", "model") != "adapter":
        raise JaxqError(f"{file} is a whole model, not an adapter")
    metadata.require("adapter.type", "lora")
    metadata.require("adapter.alora.invocation_tokens")
    tensors = {}
    for stored_name, tensor in stored.items():
        if not (factor := _FACTOR.fullmatch(stored_name)):
            raise JaxqError(
                f"{file}: tensor {brief(stored_name)} is no LoRA factor, and jaxq applies only those"
            )
        name = model_name(factor[1], form) or factor[1]
        is_transposed = stored_name == "token_embd.weight.lora_a"
        key = f"{name.removesuffix('.weight')}.lora_{factor[2].upper()}.weight"
        tensors[key] = transposed(in_float32(tensor)) if is_transposed else in_float32(tensor)
    if (architecture := metadata.text("general.architecture")) not in (form.architecture, *form.aliases):
        raise JaxqError(
            f"{file}: tensor {brief(next(iter(stored), ''))} is for a {architecture} model, and this is "
            f"{form.architecture}: the adapter is for another base"
        )
    # llama.cpp treats an alpha of zero as absent.
    alpha = metadata.number("adapter.lora.alpha") if metadata.values.get("adapter.lora.alpha") else None
    updates = {
        layer: _reordered(
            f"{layer}.weight",
            dataclasses.replace(update, scale=alpha / update.rank if alpha else 1.0),
            config,
            "read",
        )
        for layer, update in lora_layers(tensors, {}, file).items()
    }
    if vocabulary and (template := metadata.text("tokenizer.chat_template", None)):
        vocabulary = dataclasses.replace(vocabulary, chat_template=template, named_chat_templates={})
    trained_on = metadata.first_of("general.base_model.0.repo_url", "general.base_model.0.name")
    return StoredAdapter(updates, vocabulary, metadata.text(trained_on, None))


def write_gguf_adapter(adapter: StoredAdapter, base: Checkpoint, path: Path) -> None:
    """llama.cpp has one alpha for a file, so a layer with a scale of its own takes it into a factor."""
    config, updates = base.config, adapter.updates
    form, first = FAMILIES[config.model_type].gguf, next(iter(updates.values()))
    if refused := updates.keys() & beyond_llama_cpp(config):
        raise JaxqError(
            f"llama.cpp cannot apply an update of {min(refused)} to this model: merge the two, with "
            "`jaxq convert BASE OUT --adapter ADAPTER`"
        )
    alpha, written = float(np.float32(abs(first.scale) * first.rank)) or 1.0, {}
    for layer, update in updates.items():
        name, share = f"{layer}.weight", np.float32(update.scale * update.rank / alpha)
        up = changed(in_float32(update.up), update.up.spec.shape, partial(np.multiply, share))
        update = _reordered(name, StoredLoRA(in_float32(update.down), up, 1.0), config, "write")
        down = transposed(update.down) if layer == EMBEDDING else update.down
        for role, factor in (("a", down), ("b", update.up)):
            written[f"{gguf_name(name, form)}.lora_{role}"] = Written(name, factor, tuple(factor.spec.shape))
    about = with_base(
        {key: value for key, value in base.about.items() if key.startswith("license")}, base.path
    )
    metadata = {f"general.{key}": value for key, value in about.items()}
    metadata |= {"general.architecture": form.architecture, "general.type": "adapter"}
    metadata |= {"adapter.type": "lora", "adapter.lora.alpha": alpha}
    template = adapter.vocabulary and adapter.vocabulary.chat_template
    if template and template != (base.vocabulary and base.vocabulary.chat_template):
        metadata["tokenizer.chat_template"] = template
        message = (
            "the adapter has its own chat template, which llama.cpp takes only from --chat-template-file"
        )
        warnings.warn(message, JaxqWarning, stacklevel=2)
    write_file(path, metadata, written, {})


def beyond_llama_cpp(config: DecoderConfig) -> set[str]:
    """The layers that it cannot adapt. A tied table is one tensor to it, though an update is for one use."""
    tied = (EMBEDDING, HEAD) if config.tie_word_embeddings else ()
    return {*tied, *FAMILIES[config.model_type].gguf.never_adapted}


def _reordered(name: str, update: StoredLoRA, config: DecoderConfig, way: str) -> StoredLoRA:
    """Does or undoes in one factor the way that llama.cpp's converter reorders a weight's rows or columns."""
    conversions = FAMILIES[config.model_type].gguf.conversions
    conversion = conversion_of(name, conversions)
    if conversion is None or update.shape != decoder_shapes(config).get(name):
        return update
    if conversion.moves_columns:
        return dataclasses.replace(update, down=converted(name, update.down, conversions, config, way))
    return dataclasses.replace(update, up=converted(name, update.up, conversions, config, way))
