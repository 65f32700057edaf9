"""A small random language model with the traits that calibration relies on, and text for it."""

import jax
import numpy as np

from jaxq import formats
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.decoder import Decoder
from jaxq.models.parameters import named_parameters
from jaxq.text.tokenizer.tokenizer import byte_vocabulary

_WORDS = "the river rose in March and by ninth day lower town stood water we lost mill but not books".split()  # noqa: SIM905


def text(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(_WORDS, words))


def write_model(path, **changes):
    """Its norms are uneven, as trained ones are, so that some inputs matter far more than others."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    sizes |= {"max_position_embeddings": 64, "num_hidden_layers": 2}
    config = DecoderConfig(
        **{"model_type": "llama", "tie_word_embeddings": True, **sizes, **changes},
        vocab_size=256,
        num_key_value_heads=1,
        rms_norm_eps=1e-5,
        rope_theta=1e4,
    )
    rng, tensors = np.random.default_rng(0), {}
    for name, described in named_parameters(Decoder(config)).items():
        values = rng.normal(size=described.shape)
        values = np.exp(values / 2) if "norm" in name else values / 10
        values = values.astype(jax.numpy.bfloat16)
        spec = jax.ShapeDtypeStruct(values.shape, values.dtype)
        tensors[name] = formats.StoredTensor(spec, values.copy, "tiny")
    checkpoint = formats.Checkpoint(
        format="random", path="tiny", config=config, vocabulary=byte_vocabulary(), tensors=tensors
    )
    formats.write_checkpoint(checkpoint, path, "mlx")
    return path
