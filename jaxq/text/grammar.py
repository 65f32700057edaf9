"""JSON schemas and tool calls as grammars, which llguidance enforces token by token."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import numpy as np

from jaxq.errors import JaxqError
from jaxq.text.reply import CALL, END_CALL, END_THINK, THINK, Thinking
from jaxq.text.tokenizer import Tokenizer

MAX_SCHEMA_BYTES = 2**17
MAX_SCHEMA_DEPTH = 64

# Free white space lets a small model write it for ever.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


@dataclass(frozen=True)
class Function:
    """Without `strict`, the keywords of `parameters` that cannot be enforced are only advice to the model."""

    name: str
    parameters: Mapping[str, Any]
    strict: bool


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """What a reply may be: content that fits `schema` (None: any text), or calls of `functions`."""

    schema: Mapping[str, Any] | None = None
    functions: Sequence[Function] = ()
    must_call: bool = False
    many_calls: bool = True
    thinking: Thinking = "off"


class GrammarConstraint:
    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self._matcher.deep_copy(), self._vocab_size)

    def allowed(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())
        return mask[: self._vocab_size] != 0

    def bitmask(self) -> np.ndarray:
        return np.packbits(np.pad(self.allowed(), (0, -self._vocab_size % 32)), bitorder="little").view("<u4")

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    """Compiles constraints for one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    def compile(self, shape: ReplyShape) -> GrammarConstraint:
        matcher = llguidance.LLMatcher(self._tokens, self._lark(shape), log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise _unenforceable(matcher.get_error())
        if not any(not f.strict for f in shape.functions) and (warnings := matcher.get_grammar_warnings()):
            raise _unenforceable(warnings[0])
        constraint = GrammarConstraint(matcher, self._vocab_size)
        constraint.allowed()  # Some limits show only at the first token.
        return constraint

    def _lark(self, shape: ReplyShape) -> str:
        rules = [r"TEXT: /(.|\n)*/", r"GAP: /\n{1,2}/"]
        replies = [] if shape.must_call else ["TEXT" if shape.schema is None else "content"]
        if shape.schema is not None:
            rules.append(f"content: {_json_rule(shape.schema, strict=True)}")
        if shape.functions:
            for i, function in enumerate(shape.functions):
                head = json.dumps(f'\n{{"name": {json.dumps(function.name)}, "arguments": ')
                rules.append(f"arguments_{i}: {_json_rule(function.parameters, function.strict)}")
                rules.append(rf'function_{i}: {head} arguments_{i} "}}\n" {self._marker(END_CALL)}')
            rules.append("function: " + " | ".join(f"function_{i}" for i in range(len(shape.functions))))
            may_talk = shape.schema is None and not shape.must_call
            rules.append(self._up_to("opening", CALL) if may_talk else f"opening: {self._marker(CALL)}")
            more = rf' ("\n" {self._marker(CALL)} function)*' if shape.many_calls else ""
            replies.append(f"opening function{more}")
        rules.append(self._up_to("reasoning", END_THINK))
        thought = {
            "off": "",
            "optional": f"({self._marker(THINK)} reasoning GAP?)?",
            "open": "reasoning GAP?",
        }
        return "\n".join([f"start: {thought[shape.thinking]} ({' | '.join(replies)})", *rules])

    def _marker(self, text: str) -> str:
        token = self._tokenizer.added_ids.get(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    def _up_to(self, rule: str, marker: str) -> str:
        """A rule for any text, up to and including `marker`. Text never matches a marker's own token."""
        return f"{rule}{'' if marker in self._tokenizer.added_ids else '[lazy]'}: TEXT {self._marker(marker)}"

    @functools.cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        if not self._tokenizer.stop_ids:
            raise JaxqError("this model has no end-of-text token, so it cannot follow a schema or call tools")
        size = max(self._vocab_size, self._tokenizer.size)
        return llguidance.LLTokenizer(
            self._tokenizer.vocabulary.tokenizer_json, size, sorted(self._tokenizer.stop_ids)
        )


def _json_rule(schema: Mapping[str, Any], strict: bool) -> str:
    # The options are set last, so that a schema cannot loosen its own enforcement.
    text = json.dumps(
        {**schema, "x-guidance": _JSON_STYLE | {"lenient": not strict, "coerce_one_of": not strict}}
    )
    if len(text) > MAX_SCHEMA_BYTES or _depth(schema) > MAX_SCHEMA_DEPTH:
        raise JaxqError(
            f"a schema may have {MAX_SCHEMA_BYTES} bytes and {MAX_SCHEMA_DEPTH} levels: simplify it"
        )
    return f"%json {text}"


def _depth(value: Any) -> int:
    children = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(_depth, children), default=0)


def _unenforceable(reason: str) -> JaxqError:
    return JaxqError(f"the schema cannot be enforced: {reason.strip().partition('\n')[0][:300]}")
