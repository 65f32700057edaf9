"""From a language model's checkpoint to another: rounded, merged with an adapter, or only repacked."""

import dataclasses

from jaxq.errors import JaxqError
from jaxq.formats.adapters import open_adapter
from jaxq.formats.checkpoint import Checkpoint
from jaxq.formats.model_card import History
from jaxq.formats.tensors.repack import with_float16_scales
from jaxq.formats.writing import text_format, write_checkpoint
from jaxq.quantize.merging import in_words, merged
from jaxq.runtime.options import LoadOptions, Source
from jaxq.text.loading import quantized_checkpoint


def convert(
    checkpoint: Checkpoint,
    out: Source,
    format: str,
    options: LoadOptions,
    overwrite: bool,
    round_scales: bool,
) -> str | None:
    """Gives what there is to say of a merged adapter."""
    text_format(format, out)
    recipe = options.recipe and options.recipe.for_format(format, checkpoint.tensors, checkpoint.config)
    options, outcome = dataclasses.replace(options, recipe=recipe), None
    if options.adapters:
        checkpoint, outcome = _merged(checkpoint, options)
    else:
        checkpoint = quantized_checkpoint(checkpoint, options)
    if round_scales:
        tensors = {name: with_float16_scales(name, tensor) for name, tensor in checkpoint.tensors.items()}
        checkpoint = dataclasses.replace(checkpoint, tensors=tensors)
    write_checkpoint(checkpoint, out, format, overwrite, history_of(options, round_scales))
    return outcome


def history_of(options: LoadOptions, round_scales: bool = False) -> History:
    """For the card of a model that these options have rounded or merged."""
    method = "rounded to the nearest level, with no data" if options.recipe else None
    if round_scales:
        method = f"{method or 'the stored codes'}, with scales rounded to float16"
    adapters = tuple(source for _, source in options.adapters)
    return History(recipe=options.recipe.name if options.recipe else None, method=method, adapters=adapters)


def _merged(base: Checkpoint, options: LoadOptions) -> tuple[Checkpoint, str]:
    [(_, source), *others] = options.adapters
    if others:
        raise JaxqError("a checkpoint can hold only one adapter, merged into its weights: give one")
    adapter = open_adapter(source, base, keeps_template=bool(options.chat_template))
    checkpoint, survived, types = merged(base, adapter.updates, options.recipe)
    outcome = in_words(survived, types)
    if types and not options.recipe and _nbytes(checkpoint) > _nbytes(base):
        outcome += ". To keep the base's size, use `jaxq fold`"
    return dataclasses.replace(checkpoint, vocabulary=adapter.vocabulary), outcome


def _nbytes(checkpoint: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in checkpoint.tensors.values())
