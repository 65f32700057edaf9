"""Writes one tiny Llama in each quantized safetensors format, with the libraries that define the formats.

Needs torch, transformers 5.27.1, auto-round 0.16.1, autoawq 0.2.7.post3, compressed-tensors 0.21.0,
datasets, bitsandbytes 0.51.0, and llama.cpp's own `gguf-py`, which has Q2_0.
Run it from outside the repository.

`expected.safetensors` has, for each folder, transformers' float32 logits with the weights that the library
dequantizes, and each of those weights times the vector `probe`.
"""

import copy
import importlib.util
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import bitsandbytes.functional as bnb
import gguf
import torch
import transformers
from auto_round.export.export_to_awq.utils import WQLinear_GEMM
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

HERE = Path(__file__).parent
GROUP = 32
# One layer stays in floats, as the head does.
UNQUANTIZED = ["lm_head", "model.layers.0.self_attn.v_proj"]

torch.manual_seed(0)
torch.set_grad_enabled(False)
CONFIG = transformers.LlamaConfig(
    vocab_size=16,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=64,
    initializer_range=0.1,
    architectures=["LlamaForCausalLM"],
)
MODEL = transformers.LlamaForCausalLM(CONFIG).bfloat16().float().eval()
MODEL.model.rotary_emb = type(MODEL.model.rotary_emb)(CONFIG)
LAYERS = {
    name: layer
    for name, layer in MODEL.named_modules()
    if isinstance(layer, torch.nn.Linear) and name not in UNQUANTIZED
}
expected = {"ids": torch.randint(16, (8,)), "probe": torch.randn(128)}


def save(folder, settings, quantize_layer):
    """`quantize_layer(name, layer)` gives the layer's stored tensors and its dequantized weight."""
    reference = copy.deepcopy(MODEL)
    tensors = {name: values.bfloat16() for name, values in MODEL.state_dict().items()}
    for name, layer in LAYERS.items():
        stored, weight = quantize_layer(name, layer)
        assert weight.dtype == torch.float32
        assert (weight - layer.weight).norm() < 0.6 * layer.weight.norm(), folder
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{part}": values.contiguous().clone() for part, values in stored.items()}
        reference.get_submodule(name).weight.copy_(weight)
        expected[f"{folder}/{name}.weight"] = (
            weight.double() @ expected["probe"][: layer.in_features].double()
        )
    expected[f"{folder}/logits"] = reference(expected["ids"][None]).logits[0]
    (HERE / folder).mkdir(exist_ok=True)
    save_file(tensors, HERE / folder / "model.safetensors", {"format": "pt"})
    config = CONFIG.to_diff_dict() | {"quantization_config": settings}
    (HERE / folder / "config.json").write_text(json.dumps(config, sort_keys=True) + "\n")


def scales_and_zeros(weight, bits, group, symmetric):
    groups = weight.unflatten(1, (-1, group))
    low, high = groups.amin(-1), groups.amax(-1)
    if symmetric:
        return (groups.abs().amax(-1) / 2 ** (bits - 1)).half().float(), 2 ** (bits - 1)
    scales = ((high - low) / (2**bits - 1)).half().float()
    return scales, (-low / scales).round().clamp(1, 2**bits - 1)


def gptq(folder, version, bits, symmetric, act_order=False, group=GROUP):
    kind = {"gptq": qlinear_torch_zp, "gptq_v2": qlinear_torch}[version].QuantLinear

    def packed(weight, group_size, scales, zeros):
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
        linear.weight.copy_(weight)
        layer = kind(bits, group_size, *weight.shape[::-1], bias=False)
        layer.device = "cpu"
        layer.pack(linear, scales, zeros, device="cpu")
        return layer

    def quantize_layer(name, linear):
        columns = linear.in_features
        size = columns if group == -1 else group
        # The order follows a layer's input, so gate and up share theirs.
        seed = torch.Generator().manual_seed(len(name.replace("gate", "up")) + name.count("o_proj"))
        order = torch.randperm(columns, generator=seed) if act_order else torch.arange(columns)
        scales, zeros = scales_and_zeros(linear.weight[:, order], bits, size, symmetric)
        layer = packed(linear.weight[:, order], size, scales, zeros)
        layer.scales = layer.scales.float()
        weight = layer(torch.eye(columns)).T[:, order.argsort()]
        # The library packs only runs of columns, so scattered groups are packed as groups of one.
        layer.g_idx = (order.argsort() // size).int()
        spread = zeros if symmetric else zeros[:, layer.g_idx]
        layer.qweight = packed(linear.weight, 1, scales[:, layer.g_idx], spread).qweight
        # It reads them, though only in layers with no more outputs than inputs.
        if linear.out_features <= columns:
            assert torch.equal(layer(torch.eye(columns)).T, weight)
        return layer.state_dict() | {"g_idx": layer.g_idx, "scales": layer.scales.half()}, weight

    settings = {"bits": bits, "group_size": group, "sym": symmetric, "desc_act": act_order}
    save(folder, {"quant_method": "gptq", "checkpoint_format": version, **settings}, quantize_layer)


def awq():
    # The package imports Triton, which this one file does not need.
    package = Path(importlib.util.find_spec("awq").origin).parent
    dequantize_gemm = runpy.run_path(package / "utils/packing_utils.py")["dequantize_gemm"]

    def quantize_layer(name, linear):
        scales, zeros = scales_and_zeros(linear.weight, 4, GROUP, symmetric=False)
        layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T, device="cpu")
        return layer.state_dict(), dequantize_gemm(
            layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP
        ).T

    settings = {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    save("awq", {"quant_method": "awq", "modules_to_not_convert": UNQUANTIZED, **settings}, quantize_layer)


def observe(layer):
    """Sets a layer's scales from its extremes, as llm-compressor's observer does."""
    args, weight = layer.quantization_scheme.weights, layer.weight.float()
    rows, groups = (*layer.weight_scale.shape, 1)[:2]
    blocks = weight.unflatten(1, (groups, -1)).unflatten(0, (rows, -1))
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    layer.weight_scale.copy_(scales.reshape(layer.weight_scale.shape))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zeros.reshape(layer.weight_zero_point.shape))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).fill_(0.5)


