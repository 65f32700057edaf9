"""One row of a dataset, in any of the common forms, as a text or as a chat."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.files import parse_json

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}


class ChatRecord(NamedTuple):
    """Both have the shapes of OpenAI's chat API."""

    messages: list[Any]
    tools: list[Any]


class TextRecord(NamedTuple):
    """Fine-tuning learns the `text`, and only reads the `prompt` before it."""

    text: str
    prompt: str = ""


def parse_record(row: Any, where: str, has_chat_template: bool) -> TextRecord | ChatRecord:
    """A key that holds null counts as absent, since tables give every row every column."""
    if isinstance(row, str):
        return TextRecord(row)
    fields = {key: value for key, value in row.items() if value is not None} if isinstance(row, dict) else {}
    if isinstance(fields.get("text"), str):
        return TextRecord(fields["text"])
    if "messages" in fields:
        messages = _list_in(fields, "messages", where)
    elif "conversations" in fields:
        messages = [_from_sharegpt(turn, where) for turn in _list_in(fields, "conversations", where)]
        if fields.get("system"):
            messages.insert(0, {"role": "system", "content": fields["system"]})
    elif "prompt" in fields and "completion" in fields:
        prompt, completion = fields["prompt"], fields["completion"]
        if isinstance(prompt, str) and isinstance(completion, str) and not has_chat_template:
            return TextRecord(completion, prompt)
        messages = _as_messages(prompt, "user") + _as_messages(completion, "assistant")
    else:
        raise JaxqError(f"{where} has no text: give text, messages, conversations, or prompt and completion")
    return ChatRecord(messages, _tools(fields, where))


def _list_in(fields: Mapping[str, Any], key: str, where: str) -> list[Any]:
    if not isinstance(fields[key], list):
        raise JaxqError(f"{where}: {key} is {type(fields[key]).__name__}; give a list")
    return fields[key]


def _as_messages(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _tools(fields: Mapping[str, Any], where: str) -> list[Any]:
    """Tables often hold them as JSON text, since their schemas differ from row to row."""
    tools = fields.get("tools") or []
    if isinstance(tools, str):
        tools = parse_json(tools, f"{where}, tools")
    return _list_in({"tools": tools}, "tools", where)


def _from_sharegpt(turn: Any, where: str) -> Any:
    if not isinstance(turn, Mapping) or "from" not in turn:
        return turn
    speaker, value = turn["from"], turn.get("value")
    if not isinstance(speaker, str):
        raise JaxqError(f"{where}: a turn is from {brief(speaker)}; give a name, such as human or gpt")
    speaker = speaker.lower()
    if speaker == "function_call":
        calls = parse_json(value, f"{where}, function_call") if isinstance(value, str) else value
        return {"role": "assistant", "tool_calls": calls}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}
