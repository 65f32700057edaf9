"""Turns a server's entries into offers: each model's options, its share of memory, and how it is loaded."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jaxq import formats, sources
from jaxq.engine.runner.cache_plan import plan_cache
from jaxq.engine.watchdog import Watchdog
from jaxq.errors import JaxqError
from jaxq.formats.hub.download import downloads_forbidden, locate_file
from jaxq.image import loading as image
from jaxq.image.model import ImageModel
from jaxq.pooling import loading as pooling
from jaxq.pooling.model import EmbeddingModel, PoolingModel
from jaxq.pooling.reranker import Reranker
from jaxq.runtime import memory
from jaxq.runtime.loaded import LoadedModel
from jaxq.runtime.options import OWN_DRAFTERS, LoadOptions
from jaxq.runtime.placement import device_bytes, splits
from jaxq.runtime.random_weights import PREFIX
from jaxq.serve.catalogue import Catalogue, Offer
from jaxq.serve.on_demand.entries import ModelEntry, folder_entries
from jaxq.serve.on_demand.loader import Loader
from jaxq.serve.worker import ServingOptions, Worker
from jaxq.text import loading as language
from jaxq.text.head_loading import prepare_head

# Without `--max-loaded`, caches are sized so that this many small models fit together.
_USUAL_MODELS = 3

_log = logging.getLogger("jaxq.serve")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnDemandSettings:
    """`entries` are fetched at the start, and those named in `preloaded` are loaded. `flags` are for all."""

    entries: Sequence[ModelEntry] = ()
    folders: Sequence[Path] = ()
    preloaded: Collection[str] = ()
    flags: LoadOptions = dataclasses.field(default_factory=LoadOptions)
    serving: Callable[[str], ServingOptions] = lambda name: ServingOptions()
    max_loaded: int | None = None
    idle_seconds: float | None = None


class OnDemand:
    def __init__(self, settings: OnDemandSettings, watchdog: Watchdog | None = None) -> None:
        self._settings, self._watchdog = settings, watchdog
        self._budget = 0  # The most memory that has been seen free.
        self._seen: set[str] = set()  # The names and the paths that are offered.
        self._scanning = threading.Lock()
        self.loader = Loader(settings.max_loaded, settings.idle_seconds, self._has_memory)

    def start(self, catalogue: Catalogue) -> None:
        """Only here is anything downloaded. A model that was named must open, while a folder's may fail."""
        for entry in map(_fetched, self._settings.entries):
            self._offer(catalogue, entry, self._open(entry)[0])
        self._scan(catalogue)
        catalogue.find_new_offers = partial(self._scan, catalogue)
        for name in self._settings.preloaded:
            catalogue.load_now(name)

    def _scan(self, catalogue: Catalogue) -> None:
        with self._scanning, downloads_forbidden():
            for entry in self._in_folders():
                if self._seen.isdisjoint([entry.name, entry.source]):
                    try:
                        self._offer(catalogue, entry, self._open(entry)[0])
                    except JaxqError as error:
                        _log.warning(f"{entry.name} cannot be opened: {error}")
                        self._offer(catalogue, entry, None, str(error))

    def _in_folders(self) -> list[ModelEntry]:
        entries = []
        for folder in self._settings.folders:
            with contextlib.suppress(JaxqError):  # It was there at the start. Its loaded models still answer.
                entries += folder_entries(folder)
        return entries

    def _offer(
        self, catalogue: Catalogue, entry: ModelEntry, checkpoint: Any, error: str | None = None
    ) -> None:
        """The checkpoint is not kept: each load opens the files as they then are."""
        serving = self._settings.serving(entry.name)
        serving = dataclasses.replace(
            serving, dialect=entry.dialect or serving.dialect, sampling={**serving.sampling, **entry.sampling}
        )
        types, details = _FORESEEN[checkpoint.kind](checkpoint) if checkpoint else ([], {})
        adapters = entry.adapter_names if Worker in types else []
        path = None if entry.source.startswith(PREFIX) else Path(entry.source)
        offer = Offer(partial(self._plan, entry), serving, types, details, adapters, path, error)
        catalogue.offer(entry.name, offer)
        self._seen |= {entry.name, entry.source, *adapters}

    def _open(self, entry: ModelEntry) -> tuple[Any, LoadOptions]:
        """A flag goes to each model that generates and takes it. An embedding model runs as it is stored."""
        flags, own = self._settings.flags, {name: getattr(entry.options, name) for name in entry.given}
        checkpoint = sources.open_any(entry.source, dataclasses.replace(flags, **own))
        kind = sources.KINDS[checkpoint.kind]
        if refused := [name for name in entry.options.given() if name not in kind.options]:
            raise JaxqError(f"{entry.name} is {kind.title}: leave out its {' and '.join(refused)}")
        if checkpoint.kind == "language":
            checkpoint = language.with_parts(checkpoint, entry.options)
        flags = flags.only(kind.options if kind.generates else ())
        if flags.context:
            flags = dataclasses.replace(flags, context=min(flags.context, checkpoint.config.longest_context))
        return checkpoint, dataclasses.replace(flags, **own)

    @downloads_forbidden()
    def _plan(self, entry: ModelEntry) -> tuple[int, Callable[[], LoadedModel]]:
        checkpoint, options = self._open(entry)
        self._budget = max(self._budget, memory.free_bytes())
        shares = (self._settings.max_loaded or _USUAL_MODELS) + 1  # One share is for the steps themselves.
        nbytes, options = _SIZED[checkpoint.kind](checkpoint, options, self._budget, shares)
        return nbytes, partial(self._load, checkpoint, options)

    @downloads_forbidden()
    def _load(self, checkpoint: Any, options: LoadOptions) -> LoadedModel:
        model = sources.load_opened(checkpoint, options)
        if self._watchdog and model.kind == "language":
            model.engine.watch(self._watchdog)
        return model

    def _has_memory(self, needed: int, taken: int) -> bool:
        """A CPU's cache takes memory only as it fills, so what is free now is not all that counts."""
        return needed + taken <= self._budget and needed <= memory.free_bytes()


