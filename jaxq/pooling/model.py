"""The embedding model that `jaxq.load` gives, and what it shares with a reranker."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from jaxq.errors import ContextLengthError, JaxqError
from jaxq.fields import brief, checked_integer
from jaxq.formats.checkpoint import StoredTensor, Vocabulary
from jaxq.formats.embeddings.checkpoint import EmbeddingCheckpoint
from jaxq.formats.model_card import AS_LOADED
from jaxq.formats.writing import format_for, write_embedding
from jaxq.pooling.batches import TextRow
from jaxq.pooling.networks import Network
from jaxq.pooling.pooling import Head
from jaxq.runtime.distributed.hosts import write_on_first_host
from jaxq.runtime.loaded import LoadedModel
from jaxq.runtime.weights import stored_tensors
from jaxq.text.prompts import Prompts, is_batch, token_ids
from jaxq.text.tokenizer.tokenizer import Tokenizer

# A long list runs in groups of about so many tokens. That bounds memory, and lets a server take turns.
_GROUP_TOKENS = 8192
# Of a long text that is to be cut, this many characters are tokenized first, and twice as many if need be.
_FIRST_CHARACTERS = 2**14
# Cutting a text's characters changes the tokens beside the cut, and never this many.
_TOKENS_A_CUT = 64
# The size of cl100k_base. Its first ids are " and #, with which texts begin, and are other models' BOS.
_OPENAI_VOCABULARY = 100_277
_REMEDY = "split it, or embed its start by setting truncate; the server has --truncate-embeddings"

Text = str | Sequence[int]


class Truncation(NamedTuple):
    """A longer text keeps `length` tokens, its special ones among them."""

    length: int
    keeps_end: bool = False


class TextTooLongError(ContextLengthError):
    def __init__(self, size: str, context: int, remedy: str = _REMEDY) -> None:
        JaxqError.__init__(self, f"{size}, but the context holds {context}: {remedy}")


class PoolingModel(LoadedModel):
    """What an embedding model and a reranker share. Of its members, `context`, `tokenizer`, `module` (the
    Flax NNX network) and `save` are for users.
    """

    kind = "embedding"
    task: ClassVar[str]

    def __init__(
        self, network: Network, checkpoint: EmbeddingCheckpoint, decoder: LoadedModel | None = None
    ) -> None:
        """`decoder` is the language model under the network, if it is to be closed with this one."""
        self.network, self.module, self.context = network, network.module, network.context
        self.pipeline, self.width, self.source = checkpoint.pipeline, checkpoint.width, checkpoint.path
        self.tokenizer = Tokenizer(checkpoint.vocabulary or Vocabulary(tokenizer_json=""), checkpoint.path)
        self.prompts = Prompts(self.tokenizer, self.context)
        self._checkpoint, self._head, self._decoder = checkpoint, Head(checkpoint), decoder

    def save(
        self, path: str | os.PathLike[str], *, format: str | None = None, overwrite: bool = False
    ) -> None:
        """Writes the module's present weights, with the pooling: as Orbax, or in the `format` `"hf"`."""
        checkpoint, chosen = self._checkpoint, format_for(path, format)

        def write(tensors: Mapping[str, StoredTensor]) -> None:
            write_embedding(checkpoint.with_tensors(tensors), path, chosen, overwrite, AS_LOADED)

        write_on_first_host(write, stored_tensors(self.module, like=checkpoint.network_tensors()))

    def outputs(self, rows: Sequence[TextRow], dimensions: int | None = None) -> np.ndarray:
        """float32 `[len(rows), width]`, for rows that have been checked."""
        vectors = np.empty((len(rows), dimensions or self.width), np.float32)
        for group in self.groups(rows):
            vectors[group] = self._head(self.network.pooled([rows[index] for index in group]), dimensions)
        if not np.isfinite(vectors).all():
            raise FloatingPointError("a result is not finite: load the model with dtype float32")
        return vectors

    @staticmethod
    def groups(rows: Sequence[TextRow]) -> Iterator[list[int]]:
        """The indices of `rows`, in groups. Each has texts of all lengths, which pack best."""
        group, tokens = list[int](), 0
        for index, row in enumerate(rows):
            if tokens >= _GROUP_TOKENS:
                yield group
                group, tokens = [], 0
            group.append(index)
            tokens += len(row.ids)
        if group:
            yield group

    def details(self) -> dict[str, Any]:
        """For a server's list of models."""
        return {"reranks": True} if self.pipeline.scoring else {"dimensions": self.width}

    def cased(self, text: str) -> str:
        return text.lower() if self.pipeline.lowercase else text

    def enough_of(self, text: str, tokens: int, keeps_end: bool = False) -> str:
        """Tokenizing takes a hundred times the text's memory, so most of what will be cut is left out."""
        size = _FIRST_CHARACTERS
        while size < len(text):
            part = text[-size:] if keeps_end else text[:size]
            if len(self.tokenizer.encode(part)) > tokens + _TOKENS_A_CUT:
                return part
            size *= 2
        return text

    def _release(self) -> None:
        if self._decoder:
            self._decoder.close()


