"""The compilation cache is only ever a help."""

import resource
import signal
import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxq.runtime.compilation_cache import keep_compilations


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """jaxq's own folder, in place of the tests'."""
    names = ("jax_compilation_cache_dir", "jax_persistent_cache_enable_xla_caches")
    before = {name: getattr(jax.config, name) for name in names}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", None)
    keep_compilations()
    with warnings.catch_warnings(action="error"):
        yield tmp_path / "jaxq" / "xla"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def start():
    """Runs a function that this process has not compiled, and says whether its program came from the disk."""
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        assert np.asarray(jax.jit(lambda x: 3 * x + 1)(np.int32(2))) == 7
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_entry_is_replaced(cache, kept):
    assert [start(), start()] == [False, True]
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    assert [start(), start()] == [False, True]


def test_a_full_disk_leaves_nothing_behind(cache):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        hits = [start(), start()]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert hits == [False, False] and not list(cache.iterdir())
    assert [start(), start()] == [False, True]


def test_a_folder_that_cannot_be_made(cache, caplog):
    cache.parent.write_text("a file is in the way")
    assert [start(), start()] == [False, False]
    assert caplog.text.count("cannot be kept") == 1
