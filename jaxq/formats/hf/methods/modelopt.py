"""NVIDIA ModelOpt's NVFP4 and FP8. Its `weight_scale_2` multiplies."""

import numpy as np

from jaxq.fields import Fields
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.hf.methods.fp4 import put_microscaled
from jaxq.formats.hf.methods.fp8 import plain_block, put_fp8, scaled_layers


def pack_layers(tensors: dict[str, StoredTensor], settings: Fields) -> None:
    settings.text("quant_algo")
    settings.require("quant_algo", "NVFP4", "FP8")
    for layer in scaled_layers(tensors):
        if settings.text("quant_algo") == "FP8":
            put_fp8(layer, "_scale", plain_block(layer, "_scale"))
        else:
            codes = layer.take_matrix("", [np.uint8], stacked=False)
            put_microscaled(layer, "nvfp4", codes, codes.spec.shape[:-1], "_scale", "_scale_2")
