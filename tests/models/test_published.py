"""The ways in which published checkpoints differ from what today's transformers and llama.cpp write."""

import json

import gguf
import numpy as np
import pytest

import jaxq
from jaxq import formats
from jaxq.models.layers.rope import Divided
from tests.formats.samples import assert_refused, assert_same_values, write_gguf
from tests.models import tiny
from tests.models.tiny import DECODERS

ONES = np.ones(4, np.float32)


def stored_gguf(name):
    """A tiny GGUF's keys and tensors."""
    reader = gguf.GGUFReader(DECODERS / f"{name}.gguf")
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return keys, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def rewritten_gguf(name, path, keys, rename=str, extra=(), architecture=None, tokenizer=None, tensors=None):
    """A tiny GGUF with these keys changed or removed, its tensors renamed, and `extra` ones added."""
    stored, own_tensors = stored_gguf(name)
    usual = stored.pop("general.architecture")
    architecture = architecture or usual
    stored = {key.replace(f"{usual}.", f"{architecture}."): value for key, value in stored.items()}
    stored |= {f"{architecture}.{key}": value for key, value in keys.items()}
    stored |= {f"tokenizer.ggml.{key}": value for key, value in (tokenizer or {}).items()}
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in stored.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor_name, values in ((tensors or own_tensors) | dict.fromkeys(extra, ONES)).items():
        writer.add_tensor(rename(tensor_name), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def config_of(path):
    return formats.open_checkpoint(path).config


def assert_same_model(path, name):
    assert config_of(path) == config_of(DECODERS / name)
    assert_same_values(path, DECODERS / name)


def tokens_for(name, *past_the_embedding):
    """A vocabulary that begins with a, b and ab."""
    rows = config_of(DECODERS / name).vocab_size
    tokens = ["a", "b", "ab", *(f"t{id}" for id in range(3, rows)), *past_the_embedding]
    return {"tokens": tokens, "token_type": [1] * rows + [3] * len(past_the_embedding), "merges": ["a b"]}


def test_ollamas_dialect_of_the_hybrid_opens(tmp_path):
    keys = {
        "attention.head_count_kv": [0, 2],
        "rope.dimension_sections": [2, 1, 1],
        "rope.mrope_interleaved": True,
        "ssm.v_head_reordered": True,
        "vision.block_count": 1,
        "image_token_id": 7,
    }
    extra = ["v.blk.0.attn_q.weight", "mtp.fc.weight"]
    path = rewritten_gguf("qwen3.5", tmp_path / "m.gguf", keys, lambda n: n.replace("dt.bias", "dt"), extra)
    with pytest.warns(jaxq.JaxqWarning, match="a vision tower and a multi-token head"):
        assert_same_values(path, DECODERS / "qwen3.5.gguf")


def test_ollamas_gemma3_gets_the_settings_that_it_leaves_out(tmp_path):
    absent = ("attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.freq_base_swa")
    keys = dict.fromkeys((*absent, "rope.scaling.type", "rope.scaling.factor"))
    large = config_of(rewritten_gguf("gemma3", tmp_path / "4b.gguf", keys | {"vision.block_count": 27}))
    assert (large.rms_norm_eps, large.rope_theta, large.rope_local_base_freq) == (1e-6, 1e6, 1e4)
    assert large.rope_scaling == Divided((8.0,) * (large.head_dim // 2))
    bases = {"rope.global.freq_base": 5e5, "rope.local.freq_base": 5e3, "final_logit_softcapping": 0.0}
    small = config_of(rewritten_gguf("gemma3", tmp_path / "1b.gguf", keys | bases))
    assert (small.rope_theta, small.rope_local_base_freq, small.rope_scaling) == (5e5, 5e3, None)
    assert small.final_logit_softcapping is None


@pytest.mark.parametrize(
    ("keys", "cap"),
    [
        ({"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}, None),
        ({"vision.block_count": 27}, None),
        ({"rope.local.freq_base": 1e4}, 30),
        ({}, 30),
    ],
)
def test_only_ollamas_stale_cap_is_left_aside(tmp_path, keys, cap):
    path = rewritten_gguf("gemma3", tmp_path / "m.gguf", keys | {"final_logit_softcapping": 30.0})
    assert config_of(path).final_logit_softcapping == cap


def test_only_markers_may_lack_a_row_of_the_embedding(tmp_path):
    tokenizer = tokens_for("gemma3", "<image_soft_token>") | {"model": "llama"}
    assert_same_model(rewritten_gguf("gemma3", tmp_path / "m.gguf", {}, tokenizer=tokenizer), "gemma3.gguf")
    tokenizer["token_type"][-1] = 1
    assert_refused(rewritten_gguf("gemma3", tmp_path / "n.gguf", {}, tokenizer=tokenizer), "token_embd")


def test_ollamas_gemma4_opens_with_its_own_tokenizer_and_stop_tokens(tmp_path):
    def rename(name):
        return name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")

    usual = tokens_for("gemma4-moe") | {"model": "gemma4", "bos_token_id": 4, "eos_token_id": 5}
    ollamas = usual | {"model": "llama", "pre": "gemma4", "eos_token_ids": [5, 9]}
    path = rewritten_gguf("gemma4-moe", tmp_path / "m.gguf", {}, rename, tokenizer=ollamas)
    assert_same_model(path, "gemma4-moe.gguf")
    expected = formats.open_checkpoint(rewritten_gguf("gemma4-moe", tmp_path / "n.gguf", {}, tokenizer=usual))
    vocabulary = formats.open_checkpoint(path).vocabulary
    assert vocabulary.tokenizer_json == expected.vocabulary.tokenizer_json
    assert vocabulary.stop_token_ids == (5, 9)


def test_ollamas_gpt_oss_opens_with_yarn_and_its_pre_tokenizer(tmp_path):
    def rename(name):
        name = name.replace("attn_output", "attn_out").replace("attn_sinks.weight", "attn_sinks")
        return name.replace("post_attention_norm", "ffn_norm")

    keys = {"rope.scaling.type": None, "expert_feed_forward_length": None}
    usual = tokens_for("gpt-oss") | {"model": "gpt2", "pre": "gpt-4o"}
    ollamas = {"architecture": "gptoss", "tokenizer": usual | {"pre": "default"}}
    path = rewritten_gguf("gpt-oss", tmp_path / "m.gguf", keys, rename, **ollamas)
    assert_same_model(path, "gpt-oss.gguf")
    expected = formats.open_checkpoint(rewritten_gguf("gpt-oss", tmp_path / "n.gguf", {}, tokenizer=usual))
    assert formats.open_checkpoint(path).vocabulary == expected.vocabulary


def test_mistral_small_opens_under_its_newer_architecture(tmp_path):
    path = rewritten_gguf("mistral", tmp_path / "m.gguf", {}, architecture="mistral3")
    assert config_of(path).model_type == "mistral"
    assert_same_values(path, DECODERS / "mistral.gguf")


def test_ollamas_ministral_3_opens_with_its_own_keys(tmp_path):
    usual = ("attention.temperature_scale", "rope.scaling.yarn_log_multiplier")
    ollamas = {"rope.scaling_beta": 0.1, "rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
    keys = dict.fromkeys(usual) | ollamas | {"rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0}
    assert_same_model(rewritten_gguf("ministral3", tmp_path / "m.gguf", keys), "ministral3")


def test_an_early_mixtral_with_a_tensor_for_each_expert_opens(tmp_path):
    tensors = {}
    for name, values in stored_gguf("mixtral")[1].items():
        if "_exps" in name:
            tensors |= {name.replace("_exps", f".{number}"): own for number, own in enumerate(values)}
        else:
            tensors[name] = values
    assert_same_model(rewritten_gguf("mixtral", tmp_path / "m.gguf", {}, tensors=tensors), "mixtral.gguf")


def test_a_zero_stands_for_an_absent_key(tmp_path):
    zeros = (
        "expert_gating_func",
        "expert_shared_feed_forward_length",
        "rope.scaling.original_context_length",
    )
    keys = dict.fromkeys(zeros, 0) | {"norm_top_k_prob": True, "rope.scaling.yarn_beta_fast": 32.0}
    assert config_of(rewritten_gguf("qwen3-moe", tmp_path / "m.gguf", keys)) == config_of(
        DECODERS / "qwen3-moe.gguf"
    )


def test_settings_beside_a_text_config_count(tmp_path):
    folder = tiny.copy_with("gemma3", tmp_path)
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "gemma3", "vocab_size": text.pop("vocab_size"), "tie_word_embeddings": True}
    text |= {"tie_word_embeddings": False, "rope_scaling": text.pop("rope_parameters"), "eos_token_id": 1}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))
    checkpoint = formats.open_checkpoint(folder)
    assert checkpoint.config == config_of(DECODERS / "gemma3")
    assert checkpoint.vocabulary.stop_token_ids == (1,)


def test_a_hybrid_is_written_under_the_names_that_mlx_lm_looks_up(tmp_path):
    formats.write_checkpoint(formats.open_checkpoint(DECODERS / "qwen3.5-moe-mlx"), tmp_path / "m", "mlx")
    config = json.loads((tmp_path / "m/config.json").read_text())
    assert (config["model_type"], config["text_config"]["model_type"]) == ("qwen3_5_moe", "qwen3_5_moe_text")
    assert config["quantization"]["language_model.model.layers.0.mlp.gate"]["bits"] == 8


@pytest.mark.heavy
def test_a_suppressed_token_is_never_generated_but_keeps_its_logit(tmp_path):
    # Phi-3's long models publish such a window, far past their context.
    folder = tiny.copy_with("mistral", tmp_path, sliding_window=262144)
    expected = tiny.expected("mistral")
    ids, logits = expected["ids"][:8], expected["logits"][:8]
    second, best = np.argsort(logits[-1])[-2:].tolist()
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [best]}))
    model = jaxq.load(folder, dtype="float32")
    assert model.generate(ids, max_tokens=1) == f"<{second}>"
    assert tiny.error(model.logits(ids), logits) < 1e-4


@pytest.mark.parametrize("format", ["gguf", "mlx"])
def test_suppressed_tokens_travel_with_the_model(tmp_path, format):
    folder = tiny.copy_with("mistral", tmp_path, sliding_window=None)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7, 3, 10**6]}))
    formats.write_checkpoint(formats.open_checkpoint(folder), tmp_path / "copy", format)
    assert formats.open_checkpoint(tmp_path / "copy").vocabulary.suppress_token_ids == (3, 7)


@pytest.mark.parametrize("format", ["orbax", "mlx", "gguf"])
def test_tags_and_base_models_survive_conversion(tmp_path, format):
    about = {"tags": ["a", "b"], "base_model.count": 1, "base_model.0.name": "Base"}
    path = write_gguf(tmp_path / "m.gguf", ["F32"], keys={f"general.{key}": about[key] for key in about})
    formats.write_checkpoint(formats.open_checkpoint(path), tmp_path / "between", format)
    formats.write_checkpoint(formats.open_checkpoint(tmp_path / "between"), tmp_path / "out.gguf", "gguf")
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    assert {key: fields[f"general.{key}"].contents() for key in about} == about
