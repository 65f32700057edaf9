"""Times the CPU matmul alone: all the products of a model's layers, one after another in one jitted call.

python -m benchmarks.cpu_matmul [--cases bonsai-8b-q1_0 ...] [--tokens 1 16 128] [--instruction-sets avx2]
"""

import argparse
import itertools
import math
import time
from functools import partial
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.kernels import native
from jaxq.kernels.bits import word_count
from jaxq.kernels.matmul import Activations, arrange, cpu
from jaxq.kernels.packed import Code, PackedWeight


class Model(NamedTuple):
    hidden: int
    key_width: int
    intermediate: int
    layers: int


class Case(NamedTuple):
    model: Model
    code: Code
    group_size: int | None


BONSAI_8B = Model(4096, 1024, 12288, layers=8)  # of 36: enough to overflow any cache
SMOLLM2_135M = Model(576, 192, 1536, layers=30)
SMOLLM2_360M = Model(960, 320, 2560, layers=32)
CASES = {
    "bonsai-8b-q1_0": Case(BONSAI_8B, Code("sign", 1), 128),
    "smollm2-135m-q4_0": Case(SMOLLM2_135M, Code("centered", 4), 32),
    "smollm2-135m-q5_0": Case(SMOLLM2_135M, Code("centered", 5), 32),
    "smollm2-135m-q8_0": Case(SMOLLM2_135M, Code("centered", 8), 32),
    "smollm2-360m-int8": Case(SMOLLM2_360M, Code("centered", 8), None),
}


def random_weights(case: Case) -> list[PackedWeight]:
    random = np.random.default_rng(0)
    hidden, keys, intermediate, layers = case.model
    shapes = [(rows, hidden) for rows in (hidden, keys, keys, hidden, intermediate, intermediate)]

    def random_weight(rows: int, columns: int) -> PackedWeight:
        group_size = case.group_size or columns
        neutral = PackedWeight(
            codes=random.integers(2**32, size=(rows, word_count(columns, case.code.bits)), dtype=np.uint32),
            scales=np.full((rows, columns // group_size), 0.01, np.float16),
            shape=(rows, columns),
            code=case.code,
            group_size=group_size,
        )
        return arrange(neutral, implementation="cpu")

    return [random_weight(*shape) for shape in [*shapes, (hidden, intermediate)] * layers]


def multiply_all(
    x: jax.Array, weights: list[PackedWeight], activations: Activations, instruction_set: str
) -> jax.Array:
    """Each product waits for the one before it, as most do in a model."""
    y = x
    for weight in weights:
        y = cpu.matmul(x[:, : weight.shape[1]] + jnp.tanh(y[:, :1]), weight, activations, instruction_set)
    return y


def best_time(run: partial[jax.Array], seconds: float) -> float:
    run().block_until_ready()
    best, deadline = math.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        run().block_until_ready()
        best = min(best, time.perf_counter() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    available = native.instruction_sets()
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128])
    parser.add_argument("--instruction-sets", nargs="+", choices=available, default=available[-1:])
    parser.add_argument("--activations", choices=get_args(Activations)[:2], default="int8")
    parser.add_argument("--seconds", type=float, default=2, help="spent on each row; the best run counts")
    options = parser.parse_args()

    print("| weights | instructions | tokens | ms | GB/s of weights | G multiply-adds/s |")
    print("|---|---|---|---|---|---|")
    for name in options.cases:
        weights = random_weights(CASES[name])
        size, count = sum(w.nbytes for w in weights), sum(math.prod(w.shape) for w in weights)
        for instructions, tokens in itertools.product(options.instruction_sets, options.tokens):
            x = jnp.asarray(np.random.default_rng(1).normal(size=(tokens, CASES[name].model.intermediate)))
            run = jax.jit(
                partial(multiply_all, activations=options.activations, instruction_set=instructions)
            )
            seconds = best_time(partial(run, x, weights), options.seconds)
            figures = (
                f"{seconds * 1e3:.1f} | {size / seconds / 1e9:.1f} | {count * tokens / seconds / 1e9:.0f}"
            )
            print(f"| {name} | {instructions} | {tokens} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
