"""Exports of the tiny pipelines, and the call with which diffusers and jaxq each run them.

`tests/data/image-files/make_exports.py` reads this too, so jaxq is imported only to write the exports:

    python -m tests.image.export.export_cases FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from tests.image import seeded_files, single_stream_files
from tests.image.seeded_files import DATA, stream

PROMPT = 'A sign that says "新年 2026", at dusk.'
SIDE, STEPS, REFERENCE_SIDE = 32, 2, 64
LATENTS = {
    "flux": (16, 4, 4),
    "klein": (16, 2, 2),
    "qwen-image": (16, 4, 4),
    "qwen-image-edit": (16, 4, 4),
    "z-image": (4, 4, 4),
    "qwen-image-2.1": (8, 2, 2),
    "krea-2": (4, 4, 4),
}
EDITING = ("qwen-image-edit", "qwen-image-2.1")
# By an export's ending, its recipe.
EXPORTS = {"hf": "bf16", "gguf": "q4_0", "safetensors": "fp8-unscaled"}


def noise(family):
    return stream("noise").standard_normal((1, *LATENTS[family])).astype(np.float32)


def reference():
    return Image.fromarray(
        stream("picture").randint(0, 256, (REFERENCE_SIDE, REFERENCE_SIDE, 3)).astype(np.uint8)
    )


def source(family, work):
    """The pipeline's folder, and its parts. FLUX.1 gets a transformer whose rows GGUF's blocks divide."""
    folder = work / family
    if family == "flux":
        save_file(seeded_files.seeded_tensors(seeded_files.SINGLE_FLUX), file := work / "wide.safetensors")
        return DATA / "flux-tiny", {"transformer": file}
    if family in ("qwen-image", "qwen-image-edit"):
        return DATA / f"{family}-tiny", {}
    if not folder.exists():
        folder.mkdir()
        seeded_files.write_klein(folder) if family == "klein" else single_stream_files.write_pipeline(
            family, folder
        )
    return folder, {}


def export(family, ending, work):
    """Z-Image has a LoRA merged in."""
    import jaxq

    folder, parts = source(family, work)
    out, lora = work / f"{family}.{ending}", None
    if family == "z-image":
        save_file(single_stream_files.comfy_lora(family), lora := work / "lora.safetensors")
    format = "hf" if ending == "hf" else None
    jaxq.convert(folder, out, format=format, quantize=EXPORTS[ending], parts=parts, adapter=lora)
    return out


if __name__ == "__main__":
    for name in sys.argv[2:] or LATENTS:
        for each in EXPORTS:
            export(name, each, Path(sys.argv[1]))
