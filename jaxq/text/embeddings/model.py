"""The embedding model that `jaxq.load` gives."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from jaxq.errors import ContextLengthError, JaxqError
from jaxq.fields import brief
from jaxq.formats.checkpoint import StoredTensor, Vocabulary
from jaxq.formats.embeddings.checkpoint import EmbeddingCheckpoint
from jaxq.formats.embeddings.orbax import require_orbax, write_orbax
from jaxq.formats.writing import format_for
from jaxq.runtime.hosts import write_on_first_host
from jaxq.runtime.weights import stored_tensors
from jaxq.text.embeddings.networks import Network, Rows
from jaxq.text.embeddings.pooling import Head, Pool
from jaxq.text.prompts import Prompts, is_batch, token_ids
from jaxq.text.tokenizer import Tokenizer

# A long list runs in groups of about so many tokens. That bounds memory, and lets a server take turns.
_GROUP_TOKENS = 8192

Text = str | Sequence[int]


class EmbeddingModel:
    """Made by `jaxq.load`. An embedding has `width` numbers, and a text at most `context` tokens.

    `module` is the Flax NNX network. `network`, `checked` and `groups` are for jaxq's own use.
    """

    def __init__(self, network: Network, checkpoint: EmbeddingCheckpoint) -> None:
        self.network, self._checkpoint, self._head = network, checkpoint, Head(checkpoint)
        self.module, self.context, self.width = network.module, network.context, checkpoint.width
        self.tokenizer = Tokenizer(checkpoint.vocabulary or Vocabulary(tokenizer_json=""), checkpoint.path)
        self._prompts = Prompts(self.tokenizer, self.context)

    def embed(self, texts: Text | Iterable[Text], *, dimensions: int | None = None) -> np.ndarray:
        """float32 `[len(texts), width]`, or `[width]` for a lone text. A text may be given as its token ids.

        `dimensions` keeps the first so many numbers, which suits models that were trained for it.
        """
        listed: Any = _listed(texts)
        is_single = not is_batch(listed)
        rows = self.checked([listed] if is_single else listed, dimensions)
        vectors = np.empty((len(rows), dimensions or self.width), np.float32)
        for group in self.groups(rows):
            pools = [Pool(self._checkpoint.config.hidden_size) for _ in group]
            for index, states in self.network.states([rows[index] for index in group]):
                pools[index].add(states)
            vectors[group] = self._head(pools, dimensions)
        if not np.isfinite(vectors).all():
            raise FloatingPointError("an embedding is not finite: load the model with dtype float32")
        return vectors[0] if is_single else vectors

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the module's present weights, with the pooling, as an Orbax checkpoint."""
        checkpoint = self._checkpoint
        require_orbax(format_for(path), checkpoint.path)

        def write(tensors: Mapping[str, StoredTensor]) -> None:
            write_orbax(checkpoint.with_tensors(tensors), path, overwrite)

        write_on_first_host(write, stored_tensors(self.module, like=checkpoint.network_tensors()))

    def checked(self, texts: Sequence[Text], dimensions: Any) -> list[list[int]]:
        """Each text's ids. Raises unless all can run: nothing is ever cut to fit."""
        is_count = isinstance(dimensions, Integral) and not isinstance(dimensions, bool)
        if dimensions is not None and not (is_count and 1 <= dimensions <= self.width):
            raise JaxqError(f"dimensions is {brief(dimensions)}: give a whole number from 1 to {self.width}")
        return [self._ids(text, f"input {index}") for index, text in enumerate(texts)]

    @staticmethod
    def groups(rows: Rows) -> Iterator[list[int]]:
        """The indices of `rows`, in groups of like length."""
        group, tokens = list[int](), 0
        for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
            if tokens >= _GROUP_TOKENS:
                yield group
                group, tokens = [], 0
            group.append(index)
            tokens += len(rows[index])
        if group:
            yield group

    def _ids(self, text: Text, name: str) -> list[int]:
        pipeline, size = self._checkpoint.pipeline, self._checkpoint.config.vocab_size
        if isinstance(text, str):
            whole = pipeline.prompt + text
            try:
                ids = self._prompts.encode_text(whole.lower() if pipeline.lowercase else whole)
            except ContextLengthError:
                raise ContextLengthError(f"{name} has {len(text):,} characters", self.context) from None
        else:
            ids = token_ids(text)
        if not ids:
            raise JaxqError(f"{name} is empty: give at least one token")
        if len(ids) > self.context:
            raise ContextLengthError(f"{name} has {len(ids)} tokens", self.context)
        if outside := [token for token in (min(ids), max(ids)) if not 0 <= token < size]:
            raise JaxqError(
                f"{name} has the token {outside[0]}, outside the vocabulary: "
                f"give text, or this model's own ids, from 0 to {size - 1}"
            )
        return ids


def _listed(texts: Any) -> Any:
    """A text, or a list of whatever `texts` yields: it may be a generator, or a column of a table."""
    if isinstance(texts, bytes | Mapping | set) or not isinstance(texts, Iterable):
        raise JaxqError(f"texts is {brief(texts)}: give a string, or a list of strings")
    return texts if isinstance(texts, str) else list(texts)
