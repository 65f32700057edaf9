"""The exports that other runtimes were given. Run as a module, it writes them all into a folder."""

import hashlib
import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import jaxq
from jaxq.formats.adapters.gguf import beyond_llama_cpp
from jaxq.formats.hf import safetensors
from jaxq.formats.tensors.views import in_float32
from jaxq.models.language.adapters import adaptable_shapes
from jaxq.models.language.decoder import abstract_decoder
from jaxq.models.layers.rope import Yarn
from tests.kernels.quick import compiled_quickly
from tests.media import seeing
from tests.models.tiny import DECODERS, FAMILIES

DATA = Path(__file__).parents[1] / "data"
RECIPES = ("bf16", "w4a16", "w8a16", "fp8", "nvfp4")
IDS = np.random.default_rng(0).integers(3, 60, size=24).astype(np.int32)

_ONLY_WITH_TOWERS = ("qwen2.5-vl", "qwen3-vl", "qwen3-vl-moe")
_ENCODERS = ("mpnet", "nomic-bert", "modernbert", "embeddinggemma", "bert.gguf", "xlm-roberta.gguf")
_RERANKERS = ("bert-reranker", "xlm-roberta-reranker", "qwen3-reranker")
# Each is a source under `tests/data`, and a recipe after `@` unless the values are to stay as they are.
LANGUAGE = [
    *(f"decoders/{name}@{recipe}" for name in ("llama", "qwen2", *FAMILIES) for recipe in RECIPES),
    *(f"vision/{name}@{recipe}" for name in _ONLY_WITH_TOWERS for recipe in RECIPES[2:]),
    *(f"vision/{name}@w4a16" for name in seeing.FAMILIES),
    *(f"vision/{name}-gguf@bf16" for name in seeing.FAMILIES),
    *(f"decoders/gpt-oss-mxfp4{suffix}" for suffix in ("", ".gguf", "@bf16")),
    *(f"quantized/{name}" for name in ("awq", "gptq-v2-2bit-rows", "w4a16")),
    "decoders/qwen3-moe-mlx@w4a16",
    "one-bit-tiny/model-Q1_0.gguf@f16",
]
POOLING = [
    *(f"embeddings/{name}{recipe}" for name in ("bert", "xlm-roberta", "qwen3") for recipe in ("", "@w4a16")),
    *(f"embeddings/retrieval/{name}{recipe}" for name in _ENCODERS + _RERANKERS for recipe in ("", "@w8a16")),
]
ADAPTED = FAMILIES


def source_of(case):
    path = case.partition("@")[0]
    return seeing.path(path.removeprefix("vision/")) if path.startswith("vision/") else DATA / path


def export(case, folder):
    out = folder / f"{case}.hf".replace("/", "--")
    with warnings.catch_warnings(), compiled_quickly():
        warnings.simplefilter("ignore", jaxq.JaxqWarning)
        jaxq.convert(source_of(case), out, "hf", case.partition("@")[2] or None)
    return out


def digests(folder):
    """One of all that a runtime goes by but the weights' values, and one of the weights' file."""
    tensors = safetensors.open_files([folder / "model.safetensors"])
    table = {name: [tensor.spec.shape, tensor.spec.dtype.name] for name, tensor in tensors.items()}
    settings = {
        file.relative_to(folder).as_posix(): json.loads(file.read_bytes())
        for file in folder.rglob("*config.json")
    }
    del settings["config.json"]["general"]
    layout = hashlib.sha256(json.dumps([table, settings], sort_keys=True).encode())
    return f"{layout.hexdigest()[:16]} {digest(folder / 'model.safetensors').hex()[:16]}"


def export_adapter(family, folder):
    """A PEFT folder that updates every layer it may, with two scales, and then its GGUF."""
    config, rng = jaxq.formats.open_checkpoint(DECODERS / family).config, np.random.default_rng(0)
    arrays = {}
    for layer, (rows, columns) in sorted(adaptable_shapes(abstract_decoder(config)).items()):
        if layer not in beyond_llama_cpp(config):
            for role, shape in (("A", (3, columns)), ("B", (rows, 3))):
                arrays[f"base_model.model.{layer}.lora_{role}.weight"] = rng.normal(0, 0.1, shape).astype("f")
    (peft := folder / f"{family}-lora").mkdir()
    save_file(arrays, peft / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 3, "lora_alpha": 5, "alpha_pattern": {"o_proj": 2}}
    (peft / "adapter_config.json").write_text(json.dumps(settings))
    jaxq.convert(peft, folder / f"{family}-lora.gguf", base=DECODERS / family)
    return peft, folder / f"{family}-lora.gguf"


def export_base(family, folder):
    """In float32, since llama.cpp rounds the inputs of a layer of any other type."""
    source = jaxq.formats.open_checkpoint(DECODERS / family)
    if isinstance(scaling := source.config.rope_scaling, Yarn):  # llama.cpp always truncates it.
        source = replace(source, config=replace(source.config, rope_scaling=replace(scaling, truncate=True)))
    tensors = {name: in_float32(tensor) for name, tensor in source.tensors.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxq.JaxqWarning)
        jaxq.formats.write_checkpoint(replace(source, tensors=tensors), folder / f"{family}.gguf", "gguf")
    return folder / f"{family}.gguf"


def digest(file):
    return hashlib.sha256(file.read_bytes()).digest()


if __name__ == "__main__":
    root = Path(sys.argv[1])
    layouts = {case: digests(export(case, root)) for case in LANGUAGE + POOLING}
    (DATA / "exports/layouts.json").write_text(json.dumps(layouts, indent=0) + "\n")