class EmbeddingModel(PoolingModel):
    """Made by `jaxq.load`. An embedding has `width` numbers, and a text at most `context` tokens.

    All from `checked` on is for jaxq's own use.
    """

    task = "embedding"

    def embed(
        self,
        texts: Text | Iterable[Text],
        *,
        input_type: Literal["query", "document"] | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> np.ndarray:
        """float32 `[len(texts), width]`, or `[width]` for a lone text. A text may be given as its token ids.

        `input_type` puts the model's prompt for a query or a document before each text, and `prompt` one of
        your own. `dimensions` keeps the first so many numbers, which suits models that were trained for it.
        A text that is longer than the context is refused, or with `truncate` loses its end.
        """
        given = listed("texts", texts)
        is_single = not is_batch(given)
        cut = Truncation(self.context) if truncate else None
        rows = self.checked([given] if is_single else given, dimensions, cut, input_type, prompt)
        vectors = self.outputs(rows, dimensions)
        return vectors[0] if is_single else vectors

    def rerank(self, *arguments: object, **options: object) -> np.ndarray:
        raise JaxqError(
            f"{self.tokenizer.source} is an embedding model, which cannot rerank: "
            "load a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2"
        )

    def checked(
        self,
        texts: Sequence[Text],
        dimensions: Any,
        cut: Truncation | None = None,
        input_type: str | None = None,
        prompt: str | None = None,
    ) -> list[TextRow]:
        """Each text's ids. Raises unless all can run."""
        if dimensions is not None:
            checked_integer("dimensions", dimensions, 1, self.width)
        chosen = self._prompt(input_type, prompt)
        if chosen and (input_type or prompt) and not all(isinstance(text, str) for text in texts):
            raise JaxqError("token ids run as they are, with no prompt: give text, or leave the prompt out")
        return [TextRow(self._ids(text, chosen, f"input {index}", cut)) for index, text in enumerate(texts)]

    def doubt_about(self, ids: list[int]) -> str | None:
        """Why `ids` may be another tokenizer's, or None. Only the special tokens around a text can tell."""
        if not self.tokenizer.has_text:
            return None
        before, _, after = self._split(ids)
        if (before, after) != self._special_ids:
            form = ", ".join(map(str, [*self._special_ids[0], "...", *self._special_ids[1]]))
            return f"this model's own ids have the form [{form}]"
        if not after and max(before, default=0) < _OPENAI_VOCABULARY:
            return "nothing marks this model's own ids"
        return None

    @functools.cached_property
    def _special_ids(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before every text, and those that it puts after."""
        if not self.tokenizer.has_text:
            return [], []
        whole, bare = self.tokenizer.encode("a"), self.tokenizer.encode("a", add_special_tokens=False)
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    def _split(self, ids: list[int]) -> tuple[list[int], list[int], list[int]]:
        """`ids` as the special tokens before the text, the text's own, and the special tokens after it."""
        before, after = self._special_ids
        start = len(before) if ids[: len(before)] == before else 0
        stop = len(ids) - len(after) if ids[start:][len(ids) - start - len(after) :] == after else len(ids)
        return ids[:start], ids[start:stop], ids[stop:]

    def _truncated(self, ids: list[int], cut: Truncation) -> list[int]:
        if len(ids) <= cut.length:
            return ids
        before, inner, after = self._split(ids)
        if (room := cut.length - len(before) - len(after)) < 1:
            raise JaxqError(f"a text cut to {cut.length} tokens would hold only special ones: allow more")
        return before + (inner[-room:] if cut.keeps_end else inner[:room]) + after

    def _prompt(self, input_type: str | None, prompt: str | None) -> str:
        if input_type not in (None, "query", "document"):
            raise JaxqError(f"input_type is {brief(input_type)}: give 'query' or 'document'")
        if prompt is None:
            prompt = self.pipeline.prompts.get(input_type or "", self.pipeline.prompt)
        elif not isinstance(prompt, str):
            raise JaxqError(f"prompt is {brief(prompt)}: give a string")
        if prompt and not self.pipeline.pools_prompt:
            raise JaxqError(
                f"{self.tokenizer.source} sets include_prompt to false, which jaxq does not support: "
                "embed without a prompt"
            )
        return prompt

    def _ids(self, text: Text, prompt: str, name: str, cut: Truncation | None) -> list[int]:
        size = self._checkpoint.config.vocab_size
        if isinstance(text, str):
            whole = self.cased(prompt + text)
            try:
                ids = (
                    self.tokenizer.encode(self.enough_of(whole, *cut))
                    if cut
                    else self.prompts.encode_text(whole)
                )
            except ContextLengthError:
                raise TextTooLongError(f"{name} has {len(text):,} characters", self.context) from None
        else:
            ids = token_ids(text)
        if not ids:
            raise JaxqError(f"{name} is empty: give at least one token")
        if cut:
            ids = self._truncated(ids, cut)
        if len(ids) > self.context:
            raise TextTooLongError(f"{name} has {len(ids)} tokens", self.context)
        if outside := [token for token in (min(ids), max(ids)) if not 0 <= token < size]:
            raise JaxqError(
                f"{name} has the token {outside[0]}, outside the vocabulary: "
                f"give text, or this model's own ids, from 0 to {size - 1}"
            )
        return ids


def listed(name: str, texts: Any) -> Any:
    """A text, or a list of whatever `texts` yields: it may be a generator, or a column of a table."""
    if isinstance(texts, bytes | Mapping | set) or not isinstance(texts, Iterable):
        raise JaxqError(f"{name} is {brief(texts)}: give a string, or a list of strings")
    return texts if isinstance(texts, str) else list(texts)
