"""What calibration gains and costs: on SmolLM2, and for the FP8 scales of the tests' tiny FLUX.1.

python -m benchmarks.calibration int3 PROSE_TO_SCORE
python -m benchmarks.calibration peers PROSE_TO_SCORE PYTHON
python -m benchmarks.calibration int2|gguf|mixed CALIBRATION_TEXT PROSE_TO_SCORE
python -m benchmarks.calibration memory|scales

Calibrated models are kept in `--out`, so a second run only scores them. PYTHON must have llmcompressor and
auto-round. `gguf` needs llama-cpp-python, and llama.cpp's `llama-imatrix` and `llama-quantize` on the path.
"""

import argparse
import inspect
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

import jaxq
from benchmarks.accuracy.held_out import CONTEXT, KINDS, SMOLLM2, Reference
from benchmarks.rows import markdown
from jaxq.progress import showing_progress
from jaxq.training.calibration.data import read_chunks
from jaxq.training.calibration.language.own_text import write_chunks

SMOLLM2_360M, SMOLLM2_1_7B = (SMOLLM2.replace("135M", size) for size in ("360M", "1.7B"))
PEERS = Path(__file__).parents[1] / "peers"
FLUX_TINY = Path(__file__).parents[2] / "tests" / "data" / "flux-tiny"
CLOSED_FORM = {"samples": 32, "steps": 0}
PEERS_CHUNKS = 24
# Its iterations and batch. For a fair table, it must take no less CPU time than jaxq.
AUTO_ROUND = 32, 1

SUBJECTS = ("a red fox", "an old lighthouse", "two children", "a bowl of plums")
MANNERS = ("at dawn, oil on canvas", "in heavy rain, a photograph")
OTHER_SUBJECTS = ("A steam train", "portrait of a baker", "Snow", "three kites")
OTHER_MANNERS = ("on a glass bridge", "by candlelight", "in ink", "seen from above")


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

    source, matrix = inputs.smollm2("F16"), folder / "imatrix.gguf"
    prose = Reference(SMOLLM2, folder, evaluation).prose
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
        calibrated(SMOLLM2, recipe, calibration, ours, **CLOSED_FORM)
        for path in (rounded, theirs, ours):
            perplexity = llama_cpp_perplexity(path, prose)
            lines.append(
                [path.stem, f"{path.stat().st_size:,}", f"{perplexity:.2f}", f"{perplexity - base:.2f}"]
            )
    return f"{markdown(['', 'bytes', 'perplexity in llama.cpp', 'lost'], lines)}\n\nF16: {base:.2f}"


def run_unless_there(product: Path, *command: object) -> None:
    if not product.exists():
        subprocess.run(list(map(str, command)), check=True, capture_output=True)


def int3(folder: Path, prose: Path) -> str:
    """The default data with the default settings, and with rotated layers."""
    return compared("int3", None, {"int3": {}, "int3-rotated": {"rotate": True}}, folder, prose)


def int2(folder: Path, calibration: Path, prose: Path) -> str:
    """What rotations give to a short run, and then 45 minutes."""
    runs = {"int2-short": CLOSED_FORM, "int2-short-rotated": CLOSED_FORM | {"rotate": True}}
    runs["int2-rotated"] = {"minutes": 45, "rotate": True}
    return compared("int2", calibration, runs, folder, prose)


def compared(recipe: str, data: Path | None, runs: Mapping[str, Any], folder: Path, prose: Path) -> str:
    sizes = {
        folder / name: size_of(calibrated(SMOLLM2, recipe, data, folder / name, **settings))
        for name, settings in runs.items()
    }
    return scored(Reference(SMOLLM2, folder, prose), sizes)


def mixed(folder: Path, calibration: Path, prose: Path) -> str:
    """The plain split has 4 bits in the embedding and in the last blocks, and is no smaller."""
    split = folder / "split.toml"
    wide = ["*embed_tokens", *(f"model.layers.{index}.*" for index in range(19, 30))]
    split.write_text('default = "int3"\n[layers]\n' + "".join(f'"{pattern}" = "int4"\n' for pattern in wide))
    recipes = {folder / "3.5bit": "3.5bit", folder / "split": str(split)}
    sizes = {
        out: size_of(calibrated(SMOLLM2, one, calibration, out, **CLOSED_FORM))
        for out, one in recipes.items()
    }
    return scored(Reference(SMOLLM2, folder, prose), sizes)


