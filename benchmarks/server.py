"""The server under load, on SmolLM2-135M-Instruct at int8. All traffic stays on loopback.

python -m benchmarks.server
"""

import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import constants

from tests.serve.process import Server, wait_for

MODEL = ("HuggingFaceTB/SmolLM2-135M-Instruct", "--quantize", "int8", "--name", "smol")
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
REQUESTS, CLIENTS = 2000, 32

TOPICS = ["tides", "bread", "glaciers", "chess", "bees", "trains", "violins", "comets"]
MALFORMED = [
    b"{",
    b"[]",
    {"prompt": ""},
    {"prompt": "a", "n": 0},
    {"prompt": [10**6]},
    {"prompt": "a", "model": "x"},
]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "boolean"}}}
OPTIONS = [
    {},
    {"top_p": 0.9, "top_k": 40},
    {"n": 2},
    {"frequency_penalty": 1},
    {"stop": "."},
    {"stream": True},
]


def first_token(server: Server) -> None:
    messages = [{"role": "user", "content": "Hello"}]
    server.client.chat.completions.create(model="smol", messages=messages, max_tokens=1)


def tokens_per_second(server: Server, clients: int) -> float:
    def ask(topic: str) -> int:
        body = {"prompt": f"A story about {topic}:", "max_tokens": 128, "ignore_eos": True}
        return json.loads(server.request(COMPLETE, body)[2])["usage"]["completion_tokens"]

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, TOPICS[:clients])) / (time.perf_counter() - start)


def mixed_request(server: Server, number: int) -> str:
    rng = random.Random(number)
    prompt = f"Say {number} things about {rng.choice(TOPICS)}. " * rng.choice([1] * 19 + [12])
    if number % 10 == 0:
        body = {"prompt": prompt, "max_tokens": 4000, "ignore_eos": True, "stream": rng.random() < 0.5}
        with server.send_without_reading(COMPLETE, body):
            time.sleep(rng.uniform(0, 5))
        return "cancelled"
    if number % 10 == 1:
        return str(server.request(COMPLETE, rng.choice(MALFORMED))[0])
    body = {"max_tokens": rng.randint(1, 6), **rng.choice(OPTIONS)}
    if rng.random() < 0.5:
        body |= {
            "messages": [{"role": "user", "content": prompt}],
            **rng.choice([{}, {"response_format": SCHEMA}]),
        }
    else:
        body |= {"prompt": prompt, **rng.choice([{}, {}, {"echo": True, "logprobs": 2}])}
    status, _, text = server.request(CHAT if "messages" in body else COMPLETE, body)
    return "failed in the stream" if status == 200 and '{"error":' in text else str(status)


def soak(server: Server) -> None:
    compiled, outcomes, resident = server.metric("jaxq_compilations_total"), Counter[str](), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for done, outcome in enumerate(pool.map(lambda n: mixed_request(server, n), range(REQUESTS)), 1):
            outcomes[outcome] += 1
            if done % (REQUESTS // 5) == 0:
                resident.append(round(server.metric("process_resident_memory_bytes") / 1e6))
    wait_for(lambda: server.metric("jaxq_sequences") == 0)
    print(f"{REQUESTS} requests from {CLIENTS} clients: {dict(outcomes)}")
    print(f"resident MB after each fifth: {resident}")
    print(f"pages still held: {server.metric('jaxq_kv_pages', state='used'):.0f}")
    print(f"compilations after warm-up: {server.metric('jaxq_compilations_total') - compiled:.0f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            start = time.perf_counter()
            with Server(
                *MODEL, environment={"XDG_CACHE_HOME": cache, "HF_HOME": constants.HF_HOME}
            ) as server:
                first_token(server)
                print(
                    f"launch to first token, {state} cache: {time.perf_counter() - start:.1f} s", flush=True
                )
                if state == "warm":
                    one, eight = (max(tokens_per_second(server, n) for _ in range(3)) for n in (1, 8))
                    print(
                        f"tokens/s: one client {one:.0f}, eight {eight:.0f} ({eight / one:.1f}x)", flush=True
                    )
                    soak(server)


if __name__ == "__main__":
    main()
