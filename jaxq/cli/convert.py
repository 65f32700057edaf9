"""`jaxq convert`."""

from typing import Annotated

import typer

from jaxq import sources
from jaxq.cli.flags import Model, load_flags
from jaxq.formats.writing import format_for
from jaxq.runtime.options import LoadOptions

Out = Annotated[str, typer.Argument(help="The file or folder to write.")]
Format = Annotated[str | None, typer.Option(help="orbax, gguf, mlx or holo. By default, from OUT's ending.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint that is at OUT.")]


@load_flags("quantize", "revision", "part")
def convert(
    model: Model, out: Out, options: LoadOptions, format: Format = None, overwrite: Overwrite = False
) -> None:
    """Write a checkpoint in another format, with no rounding but what --quantize asks for."""
    sources.convert(model, out, format_for(out, format), options, overwrite)
    print(f"wrote {out}")
