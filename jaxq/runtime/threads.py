"""The threads that a process computes with."""

import os

from jaxq.errors import JaxqError
from jaxq.kernels.backends import native
from jaxq.kernels.backends.native import threads

# XLA sizes its pools by the first of these that is set when JAX starts, or else by the logical processors.
_POOL_VARIABLES = ("PJRT_NPROC", "NPROC")


def checked_thread_count() -> int:
    try:
        return threads.thread_count()
    except ValueError as error:
        raise JaxqError(str(error)) from None


def use_threads(count: int | None) -> None:
    """Sizes XLA's pools as well as the kernels' team. It is for commands, before JAX first computes."""
    if count is not None:
        os.environ[threads.VARIABLE] = str(count)
        native.apply_thread_count()
    if os.environ.get(threads.VARIABLE) or not any(map(os.environ.get, _POOL_VARIABLES)):
        os.environ[_POOL_VARIABLES[0]] = str(checked_thread_count())
