"""What 8-bit attention and the int8 cache cost: against float64, and in SmolLM2-135M-Instruct's perplexity.

python -m benchmarks.attention_quality TEXT
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxq
from benchmarks.rows import markdown
from jaxq.engine.runner.step import build_step
from jaxq.engine.sampling.sampler import SamplingInputs
from jaxq.engine.scheduler.sequence import SequenceState
from jaxq.kernels import attention
from jaxq.training import evaluation
from jaxq.training.data.corpus import Corpus

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, CHUNKS = 512, 12
FIRST_SCORED = CONTEXT // 2


def exact_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    q, k, v = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v))
    logits = q @ k.mT / np.sqrt(q.shape[-1])
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2)


def relative_error(got: Any, want: np.ndarray) -> float:
    return np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)


def kernel_errors() -> str:
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2048, 2, 128)).astype(np.float32)
    cases = {"unit Gaussians": k, "8 of K's channels offset by 50": k + np.float32(np.arange(128) < 8) * 50}
    lines = []
    for name, keys in cases.items():
        want = exact_attention(q, keys, v)
        errors = [relative_error(attention(q, keys, v, precision=p), want) for p in ("int8", "fp8")]
        lines.append([name, *(f"{error:.2%}" for error in errors)])
    return markdown(["relative L2 error, 2,048 tokens, heads of 128", "int8", "fp8"], lines)


class Recorded:
    """Stands in for a model in `evaluation.score`, with the logits of the scored tokens of each chunk."""

    def __init__(self, chunks: np.ndarray, logits: Iterable[np.ndarray]) -> None:
        self._logits = {chunk[:-1].tobytes(): rows for chunk, rows in zip(chunks, logits, strict=True)}

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return np.pad(self._logits[ids.tobytes()], [(FIRST_SCORED, 0), (0, 0)])


def by_prefill(model: jaxq.LanguageModel, chunks: np.ndarray) -> Any:
    return Recorded(chunks, (model.logits(chunk[:-1])[FIRST_SCORED:].copy() for chunk in chunks))


def without_a_cache(model: jaxq.LanguageModel, chunks: np.ndarray) -> Any:
    head = jax.jit(lambda module, hidden: module.logits(hidden[0, FIRST_SCORED:]))
    return Recorded(chunks, (head(model.module, model.module.model(chunk[None, :-1])) for chunk in chunks))


def by_decoding(model: jaxq.LanguageModel, chunks: np.ndarray) -> Any:
    """The first halves are prompts. Each later token is then fed in, as if the model had chosen it."""
    runner, [scheduler] = model.engine.runner, model.engine.schedulers
    texts = {SequenceState(chunk[:FIRST_SCORED].tolist(), CONTEXT - 1): chunk.tolist() for chunk in chunks}
    logits: dict[SequenceState, list[np.ndarray]] = {sequence: [] for sequence in texts}
    for sequence in texts:
        scheduler.add(sequence)
    while spans := scheduler.plan():
        greedy = np.zeros(len(SamplingInputs._fields), np.float32).tobytes()
        rows = np.asarray(runner.run(build_step(runner.plan, spans, [greedy] * len(spans))).values)
        for span, row in zip(spans, rows, strict=False):
            scheduler.advance(span)
            sequence, _, stop = span
            if stop > FIRST_SCORED:
                logits[sequence].append(row)
            if stop == len(sequence.tokens):
                sequence.tokens.append(texts[sequence][stop])
    assert not scheduler.preemptions
    return Recorded(chunks, map(np.stack, logits.values()))


def model_quality(text: Path) -> str:
    """Everything else is in float32, so only what a line names is rounded."""

    def load(**options: str) -> jaxq.LanguageModel:
        return jaxq.load(MODEL, dtype="float32", context=CONTEXT, **options)

    exact = load()
    chunks = evaluation.read_chunks(exact, Corpus(text), CONTEXT, CHUNKS)
    reference, lines = by_prefill(exact, chunks), []
    for name, options, score in [
        ("int8 attention", {"attention": "int8"}, by_prefill),
        ("int8 attention, no cache", {"attention": "int8"}, without_a_cache),
        ("fp8 attention", {"attention": "fp8"}, by_prefill),
        ("int8 cache, token by token", {"kv_cache": "int8"}, by_decoding),
    ]:
        quality = evaluation.score(score(load(**options), chunks), chunks, reference)
        rise = quality.perplexity / quality.reference_perplexity - 1
        lines.append([name, f"{quality.perplexity:.3f}", f"{rise:+.2%}", f"{quality.kl:.1e}"])
    lines.insert(0, ["float32", f"{quality.reference_perplexity:.3f}", "", ""])
    return markdown(["SmolLM2-135M-Instruct", "perplexity", "change", "KL from float32"], lines)


if __name__ == "__main__":
    print(kernel_errors(), end="\n\n", flush=True)
    print(model_quality(Path(sys.argv[1])))
