"""Every part of a row is learned as it is meant, or the row is refused by name."""

import csv
import json
import random

import pytest

from jaxq import JaxqError
from jaxq.training import evaluation
from jaxq.training.data.corpus import Corpus
from jaxq.training.finetuning.rows import read_dataset
from tests.text.scripted import BOS, EOS, scripted_model

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|eos|>\n{% endfor %}"
    "{{ '<|turn|>assistant:' * add_generation_prompt }}"
)
SYSTEM, Q, A = ({"role": r, "content": c} for r, c in [("system", "S"), ("user", "Q"), ("assistant", "A")])
PAIR = {"prompt": "Q", "completion": "A"}
RENDERED = "<|bos|><|turn|>user:Q<|eos|>\n<|turn|>assistant:A<|eos|>\n"


@pytest.fixture(scope="module")
def model():
    return scripted_model(TEMPLATE, adds_bos=True)


def rows_of(model, data, context=4096):
    return [row for rows in read_dataset(model, Corpus(data), context).records for row in rows]


def learned(model, data):
    """Each row's text, and the part of it that is learned."""
    decode = model.tokenizer.decode
    return [(decode(row.ids), decode(row.ids[row.is_learned])) for row in rows_of(model, data)]


def sharegpt(*turns):
    return {"conversations": [dict(zip(("from", "value", "weight"), turn, strict=False)) for turn in turns]}


def test_a_rendered_chat_gets_the_tokens_of_its_messages(model):
    expected = list(Corpus([{"messages": [Q, A]}]).tokens(model))
    assert expected.count(BOS) == 1 and expected.count(EOS) == 2
    assert list(Corpus([{"text": RENDERED}]).tokens(model)) == expected
    for text in (RENDERED, RENDERED.removeprefix("<|bos|>"), "<|bos|>" + RENDERED):
        assert rows_of(model, [text])[0].ids.tolist() == expected


@pytest.mark.parametrize("text", ["cold<|eos|>", "<|bos|>cold", "<|bos|>cold<|eos|>"])
def test_a_text_has_one_bos_and_one_eos(model, text, tmp_path):
    (file := tmp_path / "a.txt").write_text(text)
    for data in ([text], file):
        assert rows_of(model, data)[0].ids.tolist() == [*model.tokenizer.encode("cold"), EOS]


def test_eval_does_not_double_the_bos_of_a_plain_file(model, tmp_path):
    (file := tmp_path / "a.txt").write_text(RENDERED)
    assert evaluation.read_chunks(model, Corpus(file), 8, 1)[0].tolist().count(BOS) == 1


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, A], "system": "S", "id": 7, "source": "a forum", "label": True, "images": []},
        {"messages": [SYSTEM, Q, A], "system": "S", "prompt": "Q", "text": "S\nUser: Q\nBot: A"},
        {"messages": json.dumps([Q, A]), "system_prompt": "S"},
        {"messages": [Q, A | {"content": "A<|eos|>\n"}], "system": "S", "chosen": None},
        PAIR | {"system": "S", "text": "S ### Q ### A"},
        {"instruction": "Q", "input": "", "output": "A", "system": "S"},
        {"Question": "Q", "Answer": "A", "System": "S"},
    ],
)
def test_every_form_is_learned_as_the_same_chat(model, row):
    whole = "<|bos|><|turn|>system:S<|eos|>\n<|turn|>user:Q<|eos|>\n<|turn|>assistant:A<|eos|>"
    assert learned(model, [row]) == [(whole, "A<|eos|>")]


def test_alpacas_input_and_history_are_read(model):
    row = {"instruction": "Add", "input": "1, 2", "output": "3", "history": [["Q", "A"]]}
    turns = [Q, A, Q | {"content": "Add\n\n1, 2"}, A | {"content": "3"}]
    assert learned(model, [row]) == learned(model, [{"messages": turns}])


def test_a_pair_that_is_already_rendered_is_not_rendered_again(model):
    row = {"prompt": RENDERED.partition("A<")[0], "completion": "A<|eos|>"}
    assert learned(model, [row]) == [(RENDERED.rstrip(), "A<|eos|>")]


