"""auto-round at `w4a16`. Usage: auto_round_peer.py MODEL CHUNKS.npy OUT ITERATIONS BATCH"""

import math
import sys

import numpy as np
import torch
import transformers
from auto_round import AutoRound

source, chunks, out = sys.argv[1], np.load(sys.argv[2]), sys.argv[3]
# Most CPUs have no fast bfloat16.
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

# As in jaxq's recipe, groups of 128 are halved until they divide a layer's rows.
groups = {
    name: {"group_size": math.gcd(layer.in_features, 128)}
    for name, layer in model.model.named_modules(prefix="model")
    if isinstance(layer, torch.nn.Linear)
}

AutoRound(
    model,
    transformers.AutoTokenizer.from_pretrained(source),
    scheme="W4A16",
    layer_config=groups,
    dataset=list(torch.from_numpy(chunks).long()[:, None]),
    nsamples=len(chunks),
    seqlen=chunks.shape[1],
    iters=int(sys.argv[4]),
    batch_size=int(sys.argv[5]),
    device_map="cpu",
    amp=False,
    enable_torch_compile=False,
).quantize_and_save(out, format="llm_compressor")
