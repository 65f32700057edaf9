"""Components that a single file or another folder replaces."""

import json
import shlex
import shutil

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxq
from jaxq import JaxqError
from jaxq.cli import main
from jaxq.formats.comfy.tensors import open_single_file
from jaxq.formats.hf import mlx
from jaxq.image import loading
from jaxq.image.export.converting import convert
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.runtime.options import LoadOptions
from tests.image import seeded_files
from tests.image.references import SHORT, assert_as_in_diffusers, flux_lora_files
from tests.image.seeded_files import SINGLE_FILES, as_json_tensor, write_gguf
from tests.image.tiny_pipelines import DATA, EDIT, FLUX, QWEN, assert_within, change_json

FP8 = ml_dtypes.float8_e4m3fn


def opened(folder, **parts):
    return loading.prepare(loading.open_pipeline(folder, parts.items()), LoadOptions())[1]


def values_in(folder):
    return {name: np.asarray(tensor.read(), np.float32) for name, tensor in mlx.open_tensors(folder).items()}


def dense(tensor):
    value = tensor.read()
    return np.asarray(
        jax.jit(PackedWeight.unpack)(value) if isinstance(value, PackedWeight) else value, np.float32
    )


def assert_same_values(got, want, network):
    assert got.tensors.keys() == want.tensors.keys()
    for name in want.tensors:
        if name.startswith(f"{network}."):
            assert got.tensors[name].file != want.tensors[name].file
            assert_within(dense(got.tensors[name]), dense(want.tensors[name]), 0)


def in_gguf_names(tensors, architecture):
    names = gguf.get_tensor_name_map(architecture, 4)
    return {names.get_name(name, (".weight", ".bias")): values for name, values in tensors.items()}


@pytest.mark.heavy
@pytest.mark.parametrize("kind", SINGLE_FILES)
def test_a_single_file_gives_the_latents_of_diffusers_and_stays_packed(tmp_path, kind):
    folder = FLUX.copy(tmp_path)
    for replaced in (folder / "transformer").glob("*.safetensors"):
        replaced.write_bytes(b"never read")
    model = jaxq.load(folder, dtype="float32", parts={"transformer": SINGLE_FILES[kind](tmp_path)})
    assert_as_in_diffusers(FLUX.latent(model, **SHORT), f"single/{kind}")
    transformer = model.module.transformer
    for run in (*transformer.transformer_blocks, *transformer.single_transformer_blocks):
        assert isinstance(run.attn.to_k.weight, PackedWeight)


@pytest.mark.slow
def test_a_pipeline_with_a_rotated_part_is_saved_whole_and_takes_parts_again(tmp_path):
    checkpoint = opened(FLUX.folder, transformer=seeded_files.flux_int8(tmp_path))
    convert(checkpoint, tmp_path / "out", "orbax", LoadOptions(), False, False)
    stored = opened(tmp_path / "out")
    assert {n: t.spec for n, t in stored.tensors.items()} == {
        n: t.spec for n, t in checkpoint.tensors.items()
    }
    assert opened(tmp_path / "out", transformer=FLUX.folder).settings == opened(FLUX.folder).settings


def test_t5_comes_from_a_gguf_with_no_folder_of_its_own(tmp_path):
    folder, tensors = FLUX.copy(tmp_path), values_in(FLUX.folder / "text_encoder_2")
    shutil.rmtree(folder / "text_encoder_2")
    file = write_gguf(tmp_path / "t5.gguf", in_gguf_names(tensors, gguf.MODEL_ARCH.T5ENCODER), "t5encoder")
    assert_same_values(opened(folder, text_encoder_2=file), opened(FLUX.folder), "text_encoder_2")


def test_an_edit_models_encoder_comes_from_a_gguf_and_its_mmproj(tmp_path):
    text, vision = {}, {}
    for name, values in values_in(EDIT.folder / "text_encoder").items():
        if ".qkv." in name:
            vision |= {name.replace("qkv", "qkv"[i]): part for i, part in enumerate(np.split(values, 3))}
        elif "patch_embed" in name:
            frames = {f"v.patch_embd.weight{end}": values[:, :, i].copy() for i, end in enumerate(("", ".1"))}
        else:
            (vision if name.startswith("visual.") else text)[name] = values
    encoder = write_gguf(tmp_path / "vl.gguf", in_gguf_names(text, gguf.MODEL_ARCH.QWEN2VL), "qwen2vl")
    tower = write_gguf(
        tmp_path / "mmproj.gguf", in_gguf_names(vision, gguf.MODEL_ARCH.MMPROJ) | frames, "clip"
    )
    assert_same_values(
        opened(EDIT.folder, vision=tower, text_encoder=encoder), opened(EDIT.folder), "text_encoder"
    )
    with pytest.raises(JaxqError, match="--part vision=FILE"):
        opened(EDIT.folder, text_encoder=encoder)


def test_each_part_finds_its_network_in_an_all_in_one_file(tmp_path):
    prefixes = {
        "transformer": "model.diffusion_model.",
        "text_encoder": "text_encoders.clip_l.transformer.",
        "text_encoder_2": "text_encoders.t5xxl.transformer.",
        "vae": "vae.",
    }
    tensors = {
        p + name: v for network, p in prefixes.items() for name, v in values_in(FLUX.folder / network).items()
    }
    tensors["text_encoders.clip_l.logit_scale"] = np.ones(())
    tensors["text_encoders.clip_l.transformer.text_projection.weight"] = np.ones((32, 32))
    save_file(tensors, file := tmp_path / "all.safetensors")
    got, want = opened(FLUX.folder, **dict.fromkeys(prefixes, file)), opened(FLUX.folder)
    for network in prefixes:
        assert_same_values(got, want, network)


