"""A conversation to a prompt, through the checkpoint's own template."""

import copy
import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from jaxq.errors import JaxqError
from jaxq.text.chat.template_sandbox import UnusableTemplateError, sandbox_of
from jaxq.text.chat.usual_templates import usual_template
from jaxq.text.tokenizer.tokenizer import Tokenizer

Message = Mapping[str, Any]


class ChatTemplate:
    """Renders and encodes chats. A control token's name that is typed in a message stays plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, vocabulary = tokenizer, tokenizer.vocabulary
        self._tool_source = vocabulary.named_chat_templates.get("tool_use")
        self.source = vocabulary.chat_template or self._tool_source or usual_template(tokenizer)
        names = sorted(tokenizer.control_ids, key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(map(re.escape, names)) or "(?!)") + ")")
        # This secret is put inside each control token's name that a message holds, so that it stays text.
        self._mark = secrets.token_hex(16)
        self._needs_parts: dict[str, bool] = {}  # By source.

    @functools.cached_property
    def for_tools(self) -> "ChatTemplate":
        """The template named `tool_use`, or else this one. Either encodes what the other renders."""
        if not self._tool_source:
            return self
        template = copy.copy(self)
        template.source, template._tool_source = self._tool_source, None
        return template

    def check(self) -> None:
        """Raises if the template does not compile, or never ends."""
        sandbox_of(self.source).check()

    def close(self) -> None:
        """Ends the processes that render this template and the one for tools."""
        for template in {self, self.for_tools}:
            sandbox_of(template.source).close()

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """The text for `encode`. `variables` are the template's, such as `tools` and `enable_thinking`."""
        self._tokenizer.require_text()
        if not self.source:
            raise JaxqError(
                "this model has no chat template: give it a plain prompt, or a template with --chat-template"
            )
        return self._render(
            list(map(_with_parts, messages)) if self._reads_only_parts() else messages, variables
        )

    def _reads_only_parts(self) -> bool:
        """Whether the template drops content that is a string, as SmolVLM's does in most of its copies."""

        def shows(message: Message) -> bool:
            try:
                return "probe-text" in self._render([message], {})
            except UnusableTemplateError:
                raise
            except JaxqError:
                return False

        if self.source not in self._needs_parts:
            plain = {"role": "user", "content": "probe-text"}
            sees = "image" in self.source
            self._needs_parts[self.source] = sees and not shows(plain) and shows(_with_parts(plain))
        return self._needs_parts[self.source]

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        vocabulary = self._tokenizer.vocabulary
        bos, eos = (
            "" if token is None else self._tokenizer.decode([token])
            for token in (vocabulary.bos_token_id, vocabulary.eos_token_id)
        )
        try:
            marked = self._marked({"add_generation_prompt": True, **variables, "messages": messages})
        except RecursionError:
            raise JaxqError("the messages or the tools are nested too deeply: flatten them") from None
        text = sandbox_of(self.source).render(marked | {"bos_token": bos, "eos_token": eos})
        return bos + text if vocabulary.chat_needs_bos and not text.lstrip().startswith(bos) else text

    def probe(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """As `render`, but empty if the template refuses."""
        try:
            return self.render(messages, **variables)
        except UnusableTemplateError:
            raise
        except JaxqError:
            return ""

    def end_of_turn(self) -> int | None:
        """The added token that the template writes after an answer."""
        roles = ("user", "assistant", "user")
        text = self.probe([{"role": role, "content": f"probe-{role}"} for role in roles])
        after, added = text.partition("probe-assistant")[2].lstrip(), self._tokenizer.added_ids
        names = [name for name in added if after.startswith(name)]
        return added[max(names, key=len)] if names else None

    def encode(self, rendered: str) -> list[int]:
        if self._mark not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        pieces, controls = enumerate(self._control.split(rendered)), self._tokenizer.control_ids
        return self._tokenizer.encode_pieces(
            [controls[p] if i % 2 else p.replace(self._mark, "") for i, p in pieces]
        )

    def as_text(self, rendered: str) -> str:
        """What transformers would have rendered: here a control token's name in a message is that token."""
        return rendered.replace(self._mark, "")

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda name: name[0][0] + self._mark + name[0][1:], value)
        if isinstance(value, Mapping):
            return {self._marked(str(key)): self._marked(item) for key, item in value.items()}
        return [self._marked(item) for item in value] if isinstance(value, list | tuple) else value


def _with_parts(message: Message) -> Message:
    content = message.get("content")
    return (
        {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
    )
