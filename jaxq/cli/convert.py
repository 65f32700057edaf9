"""`jaxq convert`."""

import dataclasses
from typing import Annotated

import typer

from jaxq import sources
from jaxq.cli.flags import Model, load_flags
from jaxq.formats.embeddings.writing import write_with_pooling
from jaxq.formats.repack import with_float16_scales
from jaxq.formats.writing import format_for
from jaxq.runtime.options import LoadOptions
from jaxq.text.loading import converted_checkpoint

Out = Annotated[str, typer.Argument(help="The file or folder to write.")]
Format = Annotated[str | None, typer.Option(help="orbax, gguf, mlx or holo. By default, from OUT's ending.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint that is at OUT.")]
RoundScales = Annotated[
    bool,
    typer.Option("--round-scales", help="Keep packed weights' codes, and round their scales to float16."),
]


@load_flags("quantize", "revision", "part", "adapter")
def convert(
    model: Model,
    out: Out,
    options: LoadOptions,
    format: Format = None,
    overwrite: Overwrite = False,
    round_scales: RoundScales = False,
) -> None:
    """Write a checkpoint in another format, rounding only as --quantize or --round-scales asks.

    A language model's --adapter is merged, which rounds its layers again.
    """
    if round_scales:
        checkpoint = converted_checkpoint(sources.open_language_model(model, options), options)
        tensors = {name: with_float16_scales(name, tensor) for name, tensor in checkpoint.tensors.items()}
        write_with_pooling(
            dataclasses.replace(checkpoint, tensors=tensors), out, format_for(out, format), overwrite
        )
    else:
        sources.convert(model, out, format_for(out, format), options, overwrite)
    print(f"wrote {out}")
