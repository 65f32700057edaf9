"""A family's tensors as transformers and mlx-lm store them."""

import re
from collections.abc import Mapping
from operator import methodcaller

import numpy as np

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.checkpoint import Checkpoint, StoredTensor
from jaxq.formats.tensors.model_form import (
    Tensors,
    Written,
    converted,
    decoder_shapes,
    in_model_form,
    stacked_shape,
)
from jaxq.formats.tensors.views import in_float32, joined_rows, rearranged, transposed
from jaxq.formats.vision.checkpoint import TowerCheckpoint
from jaxq.formats.vision.folder import folder_tensors
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.kernels.weights.rows import take_rows
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.families import FAMILIES
from jaxq.models.language.family import HuggingFaceForm

# transformers keeps a stack of experts as a bare parameter, with no `.weight` after it.
_BARE_STACK = re.compile(r"(.*\.experts\.\w+_proj)(_bias)?")


def model_tensors(stored: Mapping[str, StoredTensor], config: DecoderConfig) -> Tensors:
    form, tensors = FAMILIES[config.model_type].hf, Tensors()
    for stored_name, tensor in stored.items():
        name = model_name(stored_name, form)
        if stack := _BARE_STACK.fullmatch(name):
            name = f"{stack[1]}.bias" if stack[2] else f"{stack[1]}.weight"
            if len(tensor.spec.shape) == 3 and _is_transposed(name, tensor, form, config):
                tensor = transposed(tensor)
        # Old exports hold RoPE's frequencies, which transformers too recomputes from the config.
        if not name.endswith("rotary_emb.inv_freq") and tensors.setdefault(name, tensor) is not tensor:
            raise JaxqError(f"{tensor.file}: tensor {brief(name)} is stored twice, under two names")
    conversions = form.conversions({name: tuple(tensor.spec.shape) for name, tensor in tensors.items()})
    tensors = in_model_form(tensors, config, form.interleaved_experts)
    for name in tensors.keys() - decoder_shapes(config).keys():
        if _is_placeholder_bias(name, tensors):
            del tensors[name]
    return {name: converted(name, tensor, conversions, config, "read") for name, tensor in tensors.items()}


def _is_transposed(name: str, stack: StoredTensor, form: HuggingFaceForm, config: DecoderConfig) -> bool:
    if not form.may_transpose_experts:
        return form.interleaved_experts
    axis_of_states = 1 if ".down_proj." in name else 2
    return stack.spec.shape[axis_of_states] != config.hidden_size


def mlx_tensors(checkpoint: Checkpoint, tower: TowerCheckpoint | None = None) -> dict[str, Written]:
    """The tensors under mlx-lm's names. Apart from those of experts, these are transformers' too."""
    form, written = FAMILIES[checkpoint.config.model_type].hf, {}
    # mlx-lm looks a layer's quantization up by its own name for it, which has this prefix.
    tensors = [*checkpoint.tensors.values(), *(tower.tensors.values() if tower else ())]
    is_quantized = any(isinstance(tensor.spec, PackedWeight) for tensor in tensors)
    prefix = "language_model." if (form.multimodal_type or tower) and is_quantized else ""
    trunk = {}
    if tower:
        multimodal = tower.family.decoders[checkpoint.config.model_type]
        trunk = {"model.": multimodal.mlx_decoder_prefix if is_quantized else multimodal.decoder_prefix}
    for name, tensor in checkpoint.tensors.items():
        shape = stacked_shape(name, tensor, checkpoint.config)
        if name.endswith("conv1d.weight"):
            shape = (shape[0], 1, shape[1])
        stored_name = _replaced(name, form.mlx_names)
        in_trunk = trunk and name.startswith("model.")
        written[_replaced(stored_name, trunk) if in_trunk else prefix + stored_name] = Written(
            name, tensor, shape
        )
    return written | (folder_tensors(tower, for_mlx=is_quantized) if tower else {})


