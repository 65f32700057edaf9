"""Warnings about one request. A server collects them for its reply, which `warnings` cannot do by thread."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from jaxq.errors import JaxqWarning

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def warn(message: str) -> None:
    if (collected := _collected.get()) is None:
        warnings.warn(message, JaxqWarning, stacklevel=2)
    elif message not in collected:
        collected.append(message)


@contextmanager
def collecting(messages: list[str]) -> Iterator[None]:
    token = _collected.set(messages)
    try:
        yield
    finally:
        _collected.reset(token)