@pytest.mark.parametrize(
    "row",
    [
        sharegpt(("human", "Q", 0.0), ("gpt", "bad", 0.0), ("human", "Q", None), ("gpt", "A", 1.0)),
        *(
            {"messages": [Q, A | {"content": "bad", key: value}, Q, A]}
            for key, value in [("train", False), ("loss", False), ("masked", True)]
        ),
        {"prompt": [Q, A | {"content": "bad"}, Q], "completion": [A]},
    ],
)
def test_a_reply_that_is_only_context_is_read_and_not_learned(model, row):
    [(whole, part)] = learned(model, [row])
    assert "bad" in whole and part == "A<|eos|>"


@pytest.mark.parametrize("template", ["openai-gpt-oss-120b", "Qwen-Qwen3-0.6B"])
@pytest.mark.parametrize("key", ["thinking", "reasoning"])
def test_reasoning_is_learned(shared, template, key):
    source = (shared / "data/published/templates" / f"{template}.jinja").read_text("utf-8")
    row = {"messages": [Q | {key: None}, A | {"content": "ANSWER", key: "THOUGHT"}]}
    [(_, part)] = learned(scripted_model(source), [row])
    assert "ANSWER" in part.partition("THOUGHT")[2]


@pytest.mark.parametrize(("are_tokens", "cause"), [(False, "leaves out the reasoning"), (True, "in letters")])
def test_reasoning_in_the_content_is_neither_cut_nor_spelled_out(are_tokens, cause):
    template = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    row = {"messages": [Q, A | {"content": "<think>so</think>A"}]}
    with pytest.raises(JaxqError, match=cause):
        rows_of(scripted_model(template, markers_are_tokens=are_tokens), [row])


def test_a_system_prompt_that_the_template_writes_only_before_a_reply_is_read(shared):
    source = (shared / "data/published/templates/mistralai-Mistral-Nemo-Instruct-2407.jinja").read_text(
        "utf-8"
    )
    assert learned(scripted_model(source), [{"messages": [SYSTEM, Q, A, Q, A]}]) == [
        ("<|bos|>[INST]S\n\nQ[/INST]A<|eos|>", "A<|eos|>"),
        ("<|bos|>[INST]Q[/INST]A<|eos|>[INST]S\n\nQ[/INST]A<|eos|>", "A<|eos|>"),
    ]


def test_the_nulls_that_arrow_pads_with_are_not_learned():
    def row(padding, of_messages):
        properties = {"a": {"type": "integer"} | padding, "c": {"type": ["string", "null"], "default": None}}
        tool = {"name": "add", "parameters": {"type": "object", "properties": properties | padding}}
        call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "c": None} | padding}}
        reply = {"role": "assistant", "content": None, "tool_calls": [call]}
        return {"messages": [of_messages | Q, of_messages | reply], "tools": [tool]}

    model = scripted_model("hermes")
    [(whole, part)] = learned(model, [row({"b": None}, {"tool_calls": None, "name": None})])
    assert [(whole, part)] == learned(model, [row({}, {})])
    assert '{"a": 1, "c": null}' in part and '"default": null' in whole


def test_a_rows_own_variables_reach_the_template():
    model = scripted_model("{{ mood }}" + TEMPLATE)
    assert learned(model, [PAIR | {"chat_template_kwargs": {"mood": "glad"}}])[0][0].startswith("glad")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (PAIR | {"text": "another text"}, "text is 'another text'"),
        ({"text": "Q", "completion": "more"}, "completion is 'more'"),
        ({"text": "Q", "system": "S"}, "system is 'S'"),
        ({"messages": [SYSTEM, Q, A], "system": "other"}, "system is 'other'"),
        ({"messages": [Q, A], "completion": "more"}, "completion is 'more'"),
        ({"messages": [Q, A], "documents": [{"text": "a source"}]}, "documents is"),
        (PAIR | {"reasoning": "so"}, "reasoning is 'so'"),
        (PAIR | {"label": False}, "label is False"),
        (PAIR | {"label": 0}, "label is 0"),
        (PAIR | {"weight": 0}, "weight is 0"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "message 1 has weight 0.5"),
        ({"messages": [Q, A], "chosen": [Q, A]}, "has no rejected"),
        ({"messages": [Q, A], "images": ["a.png"]}, "has images"),
        ({"messages": [Q | {"images": ["aGk="]}, A]}, "message 0 has images"),
        ({"messages": [Q, A | {"thinking": "so"}]}, "leaves out the reasoning"),
        ({"text": "cold</s>"}, "</s> is not a token of this model"),
        ({"text": "<|start_header_id|>user"}, "start_header_id.. is not a token"),
    ],
)
def test_a_part_that_cannot_be_learned_is_refused_by_name(model, row, cause):
    for read in (rows_of, lambda model, data: list(Corpus(data).tokens(model))):
        with pytest.raises(JaxqError, match=rf"data\[1\]: .*{cause}"):
            read(model, [PAIR, row])


