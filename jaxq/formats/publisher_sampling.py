"""The sampling settings that a publisher recommends, in `generation_config.json` and in GGUF."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxq.errors import JaxqWarning
from jaxq.fields import Fields, brief

_GGUF_PREFIX = "general.sampling."


class _Setting(NamedTuple):
    gguf_key: str
    kind: type = float
    least: float = 0
    most: float = 1e6


# By the names that `generation_config.json` and requests use.
_SETTINGS = {
    "temperature": _Setting("temp"),
    "top_k": _Setting("top_k", int, least=-1),
    "top_p": _Setting("top_p", least=math.ulp(0), most=1),
    "min_p": _Setting("min_p", most=1),
    "repetition_penalty": _Setting("penalty_repeat"),
    "penalty_last_n": _Setting("penalty_last_n", int, least=-1),
    "xtc_probability": _Setting("xtc_probability", most=1),
    "xtc_threshold": _Setting("xtc_threshold", most=1),
    "mirostat": _Setting("mirostat", int, most=2),
    "mirostat_tau": _Setting("mirostat_tau"),
    "mirostat_eta": _Setting("mirostat_eta"),
    # GGUF defines no key for these two, and llama.cpp passes over them.
    "presence_penalty": _Setting("presence_penalty", least=-2, most=2),
    "frequency_penalty": _Setting("frequency_penalty", least=-2, most=2),
}


def from_generation_config(config: Fields) -> dict[str, float]:
    sampling = _read(config, {name: name for name in _SETTINGS})
    return sampling | {"temperature": 0.0} if config.values.get("do_sample") is False else sampling


def to_generation_config(sampling: Mapping[str, float]) -> dict[str, Any]:
    """transformers samples only if `do_sample` says so."""
    return {**sampling, "do_sample": sampling.get("temperature") != 0} if sampling else {}


def from_gguf(metadata: Fields) -> dict[str, float]:
    return _read(metadata, {name: _GGUF_PREFIX + setting.gguf_key for name, setting in _SETTINGS.items()})


def to_gguf(sampling: Mapping[str, float]) -> dict[str, Any]:
    return {
        _GGUF_PREFIX + setting.gguf_key: sampling[name]
        for name, setting in _SETTINGS.items()
        if name in sampling
    }


def _read(source: Fields, keys: Mapping[str, str]) -> dict[str, float]:
    """The settings are only advice, so a bad one does not keep a model from opening."""
    sampling = {}
    for name, key in keys.items():
        if key not in source:
            continue
        value, setting = source.values[key], _SETTINGS[name]
        if (
            type(value) in (int, float)
            and setting.least <= value <= setting.most
            and setting.kind(value) == value
        ):
            sampling[name] = setting.kind(value)
        else:
            message = f"{source.where}: {key} cannot be {brief(value)}, and is left out"
            warnings.warn(message, JaxqWarning, stacklevel=2)
    if sampling.get("top_k") == -1:  # Another way to turn it off.
        sampling["top_k"] = 0
    return sampling
