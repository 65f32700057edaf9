"""Which networks a single file holds, and the sizes that their tensors show."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.comfy.names import in_usual_names
from jaxq.formats.comfy.tensors import Tensors, open_single_file

# An all-in-one checkpoint has each network under a prefix.
_PREFIX = re.compile(r"(model\.)?diffusion_model\.|vae\.|text_encoders\.\w+\.(transformer\.)?|")
# ComfyUI's own additions, which no network reads.
_EXTRAS = ("logit_scale", "spiece_model")
# An empty tensor, by which ComfyUI knows that the input pictures are modulated at time 0.
ZERO_TIME_MARKER = "__index_timestep_zero__"


@dataclass(frozen=True)
class Shapes:
    tensors: Tensors

    def size(self, layer: str, axis: int = 0) -> int:
        tensor = self.tensors.get(f"{layer}.weight")
        if tensor is None or len(tensor.spec.shape) <= axis or not tensor.spec.shape[axis]:
            file = next(iter(self.tensors.values())).file
            raise JaxqError(f"{file}: tensor {brief(f'{layer}.weight')} is missing, or has too few axes")
        return tensor.spec.shape[axis]

    def count(self, blocks: str) -> int:
        inside = (name.removeprefix(f"{blocks}.") for name in self.tensors if name.startswith(f"{blocks}."))
        return len({name.partition(".")[0] for name in inside})


def _joint_sizes(shapes: Shapes, image_input: str, text_input: str) -> dict[str, Any]:
    head_dim = shapes.size("transformer_blocks.0.attn.norm_q")
    return {
        "in_channels": shapes.size(image_input, 1),
        "joint_attention_dim": shapes.size(text_input, 1),
        "attention_head_dim": head_dim,
        "num_attention_heads": shapes.size(image_input) // head_dim,
        "num_layers": shapes.count("transformer_blocks"),
        "guidance_embeds": any(".guidance_embedder." in name for name in shapes.tensors),
    }


def _flux2_sizes(shapes: Shapes) -> dict[str, Any]:
    single_layers = shapes.count("single_transformer_blocks")
    return _joint_sizes(shapes, "x_embedder", "context_embedder") | {"num_single_layers": single_layers}


def _flux_sizes(shapes: Shapes) -> dict[str, Any]:
    pooled = shapes.size("time_text_embed.text_embedder.linear_1", 1)
    return _flux2_sizes(shapes) | {"pooled_projection_dim": pooled}


def _qwen_image_sizes(shapes: Shapes) -> dict[str, Any]:
    marked = {"zero_cond_t": True} if ZERO_TIME_MARKER in shapes.tensors else {}
    return _joint_sizes(shapes, "img_in", "txt_in") | marked


def _t5_sizes(shapes: Shapes) -> dict[str, Any]:
    attention = "encoder.block.0.layer.0.SelfAttention"
    heads = shapes.size(f"{attention}.relative_attention_bias", 1)
    return {
        "d_model": shapes.size(f"{attention}.q", 1),
        "d_kv": shapes.size(f"{attention}.q") // heads,
        "d_ff": shapes.size("encoder.block.0.layer.1.DenseReluDense.wi_0"),
        "num_heads": heads,
        "num_layers": shapes.count("encoder.block"),
        "vocab_size": shapes.size("shared" if "shared.weight" in shapes.tensors else "encoder.embed_tokens"),
    }


@dataclass(frozen=True)
class Architecture:
    """Its tensors, in diffusers' and transformers' names, include one that ends with `marker`.

    `sizes` gives keys of its `config.json`. Where it gives none, the pipeline fixes them.
    """

    title: str
    marker: str
    sizes: Callable[[Shapes], dict[str, Any]] = lambda shapes: {}


# The first that matches decides.
ARCHITECTURES = {
    "flux": Architecture(
        "FLUX.1's transformer", "transformer_blocks.0.norm1_context.linear.weight", _flux_sizes
    ),
    "flux2": Architecture("FLUX.2's transformer", "double_stream_modulation_img.linear.weight", _flux2_sizes),
    "qwen-image": Architecture(
        "Qwen-Image's transformer", "transformer_blocks.0.img_mod.1.weight", _qwen_image_sizes
    ),
    "flux2-vae": Architecture("FLUX.2's autoencoder", "bn.running_mean"),
    "flux-vae": Architecture("FLUX.1's autoencoder", "decoder.mid_block.attentions.0.to_q.weight"),
    "qwen-vae": Architecture("Qwen-Image's autoencoder", "decoder.mid_block.attentions.0.to_qkv.weight"),
    "t5": Architecture("a T5 encoder", "encoder.block.0.layer.0.SelfAttention.q.weight", _t5_sizes),
    "clip": Architecture("a CLIP text encoder", "embeddings.token_embedding.weight"),
    "qwen3": Architecture("a Qwen3 encoder", "layers.0.self_attn.q_norm.weight"),
    "qwen2-vl": Architecture("a Qwen2.5-VL encoder", "layers.0.self_attn.q_proj.bias"),
    "qwen2-vl-vision": Architecture("Qwen2.5-VL's vision tower", "visual.merger.ln_q.weight"),
}


def open_networks(path: Path) -> tuple[str, dict[str, Tensors]]:
    """The file's format, and the tensors of each network that jaxq knows in it, by architecture."""
    format, tensors = open_single_file(path)
    groups: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        prefix = _PREFIX.match(name)[0]  # type: ignore[index]
        if name.removeprefix(prefix) not in _EXTRAS:
            groups[prefix][name.removeprefix(prefix)] = tensor
    networks, unknown = {}, list[str]()
    for group in map(in_usual_names, groups.values()):
        if architecture := _architecture_of(group):
            networks[architecture] = group
        else:
            unknown += group
    if networks and unknown:
        raise JaxqError(f"{path}: unused tensor {brief(unknown[0])}: it is of no network that jaxq knows")
    return format, networks


def _architecture_of(tensors: Tensors) -> str | None:
    for key, architecture in ARCHITECTURES.items():
        if any(name == architecture.marker or name.endswith(f".{architecture.marker}") for name in tensors):
            return key
    return None
