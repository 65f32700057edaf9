"""Each GGUF type's bytes in memory over those in its file, and its speed against llama.cpp on the CPU.

Both read the same file of random blocks, in layers of an 8B model's sizes, and take turns. `--layers` should
make it larger than the processor's cache: one layer has 193 million weights. It needs `llama-cpp-python`.
"""

import argparse
import contextlib
import dataclasses

import jax

import jaxq
from benchmarks import inputs
from benchmarks.peers.llama_cpp_peer import Peer
from benchmarks.rows import alternate, markdown
from jaxq.engine.speed import measure_speed
from jaxq.kernels.matmul import cpu

TYPES = ["IQ1_S", "IQ1_M", "TQ1_0", "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S"]
CONTEXT = 256
PROMPT_TOKENS, NEW_TOKENS = 64, 16


def compare(kind: str, layers: int, repeats: int) -> list[str]:
    path = inputs.random_blocks(kind, layers)
    with jaxq.load(path, context=CONTEXT) as model, contextlib.closing(Peer(path, CONTEXT)) as peer:
        sides = [
            lambda: dataclasses.astuple(measure_speed(model.engine, PROMPT_TOKENS, NEW_TOKENS)),
            lambda: peer.speed(PROMPT_TOKENS, NEW_TOKENS),
        ]
        # One compiles, and the other pages its file in.
        sides[0](), peer.speed(2, 2)
        ours, theirs = alternate(sides, repeats, max)
        memory = sum(leaf.nbytes for leaf in jax.tree.leaves(model.module))
    rates = [
        f"{ours[phase]:.3g} / {theirs[phase]:.3g} = {ours[phase] / theirs[phase]:.2f}" for phase in (1, 0)
    ]
    return [kind, f"{memory / path.stat().st_size:.3f}", *rates]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_types", description=__doc__)
    parser.add_argument("types", nargs="*", type=str.upper, default=TYPES, help="any that `gguf` dequantizes")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    header = [cpu.instruction_sets()[-1], "memory / file", "decode, jaxq / llama.cpp", "prefill"]
    print(markdown(header, [compare(kind, options.layers, options.repeats) for kind in options.types]))


if __name__ == "__main__":
    main()
