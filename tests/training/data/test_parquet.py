"""Parquet files, as pyarrow writes them."""

import sys

import pyarrow
import pytest
from pyarrow import parquet

from jaxq import JaxqError
from jaxq.training.data.corpus import Corpus
from tests.text.scripted import scripted_model
from tests.training.data.test_records import ANSWER, CALL, QUESTION, TOOL

CALLING = {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}
ROWS = [
    {"id": 1, "messages": [QUESTION, ANSWER]},
    {"messages": [QUESTION, CALLING], "tools": [{"type": "function", "function": TOOL}]},
    {"instruction": "Translate", "input": "Good morning", "output": "Bonjour"},
    *({"text": f"café {number}"} for number in range(300)),
]


def written(path, rows):
    parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), path, row_group_size=100)
    return path


@pytest.mark.parametrize("name", ["my rows.PARQUET", "4f2a"])
def test_a_file_gives_the_tokens_of_its_rows(tmp_path, name):
    model = scripted_model()
    assert list(Corpus(written(tmp_path / name, ROWS)).tokens(model)) == list(Corpus(ROWS).tokens(model))


def test_a_bad_row_is_named_by_its_number(tmp_path):
    file = written(tmp_path / "a.parquet", [*ROWS, {"text": "a cat", "image": {"bytes": b"\x89PNG"}}])
    with pytest.raises(JaxqError, match=r"a\.parquet, row 304: the row has image"):
        list(Corpus(file).tokens(scripted_model()))


def test_a_cut_file_is_refused_at_once(tmp_path):
    file = written(tmp_path / "a.parquet", ROWS)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(JaxqError, match="not whole Parquet"):
        Corpus(file)


def test_without_the_extra_the_remedy_is_named(tmp_path, monkeypatch):
    file = written(tmp_path / "a.parquet", ROWS)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(JaxqError, match="pip install pyarrow"):
        Corpus(file)
