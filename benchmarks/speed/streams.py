"""Sixteen streams on the CPU, against llama.cpp on the same files and threads.

python -m benchmarks.streams MODEL.gguf...

The total rate is of prompts and replies together. The peer chooses no tokens; jaxq takes the likeliest.
It needs `llama-cpp-python`.
"""

import argparse
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import jaxq
from benchmarks.peers.llama_cpp_peer import Peer
from benchmarks.rows import Row, alternate, table
from jaxq.engine.request import Request, Sampling

STREAMS = 16


def jaxq_rates(model: jaxq.LanguageModel, prompt_tokens: int, steps: int) -> tuple[float, float]:
    """The total rate, and that of decoding while all streams are at it."""
    prompts = np.random.default_rng().integers(model.engine.vocab_size, size=(STREAMS, prompt_tokens))
    # The first token of a reply comes from its prompt's step.
    requests = [
        Request(prompt, Sampling(max_tokens=steps + 1, ignore_eos=True)) for prompt in prompts.tolist()
    ]
    started, ended, times = set(), False, []
    start = time.perf_counter()
    for index, delta in model.engine.run(requests):
        ended |= delta.finish_reason is not None
        if len(started) == STREAMS and not ended:
            times.append(time.perf_counter())
        started.add(index)
    total = STREAMS * (prompt_tokens + steps) / (time.perf_counter() - start)
    return total, (len(times) - STREAMS) / (times[-1] - times[STREAMS - 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    sizes, rows = (arguments.prompt_tokens, arguments.new_tokens), []
    for path in arguments.models:
        context = sum(sizes) + 1
        with jaxq.load(path, context=context) as model, closing(Peer(path, context, STREAMS)) as peer:
            model.engine.warm_up()
            sides = [partial(jaxq_rates, model, *sizes), partial(peer.speed_of_streams, *sizes)]
            alternate(sides, 1)  # Each side's first run is left out.
            rates = alternate(sides, arguments.repeats)
        for phase, own, theirs in zip(("total", "decode"), *rates, strict=True):
            name, target = f"{path.name}, {STREAMS} streams, {phase}", 1 if phase == "total" else None
            rows.append(
                Row(name=name, unit="tokens/s", peer_name="llama.cpp", jaxq=own, peer=theirs, target=target)
            )
    print(table(rows))


if __name__ == "__main__":
    main()
