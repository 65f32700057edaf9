"""Writes the tiny random decoders in this folder, with transformers' float32 logits for each.

Needs torch and transformers. Run it from another directory: transformers looks for a package named `kernels`.
"""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SIZES = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8.0}
SHORT = {"rope_theta": 1e4, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": transformers.LlamaConfig(
        **SIZES, head_dim=24, attention_bias=True, mlp_bias=True, rope_parameters=LLAMA3 | SHORT
    ),
    "qwen2": transformers.Qwen2Config(**SIZES, tie_word_embeddings=True, rope_parameters=YARN | SHORT),
}

# With two threads, the logits of the second half of the tokens have come out 1e-3 from these.
torch.set_num_threads(1)
torch.manual_seed(0)
for name, config in CONFIGS.items():
    folder, model = Path(__file__).parent / name, transformers.AutoModelForCausalLM.from_config(config)
    for key, parameter in model.named_parameters():
        parameter.data = (torch.randn_like(parameter) * 0.2 + ("norm" in key)).bfloat16()
    model.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.randint(SIZES["vocab_size"], (1, 150))
    with torch.no_grad():
        save_file({"ids": ids[0].int(), "logits": model(ids).logits[0]}, folder.with_suffix(".safetensors"))
