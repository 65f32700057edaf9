"""All that is particular to a family of towers: its arithmetic, its pictures, and its form in files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from jaxq.fields import Fields
from jaxq.models.language.family import Conversion, Settings, no_settings
from jaxq.models.vision.tower import Tower, TowerConfig

# Pillow's numbers for its filters, which preprocessor_config.json uses too.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3

type Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a picture becomes a tower's pixels. `jaxq.media.resizing` has each way of `resizing`.

    Orbax stores these fields by their names, so a new one needs a default.
    """

    resizing: Literal["square", "tiles", "within_area", "fill_budget"]
    resample: int = BICUBIC
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    # For `tiles`: the longer side before cutting, and whether to cut at all.
    longest_edge: int = 0
    splits: bool = True
    # For `within_area`.
    min_pixels: int = 0
    max_pixels: int = 0
    # For `fill_budget`.
    tokens: int = 0


class Markers(NamedTuple):
    """A chat template writes `placeholder` for a picture. It gives way to `before`, the picture, and `after`.

    `token` is what transformers has in a prompt at each of the picture's vectors.
    `before_part` precedes each part of a picture that is cut into tiles.
    `around` is what the template itself writes on each side of the placeholder.
    """

    placeholder: str
    token: str
    before: str = ""
    after: str = ""
    before_part: str = ""
    around: tuple[str, str] = ("", "")


class MultimodalType(NamedTuple):
    """What `config.json` calls a decoder that has this tower, and where the folder has its `model.`."""

    model_type: str
    class_name: str
    decoder_prefix: str = "model.language_model."
    mlx_decoder_prefix: str = "language_model.model."


@dataclass(frozen=True, kw_only=True)
class FolderForm:
    """`read` gives the config's fields from the whole `config.json`, and `write` is its inverse.

    The prefixes map the module's to the stored ones. `token_keys` are the keys that give a token's id.
    `kernel` names the patch embedding, if it is stored as a convolution, and gives its shape after the first
    axis. Here it is a linear layer.
    """

    read: Callable[[Fields], Settings]
    write: Callable[[Any], Settings]
    prefixes: Mapping[str, str]
    mlx_prefixes: Mapping[str, str]
    other_prefixes: tuple[tuple[str, str], ...] = ()  # The module's, with one that is only read.
    aliases: tuple[str, ...] = ()  # Other values of `model_type`.
    processor: str
    token_keys: Mapping[str, str]
    named_tokens: Mapping[str, str] = field(
        default_factory=dict
    )  # Its processor asks the tokenizer for these.
    processor_settings: Callable[[Any], Settings] = no_settings  # Those of `processor_config.json`.
    kernel: tuple[str, Callable[[Any], tuple[int, ...]]] | None = None


@dataclass(frozen=True, kw_only=True)
class MmprojForm:
    """`read` gives the config's own fields from the keys under `clip.vision.`, and the tensors' shapes.

    `write` gives its own keys. `names` has llama.cpp's name for each layer, with `#` for a block's number.
    `conversions` go by the module's name for a tensor, and work in float32.
    """

    names: Callable[[Any], Mapping[str, str]]
    conversions: Mapping[str, Conversion] = field(default_factory=dict)
    read: Callable[[Fields, Shapes], Settings]
    write: Callable[[Any], Settings] = no_settings
    activation: str = "gelu"
    divides_qkv: bool = False


@dataclass(frozen=True, kw_only=True)
class TowerFamily:
    """`name` is llama.cpp's type of projector. `decoders` has the families of decoders that it serves."""

    name: str
    config: type[TowerConfig]
    tower: type[Tower]
    decoders: Mapping[str, MultimodalType]
    preprocessing: Callable[[Any], Preprocessing]  # The publisher's, for files that do not state their own.
    markers: Markers
    # The fields of the decoder's config that say how it takes pictures, given both configs.
    decoder_settings: Callable[[Any, Any], Settings] = lambda config, decoder: {
        "vectors_per_picture_token": 1
    }
    hf: FolderForm
    gguf: MmprojForm


def as_kernel(shape: Callable[[Any], tuple[int, ...]]) -> Conversion:
    """For a linear layer that a format stores as a convolution, with the same order of elements."""
    return Conversion(
        read=lambda kernel, config: kernel.reshape(config.hidden_size, -1),
        write=lambda weight, config: weight.reshape(len(weight), *shape(config)),
    )


def rows_of(shapes: Shapes, name: str, keys: Fields, axis: int = 0) -> int:
    if len(shapes.get(name, ())) < 2:
        raise keys.error(f"missing tensor {name!r}")
    return shapes[name][axis]
