"""A recipe gives each layer a scheme: by a scheme's name, or by patterns in a TOML file."""

import dataclasses
import os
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
from jaxq.quantize.schemes import SCHEMES

KEEP = "keep"
_MAX_FILE_BYTES = 2**20

# A shell-style pattern for layers' names, and their scheme.
Rules = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Recipe:
    """The first match decides: the user's `layers`, then the model's `sensitive` layers, then `default`."""

    name: str
    default: str
    layers: Rules = ()
    sensitive: Rules = ()
    activations: Activations | None = None

    def protecting(self, sensitive: Mapping[str, str]) -> "Recipe":
        """This recipe, with those layers at their own scheme wherever the default would be coarser."""
        rules = tuple(rule for rule in sensitive.items() if _bits(rule[1]) > _bits(self.default))
        return dataclasses.replace(self, sensitive=rules + self.sensitive)

    def scheme_of(self, layer: str) -> str:
        rules = self.layers + self.sensitive
        return next((scheme for pattern, scheme in rules if fnmatchcase(layer, pattern)), self.default)

    def apply(self, tensors: Mapping[str, StoredTensor], layers: Collection[str]) -> dict[str, StoredTensor]:
        """`tensors`, in which the `.weight` of each of `layers` is rounded as it is read."""
        for pattern, _ in self.layers:
            if not any(fnmatchcase(layer, pattern) for layer in layers):
                raise JaxqError(f"{self.name}: {pattern!r} matches no layer; names are like {max(layers)!r}")
        result, undivided = dict(tensors), []
        for layer in layers:
            name, scheme = f"{layer}.weight", self.scheme_of(layer)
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
    if name in SCHEMES:
        named = Recipe(name, default=name)
        return named.protecting({"*embed_tokens": "q8_0"}) if name == "q4_0" else named
    path = Path(recipe).expanduser()
    if not path.is_file():
        raise JaxqError(f"unknown recipe {str(recipe)!r}: give a TOML file or one of {', '.join(SCHEMES)}")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise JaxqError(f"{path} is larger than a recipe may be ({_MAX_FILE_BYTES} bytes)")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise JaxqError(f"{path} is not a TOML file in UTF-8: {error}") from error
    return _parse(str(path), table)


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
