"""Writes tiny LoRA adapters with PEFT, llama.cpp's converter and mlx-lm, and the logits that each gives.

Usage: make.py LLAMA_CPP JAXQ_PYTHON

Needs torch, transformers, peft, mlx-lm and llama.cpp's tree. `trained` is jaxq's own, made by that Python,
and its logits are PEFT's. Run it from another directory: transformers looks for a package `kernels`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
import peft
import torch
import transformers
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.tuner.utils import linear_to_lora_layers
from safetensors.numpy import save_file

HERE = Path(__file__).parent
DECODERS = HERE.parent / "decoders"
IDS = np.random.default_rng(0).integers(90, size=24).astype(np.int32)
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\.up_proj": 5},
    "alpha_pattern": {"v_proj": 1, r"0\.mlp\..*": 7},
}
# Each adapter's base and settings. llama.cpp's converter heeds no patterns.
BY_PEFT = {
    "patterns": ("mistral", {"target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"], **PATTERNS}),
    "plain": ("mistral", {"target_modules": ["q_proj", "k_proj", "down_proj", "embed_tokens"]}),
    "tied": ("gemma3", {"target_modules": ["v_proj", "embed_tokens"]}),
    "hybrid": (
        "qwen3.5",
        {"target_modules": ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "q_proj"]},
    ),
}
TRAIN = """
import sys, jaxq
from tests.calibration import tiny
model = jaxq.load(tiny.write_model(sys.argv[1]), dtype="float32")
rows = [tiny.text(8, seed) for seed in range(8)]
jaxq.finetune(model, rows, sys.argv[2], rank=2, steps=10, learning_rate=0.02, overwrite=True)
"""


def base_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def peft_logits(base, adapter):
    model = peft.PeftModel.from_pretrained(base_model(base), adapter)
    return model(torch.tensor(IDS[None]).long()).logits[0].numpy()


def name_base(adapter, name):
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": name}, indent=1)
    )


def by_peft(name, base, settings):
    model = peft.get_peft_model(base_model(DECODERS / base), peft.LoraConfig(r=3, lora_alpha=5, **settings))
    for key, parameter in model.named_parameters():
        if "lora_" in key:
            parameter.normal_(0, 0.1)
    model.save_pretrained(HERE / name)
    (HERE / name / "README.md").unlink()
    name_base(HERE / name, base)
    return peft_logits(DECODERS / base, HERE / name)


def convert(name, scratch):
    """The converter reads only the base's config, and wants a multi-token head in Qwen3.5's."""
    config = json.loads((DECODERS / BY_PEFT[name][0] / "config.json").read_text())
    (scratch / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    converter = [
        sys.executable,
        f"{sys.argv[1]}/convert_lora_to_gguf.py",
        "--outtype=f32",
        f"--base={scratch}",
    ]
    subprocess.run([*converter, name, f"--outfile={name}.gguf"], cwd=HERE, check=True)


def by_mlx():
    # mlx-lm reads the older keys for RoPE.
    rope = transformers.AutoConfig.from_pretrained(DECODERS / "qwen2").rope_parameters
    model, _ = utils.load_model(
        DECODERS / "qwen2", model_config={"rope_theta": rope["rope_theta"], "rope_scaling": rope}
    )
    model.set_dtype(mx.float32)
    model.freeze()
    parameters = {
        "rank": 2,
        "scale": 20.0,
        "dropout": 0.0,
        "keys": ["self_attn.q_proj", "mlp.up_proj", "model.embed_tokens"],
    }
    linear_to_lora_layers(model, 1, parameters)
    factors = {
        key: mx.random.normal(value.shape) / 30 for key, value in tree_flatten(model.trainable_parameters())
    }
    model.load_weights(list(factors.items()), strict=False)
    (HERE / "mlx").mkdir(exist_ok=True)
    mx.save_safetensors(str(HERE / "mlx" / "adapters.safetensors"), factors)
    settings = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": parameters}
    (HERE / "mlx" / "adapter_config.json").write_text(json.dumps(settings, indent=1))
    return np.array(model(mx.array(IDS[None]))[0])


def by_jaxq(scratch):
    subprocess.run(
        [sys.argv[2], "-c", TRAIN, scratch / "base", scratch / "trained"], cwd=HERE.parents[2], check=True
    )
    (HERE / "trained").mkdir(exist_ok=True)
    for file in (scratch / "trained").iterdir():
        (HERE / "trained" / file.name).write_bytes(file.read_bytes())
    name_base(HERE / "trained", "tiny")
    return peft_logits(scratch / "base", HERE / "trained")


torch.manual_seed(0)
mx.random.seed(0)
torch.set_grad_enabled(False)
expected = {"ids": IDS, "mlx": by_mlx()} | {name: by_peft(name, *recipe) for name, recipe in BY_PEFT.items()}
with tempfile.TemporaryDirectory() as folder:
    for name in ("plain", "hybrid"):
        convert(name, Path(folder))
    expected["trained"] = by_jaxq(Path(folder))
save_file(expected, HERE / "expected.safetensors")
