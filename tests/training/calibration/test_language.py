"""Calibrating a tiny language model. Nearly all runs have one recipe and size, and so share compilations."""

import gc
import json
from types import SimpleNamespace

import gguf
import jax
import numpy as np
import pytest

import jaxq
from jaxq import JaxqError, formats
from jaxq.cli import main
from jaxq.runtime.options import LoadOptions
from jaxq.text import loading as text_loading
from jaxq.training import journal, scratch
from jaxq.training.calibration import blocks, offsets
from jaxq.training.calibration.language import distillation
from jaxq.training.calibration.language.curvature import measure_curvature
from jaxq.training.calibration.language.stored_decoder import StoredDecoder
from jaxq.training.calibration.run import open_original, run
from jaxq.training.decoder_parts import DecoderParts
from jaxq.training.devices import Devices
from jaxq.training.settings import CalibrationSettings
from jaxq.training.taps import with_values
from tests.training import tiny

pytestmark = pytest.mark.heavy

TEXT = [tiny.text(1500)]
UNSEEN = np.frombuffer(tiny.text(200, seed=1).encode()[:512], np.uint8).reshape(-1, 32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="module")
def model(folder):
    return jaxq.load(folder, dtype="float32")


@pytest.fixture(scope="module")
def out(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("a run") / "out"
    jaxq.calibrate(model, "int3", TEXT, out=path, format="MLX")
    return path


@pytest.fixture
def calibrate(model, tmp_path):
    def calibrate(data=TEXT, **changes):
        result = jaxq.calibrate(model, "int3", data, out=tmp_path / "out", format="mlx", **changes)
        return result.to_checkpoint(), report_of(tmp_path / "out")

    return calibrate


def report_of(path):
    return json.loads(path.with_name(f"{path.name}.report.json").read_bytes())


def tensors_of(checkpoint):
    return jax.tree.leaves({name: tensor.read() for name, tensor in checkpoint.tensors.items()})


def are_the_same(first, second):
    return all(map(np.array_equal, tensors_of(first), tensors_of(second)))


@jax.jit
def log_probabilities(module):
    return jax.nn.log_softmax(module(UNSEEN))


def divergence(original, model):
    expected, actual = (np.asarray(log_probabilities(one.module)) for one in (original, model))
    return (np.exp(expected) * (expected - actual)).sum(-1).mean()


def test_the_file_is_far_closer_to_the_original_than_rounding_is(folder, model, out):
    rounded, calibrated = jaxq.load(folder, "int3", "float32"), jaxq.load(out, dtype="float32")
    measured = {"rounded": divergence(model, rounded), "end_to_end": divergence(model, calibrated)}
    assert measured["end_to_end"] < 0.3 * measured["rounded"]
    scores = report_of(out)["scores"]
    assert {name: scores[name]["kl"] for name in measured} == pytest.approx(measured, rel=0.25)


def test_the_report_has_each_stage(out):
    report = report_of(out)
    original, rounded, by_blocks, last = report["scores"].values()
    assert original["kl"] == 0 < last["kl"] < by_blocks["kl"] < rounded["kl"]
    assert original["top_token_agreement"] == 1 > last["top_token_agreement"] > rounded["top_token_agreement"]
    assert (report["kept"], report["settings"]["steps"]) == ("end_to_end", 40)
    assert report["bytes"] == sum(leaf.nbytes for leaf in tensors_of(formats.open_checkpoint(out)))
    assert sorted(path.name for path in out.parent.iterdir()) == ["out", "out.report.json"]


def test_mlx_reads_the_same_values(out):
    mx = pytest.importorskip("mlx.core")
    arrays, tensors = mx.load(str(out / "model.safetensors")), formats.open_checkpoint(out).tensors
    packing = json.loads((out / "config.json").read_bytes())["quantization"]
    layers = [name.removesuffix(".scales") for name in arrays if name.endswith(".scales")]
    assert len(layers) == 15
    for layer in layers:
        floats = (arrays[f"{layer}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
        theirs = mx.dequantize(arrays[f"{layer}.weight"], *floats, **packing)
        np.testing.assert_array_equal(theirs, blocks.widened(tensors[f"{layer}.weight"].read()))


def test_a_run_that_is_stopped_twice_resumes_to_the_same_result(calibrate, out, tmp_path, monkeypatch):
    save, saved = journal.Journal._save, []

    def save_and_stop(self, name, tree):
        save(self, name, tree)
        saved.append(name)
        if name in ("block-0", "end-to-end-2"):
            monkeypatch.setattr(journal, "_SECONDS_BETWEEN_SAVES", 0 if name == "block-0" else 1e9)
            raise KeyboardInterrupt

    monkeypatch.setattr(journal.Journal, "_save", save_and_stop)
    monkeypatch.setattr(scratch, "_CPU_BYTES", 0)  # Nor may it matter that all goes through the scratch file.
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            calibrate()
    with pytest.raises(JaxqError, match=r"unfinished run with another seed \(0, now 1\)"):
        calibrate(seed=1)
    assert are_the_same(calibrate()[0], formats.open_checkpoint(out))
    assert saved == ["ends", "block-0", "block-1", "end-to-end-1", "end-to-end-2"]
    assert not (tmp_path / "out.unfinished").exists()


def test_a_source_resumes_too_unless_its_weights_differ(folder, tmp_path, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(journal.Journal, "once", stop)
    other = tiny.write_model(tmp_path / "other", intermediate_size=128)
    for source, error in [(folder, KeyboardInterrupt), (folder, KeyboardInterrupt), (other, JaxqError)]:
        with pytest.raises(error, match="another model" if source == other else None):
            jaxq.calibrate(source, "int3", out=tmp_path / "out")


def test_minutes_become_step_counts_that_repeat_the_run(calibrate, monkeypatch):
    monkeypatch.setattr(journal, "_seconds_for", lambda step: 6000)
    timed, report = calibrate(minutes=1000, seed=3)
    counts = {name: report["settings"][name] for name in ("steps", "samples")}
    assert counts == {"steps": 9, "samples": 64}
    assert are_the_same(timed, calibrate(**counts, seed=3, overwrite=True)[0])


def test_learning_that_goes_wrong_is_not_kept(calibrate, folder, monkeypatch):
    monkeypatch.setattr(offsets, "rate_at", lambda step, steps: 1e4)
    assert calibrate(steps=2)[1]["kept"] == "blocks"
    stored = blocks.stored
    monkeypatch.setattr(blocks, "stored", lambda *arguments: jax.tree.map(np.flip, stored(*arguments)))
    result, report = calibrate(steps=0, overwrite=True)
    assert report["kept"] == "rounded"
    assert are_the_same(result, jaxq.load(folder, "int3").to_checkpoint())


def test_with_no_data_the_model_writes_its_own(calibrate):
    scores = calibrate(None, samples=16, steps=0)[1]["scores"]
    assert scores["blocks"]["kl"] < 0.7 * scores["rounded"]["kl"]


@pytest.mark.slow
def test_two_devices_share_each_batch_and_agree_with_one(folder, out, tmp_path, monkeypatch):
    step, shares = distillation._step, set()

    def watched(*arguments):
        *_, hidden, _ = arguments
        shares.add(hidden.addressable_shards[0].data.shape)
        return step(*arguments)

    monkeypatch.setattr(distillation, "_step", watched)
    monkeypatch.setattr(scratch, "_CPU_BYTES", 0)
    model = jaxq.load(folder, dtype="float32", mesh="tensor=2")
    with pytest.raises(JaxqError, match="give a multiple of 2"):
        jaxq.calibrate(model, "int3", TEXT, batch=3)
    jaxq.calibrate(model, "int3", TEXT, out=tmp_path / "out")
    assert shares == {(1, 64, 64)}
    one, two = (report_of(path)["scores"] for path in (out, tmp_path / "out"))
    assert two["rounded"]["kl"] == pytest.approx(one["rounded"]["kl"], rel=1e-4)
    # Sums in another order can move a tie, and feedback then rounds the rest of its row another way.
    assert two["end_to_end"]["kl"] == pytest.approx(one["end_to_end"]["kl"], rel=0.1)


def test_the_command_writes_a_gguf_that_holds_what_was_judged(folder, model, tmp_path, capsys):
    (data := tmp_path / "my text.txt").write_text(TEXT[0], encoding="utf-8")
    flags = ["--quantize=q4_0", "--dtype=float32", "--context=32", "--samples=32", "--steps=0", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(["calibrate", str(folder), str(out := tmp_path / "out.gguf"), *flags, f"--data={data}"])
    printed, progress = capsys.readouterr()
    assert json.loads(printed) == report_of(out) and "Calibrating blocks" in progress
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(out).tensors} == {"Q4_0", "Q8_0", "F32"}
    scores = report_of(out)["scores"]
    measured = divergence(model, jaxq.load(out, dtype="float32"))
    assert measured == pytest.approx(scores["blocks"]["kl"], rel=0.25)
    assert measured < 0.5 * scores["rounded"]["kl"]


@pytest.mark.slow
def test_a_source_is_never_loaded_and_few_of_its_blocks_are_in_memory(tmp_path, monkeypatch):
    def peak(blocks):
        folder, sizes = tiny.write_model(tmp_path / str(blocks), num_hidden_layers=blocks), []

        def weighed(self, tree):
            sizes.append(sum(array.nbytes for array in jax.live_arrays()))
            return keep(self, tree)

        monkeypatch.setattr(scratch.Scratch, "keep", weighed)
        original = open_original(folder, LoadOptions(dtype="float32"))
        gc.collect()
        before = sum(array.nbytes for array in jax.live_arrays())
        gc.disable()  # The commands collect seldom, so no cycle may hold a block.
        try:
            run(original, "int3", TEXT, CalibrationSettings(samples=4, steps=1), None)
        finally:
            gc.enable()
        return max(sizes) - before

    keep = scratch.Scratch.keep
    monkeypatch.setattr(scratch, "_CPU_BYTES", 0)
    monkeypatch.setattr(scratch, "_FEWEST_BYTES", 1)
    monkeypatch.setattr(text_loading, "load", None)
    block_bytes = 4 * 6 * 64 * 64
    # Each further block costs one batch of its inputs, which is a third of its size here.
    assert peak(8) - peak(2) < 6 * 0.5 * block_bytes


@pytest.mark.slow
def test_rotated_layers_are_written_as_they_were_judged(model, tmp_path):
    jaxq.calibrate(model, "int3", TEXT, out=(out := tmp_path / "out"), rotate=True, steps=2)
    rotated, report = jaxq.load(out, dtype="float32"), report_of(out)
    matrices = [t.spec for t in rotated.checkpoint.tensors.values() if len(t.spec.shape) == 2]
    assert {spec.rotation.block for spec in matrices} == {64}
    assert divergence(model, rotated) == pytest.approx(report["scores"][report["kept"]]["kl"], rel=0.25)
    assert divergence(model, rotated) < 0.4 * report["scores"]["rounded"]["kl"]


def test_a_mean_of_bits_is_saved_as_a_recipe_and_beats_a_plain_split(folder, model, tmp_path):
    mixed = jaxq.calibrate(model, "3.5 Bit", TEXT, out=tmp_path / "mixed", steps=0)
    packed = [t.spec for t in mixed.to_checkpoint().tensors.values() if len(t.spec.shape) == 2]
    mean = np.average([spec.code.bits for spec in packed], weights=[np.prod(spec.shape) for spec in packed])
    assert 3.45 < mean <= 3.5
    again = jaxq.load(folder, tmp_path / "mixed.recipe.toml").to_checkpoint().tensors.values()
    assert [t.spec for t in again if len(t.spec.shape) == 2] == packed
    (split := tmp_path / "split.toml").write_text(
        'default = "int3"\n[layers]\n"*.1.*" = "int4"\n"*.0.mlp.*" = "int4"'
    )
    plain = jaxq.calibrate(model, split, TEXT, out=tmp_path / "plain", steps=0)
    assert report_of(tmp_path / "mixed")["bytes"] <= report_of(tmp_path / "plain")["bytes"]
    assert divergence(model, mixed) < divergence(model, plain)
    with pytest.raises(JaxqError, match="run `jaxq calibrate`"):
        jaxq.load(folder, "3.5bit")


def test_the_curvature_predicts_the_divergence_that_an_error_costs(model):
    parts, names = DecoderParts.of(model.module), ["mlp.down_proj", "mlp.up_proj", "self_attn.o_proj"]
    decoder = StoredDecoder(
        model.checkpoint.config, model.checkpoint.tensors, model.options, 64, Devices(None)
    )
    layers = [names, names, []]
    measured = dict(measure_curvature(decoder, layers, [UNSEEN] * 4, 0, True, scratch.Scratch(None)))[1]
    for name in names:
        weight, (fisher, hessian) = parts.values()[f"model.layers.1.{name}.weight"], measured[name]
        error = np.random.default_rng(0).normal(0, 0.005, weight.shape).astype(np.float32)
        changed = with_values(model.module, {f"model.layers.1.{name}.weight": weight + error})
        fisher = fisher if fisher.ndim == 2 else np.diag(fisher)
        predicted = np.vdot(fisher @ error, error @ hessian) / (4 * UNSEEN.size) ** 2 / 2
        assert divergence(model, SimpleNamespace(module=changed)) == pytest.approx(predicted, rel=0.3)


@pytest.mark.slow
def test_the_k_types_are_calibrated_and_written_as_they_were_judged(tmp_path):
    folder = tiny.write_model(tmp_path / "wide", hidden_size=256)
    model, out = jaxq.load(folder, dtype="float32"), tmp_path / "out.gguf"
    jaxq.calibrate(model, "q4_k_m", TEXT, out=out, context=32, samples=32, steps=4)
    assert {t.tensor_type.name for t in gguf.GGUFReader(out).tensors} == {
        "Q4_K",
        "Q6_K",
        "Q5_0",
        "Q8_0",
        "F32",
    }
    report = report_of(out)
    measured = divergence(model, jaxq.load(out, dtype="float32"))
    assert measured == pytest.approx(report["scores"][report["kept"]]["kl"], rel=0.25)
    assert measured < 0.5 * report["scores"]["rounded"]["kl"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": -1}, "steps is -1"),
        ({"steps": 1, "minutes": 1}, "give one"),
        ({"minutes": float("nan")}, "minutes is nan"),
        ({"epochs": 2}, "no setting 'epochs'"),
        ({"block_steps": 2}, "no setting 'block_steps'"),
        ({"height": 64}, "a language model has no use for it"),
        ({"rotate": True, "format": "mlx"}, "leave out rotate"),
        ({"rotate": "no"}, "give True or False"),
        ({"context": 65}, "holds 64"),
        ({"quantize": "int9"}, "unknown recipe"),
        ({"quantize": "9bit"}, "allow a mean from 2 to 8 bits"),
        ({"quantize": "3.5bit", "format": "gguf"}, "allow a mean from 4 to 8 bits"),
        ({"quantize": "fp8-attention"}, "is for FLUX.1"),
        ({"quantize": "fp8", "format": "gguf"}, "GGUF cannot hold"),
        ({"format": "onnx"}, "cannot write the format"),
        ({"format": "gguf", "out": None}, "give out too"),
        ({"data": ["too short"]}, "has 9 tokens, and calibration needs at least 512"),
        ({"model": 3}, "give what jaxq.load returns"),
    ],
)
def test_mistakes_are_refused_before_any_work(model, tmp_path, arguments, message):
    with pytest.raises(JaxqError, match=message):
        jaxq.calibrate(
            **{"model": model, "quantize": "int3", "data": TEXT, "out": tmp_path / "o"} | arguments
        )
    assert not list(tmp_path.iterdir())


def test_an_earlier_result_is_neither_replaced_nor_rounded_again(model, out):
    with pytest.raises(JaxqError, match="already exists"):
        jaxq.calibrate(model, "int3", TEXT, out=out, format="mlx")
    with pytest.raises(JaxqError, match="changes no layer"):
        jaxq.calibrate(jaxq.load(out), "int3", TEXT)


@pytest.mark.parametrize(
    ("data", "recipe"), [("o", "r"), ("o.report.json", "r"), ("d", "o"), ("d", "o.report.json")]
)
def test_neither_the_data_nor_the_recipe_is_replaced(model, tmp_path, data, recipe):
    files = {tmp_path / data: json.dumps({"text": TEXT[0]}), tmp_path / recipe: 'default = "int3"'}
    for file, text in files.items():
        file.write_text(text)
    with pytest.raises(JaxqError, match="would replace the input"):
        jaxq.calibrate(model, tmp_path / recipe, tmp_path / data, out=tmp_path / "o", overwrite=True, steps=0)
    assert {file: file.read_text() for file in tmp_path.iterdir()} == files
