"""Calibrating a language model."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq import progress
from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Checkpoint, Spec, StoredTensor, Tensor, empty_rows
from jaxq.formats.tensors.views import dense_blocks
from jaxq.kernels.backends.tiles import cdiv
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.rotation import Rotation
from jaxq.kernels.weights.rows import take_rows
from jaxq.models.language.decoder import abstract_decoder
from jaxq.models.layers.basic import packable_layers
from jaxq.quantize.recipes import Recipe, mean_bits, read_recipe
from jaxq.runtime import memory
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.self_check.at_load import check_model_kernels
from jaxq.text.loading import quantized_checkpoint
from jaxq.text.prompts import Prompts
from jaxq.text.tokenizer.tokenizer import Tokenizer, load_tokenizer
from jaxq.training import decoder_parts
from jaxq.training.calibration import blocks
from jaxq.training.calibration.closed_form import BlockInputs
from jaxq.training.calibration.data import Data, read_chunks
from jaxq.training.calibration.gptq import gptq_round
from jaxq.training.calibration.language.curvature import measure_curvature
from jaxq.training.calibration.language.distillation import STEPS, distill
from jaxq.training.calibration.language.judging import judge
from jaxq.training.calibration.language.own_text import write_chunks
from jaxq.training.calibration.language.stored_decoder import StoredDecoder
from jaxq.training.calibration.language.widths import WidthChoice, sensitivity
from jaxq.training.calibration.moments import damped
from jaxq.training.calibration.report import ROUNDED, CalibrationReport, best_of
from jaxq.training.devices import Devices
from jaxq.training.journal import Journal, fingerprint
from jaxq.training.scratch import Scratch, ScratchTree
from jaxq.training.settings import CalibrationSettings

_CONTEXT, _BATCH, _SAMPLES = 256, 2, 128
# With a time limit. More text gains more than any learning does in the same time, up to about the most.
_FEWEST_SAMPLES, _MOST_SAMPLES = 64, 512
# Writing the text and the block stage take about five forward passes, and may have half of a time limit.
_FORWARD_PASSES_SHARE_OF_TIME = 1 / 10
_MOST_HELD_OUT = 8
# One batch to judge, one to check each regression, and two to fit.
_FEWEST_BATCHES = 4
# The Fisher information is measured on this many tokens. Twice as many improve the result by under 3%.
_CURVATURE_TOKENS = 4096
_TABLE_DAMPING = 0.1
# Wider blocks gain next to nothing, and take longer to apply.
_WIDEST_ROTATION = 128

# By layer: for a block's, the Fisher information of its outputs, and for a table, the Hessian of its rows.
Weighing = dict[str, ScratchTree[jax.Array]]


@dataclasses.dataclass(frozen=True)
class OriginalModel:
    """The model to behave like. `context` is that of a loaded one."""

    checkpoint: Checkpoint
    options: LoadOptions
    context: int | None = None
    kind: Literal["language"] = "language"


class _Reader(NamedTuple):
    tokenizer: Tokenizer
    prompts: Prompts


class LanguageCalibration:
    """Checks everything when it is made, and does the work in `run`. `options` are those of the result.

    With a mean of bits, `rounded` and the options' recipe stand in until the layers have been measured.
    """

    def __init__(
        self,
        original: OriginalModel,
        quantize: Any,
        format: str,
        data: Data | None,
        settings: CalibrationSettings,
    ) -> None:
        settings.refuse("a language model", "height", "width", "sampling_steps")
        if settings.rotate and format != "orbax":
            raise JaxqError(
                f"most readers of {format} cannot run rotated layers: leave out rotate, or use --format orbax"
            )
        self._settings = settings
        self._original, self._format, self._checkpoint = original, format, original.checkpoint
        config = original.checkpoint.config
        longest = original.context or config.longest_context
        if (settings.context or 0) > longest:
            raise JaxqError(f"context is {settings.context}, but the model holds {longest}: give fewer")
        self.widths = None
        if (mean := mean_bits(quantize)) is not None:
            stored = {
                name: self._checkpoint.tensors[f"{name}.weight"].spec
                for name in packable_layers(abstract_decoder(config))
            }
            self.widths = WidthChoice(f"{mean:g}bit", mean, stored, format)
        self._use(self.widths.recipe({}) if self.widths else read_recipe(quantize))
        self._devices = Devices.of(self.options.mesh)
        self._context = context = settings.context or min(_CONTEXT, longest)
        self._batch = batch = self._devices.batch(settings.batch, _BATCH)
        self._settings = dataclasses.replace(settings, context=context, batch=batch)
        self._chunks = None if data is None else self._read(data)

    def _read(self, data: Data) -> np.ndarray:
        tokenizer, fewest = load_tokenizer(self._checkpoint), _FEWEST_BATCHES * self._batch
        reader = _Reader(tokenizer, Prompts(tokenizer, self._context))
        with closing(reader.prompts.template):
            return read_chunks(reader, data, self._context, fewest, self._settings.seed)

    def _use(self, recipe: Recipe) -> None:
        recipe = recipe.for_format(self._format, self._checkpoint.tensors, self._checkpoint.config)
        self.recipe, self.options = recipe, dataclasses.replace(self._original.options, recipe=recipe)
        self.rounded = quantized_checkpoint(self._checkpoint, self.options)
        self._specs = blocks.changing(self._checkpoint.tensors, self.rounded.tensors)
        if not blocks.has_packed(self._specs):
            raise JaxqError(
                f"{recipe.name} changes no layer of this model: load the original, with no quantize"
            )
        if self._format == "gguf":
            narrowed = {name: _with_half_scales(self.rounded.tensors[name]) for name in self._specs}
            self.rounded = dataclasses.replace(self.rounded, tensors={**self.rounded.tensors, **narrowed})
            self._specs = {name: tensor.spec for name, tensor in narrowed.items()}
        if self._settings.rotate:
            bits = blocks.fewest_bits(self._specs)
            self._specs = {name: _with_rotation(spec, bits) for name, spec in self._specs.items()}

    def run(self, folder: Path | None) -> tuple[Checkpoint, CalibrationReport]:
        settings = self._settings
        identity = {
            "model": folder and fingerprint(dict(self._checkpoint.tensors)),
            "dtype": self.options.dtype,
            "recipe": fingerprint(str(self._specs)),
            "data": fingerprint(self._chunks),
        }
        journal = Journal(folder, dataclasses.asdict(settings) | identity, settings.minutes)
        scratch = Scratch(folder and folder.parent, self._devices.mesh)
        original = self._decoder(self._checkpoint.tensors, self._original.options)
        check_model_kernels(original.tensors, original.options)
        samples = settings.samples or self._default_samples(original, journal)
        judging, training = self._batches(samples, journal)
        fitting = training[: max(samples // self._batch, 2)]
        weighings = self._measure(original, fitting[: cdiv(_CURVATURE_TOKENS, fitting[0].size)], scratch)
        specs, rounded = self._specs, self.rounded.tensors
        plain = self._decoder(rounded, self.options)
        check_model_kernels(rounded, plain.options)
        stage = blocks.BlockStage(journal=journal, scratch=scratch, place=plain.placed)
        fitted = {**rounded, **_by_blocks(original, plain, specs, weighings, fitting, stage)}
        candidates = {ROUNDED: plain, "blocks": self._decoder(fitted, self.options)}
        # Text that the block stage has not seen comes first: its errors are the ones that are left.
        batches = training[len(fitting) :] + fitting
        if learned := distill(
            original, candidates["blocks"], specs, batches, journal, settings.steps, scratch
        ):
            candidates["end_to_end"] = self._decoder(fitted | learned, self.options)
        memory.return_freed_memory()
        scores = judge(original, candidates, judging, scratch)
        used = {"steps": journal.counts.get("steps", 0), "samples": len(fitting) * self._batch}
        report = CalibrationReport(
            settings={"quantize": Path(self.recipe.name).name, **settings.given(), **used},
            held_out=f"{len(judging) * self._batch * (self._context - 1)} tokens",
            original_bytes=sum(tensor.nbytes for tensor in self._checkpoint.tensors.values()),
            bytes=sum(tensor.nbytes for tensor in rounded.values()),
            scores=scores,
            kept=best_of(scores, "kl"),
            seconds=journal.seconds,
        )
        return dataclasses.replace(self.rounded, tensors=candidates[report.kept].tensors), report

    def _decoder(self, tensors: Mapping[str, StoredTensor], options: LoadOptions) -> StoredDecoder:
        config = self._checkpoint.config
        context = self._original.context or max(config.default_context, self._context)
        return StoredDecoder(config, tensors, dataclasses.replace(options, mesh=None), context, self._devices)

    def _default_samples(self, original: StoredDecoder, journal: Journal) -> int:
        if self._settings.minutes is None:
            return _SAMPLES
        ids = self._devices.divided(np.zeros((self._batch, self._context), np.int32))
        one_block = partial(
            decoder_parts.advance, original.blocks[0], *decoder_parts.embed(original.embed_and_head(), ids)
        )
        share = _FORWARD_PASSES_SHARE_OF_TIME / len(original.blocks)
        batches = journal.steps("batches", None, 1, share, one_block)
        return min(max(batches * self._batch, _FEWEST_SAMPLES), _MOST_SAMPLES)

    def _measure(
        self, original: StoredDecoder, batches: Sequence[jax.Array], scratch: Scratch
    ) -> list[Weighing]:
        """What weighs the errors of each part's layers. With a mean of bits, it also chooses the recipe."""
        parts, tensors = original.abstract, original.abstract.split(original.tensors)
        layers = list(map(packable_layers, [*parts.blocks, parts.embed_and_head]))
        weighings: list[Weighing] = [{} for _ in layers]
        sensitivities: list[dict[str, float]] = [{} for _ in layers]
        seed, is_choosing = self._settings.seed, self.widths is not None
        for index, measured in measure_curvature(original, layers, batches, seed, is_choosing, scratch):
            for layer, curvature in measured.items():
                if is_choosing and layer in layers[index]:
                    weight = blocks.widened(tensors[index][f"{layer}.weight"].read())
                    sensitivities[index][layer] = float(sensitivity(weight, curvature))
                # A block's inputs are measured again, once the blocks before it have been rounded.
                matrix = curvature.fisher if index < len(parts.blocks) else curvature.hessian
                if matrix is not None and matrix.ndim == 2:
                    weighings[index][layer] = scratch.keep(matrix)
        if self.widths:
            self._use(self.widths.recipe(parts.joined(sensitivities)))
        return weighings

    def _batches(self, samples: int, journal: Journal) -> tuple[list[jax.Array], list[jax.Array]]:
        """Batches `[batch, tokens]`: those that are held out, and the rest."""
        chunks, batch, settings = self._chunks, self._batch, self._settings
        if chunks is None:
            # With a time limit the steps are not known yet, and the text must not depend on them.
            steps = samples if settings.minutes else STEPS if settings.steps is None else settings.steps
            wanted = max(_MOST_HELD_OUT + samples + min(steps * batch, samples), _FEWEST_BATCHES * batch)
            write = partial(
                write_chunks, self._checkpoint, self._original.options, wanted, self._context, settings.seed
            )
            chunks = journal.once("text", 0, write)
        whole = chunks[: len(chunks) // batch * batch]
        batches = self._devices.divided(list(whole.reshape(-1, batch, self._context)))
        held_out = max(min(_MOST_HELD_OUT // batch, len(batches) // 8), 1)
        return batches[:held_out], batches[held_out:]


def _with_half_scales(tensor: StoredTensor) -> StoredTensor:
    """Narrows a tensor's scales and biases to float16, which is all that GGUF holds."""
    spec = tensor.spec
    if not isinstance(spec, PackedWeight) or spec.scaling != "float":
        return tensor
    half = PackedWeight.abstract(spec.shape, spec.code, spec.group_size, np.float16)

    def read() -> PackedWeight:
        return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype, copy=False), tensor.read(), half)

    return StoredTensor(half, read, tensor.file)


def _with_rotation(spec: Spec, fewest_bits: int) -> Spec:
    """A Hadamard rotation spreads outliers over their group. Layers of one width share theirs."""
    if not isinstance(spec, PackedWeight) or blocks.is_negligible(spec, fewest_bits):
        return spec
    columns = spec.shape[1]
    signs = np.random.default_rng(columns).choice([-1, 1], columns)
    return dataclasses.replace(spec, rotation=Rotation.of(math.gcd(columns, _WIDEST_ROTATION), signs))


def _by_blocks(
    original: StoredDecoder,
    rounded: StoredDecoder,
    specs: Mapping[str, Spec],
    weighings: list[Weighing],
    ids: Sequence[jax.Array],
    stage: blocks.BlockStage,
) -> dict[str, StoredTensor]:
    """Empties `weighings` as it goes. The embedding is first, so that the blocks can correct its error."""
    *of_blocks, outer_specs = original.abstract.split(specs)
    with progress.task("Calibrating the embedding"):
        fit = partial(_fit_tables, original, rounded, outer_specs, weighings.pop(), blocks.fewest_bits(specs))
        tables = blocks.holding(stage.journal.once("ends", outer_specs, fit), outer_specs, stage.scratch)
    quantized = dataclasses.replace(rounded, tensors={**rounded.tensors, **tables})
    batches: Sequence[BlockInputs] = stage.scratch.keep_each(_first_inputs(original, quantized, ids))
    fitted = []
    with progress.task("Calibrating blocks", len(of_blocks)) as advance:
        for index, own in enumerate(of_blocks):
            graph = decoder_parts.block_graph(original.abstract.blocks[index])
            tensors, batches = stage.calibrate(
                f"block-{index}", graph, original.blocks[index], own, batches, weighings.pop(0)
            )
            fitted.append(blocks.holding(tensors, own, stage.scratch))
            advance(1)
    return original.abstract.joined([*fitted, tables])


def _first_inputs(
    original: StoredDecoder, quantized: StoredDecoder, ids: Sequence[jax.Array]
) -> Iterator[BlockInputs]:
    exact, rounded = original.embed_and_head(), quantized.embed_and_head()
    for batch in ids:
        yield BlockInputs(decoder_parts.embed(exact, batch)[0], *decoder_parts.embed(rounded, batch))


def _fit_tables(
    original: StoredDecoder, rounded: StoredDecoder, specs: Mapping[str, Spec], hessians: Weighing, bits: int
) -> dict[str, Tensor]:
    """Rounds what lies outside the blocks: the embedding and the head."""
    fitted: dict[str, Any] = {}
    for name, spec in specs.items():
        if not isinstance(spec, PackedWeight) or blocks.is_negligible(spec, bits):
            fitted[name] = rounded.tensors[name].read()
            continue
        kept = hessians.get(name.removesuffix(".weight"))
        hessian = damped(kept() if kept else jnp.eye(spec.shape[1]), _TABLE_DAMPING)
        fitted[name] = table = empty_rows(spec, spec.shape[0])
        for rows, dense in dense_blocks(original.tensors[name].read()):
            own = take_rows(spec, rows)
            packed = blocks.stored(gptq_round(blocks.widened(dense), hessian, own), own)
            for whole, leaf in zip(jax.tree.leaves(table), jax.tree.leaves(packed), strict=True):
                whole[rows] = leaf
    return fitted
