"""Writes a tiny random model of each family named, its GGUF, and transformers' float32 logits for both.

Usage: make_families.py LLAMA_CPP NAME...

Needs torch, transformers, and llama.cpp's tree for its converter. Run it from another directory: transformers
looks for a package named `kernels`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
import conversion  # noqa: E402
import gguf  # noqa: E402

HERE = Path(__file__).parent
TOKENS = 150
SIZES = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.5, 1.8, 2.0],
    "long_factor": [1.2, 1.7, 2.5, 3.0, 3.5, 4.0],
}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}

# Each model's config, and the changes that make it what its GGUF can say.
MODELS = {
    "mistral": (
        transformers.MistralConfig(**SIZES, head_dim=24, sliding_window=40),
        {"sliding_window": None},
    ),
    "phi3": (
        transformers.Phi3Config(
            **SIZES, sliding_window=40, original_max_position_embeddings=64, rope_parameters=LONGROPE
        ),
        {},
    ),
    "gemma3": (
        transformers.Gemma3TextConfig(
            **SIZES | {"hidden_size": 32, "num_hidden_layers": 6},
            head_dim=16,
            sliding_window=40,
            query_pre_attn_scalar=24,
            final_logit_softcapping=3.0,
            rope_parameters=GEMMA3_ROPE,
        ),
        {"query_pre_attn_scalar": 16},
    ),
}


def randomize(model):
    """Nothing keeps its initial value: vectors move from theirs, and matrices keep activations near one."""
    for tensor in {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}.values():
        noise = torch.randn_like(tensor)
        values = tensor + 0.3 * noise if tensor.ndim == 1 else noise * 1.5 * tensor.shape[-1] ** -0.5
        tensor.copy_(values.bfloat16())


def logits(folder, ids, **changes):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **changes
    )
    return model(ids[None]).logits[0]


def convert(folder, out):
    """llama.cpp's converter, with no vocabulary."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(folder, Path(scratch, folder.name)))
        config = json.loads((copy / "config.json").read_text())
        vocabulary = {"model": {"vocab": list(range(config["vocab_size"]))}, "added_tokens": []}
        (copy / "tokenizer.json").write_text(json.dumps(vocabulary))
        converter = conversion.get_model_class(config["architectures"][0])
        converter.no_mtp = True
        converter.set_vocab = converter._set_vocab_none
        converter(copy, gguf.LlamaFileType.ALL_F32, out, eager=True).write()


torch.set_num_threads(1)
torch.set_grad_enabled(False)
for name in sys.argv[2:]:
    torch.manual_seed(0)
    (config, in_gguf), folder = MODELS[name], HERE / name
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    convert(folder, HERE / f"{name}.gguf")
    ids = torch.randint(SIZES["vocab_size"], (TOKENS,))
    expected = {"ids": ids.int(), "logits": logits(folder, ids)}
    if in_gguf:
        expected["gguf_logits"] = logits(folder, ids, **in_gguf)
    if name == "phi3":  # Within its original context it takes LongRoPE's short factors.
        expected["short_logits"] = logits(folder, ids[:60])
    save_file(expected, HERE / f"{name}.safetensors")
