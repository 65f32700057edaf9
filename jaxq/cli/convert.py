"""`jaxq convert`."""

from typing import Annotated

import typer

from jaxq import sources
from jaxq.cli.flags import Model, load_flags
from jaxq.formats.writing import format_for
from jaxq.runtime.options import LoadOptions

Out = Annotated[str, typer.Argument(help="The file or folder to write.")]
Format = Annotated[
    str | None,
    typer.Option(
        help="orbax, gguf, hf (transformers, vLLM, diffusers), mlx or holo. By default, from OUT's ending."
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint that is at OUT.")]
RoundScales = Annotated[
    bool,
    typer.Option("--round-scales", help="Keep packed weights' codes, and round their scales to float16."),
]
Base = Annotated[str | None, typer.Option(help="If MODEL is a LoRA: its base. By default, the one it names.")]


@load_flags("quantize", "revision", "part", "adapter", "attention_scales", "chat_template")
def convert(
    model: Model,
    out: Out,
    options: LoadOptions,
    format: Format = None,
    overwrite: Overwrite = False,
    round_scales: RoundScales = False,
    base: Base = None,
) -> None:
    """Write a checkpoint in another format, rounding only as --quantize or --round-scales asks.

    A language model's --adapter is merged, and its layers take as many bits as they need to keep it;
    `jaxq fold` keeps the base's size. A LoRA given as MODEL becomes a .gguf that llama.cpp applies.
    """
    if outcome := sources.convert(
        model, out, format_for(out, format), options, overwrite, round_scales, base
    ):
        print(outcome)
    print(f"wrote {out}")
