import dataclasses
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from etils import epath

from jaxq.errors import JaxqError
from jaxq.formats import StoredTensor, holds_pipeline, locate, open_checkpoint
from jaxq.formats.orbax import store as orbax_store
from jaxq.formats.orbax.store import Store, open_store, read_index, write_store
from jaxq.kernels.weights.packed import Code, PackedWeight
from jaxq.kernels.weights.rows import take_rows
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES
from jaxq.models.language.config import DecoderConfig
from jaxq.models.layers.rope import Yarn
from jaxq.runtime.random_weights import random_packed
from tests.formats.samples import assert_refused, dense, edit_json, flip, read_all
from tests.kernels.weights.weight_cases import random_weight, transformed
from tests.release.stored import of_version


def in_memory(value):
    return StoredTensor(
        jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), value), lambda: value, ""
    )


def test_version_1_opens():
    """This checkpoint is never written again."""
    checkpoint, values = (
        open_checkpoint(of_version(1) / "known-values"),
        read_all(of_version(1) / "known-values"),
    )
    assert checkpoint.config == DecoderConfig(
        model_type="llama",
        vocab_size=3,
        hidden_size=32,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=32,
        max_position_embeddings=64,
        rms_norm_eps=1e-5,
        rope_theta=1e4,
        rope_scaling=Yarn(4.0, 16),
        tie_word_embeddings=True,
    )
    assert checkpoint.about == {"name": "version 1"}
    assert dataclasses.astuple(checkpoint.vocabulary)[1:6] == ("{{ messages }}", 0, 1, (1, 2), None)
    assert len(values) == 11
    # Column j has the value or the code j % 2. Scales come to 0.5, and biases to 0.25.
    expected = {
        "q_proj": (-0.5, 0.5),
        "k_proj": (0.25, 0.75),
        "v_proj": (-4, -3.5),
        "down_proj": (0.25, 0.75),
    }
    for name, tensor in values.items():
        pair = expected.get(name.split(".")[-2], (0, 1))
        np.testing.assert_array_equal(dense(tensor), np.resize(pair, tensor.shape), err_msg=name)


def test_any_tensors_come_back_and_orbax_itself_restores_them(tmp_path, monkeypatch):
    import orbax.checkpoint as ocp

    monkeypatch.setattr(orbax_store, "_CHUNK_BYTES", 100)
    fp8 = PackedWeight(
        codes=np.arange(14, dtype=np.uint32).reshape(7, 2),
        scales=np.ones((7, 1), ml_dtypes.bfloat16),
        shape=(7, 7),
        code=Code("float8_e4m3fnuz", 8),
        group_size=7,
    )
    values = {
        "vae.conv.weight": np.arange(7 * 12, dtype=np.float32).reshape(7, 3, 2, 2).swapaxes(1, 3),
        "gain": np.array(1.5, ml_dtypes.bfloat16),
        "zeros": np.zeros(3, np.int64),
        "eight": np.ones(2, ml_dtypes.float8_e4m3fn),
        "fp8.weight": fp8,
    }
    tensors = {name: in_memory(value) for name, value in values.items()}
    path = tmp_path / "a {b} c"
    write_store(path, Store(kind="image", description={"a": (1, 2)}, texts={"t5": "é\r\n"}, tensors=tensors))
    store = open_store(path)
    assert (store.kind, store.description, store.texts) == ("image", {"a": [1, 2]}, {"t5": "é\r\n"})
    assert {name: t.spec for name, t in store.tensors.items()} == {
        name: t.spec for name, t in tensors.items()
    }
    assert jax.tree.all(jax.tree.map(np.array_equal, {n: t.read() for n, t in store.tensors.items()}, values))
    restored = ocp.PyTreeCheckpointer().restore(path)
    np.testing.assert_array_equal(restored["vae.conv.weight"]["values"], values["vae.conv.weight"])
    np.testing.assert_array_equal(restored["fp8.weight"]["codes"], fp8.codes)
    assert holds_pipeline(path)
    assert not holds_pipeline(of_version(1) / "known-values")
    assert_refused(path, "'image'")


def test_every_form_of_weight_comes_back(tmp_path):
    weights = {name: random_weight(name)[0] for name in WEIGHT_TYPES}
    weights["gptq4"] = transformed(*random_weight("gptq4"))[0]
    weights["int8"] = transformed(
        *random_weight("int8"), permuted=False, block=16, kind="regular", signed=False
    )[0]
    weights["q2_k"] = jax.device_get(random_packed(0, WEIGHT_TYPES["q2_k"].describe((19, 256))))
    tensors = {name: in_memory(weight) for name, weight in weights.items()}
    write_store(tmp_path / "new", Store(kind="image", description={}, texts={}, tensors=tensors))
    assert read_index(tmp_path / "new").size("version") == orbax_store.VERSION
    for name, tensor in open_store(tmp_path / "new").tensors.items():
        jax.tree.map(np.testing.assert_array_equal, tensor.read(), weights[name])
        jax.tree.map(
            np.testing.assert_array_equal, tensor.read_rows(3, 7), take_rows(weights[name], slice(3, 7))
        )


CHUNK = "model.layers.0.self_attn.q_proj.weight.codes/c/0/0"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: edit_json(path / "jaxq.json", version=99), ["jaxq.json", "version 99", "upgrade"]),
        (lambda path: edit_json(path / "jaxq.json", kind="other"), ["jaxq.json", "wrong hash"]),
        (lambda path: (path / "jaxq.json").unlink(), ["incomplete"]),
        (lambda path: flip(path / "texts/chat_template.jinja", 3), ["chat_template.jinja", "wrong hash"]),
        (lambda path: flip(path / CHUNK, 5), ["q_proj", "corrupt"]),
        (lambda path: (path / CHUNK).write_bytes(b""), ["q_proj", "truncated"]),
        (lambda path: (path / CHUNK).unlink(), ["q_proj"]),
        (lambda path: shutil.rmtree((path / CHUNK).parents[2]), ["q_proj", "missing"]),
        (lambda path: edit_json((path / CHUNK).parents[2] / "zarr.json", shape=[2**40, 1]), ["q_proj"]),
    ],
)
def test_damage_is_found(tmp_path, damage, words):
    path = shutil.copytree(of_version(1) / "known-values", tmp_path / "copy")
    damage(path)
    assert_refused(path, path, *words)


def test_names_stay_in_the_folder(tmp_path):
    with pytest.raises(JaxqError, match="leave"):
        write_store(tmp_path / "out", Store(kind="image", description={}, texts={"../a": ""}, tensors={}))
    assert not list(tmp_path.iterdir())


def test_bucket_addresses_are_not_mangled():
    path = locate("gs://bucket/models/a")
    assert isinstance(path, epath.Path)
    assert orbax_store._zarr(path / "b")["kvstore"] == {
        "driver": "gcs",
        "bucket": "bucket",
        "path": "models/a/b/",
    }
