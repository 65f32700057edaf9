"""Calibrating the tiny image models."""

import json
from functools import partial

import jax
import numpy as np
import pytest

import jaxq
from jaxq import JaxqError
from jaxq.formats.hf.brevitas import read_quant_params
from jaxq.formats.tensors.views import in_float32
from jaxq.image.loading import open_pipeline
from jaxq.kernels.attention.static_fp8 import LARGEST_FNUZ, round_to_fnuz
from jaxq.training.calibration.blocks import forward
from jaxq.training.calibration.image import attention_scales
from jaxq.training.calibration.image.denoiser_parts import DenoiserParts, DenoiserPass, run_block
from jaxq.training.devices import Devices
from tests.image import canter_tiny
from tests.image.tiny_pipelines import FLUX, QWEN, distance

PROMPTS = [f"a {colour} {thing}" for colour in ("red", "pale") for thing in ("fox", "boat", "hill", "door")]
SIZE = {"height": 96, "width": 160}


def latent(model):
    return np.asarray(model.generate("an old mill", steps=2, seed=5, output="latent", **SIZE))


def report_of(path):
    return json.loads(path.with_name(f"{path.name}.report.json").read_bytes())


def test_the_search_finds_scales_that_clip_less_on_other_data():
    training, other = np.random.default_rng(0).standard_t(4, (2, 32, 4, 512)).astype(np.float32)

    def error(values, scales):
        return float(np.square(round_to_fnuz(values, scales[:, None]) - values).mean())

    gathered = np.abs(training).max(-1).mean(0) / np.float32(LARGEST_FNUZ)
    learned = attention_scales._search(partial(error, training), gathered, steps=32)
    assert error(other, learned) < 0.7 * error(other, gathered)


@pytest.mark.slow
def test_the_better_attention_scales_are_written_and_applied(tmp_path):
    """Gaussian activations hardly clip, so on one held-out prompt either set may win."""
    out = tmp_path / "quant_params.json"
    learned = jaxq.calibrate(
        FLUX.model, "fp8-attention", PROMPTS[:4], out=out, steps=8, sampling_steps=2, **SIZE
    )
    report = report_of(out)
    errors = {name: score["velocity_error"] for name, score in report["scores"].items()}
    assert 0 < errors[report["kept"]] < max(errors["learned"], errors["gathered"])
    assert 0 < distance(latent(learned), latent(FLUX.model)) < errors["gathered"]
    # Brevitas's own file has half of the limits that it gathered, on other prompts.
    ours, theirs = (read_quant_params(path).scales for path in (out, FLUX.folder / "quant_params.json"))
    ratios = np.array([np.divide(ours[name], theirs[name])[:3] / 2 for name in theirs])
    assert ratios.min() > 0.6 and ratios.max() < 2.5


@pytest.mark.heavy
def test_a_denoisers_calibration_runs_to_its_end(tmp_path):
    out = tmp_path / "out"
    jaxq.calibrate(QWEN.model, "int3", PROMPTS[:4], out=out, steps=1, sampling_steps=2, height=64, width=64)
    report = report_of(out)
    errors = {name: score["velocity_error"] for name, score in report["scores"].items()}
    assert report["kept"] == "blocks" and 0 < errors["blocks"] < errors["rounded"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*stay as stored")
def test_a_calibrated_denoiser_leaves_as_a_gguf(tmp_path):
    out, size = tmp_path / "out.gguf", {"height": 64, "width": 64}
    calibrated = jaxq.calibrate(QWEN.model, "q4_0", PROMPTS[:4], out=out, steps=1, sampling_steps=2, **size)
    written = open_pipeline(QWEN.folder, [("transformer", out)]).tensors_of("transformer")
    for name, tensor in calibrated.to_checkpoint().tensors_of("transformer").items():
        np.testing.assert_array_equal(in_float32(written[name]).read(), in_float32(tensor).read(), name)
    assert "velocity_error" in (tmp_path / "out.gguf.README.md").read_text()


@pytest.mark.slow
def test_a_denoisers_weights_beat_rounding_on_other_prompts(tmp_path):
    out = tmp_path / "out"
    jaxq.calibrate(QWEN.model, "int3", PROMPTS, out=out, steps=8, sampling_steps=2, **SIZE)
    rounded, calibrated = jaxq.load(QWEN.folder, "int3", "float32"), jaxq.load(out, dtype="float32")
    expected = latent(QWEN.model)
    assert distance(latent(calibrated), expected) < 0.8 * distance(latent(rounded), expected)
    assert report_of(out)["kept"] == "blocks"


@pytest.mark.slow
def test_canters_blocks_one_at_a_time_on_two_devices_give_its_velocity(tmp_path):
    model = canter_tiny.load(canter_tiny.light_folder(tmp_path), dtype="float32")
    pipeline, devices = model.pipeline, Devices.of(jax.sharding.Mesh(jax.devices()[:2], ("tensor",)))
    request = pipeline.request(["", ""], height=64, width=96, steps=2)
    noise = np.random.default_rng(0).standard_normal((2, *pipeline.latent_shape(64, 96)), np.float32)
    arguments = pipeline.denoiser_arguments(request, pipeline.encode(request), noise, 1)
    parts = DenoiserParts(model.to_checkpoint(), model.options, devices)
    passage = DenoiserPass(parts, arguments)
    for name in parts.names:
        assert len(passage.state.addressable_shards[0].data) == 1
        passage.advance(forward(run_block, parts.block(name), passage.state, passage.block_args))
    assert distance(passage.velocity, np.asarray(model.module.denoiser(*arguments))) < 1e-5


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": None}, "cannot make its own data"),
        ({"data": PROMPTS[:3]}, "give at least 4"),
        ({"samples": 2}, "samples is 2"),
        ({"context": 64}, "an image model has no use for it"),
        ({"height": 100}, "height 100 is not a multiple"),
        ({"format": "mlx"}, "use --format orbax"),
        ({"format": "hf"}, "diffusers' layout cannot hold"),
        ({"quantize": "fp8-unscaled", "format": "comfy"}, "calibrate to int8"),
        ({"quantize": "fp8-attention"}, "is for FLUX.1"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, arguments, message):
    with pytest.raises(JaxqError, match=message):
        jaxq.calibrate(QWEN.model, **{"quantize": "int4", "data": PROMPTS, "out": tmp_path / "o"} | arguments)
    assert not list(tmp_path.iterdir())
