"""A Python that has only jax, flax and numpy's usual company, as a GPU machine without a network does."""

import os
from pathlib import Path

# jax and flax bring numpy, scipy, ml_dtypes, optax, orbax and rich.
ABSENT = [
    *("fastapi", "starlette", "uvicorn", "pydantic", "llguidance", "python_multipart"),
    *("gguf", "blake3", "safetensors", "huggingface_hub", "sentencepiece", "torch", "pytest", "tests"),
]


def environment(folder, more_code="", also_absent=()):
    """Variables under which every Python, children too, lacks those packages and first runs `more_code`."""
    blocked = [*ABSENT, *also_absent]
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({blocked}))\n{more_code}"
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])])}
