"""LoRAs in each spelling, against diffusers."""

import json
from functools import cache

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxq
from jaxq import JaxqError, sources
from jaxq.formats.adapters.lora import open_lora
from jaxq.image import loading
from jaxq.image.families import encoders
from jaxq.image.families.flux.names import TRANSFORMER
from jaxq.image.loading.lora_names import match_layers
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.runtime.options import LoadOptions
from tests.image import seeded_files
from tests.image.references import (
    EXPECTED,
    SHORT,
    assert_as_in_diffusers,
    flux_lora_files,
    flux_with_loras,
    shared_folder,
)
from tests.image.seeded_files import PEFT, lora
from tests.image.tiny_pipelines import FLUX, QWEN, assert_within, distance

TO_Q = {"transformer_blocks.0.attn.to_q": (48, 48)}
PLAIN = lora(TO_Q, "transformer.", 2, **PEFT)
DOWN, UP = PLAIN


@cache
def qwen_with_loras():
    files = seeded_files.write_loras(shared_folder("qwen"), seeded_files.qwen_loras())
    return jaxq.load(QWEN.folder, dtype="float32", adapters=files)


def prepared(adapters):
    return loading.prepare(loading.open_pipeline(FLUX.folder), LoadOptions.parse(adapters=adapters))[0]


def saved(folder, tensors, metadata=None, name="my lora.safetensors"):
    save_file(tensors, folder / name, metadata)
    return folder / name


@pytest.mark.heavy
@pytest.mark.parametrize("spelling", ["diffusers", "with-encoder", "kohya", "onetrainer", "comfy"])
def test_flux_gives_the_latents_of_diffusers(spelling):
    assert_as_in_diffusers(FLUX.latent(flux_with_loras(), adapter=spelling, **SHORT), f"flux/{spelling}")
    assert distance(FLUX.latent(flux_with_loras(), **SHORT), EXPECTED[f"flux/{spelling}"]) > 1e-2


@pytest.mark.heavy
@pytest.mark.parametrize("spelling", ["diffusers", "kohya", "comfy", "lightning"])
def test_a_packed_qwen_image_gives_the_latents_of_diffusers(spelling):
    model, schedule = qwen_with_loras(), {"shift": 3} if spelling == "lightning" else {}
    latent = QWEN.latent(model, adapter=spelling, guidance=None, negative_prompt=None, **SHORT, **schedule)
    assert_as_in_diffusers(latent, f"qwen/{spelling}")
    assert isinstance(model.module.transformer.transformer_blocks[0].attn.to_q.weight, PackedWeight)


@pytest.mark.heavy
def test_several_adapters_add_up_at_their_own_scales():
    latent = FLUX.latent(flux_with_loras(), adapter=["comfy", "kohya"], adapter_scale=[0.5, -0.75], **SHORT)
    assert_as_in_diffusers(latent, "flux/comfy and kohya")


@pytest.mark.heavy
def test_another_adapter_or_scale_or_none_compiles_nothing():
    model = flux_with_loras()
    FLUX.latent(model, adapter="diffusers", **SHORT)
    with jax.no_tracing():
        weaker = FLUX.latent(model, adapter="kohya", adapter_scale=0.5, **SHORT)
        at_zero = FLUX.latent(model, adapter="onetrainer", adapter_scale=0, **SHORT)
        without = FLUX.latent(model, **SHORT)
    assert 0 < distance(weaker, EXPECTED["flux/kohya"]) < distance(without, EXPECTED["flux/kohya"])
    assert_within(at_zero, without, 0)


@pytest.mark.heavy
def test_without_an_adapter_sigmas_give_the_latents_of_diffusers():
    latent = FLUX.latent(flux_with_loras(), **SHORT | {"steps": None}, sigmas=[0.9, 0.3])
    assert_as_in_diffusers(latent, "flux/sigmas")


