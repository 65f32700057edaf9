"""What calibration gains: on SmolLM2-135M-Instruct, and for the FP8 scales of the tests' tiny FLUX.1.

python -m benchmarks.calibration q4_0|sizes CALIBRATION_TEXT EVALUATION_TEXT
python -m benchmarks.calibration scales

Calibrated models are kept in `--out`, so a second run only scores them.
"""

import argparse
import functools
import inspect
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

import jaxq
from benchmarks.rows import markdown
from jaxq.calibration.plot import Line, log_plot
from jaxq.progress import showing_progress
from jaxq.text.evaluation import evaluate, read_text, split_into_chunks

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLUX_TINY = Path(__file__).parents[1] / "tests" / "data" / "flux-tiny"
CONTEXT, CHUNKS, FEW_CHUNKS = 512, 12, 4
SHORT = {"samples": 16, "context": 128, "block_steps": 0, "steps": 8}
BUDGETS = {"int4": SHORT | {"block_steps": 12, "steps": 16}} | dict.fromkeys(("int3", "int2", "1bit"), SHORT)

SUBJECTS = ("a red fox", "an old lighthouse", "two children", "a bowl of plums")
MANNERS = ("at dawn, oil on canvas", "in heavy rain, a photograph")
OTHER_SUBJECTS = ("A steam train", "portrait of a baker", "Snow", "three kites")
OTHER_MANNERS = ("on a glass bridge", "by candlelight", "in ink", "seen from above")


class Original:
    """Keeps its logits, since every row is compared with them."""

    def __init__(self) -> None:
        self.model = jaxq.load(SMOLLM2, context=CONTEXT)
        self._logits = functools.cache(self.model.logits)

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return self._logits(tuple(ids.tolist()))

    def chunks(self, text: str, count: int) -> np.ndarray:
        return split_into_chunks(self.model.tokenizer, text, CONTEXT, count)


def calibrated(model: Any, quantize: str, data: Any, out: Path, **settings: Any) -> dict[str, Any]:
    """The run's report."""
    if not out.exists():
        jaxq.calibrate(model, quantize, data, out=out, **settings)
    return json.loads(Path(f"{out}.report.json").read_bytes())


def llama_cpp_perplexity(path: Path, chunks: np.ndarray) -> float:
    from benchmarks.llama_cpp_peer import Peer

    peer, first, surprises = Peer(path, CONTEXT), CONTEXT // 2, []
    for chunk in chunks:
        log_probabilities = log_softmax(peer.logits(chunk[:-1].tolist(), first), axis=1)
        surprises.append(-np.take_along_axis(log_probabilities, chunk[first + 1 :, None], axis=1))
    peer.close()
    return float(np.exp(np.mean(surprises, dtype=float)))


def q4_0(folder: Path, calibration: Path, evaluation: Path) -> str:
    import llama_cpp  # noqa: F401 (its absence should show before the long work)

    from benchmarks import inputs

    original, out = Original(), folder / "q4_0.gguf"
    report = calibrated(original.model, "q4_0", calibration, out)
    prose = original.chunks(read_text(evaluation), CHUNKS)
    code = original.chunks(inspect.getsource(argparse), FEW_CHUNKS)
    lines = []
    for name, path in {"calibrated": out, "rounded": inputs.smollm2("Q4_0")}.items():
        model = jaxq.load(path, context=CONTEXT)
        perplexities = llama_cpp_perplexity(path, prose), evaluate(model, prose).perplexity
        figures = [*(f"{one:.2f}" for one in perplexities), f"{evaluate(model, code, original).kl:.3f}"]
        lines.append([name, f"{path.stat().st_size / 1e6:.2f}", *figures])
    header = ["Q4_0", "MB", "perplexity in llama.cpp", "in jaxq", "KL on Python code"]
    return f"{markdown(header, lines)}\n\n{report['settings']}: {report['seconds'] / 60:.0f} minutes"


def sizes(folder: Path, calibration: Path, evaluation: Path) -> str:
    original, lines = Original(), []
    prose = original.chunks(read_text(evaluation), FEW_CHUNKS)
    points: dict[str, list[tuple[float, float]]] = {"rounded": [], "calibrated": []}
    for recipe, budget in BUDGETS.items():
        size = calibrated(original.model, recipe, calibration, folder / recipe, **budget)["bytes"] / 1e6
        sources = {"rounded": (SMOLLM2, recipe), "calibrated": (folder / recipe,)}
        qualities = [evaluate(jaxq.load(*one, context=CONTEXT), prose, original) for one in sources.values()]
        for name, quality in zip(sources, qualities, strict=True):
            points[name].append((size, quality.perplexity))
        perplexities = [f"{one.perplexity:,.{1 if one.perplexity < 1000 else 0}f}" for one in qualities]
        lines.append([f"`{recipe}`", f"{size:.1f}", *perplexities, *(f"{one.kl:.2f}" for one in qualities)])
        print(*lines[-1], flush=True)
    plot = log_plot([Line(name, own, list(BUDGETS)) for name, own in points.items()], "MB", "perplexity")
    (folder / "calibration.svg").write_text(plot, encoding="utf-8")
    header = ["recipe", "MB", "perplexity, rounded", "calibrated", "KL, rounded", "calibrated"]
    return f"{markdown(header, lines)}\n\nThe original's perplexity: {qualities[0].reference_perplexity:.2f}"


def scales(folder: Path) -> str:
    """The error of the final latent, on prompts and noise that neither run has met."""
    model, size = jaxq.load(FLUX_TINY, dtype="float32"), {"height": 96, "width": 160}
    prompts = list(map(" ".join, itertools.product(SUBJECTS, MANNERS)))
    others = list(map(" ".join, itertools.product(OTHER_SUBJECTS, OTHER_MANNERS)))

    def latents(model: Any) -> np.ndarray:
        return np.asarray(model.generate(others, steps=4, seed=1, output="latent", **size))

    expected, errors = latents(model).reshape(len(others), -1), {}
    for name, steps in {"gathered": 0, "learned": 16}.items():
        out = folder / f"{name}.json"
        calibrated(model, "fp8-attention", prompts, out, steps=steps, sampling_steps=4, **size)
        rounded = latents(jaxq.load(FLUX_TINY, dtype="float32", attention_scales=out)).reshape(expected.shape)
        errors[name] = np.linalg.norm(rounded - expected, axis=1) / np.linalg.norm(expected, axis=1)
    lines = [[name, f"{own.mean():.4f}", f"{own.max():.4f}"] for name, own in errors.items()]
    wins = (errors["learned"] < errors["gathered"]).sum()
    return f"{markdown(['scales', 'mean', 'worst'], lines)}\n\nLearned is better on {wins} of {len(others)}."


def main() -> None:
    parts = {"q4_0": q4_0, "sizes": sizes, "scales": scales}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration")
    parser.add_argument("part", choices=parts)
    parser.add_argument("texts", nargs="*", type=Path, help="the text to calibrate on, and the one to score")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="the folder to write")
    arguments = parser.parse_args()
    if len(arguments.texts) != (wanted := 0 if arguments.part == "scales" else 2):
        parser.error(f"{arguments.part} takes {wanted} texts")
    with showing_progress():
        print(parts[arguments.part](arguments.out, *arguments.texts))


if __name__ == "__main__":
    main()
