"""Continuous batching: each step, the scheduler's choice goes through the executor and out to the jobs."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxq.engine.batch import Batch, Rows, wants_scores
from jaxq.engine.executor import Executor
from jaxq.engine.job import Job
from jaxq.engine.prompt_outputs import PendingPromptOutput, pending_positions, prompt_deltas
from jaxq.engine.request import Delta
from jaxq.engine.runner.runner import Outputs
from jaxq.engine.runner.step import Step, build_step
from jaxq.engine.runner.warm_up import warm_ups
from jaxq.engine.scheduler.sequence import Span
from jaxq.engine.speculation.speculation import Drafter, Speculation
from jaxq.engine.speculation.verifying import Verification
from jaxq.engine.watchdog import Watchdog
from jaxq.errors import HostLostError

# A request waits for any warm-up that has begun, so those begin only after a lull.
_QUIET_SECONDS = 1

_log = logging.getLogger("jaxq.serve")


class _Launched(NamedTuple):
    """A step that the device has been given."""

    step: Step
    spans: list[Span]
    rows: Rows
    outputs: Outputs
    scores: Any = None


class ReplicaEngine:
    """Steps one copy of the model. It dispatches each step before it waits for the one before."""

    def __init__(self, executor: Executor, drafter: Drafter | None) -> None:
        self.executor = executor
        self.speculation = drafter and Speculation(drafter, executor.runner.plan)
        self.batch = Batch(executor.runner, self.speculation.forget if self.speculation else lambda job: None)
        self.warm_ups: deque[Callable[[], None]] = deque()
        self.wake = threading.Event()  # Set when a job arrives.
        self.watchdog: Watchdog | None = None
        self._in_flight: _Launched | Verification | None = None
        self._lock = threading.Lock()
        executor.runner.promise_cache()

    @property
    def has_work(self) -> bool:
        return bool(self.batch.assigned or self._in_flight)

    def step(self) -> bool:
        """Launches the next step, and hands out the tokens of one. False if there was nothing to do."""
        with self._recovering():
            batch, speculation = self.batch, self.speculation
            batch.update()
            has_pictures = batch.pictures.advance()
            if speculation and not speculation.has_room(batch):
                speculation = None
            if speculation and speculation.begin_step(batch):
                self._finish_in_flight()
            if not (spans := batch.scheduler.plan()):
                return self._finish_in_flight() or has_pictures
            if speculation and (drafted := speculation.with_drafts(spans, batch)):
                self._verify(Verification(drafted, batch, self.executor, speculation))
                return True
            if isinstance(self._in_flight, Verification):  # Only another such step can go on from it unseen.
                return self._finish_in_flight()
            launched = self._launch(spans)
            # The device now has this step to work on, while the host deals with the one before.
            self._finish_in_flight()
            self._commit(launched)
            return True

    def plan_warm_ups(self) -> int:
        """Fills `warm_ups`, and returns how many of the first a plain request needs."""
        drafting = self.speculation.drafter.executors if self.speculation else ()
        usual, rare = zip(*map(warm_ups, (self.executor, *drafting)), strict=True)
        self.warm_ups = deque(warm for part in (*usual, *rare) for warm in part)
        return sum(map(len, usual))

    def warm_up_next(self) -> None:
        with self._recovering():
            self._finish_in_flight()
            try:
                self.warm_ups[0]()
            finally:
                self.warm_ups.popleft()

    def follow_module(self) -> None:
        """Takes the module's present weights. Prefixes that other weights computed are forgotten."""
        with self._lock:
            if self.executor.runner.read_weights():
                self.batch.scheduler.forget_prefixes()

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """The cache was donated to a step that fails, so only the jobs that were waiting can go on."""
        with self._lock, self.watchdog.step() if self.watchdog else contextlib.nullcontext():
            try:
                yield
            except BaseException as error:
                self.executor.runner.drop_cache()
                self._in_flight = None
                if self.speculation:
                    self.speculation.drafter.reset()
                self.batch.restart(error if isinstance(error, Exception) else InterruptedError())
                raise

    def _launch(self, spans: list[Span]) -> _Launched:
        choosing, pending = self._put_choosing_first(spans), self._pending_outputs(spans)
        sampling = [job.take_sampling_row() for job in choosing]
        step = build_step(self.executor.runner.plan, spans, sampling, may_decode=not pending)
        rows = dict(enumerate(choosing))
        step = self.batch.awaiting_adjustments(step, rows)
        launched = _Launched(step, spans, rows, self.executor.run(step))
        if pending:
            for job, delta in prompt_deltas(self.executor, step, pending):
                job.listener(delta)
        return launched

    def _verify(self, verification: Verification) -> None:
        self._finish_in_flight(is_followed=True)
        verification.commit()
        self._in_flight = verification
        if not verification.overlaps:
            self._finish_in_flight()

    def _put_choosing_first(self, spans: list[Span]) -> list[Job]:
        """Moves the spans that end in the choice of a token to the front, and returns their jobs."""
        jobs, leading, others = [], [], []
        for span in spans:
            job = self.batch.jobs[span.sequence]
            if span.stop >= len(span.sequence.tokens) and job.max_tokens:
                jobs.append(job)
                leading.append(span)
            else:
                others.append(span)
        spans[:] = leading + others
        return jobs

    def _pending_outputs(self, spans: list[Span]) -> list[PendingPromptOutput]:
        pending, first_token = [], 0
        for span in spans:
            if span.sequence.outputs_seen is not None:
                job = self.batch.jobs[span.sequence]
                if positions := pending_positions(job, span):
                    pending.append(
                        PendingPromptOutput(job, positions, first_token + positions.start - span.start)
                    )
            first_token += span.stop - span.start
        return pending

    def _commit(self, launched: _Launched) -> None:
        """Does what had to wait for the tokens of the step before: masks, penalties and pages' digests."""
        batch, (step, spans, rows, outputs, _) = self.batch, launched
        is_scored = wants_scores(rows.values())
        if step.sampler is None:
            outputs = self.executor.run(batch.adjusted_sample(step, rows, keeps_logits=is_scored))
        scores = self.executor.score(outputs.values, outputs.tokens) if is_scored else None
        if self.speculation and self.speculation.head:
            self.speculation.head.follow(self.executor, step, spans, rows)
        for span in spans:
            if job := batch.jobs.get(span.sequence):
                batch.scheduler.advance(span)
                if not job.max_tokens and span.stop == span.sequence.limit:
                    batch.end(
                        job, Delta(finish_reason="length", cached_tokens=job.sequence.cached_tokens or 0)
                    )
        for row, job in rows.items():
            job.sequence.pending_row = row
        # The logits are large, and nothing more is read of them.
        self._in_flight = launched._replace(outputs=outputs._replace(values=None), scores=scores)

    def _finish_in_flight(self, is_followed: bool = False) -> bool:
        """Waits for the step in flight, if there is one, and gives each job its token."""
        if (launched := self._in_flight) is None:
            return False
        if isinstance(launched, Verification):
            launched.finish(is_followed)
            self._in_flight = None
            return True
        if launched.rows:
            chosen, scores = self.executor.fetch((launched.outputs.tokens, launched.scores))
            tokens = chosen.tolist()
        else:  # Without a wait, a long prompt would be queued whole, and could not be cancelled.
            self.executor.wait(launched.outputs)
        for row, job in launched.rows.items():
            job.sequence.pending_row = None
            if not job.ended:
                self.batch.accept(job, tokens[row], scores, row)
        self._in_flight = None
        return True


class ReplicaThread(threading.Thread):
    """Steps a replica whenever it has work, and warms it up in the lulls."""

    def __init__(self, replica: ReplicaEngine) -> None:
        super().__init__(name="jaxq-engine", daemon=True)
        self._replica, self._stopping = replica, False

    def stop(self) -> None:
        self._stopping = True
        self._replica.wake.set()
        self.join()

    def run(self) -> None:
        replica, last_step = self._replica, time.monotonic()
        while True:
            replica.wake.clear()
            if self._stopping:
                return
            try:
                if replica.step():
                    last_step = time.monotonic()
                elif not replica.warm_ups:
                    replica.wake.wait()
                elif not replica.wake.wait(last_step + _QUIET_SECONDS - time.monotonic()):
                    replica.warm_up_next()
            except HostLostError:
                pass  # The watchdog reports it, once.
            except Exception:
                _log.exception("a step failed, and with it the requests that were running")
