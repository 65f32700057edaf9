"""The step that verifies drafts: it computes each sequence's last token and its draft together."""

import itertools
from collections import Counter

from jaxq.engine.batch import Batch, wants_scores
from jaxq.engine.executor import Executor
from jaxq.engine.job import Job
from jaxq.engine.runner.step import build_step
from jaxq.engine.scheduler.sequence import Span
from jaxq.engine.speculation.speculation import Speculation


class Verification:
    """Making one launches it. It `overlaps` if the device can go on from it before the host has seen it."""

    def __init__(self, spans: list[Span], batch: Batch, executor: Executor, speculation: Speculation) -> None:
        self._spans, self._batch, self._executor, self._speculation = spans, batch, executor, speculation
        jobs = [batch.jobs[span.sequence] for span in spans]
        self._lengths = {job: len(job.sequence.draft) for job in jobs}
        rows = [job for job, length in self._lengths.items() for _ in range(1 + length)]
        first_rows = itertools.accumulate((1 + length for length in self._lengths.values()), initial=0)
        self._first_rows = dict(zip(first_rows, jobs, strict=False))
        plan, head = executor.runner.plan, speculation.head
        sampling = [row for job in jobs for row in job.sampling_rows_ahead(1 + self._lengths[job])]
        step = build_step(plan, spans, sampling, verifying=True)
        step = head.drafting(plan, step, jobs) if head else step
        self._step = batch.awaiting_adjustments(step, self._first_rows)
        self._outputs, self._scores = executor.run(self._step), None
        self.overlaps = bool(head and self._step.sampler)
        if self._step.sampler and wants_scores(jobs):
            self._scores = executor.score(self._outputs.values, self._outputs.tokens)
        if head and self.overlaps:
            head.follow(executor, step, spans, dict(enumerate(rows)))

    def commit(self) -> None:
        """Records each sequence's first token, once the step before has ended and says where that lies."""
        for row, job in self._first_rows.items():
            if job.ended:
                continue
            sequence = job.sequence
            job.take_sampling_row()
            self._batch.scheduler.advance(Span(sequence, sequence.computed, sequence.computed + 1))
            sequence.draft, sequence.unverified, sequence.pending_row = [], self._lengths[job], row

    def finish(self, is_followed: bool) -> None:
        """Keeps the drafted tokens that the model chose too. `is_followed` if the next step is launched."""
        accepted = self._accept()
        if self._speculation.head and not self.overlaps:
            self._speculation.head.follow(self._executor, self._step, self._spans, {})
        for job, length in self._lengths.items():
            if job in accepted:
                self._speculation.record(job, length, accepted[job])
            job.sequence.pending_row = None
            self._batch.scheduler.accept_draft(job.sequence, accepted[job], is_followed)

    def _accept(self) -> Counter[Job]:
        """Moves each job along its rows while its draft is right, and counts those tokens.

        A grammar or a penalty needs each token before the next, so with those every position is sampled anew.
        """
        batch, executor, step = self._batch, self._executor, self._step
        tokens, scores, drafts = executor.fetch((self._outputs.tokens, self._scores, self._outputs.drafts))
        drafts = drafts if step.drafting else step.tokens
        rows = {row: job for row, job in self._first_rows.items() if not job.ended}
        accepted = Counter(dict.fromkeys(rows.values(), 0))
        while rows:
            if step.sampler is None:
                outputs = executor.run(batch.adjusted_sample(step, rows, keeps_logits=True))
                scored = (
                    executor.score(outputs.values, outputs.tokens) if wants_scores(rows.values()) else None
                )
                tokens, scores = executor.fetch((outputs.tokens, scored))
            next_rows = {}
            for row, job in rows.items():
                if job.ended:
                    continue
                batch.accept(job, int(tokens[row]), scores, row)
                if accepted[job] < self._lengths[job] and tokens[row] == drafts[row + 1]:
                    job.take_sampling_row()
                    accepted[job] += 1
                    next_rows[row + 1] = job
            rows = next_rows
        return accepted
