"""The compilation cache is only ever a help."""

import os
import resource
import shutil
import signal
import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxq.cli.flags import load_flags
from jaxq.runtime.cache.compilation_cache import keep_compilations
from jaxq.runtime.distributed import cluster


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """jaxq's own folder, in place of the tests'."""
    names = ("jax_compilation_cache_dir", "jax_persistent_cache_enable_xla_caches")
    before = {name: getattr(jax.config, name) for name in names}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAXQ_CACHE_LIMIT", "1GB")
    for module, name in ((jax._src.compilation_cache, "get_file_cache"), (jax._src.compiler, "_cache_write")):
        monkeypatch.setattr(module, name, getattr(module, name))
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


@pytest.mark.parametrize("length", [0, 100])
def test_a_damaged_entry_is_replaced(cache, length):
    assert [start(), start()] == [False, True]
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:length])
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
    shutil.rmtree(cache.parent, ignore_errors=True)
    cache.parent.write_text("a file is in the way")
    assert [start(), start()] == [False, False]
    assert caplog.text.count("cannot be kept") == 1


def test_a_command_turns_it_on(cache):
    jax.config.update("jax_compilation_cache_dir", None)
    load_flags()(lambda options: None)(threads=None)
    assert [start(), start()] == [False, True]


def test_it_is_private_and_bounded(cache, monkeypatch):
    start()
    (entry,) = cache.iterdir()
    assert not any(path.stat().st_mode & 0o077 for path in (cache.parent, cache, entry))
    monkeypatch.setenv("JAXQ_CACHE_LIMIT", str(limit := int(2.5 * entry.stat().st_size)))
    for constant in range(5):
        jax.jit(lambda x, constant=constant: 3 * x + constant + 2)(np.int32(2))
    assert 0 < sum(path.stat().st_size for path in cache.iterdir()) <= limit


def test_every_host_of_a_pod_keeps_its_programs(cache, monkeypatch):
    monkeypatch.setattr(jax._src.distributed.global_state, "process_id", 1)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments, **options: None)
    monkeypatch.setattr(cluster, "from_each_host", lambda message: [])
    monkeypatch.setenv("XLA_FLAGS", "")
    names = ("jax_enable_preemption_service", "jax_traceback_in_locations_limit")
    before = {name: getattr(jax.config, name) for name in names}
    try:
        with cluster.Cluster().joined():
            assert [start(), start()] == [False, True]
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
    name, _, value = os.environ["XLA_FLAGS"].removeprefix("--").partition("=")
    assert (name, value) == ("xla_gpu_shard_autotuning", "false")
    jax.jit(lambda: 0).lower().compile({name: False})  # XLA refuses a name that it does not know.
