"""Pipelines and denoisers for diffusers and ComfyUI: their names, their values, and what is refused."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

import jaxq
from jaxq import JaxqError
from jaxq.formats.tensors.views import in_float32, unpacked
from jaxq.image import loading
from jaxq.runtime.options import LoadOptions
from tests.image import seeded_files, single_stream_files
from tests.image.export import export_cases as cases
from tests.image.tiny_pipelines import EDIT, FLUX, QWEN, assert_within, change_json, distance
from tests.kernels.quick import compiled_quickly

ROOT = Path(__file__).parents[3]
SINGLE_STREAM = ("z-image", "qwen-image-2.1", "krea-2")
DTYPES = {"F32": np.float32, "F8_E4M3": ml_dtypes.float8_e4m3fn, "I8": np.int8, "U8": np.uint8}


def arrays_in(file):
    """safetensors' own NumPy reader knows no fp8."""
    entries = deserialize(file.read_bytes())
    return {name: np.frombuffer(e["data"], DTYPES[e["dtype"]]).reshape(e["shape"]) for name, e in entries}


def values(checkpoint):
    return {name: in_float32(tensor).read() for name, tensor in checkpoint.tensors.items()}


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, array in want.items():
        np.testing.assert_array_equal(got[name], array, name, strict=True)


