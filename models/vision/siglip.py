"""SigLIP, the encoder in SmolVLM's and Gemma 3's towers. It sees squares of one size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.models.language.family import UNCHANGED, Settings
from jaxq.models.layers.basic import Attention, Embedding, LayerNorm, Linear
from jaxq.models.layers.projections import fused_projections
from jaxq.models.vision.family import as_kernel
from jaxq.models.vision.tower import Cells, PatchLayout, Tower, TowerConfig, attend


@dataclass(frozen=True, kw_only=True)
class SiglipConfig(TowerConfig):
    image_size: int

    @property
    def square_size(self) -> int:
        return self.image_size

    def bucket(self, cells: int) -> int:
        return (self.image_size // self.cell_size) ** 2

    def check(self) -> None:
        super().check()
        if not self.cell_size or self.image_size % self.cell_size:
            raise JaxqError(f"its tower's image_size, {self.image_size}, is not whole tokens")


class SiglipAttention(nnx.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Linear(width, width, bias=True) for _ in range(4)
        )
        self.attention, self.heads = Attention(), heads

    def __call__(self, x: jax.Array, layout: PatchLayout) -> jax.Array:
        parts = fused_projections(x, self.q_proj, self.k_proj, self.v_proj)
        by_head = [part.reshape(*x.shape[:2], self.heads, -1) for part in parts]
        return self.out_proj(attend(self.attention, by_head, layout))


class SiglipBlock(nnx.Module):
    def __init__(self, config: SiglipConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.layer_norm1, self.layer_norm2 = (LayerNorm(width, config.epsilon) for _ in range(2))
        self.self_attn = SiglipAttention(width, config.num_heads)
        self.mlp: Any = nnx.Dict(fc1=Linear(width, inner, bias=True), fc2=Linear(inner, width, bias=True))

    def __call__(self, x: jax.Array, layout: PatchLayout) -> jax.Array:
        x += self.self_attn(self.layer_norm1(x), layout)
        return x + self.mlp.fc2(jax.nn.gelu(self.mlp.fc1(self.layer_norm2(x))))


class SiglipTower(Tower):
    """A family adds its own `merge`."""

    def __init__(self, config: SiglipConfig, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        width = config.hidden_size
        self.embeddings: Any = nnx.Dict(
            patch_embedding=Linear(3 * config.patch_size**2, width, bias=True),
            position_embedding=Embedding((config.image_size // config.patch_size) ** 2, width),
        )
        self.encoder: Any = nnx.Dict(layers=nnx.List(SiglipBlock(config) for _ in range(config.depth)))
        self.post_layernorm = LayerNorm(width, config.epsilon)

    def embed(self, cells: Cells) -> tuple[jax.Array, PatchLayout]:
        channels_first = jnp.moveaxis(self.patches(cells), -1, 2).astype(self.dtype)
        x = self.embeddings.patch_embedding(channels_first.reshape(*channels_first.shape[:2], -1))
        places, side = self.patch_places(cells), self.config.image_size // self.config.patch_size
        ids = places[..., 0] * side + places[..., 1]
        return x + self.embeddings.position_embedding(ids, self.dtype), PatchLayout(
            length=jnp.int32(x.shape[1])
        )

    def each_block(self) -> Sequence[nnx.Module]:
        return self.encoder.layers


def read_config(vision: Fields) -> Settings:
    vision.require("hidden_act", "gelu_pytorch_tanh")
    return {
        "depth": vision.size("num_hidden_layers", 12),
        "hidden_size": vision.size("hidden_size"),
        "intermediate_size": vision.size("intermediate_size", 3072),
        "num_heads": vision.size("num_attention_heads"),
        "patch_size": vision.size("patch_size"),
        "image_size": vision.size("image_size", 224),
        "epsilon": vision.number("layer_norm_eps", 1e-6),
    }


def write_config(config: SiglipConfig) -> Settings:
    return {
        "num_hidden_layers": config.depth,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_attention_heads": config.num_heads,
        "patch_size": config.patch_size,
        "image_size": config.image_size,
        "layer_norm_eps": config.epsilon,
    }


def read_gguf(keys: Fields, usual_merge_size: int) -> Settings:
    return {
        "image_size": keys.size("image_size"),
        "spatial_merge_size": keys.size("projector.scale_factor", usual_merge_size),
        "epsilon": keys.number("attention.layer_norm_epsilon", 1e-6),
    }


def write_gguf(config: SiglipConfig) -> Settings:
    return {"image_size": config.image_size, "projector.scale_factor": config.spatial_merge_size}


def _kernel_shape(config: SiglipConfig) -> tuple[int, ...]:
    return 3, config.patch_size, config.patch_size


KERNEL = ("embeddings.patch_embedding.weight", _kernel_shape)
GGUF_NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "encoder.layers.#.layer_norm1": "v.blk.#.ln1",
    "encoder.layers.#.self_attn.q_proj": "v.blk.#.attn_q",
    "encoder.layers.#.self_attn.k_proj": "v.blk.#.attn_k",
    "encoder.layers.#.self_attn.v_proj": "v.blk.#.attn_v",
    "encoder.layers.#.self_attn.out_proj": "v.blk.#.attn_out",
    "encoder.layers.#.layer_norm2": "v.blk.#.ln2",
    "encoder.layers.#.mlp.fc1": "v.blk.#.ffn_up",
    "encoder.layers.#.mlp.fc2": "v.blk.#.ffn_down",
    "post_layernorm": "v.post_ln",
}
# llama.cpp wants the table of positions in float32, which any conversion gives.
GGUF_CONVERSIONS = {KERNEL[0]: as_kernel(_kernel_shape), "embeddings.position_embedding.weight": UNCHANGED}
