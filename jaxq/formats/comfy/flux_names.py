"""Black Forest Labs' own names for the layers of FLUX.1 and FLUX.2, and those that diffusers gives them.

The originals fuse several layers by rows. `#` stands for a block's number.
"""

import itertools
import re
from collections.abc import Mapping

# For each original layer, diffusers' layers in the order of its rows, and each one's share of them.
Table = Mapping[str, Mapping[str, int]]

_DOUBLE, _SINGLE = "transformer_blocks.#", "single_transformer_blocks.#"
# The original has the shift first, and diffusers the scale.
_SWAPPED = "norm_out.linear"


def _table(renamed: Mapping[str, str], fused: Table) -> Table:
    both = {original: {layer: 1} for original, layer in renamed.items()} | dict(fused)
    return {flattened(original): layers for original, layers in both.items()}


def _embedder(original: str, layer: str) -> dict[str, str]:
    return {f"{original}.in_layer": f"{layer}.linear_1", f"{original}.out_layer": f"{layer}.linear_2"}


def flattened(name: str) -> str:
    """A name as kohya's scripts write it, with underscores for dots."""
    return name.replace(".", "_")


_SHARED = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "double_blocks.#.img_attn.proj": f"{_DOUBLE}.attn.to_out.0",
    "double_blocks.#.txt_attn.proj": f"{_DOUBLE}.attn.to_add_out",
    "double_blocks.#.img_attn.norm.query_norm": f"{_DOUBLE}.attn.norm_q",
    "double_blocks.#.img_attn.norm.key_norm": f"{_DOUBLE}.attn.norm_k",
    "double_blocks.#.txt_attn.norm.query_norm": f"{_DOUBLE}.attn.norm_added_q",
    "double_blocks.#.txt_attn.norm.key_norm": f"{_DOUBLE}.attn.norm_added_k",
    "single_blocks.#.norm.query_norm": f"{_SINGLE}.attn.norm_q",
    "single_blocks.#.norm.key_norm": f"{_SINGLE}.attn.norm_k",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": _SWAPPED,
}
_QKV = {
    "double_blocks.#.img_attn.qkv": {f"{_DOUBLE}.attn.to_{part}": 1 for part in "qkv"},
    "double_blocks.#.txt_attn.qkv": {f"{_DOUBLE}.attn.add_{part}_proj": 1 for part in "qkv"},
}
_LINEAR1 = {f"{_SINGLE}.attn.to_{part}": 1 for part in "qkv"} | {f"{_SINGLE}.proj_mlp": 4}

FLUX1 = _table(
    {
        **_SHARED,
        **_embedder("time_in", "time_text_embed.timestep_embedder"),
        **_embedder("vector_in", "time_text_embed.text_embedder"),
        **_embedder("guidance_in", "time_text_embed.guidance_embedder"),
        "double_blocks.#.img_mod.lin": f"{_DOUBLE}.norm1.linear",
        "double_blocks.#.txt_mod.lin": f"{_DOUBLE}.norm1_context.linear",
        "double_blocks.#.img_mlp.0": f"{_DOUBLE}.ff.net.0.proj",
        "double_blocks.#.img_mlp.2": f"{_DOUBLE}.ff.net.2",
        "double_blocks.#.txt_mlp.0": f"{_DOUBLE}.ff_context.net.0.proj",
        "double_blocks.#.txt_mlp.2": f"{_DOUBLE}.ff_context.net.2",
        "single_blocks.#.linear2": f"{_SINGLE}.proj_out",
        "single_blocks.#.modulation.lin": f"{_SINGLE}.norm.linear",
    },
    _QKV | {"single_blocks.#.linear1": _LINEAR1},
)

FLUX2 = _table(
    {
        **_SHARED,
        **_embedder("time_in", "time_guidance_embed.timestep_embedder"),
        **_embedder("guidance_in", "time_guidance_embed.guidance_embedder"),
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
        "double_blocks.#.img_mlp.0": f"{_DOUBLE}.ff.linear_in",
        "double_blocks.#.img_mlp.2": f"{_DOUBLE}.ff.linear_out",
        "double_blocks.#.txt_mlp.0": f"{_DOUBLE}.ff_context.linear_in",
        "double_blocks.#.txt_mlp.2": f"{_DOUBLE}.ff_context.linear_out",
        "single_blocks.#.linear1": f"{_SINGLE}.attn.to_qkv_mlp_proj",
        "single_blocks.#.linear2": f"{_SINGLE}.attn.to_out",
    },
    _QKV,
)

TABLES = {"flux": FLUX1, "flux2": FLUX2}


def split_layer(original: str, rows: int, table: Table) -> dict[str, list[range]]:
    """The layers in an original one, each with its runs of the `rows`. Empty for a name that is unknown."""
    name = flattened(original)
    block = re.search(r"(?<=_blocks_)[0-9]+", name)
    number = block[0] if block else "#"
    layers = table.get(name.replace(number, "#", 1), {})
    if _SWAPPED in layers:
        return {_SWAPPED: [range(rows // 2, rows), range(rows // 2)]}
    ends = [rows * end // sum(layers.values()) for end in itertools.accumulate(layers.values())]
    spans = itertools.starmap(range, itertools.pairwise([0, *ends]))
    return {layer.replace("#", number): [span] for layer, span in zip(layers, spans, strict=True)}
