"""fp8 as ComfyUI multiplies by it: with one scale for a whole matrix, however many layers that fuses."""

import dataclasses
import functools
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.comfy.names import fused_tensors
from jaxq.formats.tensors.host_bits import as_words
from jaxq.formats.tensors.views import in_float32
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.image.export import denoiser_of
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.quantize.schemes import SCHEMES

_FP8 = jnp.float8_e4m3fn
_LARGEST = float(jnp.finfo(_FP8).max)


def with_shared_scales(checkpoint: PipelineCheckpoint, layers: Collection[str]) -> PipelineCheckpoint:
    """The checkpoint, in which those of `layers` that are the denoiser's are rounded when they are read."""
    denoiser, architecture = denoiser_of(checkpoint)
    tensors = checkpoint.tensors_of(denoiser)
    chosen = [name for name in tensors if f"{denoiser}.{name}".removesuffix(".weight") in layers]
    for names in fused_tensors(architecture.original_layers, chosen).values():
        tensors |= _rounded({name: tensors[name] for name in names})
    return checkpoint.with_tensors(denoiser, tensors)


def _values(part: StoredTensor) -> np.ndarray:
    return np.asarray(in_float32(part).read())


def _rounded(parts: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    @functools.cache
    def scale() -> np.float32:
        peaks = {name: np.abs(_values(part)).max() for name, part in parts.items()}
        for name, peak in peaks.items():
            if not np.isfinite(peak):
                raise JaxqError(f"{parts[name].file}: {name} has values that are not finite")
        return np.float32(max(peaks.values()) / _LARGEST or 1)

    def rounded(part: StoredTensor) -> StoredTensor:
        spec = SCHEMES["fp8"].describe(part.spec)
        assert spec

        def read() -> PackedWeight:
            levels = np.clip(_values(part) / scale(), -_LARGEST, _LARGEST).astype(_FP8)
            scales = np.full(spec.scales.shape, scale())
            return dataclasses.replace(spec, codes=as_words(levels.view(np.uint8)), scales=scales)

        return StoredTensor(spec, read, part.file)

    return {name: rounded(part) for name, part in parts.items()}
