"""Hybrids and experts on the CPU, against llama.cpp on the same GGUF and threads.

The files have random weights at the real sizes of a layer. They have an eighth of the layers and of the
vocabulary, so that the output layer keeps its share of the work. It needs `llama-cpp-python`.
"""

import argparse
import dataclasses
from contextlib import closing
from pathlib import Path

import jaxq
from benchmarks.peers.llama_cpp_peer import Peer
from benchmarks.rows import Row, alternate, table
from jaxq import formats
from jaxq.engine.speed import measure_speed
from jaxq.quantize.recipes import read_recipe
from jaxq.runtime.random_weights import named_config
from jaxq.text.loading import random_checkpoint

PROMPT, REPLY, CONTEXT = 128, 32, 512

# Each file's model, its scheme, and the settings that differ from the model's.
CASES = {
    "hybrid-q1_0": ("bonsai-27b", "1bit", {}),
    "hybrid-q4_0": ("bonsai-27b", "q4_0", {}),
    "experts-q4_0": ("qwen3-30b-a3b", "q4_0", {}),
    "quarter-of-the-experts-q4_0": ("qwen3-30b-a3b", "q4_0", {"num_experts": 32}),
}


def gguf_of(case: str, folder: Path) -> Path:
    if not (path := folder / f"{case}.gguf").exists():
        name, scheme, changes = CASES[case]
        config = named_config(name)["config"]
        config |= {key: config[key] // 8 for key in ("num_hidden_layers", "vocab_size")} | changes
        formats.write_checkpoint(
            random_checkpoint(name, {"config": config}, read_recipe(scheme)), path, "gguf"
        )
    return path


def compare(case: str, path: Path, repeats: int) -> list[Row]:
    with jaxq.load(path, context=CONTEXT) as model, closing(Peer(path, CONTEXT)) as peer:
        sides = [
            lambda: dataclasses.astuple(measure_speed(model.engine, PROMPT, REPLY)),
            lambda: peer.speed(PROMPT, REPLY),
        ]
        alternate(sides, 1)  # Each side's first run is left out.
        own, theirs = alternate(sides, repeats)
    return [
        Row(
            name=f"{case} {phase}",
            unit="tokens/s",
            peer_name="llama.cpp",
            jaxq=own[i],
            peer=theirs[i],
            target=1,
        )
        for i, phase in enumerate(("prefill", "decode"))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the GGUF files are kept: 5 GB in all")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for case in arguments.cases:
        rows += compare(case, gguf_of(case, arguments.folder), arguments.repeats)
    print(table(rows))


if __name__ == "__main__":
    main()
