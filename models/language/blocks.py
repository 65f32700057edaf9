"""The usual decoder block. A family subclasses the parts in which it differs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.kernels.backends.mesh import constrain
from jaxq.kernels.fused_attention import fused_attention
from jaxq.kernels.fused_attention.rotary import Rotary
from jaxq.kernels.fused_matmul.fusion import Gating
from jaxq.kernels.paged_attention import paged_attention
from jaxq.models.language.cache import CacheSpec, KeysAndValues, KVCacheSpec, LayerCache
from jaxq.models.language.config import DecoderConfig
from jaxq.models.layers.basic import Attention, Linear, RMSNorm
from jaxq.models.layers.projections import Layer, fused_projections, gated_projection, residual_projection
from jaxq.models.layers.rope import Rotation
from jaxq.models.parameters import abstract


class Context(NamedTuple):
    """What every block may read besides the hidden states. It is made once a step."""

    rotations: dict[str, Rotation]  # By layer type.
    shared_kv: Any = None  # A family's own, from block to block: see `Block.next_context`.
    query_scales: jax.Array | None = None  # For each token, where queries grow with their position.
    deepstack: tuple[jax.Array, ...] = ()  # These two are as in `InputEmbeddings`.
    sees_ahead: jax.Array | None = None
    segments: jax.Array | None = (
        None  # [batch, tokens], without a cache: each run of one value is a sequence.
    )


class Source(NamedTuple):
    """The norm or layer whose output channel `channels[j]` scales a layer's input `j`, and nothing else.

    Calibration moves scale between the two. `offset` is the norm's.
    """

    name: str
    channels: np.ndarray
    offset: float = 0.0


class SelfAttention(nnx.Module):
    """Causal attention with grouped heads and RoPE. `qk_norm` makes the norms of each query and key.

    With `sinks`, each head has a learned logit that takes its share of the softmax and adds no value.
    """

    def __init__(
        self,
        config: DecoderConfig,
        layer: int,
        qk_norm: Callable[[int], RMSNorm] | None = None,
        scale: float | None = None,
        sinks: bool = False,
    ) -> None:
        self.layer_type, self.scale = config.layer_type(layer), scale
        self.heads, (self.kv_heads, self.head_dim) = config.num_attention_heads, config.kv_shape(layer)
        self.window = config.window(layer)
        self.is_bidirectional = self.layer_type in config.bidirectional_layers
        q_width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        self.add_projections(config, (q_width, kv_width, kv_width))
        self.o_proj = Linear(q_width, config.hidden_size, bias=config.output_bias, in_axis="heads")
        self.q_norm = qk_norm(self.head_dim) if qk_norm else None
        self.k_norm = qk_norm(self.head_dim) if qk_norm else None
        self.sinks = abstract(self.heads) if sinks else None
        self.attention = Attention()

    @property
    def cache_spec(self) -> CacheSpec:
        return KVCacheSpec(self.kv_heads, self.head_dim, self.window)

    def add_projections(self, config: DecoderConfig, widths: tuple[int, int, int]) -> None:
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(config.hidden_size, width, bias=config.qkv_bias, out_axis="heads") for width in widths
        )

    def __call__(
        self,
        x: jax.Array,
        context: Context,
        cache: LayerCache | None,
        norm: Layer | None = None,
        residual: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        mixed, state = self.attend_to_input(x, norm, context, cache)
        return residual_projection(mixed.reshape(*x.shape[:-1], -1), self.o_proj, residual), state

    def attend_to_input(
        self, x: jax.Array, norm: Layer | None, context: Context, cache: LayerCache | None
    ) -> tuple[jax.Array, Any]:
        """All that comes before the output's projection."""
        q, k, v = map(self.split_heads, self.project(x, norm))
        return self.mix(q, k, v, context, cache)

    def mix(
        self, q: jax.Array, k: jax.Array, v: jax.Array, context: Context, cache: LayerCache | None
    ) -> tuple[jax.Array, Any]:
        """The attended values of projected heads, and the layer's next state."""
        q_norm, k_norm = (None if norm is None else norm.operands() for norm in (self.q_norm, self.k_norm))
        rotary = Rotary(*context.rotations[self.layer_type], q_norm, k_norm, context.query_scales)
        if cache is None:
            memory = KeysAndValues(rotary.keys(k), v)
            return self.attend(rotary.queries(q), memory, context), memory
        return fused_attention(q, k, v, rotary, cache.state, cache.sequences, **self.paged_options(context))

    def paged_options(self, context: Context) -> dict[str, Any]:
        sinks = None if self.sinks is None else self.sinks[...].astype(jnp.float32)
        return {
            "precision": self.attention.precision,
            "scale": self.scale,
            "window": self.window,
            "sinks": sinks,
            "sees_ahead": context.sees_ahead if self.is_bidirectional else None,
        }

    def project(self, x: jax.Array, norm: Layer | None) -> Sequence[jax.Array]:
        return fused_projections(x, self.q_proj, self.k_proj, self.v_proj, norm=norm)

    def split_heads(self, x: jax.Array) -> jax.Array:
        return constrain(x.reshape(*x.shape[:-1], -1, self.head_dim), "batch", "tokens", "heads")

    def attend(self, q: jax.Array, memory: LayerCache | KeysAndValues, context: Context) -> jax.Array:
        """`memory` already holds this step's tokens. Without pages, each row of the batch is a sequence."""
        if isinstance(memory, LayerCache):
            return paged_attention(q, memory.state, memory.sequences, **self.paged_options(context))
        tokens, sees_ahead = q.shape[1], context.sees_ahead if self.is_bidirectional else None
        is_only_causal = sees_ahead is None and context.segments is None and tokens <= (self.window or tokens)
        if self.sinks is None and is_only_causal:
            return self.attention(q, *memory, scale=self.scale, is_causal=True)
        distances = jnp.arange(tokens)[:, None] - jnp.arange(tokens)
        nearest = 0 if sees_ahead is None else -sees_ahead[:, None, :, None]
        mask = (distances >= nearest) & (distances < (self.window or tokens))
        if context.segments is not None:
            mask &= context.segments[:, None, :, None] == context.segments[:, None, None, :]
        if self.sinks is None:
            return self.attention(q, *memory, mask=mask, scale=self.scale)
        # A sink is one more key and value, both zero, whose logit is all bias.
        k, v = (jnp.pad(array, [(0, 0), (0, 1), (0, 0), (0, 0)]) for array in memory)
        bias = jnp.pad(
            self.sinks[...].astype(jnp.float32)[None, :, None, None], [(0, 0), (0, 0), (0, 0), (tokens, 0)]
        )
        mask = jnp.insert(mask, tokens, True, axis=-1)
        return self.attention(q, k, v, bias=bias, mask=mask, scale=self.scale)

    def sources(self, norm: Source) -> dict[str, Source]:
        values = Source("self_attn.v_proj", self.value_channels())
        return {f"self_attn.{name}_proj": norm for name in "qkv"} | {"self_attn.o_proj": values}

    def value_channels(self) -> np.ndarray:
        """The channel of the values that each input of `o_proj` is a mixture of."""
        kv_heads = self.kv_heads
        channels = np.arange(kv_heads * self.head_dim).reshape(kv_heads, self.head_dim)
        return channels.repeat(self.heads // kv_heads, axis=0).reshape(-1)


class GatedMLP(nnx.Module):
    def __init__(self, width: int, inner: int, *, bias: bool, gating: Gating = "silu") -> None:
        self.gate_proj = Linear(width, inner, bias=bias, out_axis="mlp")
        self.up_proj = Linear(width, inner, bias=bias, out_axis="mlp")
        self.down_proj = Linear(inner, width, bias=bias, in_axis="mlp")
        self.inner, self.gating = inner, gating

    def __call__(
        self, x: jax.Array, norm: Layer | None = None, residual: jax.Array | None = None
    ) -> jax.Array:
        inner = gated_projection(x, self.gate_proj, self.up_proj, self.gating, norm)
        return residual_projection(inner, self.down_proj, residual)

    def sources(self, norm: Source) -> dict[str, Source]:
        up = Source("mlp.up_proj", np.arange(self.inner))
        return {"mlp.gate_proj": norm, "mlp.up_proj": norm, "mlp.down_proj": up}


class Block(nnx.Module):
    """Attention and an MLP, each with a norm before it and a residual connection around it.

    A sublayer is handed its `norm` and its `residual`, so that its kernels can take them in.
    """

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
        x, state = self.mixer(x, context, cache, norm=self.input_layernorm, residual=x)
        return self.mlp(x, norm=self.post_attention_layernorm, residual=x), state

    @property
    def mixer(self) -> Any:
        """The sublayer through which tokens see one another."""
        return self.self_attn

    @property
    def cache_spec(self) -> CacheSpec:
        return self.mixer.cache_spec

    def next_context(self, context: Context, state: Any, cache: LayerCache | None) -> Context:
        """The context of the block after this one, given the `state` that this one returned."""
        return context

    def sources(self) -> dict[str, Source]:
        """For calibration: each layer's `Source`. A layer that has none is left out."""
        attention = self.mixer.sources(self.norm_source("input_layernorm"))
        return attention | self.mlp.sources(self.norm_source("post_attention_layernorm"))

    def streams(self) -> dict[str, str]:
        """For calibration: the layers whose output is added straight to the input of some norm."""
        return {"self_attn.o_proj": "input_layernorm", "mlp.down_proj": "post_attention_layernorm"}

    def norm_source(self, name: str) -> Source:
        return Source(name, np.arange(self.width), getattr(self, name).offset)
