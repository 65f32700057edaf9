"""A calibration from its arguments to its files. Image code is imported only for image models."""

import dataclasses
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxq import formats
from jaxq.errors import JaxqError
from jaxq.formats.hf.brevitas import write_quant_params
from jaxq.formats.model_card import History
from jaxq.formats.writing import format_for
from jaxq.pooling.loading import with_pooling
from jaxq.quantize.recipes import RECIPE_NAMES, mean_bits, read_recipe
from jaxq.runtime.options import LoadOptions, Source
from jaxq.sources import load_opened, open_source
from jaxq.text import loading as text
from jaxq.text.model import LanguageModel
from jaxq.training.calibration.data import Data, data_files
from jaxq.training.calibration.language.run import LanguageCalibration, OriginalModel
from jaxq.training.calibration.report import ORIGINAL, ROUNDED, CalibrationReport
from jaxq.training.output import Output
from jaxq.training.settings import ATTENTION_SCALES, CalibrationSettings, require_known

if TYPE_CHECKING:
    from jaxq.image.model import ImageModel


def calibrate(
    model: "LanguageModel | ImageModel | Source",
    quantize: str | os.PathLike[str],
    data: Data | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    format: str | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Any:
    """A new model of the same kind, rounded by the recipe `quantize` to behave like `model`.

    `model` may also be what `jaxq.load` takes. A language model is then read a block at a time, and need not
    fit in memory. `data` is a file, a list of files, or a list of texts and `{"messages": ...}` records or
    of an image model's prompts. Without it a language model writes its own. `quantize="fp8-attention"` learns
    FLUX.1's static attention scales, and a mean such as `"3.5bit"` chooses a width for each layer of a
    language model.

    With `out`, the result is written there in `format` with a report beside it, and a run that was killed
    goes on where it stopped. The settings are `steps`, `minutes`, `samples`, `batch`, `seed`,
    `context` and `rotate` for language models, and `height`, `width` and `sampling_steps` for image models.
    """
    require_known("calibrate", settings, CalibrationSettings)
    if out is None and format is not None:
        raise JaxqError(f"format is {format!r}, but there is no file to write: give out too")
    output = None if out is None else Output.parse(out, format, overwrite)
    if isinstance(model, str | os.PathLike):
        model = open_original(model, LoadOptions())
    load, _ = run(model, quantize, data, CalibrationSettings(**settings), output)
    return load()


def open_original(source: Source, options: LoadOptions) -> Any:
    """What `run` takes. A language model stays in its files."""
    checkpoint = open_source(source, options, ["language", "image"])
    if checkpoint.kind == "image":
        return load_opened(checkpoint, options)
    return OriginalModel(checkpoint, options.on_devices(text.default_mesh))


def run(
    model: "LanguageModel | OriginalModel | ImageModel",
    quantize: str | os.PathLike[str],
    data: Data | None,
    settings: CalibrationSettings,
    output: Output | None,
) -> tuple[Callable[[], Any], CalibrationReport]:
    """Gives a function that loads the result, which a command has no use for."""
    by_kind: dict[object, Callable[..., Any]] = {"language": _language, "image": _image}
    if (calibration := by_kind.get(getattr(model, "kind", None))) is None:
        raise JaxqError(
            f"model is {type(model).__name__}: give what jaxq.load returns or takes, for a language or an "
            "image model"
        )
    load, report = calibration(model, quantize, data, settings, output)
    if output:
        output.finish(report.as_json())
    return load, report


def _language(
    model: LanguageModel | OriginalModel,
    quantize: Any,
    data: Data | None,
    settings: CalibrationSettings,
    output: Output | None,
) -> tuple[Callable[[], Any], CalibrationReport]:
    if _wants_attention_scales(quantize):
        raise JaxqError(f"{ATTENTION_SCALES} is for FLUX.1: give a language model a recipe, such as q4_0")
    format = format_for(str(output.path), output.format) if output else "orbax"
    original = (
        model
        if isinstance(model, OriginalModel)
        else OriginalModel(model.to_checkpoint(), model.options, model.context)
    )
    calibration = LanguageCalibration(original, quantize, format, data, settings)
    if output:
        inputs = _inputs(quantize, data, model.options)
        output.require_inputs_kept(
            original.checkpoint.path, inputs, *([output.recipe] if calibration.widths else [])
        )
        # Whether a format can hold a tensor is known only to its writer.
        rounded = calibration.rounded
        output.rehearse(rounded.path, lambda path: formats.write_checkpoint(rounded, path, format))
    checkpoint, report = calibration.run(output.journal if output else None)
    if output:
        formats.write_checkpoint(checkpoint, output.path, format, output.overwrite, _history(report))
        if calibration.widths:
            output.write_beside(output.recipe, calibration.recipe.as_toml())
    return lambda: with_pooling(text.load(checkpoint, calibration.options)), report


def _image(
    model: "ImageModel",
    quantize: Any,
    data: Data | None,
    settings: CalibrationSettings,
    output: Output | None,
) -> tuple[Callable[[], Any], CalibrationReport]:
    from jaxq.image import export, loading
    from jaxq.training.calibration.image.run import ImageCalibration

    recipe = None if _wants_attention_scales(quantize) else read_recipe(quantize)
    calibration = ImageCalibration(model, data, settings)
    if output:
        if recipe is None and output.format:
            raise JaxqError(f"attention scales are written as JSON: leave out the format {output.format}")
        format = format_for(str(output.path), output.format)
        if recipe is None and format != "orbax":
            raise JaxqError(f"attention scales are written as JSON: end {output.path} in .json")
        export.require_format(calibration.checkpoint, output.path, format)
        output.require_inputs_kept(calibration.checkpoint.path, _inputs(quantize, data, model.options))
        output.rehearse(calibration.checkpoint.path)
    if recipe:
        options = dataclasses.replace(calibration.options, recipe=recipe)
        if output and format != "orbax":
            spared = loading.protecting(options, calibration.checkpoint.family).recipe or recipe
            calibration.checkpoint = export.with_spared_layers_unpacked(calibration.checkpoint, spared)
            rounded = loading.prepare(calibration.checkpoint, options)[1]
            export.require_any_scales(rounded, format)
            output.rehearse(rounded.path, export.writer_of(rounded, format))
        checkpoint, report = calibration.weights(options, output.journal if output else None)
        if output:
            scores = {name: score.figures for name, score in report.scores.items()}
            method = f"calibrated; the stage `{report.kept}` was kept"
            history = History(recipe=recipe.name, method=method, scores=scores, held_out=report.held_out)
            export.write_image_model(checkpoint, output.path, format, output.overwrite, history)
        return lambda: loading.load(checkpoint, options), report
    scales, report = calibration.attention_scales(output.journal if output else None)
    if output:
        write_quant_params(scales, output.path, overwrite=output.overwrite)

    def load() -> "ImageModel":
        with tempfile.TemporaryDirectory() as folder:
            write_quant_params(scales, file := Path(folder) / "quant_params.json")
            options = dataclasses.replace(calibration.options, attention="float", attention_scales=file)
            return loading.load(calibration.checkpoint, options)

    return load, report


def _history(report: CalibrationReport) -> History:
    stages = {ORIGINAL: ORIGINAL, ROUNDED: ROUNDED, "calibrated": report.kept}
    scores = {name: report.scores[stage].figures for name, stage in stages.items()}
    return History(
        recipe=report.settings["quantize"], method="calibrated", scores=scores, held_out=report.held_out
    )


def _inputs(quantize: Any, data: Data | None, options: LoadOptions) -> list[Any]:
    return [*data_files(data), _recipe_file(quantize), *options.inputs]


def _recipe_file(quantize: Any) -> Any:
    """A scheme's name is no input, even if an earlier result has that name too."""
    is_named = str(quantize).strip().lower() in (*RECIPE_NAMES, ATTENTION_SCALES) or mean_bits(quantize)
    return None if is_named else quantize


def _wants_attention_scales(quantize: object) -> bool:
    return str(quantize).strip().lower() == ATTENTION_SCALES
