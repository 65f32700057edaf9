"""The usual decoder block. A family subclasses the parts in which it differs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.kernels.attention.paged import write_and_attend
from jaxq.kernels.mesh import constrain
from jaxq.models.language.cache import CacheSpec, KeysAndValues, KVCacheSpec, LayerCache
from jaxq.models.language.config import DecoderConfig
from jaxq.models.layers import Attention, Linear, RMSNorm, fused_projections
from jaxq.models.rope import Rotation, rotate_halves


class Context(NamedTuple):
    """What every block may read besides the hidden states. It is made once a step."""

    rotations: dict[str, Rotation]  # By layer type.


class Source(NamedTuple):
    """The norm or layer whose output channel `channels[j]` scales a layer's input `j`, and nothing else.

    Calibration moves scale between the two. `offset` is the norm's.
    """

    name: str
    channels: np.ndarray
    offset: float = 0.0


class SelfAttention(nnx.Module):
    """Causal attention with grouped heads and RoPE. `qk_norm` makes the norms of each query and key."""

    def __init__(
        self,
        config: DecoderConfig,
        layer: int,
        qk_norm: Callable[[int], RMSNorm] | None = None,
        scale: float | None = None,
    ) -> None:
        self.layer_type, self.scale = config.layer_type(layer), scale
        self.heads, self.head_dim = config.num_attention_heads, config.head_dim
        self.cache_spec = KVCacheSpec(config.num_key_value_heads, self.head_dim, config.window(layer))
        q_width, kv_width = self.heads * self.head_dim, self.cache_spec.kv_heads * self.head_dim
        self.add_projections(config, (q_width, kv_width, kv_width))
        self.o_proj = Linear(q_width, config.hidden_size, bias=config.output_bias, in_axis="heads")
        self.q_norm = qk_norm(self.head_dim) if qk_norm else None
        self.k_norm = qk_norm(self.head_dim) if qk_norm else None
        self.attention = Attention()

    def add_projections(self, config: DecoderConfig, widths: tuple[int, int, int]) -> None:
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(config.hidden_size, width, bias=config.qkv_bias, out_axis="heads") for width in widths
        )

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, Any]:
        q, k, v = map(self.split_heads, self.project(x))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        rotation = context.rotations[self.layer_type]
        mixed, state = self.attend(rotate_halves(q, *rotation), rotate_halves(k, *rotation), v, cache)
        return self.o_proj(mixed.reshape(*x.shape[:-1], -1)), state

    def project(self, x: jax.Array) -> Sequence[jax.Array]:
        return fused_projections(x, self.q_proj, self.k_proj, self.v_proj)

    def split_heads(self, x: jax.Array) -> jax.Array:
        return constrain(x.reshape(*x.shape[:-1], -1, self.head_dim), "batch", "tokens", "heads")

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: LayerCache | None
    ) -> tuple[jax.Array, Any]:
        """Without a cache, each row of the batch is one whole sequence."""
        window = self.cache_spec.window
        if cache is None:
            mask = _window_mask(q.shape[1], window)
            return self.attention(q, k, v, mask=mask, scale=self.scale, is_causal=True), KeysAndValues(k, v)
        precision = self.attention.precision
        return write_and_attend(q, k, v, *cache, precision, scale=self.scale, window=window)

    def sources(self, norm: Source) -> dict[str, Source]:
        values = Source("self_attn.v_proj", self.value_channels())
        return {f"self_attn.{name}_proj": norm for name in "qkv"} | {"self_attn.o_proj": values}

    def value_channels(self) -> np.ndarray:
        """The channel of the values that each input of `o_proj` is a mixture of."""
        kv_heads = self.cache_spec.kv_heads
        channels = np.arange(kv_heads * self.head_dim).reshape(kv_heads, self.head_dim)
        return channels.repeat(self.heads // kv_heads, axis=0).reshape(-1)


class GatedMLP(nnx.Module):
    def __init__(
        self,
        width: int,
        inner: int,
        *,
        bias: bool,
        activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    ) -> None:
        self.gate_proj = Linear(width, inner, bias=bias, out_axis="mlp")
        self.up_proj = Linear(width, inner, bias=bias, out_axis="mlp")
        self.down_proj = Linear(inner, width, bias=bias, in_axis="mlp")
        self.inner, self.activation = inner, nnx.static(activation)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = fused_projections(x, self.gate_proj, self.up_proj)
        return self.down_proj(self.activation(gate) * up)

    def sources(self, norm: Source) -> dict[str, Source]:
        up = Source("mlp.up_proj", np.arange(self.inner))
        return {"mlp.gate_proj": norm, "mlp.up_proj": norm, "mlp.down_proj": up}


class Block(nnx.Module):
    """Attention and an MLP, each with a norm before it and a residual connection around it."""

    def __init__(self, config: DecoderConfig, self_attn: SelfAttention, mlp: Any = None) -> None:
        self.width = config.hidden_size
        self.input_layernorm = RMSNorm(self.width, config.rms_norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(self.width, config.rms_norm_eps)
        self.mlp = mlp or GatedMLP(self.width, config.intermediate_size, bias=config.mlp_bias)

    def __call__(
        self, x: jax.Array, context: Context, cache: LayerCache | None = None
    ) -> tuple[jax.Array, Any]:
        """The hidden states `[batch, tokens, width]` after the block, and its next state."""
        attended, state = self.self_attn(self.input_layernorm(x), context, cache)
        x += attended
        return x + self.mlp(self.post_attention_layernorm(x)), state

    @property
    def cache_spec(self) -> CacheSpec:
        return self.self_attn.cache_spec

    def sources(self) -> dict[str, Source]:
        """For calibration: each layer's `Source`. A layer that has none is left out."""
        attention = self.self_attn.sources(self.norm_source("input_layernorm"))
        return attention | self.mlp.sources(self.norm_source("post_attention_layernorm"))

    def streams(self) -> dict[str, str]:
        """For calibration: the layers whose output is added straight to the input of some norm."""
        return {"self_attn.o_proj": "input_layernorm", "mlp.down_proj": "post_attention_layernorm"}

    def norm_source(self, name: str) -> Source:
        return Source(name, np.arange(self.width), getattr(self, name).offset)


def _window_mask(tokens: int, window: int | None) -> jax.Array | None:
    if window is None or tokens <= window:
        return None
    positions = jnp.arange(tokens)
    return positions[:, None] - positions < window
