"""An embedding model in jaxq's own container."""

import dataclasses
import os

from jaxq.fields import Fields
from jaxq.formats.checkpoint import Vocabulary
from jaxq.formats.embeddings.checkpoint import (
    POOLING_MODES,
    Dense,
    EmbeddingCheckpoint,
    EmbeddingPipeline,
    Scoring,
)
from jaxq.formats.embeddings.encoders import encoder_config, find_encoder
from jaxq.formats.orbax.model import from_store, to_store
from jaxq.formats.orbax.store import INDEX, Store, open_store, write_store
from jaxq.models.encoders.encoder import EncoderConfig

KIND = "embedding"

_TOKENIZER = "tokenizer.json"


def write_orbax(checkpoint: EmbeddingCheckpoint, path: str | os.PathLike[str], overwrite: bool) -> None:
    if isinstance(checkpoint.config, EncoderConfig):
        network = {"config": dataclasses.asdict(checkpoint.config), "about": checkpoint.about}
        texts = {_TOKENIZER: checkpoint.vocabulary.tokenizer_json} if checkpoint.vocabulary else {}
    else:
        decoder = to_store(checkpoint.decoder())
        network, texts = dict(decoder.description), dict(decoder.texts)
    description = {**network, "pipeline": dataclasses.asdict(checkpoint.pipeline)}
    store = Store(kind=KIND, description=description, texts=texts, tensors=checkpoint.tensors)
    write_store(path, store, overwrite, [checkpoint.path])


def open_orbax(path: str | os.PathLike[str]) -> EmbeddingCheckpoint:
    store = open_store(path)
    description = Fields(store.description, f"{path}/{INDEX}")
    config, pipeline = description.child("config"), read_pipeline(store, path)
    if not (family := find_encoder(config)):
        return EmbeddingCheckpoint.of_decoder(from_store(store, path), pipeline)
    return EmbeddingCheckpoint(
        format="orbax",
        path=str(path),
        config=encoder_config(family, config),
        vocabulary=Vocabulary(tokenizer_json=store.texts.get(_TOKENIZER, "")),
        tensors=store.tensors,
        pipeline=pipeline,
        about=description.child("about").values,
    )


def read_pipeline(store: Store, path: str | os.PathLike[str]) -> EmbeddingPipeline:
    fields = Fields(store.description, f"{path}/{INDEX}").child("pipeline")
    unknown = fields.error("it has a setting that this jaxq does not know; upgrade jaxq")
    pooling = tuple(fields.items("pooling", str))
    if not set(pooling) <= set(POOLING_MODES):
        raise unknown
    try:
        dense = tuple(Dense(**layer.values) for layer in fields.children("dense"))
        scoring = Scoring(**fields.child("scoring").values) if "scoring" in fields else None
        return EmbeddingPipeline(**{**fields.values, "pooling": pooling, "dense": dense, "scoring": scoring})
    except TypeError:
        raise unknown from None
