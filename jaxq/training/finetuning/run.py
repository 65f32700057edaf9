"""A fine-tuning run, from its arguments to its files."""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.adapters import tokenizer_files
from jaxq.formats.adapters.lora import StoredLoRA
from jaxq.formats.adapters.peft import write_peft_adapter
from jaxq.formats.model_card import History, write_card
from jaxq.formats.staging import require_inputs_kept, staged
from jaxq.text.model import LanguageModel
from jaxq.training.data.corpus import Data
from jaxq.training.decoder_parts import DecoderParts
from jaxq.training.finetuning import loop
from jaxq.training.finetuning.loop import OnStep, Samples, Sources, TrainingReport
from jaxq.training.finetuning.lora import Adapting, as_updates, factors_of, last_part, new_factors
from jaxq.training.finetuning.losses import Loss, PreferenceLoss
from jaxq.training.finetuning.rows import Preference
from jaxq.training.output import Output
from jaxq.training.settings import FinetuningSettings, require_known

_RANK, _EPOCHS, _RATE = 16, 2, 2e-4
# DPO's loss keeps falling as a model drifts from its reference, so its steps are smaller.
_PREFERENCE_RATE, _BETA = 1e-5, 0.1


def finetune(
    model: LanguageModel,
    data: Data,
    out: str | os.PathLike[str] | None = None,
    *,
    validation: Data | None = None,
    on_step: OnStep | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> LanguageModel:
    """Trains a LoRA on `model`, which stays packed and unchanged, and gives a model to which it applies.

    `data` is a file or a list: chats, of which the assistant's tokens are learned, prompts with completions,
    texts, or `chosen` and `rejected` replies for DPO. `validation` takes the place of the held-out rows.
    If an adapter always applies to `model`, training goes on from it. `on_step` is called after each step.

    With `out`, a PEFT adapter is written there with a report beside it, and a run that was killed goes on
    where it stopped. Without it, the result's `save` writes the adapter. `jaxq.fold` makes one model of the
    two, at the base's size. The settings are `rank`, `alpha`, `steps` or `epochs`, `batch`, `learning_rate`,
    `beta`, `context`, `targets` and `seed`.
    """
    require_known("finetune", settings, FinetuningSettings)
    given = FinetuningSettings(**{name: value for name, value in settings.items() if value is not None})
    sources = Sources.of(data, validation)
    updates, _ = run(
        model, sources, given, None if out is None else Output.parse(out, None, overwrite), on_step
    )

    def save(path: str | os.PathLike[str], overwrite: bool) -> None:
        output = Output.parse(path, None, overwrite)
        if output.path.suffix.lower() == ".holo":
            raise JaxqError(f"{path}: an adapter is saved as a folder or a GGUF; `jaxq.fold` merges it")
        require_inputs_kept([output.path], [*sources.files, *model.options.inputs])
        _write(updates, model, output)

    return model.with_adapter(updates, save)


def run(
    model: LanguageModel,
    sources: Sources,
    settings: FinetuningSettings,
    output: Output | None,
    on_step: OnStep | None = None,
) -> tuple[dict[str, StoredLoRA], TrainingReport]:
    settings = loop.checked(settings, model, on_step)
    parts, adapter = DecoderParts.of(model.module), model.fixed_adapter
    settings = _with_shape_of(adapter, settings) if adapter else settings
    rank = settings.rank or _RANK
    alpha = float(settings.alpha or 2 * rank)
    if adapter:
        start = factors_of(parts, adapter, rank, alpha / rank)
    else:
        start = new_factors(parts, rank, settings.targets, settings.seed)
    if output:
        output.require_inputs_kept(model.source, [*sources.files, *model.options.inputs])
        output.rehearse(model.source, lambda path: path.mkdir())
    samples = loop.read_samples(model, sources, settings)
    settings = dataclasses.replace(_for_kind_of(samples, settings), rank=rank, alpha=alpha)
    settings = loop.with_steps(settings, samples, _EPOCHS)
    loss = Loss(parts, Adapting(alpha / rank), settings.batch or 1, model.options.mesh)
    if settings.beta:
        reference = loss.placed(jax.tree.map(np.copy, start))  # A step overwrites its own arrays.
        loss = PreferenceLoss(**vars(loss), beta=settings.beta, reference=reference)
    journal = loop.open_journal(model, samples, settings, output)
    factors, report = loop.train("Fine-tuning", loss, start, samples, settings, journal, on_step)
    updates = as_updates(parts, factors, alpha / rank)
    if output:
        _write(updates, model, output)
        output.finish(dataclasses.asdict(report))
    return updates, report


def _with_shape_of(adapter: Mapping[str, StoredLoRA], settings: FinetuningSettings) -> FinetuningSettings:
    widest = max(adapter.values(), key=lambda update: (update.rank, abs(update.scale)))
    targets = tuple(sorted(set(map(last_part, adapter))))
    own = {"rank": widest.rank, "alpha": abs(widest.scale) * widest.rank, "targets": targets}
    given = vars(settings) | {"targets": tuple(sorted(set(settings.targets)))}
    for name, value in own.items():
        if given[name] and given[name] != value:
            raise JaxqError(
                f"{name} is {given[name]}, but the adapter to go on from has {value}: leave it out"
            )
    return dataclasses.replace(settings, **own)  # type: ignore[arg-type]


def _for_kind_of(samples: Samples, settings: FinetuningSettings) -> FinetuningSettings:
    """Only preferences have a `beta`."""
    learned, judged = (isinstance(own[0], Preference) for own in (samples.training, samples.held_out))
    if learned != judged:
        raise JaxqError(
            "only one of the data and the validation data has chosen and rejected: give rows alike"
        )
    if learned:
        rate = settings.learning_rate or _PREFERENCE_RATE
        return dataclasses.replace(settings, learning_rate=rate, beta=settings.beta or _BETA)
    if settings.beta:
        raise JaxqError(f"beta is {settings.beta}, but the data has no chosen and rejected: leave it out")
    return dataclasses.replace(settings, learning_rate=settings.learning_rate or _RATE)


def _write(updates: dict[str, StoredLoRA], model: LanguageModel, output: Output) -> None:
    """With the template and the tokenizer that the adapter has learned, where they are not the base's."""
    base = model.base_checkpoint()
    with staged(output.path, overwrite=output.overwrite, sources=[model.source]) as folder:
        write_peft_adapter(updates, base, folder)
        if earlier := dict(model.options.adapters).get(None):
            for file in tokenizer_files(earlier):
                (shutil.copytree if file.is_dir() else shutil.copyfile)(file, folder / file.name)
        if template := model.options.chat_template:
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    specs = [factor.spec for update in updates.values() for factor in (update.down, update.up)]
    write_card(output.path, "hf", base.path, base.about, specs, History(), is_adapter=True)
