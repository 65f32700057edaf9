"""A decoder that stays in its checkpoint. Each part is read onto the devices for as long as it is in use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
from flax import nnx

from jaxq.formats.checkpoint import StoredTensor, Tensor
from jaxq.models.language.blocks import Block
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.decoder import Decoder, abstract_decoder
from jaxq.runtime import weights
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.placement import to_device
from jaxq.text.loading import set_context
from jaxq.training.decoder_parts import DecoderParts, Stream, advance, embed
from jaxq.training.devices import Devices
from jaxq.training.scratch import LazySequence, Scratch
from jaxq.training.taps import with_values


@dataclass(frozen=True)
class StoredDecoder:
    """`options` have no mesh, since each of `devices` gets the whole of a part. RoPE may follow `context`."""

    config: DecoderConfig
    tensors: Mapping[str, StoredTensor]
    options: LoadOptions
    context: int
    devices: Devices

    @cached_property
    def abstract(self) -> DecoderParts:
        """The parts, without their weights."""
        module = abstract_decoder(self.config, self.options.compute_dtype)
        set_context(module, self.context)
        weights.configure(module, self.options)
        return DecoderParts.of(module)

    @property
    def blocks(self) -> LazySequence[Block]:
        pairs = zip(self.abstract.blocks, self.abstract.split(self.tensors), strict=False)
        return LazySequence([partial(self._filled, block, tensors) for block, tensors in pairs])

    def embed_and_head(self) -> Decoder:
        return self._filled(self.abstract.embed_and_head, self.abstract.split(self.tensors)[-1])

    def placed(self, tensor: Tensor) -> Any:
        return self.devices.copied(to_device(tensor, self.options))

    def first_streams(self, batches: Sequence[jax.Array], scratch: Scratch) -> LazySequence[Stream]:
        return scratch.keep_each(map(partial(embed, self.embed_and_head()), batches))

    def _filled[M: nnx.Module](self, part: M, tensors: Mapping[str, StoredTensor]) -> M:
        return with_values(part, {name: self.placed(tensor.read()) for name, tensor in tensors.items()})


def next_streams(block: Block, streams: Sequence[Stream], scratch: Scratch) -> LazySequence[Stream]:
    # Without waiting, the next block would be read while this one is still in use.
    return scratch.keep_each(jax.block_until_ready(advance(block, *stream)) for stream in streams)
