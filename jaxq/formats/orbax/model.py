"""A language model in jaxq's own container."""

import dataclasses
import os
from functools import cache, partial
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import Checkpoint, Vocabulary
from jaxq.formats.configs import make_config, unknown_architecture
from jaxq.formats.mtp.tensors import HEAD_PREFIX, checked_head
from jaxq.formats.orbax.store import INDEX, Store, open_store
from jaxq.formats.vision.orbax import TOWER_PREFIX, describe_tower, open_stored_tower, with_tuples
from jaxq.models.language.families import FAMILIES
from jaxq.models.layers.rope import Divided, Llama3, LongRope, Proportional, Yarn
from jaxq.models.parameters import under

KIND = "language"

_SCALINGS: dict[str, Any] = {
    "yarn": Yarn,
    "llama3": Llama3,
    "divided": Divided,
    "longrope": LongRope,
    "proportional": Proportional,
}
_TEXTS = {"tokenizer_json": "tokenizer.json", "chat_template": "chat_template.jinja"}


def to_store(checkpoint: Checkpoint) -> Store:
    config = dataclasses.asdict(checkpoint.config)
    for kind, scaling in _SCALINGS.items():
        if isinstance(checkpoint.config.rope_scaling, scaling):
            config["rope_scaling"]["kind"] = kind
    tokens = dataclasses.asdict(checkpoint.vocabulary) if checkpoint.vocabulary else {}
    texts = {file: text for field, file in _TEXTS.items() if (text := tokens.pop(field, None)) is not None}
    description = {"config": config, "tokens": tokens, "about": checkpoint.about}
    tensors = dict(checkpoint.tensors)
    if checkpoint.open_tower:
        tower = checkpoint.open_tower()
        description["vision"] = describe_tower(tower)
        tensors |= {TOWER_PREFIX + name: tensor for name, tensor in tower.tensors.items()}
    if checkpoint.open_head:
        tensors |= checkpoint.open_head()
    return Store(kind=KIND, description=description, texts=texts, tensors=tensors)


def open_orbax(path: str | os.PathLike[str]) -> Checkpoint:
    store = open_store(path)
    if store.kind != KIND:
        raise JaxqError(f"{path}/{INDEX}: it holds a model of kind {brief(store.kind)}, not a language model")
    return from_store(store, path)


def from_store(store: Store, path: str | os.PathLike[str]) -> Checkpoint:
    description = Fields(store.description, f"{path}/{INDEX}")
    if (model_type := description.child("config").text("model_type")) not in FAMILIES:
        raise unknown_architecture(description, model_type, FAMILIES)
    try:
        config = with_tuples(description.child("config"))
        if config["rope_scaling"] is not None:
            scaling = with_tuples(description.child("config").child("rope_scaling"))
            config["rope_scaling"] = _SCALINGS[scaling.pop("kind")](**scaling)
        decoder = make_config(FAMILIES[model_type], config, description)
        texts: dict[str, Any] = {
            field: store.texts[file] for field, file in _TEXTS.items() if file in store.texts
        }
        vocabulary = Vocabulary(**texts, **with_tuples(description.child("tokens"))) if texts else None
    except (KeyError, TypeError) as error:
        raise description.error(
            f"it has a setting that this jaxq does not know ({error}); upgrade jaxq"
        ) from None
    open_tower = None
    if "vision" in description:
        own = under(TOWER_PREFIX, store.tensors)
        open_tower = cache(partial(open_stored_tower, str(path), description.child("vision"), own, decoder))
    head = {name: tensor for name, tensor in store.tensors.items() if name.startswith(HEAD_PREFIX)}
    return Checkpoint(
        format="orbax",
        path=str(path),
        config=decoder,
        vocabulary=vocabulary,
        tensors={
            name: t for name, t in store.tensors.items() if not name.startswith((TOWER_PREFIX, HEAD_PREFIX))
        },
        open_tower=open_tower,
        open_head=cache(partial(checked_head, head, decoder, path)) if head else None,
        about=description.child("about").values,
    )
