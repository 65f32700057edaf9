"""One row of a dataset, in any of the common forms, as a text, a chat or a preference.

A part that would change what is learned is read, or the row is refused. Other columns, such as an id, are
passed over. What a message may hold is decided by `parse_messages`, as in the server.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.files import parse_json
from jaxq.text.tokenizer.tokenizer import Tokenizer

Json = dict[str, Any]

# The names that datasets give to each part of a row. The first that a row has is read.
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
_COMPLETIONS = ("completion", "output", "response", "solution", "answer")
_CHOSEN = ("chosen", "chosen_response")
_REJECTED = ("rejected", "rejected_response")
_INPUTS = ("input", "context")  # Alpaca's and Dolly's: what an instruction is about.
_SYSTEMS = ("system", "system_prompt", "system_message", "developer")
_TOOLS = ("tools", "functions")
COLUMNS = frozenset(("text", *_CHATS, *_PROMPTS, *_COMPLETIONS, *_CHOSEN, *_REJECTED))

# What no row or message may hold, and the remedy.
_UNLEARNABLE = {
    "completions": "give one as the completion, or two as chosen and rejected",
    **dict.fromkeys(
        ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios"),
        "only text is supported",
    ),
    **dict.fromkeys(
        ("input_ids", "loss_mask", "completion_mask", "assistant_masks", "train_detail", "loss_scale"),
        'give text alone, with "weight": 0 on a message that is not to be learned',
    ),
}
# Columns with content. One that the row's form does not read must repeat what it does read.
_CONTENT = (
    *sorted(COLUMNS),
    *_INPUTS,
    *_SYSTEMS,
    *_TOOLS,
    *("history", "documents", "choices", "suffix", "chat_template_kwargs"),
    *("thinking", "reasoning", "reasoning_content", "rationale"),
)
# OpenAI's and ShareGPT's, Axolotl's and ms-swift's ways to say whether a message is learned.
_SWITCHES = ("weight", "train", "training", "loss")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
_CONTROL_NAME = r"(</?s>|<[be]os>|<(?:start|end)_of_turn>|<[|\uff5c][\w\u2581]{1,40}[|\uff5c]>)"
_LONGEST_NAME = 44
_LISTED_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"\s*:')


class ChatRecord(NamedTuple):
    """Messages and tools have the shapes of OpenAI's chat API. `variables` are for the template."""

    messages: list[Any]
    tools: list[Any]
    variables: Json


class TextRecord(NamedTuple):
    """Fine-tuning learns the `text`, and only reads the `prompt` before it."""

    text: str
    prompt: str = ""


Record = TextRecord | ChatRecord


class PreferenceRecord(NamedTuple):
    """One prompt with the better reply, and the same prompt with the worse."""

    chosen: Record
    rejected: Record


def parse_record(row: Any, tokenizer: Tokenizer) -> Record | PreferenceRecord:
    """A key that holds null counts as absent, since tables give every row every column."""
    fields = _columns({"text": row} if isinstance(row, str) else row)
    _refuse_unlearnable(fields, "the row")
    preference = _take_preference(fields, tokenizer)
    records = preference or [
        _take_chat(fields, tokenizer) or _take_pair(fields, tokenizer) or _take_text(fields)
    ]
    _refuse_unread(fields, records[0])
    for record in records:
        if isinstance(record, TextRecord):
            _refuse_foreign_tokens(record.prompt + record.text, tokenizer)
    return preference or records[0]


