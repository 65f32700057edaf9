"""The server's process: take the port, load the models, answer, and drain on a signal."""

import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import uvicorn

from jaxq.errors import JaxqError
from jaxq.image.model import ImageModel
from jaxq.serve.app import Catalogue, create_app
from jaxq.serve.guards import Access, is_loopback
from jaxq.serve.images import run_here
from jaxq.serve.metrics import Metrics
from jaxq.serve.pod.leader import Leader, Models
from jaxq.serve.worker import Worker
from jaxq.text.model import LanguageModel


@dataclass(frozen=True, kw_only=True)
class Settings:
    access: Access
    port: int
    max_queue: int
    drain_seconds: int
    warm_up: bool


def run(settings: Settings, load: Callable[[], Models], leader: Leader | None = None) -> None:
    """Serves what `load` gives, until SIGTERM or Ctrl-C. While it loads, `/health` answers 503."""
    listener = _listen(settings.access.host, settings.port)
    catalogue, metrics = Catalogue(), Metrics()
    metrics.count_compilations()
    app = create_app(catalogue, metrics, settings.access, leader.run_image if leader else run_here)
    config = uvicorn.Config(
        app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=settings.drain_seconds
    )
    server = uvicorn.Server(config)
    # HTTP gets a thread of its own, so that this one can load, fail and be interrupted as any command does.
    http = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    http.start()
    try:
        loaded = load()
        if leader:
            leader.lead(loaded, stop_serving=partial(setattr, server, "should_exit", True))
        models = _prepared(loaded, settings, metrics)
        signalled = _stop_on_signals(server)
        catalogue.models = models
        _announce(listener, models, settings.access)
        http.join()
    finally:
        server.should_exit = True
        http.join()
        for model in catalogue.models.values():
            if isinstance(model, Worker):
                model.close()
    if leader:
        leader.dismiss()
        if not signalled.is_set():
            sys.exit(f"jaxq: process {leader.leaver} was told to stop, so the pod has stopped")


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise JaxqError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --port or --host"
        ) from None
    # Connections inherit it. Without it a token can wait 40 ms for the acknowledgement of the last.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _prepared(models: Models, settings: Settings, metrics: Metrics) -> dict[str, Worker | ImageModel]:
    prepared: dict[str, Worker | ImageModel] = {}
    for name, model in models.items():
        if isinstance(model, LanguageModel) and settings.warm_up:
            model.engine.warm_up()
        prepared[name] = (
            Worker(name, model, settings.max_queue, metrics) if isinstance(model, LanguageModel) else model
        )
    return prepared


def _stop_on_signals(server: uvicorn.Server) -> threading.Event:
    signalled = threading.Event()

    def stop(number: int, frame: object) -> None:
        """The first signal lets running requests finish. The second does not wait."""
        server.force_exit, server.should_exit = signalled.is_set(), True
        signalled.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    return signalled


def _announce(listener: socket.socket, models: Mapping[str, Worker | ImageModel], access: Access) -> None:
    host, port = listener.getsockname()[:2]
    if not is_loopback(host) and access.api_key is None:
        print("jaxq: warning: other machines can reach this server, and it has no --api-key", file=sys.stderr)
    for name, model in models.items():
        print(
            f"{name}: " + (f"context {model.engine.context}" if isinstance(model, Worker) else "images"),
            file=sys.stderr,
        )
    print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr, flush=True)