def compressed_tensors(folder, presets):
    """`presets` maps the library's names for schemes to their targets."""
    model, groups = copy.deepcopy(MODEL).bfloat16(), {}
    for i, (preset, targets) in enumerate(presets.items()):
        groups[f"group_{i}"] = scheme = copy.deepcopy(ct.preset_name_to_scheme(preset, targets))
        if scheme.weights.group_size == 128:
            scheme.weights.group_size = GROUP
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, ignore=UNQUANTIZED))
    for name in LAYERS:
        observe(model.get_submodule(name))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    (HERE / folder).mkdir(exist_ok=True)
    compressor.update_config(HERE / folder)
    settings = json.loads((HERE / folder / "config.json").read_text())["quantization_config"]

    def quantize_layer(name, linear):
        layer = model.get_submodule(name)
        stored, scheme = layer.state_dict(), layer.quantization_scheme
        scales = stored["weight_scale"]
        if "weight_global_scale" in stored:
            # The library's `decompress` takes these steps in bfloat16.
            levels = unpack_fp4_from_uint8(stored["weight_packed"], *linear.weight.shape).float()
            overall = stored["weight_global_scale"]
            return stored, dequantize(levels, scales.float(), args=scheme.weights, global_scale=overall)
        wide = stored | {"weight_scale": scales.float() if scales.is_floating_point() else scales}
        kind = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
        return stored, kind.decompress(wide, scheme)["weight"].float()

    save(folder, settings, quantize_layer)


def block_fp8():
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32), modules_to_not_convert=UNQUANTIZED)
    quantizer = SimpleNamespace(quantization_config=config)

    def quantize_layer(name, linear):
        codes, scales = Fp8Quantize(quantizer).convert({"layer.weight": linear.weight}).values()
        weight = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, weight

    save("fp8-block", config.to_dict(), quantize_layer)


def bitsandbytes(folder, kind, nested):
    def quantize_layer(name, linear):
        codes, state = bnb.quantize_4bit(
            linear.weight, blocksize=64, quant_type=kind, compress_statistics=nested
        )
        parts = {f"weight.{part}": values for part, values in state.as_dict(packed=True).items()}
        return {"weight": codes, **parts}, bnb.dequantize_4bit(codes, state)

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        llm_int8_skip_modules=UNQUANTIZED,
    )
    save(folder, config.to_dict(), quantize_layer)


def gpt_oss_experts():
    blocks = torch.randint(256, (3, 4, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (3, 4, 2), dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2).contiguous()
    expected.update({"gpt-oss/blocks": blocks, "gpt-oss/scales": scales, "gpt-oss/values": values})


def newest_gguf_types():
    kinds = gguf.GGMLQuantizationType
    blocks = gguf.quantize(torch.randn(2, 256).numpy(), kinds.Q2_0)
    # The quantizer never writes the fourth code.
    blocks[:, 2] = 0b11100100
    expected["Q2_0/blocks"] = torch.from_numpy(blocks)
    expected["Q2_0/values"] = torch.from_numpy(gguf.dequantize(blocks, kinds.Q2_0))


gptq("gptq-v1", "gptq", 4, symmetric=True)
gptq("gptq-v1-act-order", "gptq", 4, symmetric=False, act_order=True)
gptq("gptq-v2-3bit-act-order", "gptq_v2", 3, symmetric=False, act_order=True)
gptq("gptq-v2-2bit-rows", "gptq_v2", 2, symmetric=False, group=-1)
awq()
compressed_tensors("w4a16", {"W4A16": ["Linear"], "W4A16_ASYM": ["re:.*mlp.*"]})
compressed_tensors("w8", {"W8A8": ["Linear"], "W8A16": ["re:.*mlp.*"]})
compressed_tensors(
    "fp8",
    {
        "FP8": ["Linear"],
        "FP8_DYNAMIC": ["re:.*up_proj"],
        "FP8_BLOCK": ["re:.*down_proj"],
        "MXFP8": ["re:.*o_proj"],
    },
)
compressed_tensors("fp4", {"NVFP4": ["Linear"], "MXFP4A16": ["re:.*down_proj"]})
block_fp8()
bitsandbytes("bnb-nf4-nested", "nf4", nested=True)
bitsandbytes("bnb-fp4", "fp4", nested=False)
gpt_oss_experts()
newest_gguf_types()
save_file(expected, HERE / "expected.safetensors")
