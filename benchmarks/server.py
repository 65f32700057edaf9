"""The server's launch and throughput, on SmolLM2-135M-Instruct at int8. All traffic stays on loopback.

python -m benchmarks.server
"""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.local_server import CHAT, COMPLETE, Client, serving

MODEL = ("HuggingFaceTB/SmolLM2-135M-Instruct", "--quantize", "int8")
TOPICS = ["tides", "bread", "glaciers", "chess", "bees", "trains", "violins", "comets"]


def tokens_per_second(client: Client, streams: int) -> float:
    def ask(topic: str) -> int:
        body = {"prompt": f"A story about {topic}:", "max_tokens": 128, "ignore_eos": True}
        return json.loads(client.request(COMPLETE, body)[1])["usage"]["completion_tokens"]

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        return sum(pool.map(ask, TOPICS[:streams])) / (time.perf_counter() - start)


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        for state in ("cold", "warm"):
            start = time.perf_counter()
            with serving(*MODEL, environment=environment) as client:
                status, text = client.request(
                    CHAT, {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
                )
                assert status == 200, text
                print(
                    f"launch to first token, {state} cache: {time.perf_counter() - start:.1f} s", flush=True
                )
                if state == "warm":
                    one, eight = (max(tokens_per_second(client, n) for _ in range(3)) for n in (1, 8))
                    print(f"tokens/s: one client {one:.0f}, eight {eight:.0f} ({eight / one:.1f}x)")


if __name__ == "__main__":
    main()