def is_rendered(text: str, tokenizer: Tokenizer) -> bool:
    """Whether a text is a chat that a template has already written out."""
    vocabulary = tokenizer.vocabulary
    of_any_text = (vocabulary.bos_token_id, vocabulary.eos_token_id, tokenizer.control_ids.get("<unk>"))
    return any(name in text for name, id in tokenizer.control_ids.items() if id not in of_any_text)


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items they begin with alike."""
    differences = (
        place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other
    )
    return next(differences, min(len(first), len(second)))


def _columns(row: Any) -> Json:
    present = _present(row) if isinstance(row, Mapping) else {}
    fields = {str(key).strip().lower(): value for key, value in present.items()}
    if len(fields) < len(present):
        raise JaxqError("two of its keys differ only by case or spaces: remove one")
    return fields


def _present(values: Mapping[str, Any]) -> Json:
    return {key: value for key, value in values.items() if value is not None}


def _take(fields: Json, names: tuple[str, ...]) -> Any:
    """Removes and gives the first of these columns that holds anything."""
    return next((fields.pop(name) for name in names if fields.get(name) not in (None, "", [])), None)


def _take_chat(fields: Json, tokenizer: Tokenizer) -> ChatRecord | None:
    name = next((name for name in _CHATS if fields.get(name)), None)
    return _chat(_as_list(fields.pop(name), name), fields, tokenizer) if name else None


def _take_pair(fields: Json, tokenizer: Tokenizer) -> Record | None:
    if not (any(map(fields.get, _PROMPTS)) and any(name in fields for name in _COMPLETIONS)):
        return None
    prompt, completion = _take(fields, _PROMPTS), _take(fields, _COMPLETIONS)
    return _pair(prompt, "" if completion is None else completion, fields, tokenizer)


def _pair(prompt: Any, completion: Any, fields: Json, tokenizer: Tokenizer) -> Record:
    """Takes what belongs to a pair from `fields`."""
    if isinstance(prompt, str):
        for name in _INPUTS:
            if isinstance(fields.get(name), str) and (about := fields.pop(name)).strip():
                prompt += f"\n\n{about}"
        needs_no_template = not tokenizer.vocabulary.chat_template or (
            prompt.lstrip().startswith(tuple(tokenizer.control_ids))
        )
        if isinstance(completion, str) and needs_no_template:
            return TextRecord(completion, prompt)
    # Replies within the prompt are context: only the completion is learned.
    context = [one | {"weight": 0} if isinstance(one, dict) else one for one in _turns(prompt, "user")]
    return _chat([*_take_history(fields), *context, *_turns(completion, "assistant")], fields, tokenizer)


def _take_preference(fields: Json, tokenizer: Tokenizer) -> PreferenceRecord | None:
    if not any(map(fields.get, (*_CHOSEN, *_REJECTED))):
        return None
    chosen, rejected = _take_reply(fields, _CHOSEN), _take_reply(fields, _REJECTED)
    if shared := _shared_turns(chosen, rejected):
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif name := next(filter(fields.get, _CHATS), None):
        prompt = _as_list(fields.pop(name), name)
    elif (prompt := _take(fields, _PROMPTS)) is None:
        return _texts_with_shared_start(chosen, rejected)
    worse = _pair(prompt, rejected, dict(fields), tokenizer)
    return PreferenceRecord(_pair(prompt, chosen, fields, tokenizer), worse)


def _take_reply(fields: Json, names: tuple[str, ...]) -> Any:
    """A text, which may be empty, or a list of messages."""
    if (name := next((name for name in names if name in fields), None)) is None:
        raise JaxqError(
            f"it has no {names[0]}: give both chosen and rejected, or one reply as the completion"
        )
    reply = fields.pop(name)
    if isinstance(reply, str) and _LISTED_MESSAGES.match(reply):
        return _as_list(reply, name)
    return [reply] if isinstance(reply, Mapping) else reply


def _shared_turns(chosen: Any, rejected: Any) -> int:
    """How many messages two whole conversations begin with alike. Each keeps its last, as its reply."""
    if not (isinstance(chosen, list) and isinstance(rejected, list) and chosen and rejected):
        return 0
    first = chosen[0] if isinstance(chosen[0], Mapping) else {}
    if str(first.get("role") or first.get("from")).lower() in ("assistant", "gpt", "function_call"):
        return 0
    if not (shared := shared_length(chosen[:-1], rejected[:-1])):
        raise JaxqError("chosen and rejected begin with different prompts: give two replies to the same one")
    return shared


def _texts_with_shared_start(chosen: Any, rejected: Any) -> PreferenceRecord:
    """Two whole texts. Their prompt is the words that they begin with alike."""
    are_texts = isinstance(chosen, str) and isinstance(rejected, str)
    start = chosen[: shared_length(chosen, rejected)] if are_texts else ""
    if not (prompt := start[: max(start.rfind(" "), start.rfind("\n"), 0)]).strip():
        raise JaxqError("chosen and rejected have no prompt: give prompt, or begin both with it")
    return PreferenceRecord(*(TextRecord(text.removeprefix(prompt), prompt) for text in (chosen, rejected)))


def _take_history(fields: Json) -> list[Json]:
    """Alpaca's earlier exchanges."""
    exchanges = _as_list(fields.pop("history", None) or [], "history")
    if not all(isinstance(exchange, list | tuple) and len(exchange) == 2 for exchange in exchanges):
        raise JaxqError(f"history is {brief(exchanges)}: give a list of [prompt, reply] pairs")
    return [turn for asked, reply in exchanges for turn in _turns(asked, "user") + _turns(reply, "assistant")]


