"""Stored weights and programs make a start quicker, and never change its result."""

import json
import os
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import jaxq
from jaxq.cli import main
from jaxq.engine import programs
from jaxq.models.layers import RMSNorm
from jaxq.runtime import disk_cache, stored_programs, stored_weights, weights
from tests.calibration import tiny
from tests.kernels.quick import compiled_quickly

IDS = list(b"the river rose")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    monkeypatch.setenv("JAXQ_CACHE_LIMIT", "1GB")
    monkeypatch.setattr(disk_cache, "place_of", lambda kind: disk_cache.folder() / kind)
    monkeypatch.setattr(stored_weights, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(stored_programs, "_loaded", {})
    with compiled_quickly():
        yield disk_cache.folder()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny") / "model")


def launch(folder, quantize="q4_0"):
    """As a new process would."""
    stored_programs._loaded.clear()
    model = jaxq.load(folder, quantize)
    return model.logits(IDS).tobytes(), model.generate(IDS, max_tokens=4)


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *arguments, **options: pytest.fail(f"{name} was called"))


@pytest.mark.heavy
def test_a_second_launch_traces_nothing_and_reads_no_tensor(folder, monkeypatch):
    with monkeypatch.context() as without:
        without.setenv("JAXQ_CACHE_LIMIT", "0")
        expected = launch(folder)
        assert not disk_cache.entries("programs") and not disk_cache.entries("weights")
    assert launch(folder) == expected
    forbid(monkeypatch, weights, "place")
    forbid(monkeypatch, stored_programs, "_compile_and_keep")
    assert launch(folder) == expected


@pytest.mark.heavy
def test_damaged_swapped_and_unwritable_entries_cost_only_time(folder, cache, caplog):
    expected = launch(folder)
    [weight_file], (first, second, third, *_) = (
        disk_cache.entries("weights"),
        list(disk_cache.entries("programs")),
    )
    whole = weight_file.read_bytes()
    weight_file.unlink()
    weight_file.write_bytes(whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:])
    first.write_bytes(second.read_bytes())
    second.write_bytes(b"")
    third.write_bytes(third.read_bytes()[:-100])
    assert launch(folder) == expected
    assert weight_file.read_bytes() == whole
    shutil.rmtree(cache)
    cache.write_text("in the way")
    assert launch(folder) == expected
    assert "starts will be slower" in caplog.text


@pytest.mark.heavy
def test_a_changed_file_or_recipe_is_not_served_from_the_cache(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    before, file = launch(copy), copy / "model.safetensors"
    contents, status = file.read_bytes(), file.stat()
    file.write_bytes(contents[:-64] + contents[-128:-64])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert launch(copy) != before
    fresh = jaxq.load(copy, "q8_0").module.model.layers[0].mlp.up_proj.weight
    assert fresh.code.bits == 8 and len(disk_cache.entries("weights")) == 3


@pytest.mark.heavy
def test_a_model_with_the_users_own_code_or_values_runs_as_it_now_is(folder):
    class Doubled(RMSNorm):
        def __call__(self, x):
            return 2 * super().__call__(x)

    launch(folder)
    model = jaxq.load(folder, "q4_0")
    plain, norm = model.logits(IDS), model.module.model.norm
    nnx.update(norm, jax.tree.map(lambda gain: 4 * gain, nnx.state(norm)))
    np.testing.assert_allclose(model.logits(IDS), 4 * plain, rtol=1e-5)
    model.module.model.norm = Doubled(64, norm.epsilon)
    model.module.model.norm.weight = nnx.Param(norm.weight[...] + 0)
    np.testing.assert_allclose(model.logits(IDS), 8 * plain, rtol=1e-5)
    assert disk_cache.key_of(programs.head) and not disk_cache.key_of(launch)


@pytest.mark.parametrize("seed", range(5))
def test_pieces_of_any_sizes_come_back_end_to_end(seed):
    generator = np.random.default_rng(seed)
    pieces = [generator.bytes(size) for size in generator.choice([0, 1, 2**20, 2**21, 5_000_001], 6)]
    assert disk_cache.write("weights", "key", pieces)
    assert disk_cache.read("weights", "key").tobytes() == b"".join(pieces)


def test_the_entries_used_longest_ago_make_room(cache, monkeypatch):
    monkeypatch.setenv("JAXQ_CACHE_LIMIT", "350")
    for age, key in enumerate("abc"):
        disk_cache.write("weights", key, [key.encode() * 100])
        os.utime(cache / "weights" / key, (age, age))
    assert disk_cache.read("weights", "a") == b"a" * 100
    disk_cache.write("programs", "d", [b"d" * 50, b"d" * 50])
    disk_cache.write("programs", "too large", [bytes(400)])
    assert sorted(path.name for path in cache.glob("*/*")) == ["a", "c", "d"]


def test_the_command_shows_and_clears_it(cache, capsys, monkeypatch):
    def shown(*flags):
        with pytest.raises(SystemExit, match="0"):
            main(["cache", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    disk_cache.write("weights", "a", [bytes(96)])
    (mine := cache / "notes.txt").write_text("mine")
    assert shown()["weights"] == {"entries": 1, "bytes": 100} and shown()["limit_bytes"] == 10**9
    assert shown("--clear")["weights"] == {"entries": 0, "bytes": 0} and mine.exists()
    monkeypatch.setenv("JAXQ_CACHE_LIMIT", "lots")
    with pytest.raises(SystemExit, match="2"):
        main(["cache"])
    assert "JAXQ_CACHE_LIMIT is 'lots'" in capsys.readouterr().err
