"""Qwen's encoders and tokenizers as subfolders for diffusers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxq.formats.tensors.views import rearranged
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.image.export import diffusers
from jaxq.image.export.diffusers import Subfolder
from jaxq.image.loading.components import Tensors, renamed

PATCH_EMBEDDING = "visual.patch_embed.proj.weight"

# As much of Qwen's chat as the pipelines use: turns of text, and the start of a reply.
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content if message.content is string else message.content | map(attribute='text') | join }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# transformers builds a vision tower even for a pipeline that sees no picture. This one is all but empty.
_WIDTH = 8
_EMPTY_TOWER = {"depth": 0, "hidden_size": _WIDTH, "out_hidden_size": _WIDTH, "num_heads": 1}
_EMPTY_TOWER |= {"patch_size": 1, "temporal_patch_size": 1, "spatial_merge_size": 1}


def tokenizer(checkpoint: PipelineCheckpoint, name: str = "tokenizer", **config: Any) -> Subfolder:
    usual = {"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>", "chat_template": _CHAT_TEMPLATE}
    return diffusers.tokenizer(checkpoint, name, "Qwen2TokenizerFast", **usual | config)


def processor(checkpoint: PipelineCheckpoint, opened_by: str, its_tokenizer: Subfolder) -> Subfolder:
    """The checkpoint's own settings for pictures outrank those that follow from the tower."""
    tower = checkpoint.settings["text_encoder"]["vision_config"]
    pictures = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "patch_size": tower["patch_size"],
        **checkpoint.settings["processor"],
        "processor_class": opened_by,
    }
    files = {"preprocessor_config.json": pictures, "chat_template.jinja": _CHAT_TEMPLATE}
    return replace(its_tokenizer, opened_by=opened_by, files={**its_tokenizer.files, **files})


def with_tied_head(config: Mapping[str, Any]) -> dict[str, Any]:
    """No pipeline reads the logits, so jaxq keeps no output layer. The embedding stands in for it."""
    inner = {"text_config": with_tied_head(config["text_config"])} if "text_config" in config else {}
    return {**config, **inner, "tie_word_embeddings": True}


def with_tower(
    checkpoint: PipelineCheckpoint, empty_layers: Mapping[str, int], **empty_config: Any
) -> tuple[dict[str, Any], Tensors]:
    """The text encoder's config and tensors, with its own vision tower or else an empty one.

    `empty_layers` are the empty tower's tensors beside the patch embedding, with their numbers of axes.
    """
    config, tensors = diffusers.config_of(checkpoint, "text_encoder"), checkpoint.tensors_of("text_encoder")
    tower = config.get("vision_config", {})
    if flat := tensors.get(PATCH_EMBEDDING):
        patch = (3, tower.get("temporal_patch_size", 2), tower["patch_size"], tower["patch_size"])
        return config, tensors | {PATCH_EMBEDDING: rearranged(flat, lambda rows: rows.reshape(-1, *patch))}
    shapes = {f"visual.{name}": (_WIDTH,) * axes for name, axes in empty_layers.items()}
    zeros = diffusers.unread({PATCH_EMBEDDING: (_WIDTH, 3, 1, 1, 1), **shapes}, "float32")
    return config | {"vision_config": tower | _EMPTY_TOWER | empty_config}, tensors | zeros


def qwen3_vl(checkpoint: PipelineCheckpoint, *, with_head: bool) -> Subfolder:
    matrices = ("pos_embed", "merger.linear_fc1", "merger.linear_fc2")
    with_biases = ("patch_embed.proj", "merger.norm", "merger.linear_fc1", "merger.linear_fc2")
    layers = {f"{name}.weight": 2 for name in matrices} | {f"{name}.bias": 1 for name in with_biases}
    config, tensors = with_tower(
        checkpoint,
        {"merger.norm.weight": 1, **layers},
        num_position_embeddings=_WIDTH,
        deepstack_visual_indexes=[],
    )
    tensors = renamed(tensors, lambda name: re.sub(r"^model\.", "language_model.", name))
    if not with_head:
        return diffusers.encoder("Qwen3VLModel", config, tensors)
    tensors = renamed(tensors, lambda name: f"model.{name}")
    return diffusers.encoder("Qwen3VLForConditionalGeneration", with_tied_head(config), tensors)
