"""llm-compressor's GPTQ at `w4a16`, with its defaults. Usage: llm_compressor_peer.py MODEL CHUNKS.npy OUT"""

import math
import sys

import datasets
import numpy as np
import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier

source, chunks, out = sys.argv[1], np.load(sys.argv[2]), sys.argv[3]
# Most CPUs have no fast bfloat16.
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(source)

# As in jaxq's recipe, groups of 128 are halved until they divide a layer's rows.
groups: dict[str, dict] = {}
for name, layer in model.model.named_modules(prefix="model"):
    if isinstance(layer, torch.nn.Linear):
        size = math.gcd(layer.in_features, 128)
        weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": size}
        groups.setdefault(f"group_{size}", {"weights": weights, "targets": []})["targets"].append(name)

oneshot(
    model=model,
    processor=tokenizer,
    dataset=datasets.Dataset.from_dict({"input_ids": chunks, "attention_mask": np.ones_like(chunks)}),
    recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
    max_seq_length=chunks.shape[1],
    num_calibration_samples=len(chunks),
)
model.save_pretrained(out, save_compressed=True)
tokenizer.save_pretrained(out)
