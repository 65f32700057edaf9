"""A decoder as separate parts, so that blocks that are alike share one compilation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.calibration.blocks import forward, under
from jaxq.calibration.closed_form import Source, Wiring
from jaxq.calibration.taps import unjitted, with_parts, with_values
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.decoder import Block, Decoder, Rotation
from jaxq.models.parameters import named_parameters

_BLOCKS = "model.layers."


class Parts(NamedTuple):
    """`ends` is the decoder without its blocks."""

    ends: Decoder
    blocks: list[Block]

    @classmethod
    def of(cls, decoder: Decoder) -> "Parts":
        return cls(with_parts(decoder, {"model.layers": None}), list(decoder.model.layers))

    def split[T](self, named: Mapping[str, T]) -> list[dict[str, T]]:
        """The entries of each block, then of the ends, under the names that those give them."""
        ends = {name: value for name, value in named.items() if not name.startswith(_BLOCKS)}
        return [*(under(block_prefix(index), named) for index in range(len(self.blocks))), ends]

    def joined[T](self, parts: list[dict[str, T]]) -> dict[str, T]:
        prefixes = [*map(block_prefix, range(len(self.blocks))), ""]
        pairs = zip(prefixes, parts, strict=True)
        return {prefix + name: value for prefix, part in pairs for name, value in part.items()}

    def with_values(self, values: Mapping[str, Any]) -> "Parts":
        *blocks, ends = map(with_values, [*self.blocks, self.ends], self.split(values))
        return Parts(ends, blocks)  # type: ignore[arg-type]

    def values(self) -> dict[str, Any]:
        return self.joined([named_parameters(part) for part in (*self.blocks, self.ends)])

    def hidden(self, ids: jax.Array) -> jax.Array:
        """The last block's output."""
        x, rotation = embed(self.ends, ids)
        for block in self.blocks:
            x = forward(run_block, block, x, rotation)
        return x


def block_prefix(index: int) -> str:
    return f"{_BLOCKS}{index}."


@jax.jit
def embed(ends: Decoder, ids: jax.Array) -> tuple[jax.Array, Rotation]:
    return ends.model.embed(ids), ends.model.rotation(jnp.arange(ids.shape[1]))


def log_probabilities(ends: Decoder, hidden: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(ends.logits(ends.model.norm(hidden)))


def divergence(expected: jax.Array, log_probabilities: jax.Array) -> jax.Array:
    return (jnp.exp(expected) * (expected - log_probabilities)).sum(-1).mean()


def run_block(block: Block, x: jax.Array, rotation: Rotation) -> jax.Array:
    return unjitted(block)(x, rotation)[0]


def wiring(config: DecoderConfig) -> Wiring:
    width = np.arange(config.hidden_size)
    kv_heads = np.arange(config.num_key_value_heads * config.head_dim).reshape(-1, config.head_dim)
    mixed = kv_heads.repeat(config.num_attention_heads // config.num_key_value_heads, axis=0).reshape(-1)
    return Wiring(
        run_block,
        streams={"self_attn.o_proj": "input_layernorm", "mlp.down_proj": "post_attention_layernorm"},
        sources={
            **{f"self_attn.{name}_proj": Source("input_layernorm", width) for name in "qkv"},
            "self_attn.o_proj": Source("self_attn.v_proj", mixed),
            **{f"mlp.{name}_proj": Source("post_attention_layernorm", width) for name in ("gate", "up")},
            "mlp.down_proj": Source("mlp.up_proj", np.arange(config.intermediate_size)),
        },
    )
