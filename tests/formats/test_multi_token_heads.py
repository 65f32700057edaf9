"""A multi-token head is found wherever it is published, and survives conversion."""

import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxq import JaxqError, JaxqWarning, sources
from jaxq.formats import open_checkpoint
from jaxq.formats.hub.projectors import head_for
from jaxq.formats.mtp.opening import with_head
from jaxq.runtime.options import LoadOptions
from tests.formats.samples import assert_same_values, dense
from tests.models import tiny
from tests.models.tiny import DECODERS, HEADS

NAMES = ["qwen3.5", "qwen3.5-moe"]


def convert(source, out, format="gguf", quantize=None):
    sources.convert(source, out, format, LoadOptions.parse(quantize), overwrite=False)


def assert_same_head(got, want, tolerance=0.0):
    got, want = got.open_head(), want.open_head()
    assert got.keys() == want.keys()
    for name in want:
        assert tiny.error(dense(got[name].read()), np.float32(dense(want[name].read()))) <= tolerance, name


@pytest.mark.parametrize("name", NAMES)
def test_a_file_beside_the_model_holds_what_its_folder_does(tmp_path, name):
    whole = open_checkpoint(tiny.with_head(name, tmp_path))
    model = shutil.copy(DECODERS / f"{name}.gguf", tmp_path)
    assert open_checkpoint(model).open_head is None
    shutil.copy(HEADS / f"mtp-{name}.gguf", tmp_path)
    assert_same_head(open_checkpoint(model), whole)
    folder = tiny.copy_with(name, tmp_path / "apart")
    shutil.copy(HEADS / f"{name}.safetensors", folder / "model_mtp.safetensors")
    assert_same_head(open_checkpoint(folder), whole)


def test_a_head_in_the_last_block_of_a_gguf_or_in_any_named_source(tmp_path):
    folder, within = tiny.with_head("qwen3.5", tmp_path), HEADS / "qwen3.5.gguf"
    assert_same_values(within, DECODERS / "qwen3.5.gguf")
    assert_same_head(open_checkpoint(within), open_checkpoint(folder))
    for source in (folder, within, HEADS / "mtp-qwen3.5.gguf", HEADS / "qwen3.5.safetensors"):
        assert_same_head(
            with_head(open_checkpoint(DECODERS / "qwen3.5-mlx"), source), open_checkpoint(folder)
        )


def test_mlx_stores_the_whole_gain_of_a_heads_norms(tmp_path):
    folder, head = tiny.copy_with("qwen3.5-mlx", tmp_path), load_file(HEADS / "qwen3.5.safetensors")
    shifted = {f"language_model.{name}": np.float32(t) + (t.ndim == 1) for name, t in head.items()}
    save_file(load_file(folder / "model.safetensors") | shifted, folder / "model.safetensors")
    assert_same_head(open_checkpoint(folder), open_checkpoint(HEADS / "qwen3.5.gguf"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("format", ["gguf", "mlx", "hf", pytest.param("orbax", marks=pytest.mark.heavy)])
def test_converting_keeps_the_head(tmp_path, name, format):
    convert(folder := tiny.with_head(name, tmp_path), tmp_path / "out", format)
    assert_same_head(open_checkpoint(tmp_path / "out"), open_checkpoint(folder))
    if format == "mlx":
        assert json.loads((tmp_path / "out/config.json").read_text())["text_config"]["mtp_num_hidden_layers"]


def test_a_written_gguf_has_the_converters_keys_and_tensors(tmp_path):
    convert(tiny.with_head("qwen3.5", tmp_path), tmp_path / "out.gguf")
    ours, theirs = gguf.GGUFReader(tmp_path / "out.gguf"), gguf.GGUFReader(HEADS / "qwen3.5.gguf")
    for key in ("qwen35.block_count", "qwen35.nextn_predict_layers"):
        assert ours.fields[key].contents() == theirs.fields[key].contents()
    assert ours.fields["qwen35.attention.recurrent_layers"].contents() == [True, False, False]
    got, want = (
        {t.name: t.data.tobytes() for t in file.tensors if "blk.2." in t.name} for file in (ours, theirs)
    )
    assert got == want and len(want) == 15


@pytest.mark.slow
def test_a_recipe_rounds_the_head_too(tmp_path):
    convert(HEADS / "qwen3.5.gguf", tmp_path / "out.gguf", quantize="q8_0")
    rounded = open_checkpoint(tmp_path / "out.gguf")
    assert rounded.open_head()["mtp.fc.weight"].spec.code.bits == 8
    assert_same_head(rounded, open_checkpoint(HEADS / "qwen3.5.gguf"), tolerance=0.01)


def test_a_broken_head_is_named_when_it_would_be_lost(tmp_path):
    folder = tiny.copy_with("qwen3.5", tmp_path)
    save_file({"mtp.fc.weight": np.ones((32, 64), np.float32)}, folder / "mtp.safetensors")
    with pytest.warns(JaxqWarning, match=r"multi-token head of .* is left out: .*missing tensor 'mtp."):
        convert(folder, tmp_path / "out.gguf")
    assert open_checkpoint(tmp_path / "out.gguf").open_head is None


def test_what_is_no_head_of_this_model_is_refused():
    model = open_checkpoint(DECODERS / "qwen3.5")
    with pytest.raises(JaxqError, match=r"missing tensor 'mtp\.layers\.0\.mlp"):
        with_head(model, HEADS / "mtp-qwen3.5-moe.gguf")
    for source in ("qwen3.5.gguf", "qwen3.5-mlx"):
        with pytest.raises(JaxqError, match="has no multi-token head"):
            with_head(model, DECODERS / source)
    with pytest.raises(JaxqError, match="and later, not of mistral"):
        with_head(open_checkpoint(DECODERS / "mistral"), HEADS / "qwen3.5.safetensors")
    with pytest.raises(JaxqError, match="only a multi-token head: open the model's own file"):
        open_checkpoint(HEADS / "mtp-qwen3.5.gguf")


@pytest.mark.parametrize(
    ("model", "others", "head"),
    [
        ("a-Q4_K_M.gguf", ["mtp-a-BF16.gguf", "mtp-a-Q8_0.gguf", "mtp-b-Q8_0.gguf"], "mtp-a-Q8_0.gguf"),
        ("Q8_0/a-Q8_0-00001-of-00002.gguf", ["MTP/a-Q4_0.gguf", "mmproj-F16.gguf"], "MTP/a-Q4_0.gguf"),
        ("a.gguf", ["mtp-F16.gguf"], "mtp-F16.gguf"),
        ("a.gguf", ["b.gguf", "mtp-F16.gguf", "mtp-b.gguf", "a-MTP-Q8_0.gguf"], None),
        ("mtp-a.gguf", [], None),
        ("config.json", ["model.safetensors", "8bit/mtp.safetensors", "smtp.safetensors"], None),
    ],
)
def test_names_tell_which_head_goes_with_a_model(model, others, head):
    assert head_for(model, [model, *others]) == head
