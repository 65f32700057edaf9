"""How a protocol adds its routes: a body's type, and a function from a body and its model to the answer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request
from starlette.responses import Response

from jaxq.serve.bodies import Body
from jaxq.serve.catalogue import Catalogue
from jaxq.serve.errors import ApiError
from jaxq.serve.exchange import Answer, Exchange, Json, dumps
from jaxq.serve.worker import Worker

_LARGE_BODY_BYTES = 2**16


class ModelBody(Body):
    model: str | None = None


class Routes:
    def __init__(self, app: FastAPI, catalogue: Catalogue, strict_fields: bool) -> None:
        self.app, self.catalogue = app, catalogue
        app.state.strict_fields, app.state.error_shapes = strict_fields, {}
        # Templates, tokenizing and grammars take long enough to stall other streams, so threads do them.
        # Tokenizing takes a hundred times its text's memory: large bodies queue, and small ones pass them.
        self._small = ThreadPoolExecutor(4, thread_name_prefix="jaxq-requests")
        self._large = ThreadPoolExecutor(1, thread_name_prefix="jaxq-large-requests")

    def post[B: ModelBody](
        self, path: str, body_type: type[B], respond: Callable[[B, Any], Answer | Json], kind: Any = Worker
    ) -> None:
        """`respond` runs on a thread, and gets the model of type `kind` that the body names.

        It gives the whole body, or an `Answer` for the engine to make.
        """

        def prepare(data: bytes) -> Response:
            body = body_type.parse(data, self.app.state.strict_fields)
            model = self.catalogue.find(body.model, kind)
            answer = respond(body, model)
            if isinstance(answer, Answer):
                return Exchange(model, answer)
            return Response(dumps(answer), media_type="application/json")

        async def route(request: Request) -> Response:
            data = await request.body()
            threads = self._large if len(data) > _LARGE_BODY_BYTES else self._small
            return await asyncio.wrap_future(threads.submit(prepare, data))

        self.app.post(path)(route)

    def shape_errors(self, prefix: str, shape: Callable[[ApiError], Json]) -> None:
        """Errors under a path have OpenAI's shape, unless its protocol gives another here."""
        self.app.state.error_shapes[prefix] = shape
