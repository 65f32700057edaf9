"""The scheduler against a simulated cache, in which each place holds the prefix that produced it."""

import random
from collections import Counter

import pytest

from jaxq.engine.request import Picture
from jaxq.engine.runner.buckets import Buckets
from jaxq.engine.scheduler.allocators import PageAllocator, StateAllocator, StateTable
from jaxq.engine.scheduler.scheduler import Scheduler
from jaxq.engine.scheduler.sequence import SequenceState, Span

PAGE = 4


class Simulation:
    """Drives a scheduler as the engine does. With `overlaps`, a token is known only after the next launch."""

    def __init__(self, scheduler, overlaps=False, seed=0):
        self.scheduler, self.overlaps, self.rng = scheduler, overlaps, random.Random(seed)
        self.memory, self.pending, self.unfinished, self.outputs = {}, {}, {}, Counter()

    def add(self, tokens, new_tokens=1, **fields):
        sequence = SequenceState(list(tokens), limit=len(tokens) + new_tokens - 1, **fields)
        self.unfinished[sequence] = len(tokens) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.unfinished[sequence]

    def step(self, may_wait=False):
        spans = self.scheduler.plan()
        assert may_wait or spans or self.pending or not self.unfinished, "work waits and nothing runs"
        self.compute(spans)
        choosing = [span.sequence for span in spans if span.stop >= len(span.sequence.tokens)]
        self.finish()
        for span in spans:
            if span.sequence in self.unfinished:
                self.scheduler.advance(span)
        for row, sequence in enumerate(choosing):
            sequence.pending_row, self.pending[sequence] = row, self.rng.randrange(2)
        if not self.overlaps:
            self.finish()
        return spans

    def finish(self):
        for sequence, token in self.pending.items():
            sequence.pending_row = None
            sequence.tokens.append(token)
            if len(sequence.tokens) == self.unfinished.get(sequence):
                self.end(sequence)
        self.pending = {}

    def compute(self, spans):
        """All writes of keys come before any read, and all reads of state before any write."""
        written, reads = {}, []
        for sequence, start, stop in spans:
            tokens = sequence.tokens + ([self.pending[sequence]] if sequence in self.pending else [])
            assert sequence.outputs_seen is None or start <= self.outputs[sequence], "an output was skipped"
            self.outputs[sequence] = max(self.outputs[sequence], stop)
            for group, table in enumerate(sequence.tables):
                allocator = self.scheduler.lanes[sequence.lane][group]
                if isinstance(table, StateTable):
                    places = {stop - 1: table.entries[1]}
                    reads += [((group, table.entries[0]), tokens[:start], sequence)] if start else []
                    assert allocator.pool.holders(table.entries[1]) == 1, "a shared slot is written"
                else:
                    first = max(start - allocator.window + 1, 0) if allocator.window else 0
                    places = {i: (table.entries[i // PAGE], i % PAGE) for i in range(first, stop)}
                    reads += [
                        ((group, places.pop(i)), tokens[: i + 1], sequence) for i in range(first, start)
                    ]
                    assert all(allocator.pool.holders(page) == 1 for page, _ in places.values())
                for position, place in places.items():
                    assert (group, place) not in written, "two tokens go to one place"
                    written[group, place] = tokens[: position + 1], sequence
        for place, prefix, sequence in reads:
            assert self.memory[place] == prefix, "a place holds another sequence's past"
            assert place not in written or written[place][1] is sequence
        self.memory |= {place: prefix for place, (prefix, _) in written.items()}

    def run(self):
        """Each step's spans, until all have ended."""
        steps = []
        while self.unfinished:
            steps.append(self.step())
        return steps


def simulation(pages=64, max_batch=4, budget=16, others=()):
    return Simulation(Scheduler([PageAllocator(pages, PAGE), *others], max_batch, budget))


def held(table):
    return table.entries if isinstance(table, StateTable) else table.entries[table.first :]


@pytest.mark.parametrize("seed", range(80))
def test_no_page_leaks_or_is_shared_wrongly_and_every_request_ends(seed):
    rng = random.Random(seed)
    pages, max_batch, window = rng.randint(4, 24), rng.randint(1, 6), rng.choice([1, 3, 4, 9])
    budget = max_batch + rng.choice([1, 3, 4, 16])
    kinds = [
        PageAllocator(pages, PAGE),
        PageAllocator((window + budget) // PAGE + rng.randint(2, 9), PAGE, window),
        StateAllocator(rng.randint(2, 9), PAGE),
    ]
    allocators = [kind for bit, kind in enumerate(kinds) if (seed % 7 + 1) >> bit & 1]
    scheduler = Scheduler(allocators, max_batch, budget)
    world = Simulation(scheduler, overlaps=seed % 2 == 1, seed=seed)
    stems, arrivals = [[rng.randrange(2) for _ in range(pages * PAGE)] for _ in range(3)], 40
    for _ in range(20_000):
        if arrivals and rng.random() < 0.3:
            arrivals -= 1
            length = rng.randint(2, pages * PAGE)
            prompt = rng.choice(stems)[: rng.randint(1, length - 1)]
            outputs_seen, group = rng.choice([None, None, 0]), rng.choice(["a", "a", "b", object()])
            world.add(prompt, length - len(prompt), outputs_seen=outputs_seen, group=group)
        if world.unfinished and rng.random() < 0.02:
            world.end(rng.choice(list(world.unfinished)))
        spans = world.step()
        assert len(spans) <= max_batch and sum(stop - start for _, start, stop in spans) <= budget
        for group, allocator in enumerate(allocators):
            in_use = {page for sequence in scheduler.running for page in held(sequence.tables[group])}
            assert allocator.pool.free == allocator.pool.size - len(in_use)
        if not arrivals and not world.unfinished:
            break
    assert (world.unfinished, len(scheduler.waiting), scheduler.free_pages) == ({}, 0, scheduler.pages)


@pytest.mark.parametrize("seed", range(24))
def test_lanes_and_pictures_leak_no_page_and_every_request_ends(seed):
    """Pictures are encoded at random times. For odd seeds, no step may cut one."""
    rng, whole, lanes = random.Random(seed), seed % 2 == 1, range(1 + seed % 3)
    allocators = [PageAllocator(12, PAGE, window, lane) for window in (None, 6) for lane in lanes]
    allocators += [StateAllocator(6, PAGE)] * (seed % 4 == 0)
    scheduler = Scheduler(allocators, 4, 8, whole_pictures=whole)
    world = Simulation(scheduler, overlaps=seed % 5 < 2, seed=seed)
    for _ in range(20):
        tokens, pictures = [], []
        for _ in range(rng.randint(1, 2)):
            tokens += [0] * rng.choice([0, 1, 5])
            pictures.append(Picture(len(tokens), rng.choice([1, 6, 13]), b"", list))
            tokens += [pictures[-1].length] * pictures[-1].length
        world.add(tokens, rng.randint(1, 12), pictures=pictures, group=rng.choice(["a", object()]))
    for _ in range(5000):
        for sequence in scheduler.running:
            if rng.random() < 0.3:
                sequence.vectors[rng.choice(sequence.pictures).start] = None
        for sequence, start, stop in world.step(may_wait=True):
            for picture in sequence.pictures_in(start, stop):
                assert picture.start in sequence.vectors and not (whole and stop < picture.stop)
        for sequence in scheduler.running:
            assert {page // 12 for page in held(sequence.tables[0])} == {sequence.lane}
        if not world.unfinished:
            break
    assert (world.unfinished, scheduler.free_pages) == ({}, scheduler.pages)


def test_a_prefix_draws_requests_to_its_lane_until_that_has_its_share():
    world = Simulation(Scheduler([PageAllocator(32, PAGE, lane=lane) for lane in range(2)], 4, 16))
    world.add([1] * 9)
    world.run()
    sequences = [world.add([1] * 8 + [token], 9) for token in (2, 3, 4)]
    world.step()
    assert [(one.lane, one.cached_tokens) for one in sequences] == [(0, 8), (0, 8), (1, 0)]


def test_a_prefix_is_reused_only_where_all_before_it_is_the_same():
    world, cached = simulation(), []
    for tokens in ([1] * 9, [1] * 9, [1] * 8, [1] * 5 + [2] * 4, [2] + [1] * 8):
        sequence = world.add(tokens)
        world.run()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 8, 4, 4, 0]


def test_one_step_admits_many_prompts_beside_those_that_decode():
    world = simulation()
    world.add([0], 9)
    world.step()
    for token in (1, 2, 3):
        world.add([token] * 5)
    assert [stop - start for _, start, stop in world.step()] == [1, 5, 5, 5]


def test_a_long_prompt_neither_holds_up_short_ones_nor_starves():
    world = simulation()
    long = world.add([1] * 100)
    for token in range(2, 8):
        short = world.add([token] * 8)
        assert {span.sequence: span.stop - span.start for span in world.step()} == {long: 8, short: 8}


@pytest.mark.parametrize("others", [[], [StateAllocator(12, PAGE)]], ids=["attention", "hybrid"])
def test_choices_of_one_prompt_compute_it_once(others):
    world = simulation(others=others)
    sequences = [world.add([1] * 42, 3, group="n") for _ in range(4)]
    world.run()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 32 if others else 40, 40, 40]


@pytest.mark.parametrize(("pages", "max_batch"), [(64, 4), (9, 8)], ids=["seats", "pages"])
def test_a_request_of_many_sequences_makes_room_for_a_short_one(pages, max_batch):
    world = simulation(pages, max_batch)
    for token in range(16):
        world.add([token], 20, group="many")
    for _ in range(6):
        world.step()
    short = world.add([99] * 7, 2)
    world.step(), world.step()
    assert short not in world.unfinished


def test_two_requests_of_many_sequences_get_half_each():
    world = simulation(max_batch=6)
    for group in "ab":
        for token in range(8):
            world.add([token], 20, group=group)
        spans = world.step()
    assert Counter(span.sequence.group for span in spans) == {"a": 3, "b": 3}
    world.step()
    assert world.scheduler.preemptions == 3


def test_a_window_holds_only_the_pages_that_it_sees_and_its_prefix_is_still_reused():
    windowed = PageAllocator(16, PAGE, window=6)
    world = simulation(others=[windowed], budget=8)
    first = world.add([1] * 100, 30)
    while world.unfinished:
        world.step()
        assert windowed.pool.size - windowed.pool.free <= 3
    second = world.add([*first.tokens, 1, 1])
    world.run()
    assert second.cached_tokens == 128


def test_a_hybrid_resumes_a_chat_and_learns_where_prompts_branch():
    world, system = simulation(pages=256, others=[StateAllocator(12, PAGE)]), [1] * 22

    def ask(tokens):
        sequence = world.add(tokens, 30)
        world.run()
        return sequence

    first = ask(system + [2] * 40)
    assert ask(first.tokens + [3] * 5).cached_tokens == 88  # The reply is repeated as it was.
    assert ask(first.tokens[:58] + [4] * 20).cached_tokens == 52  # Its opening is rewritten.
    assert [ask(system + [user] * 40).cached_tokens for user in (5, 6)] == [0, 20]


def test_a_hybrids_prompt_is_cut_only_at_the_ends_of_pages():
    world = simulation(budget=14, others=[StateAllocator(12, PAGE)])
    prompts = [world.add([token] * length, 3) for token, length in enumerate((3, 50, 31))]
    lengths = {sequence: len(sequence.tokens) for sequence in prompts}
    spans = [span for spans in world.run() for span in spans]
    assert all(stop % PAGE == 0 or stop >= lengths[sequence] for sequence, _, stop in spans)


def test_a_cpu_takes_small_steps_rather_than_pad_a_large_one():
    buckets = Buckets.for_device()
    assert [buckets.step_size(wanted, 0) for wanted in (5, 33, 96, 97, 128)] == [5, 32, 32, 97, 128]
    assert Buckets.for_device(64).step_size(70, decoding=40) == 70


@pytest.mark.parametrize("seed", range(40))
def test_drafts_in_flight_keep_every_state_and_checkpoint_right(seed):
    """Each slot holds the number of tokens that its state has seen. Only the device knows what it kept."""
    rng, states = random.Random(seed), StateAllocator(5 + seed % 14, PAGE)
    scheduler, memory = Scheduler([PageAllocator(64, PAGE), states], 1, 16), {}
    scheduler.add(sequence := SequenceState([0], limit=200))
    accepted = slot = None  # Of the step in flight.

    def finish(is_followed):
        sequence.tokens += [0] * (accepted + 1)
        scheduler.accept_draft(sequence, accepted, is_followed)

    while sequence.computed < 150:
        scheduler.plan()
        scheduler.reserve_draft(sequence, rng.choice([0, 1, 3, 7]))
        pages, (read, *written) = (table.entries for table in sequence.tables)
        start = sequence.computed + (accepted or 0)
        assert not start or memory[read if accepted is None else slot] == start
        assert len(set(written)) == len(written) and len(pages) * PAGE >= start + len(written)
        memory |= {own: start + 1 + index for index, own in enumerate(written)}
        if accepted is not None:
            finish(is_followed=True)
        scheduler.advance(Span(sequence, start, start + 1))
        sequence.unverified, accepted = len(written) - 1, rng.randrange(len(written))
        slot = written[accepted]
        if rng.random() < 0.3:
            finish(is_followed=False)
            accepted = None
        kept = {count: digest for count, digest in enumerate(sequence.digests, 1) if digest in states.pool}
        assert all(memory[states.pool.find([digest])[0]] == count * PAGE for count, digest in kept.items())
        assert states.pool.size < 16 or max(kept, default=0) == sequence.computed // PAGE
    scheduler.remove(sequence)
    assert scheduler.free_pages == scheduler.pages
