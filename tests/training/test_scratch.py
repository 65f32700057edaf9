"""Arrays that wait in a scratch file, and in a journal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq import JaxqError
from jaxq.training import journal, scratch

WORDS = 2**11


@pytest.fixture
def small(tmp_path, monkeypatch):
    """Its memory holds one of the tests' arrays."""
    monkeypatch.setattr(scratch, "_CPU_BYTES", 4 * WORDS)
    return scratch.Scratch(tmp_path)


def test_trees_come_back_as_they_were_while_others_come_and_go(small, tmp_path):
    rng, alive = np.random.default_rng(0), {}
    for _ in range(200):
        values = rng.normal(size=(2, WORDS // rng.choice([1, 2]))).astype(np.float32)
        tree = {"device": jnp.asarray(values[0]), "host": values.T.astype(jnp.bfloat16), "count": 3}
        alive[rng.integers(5)] = tree, small.keep(tree)
        for original, kept in alive.values():
            back = kept()
            assert jax.tree.map(type, back) == jax.tree.map(type, original)
            assert back["host"].dtype == jnp.bfloat16
            assert jax.tree.all(jax.tree.map(np.array_equal, back, original))
    assert 0 < small._end <= 6 * 2 * 6 * WORDS  # Six trees at most, of each of two sizes.
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_is_named(small, tmp_path):
    tmp_path.rmdir()
    with pytest.raises(JaxqError, match=f"{tmp_path.name} cannot take"):
        small.keep(np.zeros(4 * WORDS))


def test_a_journal_restores_scratch_trees_and_notices_damage(small, tmp_path):
    def state(value):
        return [small.keep({"a": np.full(4 * WORDS, value, jnp.bfloat16)}), np.float32(value)]

    def once(value):
        return journal.Journal(tmp_path / "run", {}, None).once("state", state(0), lambda: state(value))

    once(7)
    kept, scalar = once(8)
    assert scalar == 7 and kept()["a"].dtype == jnp.bfloat16 and (kept()["a"] == 7).all()
    data = bytearray((file := tmp_path / "run" / "saved-state").read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(JaxqError, match="saved-state is damaged"):
        once(8)
