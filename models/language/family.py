"""All that is particular to a family of decoders: its arithmetic, and how each format writes it down.

The formats read the settings that all families share, and ask the family for the rest.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxq.fields import Fields
from jaxq.models.language.config import FULL_ATTENTION, SLIDING_ATTENTION, DecoderConfig
from jaxq.models.language.multi_token_head import MultiTokenHead
from jaxq.models.language.trunk import Trunk

# Fields of a config by name, or keys of a file.
Settings = dict[str, Any]

ONLY_A_HEAD = "it holds only a multi-token head: open the model's own file, with --speculate mtp"
SLIDING_WINDOW_KEYS = ("attention.sliding_window", "attention.sliding_window_pattern")


def no_settings(*source: Any) -> Settings:
    return {}


class Conversion(NamedTuple):
    """How a format's tensor differs from the model's. Each function takes the tensor and the config.

    `unless_rotated` is the GGUF key which says that rotated weights are stored as the model has them.
    """

    read: Callable[[Any, Any], Any]
    write: Callable[[Any, Any], Any]
    unless_rotated: str | None = None
    moves_columns: bool = False  # Any other conversion of a matrix moves its rows.


UNCHANGED = Conversion(lambda tensor, config: tensor, lambda tensor, config: tensor)


@dataclass(frozen=True, kw_only=True)
class HuggingFaceForm:
    """`read` gives the config's own fields from `config.json`, and `write` is its inverse.

    `defaults` are transformers' for absent keys. `aliases` are other values of `model_type`, such as that of
    a multimodal model whose `text_config` this is.
    """

    class_name: str
    aliases: tuple[str, ...] = ()
    multimodal_type: str | None = None  # To be written as its `text_config`, where mlx-lm knows no other.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    read: Callable[[Fields], Settings] = no_settings
    write: Callable[[Any], Settings] = no_settings
    partial_rotary: bool = False  # Whether transformers heeds `partial_rotary_factor` for it.
    rope_aliases: Mapping[str, str] = field(default_factory=dict)  # Its older names of RoPE types.
    # Parts of tensors' names: the model's with mlx-lm's, and other stored ones with the model's.
    mlx_names: Mapping[str, str] = field(default_factory=dict)
    other_names: Mapping[str, str] = field(default_factory=dict)
    # The conversions that a folder needs, given its tensors' shapes.
    conversions: Callable[[Mapping[str, tuple[int, ...]]], Mapping[str, Conversion]] = no_settings
    transformers_names: Mapping[str, str] = field(
        default_factory=dict
    )  # Where its files' are not the model's.
    fused_experts: bool = False  # transformers reads them only as dense stacks, with gate and up in one.
    may_transpose_experts: bool = False  # Some files have dense stacks transposed. Their shapes tell.
    interleaved_experts: bool = False  # Fused rows alternate gate and up, and dense stacks are transposed.


@dataclass(frozen=True, kw_only=True)
class GgufForm:
    """`read` gives the config's own fields from the keys after `architecture`, and `write` is its inverse.

    `names` has GGUF's name for each layer, with `#` for the block's number. `conversions` go by the first
    pattern that matches the model's name for a tensor. `infer` gives the fields that only the tensors' names
    tell, and `implied` the keys that some writers leave out or name otherwise, given those that a file has.
    """

    architecture: str
    aliases: tuple[str, ...] = ()  # Other names of the architecture, which are only read.
    names: Mapping[str, str]
    conversions: Mapping[str, Conversion] = field(default_factory=dict)
    read: Callable[[Fields], Settings] = no_settings
    write: Callable[[Any], Settings] = no_settings
    infer: Callable[[Any, Collection[str]], Settings] = no_settings
    implied: Callable[[Fields], Settings] = no_settings
    other_names: Mapping[str, str] = field(default_factory=dict)  # Other writers', each with the model's.
    pre_tokenizer: str | None = None  # For a file under an alias that names none.
    markers: tuple[str, ...] = ()  # Where families share an architecture, any of these keys sets one apart.
    partial_rotary: bool = False
    optional_tensors: bool = False  # Whether llama.cpp reads RoPE divisors and every layer's bias for it.
    ignored_by_llama_cpp: tuple[str, ...] = ()  # Keys that jaxq honours, and that writing warns of.
    never_adapted: tuple[str, ...] = ()  # Layers whose LoRA llama.cpp loads, and then does not apply.


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    config: type[DecoderConfig] = DecoderConfig
    trunk: type[Trunk] = Trunk
    hf: HuggingFaceForm
    gguf: GgufForm
    unused: Callable[[Any], list[str]] = lambda config: []  # Patterns of tensors that files keep to no end.
    multi_token_head: Callable[[Any], MultiTokenHead] | None = None  # Its checkpoints may have one.


def read_layer_types(fields: Fields, *known: str) -> tuple[str, ...]:
    """The `layer_types` of a `config.json`, if it has them. By default, full and sliding are `known`."""
    known = known or (FULL_ATTENTION, SLIDING_ATTENTION)
    layer_types = tuple(fields.items("layer_types", str, []))
    if unknown := set(layer_types) - set(known):
        raise fields.error(f"layer_types {min(unknown)[:80]!r} is not supported, only {', '.join(known)}")
    return layer_types


def alternating(layers: int, period: int, usual: str = SLIDING_ATTENTION) -> tuple[str, ...]:
    """Layer types of which every `period`-th is full attention."""
    return tuple(usual if (layer + 1) % period else FULL_ATTENTION for layer in range(layers))


def period_of(config: DecoderConfig) -> int:
    """The inverse of `alternating`."""
    layer_types = [*map(config.layer_type, range(config.num_hidden_layers)), FULL_ATTENTION]
    return layer_types.index(FULL_ATTENTION) + 1


def gguf_layers(keys: Fields) -> int:
    """GGUF counts the blocks of a multi-token head with the decoder's."""
    blocks, extra = keys.size("block_count"), keys.count("nextn_predict_layers", 0)
    if extra >= blocks:
        raise keys.error(ONLY_A_HEAD)
    return blocks - extra