def transformers_tensors(checkpoint: Checkpoint, tower: TowerCheckpoint | None) -> dict[str, Written]:
    """The tensors under transformers' names. Experts that it reads one by one are still a stack here."""
    config, written = checkpoint.config, {}
    form = FAMILIES[config.model_type].hf
    prefix = tower.family.decoders[config.model_type].decoder_prefix if tower else "model."
    for name, tensor in checkpoint.tensors.items():
        shape = stacked_shape(name, tensor, config)
        if name.endswith("conv1d.weight"):
            shape = (shape[0], 1, shape[1])
        written[re.sub(r"^model\.", prefix, name)] = Written(name, tensor, shape)
    packed = [name for name, entry in written.items() if isinstance(entry.tensor.spec, PackedWeight)]
    # Beside packed layers, transformers takes experts that are stored one by one to be packed too.
    if form.fused_experts or (packed and not any(".experts." in name for name in packed)):
        written = _with_fused_experts(written, form)
    for ours, theirs in form.transformers_names.items():
        written = {name.replace(ours, theirs): entry for name, entry in written.items()}
    return written | (folder_tensors(tower, for_mlx=False) if tower else {})


def _with_fused_experts(written: Mapping[str, Written], form: HuggingFaceForm) -> dict[str, Written]:
    fused = {}
    for name, entry in written.items():
        if ".experts." not in name:
            fused[name] = entry
        elif ".up_proj." not in name:
            if ".gate_proj." in name:
                entry = _gate_and_up(entry, written[name.replace(".gate_proj.", ".up_proj.")], form)
            is_dense = len(entry.shape) == 3 and not isinstance(entry.tensor.spec, PackedWeight)
            # Where only its shape tells that a stack is transposed, a square one is taken as it is.
            is_told = form.may_transpose_experts and entry.shape[-1] != entry.shape[-2]
            if is_dense and (form.interleaved_experts or is_told):
                stack = transposed(rearranged(entry.tensor, methodcaller("reshape", entry.shape)))
                entry = Written(entry.name, stack, tuple(stack.spec.shape))
            bare = name.replace(".gate_proj.", ".gate_up_proj.").removesuffix(".weight")
            fused[bare.replace(".bias", "_bias")] = entry
    return fused


def _gate_and_up(gate: Written, up: Written, form: HuggingFaceForm) -> Written:
    experts, inner, *rest = gate.shape
    parts = [gate.tensor, up.tensor]
    if gate.tensor.spec != up.tensor.spec:
        parts = list(map(in_float32, parts))
    both, rows = joined_rows(parts), np.arange(2 * experts * inner).reshape(2, experts, inner)
    order = np.moveaxis(rows, 0, 2 if form.interleaved_experts else 1).ravel()
    tensor = StoredTensor(both.spec, lambda: take_rows(both.read(), order), both.file)
    return Written(gate.name, tensor, (experts, 2 * inner, *rest))


def _is_placeholder_bias(name: str, tensors: Tensors) -> bool:
    """AutoGPTQ wrote a bias of zeros for every layer that it quantized."""
    weight = tensors.get(name.removesuffix(".bias") + ".weight")
    return (
        weight is not None
        and isinstance(weight.spec, PackedWeight)
        and not np.any(np.asarray(tensors[name].read()))
    )


def model_name(name: str, form: HuggingFaceForm) -> str:
    # A multimodal model has its decoder under `language_model`, before `model` or after it.
    # mlx-vlm's SmolVLM has `language_model` in its place.
    name = re.sub(r"^language_model\.(?=layers\.|embed_tokens\.|norm\.)", "model.", name)
    name = name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)
    from_mlx = {theirs: ours for ours, theirs in form.mlx_names.items()}
    return _replaced(_replaced(name, from_mlx), form.other_names)


def _replaced(name: str, parts: Mapping[str, str]) -> str:
    """`name`, with the first of these parts that it has replaced."""
    return next((name.replace(old, new) for old, new in parts.items() if old in name), name)
