"""Fine-tuning on packed weights: what it teaches, what folding keeps, and its speed and memory beside PEFT.

python -m benchmarks.finetuning format|fold|bonsai
python -m benchmarks.finetuning speed PYTHON_WITH_PEFT
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxq
from benchmarks import inputs
from benchmarks.peers import llama_cpp_peer
from benchmarks.rows import markdown
from jaxq.cli.bench import peak_resident_bytes
from jaxq.training.decoder_parts import DecoderParts
from jaxq.training.finetuning.lora import Adapting, new_factors
from jaxq.training.finetuning.losses import Loss
from jaxq.training.finetuning.rows import Row
from jaxq.training.finetuning.trainer import Trainer

TOKENS, RANK = 256, 16
# Both runs of `fold` are a fraction of the defaults' length.
SHORT_FINETUNING = ("--steps=24", "--batch=2", "--learning-rate=1e-3")
SHORT_FOLDING = ("--steps=24", "--batch=2")
REQUESTS = (
    "Please send {count} {item} to {town}.",
    "{town} needs {count} {item} by Friday.",
    "Can you ship {item} to our shop in {town}? We want {count}.",
    "Order for {town}: {item}, {count} of them.",
)
SEEN = {
    "item": [
        "lamps",
        "chairs",
        "kettles",
        "ropes",
        "blankets",
        "candles",
        "hammers",
        "notebooks",
        "buckets",
        "spoons",
    ],
    "town": ["Leeds", "Porto", "Oslo", "Quito", "Perth", "Lyon", "Osaka", "Cairo", "Dublin", "Denver"],
    "request": REQUESTS,
}
UNSEEN = {
    "item": ["violins", "tents", "mirrors", "ladders", "umbrellas"],
    "town": ["Madrid", "Nairobi", "Boston", "Vienna"],
    "request": (*REQUESTS, "I would like {count} {item} delivered to {town}, thanks."),
}
REPLY = "ORDER | item={item} | count={count} | to={town}"


def orders(words: dict, count: int) -> list[tuple[str, str]]:
    """Requests, each with its reply."""
    generator, made = random.Random(0), []
    for _ in range(count):
        order = {key: generator.choice(choices) for key, choices in words.items()} | {
            "count": generator.randrange(2, 100)
        }
        made.append((order["request"].format(**order), REPLY.format(**order)))
    return made


def write_chats(file: Path, start: int = 0, stop: int = 300) -> Path:
    rows = (
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]}
        for asked, reply in orders(SEEN, stop)[start:]
    )
    file.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return file


def minutes_for(*arguments: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "jaxq", *arguments], check=True)
    return (time.perf_counter() - start) / 60


def unseen_chats() -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": asked}] for asked, _ in orders(UNSEEN, 50)]


def marks(replies: dict[str, list[str]]) -> str:
    """Of each side's replies to `unseen_chats`."""
    pattern = re.escape(REPLY).replace(r"\{", "{").replace(r"\}", "}")
    pattern, right = pattern.format(item=r"\w+", count=r"\d+", town=r"\w+"), orders(UNSEEN, 50)
    lines = [
        [
            side,
            sum(bool(re.fullmatch(pattern, reply)) for reply in own),
            sum(got == reply for got, (_, reply) in zip(own, right, strict=True)),
        ]
        for side, own in replies.items()
    ]
    return markdown([f"of {len(right)} unseen", "in the format", "wholly right"], lines)


def reply_format() -> str:
    """300 chats and the default settings, through the command."""
    base = inputs.smollm2("Q4_0")
    with tempfile.TemporaryDirectory() as folder:
        data, out = write_chats(Path(folder, "chats.jsonl")), Path(folder, "adapter")
        minutes = minutes_for("finetune", base, out, "--data", data)
        model = jaxq.load(base, context=512, adapters={"trained": out})
    replies = {name or "base": model.generate(unseen_chats(), 32, adapter=name) for name in (None, "trained")}
    return f"{marks(replies)}\n\n{minutes:.1f} minutes"


