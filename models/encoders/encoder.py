"""What the encoders that embed and rerank share: a batch of texts, attention over it, and a family."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxq.fields import Fields
from jaxq.kernels.packed_attention import packed_attention
from jaxq.kernels.packed_attention.reference import bias_by_pair, within_radius
from jaxq.models.layers.basic import Attention


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """Orbax stores the fields by name, and reads them back as a `config.json`. So none is ever renamed."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int

    @property
    def longest_context(self) -> int:
        return self.max_position_embeddings


def read_sizes(fields: Fields, usual_positions: int) -> dict[str, Any]:
    """The fields of `EncoderConfig`."""
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = {name: fields.size(name) for name in names}
    width, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    if width % heads and "head_dim" not in fields:
        raise fields.error(f"{heads} heads do not divide a width of {width}")
    positions = fields.size("max_position_embeddings", usual_positions)
    return {**sizes, "model_type": fields.text("model_type"), "max_position_embeddings": positions}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TextBatch:
    """`lengths` is `[texts]`, and the other arrays `[rows, tokens]`. `types` is 1 in a pair's second text.

    Each row holds one text and its padding, unless the batch `is_packed`: then its one row holds them all.
    """

    ids: jax.Array
    types: jax.Array
    positions: jax.Array
    lengths: jax.Array
    is_packed: bool = field(metadata={"static": True})

    def starts(self) -> jax.Array:
        """The index of each text's first token, with the rows laid end to end."""
        if self.is_packed:
            return jnp.cumsum(self.lengths) - self.lengths
        return jnp.arange(len(self.lengths)) * self.ids.shape[1]


class TextAttention(Attention):
    def within_texts(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        batch: TextBatch,
        *,
        scale: float | None = None,
        radius: ArrayLike | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        """`[rows, tokens, heads, head_dim]` to `[rows, tokens, width]`. Options are `packed_attention`'s."""
        rows, tokens, _, head_dim = q.shape
        scale = scale or head_dim**-0.5
        if batch.is_packed:
            mixed = packed_attention(q[0], k[0], v[0], batch.lengths, scale=scale, radius=radius, bias=bias)
        else:
            mask = None if radius is None else within_radius(radius, tokens)
            by_pair = None if bias is None else bias_by_pair(bias, tokens)
            mixed = self(q, k, v, scale=scale, mask=mask, bias=by_pair, key_value_seq_lengths=batch.lengths)
        return mixed.reshape(rows, tokens, -1)


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], heads, -1)


def exact_gelu(x: jax.Array) -> jax.Array:
    """`jax.nn.gelu` goes through `erfc`, which takes a CPU several times as long."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


class Encoder(nnx.Module):
    def __init__(self, config: Any, dtype: DTypeLike = jnp.float32) -> None:
        self.config, self.dtype = config, jnp.dtype(dtype)

    def states(self, batch: TextBatch) -> jax.Array:
        """`[rows, tokens, width]`."""
        raise NotImplementedError

    @jax.jit
    def __call__(self, ids: jax.Array, lengths: jax.Array) -> jax.Array:
        """`[batch, tokens]`, padded after `lengths` `[batch]`, to float32 states `[batch, tokens, width]`."""
        positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        batch = TextBatch(ids, jnp.zeros_like(ids), positions, lengths, is_packed=False)
        return self.states(batch).astype(jnp.float32)


@dataclass(frozen=True, kw_only=True)
class EncoderFamily:
    """All that the formats need to know of one architecture.

    - `class_name` is transformers', before `Model`. `write_config` is the inverse of `read_config`.
    - `marker` is a flag of `config.json` that tells the encoder from a decoder of the same `model_type`.
    - `other_keys` maps the publisher's own names in `config.json` to transformers'.
    - `prefix` is before the encoder's tensors in a model with a head, and `unused` matches needless ones.
    - `scoring_layers` are a cross-encoder's two layers on the first token, with a tanh between them.
    - `gguf_names` maps the module's layers to GGUF's, with `#` for a block's number.
    """

    model_type: str
    module: type[Encoder]
    class_name: str
    read_config: Callable[[Fields], EncoderConfig]
    write_config: Callable[[Any], dict[str, Any]] = asdict
    marker: str | None = None
    other_keys: Mapping[str, str] = field(default_factory=dict)
    prefix: str
    unused: str
    scoring_layers: tuple[str, ...] = ()
    gguf_architecture: str | None = None
    gguf_names: Mapping[str, str] = field(default_factory=dict)
