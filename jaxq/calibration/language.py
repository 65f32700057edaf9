"""Calibrating a language model."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq import progress
from jaxq.calibration import blocks, decoder_parts
from jaxq.calibration.closed_form import Batch
from jaxq.calibration.data import Data, read_chunks, sample_chunks
from jaxq.calibration.decoder_parts import Parts, divergence, embed, log_probabilities
from jaxq.calibration.devices import Devices
from jaxq.calibration.distillation import distill
from jaxq.calibration.feedback import round_with_feedback
from jaxq.calibration.journal import Journal, fingerprint
from jaxq.calibration.moments import damped
from jaxq.calibration.report import ORIGINAL, ROUNDED, Report, Score, best_of
from jaxq.calibration.settings import Settings
from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import EMBEDDING, HEAD, Checkpoint, Spec, StoredTensor, Tensor
from jaxq.kernels.packed import PackedWeight
from jaxq.models.language.decoder import Decoder
from jaxq.models.parameters import named_parameters
from jaxq.runtime import weights
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.self_check import vet_kernels
from jaxq.text.loading import quantized_checkpoint
from jaxq.text.model import LanguageModel

_CONTEXT, _BATCH, _SAMPLES, _BLOCK_STEPS = 256, 2, 64, 20
_BLOCKS_SHARE_OF_TIME = 0.25
_MOST_HELD_OUT = 8
# One batch to judge, one to check each regression, and two to fit.
_FEWEST_BATCHES = 4
_HEAD_BATCHES = 6
# An embedding is also read row by row, where error feedback only adds error.
_HEAD_DAMPING = 0.1


class LanguageCalibration:
    """Checks everything when it is made, and does the work in `run`. `options` are those of the result."""

    def __init__(
        self, model: LanguageModel, options: LoadOptions, format: str, data: Data | None, settings: Settings
    ) -> None:
        assert options.recipe
        settings.refuse("a language model", "height", "width", "sampling_steps")
        if (settings.context or 0) > model.context:
            raise JaxqError(f"context is {settings.context}, but the model holds {model.context}: give fewer")
        self._model, self._options, self._recipe = model, options, options.recipe.name
        self._devices = Devices.of(options.mesh)
        self._context = context = settings.context or min(_CONTEXT, model.context)
        self._batch = batch = self._devices.batch(settings.batch, _BATCH)
        self._settings = dataclasses.replace(settings, context=context, batch=batch)
        self._chunks = None if data is None else read_chunks(model, data, context, _FEWEST_BATCHES * batch)
        self._checkpoint = model.to_checkpoint()
        self.rounded = quantized_checkpoint(self._checkpoint, options)
        self._specs = blocks.changing(self._checkpoint.tensors, self.rounded.tensors)
        if not blocks.has_packed(self._specs):
            raise JaxqError(
                f"{self._recipe} changes no layer of this model: load the original, with no quantize"
            )
        if format == "gguf":
            narrowed = {name: _with_half_scales(self.rounded.tensors[name]) for name in self._specs}
            self.rounded = dataclasses.replace(self.rounded, tensors={**self.rounded.tensors, **narrowed})
            self._specs = {name: tensor.spec for name, tensor in narrowed.items()}

    def run(self, folder: Path | None) -> tuple[Checkpoint, Report]:
        settings, specs, rounded = self._settings, self._specs, self.rounded.tensors
        identity = {
            "model": folder and fingerprint(self._checkpoint.tensors),
            "dtype": self._options.dtype,
            "recipe": fingerprint(str(specs)),
            "data": fingerprint(self._chunks),
        }
        journal = Journal(folder, identity | dataclasses.asdict(settings), settings.minutes)
        samples = settings.samples or _SAMPLES
        judging, training = self._batches(samples, journal)
        fitting = training[: max(samples // self._batch, 2)]
        original = self._original()
        vet_kernels(rounded, dataclasses.replace(self._options, mesh=None))
        block_steps = settings.block_steps
        if block_steps is None and blocks.fewest_bits(specs) >= 4:
            block_steps = 0
        for_judging_blocks = [] if block_steps == 0 else judging
        stage = blocks.BlockStage(
            journal=journal,
            devices=self._devices,
            held_out=len(for_judging_blocks),
            steps_name="block_steps",
            steps=block_steps,
            default_steps=_BLOCK_STEPS,
            share=_BLOCKS_SHARE_OF_TIME / len(original.blocks),
        )
        candidates = {
            ROUNDED: {name: rounded[name].read() for name in specs},
            "blocks": _by_blocks(original, specs, for_judging_blocks + fitting, stage),
        }

        def student(tensors: Mapping[str, Tensor]) -> Parts:
            parts = original.with_values(self._devices.copied(dict(tensors)))
            for part in (*parts.blocks, parts.ends):
                weights.configure(part, self._options)
            return parts

        # Text that the block stage has not seen comes first: its errors are the ones that are left.
        batches = training[len(fitting) :] + fitting
        learned = distill(original, student(candidates["blocks"]), specs, batches, journal, settings.steps)
        if learned:
            candidates["end_to_end"] = candidates["blocks"] | learned

        scores = _judge(original, {name: student(tensors) for name, tensors in candidates.items()}, judging)
        report = Report(
            settings={"quantize": self._recipe, **settings.given(), **journal.counts}
            | {"samples": len(fitting) * self._batch},
            held_out=f"{len(judging) * self._batch * (self._context - 1)} tokens",
            original_bytes=sum(tensor.nbytes for tensor in self._checkpoint.tensors.values()),
            bytes=sum(tensor.nbytes for tensor in rounded.values()),
            scores=scores,
            kept=best_of(scores, "kl"),
            seconds=journal.seconds,
        )
        tensors = blocks.replaced(rounded, candidates[report.kept])
        return dataclasses.replace(self.rounded, tensors=tensors), report

    def _batches(self, samples: int, journal: Journal) -> tuple[list[jax.Array], list[jax.Array]]:
        """Shuffled batches `[batch, tokens]`: those that are held out, and the rest."""
        chunks, batch, seed = self._chunks, self._batch, self._settings.seed
        if chunks is None:
            wanted = max(samples + _MOST_HELD_OUT, _FEWEST_BATCHES * batch)
            chunks = journal.once("text", 0, lambda: sample_chunks(self._model, wanted, self._context, seed))
        order = np.random.default_rng(seed).permutation(len(chunks))[: len(chunks) // batch * batch]
        batches = self._devices.divided(list(chunks[order].reshape(-1, batch, self._context)))
        held_out = max(min(_MOST_HELD_OUT // batch, len(batches) // 8), 1)
        return batches[:held_out], batches[held_out:]

    def _original(self) -> Parts:
        """A model on a mesh has divided weights, so it is loaded again, whole."""
        module = self._model.module
        if self._options.mesh is not None:
            options = dataclasses.replace(self._model.options, mesh=None)
            module = Decoder(module.config, options.compute_dtype)
            module.model.context = self._model.context
            weights.fill(module, self._checkpoint.tensors, options, self._checkpoint.path)
        return self._devices.copied(Parts.of(module))


def _with_half_scales(tensor: StoredTensor) -> StoredTensor:
    """GGUF's scales and biases are float16, whatever the recipe would choose."""
    spec = tensor.spec
    if not isinstance(spec, PackedWeight):
        return tensor
    half = PackedWeight.described(spec.shape, spec.code, spec.group_size, np.float16)

    def read() -> PackedWeight:
        return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype, copy=False), tensor.read(), half)

    return StoredTensor(half, read, tensor.file)


