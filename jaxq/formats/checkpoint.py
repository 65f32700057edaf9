"""What every format is read into and written from: named tensors that are read one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import numpy as np

from jaxq.kernels.packed import PackedWeight
from jaxq.models.decoder_config import DecoderConfig


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet.

    `spec` is its description (a packed one has `ShapeDtypeStruct` leaves), and `read` gives its values in
    host memory: in the stored type, and if packed in the neutral layout. Errors name `file`.
    """

    spec: jax.ShapeDtypeStruct | PackedWeight
    read: Callable[[], np.ndarray | PackedWeight]
    file: str


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """What turns text into tokens. `tokenizer_json` adds BOS, in its post-processor, if the model wants it."""

    tokenizer_json: str
    chat_template: str | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    stop_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A language model. Tensors have Hugging Face's names and row order, whatever the format."""

    format: str
    path: str
    config: DecoderConfig
    vocabulary: Vocabulary | None
    tensors: Mapping[str, StoredTensor]
