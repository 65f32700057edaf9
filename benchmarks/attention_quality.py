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
from jaxq.kernels import attention
from jaxq.kernels.attention.paged import PAGE_SIZE
from jaxq.text import evaluation
from tests.kernels.attention_cases import exact_attention, gaussian, relative_error

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, CHUNKS = 512, 12
FIRST_SCORED = CONTEXT // 2


def kernel_errors() -> str:
    q, k, v = gaussian(0, *[(1, 2048, 2, 128)] * 3)
    cases = {"unit Gaussians": k, "8 of K's channels offset by 50": k + np.float32(np.arange(128) < 8) * 50}
    lines = []
    for name, keys in cases.items():
        want = exact_attention(q, keys, v)
        errors = [relative_error(attention(q, keys, v, precision=p), want) for p in ("int8", "fp8")]
        lines.append([name, *(f"{error:.2%}" for error in errors)])
    return markdown(["relative L2 error, 2,048 tokens, heads of 128", "int8", "fp8"], lines)


class Recorded:
    """Stands in for a model in `evaluation.evaluate`, with the logits of the scored tokens of each chunk."""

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
    """The first halves are prompts. Each scored token is then a decoding step of all the chunks."""
    runner, count = model.engine.runner, len(chunks)
    pages = np.arange(count * CONTEXT // PAGE_SIZE).reshape(count, -1)
    assert pages.size <= runner.plan.pages

    def extend(rows: slice, start: int, stop: int) -> np.ndarray:
        step = runner.blank_step(*chunks[rows, start:stop].shape)
        step.tokens[:], step.sequences.page_table[:] = chunks[rows, start:stop], pages[rows]
        step.sequences.starts[:], step.sequences.counts[:] = start, stop - start
        return np.asarray(runner.run(step._replace(wants_last=True)).last)

    for row in range(count):
        extend(slice(row, row + 1), 0, FIRST_SCORED)
    steps = [extend(slice(None), start, start + 1) for start in range(FIRST_SCORED, CONTEXT - 1)]
    return Recorded(chunks, np.stack(steps, axis=1))


def model_quality(text: str) -> str:
    """Everything else is in float32, so only what a line names is rounded."""

    def load(**options: str) -> jaxq.LanguageModel:
        return jaxq.load(MODEL, dtype="float32", context=CONTEXT, **options)

    exact = load()
    chunks = evaluation.split_into_chunks(exact.tokenizer, text, CONTEXT, CHUNKS)
    reference, lines = by_prefill(exact, chunks), []
    for name, options, score in [
        ("int8 attention", {"attention": "int8"}, by_prefill),
        ("int8 attention, no cache", {"attention": "int8"}, without_a_cache),
        ("fp8 attention", {"attention": "fp8"}, by_prefill),
        ("int8 cache, token by token", {"kv_cache": "int8"}, by_decoding),
    ]:
        quality = evaluation.evaluate(score(load(**options), chunks), chunks, reference)
        rise = quality.perplexity / quality.reference_perplexity - 1
        lines.append([name, f"{quality.perplexity:.3f}", f"{rise:+.2%}", f"{quality.kl:.1e}"])
    lines.insert(0, ["float32", f"{quality.reference_perplexity:.3f}", "", ""])
    return markdown(["SmolLM2-135M-Instruct", "perplexity", "change", "KL from float32"], lines)


if __name__ == "__main__":
    text = evaluation.read_text(Path(sys.argv[1]))
    print(kernel_errors(), end="\n\n", flush=True)
    print(model_quality(text))
