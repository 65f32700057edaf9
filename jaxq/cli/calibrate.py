"""`jaxq calibrate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxq.cli.convert import Format, Out, Overwrite
from jaxq.cli.flags import Json, Model, load_flags
from jaxq.quantize.recipes import RECIPE_NAMES, mean_bits
from jaxq.runtime.options import LoadOptions
from jaxq.training.calibration.report import CalibrationReport
from jaxq.training.calibration.run import open_original, run
from jaxq.training.output import Output
from jaxq.training.settings import ATTENTION_SCALES, CalibrationSettings

_RECIPES = (
    f"{', '.join(RECIPE_NAMES)}, a mean such as 3.5bit, a recipe file, "
    f"or {ATTENTION_SCALES} for FLUX.1's attention scales."
)
_DATA = (
    "Text, JSON or CSV; for an image model, a prompt a line. Repeat it to mix files in equal shares. "
    "Without it a language model writes its own chats, prose and code."
)


def _option(description: str) -> Any:
    return typer.Option(help=description, show_default=False)


@load_flags("dtype", "mesh", "chat_template")
def calibrate(
    model: Model,
    out: Out,
    quantize: Annotated[str, _option(_RECIPES)],
    options: LoadOptions,
    data: Annotated[list[Path] | None, _option(_DATA)] = None,
    format: Format = None,
    steps: Annotated[
        int | None, _option("Steps of learning: end to end, or for each block of a denoiser.")
    ] = None,
    minutes: Annotated[float | None, _option("Take as many steps as fit this time.")] = None,
    samples: Annotated[int | None, _option("Chunks of text, or prompts, for the block stage.")] = None,
    batch: Annotated[int | None, _option("Chunks of text, or prompts, in a step.")] = None,
    context: Annotated[int | None, _option("Tokens in a chunk of text.")] = None,
    height: Annotated[int | None, _option("Of the pictures that an image model samples.")] = None,
    width: Annotated[int | None, _option("Of the pictures that an image model samples.")] = None,
    sampling_steps: Annotated[int | None, _option("Steps for each of those pictures.")] = None,
    rotate: Annotated[
        bool,
        typer.Option("--rotate", help="Rotate each layer's input, which loses less at few bits. For Orbax."),
    ] = False,
    seed: Annotated[int, typer.Option(help="The same seed and steps give the same result.")] = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Learn how to quantize a model from its own outputs. Repeat the command to resume a killed run."""
    settings = CalibrationSettings(
        steps=steps,
        minutes=minutes,
        samples=samples,
        batch=batch,
        context=context,
        height=height,
        width=width,
        sampling_steps=sampling_steps,
        rotate=rotate,
        seed=seed,
    )
    output = Output.parse(out, format, overwrite)
    _, report = run(open_original(model, options), quantize, data or None, settings, output)
    beside = [output.report] if mean_bits(quantize) is None else [output.recipe, output.report]
    written = f"wrote {out} and {' and '.join(map(str, beside))}"
    print(json.dumps(report.as_json()) if as_json else f"{_table(report)}\n{written}")


def _table(report: CalibrationReport) -> str:
    names = list(report.scores[report.kept].figures)
    rows = [f"{'':12}" + "".join(f"{name:>21}" for name in names)]
    for stage, score in report.scores.items():
        figures = "".join(f"{score.figures[name]:21.5g}" for name in names)
        rows.append(f"{stage:12}{figures}{'  (kept)' if stage == report.kept else ''}")
    sizes = f"{report.original_bytes / 1e6:,.1f} MB to {report.bytes / 1e6:,.1f} MB"
    return "\n".join([*rows, f"on {report.held_out} held out; {sizes}"])