def _take_text(fields: Json) -> TextRecord:
    if isinstance(fields.get("text"), str):
        return TextRecord(fields.pop("text"))
    if any(name in fields for name in _CHATS):
        raise JaxqError("there are no messages: give at least one")
    raise JaxqError(
        f"it has no text in {brief(list(fields))}: give text, messages, conversations, prompt and "
        "completion, or instruction and output"
    )


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _as_list(value: Any, name: str) -> list[Any]:
    """Tables often hold a list as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_json(value, name)
    if not isinstance(value, list):
        raise JaxqError(f"{name} is {type(value).__name__}; give a list")
    return value


def _chat(turns: list[Any], fields: Json, tokenizer: Tokenizer) -> ChatRecord:
    """Takes what belongs to a chat from `fields`."""
    tools = _take(fields, _TOOLS) or []
    if isinstance(tools, list):
        tools = [parse_json(one, "tools") if isinstance(one, str) else _unpadded_schema(one) for one in tools]
    tools = _as_list(tools, "tools")
    messages = [_message(turn, f"message {index}", tokenizer) for index, turn in enumerate(turns)]
    # Arrow gives every message the keys of all, so a user's null calls show that it wrote the row.
    is_padded = any(turn.get("role") == "user" and turn.get("tool_calls", ()) is None for turn in turns)
    for message in messages:
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = [_unpadded_call(call, tools, is_padded) for call in calls]
    has_system = any(message.get("role") in ("system", "developer") for message in messages)
    if not has_system and (system := _take(fields, _SYSTEMS)):
        messages.insert(0, {"role": "system", "content": system})
    variables = fields.pop("chat_template_kwargs", None) or {}
    variables = parse_json(variables, "chat_template_kwargs") if isinstance(variables, str) else variables
    if not isinstance(variables, Mapping):
        raise JaxqError(f"chat_template_kwargs is {brief(variables)}: give an object")
    beside = {name: fields[name] for name in ("reasoning_effort", "enable_thinking") if name in fields}
    return ChatRecord(messages, tools, beside | _present(variables))


def _message(turn: Any, name: str, tokenizer: Tokenizer) -> Json:
    """In OpenAI's shape, with a `weight` of 1 if it is to be learned, and else 0."""
    if not isinstance(turn, Mapping):
        raise JaxqError(f'{name} must be like {{"role": "user", "content": "some text"}}')
    message = _present(turn)
    _refuse_unlearnable(message, name)
    if key := next(filter(message.get, (*_CHOSEN, *_REJECTED)), None):
        raise JaxqError(f"{name} has {key}: give chosen and rejected beside the messages")
    if "from" in message:
        message |= _from_sharegpt(message.pop("from"), message.pop("value", message.get("content")))
    content, is_reply = message.get("content"), message.get("role") == "assistant"
    for part in content if isinstance(content, list) else ():
        if isinstance(part, Mapping) and part.get("text") is None and part.get("thinking") is None:
            raise JaxqError(f"{name} holds {brief(_present(part))}, and only text is supported")
    if is_reply and isinstance(content, str):
        message["content"] = _without_end_token(content, tokenizer)
    switches = {key: message[key] for key in _SWITCHES if key in message}
    for key, value in switches.items():
        if value not in ((0, 1) if is_reply else (0,)):
            raise JaxqError(f"{name} has {key} {brief(value)}: give 0, or 1 for an assistant's message")
    return message | {"weight": int(is_reply and all(switches.values()) and not message.get("masked"))}


def _from_sharegpt(speaker: Any, value: Any) -> Json:
    if not isinstance(speaker, str):
        raise JaxqError(f"a turn is from {brief(speaker)}; give a name, such as human or gpt")
    speaker = speaker.lower()
    if speaker == "function_call":
        calls = parse_json(value, "function_call") if isinstance(value, str) else value
        return {"role": "assistant", "tool_calls": calls}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}


def _without_end_token(reply: str, tokenizer: Tokenizer) -> str:
    """Strips a typed end token: the template adds its own, and would treat this one as letters."""
    for name in (tokenizer.control_names[id] for id in tokenizer.stop_ids & tokenizer.control_names.keys()):
        if reply.rstrip().endswith(name):
            return reply.rstrip().removesuffix(name)
    _refuse_foreign_tokens(reply, tokenizer)
    return reply


