"""What an output says of itself, and the names and formats that are refused before anything is written."""

import dataclasses
import json
import shutil

import gguf
import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt

import jaxq
from jaxq import JaxqError, JaxqWarning
from jaxq.formats import StoredTensor, open_checkpoint, write_checkpoint
from jaxq.formats.about import read_licence
from jaxq.formats.hf import safetensors
from jaxq.formats.model_card import History
from jaxq.formats.opening import open_text_model
from jaxq.formats.tensors.repack import with_shared_scale
from jaxq.formats.writing import format_for
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES
from tests.formats.samples import TINY
from tests.models.tiny import DECODERS

DATA = DECODERS.parent


@pytest.fixture
def published(tmp_path):
    """A model in the hub's cache, whose card was saved on Windows."""
    folder = shutil.copytree(DECODERS / "mistral", tmp_path / "models--owner--Tiny/snapshots/0123")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# Tiny", "utf-8-sig", newline="\r\n")
    (folder / "LICENSE").write_text("The terms.")
    return folder


def front_matter(card):
    return yaml.safe_load(card.read_text().split("---\n")[1])


def test_a_folder_has_its_card_and_licence_and_may_be_replaced_until_they_are_edited(published, tmp_path):
    out = tmp_path / "my model"
    for _ in range(2):
        jaxq.convert(published, out, "hf", "f16", overwrite=True)
    card = out / "README.md"
    assert front_matter(card) == {
        "license": "mit",
        "base_model": "owner/Tiny",
        "base_model_relation": "quantized",
        "tags": ["jaxq"],
    }
    size = (out / "model.safetensors").stat().st_size
    for words in ("`owner/Tiny`", "`f16`", f"{size / 1e6:.1f} MB", "None was measured"):
        assert words in card.read_text()
    assert str(tmp_path) not in card.read_text() + (out / "config.json").read_text()
    assert (out / "LICENSE").read_text() == "The terms."
    card.write_text(card.read_text().replace("Written", "Made"))
    with pytest.raises(JaxqError, match="not just a checkpoint"):
        jaxq.convert(published, out, "hf", overwrite=True)


def test_a_gguf_names_its_base_and_licence_and_keeps_an_edited_card(published, tmp_path):
    jaxq.convert(published, tmp_path / "hf", "hf")
    jaxq.convert(tmp_path / "hf", tmp_path / "out.gguf")
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    assert fields["general.license"].contents() == "mit"
    assert fields["general.base_model.0.repo_url"].contents() == "https://huggingface.co/owner/Tiny"
    card = tmp_path / "out.gguf.README.md"
    assert front_matter(card)["base_model"] == "owner/Tiny"
    card.write_text("mine")
    with pytest.warns(JaxqWarning, match="has been edited"):
        jaxq.convert(published, tmp_path / "out.gguf", overwrite=True)
    assert card.read_text() == "mine"


def test_a_measured_loss_follows_only_the_same_values(published, tmp_path):
    history = History(recipe="w4a16", scores={"calibrated": {"kl": 0.125}}, held_out="99 tokens")
    write_checkpoint(open_checkpoint(published), tmp_path / "first", "hf", history=history)
    jaxq.convert(tmp_path / "first", tmp_path / "same", "mlx")
    jaxq.convert(tmp_path / "first", tmp_path / "other", "hf", "f16")
    assert "| calibrated | 0.125 |" in (tmp_path / "same/README.md").read_text()
    assert "0.125" not in (tmp_path / "other/README.md").read_text()


def test_other_peoples_text_stays_text(published, tmp_path):
    text = 'a` | <b>x</b> [y](z)\n---\n# "Title": *w*'
    checkpoint = dataclasses.replace(open_checkpoint(published), about={"license": text})
    write_checkpoint(checkpoint, tmp_path / "out", "hf", history=History(adapters=["<i>`*one*"]))
    assert read_licence(tmp_path / "out") == {"license": text}
    html = MarkdownIt().enable("table").render((tmp_path / "out/README.md").read_text().split("\n---\n")[1])
    assert "&lt;b&gt;x&lt;/b&gt;" in html and html.count("<h1>") == 1
    assert not any(tag in html for tag in ("<b>", "<i>", "<a ", "<em>"))


@pytest.mark.parametrize(
    "card", [b"", b"\xff\xfe", b"---\n[\n---\n", b"---\n- a\n---\n", b"---\nlicense: {}\n---"]
)
def test_an_unreadable_card_names_no_licence(tmp_path, card):
    (tmp_path / "README.md").write_bytes(card)
    assert read_licence(tmp_path) == {}


def test_every_template_and_the_sampling_settings_are_written(tmp_path):
    source = open_checkpoint(TINY / "model-Q1_0.gguf")
    vocabulary = dataclasses.replace(
        source.vocabulary,
        chat_template="{{ 1 }}",
        named_chat_templates={"tool_use": "{{ 2 }}"},
        chat_needs_bos=False,
        sampling={"temperature": 0.5, "top_k": 3},
    )
    dense = open_checkpoint(DECODERS / "mistral")
    write_checkpoint(dataclasses.replace(dense, vocabulary=vocabulary), tmp_path / "out", "hf")
    assert (tmp_path / "out/chat_template.jinja").read_text() == "{{ 1 }}"
    assert (tmp_path / "out/additional_chat_templates/tool_use.jinja").read_text() == "{{ 2 }}"
    generation = json.loads((tmp_path / "out/generation_config.json").read_bytes())
    assert generation.items() >= {"temperature": 0.5, "top_k": 3, "do_sample": True}.items()


