"""A language model's engine on a thread of its own, and its deltas as an async stream."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial

from jaxq.engine.job import Job
from jaxq.engine.request import Delta, Request
from jaxq.errors import HostLostError
from jaxq.serve.errors import ApiError
from jaxq.serve.metrics import Metrics
from jaxq.text.grammar import Grammars
from jaxq.text.model import LanguageModel

Deltas = AsyncIterator[tuple[int, Delta]]

_log = logging.getLogger("jaxq.serve")


class Worker:
    def __init__(self, name: str, model: LanguageModel, max_queue: int, metrics: Metrics) -> None:
        self.name, self.engine = name, model.engine
        self.tokenizer, self.prompts = model.tokenizer, model.prompts
        self.grammars = Grammars(model.tokenizer, model.engine.vocab_size)
        self._max_queue, self._metrics, self._in_flight = max_queue, metrics.for_engine(name, self.engine), 0
        self._wake, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name=f"engine of {name}", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()

    def check_room(self, sequences: int) -> None:
        if sequences > self._max_queue:
            raise ApiError(
                400, f"the request makes {sequences} sequences, but the queue holds {self._max_queue}"
            )
        if self._in_flight + sequences > self._max_queue:
            raise ApiError(
                429, f"the queue of {self._max_queue} sequences is full: try again soon", "queue_full"
            )

    @contextlib.contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[Deltas]:
        """Runs checked requests. On leaving, for whatever reason, those unfinished give their pages back."""
        self.check_room(len(requests))
        loop, jobs = asyncio.get_running_loop(), list[Job]()
        events: asyncio.Queue[tuple[int, Delta | Exception]] = asyncio.Queue()

        def deliver(index: int, event: Delta | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(events.put_nowait, (index, event))

        self._in_flight += len(requests)
        try:
            jobs.extend(
                self.engine.submit(request, partial(deliver, i)) for i, request in enumerate(requests)
            )
            self._wake.set()
            yield self._deltas(requests, events)
        finally:
            self._in_flight -= len(requests)
            for job in jobs:
                job.cancelled = True

    async def _deltas(
        self, requests: Sequence[Request], events: asyncio.Queue[tuple[int, Delta | Exception]]
    ) -> Deltas:
        start, unfinished, answered = time.monotonic(), len(requests), False
        while unfinished:
            index, event = await events.get()
            if isinstance(event, Exception):
                raise event
            if event.token is not None:
                self._metrics.generated.inc()
                if not answered:
                    self._metrics.first_token.observe(time.monotonic() - start)
                    answered = True
            if event.finish_reason:
                unfinished -= 1
                self._metrics.prompt.inc(len(requests[index].prompt))
                self._metrics.cached.inc(event.cached_tokens)
            yield index, event

    def _run(self) -> None:
        while True:
            self._wake.clear()
            if self._closing:
                return
            try:
                if not self.engine.step():
                    self._wake.wait()
            except HostLostError:
                pass  # The leader reports it, once.
            except Exception:
                _log.exception("a step of %s failed, and with it the requests that were running", self.name)
