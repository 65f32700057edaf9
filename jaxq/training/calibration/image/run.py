"""Calibrating an image model: its denoiser's weights, or FLUX.1's attention scales."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxq import progress
from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Spec, StoredTensor
from jaxq.formats.hf.brevitas import QuantParams
from jaxq.image import loading
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.image.model import ImageModel
from jaxq.kernels.attention.static_fp8 import AttentionScales
from jaxq.models.image.joint_attention import StaticScales
from jaxq.models.parameters import under
from jaxq.runtime.options import LoadOptions
from jaxq.training.calibration import blocks
from jaxq.training.calibration.closed_form import BlockGraph, BlockInputs, called_parameters
from jaxq.training.calibration.data import Data, read_prompts
from jaxq.training.calibration.image.attention_scales import fit_scales
from jaxq.training.calibration.image.denoiser_parts import DenoiserParts, DenoiserPass, compare, run_block
from jaxq.training.calibration.image.sampling_runs import Runs, denoiser_calls, plan_requests
from jaxq.training.calibration.report import ROUNDED, CalibrationReport, StageScore, best_of
from jaxq.training.devices import Devices
from jaxq.training.journal import Journal, fingerprint
from jaxq.training.scratch import Scratch
from jaxq.training.settings import ATTENTION_SCALES, CalibrationSettings

_SAMPLES, _STEPS = 16, 40
# One batch to judge the result, and three to fit it.
_FEWEST_BATCHES = 4
_SHARE_OF_TIME = 0.5


class ImageCalibration:
    """Checks everything when it is made, and does the work in `weights` or `attention_scales`."""

    def __init__(self, model: ImageModel, data: Data | None, settings: CalibrationSettings) -> None:
        settings.refuse("an image model", "context", "rotate")
        self._model, self.options = model, model.options
        self._devices = Devices.of(self.options.mesh)
        batch = self._devices.batch(settings.batch, 1)
        fewest = _FEWEST_BATCHES * batch
        if settings.samples is not None and settings.samples < fewest:
            raise JaxqError(f"samples is {settings.samples}: give at least {fewest} for batches of {batch}")
        prompts = read_prompts(data, fewest)
        samples = min(settings.samples or max(_SAMPLES, fewest), len(prompts)) // batch * batch
        self._settings = dataclasses.replace(settings, batch=batch, samples=samples)
        self._requests = plan_requests(model.pipeline, prompts, self._settings)
        self.checkpoint = model.to_checkpoint()

    def weights(
        self, options: LoadOptions, folder: Path | None
    ) -> tuple[PipelineCheckpoint, CalibrationReport]:
        assert options.recipe
        rounded = loading.prepare(self.checkpoint, options)[1]
        specs = blocks.changing(self.checkpoint.tensors, rounded.tensors)
        parts = DenoiserParts(self.checkpoint, self.options, self._devices)
        if not any(blocks.has_packed(under(name, specs)) for name in parts.names):
            raise JaxqError(
                f"{options.recipe.name} changes no layer in the denoiser's blocks: load the original, with "
                "no quantize, and choose a recipe whose groups divide its rows"
            )
        journal, runs = self._start(folder, str(specs))
        scratch = Scratch(folder and folder.parent, self._devices.mesh)
        tensors = {**rounded.tensors, **self._by_blocks(parts, specs, runs, journal, scratch)}
        candidates = {ROUNDED: rounded, "blocks": dataclasses.replace(rounded, tensors=tensors)}
        expected, scores = denoiser_calls(self._model.pipeline, runs.judging), {}
        for name, candidate in candidates.items():
            # Its own encoders and modulations make its arguments, so that their errors count too.
            calls = denoiser_calls(loading.load(candidate, options).pipeline, runs.judging)
            scores[name] = compare(
                (parts, expected), (DenoiserParts(candidate, options, self._devices), calls)
            )
        report = self._report(Path(options.recipe.name).name, rounded, scores, runs, journal)
        return candidates[report.kept], report

    def attention_scales(self, folder: Path | None) -> tuple[QuantParams, CalibrationReport]:
        if not self._model.pipeline.takes_attention_scales:
            family = self.checkpoint.family
            raise JaxqError(f"{ATTENTION_SCALES} is for FLUX.1: give {family} a recipe, such as int4")
        journal, runs = self._start(folder, ATTENTION_SCALES)
        parts, rounded = (DenoiserParts(self.checkpoint, self.options, self._devices) for _ in range(2))
        training, judging = (denoiser_calls(self._model.pipeline, part) for part in runs[::-1])
        fitted = fit_scales(parts, training, journal, self._settings.steps)
        candidates, scores = dict(zip(("gathered", "learned"), fitted, strict=True)), {}
        for name, scales in candidates.items():
            rounded.embed_and_head.attention_scales = StaticScales(self._devices.copied(scales))
            scores[name] = compare((parts, judging), (rounded, judging))
        report = self._report(ATTENTION_SCALES, self.checkpoint, scores, runs, journal)
        return _quant_params(parts.names, candidates[report.kept]), report

    def _start(self, folder: Path | None, recipe: str) -> tuple[Journal, Runs]:
        identity = {
            "model": folder and fingerprint(self.checkpoint.tensors),
            "dtype": self.options.compute_dtype.name,
            "recipe": fingerprint(recipe),
            "data": fingerprint([request.prompts for request in self._requests]),
        }
        journal = Journal(folder, identity | dataclasses.asdict(self._settings), self._settings.minutes)
        return journal, Runs.sample(self._model.pipeline, self._requests, journal)

    def _by_blocks(
        self, parts: DenoiserParts, specs: Mapping[str, Spec], runs: Runs, journal: Journal, scratch: Scratch
    ) -> dict[str, StoredTensor]:
        calls = denoiser_calls(self._model.pipeline, runs.training)
        pairs = [(DenoiserPass(parts, call), DenoiserPass(parts, call)) for call in calls]
        fitted: dict[str, StoredTensor] = {}
        stage = blocks.BlockStage(
            journal=journal,
            scratch=scratch,
            place=lambda tensor: blocks.widened(self._devices.copied(tensor)),
            held_out=len(runs.training[0].latents),
            steps=self._settings.steps,
            default_steps=_STEPS,
            share=_SHARE_OF_TIME / len(parts.names),
        )
        with progress.task("Calibrating blocks", len(parts.names)) as advance:
            for index, name in enumerate(parts.names):
                block = parts.block(name)
                batches = [
                    BlockInputs(original.state, rounded.state, original.block_args)
                    for original, rounded in pairs
                ]
                own = called_parameters(run_block, block, under(name, specs), batches[0])
                tensors, following = stage.calibrate(
                    f"block-{index}", BlockGraph(run_block), block, own, batches
                )
                fitted |= {
                    name + key: tensor for key, tensor in blocks.holding(tensors, own, scratch).items()
                }
                for (original, rounded), batch in zip(pairs, following, strict=True):
                    original.advance(batch.original)
                    rounded.advance(batch.quantized)
                advance(1)
        return fitted

    def _report(
        self,
        recipe: str,
        result: PipelineCheckpoint,
        scores: Mapping[str, StageScore],
        runs: Runs,
        journal: Journal,
    ) -> CalibrationReport:
        first = self._requests[0]
        sizes: dict[str, Any] = {"height": first.height, "width": first.width, "sampling_steps": first.steps}
        return CalibrationReport(
            settings={"quantize": recipe, **self._settings.given(), **sizes, **journal.counts},
            held_out=runs.held_out,
            original_bytes=sum(tensor.nbytes for tensor in self.checkpoint.tensors.values()),
            bytes=sum(tensor.nbytes for tensor in result.tensors.values()),
            scores=scores,
            kept=best_of(scores, "velocity_error"),
            seconds=journal.seconds,
        )


def _quant_params(block_names: Sequence[str], scales: np.ndarray) -> QuantParams:
    modules = [f"{name.partition('.')[2]}attn" for name in block_names]
    return QuantParams(
        {name: AttentionScales(*own) for name, own in zip(modules, scales.T.tolist(), strict=True)}
    )
