"""`jaxq finetune` and `jaxq fold`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxq.cli.convert import Format, Out, Overwrite
from jaxq.cli.flags import Json, Model, load_flags, with_one_adapter
from jaxq.errors import JaxqError
from jaxq.runtime.options import LoadOptions
from jaxq.sources import load_language_model
from jaxq.training.finetuning import folding
from jaxq.training.finetuning.loop import Sources, TrainingReport
from jaxq.training.finetuning.run import run
from jaxq.training.output import Output
from jaxq.training.settings import FinetuningSettings, TrainingSettings

_LOAD_FLAGS = ("adapter", "quantize", "dtype", "mesh", "revision", "context", "chat_template")


def _option(description: str, default: str) -> Any:
    return typer.Option(help=description, show_default=default)


Validation = Annotated[Path | None, _option("Rows to measure the held-out loss on.", "5% of the data")]
Epochs = Annotated[float | None, typer.Option(help="Passes over the data, in place of --steps.")]
Batch = Annotated[int | None, _option("Rows in a step.", "4")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result.")]


@load_flags(*_LOAD_FLAGS)
def finetune(
    model: Model,
    out: Annotated[str, typer.Argument(help="The folder to write the PEFT adapter to.")],
    data: Annotated[
        Path, typer.Option(help="Chats, pairs, preferences or texts in JSON, CSV or Parquet; or plain text.")
    ],
    options: LoadOptions,
    validation: Validation = None,
    rank: Annotated[int | None, _option("Of each layer's update.", "16")] = None,
    alpha: Annotated[float | None, _option("The update's scale, times the rank.", "twice the rank")] = None,
    steps: Annotated[int | None, _option("Steps of training.", "two epochs, and at least 50")] = None,
    epochs: Epochs = None,
    batch: Batch = None,
    learning_rate: Annotated[float | None, _option("Adam's, at its peak.", "2e-4, or 1e-5 for DPO")] = None,
    beta: Annotated[float | None, _option("DPO's: a larger one stays nearer the start.", "0.1")] = None,
    targets: Annotated[str | None, _option("The layers to adapt, as in q_proj,v_proj.", "all")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train a LoRA on a model that stays packed. Repeat the command to resume a killed run.

    Rows with chosen and rejected replies are learned by DPO. With --adapter, training goes on from that LoRA.
    `jaxq fold` then makes one model of the two, at the base's size.
    """
    settings = FinetuningSettings(
        rank=rank,
        alpha=alpha,
        steps=steps,
        epochs=epochs,
        batch=batch,
        learning_rate=learning_rate,
        beta=beta,
        context=options.context,
        targets=targets or (),
        seed=seed,
    )
    output, sources = Output.parse(out, None, overwrite), Sources.of(data, validation)
    _, report = run(load_language_model(model, with_one_adapter(options)), sources, settings, output)
    written = f"wrote {out} and {output.report}"
    hint = "\n`jaxq fold` makes one model of a quantized base and this adapter, at the base's size"
    _print(report, "loss", written + hint, as_json)


@load_flags(*_LOAD_FLAGS)
def fold(
    model: Model,
    out: Out,
    data: Annotated[Path, typer.Option(help="What the adapter learned from, or rows like it.")],
    options: LoadOptions,
    format: Format = None,
    validation: Validation = None,
    steps: Annotated[int | None, _option("Steps of training.", "one epoch, and at least 50")] = None,
    epochs: Epochs = None,
    batch: Batch = None,
    learning_rate: Annotated[float | None, _option("Adam's peak, as a share of each scale.", "5e-3")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Merge an --adapter into its quantized base, at the base's own size.

    The codes stay, and the scales and norms learn to behave like base and adapter on the data. Repeat the
    command to resume a killed run.
    """
    if not options.adapters:
        raise JaxqError("there is nothing to fold: give --adapter, such as the folder that finetune wrote")
    settings = TrainingSettings(
        steps=steps,
        epochs=epochs,
        batch=batch,
        learning_rate=learning_rate,
        context=options.context,
        seed=seed,
    )
    output, sources = Output.parse(out, format, overwrite), Sources.of(data, validation)
    _, report = folding.run(load_language_model(model, with_one_adapter(options)), sources, settings, output)
    kept = f"{max(folding.share_kept(report), 0):.1%} of the adapter's effect is kept"
    _print(report, "KL divergence from base and adapter", f"{kept}\nwrote {out} and {output.report}", as_json)


def _print(report: TrainingReport, loss: str, ending: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps(dataclasses.asdict(report)))
        return
    losses, rows = list(report.held_out_loss.values()), report.rows
    print(f"held-out {loss} {losses[0]:.4f} to {losses[-1]:.4f}, on {rows['held_out']} rows")
    left_out = f", {rows['left_out']} left out as longer than --context" if rows["left_out"] else ""
    print(f"{rows['training']} rows learned{left_out}\n{ending}")