def _by_blocks(
    original: Parts, specs: Mapping[str, Spec], ids: Sequence[jax.Array], stage: blocks.BlockStage
) -> dict[str, Tensor]:
    *of_blocks, of_ends = original.split(specs)
    with progress.task("Calibrating the embedding"):
        fit = partial(_fit_ends, original, of_ends, ids[stage.held_out :], blocks.fewest_bits(specs))
        ends = stage.journal.once("ends", of_ends, fit)
    quantized = original.with_values(stage.devices.copied(ends))
    batches = [Batch(embed(original.ends, one)[0], *embed(quantized.ends, one)) for one in ids]
    fitted = []
    with progress.task("Calibrating blocks", len(original.blocks)) as advance:
        for index, (block, own) in enumerate(zip(original.blocks, of_blocks, strict=True)):
            contexts = [decoder_parts.next_context(block, batch.original, batch.side) for batch in batches]
            tensors, batches = stage.calibrate(
                f"block-{index}", decoder_parts.wiring(block), block, own, batches
            )
            batches = [batch._replace(side=context) for batch, context in zip(batches, contexts, strict=True)]
            fitted.append(tensors)
            advance(1)
    return original.joined([*fitted, ends])


def _fit_ends(
    original: Parts, specs: Mapping[str, Spec], ids: Sequence[jax.Array], bits: int
) -> dict[str, Tensor]:
    """These go first, so that the blocks can correct the embedding's error."""
    values, fitted = named_parameters(original.ends), {}
    for name, spec in specs.items():
        value: Any = blocks.widened(values[name])
        if isinstance(spec, PackedWeight):
            hessian = jnp.eye(spec.shape[1])
            is_head = name == (EMBEDDING if original.ends.lm_head is None else HEAD)
            if is_head and not blocks.is_negligible(spec, bits):
                moments = sum(
                    _head_hessian(original.ends, original.hidden(one)) for one in ids[:_HEAD_BATCHES]
                )
                hessian = damped(jnp.asarray(moments), _HEAD_DAMPING)
            value = round_with_feedback(value, hessian, spec)
        fitted[name] = jax.device_get(blocks.stored(value, spec))
    return fitted