@pytest.mark.slow
def test_an_adapter_applies_on_a_mesh_and_with_offloaded_encoders():
    model = jaxq.load(
        FLUX.folder, dtype="float32", mesh="sequence=2,tensor=2", adapters=flux_lora_files()["kohya"]
    )
    for _ in range(2):
        assert_as_in_diffusers(FLUX.latent(model, offload=True, **SHORT), "flux/kohya")


def test_an_adapter_without_a_name_always_applies_and_is_never_lost(tmp_path):
    file = saved(tmp_path, PLAIN)
    model = jaxq.load(FLUX.folder, dtype="float32", adapters=file)
    assert model.pipeline.request("a").adapters == ((None, 1.0),)
    assert model.pipeline.request("a", adapter_scale=0.5).settings(0)["adapter_scale"] == 0.5
    with pytest.raises(JaxqError, match="always applies"):
        model.generate("a", adapter="style")
    with pytest.raises(JaxqError, match=r"cannot hold the adapter .*my lora"):
        model.save(tmp_path / "out")
    outcome = sources.convert(FLUX.folder, tmp_path / "out", "hf", model.options, overwrite=False)
    assert "of the adapter's update survives" in outcome


@pytest.mark.parametrize(
    ("key", "layer", "shape"),
    [
        (
            "lora_te3_encoder_block_1_layer_0_SelfAttention_q",
            "text_encoder_2.encoder.block.1.layer.0.SelfAttention.q",
            (24, 32),
        ),
        (
            "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1",
            "text_encoder.encoder.layers.0.mlp.fc1",
            (128, 32),
        ),
        (
            "base_model.model.single_blocks.1.linear2",
            "transformer.single_transformer_blocks.1.proj_out",
            (48, 240),
        ),
        ("proj_out", "transformer.proj_out", (64, 48)),
    ],
)
def test_other_trainers_prefixes_find_their_layers(tmp_path, key, layer, shape):
    file = saved(tmp_path, lora({key: shape}, "", 2, factors=("lora_A.default", "lora_B.default")))
    architectures = {"text_encoder": encoders.CLIP, "text_encoder_2": encoders.T5, "transformer": TRANSFORMER}
    assert list(match_layers(open_lora(file), prepared(None).module, architectures)) == [layer]


def test_a_peft_folder_has_its_scales_in_its_config(tmp_path):
    layers = TO_Q | {"proj_out": (64, 48)}
    saved(tmp_path, lora(layers, "base_model.model.", 4, **PEFT), name="adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": 8, "use_rslora": True, "alpha_pattern": {"attn.to_.": 3}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    scales = {key.split(".")[-1]: one.scale for key, one in open_lora(tmp_path).items()}
    assert scales == {"to_q": 3 / 2, "proj_out": 8 / 2}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (
            lora({"transformer_blocks.2.attn.to_q": (48, 48)}, "transformer.", 2),
            "blocks.2.attn.to_q' matches no",
        ),
        (PLAIN | lora({"double_blocks.7.img_attn.qkv": (144, 48)}, "lora_unet_", 2), "qkv' matches no layer"),
        (lora({"x_embedder": (48, 128)}, "transformer.", 2), r"update of \[48, 128\].*control LoRA"),
        (lora({"double_blocks.0.img_attn.qkv": (145, 48)}, "lora_unet_", 2), r"update of \[49, 48\]"),
        (PLAIN | lora({"double_blocks.0.img_attn.qkv": (144, 48)}, "lora_unet_", 2), "a second update"),
        ({DOWN: PLAIN[DOWN]}, "lacks its up factor"),
        (PLAIN | {UP: np.zeros((48, 3), np.float32)}, "the ranks 2 and 3"),
        (PLAIN | {UP: np.zeros((48, 2, 1, 1), np.float32)}, "not a matrix of floats"),
        (lora(TO_Q, "", 2, alpha=np.nan), "not one finite number"),
        (PLAIN | {"lora_unet_img_in.dora_scale": np.ones(3)}, "is for DoRA"),
        ({"lora_unet_img_in.lokr_w1": np.ones(3)}, "is for LoKr"),
        (PLAIN | {"diffusion_model.img_in.diff_b": np.ones(3)}, r"\.diff"),
        ({"double_blocks.0.processor.qkv_lora1.down.weight": np.ones(3)}, "XLabs"),
        ({"img_in.weight": np.ones(3)}, "'img_in.weight' is no LoRA factor"),
        ({}, "has no tensors"),
    ],
)
def test_a_file_that_cannot_be_applied_whole_is_refused(tmp_path, tensors, message):
    with pytest.raises(JaxqError, match=message):
        prepared(saved(tmp_path, tensors))


