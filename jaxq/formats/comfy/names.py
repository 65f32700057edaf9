"""A network's tensors, from the names of its first publisher or of llama.cpp to diffusers' and transformers'.

A name that is not known stays as it is, so that the check against the model reports it.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.comfy import flux_names
from jaxq.formats.comfy.tensors import Tensors
from jaxq.formats.gguf.names import translate
from jaxq.formats.views import joined_rows, rearranged, row_spans, unpacked
from jaxq.models.language.families.llama import GGUF_NAMES

# Regular expressions and their replacements, which apply in turn.
Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

_LEVELS = 4  # Of resolution, in every autoencoder here.

_T5_GGUF: Rules = (
    (r"^token_embd\.", "shared."),
    (r"^enc\.output_norm\.", "encoder.final_layer_norm."),
    (r"^enc\.blk\.", "encoder.block."),
    (r"\.attn_([qkvo])\.", r".layer.0.SelfAttention.\1."),
    (r"\.attn_rel_b\.", ".layer.0.SelfAttention.relative_attention_bias."),
    (r"\.attn_norm\.", ".layer.0.layer_norm."),
    (r"\.ffn_gate\.", ".layer.1.DenseReluDense.wi_0."),
    (r"\.ffn_up\.", ".layer.1.DenseReluDense.wi_1."),
    (r"\.ffn_down\.", ".layer.1.DenseReluDense.wo."),
    (r"\.ffn_norm\.", ".layer.1.layer_norm."),
)

_VISION_GGUF: Rules = (
    (r"^mm\.", "visual.merger.mlp."),
    (r"^v\.post_ln\.", "visual.merger.ln_q."),
    (r"^v\.patch_embd\.", "visual.patch_embed.proj."),
    (r"^v\.blk\.", "visual.blocks."),
    (r"\.ln([12])\.", r".norm\1."),
    (r"\.attn_out\.", ".attn.proj."),
    (r"\.attn_(q|k|v|qkv)\.", r".attn.\1."),
    (r"\.ffn_(gate|up|down)\.", r".mlp.\1_proj."),
)

_FLUX_AUTOENCODER: Rules = (
    (r"^(?:encoder|decoder)\.((?:post_)?quant_conv)\.", r"\1."),
    (r"\.up\.([0-9])\.", lambda level: f".up_blocks.{_LEVELS - 1 - int(level[1])}."),
    (r"\.down\.", ".down_blocks."),
    (r"\.block\.", ".resnets."),
    (r"\.(up|down)sample\.", r".\1samplers.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.mid\.block_([12])\.", lambda block: f".mid_block.resnets.{int(block[1]) - 1}."),
    (r"\.attn_1\.norm\.", ".attn_1.group_norm."),
    (r"\.attn_1\.([qkv])\.", r".attn_1.to_\1."),
    (r"\.attn_1\.proj_out\.", ".attn_1.to_out.0."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    (r"\.norm_out\.", ".conv_norm_out."),
)

_QWEN_AUTOENCODER: Rules = (
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"^(encoder|decoder)\.conv1\.", r"\1.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.downsamples\.", ".down_blocks."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
)


def _renamed(rules: Rules, tensors: Tensors) -> Tensors:
    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}


def _flux_transformer(table: flux_names.Table, tensors: Tensors) -> Tensors:
    result = {}
    for name, tensor in tensors.items():
        original, _, part = name.rpartition(".")
        shape = tensor.spec.shape
        layers = flux_names.split_layer(original, shape[0], table) if shape else {}
        for layer, spans in layers.items():
            result[f"{layer}.{'weight' if part == 'scale' else part}"] = row_spans(tensor, spans)
        if not layers:
            result[name] = tensor
    return result


def _flux_autoencoder(tensors: Tensors) -> Tensors:
    """The original's attention is made of 1 x 1 convolutions, and diffusers' of linear layers."""
    result = _renamed(_FLUX_AUTOENCODER, tensors)
    for name, tensor in result.items():
        if ".attentions." in name and tensor.spec.shape[2:] == (1, 1):
            result[name] = rearranged(tensor, lambda kernel: kernel[:, :, 0, 0])
    return result


def _qwen_autoencoder(tensors: Tensors) -> Tensors:
    """The original decoder is one list, in which each level but the last ends with its upsampler."""
    layer = r"\.upsamples\.([0-9]{1,4})\."
    count = len({found[1] for name in tensors if (found := re.search(layer, name))})
    per_level = max((count + 1) // _LEVELS, 1)

    def by_level(found: re.Match[str]) -> str:
        level, index = divmod(int(found[1]), per_level)
        member = "upsamplers.0" if index == per_level - 1 else f"resnets.{index}"
        return f".up_blocks.{level}.{member}."

    return _renamed((*_QWEN_AUTOENCODER, (layer, by_level)), tensors)


def _decoder_gguf(tensors: Tensors) -> Tensors:
    names = {theirs: ours for ours, theirs in GGUF_NAMES.items()}
    return {translate(name, names) or name: tensor for name, tensor in tensors.items()}


def _vision_gguf(tensors: Tensors) -> Tensors:
    """llama.cpp parts q, k and v, and the two frames of the patch embedding."""
    result = _renamed(_VISION_GGUF, tensors)

    def take(names: list[str]) -> list[StoredTensor]:
        first = result[names[0]]
        for name in names:
            if name not in result or result[name].spec != first.spec:
                raise JaxqError(f"{first.file}: tensor {brief(name)} is missing, or unlike {brief(names[0])}")
        return [result.pop(name) for name in names]

    for name in [name for name in result if ".attn.q." in name]:
        parts = take([name.replace(".q.", f".{part}.") for part in "qkv"])
        result[name.replace(".q.", ".qkv.")] = joined_rows(parts)
    if (name := "visual.patch_embed.proj.weight") in result:
        frames = list(map(unpacked, take([name, f"{name}.1"])))
        shape = frames[0].spec.shape
        spec = jax.ShapeDtypeStruct((*shape[:2], 2, *shape[2:]), frames[0].spec.dtype)  # type: ignore[union-attr]
        result[name] = StoredTensor(
            spec, lambda: np.stack([np.asarray(frame.read()) for frame in frames], axis=2), frames[0].file
        )
    return result


# A tensor that only one way of naming has, and the translation from that way.
_TRANSLATIONS: dict[str, Callable[[Tensors], Tensors]] = {
    "double_stream_modulation_img.lin.weight": partial(_flux_transformer, flux_names.FLUX2),
    "double_blocks.0.img_mod.lin.weight": partial(_flux_transformer, flux_names.FLUX1),
    "decoder.mid.attn_1.q.weight": _flux_autoencoder,
    "decoder.middle.1.to_qkv.weight": _qwen_autoencoder,
    "enc.blk.0.attn_q.weight": partial(_renamed, _T5_GGUF),
    "blk.0.attn_q.weight": _decoder_gguf,
    "v.blk.0.ffn_gate.weight": _vision_gguf,
}


def in_usual_names(tensors: Tensors) -> Tensors:
    return next((rename(tensors) for marker, rename in _TRANSLATIONS.items() if marker in tensors), tensors)
