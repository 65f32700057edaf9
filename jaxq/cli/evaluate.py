"""`jaxq eval`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from jaxq.cli.flags import Json, Model, load_flags, print_figures, with_one_adapter
from jaxq.runtime.options import LoadOptions
from jaxq.training.evaluation import measure


@load_flags("quantize", "dtype", "attention", "kv_cache", "mesh", "revision", "adapter", "chat_template")
def evaluate(
    model: Model,
    data: Annotated[Path, typer.Option(help="UTF-8 text, or texts or chats in JSON, CSV or Parquet.")],
    options: LoadOptions,
    context: Annotated[int, typer.Option(min=4, help="Tokens in a chunk. The second half is scored.")] = 512,
    chunks: Annotated[int | None, typer.Option(min=1, help="Score only the first so many chunks.")] = None,
    against: Annotated[str | None, typer.Option(help="A model to compare with, run in float32.")] = None,
    as_json: Json = False,
) -> None:
    """Measure perplexity as llama.cpp does, and the KL divergence from another model.

    For tasks such as MMLU, run `python -m jaxq.lm_eval`.
    """
    quality = measure(model, with_one_adapter(options), data, context, chunks, against)
    print_figures(dataclasses.asdict(quality), as_json)
