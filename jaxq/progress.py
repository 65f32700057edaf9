"""Progress on standard error. Commands turn it on; as a library jaxq is quiet."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 15

_console: ContextVar[Console | None] = ContextVar("console", default=None)


@contextmanager
def showing_progress() -> Iterator[None]:
    token = _console.set(Console(stderr=True, markup=False, highlight=False))
    try:
        yield
    finally:
        _console.reset(token)


def say(line: str) -> None:
    if console := _console.get():
        console.print(line, soft_wrap=True)


@contextmanager
def task(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with each amount of work done. A log gets lines in place of the bar."""
    console = _console.get()
    if console is None:
        yield lambda amount: None
        return
    if not console.is_terminal:
        yield _log_lines(console, description, total)
        return
    with Progress(*Progress.get_default_columns(), TimeElapsedColumn(), console=console) as bars:
        bar = bars.add_task(escape(description), total=total)
        yield lambda amount: bars.advance(bar, amount)


def _log_lines(console: Console, description: str, total: float | None) -> Callable[[float], None]:
    console.print(f"{description} ...", soft_wrap=True)
    start = printed = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, printed
        done, now = done + amount, time.monotonic()
        if total and 0 < done < total and now - printed >= _SECONDS_BETWEEN_LINES:
            printed, left = now, timedelta(seconds=round((now - start) * (total - done) / done))
            console.print(f"{description}: {done / total:.0%}, about {left} left", soft_wrap=True)

    return advance