def _unpadded_schema(value: Any) -> Any:
    """Removes the nulls with which Arrow gives every tool the parameters of all. A null default stays."""
    if isinstance(value, Mapping):
        kept = [key for key in value if value[key] is not None or (key == "default" and _takes_null(value))]
        return {key: _unpadded_schema(value[key]) for key in kept}
    return list(map(_unpadded_schema, value)) if isinstance(value, list) else value


def _unpadded_call(call: Any, tools: list[Any], is_padded: bool) -> Any:
    """Removes the nulls with which Arrow pads a call's arguments, unless its tool takes a null there."""
    function = _function_of(call)
    tool = next((one for one in map(_function_of, tools) if one.get("name") == function.get("name")), None)
    if not isinstance(function.get("arguments"), Mapping) or not (tool or is_padded):
        return call
    arguments = _unpadded_value(function["arguments"], tool and tool.get("parameters"))
    return {"id": call.get("id"), "function": {**function, "arguments": arguments}}


def _function_of(value: Any) -> Mapping[str, Any]:
    function = value.get("function") or value if isinstance(value, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _unpadded_value(value: Any, schema: Any) -> Any:
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(value, list):
        return [_unpadded_value(item, schema.get("items")) for item in value]
    if not isinstance(value, Mapping):
        return value
    known = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
    kept = [key for key in value if value[key] is not None or _takes_null(known.get(key))]
    return {key: _unpadded_value(value[key], known.get(key)) for key in kept}


def _takes_null(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False
    types = [schema.get(keyword) for keyword in ("type", "anyOf", "oneOf")]
    return '"null"' in json.dumps(types, default=str) or schema.get("nullable") is True


def _refuse_unlearnable(fields: Json, name: str) -> None:
    for key, remedy in _UNLEARNABLE.items():
        if key in fields and not (isinstance(fields[key], str | list) and not fields[key]):
            raise JaxqError(f"{name} has {key}: {remedy}")


def _refuse_unread(fields: Json, record: Record) -> None:
    """`fields` are the columns that the record has not taken."""
    # Beside a bare text, a label of 0 is a class and no verdict.
    is_document = isinstance(record, TextRecord) and not record.prompt
    verdicts = ("false",) if is_document else ("false", "0", "0.0", "-1")
    for key in ("label", "kto_tag"):
        if str(fields.get(key)).strip().lower() in verdicts:
            raise JaxqError(
                f"{key} is {brief(fields[key])}, which marks a bad example, and jaxq would learn it as a "
                "good one: remove such rows"
            )
    if fields.get("weight", 1) not in (1, "1", "1.0"):
        raise JaxqError(f"weight is {brief(fields['weight'])}, but all rows weigh the same: remove the key")
    unread = [key for key in _CONTENT if fields.get(key)]
    read = _texts_in(record.messages if isinstance(record, ChatRecord) else list(record)) if unread else []
    for key in unread:
        repeats = all(any(text in own for own in read) for text in _texts_in(fields[key]))
        # Many datasets add the whole row, already formatted, as `text`.
        is_formatted = key == "text" and all(
            paragraph in str(fields[key]) for own in read for paragraph in own.split("\n\n")
        )
        if not (repeats or is_formatted) or key in _TOOLS:
            raise JaxqError(
                f"{key} is {brief(fields[key])}, which the rest of the row does not hold, and it would not "
                "be learned: remove it, or put it in a message"
            )


def _texts_in(value: Any) -> list[str]:
    """Every text in a column or in messages, but for the names of the speakers."""
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key not in ("role", "from", "type", *_SWITCHES)]
    if isinstance(value, list):
        return [text for item in value for text in _texts_in(item)]
    return [] if value is None else [str(value).strip()]


def _refuse_foreign_tokens(text: str, tokenizer: Tokenizer) -> None:
    """A text that opens or closes with another model's control token was written for that model."""
    text = text.strip()
    for found in (re.match(_CONTROL_NAME, text), re.search(_CONTROL_NAME + "$", text[-_LONGEST_NAME:])):
        if found and found[1] not in tokenizer.added_ids:
            raise JaxqError(
                f"{found[1]} is not a token of this model, and would be learned as letters: remove it, and "
                "give a chat as messages"
            )
