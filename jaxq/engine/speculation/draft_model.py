"""Drafts from a smaller model with the same vocabulary, which follows each sequence in a cache of its own.

It draws with the sequence's own random numbers, so where the two models agree on the odds, they agree on the
token. It keeps no drafted token: those that were right come back with the next call, as a short prompt.
"""

from collections.abc import Mapping

from jaxq.engine.executor import Executor, ExecutorFor
from jaxq.engine.job import Job
from jaxq.engine.runner.runner import Runner
from jaxq.engine.runner.step import build_step
from jaxq.engine.scheduler.sequence import SequenceState, Span


class DraftModel:
    """`vocab_size` is that of the model which it drafts for. The two may differ in their padding."""

    def __init__(self, runner: Runner, cost: float, vocab_size: int) -> None:
        self.runner, self.cost = runner, cost
        self.executors = [Executor(runner)]
        self._vocab_size = min(vocab_size, runner.vocab_size)

    def placed(self, executor_for: ExecutorFor) -> "DraftModel":
        executor = executor_for(self.runner)
        placed = DraftModel(executor.runner, self.cost, self._vocab_size)
        placed.executors = [executor]
        placed.reset()
        return placed

    def reset(self) -> None:
        self.runner.drop_cache()
        self._scheduler = self.runner.plan.scheduler()
        self._followers: dict[Job, SequenceState] = {}

    def may_propose(self, job: Job) -> bool:
        return len(job.sequence.tokens) < self.runner.plan.context

    def propose(self, lengths: Mapping[Job, int]) -> dict[Job, list[int]]:
        context = self.runner.plan.context
        jobs = {
            self._follow(job): job
            for job, length in lengths.items()
            if len(job.sequence.tokens) + length <= context
        }
        drafts: dict[Job, list[int]] = {job: [] for job in jobs.values()}
        while spans := self._scheduler.plan():
            self._run(spans, jobs, drafts)
            for span in spans:
                self._scheduler.advance(span)
        for depth in range(1, max(lengths.values())):
            spans = []
            for follower, job in jobs.items():
                position = len(follower.tokens) + depth - 1
                is_cached = follower.computed == len(follower.tokens)
                goes_on = is_cached and len(drafts[job]) == depth < lengths[job]
                if goes_on and self._scheduler.reserve_scratch(follower, position + 1):
                    follower.draft = drafts[job]
                    spans.append(Span(follower, position, position + 1))
            if spans:
                self._run(spans, jobs, drafts)
        for follower in jobs:
            self._scheduler.rewind(follower)
        return drafts

    def forget(self, job: Job) -> None:
        if follower := self._followers.pop(job, None):
            self._scheduler.remove(follower)

    def _follow(self, job: Job) -> SequenceState:
        """The job's sequence in this model's cache, with the tokens that it has gained."""
        if job not in self._followers:
            self._followers[job] = SequenceState([], limit=0, salt=job.sequence.salt)
            self._scheduler.add(self._followers[job])
        follower = self._followers[job]
        gained = job.sequence.tokens[len(follower.tokens) :]
        follower.tokens += [token if token < self._vocab_size else 0 for token in gained]
        follower.limit = len(follower.tokens)
        return follower

    def _run(
        self, spans: list[Span], jobs: Mapping[SequenceState, Job], drafts: dict[Job, list[int]]
    ) -> None:
        """One step, which adds a token to the draft of each sequence that it reaches the end of."""

        def chooses(span: Span) -> bool:
            return span.sequence in jobs and span.stop == len(span.sequence.tokens) + len(
                drafts[jobs[span.sequence]]
            )

        spans.sort(key=chooses, reverse=True)
        choosing = [jobs[span.sequence] for span in filter(chooses, spans)]
        sampling = [job.sampling_rows_ahead(len(drafts[job]) + 1)[-1] for job in choosing]
        step = build_step(self.runner.plan, spans, sampling)
        [executor] = self.executors
        tokens = executor.fetch(executor.run(step).tokens).tolist()
        for row, job in enumerate(choosing):
            if 0 <= tokens[row] < self._vocab_size:
                drafts[job].append(tokens[row])
