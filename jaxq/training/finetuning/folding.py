"""Quantization-aware merging: a LoRA folded into its packed base, at the base's own size.

An update is far smaller than the distance between a packed weight's levels, so rounding the sum loses it.
Here the codes stay, and the scales and norms are trained until the base alone behaves like base and adapter.
"""

import dataclasses
import os
import warnings
from typing import Any

import jax
import numpy as np

from jaxq import formats
from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.checkpoint import Checkpoint
from jaxq.formats.model_card import History
from jaxq.formats.writing import format_for
from jaxq.pooling.loading import with_pooling
from jaxq.runtime.weights import stored_tensor
from jaxq.text import loading
from jaxq.text.model import LanguageModel
from jaxq.training.data.corpus import Data
from jaxq.training.decoder_parts import DecoderParts
from jaxq.training.finetuning import loop
from jaxq.training.finetuning.gains import Gains, first_gains, is_norm, stored_values, with_gains
from jaxq.training.finetuning.loop import OnStep, Sources, TrainingReport
from jaxq.training.finetuning.losses import DistillationLoss
from jaxq.training.output import Output
from jaxq.training.settings import TrainingSettings, require_known

# A step moves each scale by up to this share of itself.
_RATE, _EPOCHS = 5e-3, 1
_LEAST_KEPT = 0.5
_FIGURE = "KL divergence from base and adapter"


def fold(
    model: LanguageModel,
    data: Data,
    out: str | os.PathLike[str] | None = None,
    *,
    format: str | None = None,
    validation: Data | None = None,
    on_step: OnStep | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> LanguageModel:
    """A model of the base's own types and size, which behaves on `data` like the base with its adapter.

    `model` is what `finetune` gave, or a quantized model that was loaded with one adapter. `data` is what the
    adapter learned from, or rows like it. With `out`, the result is written there in `format` with a report
    beside it, and a run that was killed goes on where it stopped. `validation` and `on_step` are as in
    `finetune`. The settings are `steps` or `epochs`, `batch`, `learning_rate`, `context` and `seed`.
    """
    require_known("fold", settings, TrainingSettings)
    if out is None and format is not None:
        raise JaxqError(f"format is {format!r}, but there is no file to write: give out too")
    given = TrainingSettings(**{name: value for name, value in settings.items() if value is not None})
    output = None if out is None else Output.parse(out, format, overwrite)
    checkpoint, _ = run(model, Sources.of(data, validation), given, output, on_step)
    return with_pooling(
        loading.load(checkpoint, dataclasses.replace(model.options, recipe=None, adapters=()))
    )


def run(
    model: LanguageModel,
    sources: Sources,
    settings: TrainingSettings,
    output: Output | None,
    on_step: OnStep | None = None,
) -> tuple[Checkpoint, TrainingReport]:
    settings = loop.checked(settings, model, on_step)
    if not model.fixed_adapter:
        raise JaxqError(
            "the model has no adapter that always applies, and so nothing to fold: give one as --adapter, or "
            "load it with adapters=SOURCE"
        )
    parts = DecoderParts.of(model.module)
    start = list(map(first_gains, parts.blocks))
    if all(is_norm(name) for gains in start for name in gains):
        raise JaxqError(
            f"{model.source} has no quantized layer with float scales: give the --quantize that the adapter "
            "was trained with, or merge the two with `jaxq convert --adapter`"
        )
    if output:
        format = format_for(str(output.path), output.format)
        output.require_inputs_kept(model.source, [*sources.files, *model.options.inputs])
        # A format may hold the base only because some of its scales are equal.
        generator = np.random.default_rng(0)
        moved = jax.tree.map(lambda zeros: generator.random(zeros.shape, np.float32) / 10, start)
        output.rehearse(
            model.source, lambda path: formats.write_checkpoint(_folded(model, moved), path, format)
        )
    samples = loop.read_samples(model, sources, settings).as_rows()
    settings = loop.with_steps(settings, samples, _EPOCHS)
    settings = dataclasses.replace(settings, learning_rate=settings.learning_rate or _RATE)
    teacher = DecoderParts.of(model.engine.runner.adapters.applied(model.module))
    loss = DistillationLoss(parts, with_gains, settings.batch or 1, model.options.mesh, teacher)
    journal = loop.open_journal(model, samples, settings, output)
    gains, report = loop.train("Folding", loss, start, samples, settings, journal, on_step)
    checkpoint = _folded(model, gains)
    if output:
        formats.write_checkpoint(checkpoint, output.path, format, output.overwrite, _history(model, report))
        output.finish(dataclasses.asdict(report))
    if (kept := share_kept(report)) < _LEAST_KEPT:
        warnings.warn(
            f"the folded model has only {max(kept, 0):.0%} of the adapter's effect: give more --epochs or "
            "another --learning-rate, or keep the two apart",
            JaxqWarning,
            stacklevel=3,
        )
    return checkpoint, report


def share_kept(report: TrainingReport) -> float:
    """How much of the base's held-out KL divergence from the adapted model is gone."""
    losses = list(report.held_out_loss.values())
    return 1 - losses[-1] / losses[0] if losses[0] > 0 else 0.0


def _history(model: LanguageModel, report: TrainingReport) -> History:
    losses, recipe = list(report.held_out_loss.values()), model.options.recipe
    return History(
        recipe=recipe.name if recipe else None,
        method="an adapter folded into the base's scales and norms",
        adapters=[source for name, source in model.options.adapters if name is None],
        scores={"base": {_FIGURE: losses[0]}, "folded": {_FIGURE: losses[-1]}},
        held_out=f"{report.rows['held_out']} rows",
    )


def _folded(model: LanguageModel, gains: list[Gains]) -> Checkpoint:
    base, parts = model.base_checkpoint(), DecoderParts.of(model.module)
    values = parts.joined([*map(stored_values, parts.blocks, gains), {}])
    tensors = {name: stored_tensor(value, base.tensors[name].spec) for name, value in values.items()}
    vocabulary = model.engine.runner.adapters.vocabularies.get(None, base.vocabulary)
    return dataclasses.replace(base, tensors={**base.tensors, **tensors}, vocabulary=vocabulary)
