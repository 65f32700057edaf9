"""The arguments and the output that commands share."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxq.errors import JaxqError
from jaxq.quantize.recipes import RECIPE_NAMES
from jaxq.runtime.cache.compilation_cache import keep_compilations
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.threads import use_threads

Model = Annotated[str, typer.Argument(help="A file, a folder, owner/name, owner/name:file or random:NAME.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_LOAD_FLAGS = {
    "quantize": (str, f"Round the weights: {', '.join(RECIPE_NAMES)}, or a recipe file."),
    "dtype": (str, "float32 (reference arithmetic) or bfloat16."),
    "attention": (str, "The precision of attention: float, int8 or fp8."),
    "attention_scales": (Path, "A Brevitas quant_params.json, applied as calibrated."),
    "kv_cache": (str, "float or int8."),
    "context": (int, "The most tokens in one request."),
    "mesh": (str, "How to divide the devices, as in tensor=4,data=2. By default all are used."),
    "revision": (str, "The branch, tag or commit of a hub repository."),
    "max_batch": (int, "The most sequences that run together."),
    "cache_memory": (str, "The KV cache's size on each device, such as 20GB."),
    "part": (list[str], "NAME=SOURCE replaces a part of an image pipeline, or a model's vision or mtp."),
    "adapter": (list[str], "A LoRA. NAME=SOURCE names it; one with no name always applies."),
    "speculate": (
        str,
        "Draft tokens from the text so far (ngram), the model's head (mtp), or a smaller model.",
    ),
    "chat_template": (str, "A Jinja file that takes the place of the checkpoint's chat template."),
    "picture_tokens": (int, "The most tokens that one picture takes in a prompt."),
}
_METAVARS = {"chat_template": "FILE"}
_THREADS = Annotated[
    int | None,
    typer.Option(min=1, help="The CPU threads that compute.", show_default="the physical cores it may use"),
]

LANGUAGE_FLAGS = (
    "quantize",
    "dtype",
    "attention",
    "kv_cache",
    "context",
    "mesh",
    "revision",
    "max_batch",
    "cache_memory",
    "adapter",
    "speculate",
    "chat_template",
    "part",
    "picture_tokens",
)
IMAGE_FLAGS = ("quantize", "dtype", "attention", "attention_scales", "mesh", "revision", "part", "adapter")


def load_flags(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives a command those of `jaxq.load`'s arguments as flags, and passes them to it as `options`.

    Such a command compiles, and the process is its own, so it takes `--threads` and has JAX's cache.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_options(**arguments: Any) -> Any:
            use_threads(arguments.pop("threads"))
            flags = {name: arguments.pop(name) for name in names}
            parts, adapters = (
                _by_name("--part", flags.pop("part", None)),
                _adapters(flags.pop("adapter", None)),
            )
            options = LoadOptions.parse(**flags, parts=parts, adapters=adapters)
            keep_compilations()
            return command(options=options, **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
        threads = inspect.Parameter(
            "threads", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_THREADS
        )
        parameters = [*own, *(_flag(name, *_LOAD_FLAGS[name]) for name in names), threads]
        with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_options

    return decorate


def with_one_adapter(options: LoadOptions) -> LoadOptions:
    """For a command that has no requests to choose among adapters: the one that is given applies."""
    if len(options.adapters) > 1:
        raise JaxqError("this command takes one --adapter: only the server chooses among several")
    return dataclasses.replace(options, adapters=tuple((None, source) for _, source in options.adapters))


def print_figures(figures: Mapping[str, Any], as_json: bool) -> None:
    figures = {name: value for name, value in figures.items() if value is not None}
    if as_json:
        print(json.dumps(figures))
        return
    width = max(map(len, figures))
    for name, value in figures.items():
        print(f"{name:{width}}  {value:.6g}" if isinstance(value, float) else f"{name:{width}}  {value}")


def _adapters(flags: list[str] | None) -> str | dict[str, str]:
    if flags and len(flags) == 1 and ("=" not in flags[0] or Path(flags[0]).exists()):
        return flags[0]
    return _by_name("--adapter", flags)


def _by_name(flag: str, values: list[str] | None) -> dict[str, str]:
    named: dict[str, str] = {}
    for value in values or ():
        name, _, source = (part.strip() for part in value.partition("="))
        if not name or not source or name in named:
            raise JaxqError(f"{flag} is {value!r}: give NAME=SOURCE, with a different name each time")
        named[name] = source
    return named


def _flag(name: str, kind: Any, description: str) -> inspect.Parameter:
    annotation = Annotated[kind | None, typer.Option(help=description, metavar=_METAVARS.get(name))]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
