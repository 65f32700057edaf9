"""The bodies of text requests. A field that is not listed here is refused, never ignored."""

from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from jaxq.engine.request import MAX_TOP_LOGPROBS, Sampling
from jaxq.serve.errors import ApiError

MAX_CHOICES = 128
MAX_MESSAGES = 4096
MAX_TOOLS = 128

TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(pydantic_core.from_json(data.decode("utf-8-sig"), allow_inf_nan=False))
        except ValidationError as error:
            # Of a union's alternatives, the one that got furthest says most.
            problem = max(error.errors(include_url=False, include_input=False), key=lambda e: len(e["loc"]))
            where = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
            reason = "this field is not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
            raise ApiError(400, f"{where or 'the body'}: {reason}", param=where or None) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: Any) -> Any:
        return (
            {key: item for key, item in value.items() if item is not None}
            if isinstance(value, dict)
            else value
        )


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generation(Body):
    """What completions and chat share."""

    model: str | None = None
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    seed: int | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] = []
    ignore_eos: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None

    def sampling(self, max_tokens: int | None) -> Sampling:
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs stream to be true", param="stream_options")
        names = {
            "temperature",
            "top_p",
            "min_p",
            "presence_penalty",
            "frequency_penalty",
            "seed",
            "stop",
            "ignore_eos",
        }
        return Sampling(
            max_tokens=max_tokens,
            top_k=0 if self.top_k == -1 else self.top_k,  # Other servers spell "no limit" so.
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            **self.model_dump(include=names),
        )


TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]


class CompletionBody(Generation):
    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)]
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    name: str
    arguments: str
    parsed_arguments: Any = None  # The client adds it to replies, which come back as history.


class PastToolCall(Body):
    id: str | None = None
    index: int | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


def _text_only(content: Any) -> Any:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") != "text":
            raise ValueError(f"only text parts are supported, not {part.get('type')!r}")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_text_only)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[PastToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    parsed: Any = None  # As `parsed_arguments`.

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


class FunctionName(Body):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,64}$")]


class FunctionDefinition(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: FunctionDefinition


class NamedChoice(Body):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: Annotated[dict[str, Any], Field(alias="schema")]
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class TemplateOptions(Body):
    enable_thinking: bool | None = None


class ChatBody(Generation):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    # These only label a request, or ask for what it gets anyway.
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False
    modalities: Annotated[list[Literal["text"]], Field(max_length=1)] = ["text"]
