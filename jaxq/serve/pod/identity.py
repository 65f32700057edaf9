"""What hosts must have in common before they load a model."""

import dataclasses
import hashlib
from importlib import metadata
from typing import Any

import jax
import numpy as np

from jaxq.runtime.options import OWN_DRAFTERS, LoadOptions

# How many vectors, and how many matrices' first rows, stand for all the weights.
_SAMPLED_TENSORS = 16


def setting_facts(options: LoadOptions) -> dict[str, object]:
    """Files count by their contents, since each host may keep them elsewhere."""
    recipe, scales = options.recipe, options.attention_scales
    return {
        "versions": {name: metadata.version(name) for name in ("jaxq", "jax")},
        "--quantize": recipe and (recipe.default, recipe.activations, recipe.layers),
        "--dtype": options.dtype,
        "--mesh": options.mesh_request,
        "--attention": options.attention,
        "--attention-scales": scales and scales.is_file() and hashlib.sha256(scales.read_bytes()).hexdigest(),
        "--kv-cache": options.kv_cache,
        "--context": options.context,
        "--chat-template": options.chat_template
        and hashlib.sha256(options.chat_template.encode()).hexdigest(),
        "--max-batch": options.max_batch,
        "--cache-memory": options.cache_memory,
        "--part": [name for name, _ in options.parts],
        "--adapter": [name for name, _ in options.adapters],
        "--speculate": options.speculate if options.speculate in (None, *OWN_DRAFTERS) else "a draft model",
    }


def model_facts(checkpoint: Any) -> dict[str, object]:
    """Hashing every weight would have each host read all of the model, so a sample stands for them."""
    names = sorted(checkpoint.tensors)
    shapes = [(name, checkpoint.tensors[name].spec) for name in names]
    if checkpoint.kind != "image":
        settings: object = dataclasses.astuple(checkpoint.config)
    else:
        settings = (checkpoint.family, checkpoint.settings, checkpoint.tokenizers)
    weights = hashlib.sha256()
    for dimensions in (1, 2):
        alike = [name for name, spec in shapes if len(spec.shape) == dimensions]
        for name in alike[:: len(alike) // _SAMPLED_TENSORS + 1]:
            tensor = checkpoint.tensors[name]
            for leaf in jax.tree.leaves(tensor.read_rows(0, 1) if tensor.read_rows else tensor.read()):
                weights.update(np.asarray(leaf[:1] if dimensions == 2 else leaf).tobytes())
    return {
        "the model's shapes and settings": hashlib.sha256(repr((settings, shapes)).encode()).hexdigest()[:16],
        "the model's weights": weights.hexdigest()[:16],
    }