def test_a_folder_a_pipeline_or_a_json_file_is_a_part_too(tmp_path):
    (schedule := tmp_path / "few steps.json").write_text('\ufeff{"shift": 3}\r\n', encoding="utf-8")
    got = opened(EDIT.folder, transformer=QWEN.folder, vae=EDIT.folder / "vae", scheduler=schedule)
    assert isinstance(got.tensors["transformer.transformer_blocks.0.attn.to_q.weight"].spec, PackedWeight)
    assert got.settings["scheduler"] == {"shift": 3}


def test_comfyuis_marker_turns_on_time_zero_for_the_input_pictures(tmp_path):
    marker = {"__index_timestep_zero__": np.zeros(0, np.float32)}
    save_file(values_in(EDIT.folder / "transformer") | marker, tmp_path / "2511.safetensors")
    folder = EDIT.copy(tmp_path)
    change_json(folder / "transformer" / "config.json", zero_cond_t=False)
    assert opened(folder, transformer=tmp_path / "2511.safetensors").settings["transformer"]["zero_cond_t"]


@pytest.mark.parametrize("where", ["tensor", "header"])
def test_the_current_fp8_form_may_label_its_bytes_uint8(tmp_path, where):
    values, settings = seeded_files.seeded("a", (5, 7)).astype(FP8), {"format": "float8_e4m3fn"}
    tensors = {
        "a.weight": values.view(np.uint8),
        "a.weight_scale": np.array(3, np.float32),
        "a.input_scale": np.ones(1),
    }
    listed = {"_quantization_metadata": json.dumps({"layers": {"a": settings}})}
    beside = {"a.comfy_quant": as_json_tensor(settings)}
    save_file(
        *((tensors | beside, tmp_path / "f") if where == "tensor" else (tensors, tmp_path / "f", listed))
    )
    ((name, tensor),) = open_single_file(tmp_path / "f")[1].items()
    assert (name, tensor.spec.code.kind) == ("a.weight", "float8_e4m3fn")
    assert_within(dense(tensor), 3 * values.astype(np.float32), 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a.comfy_quant": as_json_tensor({"format": "nvfp4"})}, "the format 'nvfp4' is not supported"),
        ({"a.comfy_quant": as_json_tensor({"convrot": True})}, "convrot_groupsize 256 should"),
        ({"a.comfy_quant": np.frombuffer(b"{", np.uint8)}, "not valid JSON"),
        ({"a.pre_quant_scale": np.ones(8)}, "pre_quant_scale"),
        ({"a.weight_scale": np.ones((2, 2))}, r"the scales of 'a.weight' are \[2, 2\]"),
        ({"a.weight": np.ones((4, 8), np.int32)}, "is int32"),
    ],
)
def test_a_quantization_that_is_not_known_is_refused_by_name(tmp_path, changes, message):
    save_file({"a.weight": np.ones((4, 8), np.int8), "a.weight_scale": np.ones(1)} | changes, tmp_path / "f")
    with pytest.raises(JaxqError, match=message):
        open_single_file(tmp_path / "f")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"unet": "absent.gguf"}, "no part 'unet': choose from text_encoder, text_encoder_2, transformer"),
        ({"transformer": "absent.gguf"}, "no such file"),
        (
            {"transformer": FLUX.folder / "vae" / "diffusion_pytorch_model.safetensors"},
            "holds FLUX.1's autoenc",
        ),
        ({"transformer": FLUX.folder / "expected.json"}, "a GGUF or safetensors file"),
        ({"transformer": DATA / "canter-tiny"}, "name one file"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(parts, message):
    with pytest.raises(JaxqError, match=message):
        jaxq.load(FLUX.folder, parts=parts)


def test_a_tensor_that_the_model_lacks_is_never_skipped(tmp_path):
    tensors = seeded_files.seeded_tensors(seeded_files.SINGLE_FLUX | {"distilled_guidance.weight": (4, 4)})
    save_file(tensors, file := tmp_path / "other.safetensors")
    with pytest.raises(JaxqError, match=r"unused tensor 'transformer\.distilled_guidance"):
        opened(FLUX.folder, transformer=file)


@pytest.mark.parametrize("kind", ["gguf", "fp8", "lora"])
def test_a_file_given_alone_gets_the_command_that_would_work(tmp_path, capsys, kind):
    file = flux_lora_files()["kohya"] if kind == "lora" else SINGLE_FILES[kind](tmp_path)
    with pytest.raises(JaxqError, match="not a whole model") as refusal:
        jaxq.load(file)
    command = str(refusal.value).split("`")[1]
    flag = ["--adapter", str(file)] if kind == "lora" else ["--part", f"transformer={file}"]
    assert shlex.split(command) == [
        "jaxq",
        "image",
        "black-forest-labs/FLUX.1-dev",
        "a prompt",
        "-o",
        "out.png",
        *flag,
    ]

    with pytest.raises(SystemExit) as stop:
        main(["inspect", str(file), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (stop.value.code, summary["command"], summary["bytes"]) == (0, command, file.stat().st_size)


def test_a_folder_that_mflux_saved_is_named(tmp_path):
    for network in ("text_encoder", "transformer", "vae"):
        (tmp_path / network).mkdir()
        metadata = {"quantization_level": "4", "mflux_version": "0.19.0"}
        save_file({"x.weight": np.ones(1)}, tmp_path / network / "0.safetensors", metadata)
    for load in (lambda: jaxq.load(tmp_path), lambda: jaxq.load(FLUX.folder, parts={"vae": tmp_path})):
        with pytest.raises(JaxqError, match="was saved by mflux"):
            load()
