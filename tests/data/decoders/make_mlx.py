"""Writes the tiny models named as mlx-lm converts them to 4 bits, with its float32 logits for the result.

Usage: make_mlx.py NAME...

Needs mlx-lm. It also prints how far mlx-lm is from transformers before it rounds. It differs where it shifts
Qwen3.5's norms in bfloat16, and for gpt-oss, whose YaRN it truncates. That one keeps transformers' logits.
"""

import json
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm import utils

HERE = Path(__file__).parent

for name in sys.argv[1:]:
    config = json.loads((HERE / name / "config.json").read_text())
    # mlx-lm reads the keys of published configs, which are older than those that transformers now writes.
    rope = config["rope_parameters"]
    published = {"model_type": config["model_type"].replace("5_text", "5").replace("moe_text", "moe")}
    if "rope_theta" in rope:
        published |= {"rope_theta": rope["rope_theta"], "rope_scaling": rope if "factor" in rope else None}
    if "num_local_experts" in config:
        published["num_experts"] = config["num_local_experts"]
    for layer in config.get("per_layer_config", {}).values():
        heads = layer.get("num_key_value_heads")
        published |= {"global_head_dim": layer["head_dim"], "num_global_key_value_heads": heads}
    model, config = utils.load_model(HERE / name, model_config=published)
    model.set_dtype(mx.float32)
    expected = mx.load(str(HERE / f"{name}.safetensors"))
    ids = expected["ids"][None]
    print(name, mx.linalg.norm(model(ids)[0] - expected["logits"]) / mx.linalg.norm(expected["logits"]))
    logits = expected["logits"]
    if "quantization" not in config:  # gpt-oss comes quantized.
        model, config = utils.quantize_model(model, config, group_size=32, bits=4)
        logits = model(ids)[0]
    out = HERE / f"{name}-mlx"
    utils.save_model(out, model)
    utils.save_config(config, out / "config.json")
    mx.save_safetensors(str(HERE / f"{name}-mlx.safetensors"), {"logits": logits})
    for extra in ("README.md", "model.safetensors.index.json"):
        (out / extra).unlink(missing_ok=True)
