"""Wrote the files in this folder when version 2 of the Orbax format was new. They are never written again."""

import json
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

from jaxq import formats
from jaxq.formats.orbax.model import to_store
from jaxq.formats.tensor_forms import decoder_shapes
from jaxq.models.language.config import DecoderConfig
from tests.kernels.weight_cases import random_weight, transformed
from tests.models import tiny

HERE = Path(__file__).parent
CONFIG = DecoderConfig(
    model_type="llama",
    vocab_size=4,
    hidden_size=64,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=1,
    num_key_value_heads=1,
    head_dim=32,
    max_position_embeddings=64,
    rms_norm_eps=1e-5,
    rope_theta=1e4,
    tie_word_embeddings=True,
)
TYPES = {"q_proj": "nvfp4", "k_proj": "mxfp4", "v_proj": "nf4", "gate_proj": "fp8-e5m2", "up_proj": "iq4_nl"}

tensors, values = {}, {}
for name, shape in decoder_shapes(CONFIG).items():
    layer = name.split(".")[-2]
    if layer in TYPES:
        tensor, values[name] = random_weight(TYPES[layer], shape)
    elif layer.endswith("_proj"):  # Zero points, with a permuted and rotated input.
        tensor, values[name] = transformed(*random_weight("gptq4", shape, group_size=32), block=16)
    else:
        tensor = values[name] = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    spec = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), tensor)
    tensors[name] = formats.StoredTensor(spec, lambda tensor=tensor: tensor, "")

checkpoint = formats.Checkpoint(format="random", path="", config=CONFIG, vocabulary=None, tensors=tensors)
formats.write_checkpoint(checkpoint, HERE / "model")
save_file(
    {name: np.ascontiguousarray(array, np.float32) for name, array in values.items()},
    HERE / "values.safetensors",
)
stores = {name: to_store(formats.open_checkpoint(tiny.DECODERS / name)) for name in tiny.FAMILIES}
(HERE / "configs.json").write_text(
    json.dumps({name: store.description["config"] for name, store in stores.items()}) + "\n"
)
