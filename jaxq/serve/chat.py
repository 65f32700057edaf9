"""`/v1/chat/completions`."""

import uuid
from collections.abc import Sequence
from typing import Any

import pydantic_core

from jaxq.engine.request import Delta, Request, Score
from jaxq.serve.bodies import ChatBody, ChatMessage, FunctionDefinition, NamedChoice, PastToolCall
from jaxq.serve.errors import ApiError
from jaxq.serve.exchange import Exchange, Json, Kind, token_text
from jaxq.serve.worker import Worker
from jaxq.text.chat import ChatTemplate
from jaxq.text.detokenizer import Detokenizer
from jaxq.text.grammar import Function, ReplyShape
from jaxq.text.reply import THINK, ReplyParser, Text, ToolCall
from jaxq.text.tokenizer import Tokenizer
from jaxq.text.tools import render_with_tools, thinking_after

_KIND = Kind("chatcmpl", whole="chat.completion", chunk="chat.completion.chunk")
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def answer(body: ChatBody, worker: Worker) -> Exchange:
    engine, template = worker.engine, worker.prompts.template
    sampling, top_logprobs, functions = (
        body.sampling(_max_tokens(body)),
        _top_logprobs(body),
        _functions(body),
    )
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools if functions]
    messages = [_template_message(message) for message in body.messages]
    rendered = render_with_tools(template, messages, tools, **_thinking_variables(body, template))
    ids = worker.prompts.encode_rendered(rendered)
    engine.check(Request(ids, sampling))
    shape = ReplyShape(
        schema=_schema(body),
        functions=functions,
        must_call=body.tool_choice not in ("none", "auto"),
        many_calls=body.parallel_tool_calls and not isinstance(body.tool_choice, NamedChoice),
        thinking=thinking_after(template, rendered),
    )
    grammar = worker.grammars.compile(shape) if functions or shape.schema is not None else None
    if grammar and body.ignore_eos:
        raise ApiError(400, "ignore_eos cannot be used with tools or a response_format", param="ignore_eos")
    names = [function.name for function in functions]
    requests = [
        Request(
            ids,
            sampling,
            i,
            grammar and grammar.copy(),
            top_logprobs,
            reader=Detokenizer(worker.tokenizer, sampling),
        )
        for i in range(body.n)
    ]
    choices = [_Choice(worker.tokenizer, ReplyParser(shape.thinking, names), body.logprobs) for _ in requests]
    return Exchange(_KIND, worker, body, requests, choices)


def _max_tokens(body: ChatBody) -> int | None:
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ: give one", param="max_tokens")
    if limits == {0}:
        raise ApiError(400, "max_tokens is 0: a reply needs at least 1", param="max_tokens")
    return next(iter(limits), None)


def _top_logprobs(body: ChatBody) -> int | None:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    return (body.top_logprobs or 0) if body.logprobs else None


def _schema(body: ChatBody) -> Json | None:
    wanted = body.response_format
    if wanted.json_schema:
        return wanted.json_schema.schema_
    return {"type": "object"} if wanted.type == "json_object" else None


def _functions(body: ChatBody) -> list[Function]:
    """Those that the reply may call."""
    choice, offered = body.tool_choice, {tool.function.name: tool.function for tool in body.tools}
    if len(offered) < len(body.tools):
        raise ApiError(400, "two tools have the same name", param="tools")
    if isinstance(choice, NamedChoice):
        if choice.function.name not in offered:
            raise ApiError(
                400, f"tool_choice names {choice.function.name}, which is not in tools", param="tool_choice"
            )
        return [_function(offered[choice.function.name], strict=True)]
    if choice == "required" and not offered:
        raise ApiError(400, "tool_choice is required, but there are no tools", param="tool_choice")
    return (
        [] if choice == "none" else [_function(one, strict=choice == "required") for one in offered.values()]
    )


def _function(definition: FunctionDefinition, strict: bool) -> Function:
    parameters = {"type": "object", **(definition.parameters or _NO_PARAMETERS)}
    if parameters["type"] != "object":
        raise ApiError(400, f"the parameters of {definition.name} must be of type object", param="tools")
    return Function(definition.name, parameters, strict if definition.strict is None else definition.strict)


def _thinking_variables(body: ChatBody, template: ChatTemplate) -> dict[str, bool]:
    by_effort = None if body.reasoning_effort is None else body.reasoning_effort != "none"
    wishes = {by_effort, body.chat_template_kwargs.enable_thinking} - {None}
    if len(wishes) > 1:
        raise ApiError(
            400, "reasoning_effort and enable_thinking disagree: give one", param="reasoning_effort"
        )
    if True in wishes and THINK not in template.source:
        raise ApiError(400, "this model has no thinking mode", param="reasoning_effort")
    return {"enable_thinking": True in wishes} if wishes else {}


def _template_message(message: ChatMessage) -> Json:
    fields = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    if message.tool_calls:
        fields["tool_calls"] = [_template_call(call) for call in message.tool_calls]
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": "\n".join(part.text for part in message.content or ())} | fields


def _template_call(call: PastToolCall) -> Json:
    try:
        arguments = pydantic_core.from_json(call.function.arguments or "{}")
    except ValueError as error:
        raise ApiError(
            400, f"the arguments of a past call of {call.function.name} are not JSON: {error}"
        ) from None
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


class _Choice:
    def __init__(self, tokenizer: Tokenizer, parser: ReplyParser, scored: bool) -> None:
        self._tokenizer, self._parser, self._scored = tokenizer, parser, scored
        self._pieces: list[Json] = []
        self._calls: list[Json] = []

    def add(self, delta: Delta) -> Json | None:
        parts = list(self._parser.feed(delta.text))
        reason: str | None = delta.finish_reason
        if reason:
            parts += self._parser.finish(cut_short=reason == "length")
        change = ({} if self._pieces else {"role": "assistant", "content": ""}) | self._change(parts)
        scores = [self._entry(delta.score)] if delta.score else []
        if not (change or scores or reason):
            return None
        piece = {
            "delta": change,
            "logprobs": {"content": scores} if self._scored else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls else reason,
        }
        self._pieces.append(piece)
        return piece

    def whole(self) -> Json:
        content, reasoning = (
            "".join(piece["delta"].get(field, "") for piece in self._pieces)
            for field in ("content", "reasoning_content")
        )
        message: Json = {"role": "assistant", "content": (content or None) if self._calls else content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if self._calls:
            message["tool_calls"] = self._calls
        scores = [score for piece in self._pieces if self._scored for score in piece["logprobs"]["content"]]
        logprobs = {"content": scores} if self._scored else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._pieces[-1]["finish_reason"]}

    def _change(self, parts: Sequence[Text | ToolCall]) -> Json:
        change: dict[str, Any] = {}
        for part in parts:
            if isinstance(part, Text):
                change[part.field] = change.get(part.field, "") + part.text
            else:
                call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": part._asdict()}
                change.setdefault("tool_calls", []).append({"index": len(self._calls)} | call)
                self._calls.append(call)
        return change

    def _entry(self, score: Score) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self._tokenizer.token_bytes(token)
            return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

        return entry(score.token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in score.top]}