@pytest.mark.parametrize("name", ["a.txt", "a", "a.csv"])
def test_json_is_known_by_its_content(model, tmp_path, name):
    for text in (f"\n{json.dumps(PAIR)}\n" * 2, json.dumps([PAIR] * 2, indent=1)):
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
        assert learned(model, tmp_path / name) == learned(model, [PAIR] * 2)


@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t"), ("a.txt", ",")]
)
def test_a_table_gives_its_rows(model, tmp_path, name, delimiter):
    generator = random.Random(0)
    cells = [["a" + "".join(generator.choices('ab ,;\t"\né', k=12)) for _ in range(2)] for _ in range(20)]
    with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["id", "Prompt", " completion"], *([7, *row] for row in cells), [], ["", "", ""]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert learned(model, tmp_path / name) == learned(
        model, [dict(zip(PAIR, row, strict=True)) for row in cells]
    )


def test_a_space_after_a_delimiter_is_text_unless_the_header_has_one_too(model, tmp_path):
    for header, completion in [("prompt, completion", "A"), ("prompt,completion", " A")]:
        (tmp_path / "a.csv").write_text(f"{header}\nQ, A")
        assert learned(model, tmp_path / "a.csv") == learned(model, [PAIR | {"completion": completion}])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "Q,A\nQ,A", "first line must name the columns"),
        ("a.csv", "prompt,completion\nQ,A, and more", "line 2 has 3 cells"),
        ("a.csv", 'prompt,completion\nQ,"A\nQ,A', "unexpected end"),
        ("a.csv", "prompt,completion,label\nQ,A,FALSE", "label is 'FALSE'"),
        ("a.csv", "text,text\nQ,A", "two columns named 'text'"),
        ("a.txt", '{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("a.parquet", "PAR1", "not whole Parquet"),
        ("a.arrow", "ARROW1", "export its rows as JSON Lines"),
    ],
)
def test_a_bad_file_is_never_learned_as_prose(model, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(JaxqError, match=cause):
        rows_of(model, tmp_path / name)


@pytest.mark.parametrize(
    "text", ["[1] A note.\nMore.", "In this, text, we say\nmore", "text\nand more", "{a}"]
)
def test_prose_stays_prose(model, tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert learned(model, tmp_path / "a.txt") == learned(model, [text])


@pytest.mark.parametrize("unit", ["The weather is cold. ", "weather"])
def test_a_huge_chat_is_never_tokenized_at_once(unit, monkeypatch):
    """Tokenizing takes over a hundred bytes for each character."""
    model, lengths = scripted_model(TEMPLATE), []
    encode, row = model.prompts.template.encode, PAIR | {"prompt": unit * (700_000 // len(unit))}
    monkeypatch.setattr(
        model.prompts.template, "encode", lambda text: lengths.append(len(text)) or encode(text)
    )
    text = model.tokenizer.decode(list(Corpus([row]).tokens(model)))
    assert max(lengths) < 300_000 and text == RENDERED.replace("Q", row["prompt"])
    lengths.clear()
    with pytest.raises(JaxqError, match="longer than the context"):
        rows_of(model, [row])
    assert sum(lengths) < 300_000
