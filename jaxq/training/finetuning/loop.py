"""The training loop that fine-tuning and folding share: its data, schedule, held-out loss and resuming."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from jaxq import progress
from jaxq.errors import JaxqError
from jaxq.kernels.backends.mesh import devices_along
from jaxq.kernels.backends.tiles import round_up
from jaxq.text.model import LanguageModel
from jaxq.training.data.corpus import Corpus, Data
from jaxq.training.finetuning.batches import shuffled_batches, sorted_batches
from jaxq.training.finetuning.losses import Loss
from jaxq.training.finetuning.rows import Dataset, Sample, read_dataset
from jaxq.training.finetuning.trainer import Trainer
from jaxq.training.journal import Journal, fingerprint
from jaxq.training.output import Output
from jaxq.training.settings import TrainingSettings

_BATCH = 4
# A few dozen rows would otherwise get too few steps to teach anything.
_FEWEST_STEPS = 50
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 64
_JUDGEMENTS = 8  # How often the held-out loss is measured, besides at the start.
_WARM_UP_SHARE = 0.05


class TrainingStep(NamedTuple):
    """What `on_step` is told. `step` counts from one, and `held_out_loss` is None where none was measured."""

    step: int
    steps: int
    loss: float
    learning_rate: float
    held_out_loss: float | None


OnStep = Callable[[TrainingStep], object]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingReport:
    """Losses are in nats, for a learned token or a preference: each step's, and the held-out ones by step."""

    settings: Mapping[str, Any]
    rows: Mapping[str, int]
    training_loss: list[float]
    held_out_loss: Mapping[int, float]
    seconds: float


class Sources(NamedTuple):
    data: Corpus
    validation: Corpus | None

    @classmethod
    def of(cls, data: Data, validation: Data | None) -> "Sources":
        return cls(Corpus(data), None if validation is None else Corpus(validation))

    @property
    def files(self) -> list[str | None]:
        return [corpus.file for corpus in self if corpus]


class Samples(NamedTuple):
    """`datasets` are the data and any validation data, as they were read."""

    training: list[Sample]
    held_out: list[Sample]
    datasets: list[Dataset]

    def as_rows(self) -> "Samples":
        """With each reply of a preference as a sample of its own."""
        training, held_out = ([row for one in own for row in one.rows] for own in self[:2])
        return Samples(list(training), list(held_out), self.datasets)


def checked[S: TrainingSettings](settings: S, model: LanguageModel, on_step: OnStep | None) -> S:
    """`settings` with a batch, if they suit the model."""
    if getattr(model, "kind", None) != "language":
        raise JaxqError(f"model is {type(model).__name__}: give what jaxq.load returns for a language model")
    if not (on_step is None or callable(on_step)):
        raise JaxqError(f"on_step is {type(on_step).__name__}: give a function of one argument")
    mesh = model.options.mesh
    if mesh and mesh.is_multi_process:
        raise JaxqError("training runs in one process: load the model on one host's devices")
    if (settings.context or 0) > model.context:
        raise JaxqError(
            f"context is {settings.context}, but the model holds {model.context}: give fewer, or load it "
            "with a longer context"
        )
    replicas = devices_along(mesh, "batch")
    if (settings.batch or 0) % replicas:
        raise JaxqError(
            f"batch is {settings.batch}, which the mesh cannot share: give a multiple of {replicas}"
        )
    return dataclasses.replace(settings, batch=settings.batch or round_up(_BATCH, replicas))


def read_samples(model: LanguageModel, sources: Sources, settings: TrainingSettings) -> Samples:
    """Without validation data, a few of the data's records are held out."""
    datasets = [read_dataset(model, corpus, settings.context) for corpus in sources if corpus]
    records, *given = (
        [kept for own in dataset.records if (kept := [sample for sample in own if sample.terms])]
        for dataset in datasets
    )
    if given:
        [held_out] = given
        if not (records and held_out):
            raise JaxqError(f"the {'validation ' * bool(records)}data has no row to learn: give at least one")
    elif len(records) < 2:
        raise JaxqError(
            f"the data has {len(records)} rows that fit the context: give at least two, so that one can be "
            "held out" + (", or a longer --context" if datasets[0].left_out else "")
        )
    else:
        order = np.random.default_rng(settings.seed).permutation(len(records))
        count = min(max(int(_HELD_OUT_SHARE * len(records)), 1), _MOST_HELD_OUT)
        held_out, records = ([records[index] for index in part] for part in np.split(order, [count]))
    training, judged = ([sample for own in part for sample in own] for part in (records, held_out))
    return Samples(training, judged, datasets)


