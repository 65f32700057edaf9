"""`jaxq convert`, from Python."""

from collections.abc import Mapping

from jaxq import sources
from jaxq.formats.writing import format_for
from jaxq.runtime.options import LoadOptions, Source


def convert(
    source: Source,
    out: Source,
    format: str | None = None,
    quantize: Source | None = None,
    *,
    adapter: Source | None = None,
    base: Source | None = None,
    parts: Mapping[str, Source] | None = None,
    revision: str | None = None,
    chat_template: Source | None = None,
    attention_scales: Source | None = None,
    round_scales: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes `source` to `out` with a model card, a tensor at a time, and rounds only as it is asked to.

    `format` is `"orbax"`, `"gguf"`, `"hf"`, `"mlx"` or `"holo"`: by default the one that `out` ends in, or
    else Orbax. `adapter` is merged into the weights. If `source` is itself a LoRA, it is written as a GGUF
    file for the model `base`, by default the one that its files name. `round_scales` keeps the codes of
    packed weights and rounds their scales to float16. The other arguments are those of `load`.
    """
    options = LoadOptions.parse(
        quantize,
        attention_scales=attention_scales,
        revision=revision,
        parts=parts,
        adapters=adapter,
        chat_template=chat_template,
    )
    sources.convert(source, out, format_for(out, format), options, overwrite, round_scales, base)
