"""What calibration gains: on SmolLM2-135M-Instruct, and for the FP8 scales of the tests' tiny FLUX.1.

python -m benchmarks.calibration gguf|low-bits|mixed CALIBRATION_TEXT EVALUATION_TEXT
python -m benchmarks.calibration scales

Calibrated models are kept in `--out`, so a second run only scores them. `gguf` needs llama-cpp-python, and
llama.cpp's `llama-imatrix` and `llama-quantize` on the path.
"""

import argparse
import functools
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

import jaxq
from benchmarks.rows import markdown
from jaxq.progress import showing_progress
from jaxq.training.data.corpus import Corpus
from jaxq.training.evaluation import read_chunks, score

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLUX_TINY = Path(__file__).parents[2] / "tests" / "data" / "flux-tiny"
CONTEXT, CHUNKS, FEW_CHUNKS = 512, 12, 4
CLOSED_FORM = {"samples": 32, "steps": 0}
MINUTES = 45
QUESTIONS = (
    "How do I make a good cup of tea?",
    "Write a short letter to thank a neighbour for watering my plants.",
    "What is the difference between a list and a tuple in Python?",
    "Plan a rainy day for two small children.",
    "I can't sleep before exams. What should I try?",
    "Explain why the sky is blue to a six-year-old.",
    "Suggest a name and a slogan for a bicycle repair shop.",
    "What should I ask before I rent a flat?",
)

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

    def chunks(self, text: Path, count: int) -> np.ndarray:
        return read_chunks(self.model, Corpus(text), CONTEXT, count)


def calibrated(model: Any, quantize: str, data: Any, out: Path, **settings: Any) -> dict[str, Any]:
    """The run's report."""
    if not out.exists():
        jaxq.calibrate(model, quantize, data, out=out, **settings)
    return json.loads(Path(f"{out}.report.json").read_bytes())


def llama_cpp_perplexity(path: Path, chunks: np.ndarray) -> float:
    from benchmarks.peers.llama_cpp_peer import Peer

    peer, first, surprises = Peer(path, CONTEXT), CONTEXT // 2, []
    for chunk in chunks:
        log_probabilities = log_softmax(peer.logits(chunk[:-1].tolist(), first), axis=1)
        surprises.append(-np.take_along_axis(log_probabilities, chunk[first + 1 :, None], axis=1))
    peer.close()
    return float(np.exp(np.mean(surprises, dtype=float)))


def gguf(folder: Path, calibration: Path, evaluation: Path) -> str:
    """Against llama.cpp's importance matrix, from as many tokens of the same text."""
    from benchmarks import inputs

    original, source, matrix = Original(), inputs.smollm2("F16"), folder / "imatrix.gguf"
    prose = original.chunks(evaluation, CHUNKS)
    folder.mkdir(exist_ok=True)
    run_unless_there(
        matrix, "llama-imatrix", "-m", source, "-f", calibration, "--chunks", 16, "--no-ppl", "-o", matrix
    )
    base, lines = llama_cpp_perplexity(source, prose), []
    for recipe in ("q4_k_m", "q3_k_m"):
        theirs, rounded, ours = (
            folder / f"{recipe}-{way}.gguf" for way in ("imatrix", "rounded", "calibrated")
        )
        run_unless_there(theirs, "llama-quantize", "--imatrix", matrix, source, theirs, recipe)
        run_unless_there(
            rounded, sys.executable, "-m", "jaxq", "convert", SMOLLM2, rounded, f"--quantize={recipe}"
        )
        calibrated(original.model, recipe, calibration, ours, **CLOSED_FORM)
        for path in (rounded, theirs, ours):
            perplexity = llama_cpp_perplexity(path, prose)
            lines.append(
                [path.stem, f"{path.stat().st_size:,}", f"{perplexity:.2f}", f"{perplexity - base:.2f}"]
            )
    return f"{markdown(['', 'bytes', 'perplexity in llama.cpp', 'lost'], lines)}\n\nF16: {base:.2f}"


def run_unless_there(product: Path, *command: object) -> None:
    if not product.exists():
        subprocess.run(list(map(str, command)), check=True, capture_output=True)


def low_bits(folder: Path, calibration: Path, evaluation: Path) -> str:
    """Each run beside its own closed form, which has the same samples and no steps."""
    original, runs = Original(), {}
    for recipe in ("int3", "int2"):
        timed = calibrated(original.model, recipe, calibration, folder / recipe, minutes=MINUTES)
        closed = {"samples": timed["settings"]["samples"], "steps": 0}
        runs[f"{recipe}-closed"] = calibrated(
            original.model, recipe, calibration, folder / f"{recipe}-closed", **closed
        )
        runs[recipe] = timed
    return scored(original, folder, runs, evaluation)


def mixed(folder: Path, calibration: Path, evaluation: Path) -> str:
    """The plain split has 4 bits in the embedding and in the last blocks, and is no smaller."""
    original, split = Original(), folder / "split.toml"
    folder.mkdir(exist_ok=True)
    wide = ["*embed_tokens", *(f"model.layers.{index}.*" for index in range(19, 30))]
    split.write_text('default = "int3"\n[layers]\n' + "".join(f'"{pattern}" = "int4"\n' for pattern in wide))
    recipes = {"3.5bit": "3.5bit", "split": str(split)}
    runs = {
        name: calibrated(original.model, one, calibration, folder / name, **CLOSED_FORM)
        for name, one in recipes.items()
    }
    return scored(original, folder, runs, evaluation)


def scored(original: Original, folder: Path, reports: dict[str, Any], evaluation: Path) -> str:
    """The chats are the original's own answers."""
    asked = [[{"role": "user", "content": question}] for question in QUESTIONS]
    answers = original.model.generate(asked, max_tokens=256, temperature=0.8, seed=0)
    chats = [[*one, {"role": "assistant", "content": text}] for one, text in zip(asked, answers, strict=True)]
    texts = [
        original.chunks(evaluation, CHUNKS),
        original.chunks(Path(argparse.__file__), FEW_CHUNKS),
        read_chunks(original.model, Corpus([{"messages": chat} for chat in chats]), CONTEXT // 2, FEW_CHUNKS),
    ]
    lines = []
    for name, report in reports.items():
        model = jaxq.load(folder / name, context=CONTEXT)
        prose, code, chat = (score(model, chunks, original) for chunks in texts)
        ratio = prose.perplexity / prose.reference_perplexity
        sizes = report["bytes"] / 1e6, report["settings"]["samples"], report["settings"]["steps"]
        figures = [f"{sizes[0]:.1f}", *sizes[1:], f"{prose.perplexity:.2f}", f"{ratio:.2f}"]
        lines.append([name, *figures, *(f"{one.kl:.3f}" for one in (prose, code, chat))])
    header = ["", "MB", "samples", "steps", "perplexity", "over the original's", "KL: prose", "code", "chat"]
    return f"{markdown(header, lines)}\n\nThe original's perplexity: {prose.reference_perplexity:.2f}"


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
    parts = {"gguf": gguf, "low-bits": low_bits, "mixed": mixed, "scales": scales}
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
