"""Encoders in which most layers see only a window around each token, and have a RoPE base of their own."""

from dataclasses import asdict, dataclass
from typing import Any

import jax
import numpy as np

from jaxq.fields import Fields
from jaxq.models.encoders.encoder import EncoderConfig, TextBatch
from jaxq.models.language.config import FULL_ATTENTION, SLIDING_ATTENTION
from jaxq.models.language.family import read_layer_types
from jaxq.models.layers.rope import frequencies, rotation
from jaxq.models.layers.stacking import Blocks


@dataclass(frozen=True, kw_only=True)
class WindowedConfig(EncoderConfig):
    """Half of the `sliding_window` lies to each side of a token."""

    head_dim: int
    layer_types: tuple[str, ...]
    sliding_window: int
    rope_theta: float
    rope_local_base_freq: float


def read_windows(fields: Fields, usual_types: tuple[str, ...]) -> dict[str, Any]:
    """The last four fields of `WindowedConfig`. `fields` must have the family's defaults."""
    fields.require("rope_scaling")
    layer_types = read_layer_types(fields) or usual_types
    if len(layer_types) != len(usual_types):
        raise fields.error(f"layer_types has {len(layer_types)} entries, for {len(usual_types)} layers")
    settings: dict[str, Any] = {"layer_types": layer_types, "sliding_window": fields.size("sliding_window")}
    for layer_type, key in ((FULL_ATTENTION, "rope_theta"), (SLIDING_ATTENTION, "rope_local_base_freq")):
        rope = fields.child("rope_parameters", {}).child(layer_type, {})
        rope.require("rope_type", "default")
        settings[key] = rope.number("rope_theta", None) or fields.number(key)
    return settings


def write_windows(config: WindowedConfig) -> dict[str, Any]:
    """The whole config, with RoPE's bases also where transformers has kept them since version 5."""
    bases = {FULL_ATTENTION: config.rope_theta, SLIDING_ATTENTION: config.rope_local_base_freq}
    ropes = {layer_type: {"rope_type": "default", "rope_theta": base} for layer_type, base in bases.items()}
    return asdict(config) | {"rope_parameters": ropes}


def run_windowed(blocks: Blocks, x: jax.Array, batch: TextBatch, config: WindowedConfig) -> jax.Array:
    """`x = block(x, batch, turn, radius)` for each block. Both kinds of layer run in one loop."""
    slides = np.array(config.layer_types) == SLIDING_ATTENTION
    radii = np.where(slides, config.sliding_window // 2, batch.ids.shape[1]).astype(np.int32)
    bases = np.where(slides, config.rope_local_base_freq, config.rope_theta)
    by_layer = np.stack([frequencies(config.head_dim, base) for base in bases]).astype(np.float32)

    def step(block: Any, x: jax.Array, own: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        radius, own_frequencies = own
        return block(x, batch, rotation(batch.positions[..., None] * own_frequencies), radius), None

    return blocks.scan(step, x, (radii, by_layer))[0]
