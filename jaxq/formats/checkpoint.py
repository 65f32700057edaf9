"""What every format is read into and written from: named tensors that are read one at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxq import progress
from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.files import read_array
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.language.config import DecoderConfig

if TYPE_CHECKING:
    from jaxq.formats.embeddings.checkpoint import EmbeddingPipeline
    from jaxq.formats.vision.checkpoint import OpenTower

Tensor = np.ndarray | PackedWeight
Spec = jax.ShapeDtypeStruct | PackedWeight

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet.

    `spec` is its description (a packed one has `ShapeDtypeStruct` leaves), and `read` gives its values in
    host memory: in the stored type, and if packed in the neutral layout. Errors name `file`.
    `read_rows(start, stop)` gives some rows of a matrix, where the format can read them alone.
    """

    spec: Spec
    read: Callable[[], Tensor]
    file: str
    read_rows: Callable[[int, int], Tensor] | None = None

    @property
    def nbytes(self) -> int:
        return spec_bytes(self.spec)


type OpenHead = Callable[[], dict[str, StoredTensor]]


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """What turns text into tokens. The post-processor of `tokenizer_json` adds BOS if the model wants it.

    Where jaxq cannot use a checkpoint's tokenizer, `tokenizer_json` is empty and `why_no_tokenizer` says why.
    `sampling` has the settings that the publisher recommends. Orbax stores these fields by their names, so a
    new one needs a default.
    """

    tokenizer_json: str
    chat_template: str | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    pad_token_id: int | None = None
    infill_token_ids: tuple[int, ...] = ()  # For filling in the middle: prefix, suffix and middle.
    suppress_token_ids: tuple[int, ...] = ()  # Generation never picks these.
    sampling: Mapping[str, float] = field(default_factory=dict)
    why_no_tokenizer: str | None = None
    named_chat_templates: Mapping[str, str] = field(default_factory=dict)  # Such as `tool_use`.
    # llama.cpp adds BOS to a chat whose template writes none, and transformers does not.
    chat_needs_bos: bool = False

    @property
    def is_empty(self) -> bool:
        return self == Vocabulary(tokenizer_json="")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A language model. Tensors have Hugging Face's names and row order, whatever the format.

    `about` has what the publisher says of it (`name`, `license`, ...), under GGUF's `general.*` keys.
    """

    kind: ClassVar[Literal["language"]] = "language"

    format: str
    path: str
    config: DecoderConfig
    vocabulary: Vocabulary | None
    tensors: Mapping[str, StoredTensor]
    about: Mapping[str, Any] = field(default_factory=dict)
    # Set if the model has a vision tower. Nothing of it is read until this is called, which may raise.
    open_tower: "OpenTower | None" = None
    # Likewise for a multi-token head. It gives the tensors, under names that start with `mtp.`.
    open_head: OpenHead | None = None
    # A model whose files name a pooling also embeds. `dense` has the pipeline's tensors.
    pipeline: "EmbeddingPipeline | None" = None
    dense: Mapping[str, StoredTensor] = field(default_factory=dict)
    why_no_pipeline: str | None = None  # Set if jaxq cannot honour the pooling that the files name.


def by_rows(spec: Spec, read_rows: Callable[[int, int], Tensor], file: str) -> StoredTensor:
    return StoredTensor(spec, partial(read_rows, 0, spec.shape[0]), file, read_rows)


def stored_array(path: Path, offset: int, spec: jax.ShapeDtypeStruct, what: str) -> StoredTensor:
    """An array that lies in a file, row after row."""
    if spec.ndim != 2:
        return StoredTensor(spec, partial(read_array, path, offset, spec.shape, spec.dtype, what), str(path))

    def read_rows(start: int, stop: int) -> np.ndarray:
        first = offset + start * spec.shape[1] * spec.dtype.itemsize
        return read_array(path, first, (stop - start, spec.shape[1]), spec.dtype, what)

    return by_rows(spec, read_rows, str(path))


def empty_rows(spec: PackedWeight, rows: int) -> PackedWeight:
    weight = jax.tree.map(lambda leaf: np.empty((rows, leaf.shape[1]), leaf.dtype), spec)
    return replace(weight, shape=(rows, spec.shape[1]))


def spec_bytes(spec: Spec) -> int:
    return spec.nbytes if isinstance(spec, PackedWeight) else math.prod(spec.shape) * spec.dtype.itemsize


def read_each(tensors: Mapping[str, StoredTensor], doing: str = "Writing") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in turn, in host memory and the neutral layout, with progress shown."""
    with progress.task(doing, sum(tensor.nbytes for tensor in tensors.values())) as advance:
        for name, tensor in tensors.items():
            try:
                value = tensor.read()
            except MemoryError:
                size = f"{tensor.nbytes / 1e9:.1f} GB"
                raise JaxqError(
                    f"{tensor.file}: tensor {brief(name)}, {size}, is too large for memory"
                ) from None
            yield (
                name,
                jax.tree.map(np.asarray, value.neutral() if isinstance(value, PackedWeight) else value),
            )
            advance(tensor.nbytes)


