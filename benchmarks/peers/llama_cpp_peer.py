"""llama.cpp, through the C interface that `llama-cpp-python` builds for this CPU."""

import ctypes
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import llama_cpp as llama
import numpy as np

from jaxq.kernels.backends.native.threads import thread_count

_SILENT = llama.llama_log_callback(lambda *_: None)
llama.llama_log_set(_SILENT, None)
llama.llama_backend_init()


class Peer:
    def __init__(self, path: Path, context: int, streams: int = 1) -> None:
        self._model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context * streams
        settings.n_seq_max = self._streams = streams
        settings.n_threads = settings.n_threads_batch = thread_count()
        self._context = llama.llama_init_from_model(self._model, settings)
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._sampler = llama.llama_sampler_init_dist(0)

    def close(self) -> None:
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)

    def logits(self, ids: Sequence[int], first: int = 0) -> np.ndarray:
        """Those of the tokens from `first` on."""
        self._forget()
        batch = llama.llama_batch_init(len(ids), 0, 1)
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.logits[i] = token, i, i >= first
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        self._decode(batch)
        llama.llama_batch_free(batch)
        shape = (len(ids) - first, self._vocab_size)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape).copy()

    def speed(self, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
        """Prefill and decode in tokens a second, with sampling, as `jaxq.engine.speed` measures them."""
        self._forget()
        start = time.perf_counter()
        token = self._next(np.random.default_rng().integers(self._vocab_size, size=prompt_tokens).tolist())
        prefilled = time.perf_counter()
        for _ in range(new_tokens - 1):
            token = self._next([token])
        return prompt_tokens / (prefilled - start), (new_tokens - 1) / (time.perf_counter() - prefilled)

    def speed_of_streams(self, prompt_tokens: int, steps: int) -> tuple[float, float]:
        """The total rate and that of decoding, as `llama-batched-bench` measures them, without sampling."""
        self._forget()
        prompts = self._batch_of_streams(range(prompt_tokens))
        replies = [self._batch_of_streams([prompt_tokens + step]) for step in range(steps)]
        start = time.perf_counter()
        self._decode(prompts)
        prefilled = time.perf_counter()
        for batch in replies:
            self._decode(batch)
        end = time.perf_counter()
        for batch in (prompts, *replies):
            llama.llama_batch_free(batch)
        return self._streams * (prompt_tokens + steps) / (end - start), self._streams * steps / (
            end - prefilled
        )

    def _batch_of_streams(self, positions: Sequence[int]) -> llama.llama_batch:
        """Random tokens at these positions of every stream, with logits for the last."""
        places = list(itertools.product(range(self._streams), positions))
        ids = np.random.default_rng().integers(self._vocab_size, size=len(places)).tolist()
        batch = llama.llama_batch_init(len(places), 0, 1)
        batch.n_tokens = len(places)
        for i, (stream, position) in enumerate(places):
            batch.token[i], batch.pos[i], batch.logits[i] = ids[i], position, position == positions[-1]
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, stream
        return batch

    def _next(self, ids: Sequence[int]) -> int:
        tokens = (llama.llama_token * len(ids))(*ids)
        self._decode(llama.llama_batch_get_one(tokens, len(ids)))
        return llama.llama_sampler_sample(self._sampler, self._context, -1)

    def _decode(self, batch: llama.llama_batch) -> None:
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")

    def _forget(self) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)


def replies(path: Path, chats: Sequence[list[dict[str, str]]], max_tokens: int) -> list[str]:
    """Greedy, with the file's own template and tokenizer."""
    model = llama.Llama(str(path), verbose=False)
    answers = (model.create_chat_completion(chat, temperature=0, max_tokens=max_tokens) for chat in chats)
    return [answer["choices"][0]["message"]["content"] for answer in answers]


def quantize(source: Path, out: Path, kind: str) -> None:
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if status := llama.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(settings)):
        raise RuntimeError(f"llama_model_quantize gave {status}")
