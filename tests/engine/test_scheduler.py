"""The scheduler against a simulated cache, in which each position holds the prefix that produced it."""

import random
from collections import Counter

import pytest

from jaxq.engine.scheduler import Scheduler, Slot

PAGE = 4


def run_step(scheduler, memory):
    spans = scheduler.plan()
    for slot, start, stop in spans:
        for position in range(stop):
            place, prefix = (
                (slot.pages[position // PAGE], position % PAGE),
                tuple(slot.tokens[: position + 1]),
            )
            if position < start:
                assert memory[place] == prefix, "a page holds another sequence's keys"
            else:
                assert sum(place[0] in other.pages for other in scheduler.running) == 1, (
                    "a shared page is written"
                )
                memory[place] = prefix
    for span in spans:
        scheduler.advance(span)
    return spans


@pytest.mark.parametrize("seed", range(60))
def test_no_page_leaks_or_is_shared_wrongly_and_every_request_ends(seed):
    rng, memory = random.Random(seed), {}
    pages = rng.randint(4, 24)
    scheduler = Scheduler(
        pages, PAGE, max_batch=rng.randint(1, 6), chunk=lambda left: rng.choice([1, 3, 4, 16])
    )
    stems = [[rng.randrange(2) for _ in range(pages * PAGE)] for _ in range(3)]
    final_lengths, arrivals, outputs = {}, 40, Counter()
    for _ in range(20_000):
        if arrivals and rng.random() < 0.3:
            arrivals -= 1
            length = rng.randint(2, pages * PAGE)
            slot = Slot(
                rng.choice(stems)[: rng.randint(1, length - 1)], outputs_seen=rng.choice([None, None, 0])
            )
            final_lengths[slot] = length
            scheduler.add(slot)
        if final_lengths and rng.random() < 0.02:
            scheduler.remove(cancelled := rng.choice(list(final_lengths)))
            del final_lengths[cancelled]
        spans = run_step(scheduler, memory)
        assert spans or not final_lengths, "work waits and nothing runs"
        for slot, start, stop in spans:
            assert slot.outputs_seen is None or start <= outputs[slot], "a wanted output was skipped"
            outputs[slot] = max(outputs[slot], stop)
            if slot.decoding:
                slot.tokens.append(rng.randrange(2))
                if len(slot.tokens) == final_lengths[slot]:
                    scheduler.remove(slot)
                    del final_lengths[slot]
        assert scheduler.pool.free == pages - len({page for slot in scheduler.running for page in slot.pages})
        if not arrivals and not final_lengths:
            break
    assert (final_lengths, scheduler.pool.free) == ({}, pages)


def test_a_prefix_is_reused_only_where_all_before_it_is_the_same():
    scheduler, cached, memory = Scheduler(16, PAGE, max_batch=1, chunk=lambda left: 16), [], {}
    for tokens in ([1] * 9, [1] * 9, [1] * 8, [1] * 5 + [2] * 4, [2] + [1] * 8):
        scheduler.add(slot := Slot(tokens))
        run_step(scheduler, memory)
        cached.append(slot.cached_tokens)
        scheduler.remove(slot)
    assert cached == [0, 8, 4, 4, 0]


def test_a_long_prompt_takes_turns_with_decoding():
    scheduler, short, long = Scheduler(16, PAGE, max_batch=2, chunk=lambda left: 4), Slot([0]), Slot([1] * 12)
    scheduler.add(short)
    scheduler.add(long)
    order, memory = [], {}
    for _ in range(6):
        [span] = run_step(scheduler, memory)
        order.append(span.slot)
        if span.slot is short:
            short.tokens.append(0)
    assert order == [short, short, long, short, long, short]
