"""A LoRA's factors on a decoder's blocks: where they start, how they apply, and how they are stored."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.adapters.lora import StoredLoRA
from jaxq.formats.checkpoint import StoredTensor
from jaxq.models.language.adapters import linear_shapes
from jaxq.models.layers.adapters import LowRank, with_updates
from jaxq.models.layers.basic import packable_layers
from jaxq.training.decoder_parts import DecoderParts


class Factors(NamedTuple):
    down: Any
    up: Any


# For each block, by layer.
BlockFactors = list[dict[str, Factors]]


@dataclass(frozen=True)
class Adapting:
    """Applies factors to a block. It compares by value, so `jit` compiles it once."""

    scale: float

    def __call__(self, part: nnx.Module, factors: dict[str, Factors]) -> nnx.Module:
        scale = jnp.float32(self.scale)
        return with_updates(part, {name: [LowRank(*own, scale)] for name, own in factors.items()})


def new_factors(parts: DecoderParts, rank: int, targets: Collection[str], seed: int) -> BlockFactors:
    """As PEFT starts them: `down` is random and `up` is zero.

    `targets` are the last parts of layers' names. With none, all but routers and experts are adapted.
    """
    shapes = [
        {name: shape for name, shape in linear_shapes(block).items() if name in packable_layers(block)}
        for block in parts.blocks
    ]
    known = dict.fromkeys(last_part(name) for own in shapes for name in own)
    if unknown := [name for name in targets if name not in known]:
        raise JaxqError(f"targets has {brief(unknown[0])}: choose from {', '.join(known)}")
    generator = np.random.default_rng(seed)

    def factors(rows: int, columns: int) -> Factors:
        down = generator.uniform(-1, 1, (rank, columns)) / math.sqrt(columns)
        return Factors(down.astype(np.float32), np.zeros((rows, rank), np.float32))

    return [
        {name: factors(*shape) for name, shape in own.items() if last_part(name) in (targets or known)}
        for own in shapes
    ]


def factors_of(
    parts: DecoderParts, updates: Mapping[str, StoredLoRA], rank: int, scale: float
) -> BlockFactors:
    """The same updates with one rank and one scale. Zeros pad a smaller rank, and get no gradient."""
    *of_blocks, outside = parts.split(updates)
    if outside:
        raise JaxqError(
            f"the adapter updates {next(iter(outside))}, and jaxq trains only the blocks' layers: merge it "
            "with `jaxq convert --adapter`, and fine-tune the result"
        )

    def factors(update: StoredLoRA) -> Factors:
        down, up = (np.asarray(factor.read(), np.float32) for factor in (update.down, update.up))
        padding = (0, rank - update.rank)
        return Factors(
            np.pad(down, [padding, (0, 0)]), np.pad(up * (update.scale / scale), [(0, 0), padding])
        )

    return [{name: factors(update) for name, update in own.items()} for own in of_blocks]


def as_updates(parts: DecoderParts, factors: BlockFactors, scale: float) -> dict[str, StoredLoRA]:
    def stored(array: np.ndarray) -> StoredTensor:
        return StoredTensor(jax.ShapeDtypeStruct(array.shape, array.dtype), lambda: array, "the adapter")

    named = parts.joined([*jax.device_get(factors), {}])
    return {name: StoredLoRA(stored(down), stored(up), scale) for name, (down, up) in named.items()}


def last_part(name: str) -> str:
    return name.rpartition(".")[2]