def size_of(report: Mapping[str, Any]) -> str:
    return f"{report['bytes'] / 1e6:.1f} MB"


def scored(reference: Reference, notes: Mapping[Path, str]) -> str:
    lines = []
    for path, note in notes.items():
        scores = reference.scores(path)
        lines.append([path.name, note, f"{scores[0].perplexity:.2f}", *(f"{one.kl:.3f}" for one in scores)])
    header = ["", "", "perplexity on prose", *(f"KL on {kind}" for kind in KINDS)]
    return f"{markdown(header, lines)}\n\nThe original's perplexity: {scores[0].reference_perplexity:.2f}"


def peers(folder: Path, prose: Path, python: Path) -> str:
    """The 360M at `w4a16`. The peers also learn from the chunks that jaxq holds out."""
    text, chunks = shared_data(folder)
    ours, gptq, auto_round = (folder / name for name in ("jaxq", "llm-compressor", "auto-round"))
    flags = ["--quantize=w4a16", f"--data={text}", "--steps=0"]
    commands = {
        ours: [sys.executable, "-m", "jaxq", "calibrate", SMOLLM2_360M, ours, *flags],
        gptq: [python, PEERS / "llm_compressor_peer.py", SMOLLM2_360M, chunks, gptq],
        auto_round: [python, PEERS / "auto_round_peer.py", SMOLLM2_360M, chunks, auto_round, *AUTO_ROUND],
    }
    notes = {}
    for out, command in commands.items():
        # auto-round writes into a folder of its own naming.
        seconds = cost_of(out, command)["cpu_seconds"]
        notes[next(out.glob("*w4g*"), out)] = f"{seconds:.0f} s of CPU"
    return scored(Reference(SMOLLM2_360M, folder, prose), notes)


def shared_data(folder: Path) -> tuple[Path, Path]:
    """The start of the 135M's default data, as text and as the tokens that jaxq makes of that."""
    text, chunks = folder / "shared.txt", folder / "shared.npy"
    if not chunks.exists():
        with jaxq.load(SMOLLM2, context=CONTEXT) as model:
            # One chunk more, since a text that is encoded again comes out a little shorter.
            written = write_chunks(model.checkpoint, model.options, PEERS_CHUNKS + 1, 256, seed=0)
            text.write_text(
                "".join(model.tokenizer.decode(ids.tolist()) for ids in written), encoding="utf-8"
            )
            np.save(chunks, read_chunks(model, text, 256, PEERS_CHUNKS))
    return text, chunks


def memory(folder: Path) -> str:
    """Every stage runs, on as little of the default data as it takes."""
    out, flags = folder / "1.7B.gguf", ["--quantize=q4_0", "--samples=4", "--steps=1"]
    cost = cost_of(out, [sys.executable, "-m", "jaxq", "calibrate", SMOLLM2_1_7B, out, *flags])
    original = json.loads(Path(f"{out}.report.json").read_bytes())["original_bytes"]
    return f"The peak is {cost['peak_bytes'] / 1e9:.2f} GB, and the model has {original / 1e9:.2f} GB."


def cost_of(out: Path, command: list[Any]) -> dict[str, float]:
    """Runs the command that makes `out`, unless its cost is already noted beside that."""
    if not (note := Path(f"{out}.cost.json")).exists():
        # In the checkout, transformers would take `kernels` for a package that it knows.
        elsewhere = None if command[0] == sys.executable else tempfile.gettempdir()
        child = subprocess.Popen(list(map(str, command)), cwd=elsewhere)
        _, status, used = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"{out.name} failed")
        peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        note.write_text(json.dumps({"cpu_seconds": used.ru_utime + used.ru_stime, "peak_bytes": peak}))
    return json.loads(note.read_bytes())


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
    parts = {part.__name__: part for part in (int3, int2, mixed, peers, gguf, memory, scales)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", usage=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="the folder to write")
    arguments = parser.parse_args()
    part = parts[arguments.part]
    if len(arguments.paths) != (wanted := len(inspect.signature(part).parameters) - 1):
        parser.error(f"{arguments.part} takes {wanted} paths")
    arguments.out.mkdir(parents=True, exist_ok=True)
    with showing_progress():
        print(part(arguments.out.absolute(), *map(Path.absolute, arguments.paths)))


if __name__ == "__main__":
    main()
