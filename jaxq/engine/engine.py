"""Continuous batching: each step, the scheduler's choice goes through the runner and out to the jobs."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import numpy as np

from jaxq import progress
from jaxq.engine.job import Job, Listener
from jaxq.engine.kv_cache import MAX_BATCH
from jaxq.engine.request import Delta, Request, Score
from jaxq.engine.runner import Logits, Runner, Step
from jaxq.engine.sampler import SamplingInputs, Scores
from jaxq.engine.scheduler import Scheduler, Slot, Span
from jaxq.errors import ContextLengthError, JaxqError
from jaxq.kernels.attention.paged import PAGE_SIZE


class Engine:
    """It has no thread of its own: whoever wants results calls `step`. Any thread may submit or cancel."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.max_batch = MAX_BATCH * runner.plan.replicas
        self.context, self.vocab_size = runner.plan.context, runner.vocab_size
        # One for each replica along the mesh's data axis, with pages of its own.
        self.schedulers = [
            Scheduler(runner.plan.pages, PAGE_SIZE, MAX_BATCH, runner.chunk)
            for _ in range(runner.plan.replicas)
        ]
        # A leader of several hosts puts in a function that has the others run the step too.
        self.run_step: Callable[[Step], Logits] = runner.run
        self._arrivals: deque[Job] = deque()
        self._jobs: dict[Slot, Job] = {}
        self._scheduler_of: dict[Slot, Scheduler] = {}
        self._lock = threading.Lock()

    def check(self, request: Request) -> None:
        """Raises unless `request` can run. Nothing is ever cut to fit."""
        length, max_tokens = len(request.prompt), request.sampling.max_tokens
        if not length:
            raise JaxqError("the prompt is empty: give at least one token")
        if length + (1 if max_tokens is None else max_tokens) > self.context:
            reply = "" if max_tokens is None else f" and max_tokens is {max_tokens}"
            raise ContextLengthError(f"the prompt has {length} tokens{reply}", self.context)
        for token in (min(request.prompt), max(request.prompt), *request.sampling.logit_bias):
            if not 0 <= token < self.vocab_size:
                raise JaxqError(
                    f"token {token} is outside the vocabulary: ids run from 0 to {self.vocab_size - 1}"
                )

    def submit(self, request: Request, listener: Listener) -> Job:
        """Queues `request`. Setting the job's `cancelled` frees it at the next step."""
        self.check(request)
        self._arrivals.append(job := Job(request, listener, self.context))
        return job

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Delta]]:
        """Runs `requests` together on the caller's thread, and yields each delta with its request's index."""
        self._follow_module()
        events: deque[tuple[int, Delta | Exception]] = deque()
        jobs: list[Job] = []
        try:
            for index, request in enumerate(requests):
                jobs.append(self.submit(request, partial(lambda i, event: events.append((i, event)), index)))
            unfinished = len(jobs)
            while unfinished:
                while not events:
                    self.step()
                index, event = events.popleft()
                if isinstance(event, Exception):
                    raise event
                unfinished -= event.finish_reason is not None
                yield index, event
        finally:
            for job in jobs:
                job.cancelled = True

    def step(self) -> bool:
        """Advances the next batch of each replica. False if there was nothing to do."""
        with self._lock:
            self._update_jobs()
            plans = [scheduler.plan() for scheduler in self.schedulers]
            prompts = [[span for span in spans if not span.slot.decoding] for spans in plans]
            replies = [[span for span in spans if span.slot.decoding] for spans in plans]
            try:
                for replicas in filter(any, (prompts, replies)):
                    self._advance(replicas)
            except BaseException as error:
                # The cache was donated to the step, so no running sequence can go on.
                for slot in [slot for scheduler in self.schedulers for slot in scheduler.running]:
                    self._end(self._jobs[slot], error if isinstance(error, Exception) else InterruptedError())
                self.runner.drop_cache()
                self._forget_prefixes()
                raise
            return any(plans)

    def warm_up(self) -> None:
        """Compiles every program that any request can need, through the calls that requests make."""
        runner = self.runner
        with self._lock, progress.task("Compiling", len(runner.step_shapes)) as advance:
            for rows, tokens in runner.step_shapes:
                step = runner.blank_step(rows, tokens)._replace(wants_last=True, wants_all=rows == 1)
                logits = self.run_step(step)
                chosen = runner.choose(logits.last, _stacked([], len(logits.last)), None)
                runner.run_ahead(step, chosen)
                runner.score(logits.last, np.asarray(chosen)[:, 0])
                if step.wants_all:
                    runner.score(logits.all[0], np.zeros(tokens, np.int32))
                advance(1)

    def _follow_module(self) -> None:
        with self._lock:
            if self.runner.read_weights():
                self._forget_prefixes()

    def _forget_prefixes(self) -> None:
        for scheduler in self.schedulers:
            scheduler.pool.forget_prefixes()

    def _update_jobs(self) -> None:
        while self._arrivals:
            job = self._arrivals.popleft()
            least_busy = min(
                self.schedulers, key=lambda scheduler: len(scheduler.running) + len(scheduler.waiting)
            )
            self._jobs[job.slot], self._scheduler_of[job.slot] = job, least_busy
            least_busy.add(job.slot)
        for job in [job for job in self._jobs.values() if job.cancelled]:
            self._end(job, None)

    def _advance(self, replicas: list[list[Span]]) -> None:
        step, spans = self.runner.step_for(replicas)
        jobs = {row: self._jobs[span.slot] for row, span in spans.items()}
        reporting = [row for row, span in spans.items() if _owes_prompt_outputs(jobs[row], span)]
        ended = [row for row, span in spans.items() if span.stop == len(span.slot.tokens)]
        ready = {row: jobs[row] for row in ended if jobs[row].remaining}
        logits = self.run_step(step._replace(wants_last=bool(ready), wants_all=bool(reporting)))
        for row in reporting:
            self._report_prompt(jobs[row], spans[row], logits.all[row])
        for span in spans.values():
            self._scheduler_of[span.slot].advance(span)
        for job in [jobs[row] for row in ended if row not in ready]:
            self._end(job, Delta(finish_reason="length", cached_tokens=job.slot.cached_tokens or 0))
        if ready:
            chosen = self._choose(ready, logits.last)
            if len(ready) == len(self._jobs) and all(job.remaining > 1 for job in ready.values()):
                self.runner.run_ahead(step, chosen)
            self._accept(ready, logits.last, np.asarray(chosen)[:, 0])

    def _report_prompt(self, job: Job, span: Span, logits: jax.Array) -> None:
        prompt, seen = job.request.prompt, span.slot.outputs_seen or 0
        stop = min(span.stop, len(prompt))
        rows = slice(seen - span.start, stop - span.start)
        if job.request.prompt_output == "logits":
            job.listener(Delta(prompt_logits=np.asarray(logits)[rows]))
            return
        following = prompt[span.start + 1 : stop + 1]
        targets = np.pad(np.array(following, np.int32), (0, len(logits) - len(following)))
        scores = self.runner.score(logits, targets)
        scored = range(len(following))[rows]
        job.listener(Delta(prompt_scores=[_score(scores, row, following[row], job) for row in scored]))

    def _choose(self, jobs: dict[int, Job], logits: jax.Array) -> jax.Array:
        bias = self._bias(jobs, logits.shape)
        draw = _stacked([(row, job.sampling_inputs()) for row, job in jobs.items()], len(logits))
        return self.runner.choose(logits, draw, bias)

    def _accept(self, jobs: dict[int, Job], logits: jax.Array, tokens: np.ndarray) -> None:
        scored = any(job.request.top_logprobs is not None for job in jobs.values())
        scores = self.runner.score(logits, tokens) if scored else None
        for row, job in jobs.items():
            token = int(tokens[row])
            try:
                if token < 0:
                    raise FloatingPointError("the model's logits are not finite: load it with more precision")
                wants_score = scores is not None and job.request.top_logprobs is not None
                delta = job.accept(token, _score(scores, row, token, job) if scores and wants_score else None)
            except Exception as error:
                self._end(job, error)
                continue
            if delta.finish_reason:
                self._end(job, delta)
            else:
                job.listener(delta)

    def _bias(self, jobs: dict[int, Job], shape: tuple[int, ...]) -> np.ndarray | None:
        """What the jobs add to their logits. One whose grammar fails is ended, and taken from `jobs`."""
        biased = {row: job for row, job in jobs.items() if job.is_biased}
        if not biased:
            return None
        bias = np.zeros(shape, np.float32)
        for row, job in biased.items():
            try:
                job.write_bias(bias[row])
            except Exception as error:
                self._end(jobs.pop(row), error)
        return bias

    def _end(self, job: Job, event: Delta | Exception | None) -> None:
        self._scheduler_of.pop(job.slot).remove(job.slot)
        del self._jobs[job.slot]
        if event is not None:
            job.listener(event)


def _owes_prompt_outputs(job: Job, span: Span) -> bool:
    seen = span.slot.outputs_seen
    return seen is not None and seen < min(span.stop, len(job.request.prompt))


def _stacked(draws: list[tuple[int, SamplingInputs]], rows: int) -> SamplingInputs:
    """The rows' draws as arrays. The other rows are greedy, which costs least."""
    table = np.zeros((len(SamplingInputs._fields), rows), np.float32)
    for row, draw in draws:
        table[:, row] = draw
    return SamplingInputs(*table)


def _score(scores: Scores, row: int, token: int, job: Job) -> Score:
    count = job.request.top_logprobs or 0
    top = zip(scores.top_tokens[row, :count].tolist(), scores.top_logprobs[row, :count].tolist(), strict=True)
    return Score(token, float(scores.logprob[row]), list(top))
