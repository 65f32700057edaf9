"""A recipe gives each layer a scheme: by a scheme's name, or by patterns in a TOML file."""

import dataclasses
import json
import os
import re
import tomllib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, get_args

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.hf.float_layers import stays_in_floats, why_no_packed_experts
from jaxq.kernels.matmul import Activations
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.language.config import DecoderConfig
from jaxq.quantize.mixtures import MIXTURES
from jaxq.quantize.schemes import FLOAT_SCHEMES, SCHEMES, in_floats

KEEP = "keep"
RECIPE_NAMES = tuple(dict.fromkeys([*SCHEMES, *MIXTURES, *FLOAT_SCHEMES]))
_MAX_FILE_BYTES = 2**20
# Rounding ordinary weights to these leaves noise.
_NEED_LEARNING = ("int2", "ternary", "1bit")
# As in llm-compressor, these leave the tables alone. vLLM's kernels take no layer as narrow as the last two.
_SPARING_TABLES = ("w8a16", "w4a16", "nvfp4")
_TABLES = ("*embed_tokens*", "lm_head", "*.in_proj_a", "*.in_proj_b")
# Other programs' names for a width, and what to give here. The first that matches a whole name decides.
_OTHER_SPELLINGS = {
    r"none|auto|(fp?|float)32|32bits?": "leave it out to keep the weights as stored",
    r"(bfp?|bfloat)16|16bits?": "give bf16",
    r"(fp|float)16|half": "give f16",
    r"nvfp4.+|fp4": "give nvfp4",
    r".*(fp8|float8|e4m3).*": "give fp8",
    r"1[.,]58.*|tq\d.*": "give ternary",
    r"\D*8.*": "give q8_0",
    r"\D*6.*": "give int6, or q6_k for a GGUF",
    r"\D*5.*": "give int5, or q5_k_m for a GGUF",
    r"\D*4.*|awq|gptq|bnb|bitsandbytes": "give int4, or q4_k_m for a GGUF, or w4a16 for transformers",
    r"\D*3.*": "give int3, or q3_k_m for a GGUF",
    r"\D*[12].*": "give int2, ternary or 1bit to `jaxq calibrate`",
}

# A shell-style pattern for layers' names, and their scheme.
Rules = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Recipe:
    """The first match decides: the user's `layers`, then the model's `sensitive` layers, then `default`.

    A `mixture` names the sensitive layers of a language model, once its shapes are known.
    One that is `only_on_grid` refuses to round to its default any weights but those made for it.
    """

    name: str
    default: str
    layers: Rules = ()
    sensitive: Rules = ()
    activations: Activations | None = None
    mixture: str | None = None
    only_on_grid: bool = False

    def refusing_noise(self) -> "Recipe":
        """For a model that is to be used as rounded. A recipe file is taken at its word."""
        return dataclasses.replace(self, only_on_grid=self.name in _NEED_LEARNING)

    def protecting(self, sensitive: Mapping[str, str]) -> "Recipe":
        """This recipe, with those layers at their own scheme wherever the default would be coarser."""
        rules = tuple(rule for rule in sensitive.items() if _bits(rule[1]) > _bits(self.default))
        return dataclasses.replace(self, sensitive=rules + self.sensitive)

    def for_format(self, format: str, tensors: Mapping[str, StoredTensor], config: object) -> "Recipe":
        """This recipe, with the layers that the format takes only in floats as stored, or else unpacked."""
        if format != "hf" or self.default not in SCHEMES:
            return self
        spared = list(filter(stays_in_floats, tensors))
        experts = [name for name in tensors if ".experts." in name]
        if (
            experts
            and isinstance(config, DecoderConfig)
            and (cause := why_no_packed_experts(config, self.default == "nvfp4"))
        ):
            others = "w4a16" if not why_no_packed_experts(config, False) else "a GGUF"
            message = (
                f"{self.name} leaves the experts in floats, because {cause}; {others} can hold them packed"
            )
            warnings.warn(message, JaxqWarning, stacklevel=2)
            spared += experts
        rules = tuple(
            (name.removesuffix(".weight"), "bf16" if isinstance(tensors[name].spec, PackedWeight) else KEEP)
            for name in spared
            if len(tensors[name].spec.shape) == 2
        )
        return dataclasses.replace(self, sensitive=(("mtp.*", KEEP), *rules, *self.sensitive))

    def for_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> "Recipe":
        return self.protecting(MIXTURES[self.mixture].schemes(shapes)) if self.mixture else self

    def as_toml(self) -> str:
        """A file that `read_recipe` takes, of a recipe that is all in its `layers` and `default`."""
        rules = "".join(f"{json.dumps(pattern)} = {json.dumps(scheme)}\n" for pattern, scheme in self.layers)
        return f'default = "{self.default}"\n\n[layers]\n{rules}'

    def scheme_of(self, layer: str) -> str:
        rules = self.layers + self.sensitive
        return next((scheme for pattern, scheme in rules if fnmatchcase(layer, pattern)), self.default)

    def apply(self, tensors: Mapping[str, StoredTensor], layers: Collection[str]) -> dict[str, StoredTensor]:
        """`tensors`, in which the `.weight` of each of `layers` is rounded as it is read."""
        for pattern, _ in self.layers:
            if not any(fnmatchcase(layer, pattern) for layer in layers):
                raise JaxqError(f"{self.name}: {pattern!r} matches no layer; names are like {max(layers)!r}")
        recipe = self.for_shapes({name: tensor.spec.shape for name, tensor in tensors.items()})
        result, undivided = dict(tensors), []
        if self.default in FLOAT_SCHEMES:  # A file may pack even the layers that no recipe would.
            packed = [name for name, tensor in tensors.items() if isinstance(tensor.spec, PackedWeight)]
            others = [name for name in packed if name.removesuffix(".weight") not in layers]
            result |= {name: in_floats(name, tensors[name], self.default) for name in others}
        for layer in layers:
            name, scheme = f"{layer}.weight", recipe.scheme_of(layer)
            if scheme == KEEP:
                continue
            if scheme in FLOAT_SCHEMES:
                result[name] = in_floats(name, tensors[name], scheme)
                continue
            only_on_grid = self.only_on_grid and scheme == self.default
            rounding = dataclasses.replace(SCHEMES[scheme], only_on_grid=only_on_grid)
            if rounded := rounding.apply(name, tensors[name]):
                result[name] = rounded
            else:
                undivided.append(layer)
        if undivided:
            warnings.warn(
                f"{self.name}: {len(undivided)} layers, such as {undivided[0]}, stay as stored because their "
                "rows do not divide into groups; int8 takes any width",
                JaxqWarning,
                stacklevel=2,
            )
        return result


