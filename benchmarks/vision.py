"""The time to the first token with one picture, and peak memory, beside llama.cpp's server.

    python -m benchmarks.vision MODEL.gguf MMPROJ.gguf --llama-server PATH

Both servers run the same files and threads, and answer in turns. Each request has a new picture, so no
cache helps. Each side's first request reads and compiles, so it is timed apart. It counts in the memory.
The files are what llama.cpp's `convert_hf_to_gguf.py` writes, without and with `--mmproj`. It needs Linux.
On a busy machine, run it under `taskset -c 0` and compare processor time: threads that wait would add to it.
"""

import argparse
import base64
import contextlib
import io
import json
import os
import re
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from benchmarks.serving.local_server import CHAT, Client, serving, wait_for
from jaxq.kernels.backends.native.threads import thread_count

CONTEXT = 4096


class Run(NamedTuple):
    seconds: float
    processor_seconds: float
    prompt_tokens: int


@contextlib.contextmanager
def llama_server(program: Path, model: Path, mmproj: Path) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["-m", model, "--mmproj", mmproj, "--port", port, "-c", CONTEXT, "-t", thread_count()]
    # It would otherwise keep earlier prompts in memory, which is not its work on this one.
    command = [program, *map(str, flags), "--cache-ram", "0"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    client = Client(port, process)

    def is_ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{program} did not start")
        with contextlib.suppress(ConnectionError):
            return client.request("/health")[0] == 200
        return False

    try:
        wait_for(is_ready)
        yield client
    finally:
        process.kill()
        process.wait()


def request(size: tuple[int, int], turn: int) -> dict:
    """The background changes with each turn, so that every tile is new."""
    picture = Image.new("RGB", size, (255, 250 - 8 * turn, 230))
    ImageDraw.Draw(picture).circle((size[0] / 2, size[1] / 2), min(size) / 3, "red")
    picture.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}


def processes(client: Client) -> list[Path]:
    """The server's folder under /proc, and its children's: jaxq renders templates in one."""
    assert client.process
    own = Path(f"/proc/{client.process.pid}")
    statuses = {}
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            statuses[status.parent] = status.read_text()
    return [own, *(folder for folder, text in statuses.items() if f"PPid:\t{own.name}\n" in text)]


def processor_seconds(client: Client) -> float:
    # After the command's name, the 12th and 13th fields are the user's and the system's ticks.
    fields = [(folder / "stat").read_text().rpartition(")")[2].split() for folder in processes(client)]
    return sum(int(own[11]) + int(own[12]) for own in fields) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(client: Client) -> float:
    statuses = "".join((folder / "status").read_text() for folder in processes(client))
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses))) * 1024 / 1e6


def timed(client: Client, body: dict) -> Run:
    used, start = processor_seconds(client), time.perf_counter()
    status, text = client.request(CHAT, body)
    seconds = time.perf_counter() - start
    if status != 200:
        raise RuntimeError(text)
    return Run(seconds, processor_seconds(client) - used, json.loads(text)["usage"]["prompt_tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("mmproj", type=Path)
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--size", type=int, nargs=2, default=(1200, 300), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    model, mmproj = options.model.absolute(), options.mmproj.absolute()
    # jaxq would otherwise compile its rarer shapes in its lulls, which are llama.cpp's turns.
    flags = ["--part", f"vision={mmproj}", "--context", CONTEXT, "--no-warm-up"]
    with serving(model, *flags) as ours, llama_server(options.llama_server, model, mmproj) as theirs:
        sides = {"jaxq": ours, "llama.cpp": theirs}
        runs: dict[str, list[Run]] = {name: [] for name in sides}
        for turn in range(1 + options.runs):
            for name, client in sides.items():
                runs[name].append(timed(client, request(tuple(options.size), turn)))
        print(
            "| | prompt tokens | first token, s | range | processor, s | first request, s | peak memory, MB |"
        )
        print("|---|--:|--:|--:|--:|--:|--:|")
        for name, (first, *rest) in runs.items():
            seconds = [run.seconds for run in rest]
            processor = statistics.median(run.processor_seconds for run in rest)
            times = f"{statistics.median(seconds):.2f} | {min(seconds):.2f} to {max(seconds):.2f}"
            times += f" | {processor:.2f}"
            peak = peak_megabytes(sides[name])
            print(f"| {name} | {first.prompt_tokens} | {times} | {first.seconds:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
