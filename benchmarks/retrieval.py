"""Embedding and reranking throughput beside llama.cpp's server, on the same GGUF files and requests.

    python -m benchmarks.retrieval LLAMA_SERVER --embedding minilm.gguf --reranker ms-marco.gguf

The two servers answer in turns, and each one's first run is left out. The target is a ratio of 1 or more.
On a busy machine only processor time, which is read from Linux's /proc, means anything. llama.cpp's threads
then spin while they wait for one another, so give it `--llama-threads 1`.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving.local_server import Client, serving, wait_for
from jaxq.kernels.backends.native.threads import thread_count

WORDS = (Path(__file__).parents[1] / "README.md").read_text().split()
# The range of a text's words, and the texts in a request.
LOADS = {"sentences": ((5, 20), 128), "passages": ((40, 120), 24)}
# llama.cpp batches only as many texts as it has slots, and a text must fit one batch.
LLAMA_FLAGS = ["--parallel", "8", "--ctx-size", "4096", "--batch-size", "512", "--ubatch-size", "512"]


@contextlib.contextmanager
def llama_serving(program: Path, model: Path, task: str, threads: int) -> Iterator[Client]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        client = Client(free.getsockname()[1])
    command = [str(program), "-m", str(model), f"--{task}", "--port", str(client.port), "-t", str(threads)]
    command += LLAMA_FLAGS
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def is_ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"llama.cpp's server did not start: {' '.join(command)}")
        with contextlib.suppress(ConnectionError):
            return client.request("/health")[0] == 200
        return False

    try:
        wait_for(is_ready)
        yield client
    finally:
        process.kill()
        process.wait()


def servers_seconds() -> float:
    """The processor time of this process's children, of which only the one being asked is at work."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in children]
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def request(task: str, load: str) -> tuple[str, dict[str, Any]]:
    (fewest, most), count = LOADS[load]
    chance, words = random.Random(0), [word for word in WORDS if word.isalpha()]
    texts = [" ".join(chance.choices(words, k=chance.randint(fewest, most))) for _ in range(count)]
    if task == "embedding":
        return "/v1/embeddings", {"input": texts}
    return "/v1/rerank", {"query": "how is a quantized model served", "documents": texts, "raw_scores": True}


def timed(client: Client, path: str, body: dict[str, Any]) -> tuple[float, float, Any]:
    """Seconds on the clock, seconds of the processor, and the reply."""
    busy, start = servers_seconds(), time.perf_counter()
    status, text = client.request(path, body)
    seconds = time.perf_counter() - start
    if status != 200:
        raise RuntimeError(f"{path} gave {status}: {text[:300]}")
    return seconds, servers_seconds() - busy, json.loads(text)


def agreement(ours: Any, theirs: Any) -> str:
    """llama.cpp gives a pair's second text the first's token type, so a BERT reranker's logits differ."""
    if "data" in ours:
        a, b = (np.array([entry["embedding"] for entry in reply["data"]]) for reply in (ours, theirs))
        return f"least cosine {(a * b).sum(1).min():.5f}"
    a, b = ({one["index"]: one["relevance_score"] for one in reply["results"]} for reply in (ours, theirs))
    return f"logits within {max(abs(a[index] - b[index]) for index in a):.3f}"


def compare(name: str, task: str, clients: list[Client], runs: int) -> None:
    for load in LOADS:
        path, body = request(task, load)
        turns = [[timed(client, path, body | {"model": name}) for client in clients] for _ in range(runs + 1)]
        sides = list(zip(*turns[1:], strict=True))
        clock, processor = ([statistics.median(run[at] for run in side) for side in sides] for at in (0, 1))
        ours, theirs = (side[0][2] for side in sides)
        tokens = ours["usage"]["total_tokens"]
        rates = " | ".join(
            f"{tokens / a:,.0f} | {tokens / b:,.0f} | {b / a:.2f}" for a, b in (clock, processor)
        )
        print(f"| {name} | {load} | {rates} | {agreement(ours, theirs)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--embedding", type=Path, nargs="*", default=[])
    parser.add_argument("--reranker", type=Path, nargs="*", default=[])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--llama-threads", type=int, default=thread_count())
    arguments = parser.parse_args()
    tasks = dict.fromkeys(arguments.embedding, "embedding") | dict.fromkeys(arguments.reranker, "reranking")
    names = [flag for model in tasks for flag in ("--name", model.stem)]
    columns = "jaxq, tokens/s | llama.cpp | Ratio | jaxq, a processor second | llama.cpp | Ratio"
    print(f"| Model | Texts | {columns} | Agreement |")
    print("|---" * 9 + "|")
    with serving(*tasks, *names, "--no-warm-up") as ours:
        for model, task in tasks.items():
            with llama_serving(arguments.llama_server, model, task, arguments.llama_threads) as theirs:
                compare(model.stem, task, [ours, theirs], arguments.runs)


if __name__ == "__main__":
    main()
