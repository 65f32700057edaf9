"""The parts of a checkpoint that a language model does without: towers for other media, and draft heads."""

import re
import warnings
from collections.abc import Mapping

from jaxq.errors import JaxqWarning

# By the first part of a tensor's name, in Hugging Face's folders and in GGUF.
_PARTS = {
    "a vision tower": "vision_tower|vision_model|visual|multi_modal_projector|embed_vision|v|mm",
    "an audio tower": "audio_tower|embed_audio|a",
    "a multi-token head": "mtp",
}


def language_tensors[T](tensors: Mapping[str, T], source: object) -> dict[str, T]:
    """The tensors of the language model. One warning names what else there was."""
    kept, left_out = dict(tensors), []
    for part, pattern in _PARTS.items():
        if names := [name for name in kept if re.match(rf"(model\.)?({pattern})\.", name)]:
            left_out.append(part)
        for name in names:
            del kept[name]
    if left_out:
        message = f"{source} opens as a language model: it also holds {' and '.join(left_out)}, left out here"
        warnings.warn(message, JaxqWarning, stacklevel=2)
    return kept
