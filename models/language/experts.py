"""Mixture of experts: a router picks a few MLPs for each token, and only those are read."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.models.language.blocks import Source
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.family import Settings
from jaxq.models.layers.basic import ExpertLinear, Linear
from jaxq.models.layers.projections import Layer

# Far past any real model.
_MOST_EXPERTS = 2**14


@dataclass(frozen=True, kw_only=True)
class MoeConfig(DecoderConfig):
    """A family that also has dense models leaves `num_experts` at zero for them."""

    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    norm_topk_prob: bool = True

    def check(self) -> None:
        super().check()
        if self.num_experts > _MOST_EXPERTS:
            raise JaxqError(f"num_experts is {self.num_experts}, past the limit of {_MOST_EXPERTS}")
        if self.num_experts_per_tok > self.num_experts:
            raise JaxqError(f"a token cannot take {self.num_experts_per_tok} of {self.num_experts} experts")


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def route(logits: jax.Array, config: MoeConfig) -> tuple[jax.Array, jax.Array]:
    """Each token's experts `[..., k]`, and their float32 weights."""
    logits = logits.astype(jnp.float32)
    top, chosen = jax.lax.top_k(logits, config.num_experts_per_tok)
    competing = top if config.norm_topk_prob else logits
    return chosen, jnp.exp(top - jax.nn.logsumexp(competing, axis=-1, keepdims=True))


def router(config: MoeConfig, bias: bool = False) -> Linear:
    """A router is small, and a rounded one picks other experts, so recipes leave it as stored."""
    return Linear(config.hidden_size, config.num_experts, bias=bias, roundable=False)


class Experts(nnx.Module):
    """Gated MLPs, with each projection of them all in one matrix."""

    def __init__(
        self,
        config: MoeConfig,
        gating: Callable[[jax.Array, jax.Array], jax.Array] = swiglu,
        bias: bool = False,
    ) -> None:
        count, width, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self.gate_proj = ExpertLinear(count, width, inner, bias=bias, out_axis="mlp")
        self.up_proj = ExpertLinear(count, width, inner, bias=bias, out_axis="mlp")
        self.down_proj = ExpertLinear(count, inner, width, bias=bias, in_axis="mlp")
        self.gating = nnx.static(gating)

    def __call__(self, x: jax.Array, chosen: jax.Array, weights: jax.Array) -> jax.Array:
        """The sum of the `chosen` experts' outputs for `x` `[..., width]`, by `weights` `[..., k]`."""
        x = x[..., None, :]
        inner = self.gating(self.gate_proj(x, chosen), self.up_proj(x, chosen))
        return self.down_proj(inner, chosen, weights)[..., 0, :]


class SparseMLP(nnx.Module):
    def __init__(self, config: MoeConfig) -> None:
        self.config, self.gate, self.experts = config, router(config), Experts(config)

    def __call__(self, x: jax.Array, norm: Layer, residual: jax.Array) -> jax.Array:
        return residual + self.mixture(norm(x))

    def mixture(self, x: jax.Array) -> jax.Array:
        return self.experts(x, *route(self.gate(x), self.config))

    def sources(self, norm: Source) -> dict[str, Source]:
        """None: the router reads the norm too, and is not rounded with the experts."""
        return {}


def read_experts(
    fields: Fields, width_key: str = "moe_intermediate_size", chosen_key: str = "num_experts_per_tok"
) -> Settings:
    """From a `config.json`, which names their number in either of two ways."""
    return {
        "num_experts": fields.size(fields.first_of("num_local_experts", "num_experts")),
        "num_experts_per_tok": fields.size(chosen_key),
        "moe_intermediate_size": fields.size(width_key),
    }


def read_gguf_experts(keys: Fields) -> Settings:
    keys.require("expert_gating_func", 1)  # Softmax.
    keys.require("expert_weights_scale", 1)
    for key in ("expert_group_count", "expert_group_used_count"):
        keys.require(key, 0, 1)
    width_key = keys.first_of("expert_feed_forward_length", "feed_forward_length")
    return {
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size(width_key),
        "norm_topk_prob": keys.flag("expert_weights_norm", keys.flag("norm_top_k_prob", True)),  # Ollama's.
    }


def write_gguf_experts(config: MoeConfig) -> Settings:
    return {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }


def gguf_expert_names(module: str = "mlp.experts") -> dict[str, str]:
    projections = ("gate", "up", "down", "gate_up")
    return {f"model.layers.#.{module}.{name}_proj": f"blk.#.ffn_{name}_exps" for name in projections}
