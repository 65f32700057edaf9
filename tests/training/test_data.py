"""Reading calibration data."""

import json

import numpy as np
import pytest

import jaxq
from jaxq import JaxqError
from jaxq.training.calibration.data import read_chunks, read_prompts

LINES = ["The ferry leaves at nine.", "It is back by noon, if the wind allows."]


@pytest.fixture(scope="module")
def model(one_bit_tiny):
    return jaxq.load(one_bit_tiny / "mlx", context=64)


def as_saved_on_windows(path, lines):
    path.write_bytes(("\r\n".join(lines) + "\r\n").encode("utf-8-sig"))
    return path


def test_files_as_editors_save_them_give_the_same_tokens(model, tmp_path):
    text = as_saved_on_windows(tmp_path / "my text.txt", LINES)
    np.testing.assert_array_equal(
        read_chunks(model, text, 4, 1), read_chunks(model, ["\n".join([*LINES, ""])], 4, 1)
    )
    records = as_saved_on_windows(tmp_path / "a.JSONL", ["", *(json.dumps({"text": line}) for line in LINES)])
    np.testing.assert_array_equal(read_chunks(model, records, 4, 1), read_chunks(model, LINES, 4, 1))


def test_an_indented_json_array_and_bare_carriage_returns_give_the_same_prompts(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": line} for line in LINES], indent=2))
    (tmp_path / "a.txt").write_bytes("\r".join(LINES).encode())
    assert read_prompts(tmp_path / "a.json", 2) == read_prompts(tmp_path / "a.txt", 2) == LINES


def test_messages_go_through_the_chat_template(model):
    expected = model.tokenizer.encode(f"<|im_start|>user\n{LINES[0]}<|im_end|>\n")
    [ids] = read_chunks(
        model, [{"messages": [{"role": "user", "content": LINES[0]}]}], len(expected), 1
    ).tolist()
    assert ids == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \r\n", "is empty"),
        ("a.txt", b"caf\xe9", "UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2"),
        ("a.jsonl", b'{"prompt": "a"}', "line 1: it has no text"),
        ("a.jsonl", b'{"messages": "a"}', "line 1: messages is str"),
        ("a.jsonl", b'{"messages": [3]}', "line 1"),
        ("absent.txt", None, "is not a file"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(model, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(JaxqError, match=message):
        read_chunks(model, tmp_path / name, 4, 1)


def test_files_take_turns_for_as_long_as_each_lasts(model, tmp_path):
    texts = {tmp_path / "long.txt": "x y " * 200, tmp_path / "short.txt": "1 2 " * 20}
    for file, text in texts.items():
        file.write_text(text)
    long, short = (len(read_chunks(model, file, 8, 1)) for file in texts)
    chunks = read_chunks(model, list(texts), 8, 1)
    is_short = ["1" in model.tokenizer.decode(chunk.tolist()) for chunk in chunks]
    assert is_short == [False, True] * short + [False] * (long - short)
    np.testing.assert_array_equal(read_chunks(model, list(map(str, texts)), 8, 1), chunks)
    assert read_prompts(list(texts), 2) == [text.strip() for text in texts.values()]
    with pytest.raises(JaxqError, match=r"short\.txt has \d+ tokens, too few for one chunk of 100"):
        read_chunks(model, list(texts), 100, 1)
    with pytest.raises(JaxqError, match="is not a file"):
        read_chunks(model, [*texts, tmp_path / "absent.txt"], 8, 1)


def test_prompts_are_lines_and_count_once(tmp_path):
    file = as_saved_on_windows(tmp_path / "prompts.txt", [LINES[0], "", f" {LINES[1]} ", LINES[0]])
    assert read_prompts(file, 2) == LINES
    with pytest.raises(JaxqError, match="2 distinct prompts: give at least 3"):
        read_prompts(file, 3)