def test_factors_that_are_not_finite_are_refused_at_load(tmp_path):
    with pytest.raises(JaxqError, match="not finite"):
        jaxq.load(FLUX.folder, adapters=saved(tmp_path, PLAIN | {UP: PLAIN[UP] * np.inf}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"adapter": "c"}, "no adapter 'c': choose from a, b"),
        ({"adapter": [["a"]]}, r"no adapter \['a'\]"),
        ({"adapter": ["a", "a"]}, "name each adapter once"),
        ({"adapter_scale": 0.5}, "no adapter is chosen"),
        ({"adapter": "a", "adapter_scale": "high"}, "give a finite number"),
        ({"adapter": ["a", "b"], "adapter_scale": [1, 1, 1]}, "one for each adapter"),
        ({"shift": 0}, "shift is 0"),
        ({"sigmas": [1, 0.5, 0]}, "without the last 0"),
        ({"sigmas": [1, 0.5], "steps": 3}, "2 sigmas for 3 steps"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(tmp_path, arguments, message):
    pipeline = prepared(dict.fromkeys("ab", saved(tmp_path, PLAIN)))
    with pytest.raises(JaxqError, match=message):
        pipeline.request("a fox", **arguments)


def test_a_clip_lora_in_the_older_spelling_of_diffusers_loads(tmp_path):
    layer, factors = "encoder.layers.0.self_attn.q_proj", ("lora_linear_layer.down", "lora_linear_layer.up")
    tensors = lora({layer: (32, 32)}, "text_encoder.text_model.", 2, factors=factors)
    ((name, update),) = prepared(saved(tmp_path, tensors)).adapters._stored[None].items()
    assert (name, update.scale) == (f"text_encoder.{layer}", 1)
    for got, wanted in zip((update.down, update.up), tensors.values(), strict=True):
        assert_within(got.read(), wanted, 0)


@pytest.mark.parametrize("name", ["adapter_model", "pytorch_lora_weights", "ink"])
def test_a_folders_config_applies_whatever_the_file_and_its_keys_are_called(tmp_path, name):
    saved(tmp_path, PLAIN, name=f"{name}.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 8}))
    assert [update.scale for update in open_lora(tmp_path).values()] == [8 / 2]


def test_every_shard_of_a_lora_is_read(tmp_path):
    saved(tmp_path, PLAIN, name="ink-00001-of-00002.safetensors")
    saved(tmp_path, lora({"proj_out": (64, 48)}, "", 2), name="ink-00002-of-00002.safetensors")
    assert len(open_lora(tmp_path)) == len(open_lora(tmp_path / "ink-00001-of-00002.safetensors")) == 2


def test_learned_tokens_beside_a_lora_are_not_passed_over(tmp_path):
    file = saved(tmp_path, PLAIN, name="pytorch_lora_weights.safetensors")
    saved(tmp_path, {"clip_l": np.ones((2, 32), np.float32)}, name="ink_emb.safetensors")
    with pytest.raises(JaxqError, match=r"ink_emb\.safetensors holds learned tokens"):
        open_lora(tmp_path)
    assert len(open_lora(file)) == 1
