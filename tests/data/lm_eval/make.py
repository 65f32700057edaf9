"""Writes `expected.json`: what lm-eval's own `hf` model answers to a few requests of each kind.

Usage: make.py UNPACKED

It first writes `one-bit-tiny` in float32 to the new folder UNPACKED. Needs lm-eval, torch and transformers.
Run it from another directory: transformers looks for a package `kernels`.
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import lm_eval
import numpy as np
import transformers
from lm_eval.models.huggingface import HFLM
from safetensors.numpy import load_file, save_file

CONTEXT = 32
LONG = "The river rose in March, and by the ninth day the lower town stood in water. " * 2
CHAT = [{"role": "user", "content": "Which day?"}, {"role": "assistant", "content": "The"}]


def unpack(source, folder):
    shutil.copytree(source, folder)
    config, tensors = (
        json.loads((source / "config.json").read_text()),
        load_file(source / "model.safetensors"),
    )
    group = config.pop("quantization")["group_size"]
    for layer in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        bits = np.unpackbits(tensors[f"{layer}.weight"].view(np.uint8), axis=1, bitorder="little")
        scales, biases = (
            tensors.pop(f"{layer}.{part}").repeat(group, axis=1) for part in ("scales", "biases")
        )
        tensors[f"{layer}.weight"] = bits * scales.astype(np.float32) + biases
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


unpack(Path(__file__).parents[1] / "one-bit-tiny" / "mlx", Path(sys.argv[1]))
# This class reads the tokenizer's file as it is.
tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(sys.argv[1])
model = HFLM(sys.argv[1], tokenizer=tokenizer, device="cpu", dtype="float32", max_length=CONTEXT)


def answers(kind, arguments):
    return getattr(model, kind)([SimpleNamespace(args=one) for one in arguments])


[greedy] = answers("generate_until", [("The river", {"max_gen_toks": 8})])
requests = {
    "loglikelihood": [
        ("The river", " rose"),
        ("The river ", "fell in March"),
        ("", "The river"),
        (LONG, " We lost the mill"),
        (LONG, "."),
        *(("The river", greedy[:length]) for length in range(1, 5)),
    ],
    "loglikelihood_rolling": [("The river rose",), (LONG,)],
    "generate_until": [
        ("The river", {"until": [], "max_gen_toks": 8}),
        ("The river", {"until": [greedy[len(greedy) // 2 :][:2]], "do_sample": False, "max_new_tokens": 8}),
        (LONG, {"until": "\n\n", "max_gen_toks": 4}),
    ],
}
expected = {
    "made_by": f"lm-eval {lm_eval.__version__}",
    "context": CONTEXT,
    "chat": CHAT,
    "rendered": [model.apply_chat_template(CHAT[:1]), model.apply_chat_template(CHAT, False)],
    **{kind: list(zip(own, answers(kind, own), strict=True)) for kind, own in requests.items()},
}
Path(__file__).with_name("expected.json").write_text(json.dumps(expected) + "\n")
