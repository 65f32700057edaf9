"""Markdown to HTML: what it gives, what it never gives, and that a stream's parts add up."""

import random
import re
from html.parser import HTMLParser

import pytest

from jaxq.serve.page.markdown import MAX_CHARACTERS, render

PIECES = [
    *[
        "\n",
        "\n\n",
        "\n\n",
        "\r\n",
        "word ",
        "# ",
        "- ",
        "1. ",
        "2",
        "> ",
        "    ",
        "```",
        "```py\n",
        "*",
        "`",
        "---",
    ],
    *[
        "| a | b |\n",
        "|---|--:|\n",
        "[a](https://a.example)",
        "[a]: https://a.example\n",
        "[a]",
        "\\(",
        "\\)",
    ],
    *["<img src=x onerror=f()>", "<script>", "![a](https://a.example/a.png)", "[a](javascript:f())", '"'],
    *[
        "[a](//a.example)",
        "[a](data:image/png;base64,AA)",
        '<https://a.example/"onclick="f()>',
        '```"><img src=x>',
    ],
]
TAGS = "p|h[1-6]|[uo]l|li|blockquote|[hb]r|em|strong|s|code|pre|div|span|button|a|t(able|head|body|r|h|d)"


def html(text):
    rendered = render(text)
    return rendered.settled + rendered.rest


def texts(count):
    draw = random.Random(0)
    return [draw.choices(PIECES, k=25) for _ in range(count)]


class Checker(HTMLParser):
    def handle_starttag(self, tag, attributes):
        assert re.fullmatch(TAGS, tag)
        assert dict(attributes).keys() <= {"class", "href", "title", "target", "rel", "start"}
        assert dict(attributes).get("href", "https://").startswith("https://")


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("**a**\nb", "<strong>a</strong><br />\nb"),
        ("<b>a</b>", "&lt;b&gt;a&lt;/b&gt;"),
        ("|a|\n|--:|\n|1|", '<td class="right">1</td>'),
        ("```python\nreturn 1", '<span class="k">return</span>'),
        ("```unheard-of\n<a>\n```", "<code>&lt;a&gt;\n</code>"),
        (r"so \(a_1 * b_2 * c\)", r"<code>\(a_1 * b_2 * c\)</code>"),
    ],
)
def test_what_is_rendered(text, part):
    assert part in html(text)


def test_no_text_can_run_or_fetch_anything():
    for pieces in texts(300):
        Checker().feed(html("".join(pieces)))


def test_settled_parts_add_up_to_the_whole():
    settled_something = 0
    for pieces in texts(60):
        text, start, settled = "".join(pieces), 0, ""
        for end in range(0, len(text), 7):
            rendered = render(text[start:end])
            start += sum(map(len, text[start:].splitlines(keepends=True)[: rendered.settled_lines]))
            settled += rendered.settled
        assert settled + html(text[start:]) == html(text), text
        settled_something += bool(settled)
    assert settled_something > 20


def test_short_rows_and_references_do_not_multiply_the_output():
    table = "|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200 + "\n"
    for text in (table * 5, f"[a]: https://{'a' * 3000}\n\n" + "[a]" * 1000):
        assert len(html(text)) < 5 * len(text)


def test_the_route_needs_the_key_and_a_bounded_text_but_the_files_need_neither(scripted):
    no_key = {"Authorization": ""}
    assert scripted.post("/markdown", {"text": "*a*"})[1]["rest"] == "<p><em>a</em></p>\n"
    assert scripted.post("/markdown", {"text": "a" * (MAX_CHARACTERS + 1)})[0] == 400
    assert scripted.request("/markdown", {"text": "a"}, no_key)[0] == 401
    paths = ("/page/main.js", "/page/markdown.py", "/page/../v1/models")
    assert [scripted.request(path, None, no_key)[0] for path in paths] == [200, 404, 404]
    policy = scripted.request("/", None, no_key)[1]["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
