"""`jaxq serve`."""

import dataclasses
from typing import Annotated, Any

import typer

from jaxq.cli.flags import IMAGE_FLAGS, LANGUAGE_FLAGS, load_flags
from jaxq.errors import JaxqError
from jaxq.formats import Checkpoint
from jaxq.loading import sources
from jaxq.loading.options import LoadOptions
from jaxq.quantize.recipes import read_recipe

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_RECIPE = "int8"


@load_flags(*dict.fromkeys(LANGUAGE_FLAGS + IMAGE_FLAGS))
def serve(
    options: LoadOptions,
    models: Annotated[
        list[str] | None,
        typer.Argument(help=f"Models to serve. By default {DEFAULT_MODEL} at {DEFAULT_RECIPE}."),
    ] = None,
    name: Annotated[
        list[str] | None, typer.Option(help="A model's name in the API. Give one for each.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="JAXQ_API_KEY", help="Require this bearer token.")
    ] = None,
    allow_origin: Annotated[list[str] | None, typer.Option(help="Let this web origin call the API.")] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The most sequences running or waiting, a model.")
    ] = 256,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help="How long requests may run on after SIGTERM.")
    ] = 60,
    warm_up: Annotated[bool, typer.Option(help="Compile everything before the first request.")] = True,
) -> None:
    """Serve models with OpenAI's API."""
    # Imported here, so that `jaxq --help` works without the server's packages.
    from jaxq.serve import server
    from jaxq.serve.guards import Access

    if not models:
        models, options = (
            [DEFAULT_MODEL],
            dataclasses.replace(options, recipe=options.recipe or read_recipe(DEFAULT_RECIPE)),
        )
    names = name or models
    if len(set(names)) != len(names) or len(names) != len(models):
        raise JaxqError(
            f"the names are {', '.join(names)}: give each of the {len(models)} models its own --name"
        )
    if api_key is not None and not api_key.strip():
        raise JaxqError("--api-key is empty: give a key, or leave the flag out")
    origins = tuple(origin.lower().rstrip("/") for origin in allow_origin or ())
    access = Access(host=host, api_key=api_key and api_key.strip(), origins=origins)
    settings = server.Settings(
        access=access, port=port, max_queue=max_queue, drain_seconds=drain_seconds, warm_up=warm_up
    )
    server.run(settings, lambda: dict(zip(names, _load_all(models, options), strict=True)))


def _load_all(models: list[str], options: LoadOptions) -> list[Any]:
    """Among models of both kinds, a flag goes to those that it is meant for."""
    opened = [sources.open_source(model, options) for model in models]
    is_language = [isinstance(checkpoint, Checkpoint) for checkpoint in opened]
    for_language = dataclasses.replace(options, attention_scales=None) if not all(is_language) else options
    for_images = dataclasses.replace(options, kv_cache="float", context=None) if any(is_language) else options
    return [
        sources.load_opened(checkpoint, for_language if language else for_images)
        for checkpoint, language in zip(opened, is_language, strict=True)
    ]