@pytest.fixture
def z_image(tmp_path):
    return cases.source("z-image", tmp_path)[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*stay as stored")
@pytest.mark.parametrize("family", cases.LATENTS)
def test_diffusers_makes_jaxqs_picture_from_each_export(family, tmp_path):
    expected = load_file(seeded_files.STORED / "exports.safetensors")
    call = {"steps": cases.STEPS, "noise": cases.noise(family)} | (
        {} if "qwen" in family else {"guidance": 2.5}
    )
    if family in cases.EDITING:
        call |= {"images": cases.reference(), "reference_area": cases.REFERENCE_SIDE**2}
    # As for diffusers, in a process with XLA's optimisations: without them a few weights round otherwise.
    subprocess.run([sys.executable, "-m", cases.__name__, tmp_path, family], check=True, cwd=ROOT)
    outputs = {ending: tmp_path / f"{family}.{ending}" for ending in cases.EXPORTS}
    with compiled_quickly():
        for ending, out in outputs.items():
            checkpoint = loading.open_pipeline(
                outputs["hf"], [] if ending == "hf" else [("transformer", out)]
            )
            # Unpacked, all three share one compiled program.
            dense = replace(checkpoint, tensors={name: unpacked(t) for name, t in checkpoint.tensors.items()})
            [picture] = loading.load(dense, LoadOptions(dtype="float32")).generate(cases.PROMPT, **call)
            assert_within(np.asarray(picture) / 255, expected[f"{family}.{ending}"], 0.5 / 255 + 1e-3)


@pytest.mark.parametrize("family", [name for name in cases.LATENTS if name != "qwen-image"])
def test_a_pipeline_keeps_every_value(family, tmp_path):
    folder, parts = cases.source(family, tmp_path)
    jaxq.convert(folder, tmp_path / "out", "hf", parts=parts)
    before, after = loading.open_pipeline(folder, parts.items()), loading.open_pipeline(tmp_path / "out")
    assert_same(values(after), values(before))
    assert after.tokenizers == before.tokenizers
    assert after.settings.get("is_distilled") == before.settings.get("is_distilled")


def test_a_turbo_stays_one_under_any_name(z_image, tmp_path):
    jaxq.convert(z_image.rename(tmp_path / "Z-Image-Turbo"), tmp_path / "mine", "hf")
    assert loading.open_pipeline(tmp_path / "mine").settings["is_distilled"]


@pytest.mark.parametrize("family", ["flux", *SINGLE_STREAM])
def test_a_single_file_is_the_one_that_comfyui_publishes(family, tmp_path):
    folder, parts = cases.source(family, tmp_path)
    jaxq.convert(folder, tmp_path / "out.safetensors", parts=parts)
    jaxq.convert(folder, tmp_path / "out.GGUF", parts=parts)
    if family == "flux":
        expected = seeded_files.seeded_tensors(seeded_files.SINGLE_FLUX)
    else:
        expected = single_stream_files.as_in_comfyui(family, single_stream_files.transformer_weights(family))
    assert_same(arrays_in(tmp_path / "out.safetensors"), expected)
    assert_same(
        {t.name: np.asarray(t.data) for t in gguf.GGUFReader(tmp_path / "out.GGUF").tensors}, expected
    )
    assert "only the denoiser" in (tmp_path / "out.GGUF.README.md").read_text()


@pytest.mark.parametrize("ending", ["gguf", "safetensors"])
def test_an_edit_2511_is_marked_as_one(ending, tmp_path):
    change_json((folder := EDIT.copy(tmp_path)) / "transformer" / "config.json", zero_cond_t=False)
    jaxq.convert(EDIT.folder, out := tmp_path / f"out.{ending}")
    assert loading.open_pipeline(folder, [("transformer", out)]).settings["transformer"]["zero_cond_t"]


def test_fp8_has_one_scale_for_a_fused_matrix_and_keeps_a_lora(z_image, tmp_path):
    updates = single_stream_files.comfy_lora("z-image")
    save_file(updates, tmp_path / "lora.safetensors")
    jaxq.convert(
        z_image, out := tmp_path / "out.safetensors", quantize="fp8", adapter=tmp_path / "lora.safetensors"
    )
    written, layer = arrays_in(out), "layers.1.attention.qkv"
    base = single_stream_files.as_in_comfyui("z-image", single_stream_files.transformer_weights("z-image"))
    down, up = (updates[f"diffusion_model.{layer}.lora_{factor}.weight"] for factor in "AB")
    merged, scale = base[f"{layer}.weight"] + up @ down, written[f"{layer}.weight_scale"]
    assert scale.shape == () and scale == pytest.approx(np.abs(merged).max() / 448)
    assert json.loads(written[f"{layer}.comfy_quant"].tobytes()) == {"format": "float8_e4m3fn"}
    assert distance(written[f"{layer}.weight"].astype(float) * scale, merged) < 0.03
    assert written["x_embedder.weight"].dtype == np.float32


def test_int8_keeps_its_levels_scales_and_rotations(tmp_path):
    source = seeded_files.flux_int8(tmp_path)
    jaxq.convert(FLUX.folder, tmp_path / "out.safetensors", parts={"transformer": source})
    got, want = arrays_in(tmp_path / "out.safetensors"), arrays_in(source)
    spread = {
        name: np.broadcast_to(t, got[name].shape) for name, t in want.items() if name.endswith("_scale")
    }
    assert_same(got, want | spread)


@pytest.mark.heavy
def test_save_follows_the_ending(z_image, tmp_path):
    model = jaxq.load(z_image, dtype="float32")
    model.save(tmp_path / "x.gguf")
    assert gguf.GGUFReader(tmp_path / "x.gguf").fields["general.architecture"].contents() == "lumina2"
    model.save(tmp_path / "x", format="hf")
    model.save(tmp_path / "x", format="hf", overwrite=True)
    assert_same(values(loading.open_pipeline(tmp_path / "x")), values(loading.open_pipeline(z_image)))
    with pytest.raises(JaxqError, match=r"ends in \.gguf, but orbax is a folder"):
        model.save(tmp_path / "y.gguf", format="orbax")


def test_someone_elses_pipeline_is_never_replaced(z_image, tmp_path):
    with pytest.raises(JaxqError, match="not just a checkpoint that jaxq wrote"):
        jaxq.convert(z_image, FLUX.copy(tmp_path), "hf", overwrite=True)


@pytest.mark.parametrize(
    ("source", "name", "options", "message"),
    [
        (QWEN.folder, "out", {"format": "hf"}, "--format hf --quantize bf16"),
        (QWEN.folder, "out.safetensors", {}, "--quantize fp8` or int8"),
        (EDIT.folder, "out.gguf", {"quantize": "fp8"}, "--quantize q8_0"),
        (FLUX.folder, "out", {"format": "mlx"}, "mlx cannot hold an image model"),
        (FLUX.folder, "out.gguf", {"attention_scales": "flux1-dev"}, "only Orbax holds attention scales"),
        ("random:canter", "out.gguf", {}, "neither diffusers nor ComfyUI runs Canter"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_and_leaves_nothing(source, name, options, message, tmp_path):
    with pytest.raises(JaxqError, match=message):
        jaxq.convert(source, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_single_file_refuses_a_lora_that_also_changes_an_encoder(tmp_path):
    lora = seeded_files.write_loras(tmp_path, seeded_files.flux_loras())["with-encoder"]
    with pytest.raises(JaxqError, match=r"also changes text_encoder\..*--format hf"):
        jaxq.convert(FLUX.folder, tmp_path / "out.gguf", adapter=lora)


def test_a_lora_that_would_round_back_to_an_fp8_base_is_refused(z_image, tmp_path):
    jaxq.convert(z_image, base := tmp_path / "base.safetensors", quantize="fp8")
    faint = {name: factor / 30 for name, factor in single_stream_files.comfy_lora("z-image").items()}
    save_file(faint, lora := tmp_path / "lora.safetensors")
    with pytest.raises(JaxqError, match="would survive --quantize fp8"):
        jaxq.convert(
            z_image, tmp_path / "out.safetensors", quantize="fp8", parts={"transformer": base}, adapter=lora
        )