def with_steps[S: TrainingSettings](settings: S, samples: Samples, usual_epochs: int) -> S:
    if settings.steps is not None:
        return settings
    batches = math.ceil(len(samples.training) / (settings.batch or 1))
    steps = math.ceil((settings.epochs or usual_epochs) * batches)
    return dataclasses.replace(
        settings, steps=steps if settings.epochs else max(steps, _FEWEST_STEPS), epochs=None
    )


def open_journal(
    model: LanguageModel, samples: Samples, settings: TrainingSettings, output: Output | None
) -> Journal:
    if output is None:
        return Journal(None, {}, minutes=None)
    data, *validation = (fingerprint(dataset.records) for dataset in samples.datasets)
    adapter = model.fixed_adapter
    identity = {
        "model": fingerprint(model.base_checkpoint().tensors),
        "adapter": adapter and fingerprint({name: vars(update) for name, update in adapter.items()}),
        "dtype": model.options.dtype,
        "data": data,
        "validation": validation or None,
    }
    return Journal(output.journal, identity | dataclasses.asdict(settings), minutes=None)


def train(
    title: str,
    loss: Loss,
    start: list[Any],
    samples: Samples,
    settings: TrainingSettings,
    journal: Journal,
    on_step: OnStep | None,
) -> tuple[list[Any], TrainingReport]:
    """Gives the trained values of each block. The settings must be complete."""
    steps, batch, peak_rate = settings.steps, settings.batch, settings.learning_rate
    assert steps is not None and batch and peak_rate
    trainer, (training, held_out, datasets) = Trainer(loss), samples
    judged_steps = {round(steps * part / _JUDGEMENTS) for part in range(_JUDGEMENTS + 1)}
    # Every term of the data weighs the same, however many the others in its batch have.
    weight, held_out_weight = len(training) / (batch * _terms(training)), 1 / _terms(held_out)
    first, (state, record) = journal.last_step(
        "training", (trainer.first_state(start), np.zeros((2, steps + 1)))
    )
    state, record = loss.placed(state), np.array(record)
    losses, judged = record

    def judge(step: int) -> float:
        judged[step] = sum(
            trainer.loss(state, own, held_out_weight) for own in sorted_batches(held_out, batch)
        )
        progress.say(f"Step {step} of {steps}: the held-out loss is {judged[step]:.4f}")
        return float(judged[step])

    if not first:
        judge(0)
    with progress.task(title, steps - first) as advance:
        batches = islice(shuffled_batches(training, batch, settings.seed), first, steps)
        for step, own in enumerate(batches, first + 1):
            rate = peak_rate * _share_of_rate(step, steps)
            state, total = trainer.step(state, own, weight, rate)
            losses[step] = total / (weight * _terms(own))
            held_out_loss = judge(step) if step in judged_steps else None
            journal.save_now_and_then("training", step, (state, record))
            advance(1)
            if on_step:
                on_step(TrainingStep(step, steps, float(losses[step]), rate, held_out_loss))
    return state.trained, TrainingReport(
        settings={name: value for name, value in vars(settings).items() if value is not None},
        rows={
            "training": len(training),
            "held_out": len(held_out),
            "left_out": sum(dataset.left_out for dataset in datasets),
            "divided": sum(dataset.divided for dataset in datasets),
        },
        training_loss=losses[1:].tolist(),
        held_out_loss={step: float(judged[step]) for step in sorted(judged_steps)},
        seconds=journal.seconds,
    )


def _terms(samples: Sequence[Sample]) -> int:
    return sum(sample.terms for sample in samples)


def _share_of_rate(step: int, steps: int) -> float:
    """The learning rate's schedule: linear warm-up, then linear decay. Steps count from one."""
    return min(step / (_WARM_UP_SHARE * steps + 1), 1) * (1 - (step - 1) / steps)
