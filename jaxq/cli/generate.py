"""`jaxq generate` and `jaxq chat`."""

import dataclasses
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from jaxq.cli.flags import LANGUAGE_FLAGS, Model, load_flags, with_one_adapter
from jaxq.engine.request import Sampling
from jaxq.errors import ContextLengthError
from jaxq.runtime.options import LoadOptions
from jaxq.sources import load_language_model
from jaxq.text import options as text_options

MaxTokens = Annotated[int | None, typer.Option(help="The most tokens in a reply.")]
Temperature = Annotated[float, typer.Option(help="0 takes the likeliest token.")]
TopP = Annotated[float, typer.Option(help="Keep the likeliest tokens that add up to this.")]
TopK = Annotated[int, typer.Option(help="Keep this many tokens; 0 keeps all.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeat.")]
PublisherSampling = Annotated[
    bool,
    typer.Option(
        "--publisher-sampling", help="Sample as the model's publisher advises, where nothing else is asked."
    ),
]

_CHAT_HELP = """/help   show this
/reset  forget the conversation
/exit   leave, as Ctrl-D does
Ctrl-C ends a reply."""


@load_flags(*LANGUAGE_FLAGS)
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    options: LoadOptions,
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt, as a user's message.")] = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    top_k: TopK = 0,
    seed: Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. May be repeated.")] = None,
) -> None:
    """Continue a prompt."""
    sampling = Sampling(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop or ()
    )
    loaded = load_language_model(model, with_one_adapter(options))
    _show(loaded.stream([{"role": "user", "content": prompt}] if chat else prompt, **vars(sampling)))


@load_flags(*LANGUAGE_FLAGS)
def chat(
    command: typer.Context,
    model: Model,
    options: LoadOptions,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.6,
    top_p: TopP = 0.9,
    top_k: TopK = 0,
    seed: Seed = None,
    publisher_sampling: PublisherSampling = False,
) -> None:
    """Talk to a model. /help lists the commands."""
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed)
    loaded = load_language_model(model, with_one_adapter(options))
    if publisher_sampling:
        advised = text_options.publisher_sampling(loaded.tokenizer.vocabulary.sampling, model)
        unasked = {name: value for name, value in advised.items() if not was_given(command, name)}
        sampling = dataclasses.replace(sampling, **unasked)
    messages = opening = [{"role": "system", "content": system}] if system else []
    for line in _typed_lines():
        if re.fullmatch(r"/(\w+|\?)", word := line.lower()):
            if word == "/exit":
                return
            if word == "/reset":
                messages = opening
            elif word in ("/help", "/?"):
                print(_CHAT_HELP)
            else:
                print(f"jaxq: there is no command {line}: /help lists them", file=sys.stderr)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [
                *asked,
                {"role": "assistant", "content": _show(loaded.stream(asked, **vars(sampling)))},
            ]
        except ContextLengthError as error:
            print(f"jaxq: {error}; /reset forgets the conversation", file=sys.stderr)
        except KeyboardInterrupt:
            print()


def was_given(command: typer.Context, parameter: str) -> bool:
    """Whether the user typed a flag, even with its default for a value."""
    source = command.get_parameter_source(parameter)
    return source is not None and source.name != "DEFAULT"


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line:
            yield line


def _show(pieces: Iterable[str]) -> str:
    shown = []
    for piece in pieces:
        print(piece, end="", flush=True)
        shown.append(piece)
    print()
    return "".join(shown)