def _judge(
    original: Parts, candidates: Mapping[str, Parts], batches: Sequence[jax.Array]
) -> dict[str, Score]:
    """Runs the candidates packed, and side by side with the original, so that no layer's output is kept."""
    models = {ORIGINAL: original, **candidates}
    errors, figures = defaultdict(list), defaultdict(list)
    with progress.task("Judging", len(batches)) as advance:
        for ids in batches:
            states = {name: embed(parts.ends, ids) for name, parts in models.items()}
            for index in range(len(original.blocks)):
                for name, (x, context) in states.items():
                    states[name] = decoder_parts.advance(models[name].blocks[index], x, context)
                    errors[name].append(blocks.relative_error(states[name][0], states[ORIGINAL][0]))
            expected = _log_probabilities(original.ends, states[ORIGINAL][0])
            for name, (x, _) in states.items():
                figures[name].append(_figures(ids, expected, _log_probabilities(models[name].ends, x)))
            advance(1)
    scores = {}
    for name in models:
        surprise, kl, agreement = np.mean(jax.device_get(figures[name]), axis=0, dtype=float).tolist()
        by_block = np.reshape(jax.device_get(errors[name]), (len(batches), -1)).mean(0)
        own = {"perplexity": math.exp(min(surprise, 700)), "kl": kl, "top_token_agreement": agreement}
        scores[name] = Score(own, np.sqrt(by_block).tolist())
    return scores


_log_probabilities = jax.jit(log_probabilities)


@jax.jit
def _figures(ids: jax.Array, expected: jax.Array, actual: jax.Array) -> tuple[jax.Array, ...]:
    expected, actual = expected[:, :-1], actual[:, :-1]
    surprise = -jnp.take_along_axis(actual, ids[:, 1:, None], axis=-1).mean()
    return surprise, divergence(expected, actual), (expected.argmax(-1) == actual.argmax(-1)).mean()


@jax.jit
def _head_hessian(ends: Decoder, hidden: jax.Array) -> jax.Array:
    x = ends.model.norm(hidden).astype(jnp.float32)
    return jnp.einsum("bti,btj->ij", x, x, precision="highest")
