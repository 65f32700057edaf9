"""FLUX.1-dev and Qwen-Image at full size, with nothing allocated."""

import json
import math
from functools import cache

import numpy as np
import pytest

from jaxq.image import loading
from jaxq.models.layers import packable_layers
from jaxq.models.parameters import named_parameters
from jaxq.runtime.options import LoadOptions

pytestmark = pytest.mark.heavy


@cache
def unfilled(name):
    return loading.prepare(loading.random_pipeline(name, LoadOptions()), LoadOptions())[0]


def parameters(module):
    return sum(math.prod(value.shape) for value in named_parameters(module).values())


def test_qwen_images_quantized_layers_are_the_manifests(shared):
    manifest = json.loads((shared / "manifests" / "qwen-image-mlx-quantization.json").read_text())
    listed = {f"{layer['component']}.{layer['name']}": tuple(layer["shape"]) for layer in manifest["layers"]}
    module = unfilled("qwen-image").module
    shapes = named_parameters(module)
    linears = set(packable_layers(module)) - {"text_encoder.model.embed_tokens"}
    assert len(listed) == 1042
    assert {layer: shapes[f"{layer}.weight"].shape for layer in linears} == listed


def test_fluxs_layers_and_shipped_scales_are_the_manifests(shared):
    file = shared / "manifests" / "flux1-dev-fp8-quant-params.json"
    manifest, pipeline = json.loads(file.read_text()), unfilled("flux1-dev")
    linears = set(packable_layers(pipeline.module.transformer))
    attentions = [name.removesuffix(".to_q") for name in linears if name.endswith(".to_q")]
    aliases = {"to_q": "to_qkv", "add_q_proj": "to_added_qkv"}
    fused = {
        f"{name}.{alias}"
        for name in attentions
        for part, alias in aliases.items()
        if f"{name}.{part}" in linears
    }
    quantizers = ("out_q", "out_k", "out_v", "output_softmax_quant")
    assert len(manifest) == 808
    assert (
        linears | fused | {f"{name}.{part}" for name in attentions for part in quantizers} == manifest.keys()
    )

    blocks = [f"transformer_blocks.{i}" for i in range(19)] + [
        f"single_transformer_blocks.{i}" for i in range(38)
    ]
    wanted = [[manifest[f"{block}.attn.{part}"]["act_scale"] for block in blocks] for part in quantizers]
    for source in (file, "flux1-dev"):
        pipeline.use_attention_scales(LoadOptions.parse(attention_scales=source).attention_scales)
        np.testing.assert_array_equal(pipeline.module.transformer.attention_scales[...], wanted)


def test_the_transformers_have_their_published_sizes():
    assert parameters(unfilled("flux1-dev").module.transformer) == 11_901_408_320
    assert parameters(unfilled("qwen-image").module.transformer) == 20_430_401_088
