"""Every form of prompt to token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxq.errors import ContextLengthError, JaxqError
from jaxq.fields import brief
from jaxq.text.chat import ChatTemplate, Message
from jaxq.text.tokenizer import Tokenizer

# Text to continue, its token ids, or a conversation to answer.
Prompt = str | Sequence[int] | Message | Sequence[Message]


class Prompts:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self.template = ChatTemplate(tokenizer)
        self._tokenizer, self._context = tokenizer, context

    def encode(self, prompt: Any, /, **template_variables: Any) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(self._not_far_too_long(prompt))
        if isinstance(prompt, Mapping):
            prompt = [prompt]
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return self.encode_rendered(self.template.render(prompt, **template_variables))
        return token_ids(prompt)

    def encode_rendered(self, rendered: str) -> list[int]:
        return self.template.encode(self._not_far_too_long(rendered))

    def _not_far_too_long(self, text: str) -> str:
        """Tokenizing megabytes takes seconds, so text that cannot fit is refused by its length."""
        if len(text) > 2**16 and (fewest := len(text) // self._tokenizer.longest_token) > self._context:
            raise ContextLengthError(f"the prompt has at least {fewest} tokens", self._context)
        return text


def is_batch(prompt: Any) -> bool:
    """Whether `prompt` is a list of prompts, and not one prompt's ids or messages."""
    if hasattr(prompt, "ndim"):
        return prompt.ndim > 1 or (prompt.ndim == 1 and prompt.dtype.kind in "UO")
    if isinstance(prompt, str) or not isinstance(prompt, Sequence):
        return False
    return not prompt or isinstance(prompt[0], Sequence) or getattr(prompt[0], "ndim", 0) > 0


def token_ids(ids: Any) -> list[int]:
    try:
        array = np.asarray(ids)
    except ValueError:  # Rows of different lengths.
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise JaxqError(f"{brief(ids)} is not one row of token ids: give integers, as in [1, 2, 3]")
    return array.tolist()
