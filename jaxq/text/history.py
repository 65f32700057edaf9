"""A conversation as clients send it, made into one that the model's template takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.text.chat import ROLES, ChatTemplate
from jaxq.text.events import past_call
from jaxq.text.scanner import BrokenCallError, parse_json

Json = dict[str, Any]


def parse_messages(messages: Any) -> list[Json]:
    """OpenAI's chat messages, with text for content, objects for arguments, and an id for every call."""
    messages = [messages] if isinstance(messages, Mapping) else messages
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise JaxqError("there are no messages: give at least one")
    parsed = [_message(message, i) for i, message in enumerate(messages)]
    unanswered: list[str] = []
    for i, message in enumerate(parsed):
        for j, call in enumerate(message.get("tool_calls", ())):
            call["id"] = call["id"] or f"call_{i}_{j}"
        if message["role"] == "assistant":
            unanswered = [call["id"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool":
            message.setdefault("tool_call_id", unanswered[0] if unanswered else "")
            unanswered = [one for one in unanswered if one != message["tool_call_id"]]
    return parsed


class RoleRules:
    """The orders of roles that a template takes, found by trying it. It may refuse others, or drop them."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._answers: dict[tuple[str, ...], bool] = {}

    def fit(self, messages: list[Json]) -> list[Json]:
        """`messages`, with each that the template has no place for joined to its neighbour."""
        fitted: list[Json] = []
        for message in messages:
            previous = fitted[-1]["role"] if fitted else None
            if message["role"] == "system" and not self._takes_system_after(previous):
                is_opening = previous == "system"
                message = message if is_opening else {"role": "user", "content": message["content"]}
            if fitted and self._must_join(fitted[-1], message):
                text = "\n\n".join(filter(None, [fitted[-1]["content"], message["content"]]))
                fitted[-1] = message | fitted[-1] | {"content": text}
            else:
                fitted.append(message)
        return fitted

    def _takes_system_after(self, role: str | None) -> bool:
        if role is None:
            return self._takes("system", "user", "assistant")
        return self._takes("system", "system", "user") and self._takes("user", "system", "user")

    def _must_join(self, previous: Json, message: Json) -> bool:
        roles = previous["role"], message["role"]
        if roles == ("system", "system"):
            return not self._takes_system_after("system")
        if roles in (("user", "user"), ("assistant", "assistant")) and "tool_calls" not in previous:
            return not self._takes("user", "user")
        return roles == ("tool", "user") and not self._takes("user", "call", "tool", "user")

    def _takes(self, *roles: str) -> bool:
        if roles not in self._answers:
            call = {"role": "assistant", "content": "", "tool_calls": [past_call("a" * 9, "f", {})]}
            probes: list[Json] = [
                call if role == "call" else {"role": role, "content": f"probe-{i}", "tool_call_id": "a" * 9}
                for i, role in enumerate(roles)
            ]
            try:
                rendered = self._template.render(probes)
            except JaxqError:
                rendered = ""
            self._answers[roles] = bool(rendered) and all(probe["content"] in rendered for probe in probes)
        return self._answers[roles]


def _message(message: Any, index: int) -> Json:
    if not isinstance(message, Mapping):
        raise JaxqError(f'message {index} must be like {{"role": "user", "content": "some text"}}')
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in ROLES:
        raise JaxqError(f"message {index} has the role {brief(role)}: choose from {', '.join(ROLES)}")
    if message.get("content") is None and role != "assistant":
        raise JaxqError(f"message {index} needs content")
    parsed = {"role": role, "content": _text(message.get("content") or "", index)}
    for field in ("name", "reasoning_content", "tool_call_id"):
        if message.get(field):
            parsed[field] = str(message[field])
    if calls := message.get("tool_calls"):
        parsed["tool_calls"] = [
            _call(call, index) for call in (calls if isinstance(calls, list) else [calls])
        ]
    return parsed


def _text(content: Any, index: int) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
            raise JaxqError(f"message {index} holds {brief(part)}, and only text is supported")
    return "\n".join(part["text"] for part in parts)


def _call(call: Any, index: int) -> Json:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise JaxqError(
            f"message {index} holds the call {brief(call)}: give its function's name and arguments"
        )
    return past_call(
        call.get("id") and str(call["id"]), function["name"], _arguments(function.get("arguments"))
    )


def _arguments(arguments: Any) -> Mapping[str, Any]:
    """Templates need an object. A past call that was cut short must not spoil the rest of its chat."""
    try:
        value = parse_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments or {}
    except BrokenCallError:
        value = None
    return value if isinstance(value, Mapping) else {"invalid_arguments": arguments}
