"""Whole models on the CPU, against llama.cpp on the same file and threads."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks import inputs
from benchmarks.llama_cpp_peer import Peer
from benchmarks.rows import Row, alternate, markdown
from jaxq.engine.speed import measure_speed
from jaxq.kernels import PackedWeight
from jaxq.models.parameters import named_parameters

CONTEXT = 2048


def bonsai() -> tuple[list[Row], str]:
    path = inputs.random_bonsai()
    peak = _bench(path, "--context", CONTEXT, "--new-tokens", 4)["peak_resident_bytes"]
    model, ids = jaxq.load(path, context=CONTEXT), np.random.default_rng(0).integers(151669, size=16).tolist()
    with contextlib.closing(Peer(path, CONTEXT)) as peer:
        ours, theirs = model.logits(ids), peer.logits(ids)
        rows = _compare("Bonsai-8B's shapes Q1_0", model, peer, (128, 16), targets=(4, 2.5), repeats=3)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    return rows, (
        f"Bonsai-8B's shapes: the logits of {len(ids)} random tokens are {error:.1e} (relative L2) from "
        f"llama.cpp's. `jaxq bench --context {CONTEXT}` peaks at {peak / 1e9:.2f} GB resident, "
        "loading included."
    )


def smollm2() -> tuple[list[Row], str]:
    rows = []
    for kind in ("Q4_0", "Q8_0"):
        model = jaxq.load(path := inputs.smollm2(kind), context=CONTEXT)
        with contextlib.closing(Peer(path, CONTEXT)) as peer:
            rows += _compare(f"SmolLM2-135M {kind}", model, peer, (128, 64), targets=(1, 1), repeats=7)
    return rows, ""


def growth() -> tuple[list[Row], str]:
    """Each line is a process of its own, so that its peak memory is its own."""
    lines = []
    by_context = [(context, 32, 1) for context in (512, 2048, 5120)]
    # Streams start one after another, so only long replies spend most of their time all together.
    by_streams = [(256, 224, streams) for streams in (1, 4, 16)]
    for context, new_tokens, streams in by_context + by_streams:
        sizes = "--prompt-tokens", context - new_tokens, "--new-tokens", new_tokens, "--streams", streams
        prefill, decode, _, peak, _ = _bench(inputs.smollm2("Q8_0"), *sizes).values()
        lines.append([context, streams, f"{prefill:.0f}", f"{decode:.0f}", f"{peak / 1e6:.0f}"])
    header = ["SmolLM2-135M Q8_0: context", "streams", "prefill tokens/s", "decode tokens/s", "peak MB"]
    return [], markdown(header, lines)


def _compare(
    name: str,
    model: jaxq.LanguageModel,
    peer: Peer,
    tokens: tuple[int, int],
    targets: tuple[float, float],
    repeats: int,
) -> list[Row]:
    def ours() -> tuple[float, ...]:
        return dataclasses.astuple(measure_speed(model.engine, *tokens))

    ours(), peer.speed(2, 2)  # One compiles, and the other pages its file in.
    own, theirs = alternate([ours, lambda: peer.speed(*tokens)], repeats)
    packed = {name: w for name, w in named_parameters(model.module).items() if isinstance(w, PackedWeight)}
    head = packed.get("lm_head.weight") or packed["model.embed_tokens.weight"]
    layers = [weight for name, weight in packed.items() if ".layers." in name]
    operations, read = 2 * sum(np.prod(w.shape) for w in layers), head.nbytes + sum(w.nbytes for w in layers)
    matrix_rate, bandwidth = _matrix_rate(), _bandwidth()
    phases = [
        ("prefill", operations / matrix_rate, f"{matrix_rate / 1e9:.0f} GFLOP/s (float32)"),
        ("decode", read / bandwidth, f"{bandwidth / 1e9:.1f} GB/s"),
    ]
    return [
        Row(
            name=f"{name} {phase}",
            unit="tokens/s",
            peer_name="llama.cpp",
            jaxq=own[i],
            peer=theirs[i],
            target=targets[i],
            share=own[i] * floor,
            limit=limit,
        )
        for i, (phase, floor, limit) in enumerate(phases)
    ]


def _bandwidth() -> float:
    """Bytes a second, with every core reading 512 MB of its own."""
    arrays = [np.ones(2**27, np.int32) for _ in range(os.cpu_count() or 1)]
    with ThreadPoolExecutor(len(arrays)) as pool:
        return sum(array.nbytes for array in arrays) / _best_time(lambda: list(pool.map(np.max, arrays)))


def _matrix_rate() -> float:
    square = jnp.ones((2048, 2048))
    return 2 * len(square) ** 3 / _best_time(lambda: (square @ square).block_until_ready())


def _best_time(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=5))


def _bench(path: Path, *arguments: object) -> dict:
    command = [sys.executable, "-m", "jaxq", "bench", path, "--repeats", 1, "--json", *arguments]
    return json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)