def _fetched(entry: ModelEntry) -> ModelEntry:
    """The entry with paths in place of names, so that every load reads the same commit."""
    options = entry.options
    source, parts = entry.source, [name for name, _ in options.parts]
    if not source.startswith(PREFIX):
        located = formats.locate(source, options.revision, without=parts)
        source = str(located.absolute() if isinstance(located, Path) else located)
    draft = options.speculate
    options = dataclasses.replace(
        options,
        revision=None,
        adapters=tuple((name, str(locate_file(one))) for name, one in options.adapters),
        speculate=draft if draft in (None, *OWN_DRAFTERS) else str(formats.locate(str(draft))),
    )
    return dataclasses.replace(entry, source=source, options=options)


def _pooling_types(checkpoint: Any) -> list[type]:
    if checkpoint.pipeline is None:
        return []
    return [Reranker if checkpoint.pipeline.scoring else EmbeddingModel]


# For each kind, what a model will be served as, and what /v1/models says of it before it is loaded.
_FORESEEN: dict[str, Callable[[Any], tuple[list[type], dict[str, Any]]]] = {
    "language": lambda checkpoint: (
        [Worker, *_pooling_types(checkpoint)],
        {"kind": "language", "vision": checkpoint.open_tower is not None},
    ),
    "embedding": lambda checkpoint: (
        [PoolingModel, *_pooling_types(checkpoint)],
        {"kind": Reranker.task if checkpoint.pipeline.scoring else EmbeddingModel.task},
    ),
    "image": lambda checkpoint: ([ImageModel], {"kind": "image"}),
}


def _sized_language(
    checkpoint: Any, options: LoadOptions, budget: int, shares: int
) -> tuple[int, LoadOptions]:
    """The cache gets one share of what the weights leave, so its size does not depend on other models."""
    placed = options.on_devices(language.default_mesh)
    module, tensors = language.prepare(checkpoint, placed)
    divided = splits(module, placed)
    weights = sum(device_bytes(tensor.spec, placed, divided.get(name)) for name, tensor in tensors.items())
    with contextlib.suppress(JaxqError):  # A model whose tower is unusable still takes text.
        if checkpoint.open_tower:
            tower = checkpoint.open_tower().tensors.values()  # It takes as much again to run.
            weights += 2 * sum(device_bytes(tensor.spec, placed) for tensor in tower)
    if head := prepare_head(checkpoint, placed):
        weights += head.nbytes
    plan = plan_cache(module, placed, (budget - weights) // shares, checkpoint.path)
    if weights + plan.nbytes > budget:  # Refused now, so that no other model is unloaded in vain.
        raise JaxqError(
            f"{checkpoint.path} needs {(weights + plan.nbytes) / 1e9:.2f} GB of memory, and the server has "
            f"{budget / 1e9:.2f} GB: choose a smaller --quantize, a shorter --context, or another model"
        )
    return weights + plan.nbytes, dataclasses.replace(
        options, cache_memory=options.cache_memory or plan.nbytes
    )


def _sized_embedding(
    checkpoint: Any, options: LoadOptions, budget: int, shares: int
) -> tuple[int, LoadOptions]:
    tensors = pooling.quantized_checkpoint(checkpoint, options).tensors
    return sum(device_bytes(tensor.spec, options) for tensor in tensors.values()), options


def _sized_image(checkpoint: Any, options: LoadOptions, budget: int, shares: int) -> tuple[int, LoadOptions]:
    """A pipeline that is larger than the memory may still load, by keeping its encoders elsewhere."""
    tensors = image.prepare(checkpoint, options)[1].tensors
    return min(sum(device_bytes(tensor.spec, options) for tensor in tensors.values()), budget), options


# For each kind, the bytes that a model needs on each device, and the options that hold it to them.
_SIZED = {"language": _sized_language, "embedding": _sized_embedding, "image": _sized_image}
