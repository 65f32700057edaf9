"""Telling a model about tools, whether or not its template knows them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxq.text.chat import ChatTemplate, Message
from jaxq.text.reply import CALL, END_CALL, END_THINK, THINK, Thinking

_INSTRUCTIONS = f"""You can call these functions:
{{functions}}

To call one, reply with exactly:
{CALL}
{{{{"name": "the function's name", "arguments": {{{{its arguments}}}}}}}}
{END_CALL}
Its result will come back inside <tool_response> tags."""


def render_with_tools(
    template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], **variables: Any
) -> str:
    """Templates in Qwen's convention get `tools`. For all others it is spelled out in the messages."""
    if CALL in template.source and "tools" in template.source:
        return template.render(messages, **variables, **({"tools": tools} if tools else {}))
    plain = [_without_tool_fields(message) for message in messages]
    if tools:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        text = "\n\n".join([*system, _INSTRUCTIONS.format(functions=functions)])
        plain.insert(0, {"role": "system", "content": text})
    return template.render(plain, **variables)


def thinking_after(template: ChatTemplate, rendered: str) -> Thinking:
    ending = rendered.rstrip()
    if THINK not in template.source or ending.endswith(END_THINK):
        return "off"
    return "open" if ending.endswith(THINK) else "optional"


def _without_tool_fields(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if not message.get("tool_calls"):
        return message
    calls = [
        f"{CALL}\n{json.dumps(c['function'], ensure_ascii=False)}\n{END_CALL}" for c in message["tool_calls"]
    ]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}
