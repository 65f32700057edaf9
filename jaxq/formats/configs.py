"""From the settings that any format gives, to a family's checked config."""

from collections.abc import Iterable
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.models.language.config import LIMITS, DecoderConfig
from jaxq.models.language.family import Family


def unknown_architecture(source: Fields, name: str, known: Iterable[str]) -> JaxqError:
    return source.error(f"unknown architecture {brief(name)}: jaxq runs {', '.join(dict.fromkeys(known))}")


def limited_size(source: Fields, key: str, field: str, *default: int) -> int:
    """A size that is refused before anything is built from it, if it is past the limit of `field`."""
    if (size := source.size(key, *default)) > LIMITS[field]:
        raise source.error(f"{source.prefix}{key} is {size}, past the limit of {LIMITS[field]}")
    return size


def make_config(family: Family, settings: dict[str, Any], source: Fields) -> DecoderConfig:
    settings = {**settings, "model_type": family.model_type}
    return checked(family.config(**settings), source)


def checked(config: DecoderConfig, source: Fields) -> DecoderConfig:
    """The config, unless its sizes cannot make a model."""
    try:
        config.check()
    except JaxqError as error:
        raise source.error(str(error)) from None
    return config
