"""Preference rows, in the forms that published datasets have."""

import json

import pytest

from jaxq import JaxqError
from jaxq.training.data.corpus import Corpus
from tests.text.scripted import scripted_model
from tests.training.data.test_records import ANSWER, QUESTION, SYSTEM, TEMPLATE, text_of, turns

WORSE = ANSWER | {"content": "B"}
PREFERENCE = {"prompt": "Q", "chosen": "A", "rejected": "B"}
WHOLE = {"chosen": [SYSTEM, QUESTION, ANSWER], "rejected": [SYSTEM, QUESTION, WORSE]}


@pytest.mark.parametrize(
    "row",
    [
        PREFERENCE | {"system": "S", "score_chosen": 8.0},
        {"system": "S", "question": "Q", "chosen_response": "A", "rejected_response": "B"},
        {"prompt": [SYSTEM, QUESTION], "chosen": [ANSWER], "rejected": [WORSE]},
        {"prompt": [SYSTEM, QUESTION], "chosen": ANSWER, "rejected": "B"},
        WHOLE,
        WHOLE | {"prompt": "Q", "messages": WHOLE["chosen"]},
        {name: json.dumps(messages) for name, messages in WHOLE.items()},
        {
            "conversations": turns(("system", "S"), ("human", "Q")),
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
    ],
)
def test_every_form_gives_the_prompt_with_each_reply(row):
    assert text_of(row) == "[system]S[user]Q[assistant]A[system]S[user]Q[assistant]B"


def test_two_whole_texts_have_their_shared_words_as_the_prompt():
    row = {"chosen": "Human: Q\n\nAssistant: Yes", "rejected": "Human: Q\n\nAssistant: You"}
    [(_, record)] = Corpus([row]).parsed(scripted_model(TEMPLATE).tokenizer)
    assert record == ((" Yes", "Human: Q\n\nAssistant:"), (" You", "Human: Q\n\nAssistant:"))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (PREFERENCE | {"chosen": None}, "has no chosen"),
        ({"chosen": "A", "rejected": "B"}, "have no prompt"),
        (WHOLE | {"rejected": [QUESTION, WORSE]}, "begin with different prompts"),
        (WHOLE | {"prompt": "another"}, "prompt is 'another'"),
        (PREFERENCE | {"completion": "C"}, "completion is 'C'"),
        (PREFERENCE | {"chosen_response": "C"}, "chosen_response is 'C'"),
        (PREFERENCE | {"images": ["a.png"]}, "has images"),
        ({"messages": [QUESTION, ANSWER | {"rejected": "B"}]}, "message 1 has rejected"),
    ],
)
def test_a_part_that_would_be_dropped_is_refused(row, cause):
    with pytest.raises(JaxqError, match=cause):
        text_of(row)
