"""The tiny Canter of `tests/data`, laid out as the published folder."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

from jaxq.image import loading
from jaxq.image.prompts import prompt_tokenizer
from jaxq.runtime.options import LoadOptions

DATA = Path(__file__).parents[1] / "data" / "canter-tiny"
PROMPTS = json.loads((DATA / "sizes.json").read_text(encoding="utf-8"))["prompts"]
WEIGHTS = "model-00001-of-00001.safetensors"


@functools.cache
def vectors():
    return load_file(DATA / "vectors.safetensors")


def lay_out(folder, text_encoder, tokenizer):
    files = {
        WEIGHTS: DATA / "denoiser.safetensors",
        "vae/model.safetensors": DATA / "autoencoder.safetensors",
        f"text_encoder/{WEIGHTS}": text_encoder,
        "tokenizer/tokenizer.json": tokenizer,
    }
    for name, target in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)
    return folder


def light_folder(root):
    """With a thin random text encoder that reads bytes, in place of SmolLM2, and with a preview."""
    generator = np.random.default_rng(0)
    layer = {
        **{f"self_attn.{name}_proj": (64, 960) for name in "qkv"},
        **{f"mlp.{name}_proj": (64, 960) for name in ("gate", "up")},
        **dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), (960, 64)),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (960,)),
    }
    layer = {name: generator.normal(0, 0.1, shape).astype(bfloat16) for name, shape in layer.items()}
    tensors = {f"layers.{index}.{name}.weight": layer[name] for index in range(24) for name in layer}
    tensors["embed_tokens.weight"] = generator.standard_normal((256, 960), np.float32)
    save_file(tensors, root / "text.safetensors")
    prompt_tokenizer(None).save(str(root / "tokenizer.json"))
    folder = lay_out(root / "tiny canter", root / "text.safetensors", root / "tokenizer.json")
    shapes = {"projection.weight": (12, 8, 1, 1), "projection.bias": (12,)}
    preview = {name: generator.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(preview, folder / "latent_rgb_preview.safetensors")
    return folder


@functools.cache
def shared_light_folder():
    """For tests that leave it as it is."""
    root = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, root)
    return light_folder(Path(root))


def load(folder, **options):
    """Prompts are padded to the most tokens that are read, so a lower limit saves time."""
    model = loading.load(loading.open_pipeline(folder), LoadOptions.parse(**options))
    model.pipeline.max_tokens = 128
    return model


def distance(got, want):
    """The relative L2 error."""
    assert got.shape == want.shape
    return np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)
