"""Drafts from the model's own multi-token head. The host makes room for them, and the device fills it."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxq.engine.batch import Rows
from jaxq.engine.executor import Executor, ExecutorFor
from jaxq.engine.job import Job
from jaxq.engine.runner.buckets import round_up
from jaxq.engine.runner.cache_plan import CachePlan
from jaxq.engine.runner.head_runner import Follow
from jaxq.engine.runner.step import Step, sampling_array, with_blank_drafting
from jaxq.engine.scheduler.sequence import SequenceState, Span


class HeadDrafter:
    """The head must `follow` every step, since it attends to all of a sequence's tokens."""

    executors = ()

    def __init__(self, cost: float) -> None:
        self.cost = cost
        self._entries: dict[SequenceState, int] = {}  # Each sequence's place in the last step.

    def placed(self, executor_for: ExecutorFor) -> "HeadDrafter":
        return HeadDrafter(self.cost)

    def reset(self) -> None:
        self._entries = {}

    def may_propose(self, job: Job) -> bool:
        return job.sequence in self._entries

    def propose(self, lengths: Mapping[Job, int]) -> dict[Job, list[int]]:
        return {job: [0] * length for job, length in lengths.items()}

    def forget(self, job: Job) -> None:
        self._entries.pop(job.sequence, None)

    def drafting(self, plan: CachePlan, step: Step, jobs: Sequence[Job]) -> Step:
        """`step`, with what the device needs to draft it while the step before is still unverified."""
        counts = step.counts[: len(jobs)].tolist()
        step = with_blank_drafting(plan, step, round_up(len(jobs), plan.buckets.rows), max(counts) - 1)
        assert step.drafting
        rows: list[bytes] = []
        for index, (job, count) in enumerate(zip(jobs, counts, strict=True)):
            sequence = job.sequence
            step.drafting.entries[index] = self._entries[sequence]
            step.drafting.first_tokens[index] = sequence.tokens[-1] if sequence.pending_row is None else -1
            step.drafting.first_rows[index] = len(rows)
            rows += job.sampling_rows_ahead(sequence.unverified + count)
        step.drafting.sampling[:, : len(rows)] = sampling_array(rows)
        return step

    def follow(self, executor: Executor, step: Step, spans: Sequence[Span], rows: Rows) -> None:
        """The host knows the token after each of the spans', but for those that `rows` are still choosing."""
        following, first = np.zeros_like(step.tokens), 0
        for sequence, start, stop in spans:
            known = sequence.tokens[start + 1 : stop + 1]
            following[first : first + len(known)] = known
            first += stop - start
        choosing = np.fromiter(rows, np.int32)
        following[step.scored[choosing]] = -1 - choosing
        executor.run(Follow(following))
        self._entries = {span.sequence: entry for entry, span in enumerate(spans) if span.sequence.tables}
