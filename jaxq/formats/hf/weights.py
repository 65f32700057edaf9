"""The tensors of a Hugging Face folder, with each quantized layer as one packed weight."""

from pathlib import Path

from jaxq.fields import Fields
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.hf import mlx


def open_weights(path: Path, config: Fields) -> tuple[str, dict[str, StoredTensor]]:
    """The name of the format, and the tensors under their stored names. `config` is the `config.json`."""
    quantization = mlx.config_quantization(config)
    return "safetensors" if quantization is None else "mlx", mlx.open_tensors(path, quantization)
