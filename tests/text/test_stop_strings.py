"""Stop strings and the reply's parts, however the stream is cut."""

import itertools
import random

import pytest

from jaxq.text.reply import ReplyParser, Text, ToolCall
from jaxq.text.stop_strings import TextStream


def cut(sequence, rng):
    edges = sorted(
        {0, len(sequence), *(rng.randint(0, len(sequence)) for _ in range(rng.choice([0, 3, 200])))}
    )
    return [sequence[a:b] for a, b in itertools.pairwise(edges)]


def test_text_ends_before_the_stop_and_no_character_is_split():
    rng = random.Random(0)
    for _ in range(1000):
        text, stop = ("".join(rng.choices("ab\n東🙂", k=rng.randint(1, most))) for most in (20, 3))
        stream, pieces = TextStream([stop]), []
        for piece in cut(text.encode(), rng):
            if not stream.stopped:
                pieces.append(stream.feed(piece))
        assert ("".join(pieces) + stream.flush(), stream.stopped) == (text.partition(stop)[0], stop in text)


def test_only_a_possible_start_of_a_stop_is_held_back():
    stream = TextStream(["DEFG"])
    assert [stream.feed(piece) for piece in (b"ABCD", b"E", b"x")] == ["ABC", "", "DEx"]


def test_half_a_character_at_the_end_is_dropped():
    stream = TextStream()
    assert stream.feed("a🙂".encode()[:3]) + stream.flush() == "a"


NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
TRICKY = '<tool_call>\n{"name": "now", "arguments": {"x": "</tool_call>"}}\n</tool_call>'
UNKNOWN = NOW.replace("now", "never")


@pytest.mark.parametrize(
    ("thinking", "text", "cut_short", "reasoning", "content", "calls"),
    [
        ("optional", "<think>\nso < it is\n</think>\n\nYes. ", False, "so < it is", "Yes. ", []),
        ("optional", "<thin ice>", False, "", "<thin ice>", []),
        ("optional", "<think>\n\n</think>\n\n" + NOW, False, "", "", ["{}"]),
        ("open", "hm</think>a <think> b", False, "hm", "a <think> b", []),
        ("open", "on and on", True, "on and on", "", []),
        ("off", "<think>a</think>", False, "", "<think>a</think>", []),
        ("off", f"Wait.\n{NOW}\n{TRICKY}", False, "", "Wait.", ["{}", '{"x": "</tool_call>"}']),
        ("off", NOW[:25], True, "", "", []),
        ("off", NOW[:-5], True, "", "", ["{}"]),
        ("off", UNKNOWN, False, "", UNKNOWN.replace("\n", "", 1), []),
    ],
)
def test_a_reply_has_the_same_parts_however_it_is_cut(thinking, text, cut_short, reasoning, content, calls):
    rng = random.Random(0)
    for _ in range(40):
        parser = ReplyParser(thinking, ["now"])
        parts = [part for piece in cut(text, rng) for part in parser.feed(piece)] + [
            *parser.finish(cut_short)
        ]
        texts = [
            "".join(part.text for part in parts if isinstance(part, Text) and part.field == field)
            for field in ("reasoning_content", "content")
        ]
        assert texts == [reasoning, content]
        assert [part.arguments for part in parts if isinstance(part, ToolCall)] == calls
