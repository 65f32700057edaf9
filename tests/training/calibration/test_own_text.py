"""The text that a model writes for its own calibration."""

import itertools
import tomllib

import numpy as np
import pytest

import jaxq
from jaxq import JaxqError
from jaxq.runtime import memory
from jaxq.training.calibration.language import own_text

LISTED = tomllib.loads(own_text.OPENINGS.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def model(one_bit_tiny):
    with jaxq.load(one_bit_tiny / "mlx", context=64) as model:
        yield model


def test_every_opening_is_used_and_chats_go_through_the_template(model):
    openings = list(itertools.islice(own_text.openings(model, 0), 8 * len(LISTED["languages"])))
    texts = {model.tokenizer.decode(ids): is_chat for ids, is_chat in openings}
    for opening in itertools.chain(*LISTED.values()):
        if isinstance(opening, str):
            assert texts[opening] is False
        else:
            ending = f"<|im_start|>user\n{opening['user']}<|im_end|>\n<|im_start|>assistant\n"
            assert any(ending in text and is_chat for text, is_chat in texts.items())


@pytest.mark.slow
def test_chunks_are_full_and_do_not_depend_on_their_number(model):
    few, more = (own_text.write_chunks(model.checkpoint, model.options, n, 48, seed=1) for n in (3, 20))
    np.testing.assert_array_equal(few, more[:3])
    assert more.shape == (20, 48) and len(np.unique(more[:, -8:], axis=0)) == 20


def test_a_long_preamble_keeps_its_start_and_the_request():
    assert own_text._shortened(list(range(100)), 8) == [0, 1, 94, 95, 96, 97, 98, 99]


def test_a_model_that_cannot_be_loaded_needs_data(model, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda mesh=None: 1000)
    with pytest.raises(JaxqError, match=r"0\.00 GB free\): give --data"):
        own_text.write_chunks(model.checkpoint, model.options, 4, 32, seed=0)