def fold() -> str:
    """The same chats, learned and then folded into the base through the commands."""
    base = inputs.smollm2("Q4_0")
    with tempfile.TemporaryDirectory() as folder:
        data, adapter, out = (Path(folder, name) for name in ("chats.jsonl", "adapter", "folded.gguf"))
        minutes_for("finetune", base, adapter, "--data", write_chats(data), *SHORT_FINETUNING)
        files = (
            "--adapter",
            adapter,
            "--data",
            data,
            "--validation",
            write_chats(Path(folder, "more.jsonl"), 300, 304),
        )
        minutes = minutes_for("fold", base, out, *files, *SHORT_FOLDING)
        return f"{judged_fold(base, adapter, out)}\n\n{minutes:.1f} minutes"


def judged_fold(base: Path, adapter: Path, folded: Path) -> str:
    """The replies in llama.cpp, and how far each file is from the adapted model on text of another kind."""
    tuned = jaxq.load(base, context=512, adapters=adapter)
    replies = {
        "base and adapter, in jaxq": tuned.generate(unseen_chats(), 32),
        "folded, in llama.cpp": llama_cpp_peer.replies(folded, unseen_chats(), 32),
    }
    lines = []
    for name, file in {"base": base, "folded": folded}.items():
        quality = jaxq.evaluate(file, [argparse.__doc__], context=128, against=tuned)
        lines.append([name, f"{file.stat().st_size:,}", f"{quality.kl:.3f}"])
    header = ["file", "bytes", "KL from base and adapter, on argparse's docstring"]
    return f"{marks(replies)}\n\n{markdown(header, lines)}"


def time_steps(path: Path, steps: int) -> dict[str, float]:
    """One row a step, with every token learned. The first step compiles."""
    parts = DecoderParts.of(jaxq.load(path, context=2 * TOKENS).module)
    trainer = Trainer(Loss(parts, Adapting(2.0), 1, None))
    ids = np.random.default_rng(0).integers(1000, size=TOKENS + 1).tolist()
    state, times = trainer.first_state(new_factors(parts, RANK, (), seed=0)), []
    for _ in range(steps + 1):
        state, _ = trainer.step(state, [Row.of(ids, [(1, len(ids))])], 1 / TOKENS, 1e-4)
        times.append(time.perf_counter())
    fastest = min(later - earlier for earlier, later in itertools.pairwise(times))
    return {"tokens_per_s": TOKENS / fastest, "peak_bytes": peak_resident_bytes()}


def speed(python: str) -> str:
    peer = [python, Path(__file__).parents[1] / "peers/peft_peer.py", inputs.SMOLLM2, str(TOKENS), str(RANK)]
    theirs = json.loads(
        subprocess.run(peer, stdout=subprocess.PIPE, cwd=tempfile.gettempdir(), check=True).stdout
    )
    return figures({"jaxq, Q4_0": time_steps(inputs.smollm2("Q4_0"), 5), "PEFT, float32": theirs})


def figures(sides: dict[str, dict[str, float]]) -> str:
    lines = [
        [name, f"{own['tokens_per_s']:.1f}", f"{own['peak_bytes'] / 1e9:.2f}"] for name, own in sides.items()
    ]
    return markdown([f"{TOKENS} tokens a step, rank {RANK}", "tokens/s", "peak resident GB"], lines)


def main() -> None:
    parts = {
        "format": reply_format,
        "fold": fold,
        "speed": speed,
        "bonsai": lambda: figures({"Bonsai-8B's shapes": time_steps(inputs.random_bonsai(), 1)}),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("python", nargs="*", help="for `speed`: an interpreter that has torch and peft")
    arguments = parser.parse_args()
    print(parts[arguments.part](*arguments.python))


if __name__ == "__main__":
    main()
