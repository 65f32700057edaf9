"""Windows and recurrent state through preemption, the prefix cache and overlap, against whole passes."""

import numpy as np
import pytest

from jaxq.engine.request import Request, Sampling
from tests.engine.helpers import deltas_of, only_pages
from tests.kernels.quick import compiled_quickly
from tests.models import tiny


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_a_cramped_cache_gives_the_choices_of_whole_passes_and_a_chat_is_not_recomputed(name):
    model, ids = tiny.model(name), tiny.expected(name)["ids"].tolist()

    def ask(prompts, count):
        deltas = deltas_of(
            model, [Request(prompt, Sampling(max_tokens=count), group="n") for prompt in prompts]
        )
        texts = [prompt + [delta.token for delta in own] for prompt, own in zip(prompts, deltas, strict=True)]
        for prompt, text in zip(prompts, texts, strict=True):
            choices = tiny.whole_pass(model, np.resize(text, len(ids))).argmax(-1)
            assert choices[len(prompt) - 1 : len(text) - 1].tolist() == text[len(prompt) :]
        return texts, [own[-1].cached_tokens for own in deltas]

    with compiled_quickly():
        with only_pages(model, 6) as scheduler:
            _, cached = ask([ids[1:51], ids[1:51], ids[7:30]], 70)
        assert scheduler.preemptions and cached[1] == 32 and scheduler.free_pages == scheduler.pages
        [turn], _ = ask([ids[2:52]], 50)
        assert ask([turn + ids[:9]], 5)[1] == [96]
