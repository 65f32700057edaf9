import contextlib

import jax


@contextlib.contextmanager
def compiled_quickly():
    """For programs that take far longer to compile than to run, as interpreted kernels do."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
