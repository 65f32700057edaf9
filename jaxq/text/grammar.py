"""What a reply may be, as a grammar that llguidance enforces token by token."""

import dataclasses
import functools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark

from jaxq.errors import JaxqError
from jaxq.text import schemas
from jaxq.text.dialects import Dialect, ReplyShape, Start
from jaxq.text.lark import Rules, quoted, regex, summary
from jaxq.text.tokenizer import Tokenizer
from jaxq.text.tools import Tool

MAX_GRAMMAR_BYTES = 2**17

# Free white space lets a small model write it for ever.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


@dataclass(frozen=True)
class Format:
    """What an answer must be: its kind is "schema", "regex", "choice" (of strings) or "grammar"."""

    kind: str
    value: Any

    @classmethod
    def one_of(cls, formats: Mapping[str, "Format"]) -> "Format | None":
        """The only one that has a value. The keys are the names that the user gave them."""
        given = {name: one for name, one in formats.items() if one.value is not None}
        if len(given) > 1:
            raise JaxqError(f"{' and '.join(given)} each say what the answer must be: give one")
        return next(iter(given.values()), None)


class GrammarConstraint:
    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self._matcher.deep_copy(), self._vocab_size)

    def bitmask(self) -> np.ndarray:
        """uint32: token `t` may come next if bit `t % 32` of word `t // 32` is set."""
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error():
            raise _unenforceable("grammar", self._matcher.get_error())
        return words[: (self._vocab_size + 31) // 32]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    """Compiles constraints for one model. `end_ids` are the tokens that may end a reply."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, dialect: Dialect, end_ids: Collection[int]
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._dialect, self._end_ids = dialect, end_ids
        # An agent sends the same tools with every request.
        self._matcher = functools.lru_cache(maxsize=8)(self._new_matcher)

    def for_text(self, format: Format) -> GrammarConstraint:
        """Text that is nothing but `format`."""
        rules = Rules({})
        return self._compile(rules.grammar(_format_rule(format, rules)), format)

    def for_reply(
        self,
        start: Start = "answer",
        format: Format | None = None,
        tools: Sequence[Tool] = (),
        must_call: bool = False,
        many_calls: bool = True,
        begun: str = "",
    ) -> GrammarConstraint:
        """Any reasoning, then an answer in `format` or calls of `tools`. `begun` is already in the prompt."""
        added = self._tokenizer.added_ids
        rules = Rules({marker: added[marker] for marker in self._dialect.markers if marker in added})
        answer = _format_rule(format, rules) if format else None
        try:
            tools = [self._strict_if_possible(tool) for tool in tools] if must_call else tools
            shape = ReplyShape(
                start=start, answer=answer, tools=tools, must_call=must_call, many_calls=many_calls
            )
            grammar = rules.grammar(self._dialect.reply_rule(rules, shape))
        except RecursionError:
            raise JaxqError(
                "a tool's schema refers too deeply from one part to the next: simplify it"
            ) from None
        return self._compile(grammar, format, begun)

    def _strict_if_possible(self, tool: Tool) -> Tool:
        """A forced call stands for a structured answer, so its whole schema is enforced where it can be."""
        strict = dataclasses.replace(tool, strict=True)
        try:
            self._dialect.call_rule(Rules({}), strict)
        except JaxqError:
            return tool
        return strict

    def _compile(self, lark: str, format: Format | None, begun: str = "") -> GrammarConstraint:
        grammars = [{"lark_grammar": lark}]
        if format and format.kind == "grammar":
            grammars.append({"name": "answer", "lark_grammar": _as_lark(format.value)})
        matcher = self._matcher(
            json.dumps({"grammars": grammars}), format.kind if format else "schema"
        ).deep_copy()
        if begun and not matcher.consume_tokens(self._tokens.tokenize_str(begun)):
            raise JaxqError("the message to continue does not begin as the answer's format demands")
        return GrammarConstraint(matcher, self._vocab_size)

    def _new_matcher(self, grammar: str, kind: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some limits show only at the first token.
        if matcher.is_error():
            raise _unenforceable(kind, matcher.get_error())
        return matcher

    @functools.cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        self._tokenizer.require_text()
        if not self._end_ids:
            raise JaxqError("this model has no end-of-text token, so it cannot follow a schema or call tools")
        size = max(self._vocab_size, self._tokenizer.size)
        return llguidance.LLTokenizer(self._tokenizer.vocabulary.tokenizer_json, size, sorted(self._end_ids))


def _format_rule(format: Format, rules: Rules) -> str:
    value = format.value
    if format.kind == "schema":
        if not isinstance(value, Mapping):
            raise JaxqError(f"the schema is a {type(value).__name__}: give a JSON schema, as a dict")
        schema = schemas.prepared(value)
        # The options are set last, so that a schema cannot loosen its own enforcement.
        return rules.rule(
            f"%json {json.dumps(schemas.standalone(schema, schema) | {'x-guidance': _JSON_STYLE})}"
        )
    texts = value if format.kind == "choice" else [value]
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts)):
        raise JaxqError(f"{format.kind} takes {'a list of strings' if texts is value else 'a string'}")
    if (size := sum(len(text.encode(errors="replace")) for text in texts)) > MAX_GRAMMAR_BYTES:
        raise JaxqError(f"the {format.kind} has {size} bytes, and may have {MAX_GRAMMAR_BYTES}: simplify it")
    if format.kind == "grammar":
        return "@answer"
    return rules.terminal(regex(value) if format.kind == "regex" else " | ".join(map(quoted, texts)))


def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # The converter raises nothing narrower.
        raise JaxqError(f"the grammar is neither Lark, with a rule `start`, nor GBNF: {error}") from None


def _unenforceable(kind: str, reason: str) -> JaxqError:
    return JaxqError(f"the {kind} cannot be enforced: {summary(reason)}")
