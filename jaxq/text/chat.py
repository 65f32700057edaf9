"""A conversation to a prompt, through the checkpoint's own template."""

import datetime
import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from jaxq.errors import JaxqError
from jaxq.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]

ROLES = ("system", "user", "assistant", "tool")
MAX_PROMPT_CHARACTERS = 2**25


class ChatTemplate:
    """Control tokens come from the template alone: one typed in a message stays text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.source = tokenizer.vocabulary.chat_template or ""
        names = sorted(tokenizer.control_ids, key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(map(re.escape, names)) or "(?!)") + ")")
        # Breaks up a typed name while the template runs. No message can know it.
        self._mark = secrets.token_hex(16)

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """The text for `encode`. `variables` are the template's, such as `tools` and `enable_thinking`."""
        _check(messages)
        return self.render_parsed(messages, **variables)

    def render_parsed(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """As `render`, for messages that a dialect has already put in this template's own shape."""
        self._tokenizer.require_text()
        vocabulary = self._tokenizer.vocabulary
        tokens = {"bos_token": vocabulary.bos_token_id, "eos_token": vocabulary.eos_token_id}
        context = {
            "add_generation_prompt": True,
            **self._marked({**variables, "messages": messages}),
            **{name: "" if i is None else self._tokenizer.decode([i]) for name, i in tokens.items()},
        }
        template, pieces, length = self._template, [], 0
        try:
            for piece in template.generate(context):
                pieces.append(piece)
                if (length := length + len(piece)) > MAX_PROMPT_CHARACTERS:
                    _refuse(f"it wrote more than {MAX_PROMPT_CHARACTERS} characters")
        except Exception as error:  # A template is a program, and may fail in any way.
            raise JaxqError(f"the model's chat template refused these messages: {error}") from error
        return "".join(pieces)

    def encode(self, rendered: str) -> list[int]:
        if self._mark not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        pieces, controls = enumerate(self._control.split(rendered)), self._tokenizer.control_ids
        return self._tokenizer.encode_pieces(
            [controls[p] if i % 2 else p.replace(self._mark, "") for i, p in pieces]
        )

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda name: name[0][0] + self._mark + name[0][1:], value)
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        return [self._marked(item) for item in value] if isinstance(value, list | tuple) else value

    @functools.cached_property
    def _template(self) -> "jinja2.Template":
        # Imported here, so that a model which is given no messages runs without Jinja.
        import jinja2.sandbox

        if not self.source:
            raise JaxqError("this model has no chat template: give it a plain prompt")
        # The dialect that transformers gives its templates.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
        try:
            # `generation` blocks only mark text for training.
            return environment.from_string(re.sub(r"({%-?\s*)(end)?generation\b", r"\1\2with", self.source))
        except jinja2.TemplateSyntaxError as error:
            raise JaxqError(f"the model's chat template is broken at line {error.lineno}: {error}") from error


def _refuse(reason: str) -> NoReturn:
    raise JaxqError(reason)


def _check(messages: Sequence[Message]) -> None:
    if not messages:
        raise JaxqError("there are no messages: give at least one")
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise JaxqError(f'message {i} must be like {{"role": "user", "content": "some text"}}')
        if message.get("role") not in ROLES:
            raise JaxqError(
                f"message {i} has the role {message.get('role')!r}: choose from {', '.join(ROLES)}"
            )
