"""FLUX.1's networks in single files and LoRAs: Black Forest Labs' own names, and those of diffusers."""

from functools import partial
from typing import Any

from jaxq.formats.comfy.names import (
    LayerTable,
    Rules,
    SwappedHalves,
    in_original_names,
    renamed_by_rules,
    renamed_by_table,
)
from jaxq.formats.comfy.networks import DENOISER_LORA_PREFIXES, Architecture, Shapes
from jaxq.formats.comfy.tensors import Tensors
from jaxq.formats.tensors.views import rearranged

DOUBLE, SINGLE = "transformer_blocks.#", "single_transformer_blocks.#"
_LEVELS = 4  # Of resolution, in the autoencoder.


def embedder_layers(original: str, layer: str) -> dict[str, str]:
    return {f"{original}.in_layer": f"{layer}.linear_1", f"{original}.out_layer": f"{layer}.linear_2"}


# FLUX.2 has these too.
SHARED_LAYERS: LayerTable = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "double_blocks.#.img_attn.proj": f"{DOUBLE}.attn.to_out.0",
    "double_blocks.#.txt_attn.proj": f"{DOUBLE}.attn.to_add_out",
    "double_blocks.#.img_attn.norm.query_norm": f"{DOUBLE}.attn.norm_q",
    "double_blocks.#.img_attn.norm.key_norm": f"{DOUBLE}.attn.norm_k",
    "double_blocks.#.txt_attn.norm.query_norm": f"{DOUBLE}.attn.norm_added_q",
    "double_blocks.#.txt_attn.norm.key_norm": f"{DOUBLE}.attn.norm_added_k",
    "single_blocks.#.norm.query_norm": f"{SINGLE}.attn.norm_q",
    "single_blocks.#.norm.key_norm": f"{SINGLE}.attn.norm_k",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": SwappedHalves("norm_out.linear"),  # The original has the shift first.
    "double_blocks.#.img_attn.qkv": {f"{DOUBLE}.attn.to_{part}": 1 for part in "qkv"},
    "double_blocks.#.txt_attn.qkv": {f"{DOUBLE}.attn.add_{part}_proj": 1 for part in "qkv"},
}
_LAYERS: LayerTable = {
    **SHARED_LAYERS,
    **embedder_layers("time_in", "time_text_embed.timestep_embedder"),
    **embedder_layers("vector_in", "time_text_embed.text_embedder"),
    **embedder_layers("guidance_in", "time_text_embed.guidance_embedder"),
    "double_blocks.#.img_mod.lin": f"{DOUBLE}.norm1.linear",
    "double_blocks.#.txt_mod.lin": f"{DOUBLE}.norm1_context.linear",
    "double_blocks.#.img_mlp.0": f"{DOUBLE}.ff.net.0.proj",
    "double_blocks.#.img_mlp.2": f"{DOUBLE}.ff.net.2",
    "double_blocks.#.txt_mlp.0": f"{DOUBLE}.ff_context.net.0.proj",
    "double_blocks.#.txt_mlp.2": f"{DOUBLE}.ff_context.net.2",
    "single_blocks.#.linear2": f"{SINGLE}.proj_out",
    "single_blocks.#.modulation.lin": f"{SINGLE}.norm.linear",
    "single_blocks.#.linear1": {f"{SINGLE}.attn.to_{part}": 1 for part in "qkv"} | {f"{SINGLE}.proj_mlp": 4},
}
_AUTOENCODER: Rules = (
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


def _from_original_autoencoder(tensors: Tensors) -> Tensors:
    """The original's attention is made of 1 x 1 convolutions, and diffusers' of linear layers."""
    result = renamed_by_rules(_AUTOENCODER, tensors)
    for name, tensor in result.items():
        if ".attentions." in name and tensor.spec.shape[2:] == (1, 1):
            result[name] = rearranged(tensor, lambda kernel: kernel[:, :, 0, 0])
    return result


def joint_sizes(shapes: Shapes, image_input: str, text_input: str) -> dict[str, Any]:
    head_dim = shapes.size("transformer_blocks.0.attn.norm_q")
    return {
        "in_channels": shapes.size(image_input, 1),
        "joint_attention_dim": shapes.size(text_input, 1),
        "attention_head_dim": head_dim,
        "num_attention_heads": shapes.size(image_input) // head_dim,
        "num_layers": shapes.count("transformer_blocks"),
        "guidance_embeds": any(".guidance_embedder." in name for name in shapes.tensors),
    }


def block_sizes(shapes: Shapes) -> dict[str, Any]:
    single_layers = shapes.count("single_transformer_blocks")
    return joint_sizes(shapes, "x_embedder", "context_embedder") | {"num_single_layers": single_layers}


def _transformer_sizes(shapes: Shapes) -> dict[str, Any]:
    pooled = shapes.size("time_text_embed.text_embedder.linear_1", 1)
    return block_sizes(shapes) | {"pooled_projection_dim": pooled}


TRANSFORMER = Architecture(
    title="FLUX.1's transformer",
    markers=("transformer_blocks.0.norm1_context.linear.weight",),
    translations={"double_blocks.0.img_mod.lin.weight": partial(renamed_by_table, _LAYERS)},
    for_comfy=lambda tensors, config: in_original_names(_LAYERS, tensors, gains="scale"),
    gguf_name="flux",
    sizes=_transformer_sizes,
    lora_prefixes=DENOISER_LORA_PREFIXES,
    original_layers=_LAYERS,
)
AUTOENCODER = Architecture(
    title="FLUX.1's autoencoder",
    markers=("decoder.mid_block.attentions.0.to_q.weight",),
    translations={"decoder.mid.attn_1.q.weight": _from_original_autoencoder},
)
