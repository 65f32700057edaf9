"""The parts of a checkpoint beside its decoder: towers for other media, and draft heads."""

import re
import warnings
from collections.abc import Mapping

from jaxq.errors import JaxqWarning

_VISION, _HEAD = "a vision tower", "a multi-token head"
# By the first part of a tensor's name, in Hugging Face's folders and in GGUF.
_PARTS = {
    "an audio tower": r"audio_\w+|embed_audio|a|mm\.a",
    _VISION: r"vision_\w+|visual|multi_?modal_\w+|embed_vision|connector|v|mm",
    _HEAD: "mtp",
}


def language_tensors[T](
    tensors: Mapping[str, T],
    source: object,
    blocks: int | None = None,
    *,
    sees: bool = False,
    drafts: bool = False,
) -> dict[str, T]:
    """The tensors of the language model. One warning names what else there was.

    In GGUF a multi-token head follows the decoder's own `blocks`.
    A model that `sees` has its tower read apart, and one that `drafts` its head.
    """
    parts = {name: _part(name, blocks) for name in tensors}
    read_apart = {_VISION: sees, _HEAD: drafts}
    others = [part for part in dict.fromkeys(parts.values()) if part and not read_apart.get(part)]
    if left_out := " and ".join(others):
        message = f"{source} opens as a language model: it also holds {left_out}, left out here"
        warnings.warn(message, JaxqWarning, stacklevel=2)
    return {name: tensor for name, tensor in tensors.items() if not parts[name]}


def is_vision(name: str) -> bool:
    return _part(name, None) == _VISION


def is_left_out(name: str) -> bool:
    return _part(name, None) is not None


def _part(name: str, blocks: int | None) -> str | None:
    block = re.match(r"blk\.([0-9]{1,9})\.", name)
    if blocks and block and int(block[1]) >= blocks:
        return _HEAD
    prefix = r"(language_model\.|model\.)*"
    return next((part for part, pattern in _PARTS.items() if re.match(rf"{prefix}({pattern})\.", name)), None)
