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
from jaxq.kernels.matmul import Activations
from jaxq.quantize.mixtures import MIXTURES
from jaxq.quantize.schemes import SCHEMES

KEEP = "keep"
RECIPE_NAMES = tuple(dict.fromkeys([*SCHEMES, *MIXTURES]))
_MAX_FILE_BYTES = 2**20

# A shell-style pattern for layers' names, and their scheme.
Rules = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Recipe:
    """The first match decides: the user's `layers`, then the model's `sensitive` layers, then `default`.

    A `mixture` names the sensitive layers of a language model, once its shapes are known.
    """

    name: str
    default: str
    layers: Rules = ()
    sensitive: Rules = ()
    activations: Activations | None = None
    mixture: str | None = None

    def protecting(self, sensitive: Mapping[str, str]) -> "Recipe":
        """This recipe, with those layers at their own scheme wherever the default would be coarser."""
        rules = tuple(rule for rule in sensitive.items() if _bits(rule[1]) > _bits(self.default))
        return dataclasses.replace(self, sensitive=rules + self.sensitive)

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
        for layer in layers:
            name, scheme = f"{layer}.weight", recipe.scheme_of(layer)
            if scheme == KEEP:
                continue
            if rounded := SCHEMES[scheme].apply(name, tensors[name]):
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
    if name in SCHEMES:
        named = Recipe(name, default=name)
        return named.protecting({"*embed_tokens": "q8_0"}) if name == "q4_0" else named
    path = Path(recipe).expanduser()
    if mean_bits(recipe) is not None:
        raise JaxqError(
            f"{name} chooses each layer's width by measuring a language model: run `jaxq calibrate`, "
            "or give the recipe file that it wrote"
        )
    if not path.is_file():
        known = ", ".join(RECIPE_NAMES)
        raise JaxqError(f"unknown recipe {str(recipe)!r}: give a TOML file or one of {known}")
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
    schemes = (*SCHEMES, KEEP)
    return Recipe(
        name,
        default=choice("default", settings.get("default", KEEP), schemes),
        layers=tuple((pattern, choice(pattern, scheme, schemes)) for pattern, scheme in layers.items()),
        activations=None
        if activations is None
        else choice("activations", activations, get_args(Activations)),
    )


def _bits(scheme: str) -> int:
    return 16 if scheme == KEEP else SCHEMES[scheme].bits
