"""OpenAI's `/v1/embeddings`. Requests take turns on one thread, a group of texts at a time."""

# ruff: noqa: RUF012 (pydantic leaves class variables alone)

import asyncio
import base64
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Request
from pydantic import BeforeValidator, Field
from starlette.responses import Response

from jaxq.serve.bodies import TokenIds
from jaxq.serve.errors import ApiError
from jaxq.serve.exchange import dumps, while_connected
from jaxq.serve.routes import ModelBody, Routes
from jaxq.text.embeddings.model import EmbeddingModel

MAX_INPUTS = 2048
MAX_REQUESTS = 256

_CLIENT_LEFT = 499


def _as_list(inputs: Any) -> Any:
    is_ids = isinstance(inputs, list) and inputs and isinstance(inputs[0], int)
    return [inputs] if isinstance(inputs, str) or is_ids else inputs


class EmbeddingBody(ModelBody):
    harmless = ("user", "priority", "request_id", "keep_alive")
    refused = {
        "add_special_tokens": (True,),
        "truncate": (False, "NONE"),
        "truncate_prompt_tokens": (),
        "normalize": (),
        "embd_normalize": (),
        "use_activation": (),
        "embed_dtype": ("float32",),
        "output_dtype": ("float",),
        "endianness": ("little", "native"),
    }
    instead = {
        **dict.fromkeys(["content", "prompt", "inputs", "messages"], "input"),
        **dict.fromkeys(["input_type", "instruction", "prompt_name", "task"], "a prefix in the input itself"),
        "output_dimension": "dimensions",
    }

    input: Annotated[
        list[str | TokenIds],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
        BeforeValidator(_as_list),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def add_routes(routes: Routes) -> None:
    routes.app.post("/v1/embeddings")(_Embeddings(routes).respond)


class _Embeddings:
    def __init__(self, routes: Routes) -> None:
        self._routes, self._in_hand = routes, 0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="jaxq-embeddings")

    async def respond(self, request: Request) -> Response:
        data = await request.body()
        if self._in_hand >= MAX_REQUESTS:
            raise ApiError(
                429, f"{MAX_REQUESTS} embedding requests are in hand: try again soon", "queue_full"
            )
        self._in_hand += 1
        try:
            text = await while_connected(request.receive, self._answer(data))
        finally:
            self._in_hand -= 1
        return Response(text, _CLIENT_LEFT if text is None else 200, media_type="application/json")

    async def _answer(self, data: bytes) -> str:
        body = await self._in_turn(EmbeddingBody.parse, data, self._routes.app.state.strict_fields)
        name, model = self._routes.catalogue.find_named(body.model, EmbeddingModel)
        rows = await self._in_turn(model.checked, body.input, body.dimensions)
        entries: dict[int, str] = {}
        for group in model.groups(rows):
            entries |= await self._in_turn(_entries, model, rows, group, body)
        tokens = sum(map(len, rows))
        rest = {"object": "list", "model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        # Entries are written one by one, since one call of the encoder would keep the GIL for seconds.
        return f'{{"data":[{",".join(entries[index] for index in range(len(rows)))}],{dumps(rest)[1:]}'

    async def _in_turn[T](self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(partial(work, *arguments)))


def _entries(
    model: EmbeddingModel, rows: Sequence[list[int]], group: list[int], body: EmbeddingBody
) -> dict[int, str]:
    vectors = model.embed([rows[index] for index in group], dimensions=body.dimensions)
    return {
        index: dumps({"object": "embedding", "index": index, "embedding": _encoded(vector, body)})
        for index, vector in zip(group, vectors, strict=True)
    }


def _encoded(vector: np.ndarray, body: EmbeddingBody) -> str | list[float]:
    if body.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