def check_tensors(
    expected: Mapping[str, Sequence[int]],
    tensors: Mapping[str, StoredTensor],
    path: object,
    stored_name: Callable[[str], str] = str,
) -> None:
    """Raises unless the tensors are the model's, one for one in name and shape.

    `stored_name` gives a tensor's name in a format that has names of its own.
    """

    def named(name: str, *more: str) -> str:
        both = brief(name) if stored_name(name) == name else f"{brief(stored_name(name))} ({name})"
        return f"tensor {both} and {len(more)} more" if more else f"tensor {both}"

    mismatch = "the weights do not match the config"
    if missing := [name for name in expected if name not in tensors]:
        raise JaxqError(f"{path}: missing {named(*missing)}: {mismatch}")
    if unused := [name for name in tensors if name not in expected]:
        raise JaxqError(f"{tensors[unused[0]].file}: unused {named(*unused)}: {mismatch}")
    for name, shape in expected.items():
        if tuple(shape) != tuple(stored := tensors[name].spec.shape):
            raise JaxqError(
                f"{tensors[name].file}: {named(name)} has shape {list(stored)}, "
                f"but the config calls for {list(shape)}"
            )


def require_finite(tensor: Tensor, file: object, name: str) -> Tensor:
    """The tensor, unless one of its values or scales is infinite or NaN."""
    for leaf in jax.tree.leaves(tensor):
        if jnp.issubdtype(leaf.dtype, jnp.floating) and not _is_finite(leaf):
            part = "scales" if isinstance(tensor, PackedWeight) else "values"
            raise JaxqError(f"{file}: corrupt: tensor {brief(name)} has {part} that are not finite")
    return tensor


def finite_floats(name: str, tensor: StoredTensor) -> StoredTensor:
    """Each format checks its scales. A text model's dense tensors must be finite floats too."""
    if isinstance(tensor.spec, PackedWeight):
        return tensor
    if not jnp.issubdtype(tensor.spec.dtype, jnp.floating):
        raise JaxqError(
            f"{tensor.file}: tensor {brief(name)} is {tensor.spec.dtype}, but its scales or the "
            "`quantization` in config.json are missing"
        )

    def finite(read: Callable[..., Tensor], *rows: int) -> Tensor:
        return require_finite(read(*rows), tensor.file, name)

    read_rows = partial(finite, tensor.read_rows) if tensor.read_rows else None
    return StoredTensor(tensor.spec, partial(finite, tensor.read), tensor.file, read_rows)


def _is_finite(array: np.ndarray) -> bool:
    if array.itemsize != 2:
        return bool(np.isfinite(array).all())
    # NumPy is slow on 16-bit floats. As integers, infinity and the NaNs are the largest of each sign.
    infinity = int(np.array(np.inf, array.dtype).view(np.uint16))
    positive, negative = (int(array.view(kind).max(initial=0)) for kind in (np.int16, np.uint16))
    return positive < infinity and negative < 0x8000 + infinity
