"""A LoRA added into a checkpoint's own weights, in types that are wide enough to keep it."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxq import progress
from jaxq.errors import JaxqError
from jaxq.formats.adapters.lora import StoredLoRA
from jaxq.formats.checkpoint import EMBEDDING, HEAD, Checkpoint, Spec, StoredTensor, require_finite
from jaxq.formats.tensors.repack import kind_of
from jaxq.formats.tensors.views import cast, changed, in_float32
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.language.decoder import abstract_decoder
from jaxq.models.layers.basic import packable_layers
from jaxq.quantize.recipes import KEEP, Recipe
from jaxq.quantize.schemes import FLOAT_SCHEMES, SCHEMES, in_floats, scheme_like

# A type will do for a layer if this share of the update survives in it,
_FAITHFUL_SHARE = 0.95
# and if it moves the weights by no more than this share of their size. Q8_0 moves them by 0.6%.
_FAITHFUL_ERROR = 0.01
# The least share of the whole update that must survive a recipe.
_LEAST_SHARE = 0.9
_OWN_TYPE = "their own type"


class Merged(NamedTuple):
    """`survived` is the change in the weights, projected on the update, as a share of the update.

    `types` counts the adapted layers by the type that they now have.
    """

    checkpoint: Checkpoint
    survived: float
    types: Mapping[str, int]


class _Layer(NamedTuple):
    """`size` is the squared norm of its update."""

    tensor: StoredTensor
    type: str
    survived: float
    size: float


def merged(checkpoint: Checkpoint, updates: Mapping[str, StoredLoRA], recipe: Recipe | None) -> Merged:
    """`merged_tensors` for a language model, whose tied output layer an update may have to part."""
    tensors, config = dict(checkpoint.tensors), checkpoint.config
    if config.tie_word_embeddings and _by_weight(updates).keys() & {EMBEDDING, HEAD}:
        tensors[HEAD], config = tensors[EMBEDDING], dataclasses.replace(config, tie_word_embeddings=False)
    result, survived, types = merged_tensors(
        tensors, updates, recipe, packable_layers(abstract_decoder(config))
    )
    return Merged(dataclasses.replace(checkpoint, config=config, tensors=result), survived, types)


def merged_tensors(
    tensors: Mapping[str, StoredTensor],
    updates: Mapping[str, StoredLoRA],
    recipe: Recipe | None,
    packable: Collection[str],
) -> tuple[dict[str, StoredTensor], float, Mapping[str, int]]:
    """Each adapted layer takes the recipe's scheme, or else the narrowest type that keeps its update.

    Weights that lie on a grid round back to it, and so lose an update that is small beside its steps.
    """
    named, result, schemes = _by_weight(updates), dict(tensors), {}
    if recipe:
        result = recipe.apply(tensors, packable)
        shaped = recipe.for_shapes({name: tensor.spec.shape for name, tensor in tensors.items()})
        schemes = {f"{layer}.weight": shaped.scheme_of(layer) for layer in packable}
    if not named:
        return result, 1.0, {}
    layers = {}
    with progress.task("Merging", len(named)) as advance:
        for name, update in named.items():
            layers[name] = _merged_layer(name, tensors[name], update, schemes.get(name, KEEP))
            advance(1)
    return result | {name: layer.tensor for name, layer in layers.items()}, *_outcome(layers.values(), recipe)


def surviving(
    base: Mapping[str, StoredTensor],
    result: Mapping[str, StoredTensor],
    updates: Mapping[str, StoredLoRA],
    recipe: Recipe,
) -> tuple[float, Mapping[str, int]]:
    """Measures the outcome again, for merged tensors that have since been rounded."""
    layers = []
    for name, update in _by_weight(updates).items():
        after, before = (np.asarray(in_float32(tensors[name]).read()) for tensors in (result, base))
        change, moved = _change(name, update), after - before
        size, type = float(np.vdot(change, change)), kind_of(result[name].spec).partition(",")[0]
        layers.append(_Layer(result[name], type, float(np.vdot(moved, change)) / size if size else 1.0, size))
    return _outcome(layers, recipe)


def in_words(survived: float, types: Mapping[str, int]) -> str:
    if not types:
        return "the adapter's update is zero, and changes no layer"
    counts = ", ".join(f"{count} in {type}" for type, count in types.items())
    return f"{survived:.0%} of the adapter's update survives; its layers: {counts}"


def _by_weight(updates: Mapping[str, StoredLoRA]) -> dict[str, StoredLoRA]:
    return {f"{layer}.weight": update for layer, update in updates.items() if not _is_zero(layer, update)}


def _outcome(layers: Collection[_Layer], recipe: Recipe | None) -> tuple[float, Mapping[str, int]]:
    size = sum(layer.size for layer in layers)
    survived = sum(layer.survived * layer.size for layer in layers) / size if size else 1.0
    if recipe and survived < _LEAST_SHARE:
        raise JaxqError(
            f"only {max(survived, 0):.0%} of the adapter's update would survive --quantize {recipe.name}: "
            "leave that out, use `jaxq fold`, or keep the two apart and give --adapter at load"
        )
    return survived, Counter(layer.type for layer in layers)


def _merged_layer(name: str, base: StoredTensor, update: StoredLoRA, scheme: str) -> _Layer:
    weight, change = in_float32(base).read(), _change(name, update)
    exact, size = weight + change, float(np.vdot(change, change))
    # The sum is made again when it is written, or all layers would be in memory together.
    later = changed(in_float32(base), exact.shape, lambda values: values + _change(name, update))
    now = dataclasses.replace(later, read=lambda: exact)
    forms = zip(_forms(name, now, base.spec, scheme), _forms(name, later, base.spec, scheme), strict=True)
    for (type, trial), (_, tensor) in forms:
        error = in_float32(trial).read() - exact
        survived = 1 + float(np.vdot(error, change)) / size if size else 1.0
        layer = _Layer(tensor, type, survived, size)
        is_close = np.linalg.norm(error) <= _FAITHFUL_ERROR * np.linalg.norm(exact)
        if type == scheme or (is_close and abs(1 - survived) <= 1 - _FAITHFUL_SHARE):
            break
    return layer


def _forms(name: str, exact: StoredTensor, base: Spec, scheme: str) -> Iterator[tuple[str, StoredTensor]]:
    """The types that a layer might take, by name: the one that was asked for, then from the narrowest."""
    if scheme in FLOAT_SCHEMES:
        yield scheme, in_floats(name, exact, scheme)
    elif scheme != KEEP and (asked := SCHEMES[scheme].with_scales_of(base).apply(name, exact)):
        yield scheme, asked
    if isinstance(base, PackedWeight):
        if (own := scheme_like(base)) and own.bits == 8 and (same := own.apply(name, exact)):
            yield _OWN_TYPE, same
        if wider := SCHEMES["q8_0"].apply(name, exact):
            yield "Q8_0", wider
    else:
        yield _OWN_TYPE, cast(exact, base.dtype)
    yield "float16", cast(exact, jnp.float16)
    yield "float32", exact


def _factors(name: str, update: StoredLoRA) -> list[np.ndarray]:
    factors = (update.up, update.down)
    return [np.asarray(require_finite(one.read(), one.file, name), np.float32) for one in factors]


def _is_zero(name: str, update: StoredLoRA) -> bool:
    up, down = _factors(name, update)
    return not (up.any(axis=0) & down.any(axis=1)).any()


def _change(name: str, update: StoredLoRA) -> np.ndarray:
    up, down = _factors(name, update)
    change = update.scale * up @ down
    return change.T if name == EMBEDDING else change
