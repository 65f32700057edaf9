"""The tiny model of each family, and what transformers computes with it. `make_families.py` wrote them."""

import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

import jaxq

DECODERS = Path(__file__).parents[1] / "data" / "decoders"
HEADS = DECODERS / "heads"
FAMILIES = sorted(path.stem for path in DECODERS.glob("*.gguf") if "mxfp4" not in path.name)
IN_MLX = sorted(path.name.removesuffix("-mlx") for path in DECODERS.glob("*-mlx"))


@functools.cache
def expected(name):
    stored = load_file(DECODERS / f"{name}.safetensors")
    return {"gguf_logits": stored["logits"], **stored}


def load(source, *arguments, **options):
    """With the context that the expected logits need: Phi-3's own is shorter."""
    return jaxq.load(source, *arguments, context=256, **options)


@functools.cache
def model(name):
    return load(DECODERS / name, dtype="float32")


def cramped(name):
    """A model whose cache holds one whole context, and no more."""
    options = {"dtype": "float32", "context": 160, "max_batch": 2}
    plan = jaxq.load(DECODERS / name, **options).engine.runner.plan
    least = sum(group.least(plan.context, plan.buckets) * group.page_bytes for group in plan.groups)
    return jaxq.load(DECODERS / name, cache_memory=least, **options)


@jax.jit
def _call(module, ids):
    return module(ids[None])[0]


def whole_pass(model, ids):
    """The logits without a cache."""
    return np.asarray(_call(model.module, np.asarray(ids, np.int32)))


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def copy_with(name, folder, **changes):
    """A copy of a tiny model, with these keys changed in its config."""
    copy = Path(shutil.copytree(DECODERS / name, folder / name))
    config = json.loads((copy / "config.json").read_text(encoding="utf-8"))
    (copy / "config.json").write_text(json.dumps(config | changes))
    return copy


def with_head(name, folder):
    """A copy of a tiny Qwen3.5 that also holds the head which `make_heads.py` wrote."""
    copy = copy_with(name, folder)
    tensors = load_file(copy / "model.safetensors") | load_file(HEADS / f"{name}.safetensors")
    save_file(tensors, copy / "model.safetensors")
    return copy
