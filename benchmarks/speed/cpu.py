"""Whole models on the CPU, against llama.cpp and ik_llama.cpp on the same threads."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import timeit
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks import inputs
from benchmarks.peers import ik_peer, plain_read
from benchmarks.peers.llama_cpp_peer import Peer
from benchmarks.rows import Row, alternate, markdown
from jaxq.engine.speed import measure_speed
from jaxq.kernels import PackedWeight
from jaxq.kernels.backends.native.threads import thread_count
from jaxq.kernels.matmul import cpu
from jaxq.models.parameters import named_parameters

CONTEXT = 2048


def bonsai() -> tuple[list[Row], str]:
    path = inputs.random_bonsai()
    peak = _bench(path, "--context", CONTEXT, "--new-tokens", 4)["peak_resident_bytes"]
    rows, table = _compare("Bonsai-8B's shapes Q1_0", path, (64, 16), targets=(5, 3, 0.75))
    ids = np.random.default_rng(0).integers(151669, size=16).tolist()
    with jaxq.load(path, context=CONTEXT) as model, contextlib.closing(Peer(path, CONTEXT)) as peer:
        ours, theirs = model.logits(ids), peer.logits(ids)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    return rows, (
        f"{table}\n\nThe logits of {len(ids)} random tokens are {error:.1e} (relative L2) from llama.cpp's. "
        f"`jaxq bench --context {CONTEXT}` peaks at {peak / 1e9:.2f} GB resident, loading included."
    )


def ternary() -> tuple[list[Row], str]:
    path, for_ik = inputs.random_ternary()
    return _compare("Bonsai-8B's shapes ternary", path, (64, 16), targets=(1, 1, None), for_ik=for_ik)


def q4_k_m() -> tuple[list[Row], str]:
    path = inputs.smollm2("Q4_K_M", inputs.LARGER_SMOLLM2)
    return _compare("SmolLM2-1.7B Q4_K_M", path, (256, 32), targets=(1.3, 1.25, 0.75))


def smollm2() -> tuple[list[Row], str]:
    return _compare("SmolLM2-135M Q4_0", inputs.smollm2("Q4_0"), (512, 192), targets=(1.4, 1.5, None))


def long_context() -> tuple[list[Row], str]:
    return _compare(
        "SmolLM2-135M Q4_0 at 6,144", inputs.smollm2("Q4_0"), (6144, 32), targets=(1, 1, None), repeats=1
    )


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
    path: Path,
    tokens: tuple[int, int],
    targets: tuple[float | None, ...],
    repeats: int = 5,
    for_ik: Path | None = None,
) -> tuple[list[Row], str]:
    """Rows against the faster peer and a plain read, and a table of all three engines.

    Each decodes after the same prompt. The `targets` are for prefill, decoding and the share of a plain read.
    """
    context = max(CONTEXT, sum(tokens))
    with jaxq.load(path, context=context) as model, contextlib.closing(Peer(path, context)) as peer:
        sides = {
            "jaxq": lambda: dataclasses.astuple(measure_speed(model.engine, *tokens)),
            "llama.cpp": lambda: peer.speed(*tokens),
            "ik_llama.cpp": ik_peer.IkPeer(for_ik or path, *tokens).speed,
        }
        # Each side's first run is left out. ik_llama.cpp is a new process each time, and leaves out its own.
        sides["jaxq"](), sides["llama.cpp"]()
        [bandwidth], *figures = alternate([lambda: [plain_read.bandwidth()], *sides.values()], repeats)
        operations, read = _work_of_a_token(model)
    rates, matrix_rate, rows = dict(zip(sides, figures, strict=True)), _matrix_rate(), []
    for i, phase in enumerate(("prefill", "decode")):
        faster = max(list(sides)[1:], key=lambda side, i=i: rates[side][i])
        own, theirs = rates["jaxq"][i], rates[faster][i]
        rows.append(
            Row(
                name=f"{name} {phase}",
                unit="tokens/s",
                peer_name=faster,
                jaxq=own,
                peer=theirs,
                target=targets[i],
            )
        )
    prefill, decode = rates["jaxq"]
    limit = f"{matrix_rate / 1e9:.0f} GFLOP/s (float32)"
    rows[0] = dataclasses.replace(rows[0], share=prefill * operations / matrix_rate, limit=limit)
    rows.append(
        Row(
            name=f"{name} weights read",
            unit="GB/s",
            peer_name="a plain read",
            jaxq=decode * read / 1e9,
            peer=bandwidth,
            target=targets[2],
        )
    )
    lines = [[side, *(f"{rate:.4g}" for rate in own)] for side, own in rates.items()]
    title = f"{name}, {cpu.instruction_sets()[-1]}, {thread_count()} threads"
    return rows, markdown([title, "prefill", "decode"], lines)


def _work_of_a_token(model: jaxq.LanguageModel) -> tuple[int, int]:
    """The layers' operations in prefill, and the bytes of weights that decoding reads."""
    packed = {name: w for name, w in named_parameters(model.module).items() if isinstance(w, PackedWeight)}
    head = packed.get("lm_head.weight") or packed["model.embed_tokens.weight"]
    layers = [weight for name, weight in packed.items() if ".layers." in name]
    return 2 * sum(np.prod(w.shape) for w in layers), head.nbytes + sum(w.nbytes for w in layers)


def _matrix_rate() -> float:
    square = jnp.ones((2048, 2048))
    seconds = min(timeit.repeat(lambda: (square @ square).block_until_ready(), number=1, repeat=5))
    return 2 * len(square) ** 3 / seconds


def _bench(path: Path, *arguments: object) -> dict:
    command = [sys.executable, "-m", "jaxq", "bench", path, "--repeats", 1, "--json", *arguments]
    return json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)
