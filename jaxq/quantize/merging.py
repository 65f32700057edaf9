"""A LoRA added into a checkpoint's own weights, which must then be rounded again."""

import dataclasses
import warnings
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.checkpoint import EMBEDDING, HEAD, Checkpoint, StoredTensor, require_finite
from jaxq.formats.lora import StoredLoRA
from jaxq.formats.repack import kind_of
from jaxq.formats.tensor_forms import changed, unpacked
from jaxq.kernels.packed import PackedWeight
from jaxq.quantize.schemes import scheme_like


def merged(checkpoint: Checkpoint, updates: Mapping[str, StoredLoRA], keeps_types: bool) -> Checkpoint:
    """Packed layers are rounded to their own types if it `keeps_types`, and are else left for a recipe."""
    tensors, config = dict(checkpoint.tensors), checkpoint.config
    named = {f"{layer}.weight": update for layer, update in updates.items()}
    if config.tie_word_embeddings and named.keys() & {EMBEDDING, HEAD}:
        tensors[HEAD], config = tensors[EMBEDDING], dataclasses.replace(config, tie_word_embeddings=False)
    for name, update in named.items():
        spec, tensors[name] = tensors[name].spec, _with_update(name, tensors[name], update)
        if keeps_types and isinstance(spec, PackedWeight):
            scheme = scheme_like(spec)
            if not scheme or not (rounded := scheme.apply(name, tensors[name])):
                raise JaxqError(
                    f"jaxq cannot round {name} to its own type ({kind_of(spec)}): give --quantize"
                )
            tensors[name] = rounded
    warnings.warn(
        f"merging re-rounds {len(named)} layers, and an update that is small beside their steps is lost: "
        "give --adapter when the model is loaded, to apply it exactly",
        JaxqWarning,
        stacklevel=2,
    )
    return dataclasses.replace(checkpoint, config=config, tensors=tensors)


def _with_update(name: str, tensor: StoredTensor, update: StoredLoRA) -> StoredTensor:
    """Dense, in the type of the tensor's own values or scales."""
    dtype = next(
        leaf.dtype for leaf in jax.tree.leaves(tensor.spec) if jnp.issubdtype(leaf.dtype, jnp.floating)
    )

    def add(weight: np.ndarray) -> np.ndarray:
        down, up = (
            np.asarray(require_finite(one.read(), one.file, name), np.float32)
            for one in (update.down, update.up)
        )
        change = update.scale * up @ down
        return (weight + (change.T if name == EMBEDDING else change)).astype(dtype)

    return changed(unpacked(tensor), tensor.spec.shape, add, dtype)
