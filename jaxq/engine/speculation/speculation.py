"""Which sequences get a draft in a step, and how long a one.

The model then chooses a token at every position, as it would have one at a time, and a drafted token counts
only if it is that choice. So a draft changes the speed, and never the text.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from jaxq.engine.batch import Batch
from jaxq.engine.executor import Executor, ExecutorFor
from jaxq.engine.job import Job
from jaxq.engine.runner.buckets import DRAFT_LENGTHS
from jaxq.engine.runner.cache_plan import CachePlan
from jaxq.engine.scheduler.sequence import Span
from jaxq.engine.speculation.own_head import HeadDrafter

# What one more token adds to a step, as a share of a step that decodes one.
_TOKEN_COST_ON_CPU, _TOKEN_COST_ON_ACCELERATOR = 0.2, 0.02

# A sequence starts as if so many of its drafted tokens had been right and wrong.
_FIRST_HITS, _FIRST_MISSES = 1.2, 0.8
# Its record fades with each draft, and more slowly without, so that drafting is tried again.
_KEPT_AFTER_DRAFT, _KEPT_AFTER_REST = 0.9, 0.99


class Drafter(Protocol):
    @property
    def cost(self) -> float:
        """The time to draft one token, as a share of a step that decodes one."""

    @property
    def executors(self) -> Sequence[Executor]:
        """Those of its own models, which are warmed up with the engine's."""

    def placed(self, executor_for: ExecutorFor) -> "Drafter":
        """A drafter like this one, for one replica."""

    def reset(self) -> None:
        """Drops what a failed step may have spoiled."""

    def may_propose(self, job: Job) -> bool:
        """Whether it could have a guess once the job's next token is known."""

    def propose(self, lengths: Mapping[Job, int]) -> dict[Job, list[int]]:
        """Guesses at so many of each job's next tokens. It may give fewer, or none."""

    def forget(self, job: Job) -> None: ...


@dataclass
class _Record:
    hits: float = 0.0
    misses: float = 0.0

    @property
    def chance(self) -> float:
        """The probability that a drafted token is right, if those before it were."""
        return (self.hits + _FIRST_HITS) / (self.hits + self.misses + _FIRST_HITS + _FIRST_MISSES)

    def fade(self, kept: float) -> None:
        self.hits, self.misses = self.hits * kept, self.misses * kept


class Speculation:
    """`drafted` and `accepted` count tokens. No choice depends on a clock, so the hosts of a pod agree."""

    def __init__(self, drafter: Drafter, plan: CachePlan) -> None:
        self.drafter, self.drafted, self.accepted = drafter, 0, 0
        self.head, self._plan = drafter if isinstance(drafter, HeadDrafter) else None, plan
        self._token_cost = _TOKEN_COST_ON_ACCELERATOR if plan.buckets.on_accelerator else _TOKEN_COST_ON_CPU
        self._records: dict[Job, _Record] = defaultdict(_Record)

    def has_room(self, batch: Batch) -> bool:
        """Whether a step has room for a draft of one token after each sequence."""
        return self._plan.longest_draft(len(batch.scheduler.running) or 1) > 0

    def begin_step(self, batch: Batch) -> bool:
        """Whether the step may get a draft that has to wait for the tokens that are being chosen."""
        running = [batch.jobs[sequence] for sequence in batch.scheduler.running]
        for job in running:
            self._records[job].fade(_KEPT_AFTER_REST)
        if self._overlaps(running):
            return False
        return any(self._length(job, len(running)) and self.drafter.may_propose(job) for job in running)

    def with_drafts(self, spans: list[Span], batch: Batch) -> list[Span] | None:
        """The step's spans, lengthened by their drafts. None if it has prompts, or no draft is worth it."""
        jobs, scheduler = [batch.jobs[span.sequence] for span in spans], batch.scheduler
        overlaps = self._overlaps(jobs)
        for job, (sequence, start, _) in zip(jobs, spans, strict=True):
            is_known = job.generated and start + 1 == len(sequence.tokens)
            decodes = is_known if sequence.pending_row is None else overlaps
            if not decodes or (self.head and not self.head.may_propose(job)):
                return None
        if not all(scheduler.reserve_draft(job.sequence, 0) for job in jobs if job.sequence.unverified):
            return None
        wanted = {job: length for job in jobs if (length := self._length(job, len(spans)))}
        for job, draft in self.drafter.propose(wanted).items() if wanted else ():
            if draft and scheduler.reserve_draft(job.sequence, len(draft)):
                job.sequence.draft = draft
        if not any(span.sequence.draft for span in spans):
            return None
        return [span._replace(stop=span.stop + len(span.sequence.draft)) for span in spans]

    def record(self, job: Job, drafted: int, accepted: int) -> None:
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted
        if drafted and (record := self._records.get(job)):
            record.fade(_KEPT_AFTER_DRAFT)
            record.hits += accepted
            record.misses += accepted < drafted

    def forget(self, job: Job) -> None:
        self._records.pop(job, None)
        self.drafter.forget(job)

    def _overlaps(self, jobs: list[Job]) -> bool:
        """Whether the device can draft for these jobs and verify, with no help from the host."""
        return self.head is not None and not any(job.adjusts_logits for job in jobs)

    def _length(self, job: Job, batch: int) -> int:
        """The length of draft that promises the most tokens for the sequence's share of the step's time."""
        record = self._records[job]

        def rate(length: int) -> float:
            tokens = sum(record.chance**position for position in range(length + 1))
            shared = 1 - self._token_cost + length * self.drafter.cost
            return tokens / (shared / batch + (length + 1) * self._token_cost)

        longest, sequence = max(self._plan.longest_draft(batch), 0), job.sequence
        best = max((length for length in DRAFT_LENGTHS if length <= longest), key=rate)
        return max(min(best, sequence.limit - sequence.computed - sequence.unverified - 1), 0)
