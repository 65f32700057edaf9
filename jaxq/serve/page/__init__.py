"""The web page: the files in `static/`, and the route that renders its Markdown."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Annotated

from fastapi import FastAPI, Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from jaxq.serve.bodies import Body
from jaxq.serve.errors import ApiError
from jaxq.serve.page import markdown

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # Pictures come as blobs, so even markup that slipped through could name no address.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src blob: data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class MarkdownBody(Body):
    text: Annotated[str, Field(max_length=markdown.MAX_CHARACTERS)]


def add_page(app: FastAPI) -> None:
    files = {file.name: file.read_bytes() for file in (resources.files(__name__) / "static").iterdir()}
    thread = ThreadPoolExecutor(1, thread_name_prefix="jaxq-markdown")

    @app.get("/")
    async def home() -> Response:
        return await static_file("index.html")

    @app.get("/page/{name}")
    async def static_file(name: str) -> Response:
        if name not in files:
            raise ApiError(404, f"the page has no file {name[:200]!r}")
        return Response(files[name], headers=_HEADERS, media_type=_TYPES.get(name.rpartition(".")[2]))

    @app.post("/markdown")
    async def render(request: Request) -> Response:
        text = MarkdownBody.parse(await request.body()).text
        rendered = await asyncio.wrap_future(thread.submit(markdown.render, text))
        return JSONResponse(rendered._asdict())
