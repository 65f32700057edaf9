"""What every format's tower is read into, and written from."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax.numpy as jnp

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import StoredTensor, Tensor, check_tensors, require_finite
from jaxq.formats.tensors.views import unpacked, unpacked_unless
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.language.config import DecoderConfig
from jaxq.models.layers.basic import packable_layers
from jaxq.models.parameters import named_parameters
from jaxq.models.vision.families import TOWERS
from jaxq.models.vision.family import Preprocessing, Shapes, TowerFamily
from jaxq.models.vision.tower import TowerConfig

# Gemma 4's bounds on a layer's values are infinite where there is none.
_BOUND = re.compile(r".*\.(in|out)put_(min|max)")


@dataclass(frozen=True, kw_only=True)
class TowerCheckpoint:
    """Tensors have the module's names and shapes, whatever the format."""

    path: str
    family: TowerFamily
    config: TowerConfig
    preprocessing: Preprocessing
    tensors: Mapping[str, StoredTensor]

    def seeing(self, decoder: DecoderConfig) -> DecoderConfig:
        """The config to build the decoder with, so that it takes this tower's vectors."""
        return dataclasses.replace(decoder, **self.family.decoder_settings(self.config, decoder))

    def unpacked_unless(self, can_hold: Callable[[PackedWeight], bool]) -> "TowerCheckpoint":
        """For writing. Recipes leave a tower alone, so what a format cannot hold packed goes in as floats."""
        tensors = unpacked_unless(self.tensors, lambda weight: can_hold(weight) and not weight.rotation)
        return dataclasses.replace(self, tensors=tensors)


type OpenTower = Callable[[], TowerCheckpoint]


def towers_for(decoder: DecoderConfig) -> list[TowerFamily]:
    return [family for family in TOWERS.values() if decoder.model_type in family.decoders]


def find_tower(name: str, decoder: DecoderConfig, source: Fields) -> TowerFamily:
    if name not in TOWERS:
        raise source.error(f"unknown vision tower {brief(name)}: jaxq runs {', '.join(TOWERS)}")
    if decoder.model_type not in TOWERS[name].decoders:
        raise of_another_model(source, f"a {name} tower does not fit {decoder.model_type}")
    return TOWERS[name]


def of_another_model(source: Fields, cause: str) -> JaxqError:
    return source.error(f"{cause}, so it is another model's: name this model's own with --part vision=FILE")


def tower_config(family: TowerFamily, settings: dict[str, Any], source: Fields) -> TowerConfig:
    config = family.config(**settings)
    try:
        config.check()
    except JaxqError as error:
        raise source.error(str(error)) from None
    return config


@lru_cache(maxsize=4)
def _described(family: str, config: TowerConfig) -> tuple[Shapes, frozenset[str]]:
    """Each tensor's shape, and the names of those that may be packed."""
    module = TOWERS[family].tower(config, jnp.float32)
    shapes = {name: spec.shape for name, spec in named_parameters(module).items()}
    return shapes, frozenset(f"{layer}.weight" for layer in packable_layers(module))


def tower_shapes(family: TowerFamily, config: TowerConfig) -> Shapes:
    return _described(family.name, config)[0]


def checked_tower(tower: TowerCheckpoint, stored_name: Callable[[str], str] = str) -> TowerCheckpoint:
    """The tower, if its tensors are those that its config calls for. Reading them checks their values."""
    shapes, packable = _described(tower.family.name, tower.config)
    check_tensors(shapes, tower.tensors, tower.path, stored_name)
    tensors = {
        name: _guarded(name, tensor if name in packable else unpacked(tensor))
        for name, tensor in tower.tensors.items()
    }
    return dataclasses.replace(tower, tensors=tensors)


def _guarded(name: str, tensor: StoredTensor) -> StoredTensor:
    if isinstance(tensor.spec, PackedWeight) or _BOUND.fullmatch(name):
        return tensor
    if not jnp.issubdtype(tensor.spec.dtype, jnp.floating):
        raise JaxqError(f"{tensor.file}: tensor {brief(name)} is {tensor.spec.dtype}, but has no scales")
    return StoredTensor(tensor.spec, partial(_finite, name, tensor), tensor.file)


def _finite(name: str, tensor: StoredTensor) -> Tensor:
    return require_finite(tensor.read(), tensor.file, name)


def channel_statistics(source: Fields, key: str, usual: tuple[float, ...]) -> tuple[float, ...]:
    """A mean or a deviation for red, green and blue. One number stands for all three."""
    stated = source.values[key] if key in source else usual
    values = stated if isinstance(stated, list | tuple) else [stated] * 3
    least = 1e-6 if key.endswith("std") else -1e6
    if len(values) != 3 or not all(type(value) in (int, float) and least <= value < 1e6 for value in values):
        raise source.error(f"{source.prefix}{key} should be a number for each colour, not {brief(stated)}")
    return tuple(map(float, values))
