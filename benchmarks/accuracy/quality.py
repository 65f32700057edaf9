"""Perplexity and memory of GGUF files in jaxq.

python -m benchmarks.quality TEXT
    SmolLM2-135M-Instruct: the fast path against float32.
python -m benchmarks.quality TEXT --llama-perplexity PROGRAM FILE...
    Any files, against llama.cpp's own tool on the same chunks.
    docs/quantizing/weights.md says how to make them.
"""

import argparse
import re
import subprocess
from pathlib import Path

import jax

import jaxq
from benchmarks.rows import markdown
from jaxq.formats.summary import gguf_types
from jaxq.kernels.backends.native.threads import thread_count
from jaxq.training import evaluation
from jaxq.training.data.corpus import Corpus

CONTEXT, CHUNKS = 512, 12


def against_float32(path: Path, text: Path, count: int) -> list[str]:
    fast, exact = (jaxq.load(path, dtype=dtype, context=CONTEXT) for dtype in (None, "float32"))
    chunks = evaluation.read_chunks(fast, Corpus(text), CONTEXT, count)
    quality = evaluation.score(fast, chunks, exact)
    return [
        f"{quality.perplexity:.2f}",
        f"{quality.reference_perplexity:.2f}",
        f"{quality.kl:.1e}",
        f"{_bytes_in_memory(fast) / path.stat().st_size:.2f}",
    ]


def against_llama_cpp(path: Path, text: Path, count: int, program: Path, threads: int) -> list[str]:
    model = jaxq.load(path, context=CONTEXT)
    chunks = evaluation.read_chunks(model, Corpus(text), CONTEXT, count)
    ours = evaluation.score(model, chunks).perplexity
    theirs = _llama_cpp_perplexity(program, path, text, count, threads)
    return [
        ", ".join(f"{count} {name}" for name, count in gguf_types(path)["gguf_types"].items()),
        f"{ours:.3f}",
        f"{theirs:.3f}",
        f"{ours / theirs - 1:+.2%}",
    ]


def _bytes_in_memory(model: jaxq.LanguageModel) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(model.module))


def _llama_cpp_perplexity(program: Path, path: Path, text: Path, count: int, threads: int) -> float:
    flags = {"-m": path, "-f": text, "-c": CONTEXT, "-b": CONTEXT, "--chunks": count, "-t": threads}
    command = [program, "--no-warmup", "--no-escape", *(str(word) for pair in flags.items() for word in pair)]
    output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    if not (found := re.search(r"Final estimate: PPL = ([0-9.]+)", output)):
        raise SystemExit(f"{program} gave no perplexity for {path}:\n{output[-2000:]}")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--llama-perplexity", type=Path, help="llama.cpp's program of that name")
    parser.add_argument("--chunks", type=int, default=CHUNKS)
    parser.add_argument("--threads", type=int, default=thread_count(), help="for llama.cpp")
    args = parser.parse_intermixed_args()
    files = args.files
    if not files:
        from benchmarks import inputs

        files = [inputs.smollm2(kind) for kind in ("Q8_0", "Q4_0", "Q4_K_M")]
    if args.llama_perplexity:
        columns = ["tensors", "jaxq", "llama.cpp", "difference", "memory / file"]
        peer = args.llama_perplexity, args.threads
        lines = [[path.stem, *against_llama_cpp(path, args.text, args.chunks, *peer)] for path in files]
    else:
        columns = ["perplexity", "in float32", "KL from float32", "weights in memory / file"]
        lines = [[path.stem, *against_float32(path, args.text, args.chunks)] for path in files]
    print(markdown(["file", *columns], lines))


if __name__ == "__main__":
    main()
