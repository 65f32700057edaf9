"""One text request's life: queued, answered whole or as events, and freed the moment its client leaves."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from jaxq.engine.request import Delta, Request
from jaxq.serve.bodies import Generation
from jaxq.serve.errors import ApiError
from jaxq.serve.worker import Deltas, Worker

Json = dict[str, Any]


class Choice(Protocol):
    """Writes one sequence in a route's shape. Both forms come from the same pieces, so they cannot differ."""

    def add(self, delta: Delta) -> Json | None:
        """The streamed choice for `delta`, if there is anything to say."""

    def whole(self) -> Json: ...


@dataclass(frozen=True)
class Kind:
    id_prefix: str
    whole: str
    chunk: str


class Exchange(Response):
    def __init__(
        self,
        kind: Kind,
        worker: Worker,
        body: Generation,
        requests: Sequence[Request],
        choices: Sequence[Choice],
    ) -> None:
        super().__init__()
        for request in requests:
            worker.engine.check(request)
        self._kind, self._worker, self._body, self._requests, self._choices = (
            kind,
            worker,
            body,
            requests,
            choices,
        )
        self._head = {
            "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": worker.name,
        }
        self._generated = self._cached = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._worker.running(self._requests) as deltas:
            await while_connected(receive, self._respond(deltas, scope, receive, send))

    async def _respond(self, deltas: Deltas, scope: Scope, receive: Receive, send: Send) -> None:
        if self._body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            await StreamingResponse(self._events(deltas), 200, headers, "text/event-stream").stream_response(
                send
            )
            return
        async for index, delta in deltas:
            self._add(index, delta)
        choices = [{"index": i} | choice.whole() for i, choice in enumerate(self._choices)]
        reply = self._head | {"object": self._kind.whole, "choices": choices, "usage": self._usage()}
        await JSONResponse(reply)(scope, receive, send)

    async def _events(self, deltas: Deltas) -> AsyncIterator[str]:
        with_usage = self._body.stream_options and self._body.stream_options.include_usage
        head = self._head | {"object": self._kind.chunk} | ({"usage": None} if with_usage else {})
        try:
            async for index, delta in deltas:
                if choice := self._add(index, delta):
                    yield _event(head | {"choices": [{"index": index} | choice]})
            if with_usage:
                yield _event(head | {"choices": [], "usage": self._usage()})
        except Exception as error:  # The status has been sent, so the error is an event.
            yield _event(ApiError.of(error).body())
        yield "data: [DONE]\n\n"

    def _add(self, index: int, delta: Delta) -> Json | None:
        self._generated += delta.token is not None
        if delta.finish_reason and self._requests[index].choice == 0:
            self._cached += delta.cached_tokens
        return self._choices[index].add(delta)

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt) for request in self._requests if request.choice == 0)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }


async def while_connected[T](receive: Receive, work: Coroutine[Any, Any, T]) -> T | None:
    """Runs `work`, and cancels it if the client leaves. The request's body must have been read."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        watching.cancel()


def token_text(data: bytes) -> str:
    """A token as logprobs show it. One that is no whole character is spelled as OpenAI spells it."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _event(payload: Json) -> str:
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"