@pytest.mark.parametrize(
    ("source", "out", "arguments", "message"),
    [
        ("decoders/llama", "out.safetensors", {}, "give --format hf"),
        ("decoders/llama", "out.SafeTensors/", {"format": "hf"}, "ends in .safetensors, but hf is a folder"),
        ("decoders/llama", "out.gguf", {"format": "mlx"}, "ends in .gguf"),
        ("decoders/llama", "out.bin", {}, "ends in .bin, but orbax is a folder"),
        ("decoders/llama", "out", {"format": "safetensors"}, "give hf"),
        ("decoders/llama", "out", {"format": "hf", "quantize": "int4"}, "affine.*--quantize w4a16"),
        ("decoders/llama", "out.gguf", {"base": DECODERS / "llama"}, "whole model"),
        ("decoders/gemma4-moe-mlx", "out", {"format": "hf"}, "only in floats.*--quantize bf16"),
        ("quantized/gptq-v1-act-order", "out", {"format": "hf"}, "reordered.*--quantize w4a16"),
        ("embeddings/bert", "out.gguf", {}, "--format hf"),
        ("adapters/plain", "out", {}, "only to a .gguf"),
        ("adapters/plain", "out.gguf", {}, "cannot be opened.*--base"),
        ("adapters/plain", "out.gguf", {"base": DECODERS / "mistral", "quantize": "q8_0"}, "leave out"),
        (
            "adapters/tied",
            "out.gguf",
            {"base": DECODERS / "gemma3"},
            "update of model.embed_tokens.*--adapter",
        ),
    ],
)
def test_what_cannot_be_written_is_refused_and_leaves_nothing(tmp_path, source, out, arguments, message):
    with pytest.raises(JaxqError, match=message):
        jaxq.convert(DATA / source, f"{tmp_path}/{out}", **arguments)
    assert not list(tmp_path.iterdir())


def test_a_dot_in_a_folders_name_is_no_ending():
    assert (format_for("Qwen3-0.6B", "HF"), format_for("model.v2")) == ("hf", "orbax")


def test_experts_that_transformers_would_not_find_are_named(tmp_path):
    with pytest.warns(JaxqWarning, match="leave its own random.*--format hf"):
        jaxq.convert(DECODERS / "mixtral", tmp_path / "out", "mlx")
    assert "leave its own random" in (tmp_path / "out/README.md").read_text()


def test_an_adapter_in_gguf_has_the_converters_tensors(tmp_path):
    jaxq.convert(DATA / "adapters/plain", tmp_path / "out.gguf", base=DECODERS / "mistral")
    ours, theirs = (gguf.GGUFReader(file) for file in (tmp_path / "out.gguf", DATA / "adapters/plain.gguf"))
    for key in ("general.type", "general.architecture", "adapter.type", "adapter.lora.alpha"):
        assert ours.fields[key].contents() == theirs.fields[key].contents()
    np.testing.assert_equal(*({t.name: t.data for t in file.tensors} for file in (ours, theirs)))


def test_a_decoder_without_a_head_keeps_its_pooling_in_gguf(tmp_path):
    source = shutil.copytree(DATA / "embeddings/qwen3", tmp_path / "source")
    (source / "config_sentence_transformers.json").unlink()
    jaxq.convert(source, tmp_path / "out.gguf")
    assert gguf.GGUFReader(tmp_path / "out.gguf").fields["qwen3.pooling_type"].contents() == 3
    assert open_text_model(tmp_path / "out.gguf").pipeline.pooling == ("lasttoken",)


@pytest.mark.parametrize("seed", range(4))
def test_nvfp4_rows_share_a_scale_exactly_or_not_at_all(seed):
    rng, spec = np.random.default_rng(seed), WEIGHT_TYPES["nvfp4"].describe((4, 64))

    def weight(factor=1):
        scales = rng.integers(0x40, 0x7F, spec.scales.shape, np.uint8)
        upper = factor * 2.0 ** rng.integers(-14, -8, (4, 1))
        return dataclasses.replace(spec, scales=scales, super_scales=upper.astype(np.float32))

    weights = [weight(), weight()]
    shared = with_shared_scale(weights)
    assert len({scale for one in shared for scale in one.super_scales.ravel()}) == 1
    for before, after in zip(weights, shared, strict=True):
        np.testing.assert_array_equal(after.group_scales(), before.group_scales())
    assert with_shared_scale([weight(), weight(1.3)]) is None


@pytest.mark.slow
def test_layers_that_vllm_joins_have_one_nvfp4_scale(tmp_path):
    source, name = open_checkpoint(DECODERS / "mistral"), "model.layers.0.self_attn.k_proj.weight"
    keys = source.tensors[name]
    larger = StoredTensor(keys.spec, lambda: (keys.read() * 40).astype(keys.spec.dtype), keys.file)
    write_checkpoint(
        dataclasses.replace(source, tensors={**source.tensors, name: larger}), tmp_path / "in", "hf"
    )
    jaxq.convert(tmp_path / "in", tmp_path / "out", "hf", "nvfp4")
    stored = safetensors.open_files([tmp_path / "out/model.safetensors"])
    q, k, v, o = (stored[f"model.layers.0.self_attn.{x}_proj.weight_global_scale"].read() for x in "qkvo")
    assert q == k == v < o
