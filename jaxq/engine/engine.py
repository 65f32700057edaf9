"""The engine as its callers see it: they submit requests, and wait for the deltas."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial

from jax.sharding import Mesh

from jaxq import progress
from jaxq.engine.executor import Executor, ExecutorFor
from jaxq.engine.job import Job, Listener
from jaxq.engine.pictures import check_pictures
from jaxq.engine.replica import ReplicaEngine, ReplicaThread
from jaxq.engine.request import Delta, Request
from jaxq.engine.routing import route
from jaxq.engine.runner import binding
from jaxq.engine.runner.runner import Runner
from jaxq.engine.scheduler.scheduler import Scheduler
from jaxq.engine.speculation.speculation import Drafter, Speculation
from jaxq.engine.watchdog import Watchdog
from jaxq.errors import ContextLengthError, JaxqError
from jaxq.runtime.cache import stored_programs
from jaxq.runtime.distributed.replicas import as_one_replica, replica_meshes
from jaxq.runtime.loaded import Closeable


class Engine(Closeable):
    """Until `start` gives it threads, whoever waits for results does the steps. Any thread may submit."""

    def __init__(self, runner: Runner, drafter: Drafter | None = None) -> None:
        self.runner, self._drafter, plan = runner, drafter, runner.plan
        self.context, self.vocab_size = plan.context, runner.vocab_size
        self._threads: list[ReplicaThread] = []
        self._steps: dict[ReplicaEngine, Future[bool]] = {}  # Those that `step` has begun.
        self._steps_lock = threading.Lock()
        if plan.mesh and plan.mesh.is_multi_process:
            # Hosts that run one script all need every reply, so they work on each together.
            self._build([as_one_replica(plan.mesh)], Executor)
        else:
            self.place(Executor)

    def place(self, executor_for: ExecutorFor) -> None:
        """Gives each replica an engine, whose steps go to an executor. A pod calls it before any request."""
        mesh = self.runner.plan.mesh
        self._build(replica_meshes(mesh) if mesh else [None], executor_for)

    @property
    def max_batch(self) -> int:
        return len(self.replicas) * self.runner.plan.buckets.max_batch

    @property
    def schedulers(self) -> list[Scheduler]:
        return [replica.batch.scheduler for replica in self.replicas]

    @property
    def speculations(self) -> list[Speculation]:
        return [replica.speculation for replica in self.replicas if replica.speculation]

    @property
    def pending_warm_ups(self) -> int:
        return sum(len(replica.warm_ups) for replica in self.replicas)

    def check(self, request: Request) -> None:
        """Raises unless `request` can run. Nothing is ever cut to fit."""
        length, sampling = len(request.prompt), request.sampling
        self.runner.adapters.index(request.adapter)
        check_pictures(request, self.runner.plan.config)
        if not length:
            raise JaxqError("the prompt is empty: give at least one token")
        if sampling.max_tokens is not None and length + sampling.max_tokens > self.context:
            reply = f"max_tokens is {sampling.max_tokens}"
            raise ContextLengthError(f"the prompt has {length} tokens and {reply}", self.context)
        if sampling.max_tokens is None and length + max(sampling.min_tokens, 1) > self.context:
            reply = f" and min_tokens is {sampling.min_tokens}" if sampling.min_tokens else ""
            raise ContextLengthError(f"the prompt has {length} tokens{reply}", self.context)
        for token in (
            min(request.prompt),
            max(request.prompt),
            *sampling.logit_bias,
            *sampling.stop_token_ids,
        ):
            if not 0 <= token < self.vocab_size:
                raise JaxqError(
                    f"token {token} is outside the vocabulary: ids run from 0 to {self.vocab_size - 1}"
                )

    def submit(self, request: Request, listener: Listener) -> Job:
        """Queues `request`. Setting the job's `cancelled` frees it at the next step."""
        self.check(request)
        adapter = self.runner.adapters.index(request.adapter)
        job = Job(request, listener, self.context, self.vocab_size, adapter)
        batches = [replica.batch for replica in self.replicas]
        replica = self.replicas[route(job.sequence, batches, self.runner.plan.buckets.max_batch)]
        replica.batch.add(job)
        replica.wake.set()
        return job

    @contextlib.contextmanager
    def submitted(
        self, requests: Sequence[Request], listener: Callable[[int, Delta | Exception], None]
    ) -> Iterator[None]:
        """`listener` gets each event with its request's index. Leaving cancels what is unfinished."""
        jobs: list[Job] = []
        try:
            for index, request in enumerate(requests):
                jobs.append(self.submit(request, partial(listener, index)))
            yield
        finally:
            for job in jobs:
                job.cancelled = True

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Delta]]:
        """Runs `requests` together, and yields each delta with its request's index."""
        if not self._threads:
            self._follow_module()
        events, unfinished = queue.SimpleQueue[tuple[int, Delta | Exception]](), len(requests)
        with self.submitted(requests, lambda index, event: events.put((index, event))):
            while unfinished:
                while events.empty() and not self._threads:
                    self.step()
                index, event = events.get()
                if isinstance(event, Exception):
                    raise event
                unfinished -= event.finish_reason is not None
                yield index, event

    def step(self) -> bool:
        """Does a step, or with several replicas waits for the first to end one. False if all are idle."""
        if len(self.replicas) == 1:
            return self.replicas[0].step()
        with self._steps_lock:
            for replica in self.replicas:
                if replica not in self._steps and replica.has_work:
                    self._steps[replica] = self._pool.submit(replica.step)
            done = wait(self._steps.values(), return_when=FIRST_COMPLETED).done
            self._steps = {replica: step for replica, step in self._steps.items() if step not in done}
        for step in done:
            step.result()
        return bool(done)

    def warm_up(self, everything: bool = True) -> None:
        """Compiles every program that a request can need, or leaves the rarer ones for the threads' lulls."""
        usual = max(replica.plan_warm_ups() for replica in self.replicas)
        count = len(self.replicas[0].warm_ups) if everything else usual
        first, *others = self.replicas
        with progress.task("Compiling", count) as advance:
            for _ in range(count):
                beside = self._pool.map(ReplicaEngine.warm_up_next, others)
                first.warm_up_next()
                list(beside)
                advance(1)

    def watch(self, watchdog: Watchdog) -> None:
        """Gives every step and warm-up the watchdog's deadline. After a failure, requests get its error."""
        for replica in self.replicas:
            replica.watchdog = watchdog
            watchdog.on_failure(replica.batch.abandon)

    def start(self) -> None:
        """Gives each replica a thread that steps it."""
        self._threads = [ReplicaThread(replica) for replica in self.replicas]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Ends the threads, and with them the requests in hand."""
        for thread in self._threads:
            thread.stop()
        self._threads = []
        wait(self._steps.values())
        for replica in self.replicas:
            replica.batch.abandon(JaxqError("the model was closed before the request had finished"))

    def _build(self, meshes: Sequence[Mesh | None], executor_for: ExecutorFor) -> None:
        def build(mesh: Mesh | None) -> ReplicaEngine:
            def on_mesh(runner: Runner) -> Executor:
                return executor_for(runner.on(mesh))

            return ReplicaEngine(on_mesh(self.runner), self._drafter and self._drafter.placed(on_mesh))

        self.replicas = list(map(build, meshes))
        self._pool = ThreadPoolExecutor(len(meshes), "jaxq-replica")  # It starts threads only when used.

    def _follow_module(self) -> None:
        """As a loop in `run`, it would leave a replica in a paused generator, which outlives `close`."""
        for replica in self.replicas:
            replica.follow_module()

    def _release(self) -> None:
        self.stop()
        self._pool.shutdown()
        # These caches only let models share programs. Each open model holds those that it uses.
        binding.jitted.cache_clear()
        stored_programs.forget_loaded()
