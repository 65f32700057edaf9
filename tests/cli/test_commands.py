"""The commands for language models, on tiny ones."""

import io
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq
from jaxq import sources
from jaxq.cli import main


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as status:
            main(list(map(str, arguments)))
        return status.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def tiny(one_bit_tiny):
    return one_bit_tiny / "model-Q1_0.gguf"


@pytest.mark.heavy
def test_generate_prints_the_text_alone(run, tiny):
    status, out, progress = run("generate", tiny, "The ferry", "--max-tokens", 5, "--context", 128)
    assert (status, out) == (0, jaxq.load(tiny, context=128).generate("The ferry", 5) + "\n")
    assert "Loading" in progress


@pytest.mark.heavy
def test_chat_remembers_until_it_is_reset_and_survives_a_long_line(run, tiny, monkeypatch):
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("Hi\r\n\n" + "word " * 200 + "\nMore\n/reset\nHi\n/exit\nunread\n")
    )
    status, out, errors = run("chat", tiny, "--max-tokens", 4, "--temperature", 0, "--context", 128)
    model, hi = jaxq.load(tiny, context=128), {"role": "user", "content": "Hi"}
    first = model.generate([hi], 4)
    second = model.generate(
        [hi, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}], 4
    )
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")
    assert "/reset" in errors


@pytest.mark.heavy
def test_eval_scores_the_second_half_and_reads_text_as_windows_saves_it(run, tiny, one_bit_tiny, tmp_path):
    expected, data = load_file(one_bit_tiny / "expected.safetensors"), tmp_path / "my text.txt"
    data.write_text((one_bit_tiny / "expected.txt").read_text("utf-8"), "utf-8-sig", newline="\r\n")
    ids, logits = expected["ids"], expected["logits"].astype(float)
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    half, arguments = len(ids) // 2, ["eval", tiny, "--data", data, "--context", len(ids), "--json"]
    perplexity = np.exp(-logprobs[np.arange(half, len(ids) - 1), ids[half + 1 :]].mean())
    fast = jaxq.load(tiny, context=len(ids)).logits(ids).astype(float)
    kl = (np.exp(logprobs) * (logprobs - fast + np.logaddexp.reduce(fast, axis=1, keepdims=True))).sum(1)
    figures = json.loads(run(*arguments, "--against", tiny)[1])
    assert figures["reference_perplexity"] == pytest.approx(perplexity, rel=1e-4)
    assert figures["kl"] == pytest.approx(kl[half:-1].mean(), rel=0.02)


@pytest.mark.heavy
def test_convert_takes_the_format_from_the_name_and_never_overwrites_unasked(run, tiny, tmp_path):
    out = tmp_path / "Eight Bits.GGUF"
    assert run("convert", tiny, out, "--quantize", "q8_0")[0] == 0
    written = out.read_bytes()
    assert json.loads(run("inspect", out, "--json")[1])["format"] == "gguf"
    status, _, errors = run("convert", tiny, out)
    assert (status, out.read_bytes()) == (2, written) and "--overwrite" in errors
    assert run("convert", tiny, out, "--overwrite")[0] == 0 and out.stat().st_size < len(written) / 4


@pytest.mark.heavy
def test_bench_runs_a_random_model(run, monkeypatch):
    table = sources.named_config("bonsai-8b")
    table["config"] |= {
        "vocab_size": 300,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
    }
    monkeypatch.setattr(sources, "named_config", lambda name: table)
    status, out, _ = run(
        "bench", "random:bonsai-8b", "--prompt-tokens", 8, "--new-tokens", 3, "--repeats", 1, "--json"
    )
    assert (
        status == 0 and min(json.loads(out)[f"{phase}_tokens_per_s"] for phase in ("prefill", "decode")) > 0
    )
    assert jaxq.load("random:bonsai-8b", context=8).tokenizer.encode("aé") == list("aé".encode())


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate", "no such model", "a"], "no such model"),
        (["generate", "random:gpt", "a"], "bonsai-8b"),
        (["generate", "TINY"], "prompt"),
        (["generate", "TINY", "a", "--max-tokens", "many"], "--max-tokens"),
        (["generate", "TINY", "a", "--temperature", "-1"], "-1"),
        (["generate", "TINY", "a", "--quantize", "int9"], "int9"),
        (["generate", "TINY", "a", "--colour"], "--colour"),
        (["convert", "TINY", "out", "--format", "onnx"], "onnx"),
        (["eval", "TINY", "--data", "missing.txt"], "missing.txt"),
        (["eval", "TINY", "--data", "TINY"], "UTF-8"),
        (["serve", "a", "a"], "--name"),
        (["fly"], "fly"),
    ],
)
def test_a_mistake_exits_2_with_one_line(run, tiny, arguments, named):
    status, out, errors = run(*(tiny if argument == "TINY" else argument for argument in arguments))
    assert (status, out, len(errors.splitlines())) == (2, "", 1)
    assert named.lower() in errors.lower()
