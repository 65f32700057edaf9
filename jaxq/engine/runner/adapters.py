"""The LoRA adapters that an engine's requests choose from."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.checkpoint import Vocabulary, require_finite
from jaxq.models.language.adapters import NO_ADAPTER, AdapterStack, with_adapters
from jaxq.models.language.decoder import Decoder
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.placement import description, to_device

if TYPE_CHECKING:  # The engine runs without the packages that read adapters.
    from jaxq.formats.adapters.lora import StoredLoRA

# Each adapter's updates by layer. One with no name always applies.
StoredAdapters = Mapping[str | None, Mapping[str, "StoredLoRA"]]


class Adapters:
    """Until `place` is called, the factors are descriptions.

    `vocabularies` are those of the adapters that bring a chat template or a tokenizer of their own.
    """

    def __init__(
        self,
        stored: StoredAdapters,
        options: LoadOptions,
        vocabularies: Mapping[str | None, Vocabulary] | None = None,
    ) -> None:
        self.names, self.stored, self._options = tuple(stored), stored, options
        self.vocabularies = dict(vocabularies or {})
        self._factors: dict[str, Any] = {}
        for layer in dict.fromkeys(layer for updates in stored.values() for layer in updates):
            updates = [own[layer] for own in stored.values() if layer in own]
            rank, (rows, columns) = max(update.rank for update in updates), updates[0].shape
            shapes = (len(stored), rank, columns), (len(stored), rows, rank)
            self._factors[layer] = [
                description(jax.ShapeDtypeStruct(one, np.float32), options) for one in shapes
            ]

    @property
    def nbytes(self) -> int:
        """On each device."""
        return sum(factor.size * factor.dtype.itemsize for factor in jax.tree.leaves(self._factors))

    def place(self) -> None:
        for layer, described in self._factors.items():
            down, up = (np.zeros(factor.shape, np.float32) for factor in described)
            for index, updates in enumerate(self.stored.values()):
                if update := updates.get(layer):
                    own = [require_finite(part.read(), part.file, layer) for part in (update.down, update.up)]
                    down[index, : update.rank] = own[0]
                    up[index, :, : update.rank] = np.asarray(own[1], np.float32) * update.scale
            self._factors[layer] = [to_device(factor, self._options) for factor in (down, up)]

    def applied(self, decoder: Decoder) -> Decoder:
        stacks = {layer: AdapterStack(*factors) for layer, factors in self._factors.items()}
        return with_adapters(decoder, stacks) if stacks else decoder

    def index(self, name: object) -> int:
        """What a step calls the adapter that a request names."""
        if isinstance(name, str | None) and name in self.names:
            return self.names.index(name)
        if name is None:
            return NO_ADAPTER
        if None in self.names:
            remedy = "this model's adapter always applies, so leave the name out"
        elif self.names:
            remedy = f"choose from {', '.join(map(str, self.names))}"
        else:
            remedy = "load the model with adapters (--adapter NAME=SOURCE)"
        raise JaxqError(f"there is no adapter {brief(name)}: {remedy}")


NO_ADAPTERS = Adapters({}, LoadOptions())
