"""The routes, and the models behind them."""

import time
from collections.abc import Callable
from importlib import resources
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import HTMLResponse, Response

from jaxq.errors import HostLostError, JaxqError
from jaxq.image.model import ImageModel
from jaxq.serve import chat, completions
from jaxq.serve.bodies import ChatBody, CompletionBody, Generation
from jaxq.serve.errors import ApiError
from jaxq.serve.guards import Access, Guards
from jaxq.serve.images import Run, image_router
from jaxq.serve.metrics import CountResponses, Metrics
from jaxq.serve.worker import Worker

_FORESEEN = (ApiError, JaxqError, HostLostError, HTTPException, ClientDisconnect, FloatingPointError)
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'"
)


class Catalogue:
    """The served models by name. It is empty while they load."""

    def __init__(self) -> None:
        self.models: dict[str, Worker | ImageModel] = {}
        self._created = int(time.time())

    def ready(self) -> dict[str, Worker | ImageModel]:
        if not self.models:
            raise ApiError(503, "the models are still loading", "loading")
        return self.models

    def find[T](self, name: str | None, kind: type[T]) -> T:
        """The model of that name. A request may leave the name out if only one model can answer it."""
        fitting = {key: model for key, model in self.ready().items() if isinstance(model, kind)}
        if name is None and len(fitting) == 1:
            [name] = fitting
        if name in fitting:
            return fitting[name]
        choices = ", ".join(fitting) or "none is loaded"
        if name is None or name in self.models:
            raise ApiError(400, f"this route needs the name of one of its models: {choices}", param="model")
        raise ApiError(
            404, f"no model is named {name[:200]!r}; this route has: {choices}", "model_not_found", "model"
        )

    def describe(self, name: str) -> dict[str, Any]:
        model = self.find(name, object)
        entry = {"id": name, "object": "model", "created": self._created, "owned_by": "jaxq"}
        if isinstance(model, Worker):
            return entry | {"kind": "language", "context": model.engine.context}
        return entry | {"kind": "image"}


def create_app(catalogue: Catalogue, metrics: Metrics, access: Access, run_image: Run) -> FastAPI:
    # FastAPI's own documentation pages load scripts from other sites.
    app = FastAPI(openapi_url=None)
    page = (resources.files("jaxq.serve") / "page.html").read_text(encoding="utf-8")

    async def generate[B: Generation](
        request: Request, body_type: type[B], route: Callable[[B, Worker], Response]
    ) -> Response:
        data = await request.body()

        def prepare() -> Response:
            body = body_type.parse(data)
            worker = catalogue.find(body.model, Worker)
            worker.check_room(body.n)
            return route(body, worker)

        # Templates, tokenizing and grammars take long enough to stall other streams.
        return await run_in_threadpool(prepare)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, ChatBody, chat.answer)

    @app.post("/v1/completions")
    async def text_completions(request: Request) -> Response:
        return await generate(request, CompletionBody, completions.complete)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(catalogue.describe, catalogue.ready()))}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        return catalogue.describe(name)

    @app.get("/health")
    async def health() -> dict[str, str]:
        catalogue.ready()
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    app.include_router(image_router(lambda name: catalogue.find(name, ImageModel), run_image))
    for error_type in (*_FORESEEN, Exception):
        app.add_exception_handler(error_type, _error_response)
    app.add_middleware(Guards, access=access)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(CountResponses, metrics=metrics)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response()
