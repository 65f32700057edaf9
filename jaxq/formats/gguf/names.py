"""A family's tensors as GGUF has them: under other names, and some with other values."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.models.language.family import Conversion, GgufForm


def translate(name: str, names: Mapping[str, str]) -> str | None:
    """Looks a tensor or its layer up, in a table that has `#` for the block's number."""
    block = re.search(r"[0-9]+", name)
    number = block[0] if block else "#"
    pattern = name.replace(number, "#", 1)
    layer, _, part = pattern.rpartition(".")
    if pattern in names:
        return names[pattern].replace("#", number)
    if layer in names and part in ("weight", "bias"):
        return f"{names[layer]}.{part}".replace("#", number)
    return None


def gguf_name(name: str, form: GgufForm) -> str:
    return translate(name, form.names) or name


def model_name(name: str, form: GgufForm, file: object) -> str:
    if not (found := translate(name, {theirs: ours for ours, theirs in form.names.items()})):
        raise JaxqError(f"{file}: unused tensor {brief(name)}: {form.architecture} has no such tensor")
    return found


def conversion_of(name: str, form: GgufForm) -> Conversion | None:
    return next((way for pattern, way in form.conversions.items() if fnmatchcase(name, pattern)), None)
