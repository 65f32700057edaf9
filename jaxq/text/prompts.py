"""Every form of prompt to token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxq.errors import ContextLengthError, JaxqError
from jaxq.text.chat import ChatTemplate, Message
from jaxq.text.tokenizer import Tokenizer

# Text to continue, its token ids, or a conversation to answer.
Prompt = str | Sequence[int] | Sequence[Message]


class Prompts:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self.template = ChatTemplate(tokenizer)
        self._tokenizer, self._context = tokenizer, context

    def encode(self, prompt: Any, /, **template_variables: Any) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(self._not_far_too_long(prompt))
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


def token_ids(ids: Any) -> list[int]:
    array = np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise JaxqError(f"token ids must be one row of integers, not {array.dtype} {list(array.shape)}")
    return array.tolist()
