"""Run by release 0.1.0, this wrote the checkpoints here and their outputs. They are never written again."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import jaxq

HERE = Path(__file__).parent
DATA = HERE.parent
LANGUAGE = {
    "llama": (DATA / "decoders/llama", "int4"),
    "qwen2": (DATA / "decoders/qwen2", "q8_0"),
    "qwen3": (DATA / "one-bit-tiny/model-Q1_0.gguf", None),
}

outputs = {"ids": np.random.default_rng(0).integers(101, size=24, dtype=np.int32)}
for name, (source, scheme) in LANGUAGE.items():
    jaxq.load(source, quantize=scheme).save(HERE / name)
    outputs[name] = jaxq.load(HERE / name, dtype="float32").logits(outputs["ids"])

jaxq.load(DATA / "flux-tiny", quantize="int4").save(HERE / "flux")
flux = jaxq.load(HERE / "flux", dtype="float32")
outputs["flux"] = np.asarray(
    flux.generate("a red fox", height=32, width=32, steps=2, seed=1, output="latent")
)
[picture] = flux.generate("a red fox", height=32, width=32, steps=2, seed=1)
outputs["flux_picture"] = np.asarray(picture)
save_file(outputs, HERE / "outputs.safetensors")