def read_gguf_flags(keys: Fields, key: str) -> list[bool]:
    """A flag for each layer, which llama.cpp takes as booleans or as integers."""
    flags = keys.values[key]
    is_numeric = isinstance(flags, list) and any(type(flag) is int for flag in flags)
    return list(map(bool, keys.items(key, int if is_numeric else bool)))


def read_gguf_window(keys: Fields, period: int | None = None) -> Settings:
    """GGUF's window, and its pattern: a flag for each layer, or a period. With neither, all layers slide."""
    window_key, pattern_key = SLIDING_WINDOW_KEYS
    window = keys.count(window_key, 0) or None
    if isinstance(keys.values.get(pattern_key), list):
        flags = read_gguf_flags(keys, pattern_key)
        layer_types = tuple(SLIDING_ATTENTION if slides else FULL_ATTENTION for slides in flags)
    else:
        period = keys.count(pattern_key, period)
        layer_types = alternating(gguf_layers(keys), period) if period else ()
    return {"sliding_window": window, "layer_types": layer_types if window else ()}


def write_gguf_window(config: DecoderConfig) -> Settings:
    """The inverse of `read_gguf_window`."""
    window_key, pattern_key = SLIDING_WINDOW_KEYS
    if not config.sliding_window:
        return {}
    flags = [layer_type == SLIDING_ATTENTION for layer_type in config.layer_types]
    return {window_key: config.sliding_window} | ({pattern_key: flags} if flags else {})


def shifted_norm(offset: float = 1.0) -> Conversion:
    """For a format that stores a norm's whole gain, where the model has its distance from `offset`."""
    return Conversion(
        read=lambda gain, config: gain - np.float32(offset),
        write=lambda weight, config: np.asarray(weight, np.float32) + np.float32(offset),
    )
