"""SmolLM2-135M-Instruct's GGUF files in jaxq: perplexity, the fast path's distance from float32, and memory.

python -m benchmarks.quality TEXT
"""

import sys
from pathlib import Path

import jax

import jaxq
from benchmarks import inputs
from benchmarks.rows import markdown
from jaxq.text import evaluation

CONTEXT, CHUNKS = 512, 12


def measure(path: Path, text: str) -> list[str]:
    fast, exact = (jaxq.load(path, dtype=dtype, context=CONTEXT) for dtype in (None, "float32"))
    quality = evaluation.evaluate(
        fast, evaluation.split_into_chunks(fast.tokenizer, text, CONTEXT, CHUNKS), exact
    )
    memory = sum(leaf.nbytes for leaf in jax.tree.leaves(fast.module)) / path.stat().st_size
    return [
        f"{quality.perplexity:.2f}",
        f"{quality.reference_perplexity:.2f}",
        f"{quality.kl:.1e}",
        f"{memory:.2f}",
    ]


if __name__ == "__main__":
    text = evaluation.read_text(Path(sys.argv[1]))
    lines = [[kind, *measure(inputs.smollm2(kind), text)] for kind in ("Q8_0", "Q4_0", "Q4_K_M")]
    print(
        markdown(["file", "perplexity", "in float32", "KL from float32", "weights in memory / file"], lines)
    )
