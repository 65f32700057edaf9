"""From a checkpoint's multi-token head to its module. It only guesses, so rounding it changes no text."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from flax import nnx

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Checkpoint, StoredTensor
from jaxq.formats.mtp.tensors import HEAD_PREFIX, abstract_head
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.language.multi_token_head import MultiTokenHead
from jaxq.models.layers.basic import packable_layers
from jaxq.models.parameters import under
from jaxq.quantize.recipes import Recipe
from jaxq.quantize.schemes import SCHEMES
from jaxq.runtime import weights
from jaxq.runtime.options import MTP, LoadOptions


class PreparedHead(NamedTuple):
    """The module without weights, and the tensors that it will take."""

    module: MultiTokenHead
    tensors: Mapping[str, StoredTensor]
    options: LoadOptions

    @property
    def nbytes(self) -> int:
        """On each device."""
        return sum(weights.device_sizes(self.module, self.tensors, self.options, ()).values())

    def described(self) -> MultiTokenHead:
        weights.describe(module := nnx.clone(self.module), self.tensors, self.options)
        return module

    def placed(self, source: str) -> MultiTokenHead:
        weights.fill(module := nnx.clone(self.module), self.tensors, self.options, source)
        return module


def prepare_head(checkpoint: Checkpoint, options: LoadOptions) -> PreparedHead | None:
    """None unless the options draft with it."""
    if options.speculate != MTP:
        return None
    module, checkpoint = abstract_head(checkpoint.config), with_rounded_head(checkpoint, options.recipe)
    if checkpoint.open_head is None:
        raise JaxqError(
            f"{checkpoint.path} has no multi-token head: put its mtp- file beside it, name one with "
            "--part mtp=FILE, or use --speculate ngram"
        )
    tensors = under(HEAD_PREFIX, checkpoint.open_head())
    # Publishers leave a quantized model's head in floats, which would be read for every drafted token.
    if any(map(_is_packed, checkpoint.tensors.values())) and not options.recipe:
        for name in (f"{layer}.weight" for layer in packable_layers(module)):
            if not _is_packed(tensors[name]):
                tensors[name] = SCHEMES["q8_0"].apply(name, tensors[name]) or tensors[name]
    return PreparedHead(module, tensors, options)


def with_rounded_head(checkpoint: Checkpoint, recipe: Recipe | None) -> Checkpoint:
    """A head takes the recipe's default type, but at least four bits."""
    if recipe is None or (open_head := checkpoint.open_head) is None:
        return checkpoint
    own = Recipe(recipe.name, recipe.default, sensitive=recipe.sensitive).protecting({"*": "q4_0"})
    layers = [HEAD_PREFIX + layer for layer in packable_layers(abstract_head(checkpoint.config))]
    return dataclasses.replace(checkpoint, open_head=lambda: own.apply(open_head(), layers))


def _is_packed(tensor: StoredTensor) -> bool:
    return isinstance(tensor.spec, PackedWeight)
