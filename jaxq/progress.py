"""Progress on standard error. Commands turn it on; as a library jaxq is quiet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TimeElapsedColumn

_console: ContextVar[Console | None] = ContextVar("console", default=None)


@contextmanager
def showing_progress() -> Iterator[None]:
    token = _console.set(Console(stderr=True, markup=False, highlight=False))
    try:
        yield
    finally:
        _console.reset(token)


def is_shown() -> bool:
    return _console.get() is not None


@contextmanager
def task(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with each amount of work done. A log gets a line in place of the bar."""
    console = _console.get()
    if console is None or not console.is_terminal:
        if console:
            console.print(f"{description} ...", soft_wrap=True)
        yield lambda amount: None
        return
    with Progress(*Progress.get_default_columns(), TimeElapsedColumn(), console=console) as bars:
        bar = bars.add_task(escape(description), total=total)
        yield lambda amount: bars.advance(bar, amount)