def read_recipe(recipe: str | os.PathLike[str]) -> Recipe:
    """The recipe of a scheme's name, or of a file."""
    name = str(recipe).strip().lower()
    if name in MIXTURES:
        return Recipe(name, default=MIXTURES[name].default, mixture=name)
    if name in SCHEMES or name in FLOAT_SCHEMES:
        named = Recipe(name, default=name)
        if name in _SPARING_TABLES:
            return named.protecting(dict.fromkeys(_TABLES, KEEP))
        return named.protecting({"*embed_tokens": "q8_0"}) if name == "q4_0" else named
    path = Path(recipe).expanduser()
    if not path.is_file():
        raise _unknown(str(recipe))
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise JaxqError(f"{path} is larger than a recipe may be ({_MAX_FILE_BYTES} bytes)")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise JaxqError(f"{path} is not a TOML file in UTF-8: {error}") from error
    return _parse(str(path), table)


def mean_bits(recipe: object) -> float | None:
    """The 3.5 of `"3.5bit"`. None for any other recipe, such as the scheme `"1bit"`."""
    name = str(recipe).strip().lower()
    mean = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)[ -]?bits?", name)
    return float(mean[1]) if mean and name not in SCHEMES else None


def _unknown(recipe: str) -> JaxqError:
    name, mean = re.sub(r"[ _-]", "", recipe.lower()), mean_bits(recipe)
    hints = [f"give {known}" for known in RECIPE_NAMES if re.sub(r"[_-]", "", known) == name]
    hints += [hint for pattern, hint in _OTHER_SPELLINGS.items() if re.fullmatch(pattern, name)]
    if mean is not None:
        measured = (
            f"{recipe.strip()} chooses each layer's width by measuring a language model: run "
            "`jaxq calibrate`, or give the recipe file that it wrote"
        )
        is_one_width = hints and (mean.is_integer() or name.startswith("1.58"))
        return JaxqError(f"for one width, {hints[0]}; {measured}" if is_one_width else measured)
    choices = f"a TOML file or one of {', '.join(RECIPE_NAMES)}"
    if hints and not re.search(r"[/\\]|\.toml$", name):
        return JaxqError(f"unknown recipe {recipe!r}: {hints[0]}. A recipe is {choices}")
    return JaxqError(f"unknown recipe {recipe!r}: give {choices}")


def _parse(name: str, table: dict[str, Any]) -> Recipe:
    def choice(key: str, value: object, choices: Collection[str]) -> Any:
        if isinstance(value, dict):
            raise JaxqError(f"{name}: {key} is a table; put a layer name that has dots in quotes")
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise JaxqError(f"{name}: {key} is {value!r}; choose from {', '.join(choices)}")
        return value.strip().lower()

    settings = {choice("a key", key, ("default", "layers", "activations")): v for key, v in table.items()}
    layers, activations = settings.get("layers", {}), settings.get("activations")
    if not settings or not isinstance(layers, dict):
        raise JaxqError(f'{name}: a recipe sets default = "SCHEME", or has a [layers] table, or both')
    schemes = (*SCHEMES, *FLOAT_SCHEMES, KEEP)
    return Recipe(
        name,
        default=choice("default", settings.get("default", KEEP), schemes),
        layers=tuple((pattern, choice(pattern, scheme, schemes)) for pattern, scheme in layers.items()),
        activations=None
        if activations is None
        else choice("activations", activations, get_args(Activations)),
    )


def _bits(scheme: str) -> int:
    return SCHEMES[scheme].bits if scheme in SCHEMES else 16
