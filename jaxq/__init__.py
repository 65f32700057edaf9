"""The JAX inference stack for quantized models. The names below are public; the other modules are not."""

import pkgutil
from typing import TYPE_CHECKING, Any

from jaxq.errors import JaxqError, JaxqWarning

if TYPE_CHECKING:
    from jaxq import kernels
    from jaxq.conversion import convert
    from jaxq.image.model import ImageModel
    from jaxq.pooling.model import EmbeddingModel
    from jaxq.pooling.reranker import Reranker
    from jaxq.sources import load
    from jaxq.text.model import LanguageModel
    from jaxq.training.calibration.run import calibrate
    from jaxq.training.evaluation import evaluate
    from jaxq.training.finetuning.folding import fold
    from jaxq.training.finetuning.run import finetune

__version__ = "0.3.0"

__all__ = [
    "EmbeddingModel",
    "ImageModel",
    "JaxqError",
    "JaxqWarning",
    "LanguageModel",
    "Reranker",
    "calibrate",
    "convert",
    "evaluate",
    "finetune",
    "fold",
    "kernels",
    "load",
]

# Imported on first use, so that the kernels need none of the formats' packages, and `--help` is quick.
_LAZY_NAMES = {
    "EmbeddingModel": "jaxq.pooling.model:EmbeddingModel",
    "ImageModel": "jaxq.image.model:ImageModel",
    "LanguageModel": "jaxq.text.model:LanguageModel",
    "Reranker": "jaxq.pooling.reranker:Reranker",
    "calibrate": "jaxq.training.calibration.run:calibrate",
    "convert": "jaxq.conversion:convert",
    "evaluate": "jaxq.training.evaluation:evaluate",
    "finetune": "jaxq.training.finetuning.run:finetune",
    "fold": "jaxq.training.finetuning.folding:fold",
    "kernels": "jaxq.kernels",
    "load": "jaxq.sources:load",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module 'jaxq' has no attribute {name!r}")
    return pkgutil.resolve_name(_LAZY_NAMES[name])
