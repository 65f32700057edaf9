"""FLUX.1 dev and schnell, and how their files are read."""

from pathlib import Path

from jaxq.image.checkpoint import ATTENTION_SCALES, PipelineCheckpoint
from jaxq.image.export import diffusers as export
from jaxq.image.families import ImageFamily, Parts, encoders
from jaxq.image.families.flux import clip_tokenizer, names
from jaxq.image.families.flux.pipeline import FluxPipeline
from jaxq.image.loading import diffusers
from jaxq.image.loading.components import SCHEDULER, NetworkFiles, Tensors, TokenizerFiles, renamed
from jaxq.runtime.random_weights import named_config

_SCHNELL_SCHEDULE = {"shift": 1.0, "use_dynamic_shifting": False}
_T5_POSITIONS = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"


def _after_parts(before: PipelineCheckpoint, after: PipelineCheckpoint, parts: Parts) -> PipelineCheckpoint:
    """Drops the attention scales of a replaced transformer, and switches the schedule if it must.

    Only dev embeds its guidance, which tells it from schnell.
    """
    if "transformer" not in parts:
        return after
    after = after.without_settings(ATTENTION_SCALES)
    is_dev = bool(after.settings["transformer"].get("guidance_embeds"))
    replaced = before.settings.get("transformer")
    is_shifted = after.settings["scheduler"].get("use_dynamic_shifting")
    was_dev = replaced.get("guidance_embeds") if replaced else is_shifted
    if "scheduler" in parts or is_dev == bool(was_dev):
        return after
    schedule = named_config(FAMILY.config)["settings"]["scheduler"] if is_dev else _SCHNELL_SCHEDULE
    return after.with_settings("scheduler", schedule)


def _repository_for(file: Path, tensors: Tensors) -> str:
    is_schnell = "x_embedder.weight" in tensors and not any(".guidance_embedder." in name for name in tensors)
    return f"black-forest-labs/FLUX.1-{'schnell' if is_schnell else 'dev'}"


def _clip_tensors(tensors: Tensors) -> Tensors:
    return {name.removeprefix("text_model."): tensor for name, tensor in tensors.items()}


def t5_tensors(tensors: Tensors) -> Tensors:
    """Renames them for `T5Encoder`. A checkpoint may hold the decoder, and the embedding twice."""
    new_names = {"encoder.embed_tokens.weight": "shared.weight", _T5_POSITIONS: "relative_attention_bias"}
    return {
        new_names.get(name, name): tensor
        for name, tensor in tensors.items()
        if not name.startswith(("decoder.", "lm_head."))
    }


def _for_diffusers(checkpoint: PipelineCheckpoint) -> export.DiffusersLayout:
    clip = renamed(checkpoint.tensors_of("text_encoder"), lambda name: f"text_model.{name}")
    t5 = checkpoint.tensors_of("text_encoder_2")
    t5[_T5_POSITIONS] = t5.pop("relative_attention_bias")
    subfolders = {
        "text_encoder": export.encoder("CLIPTextModel", export.config_of(checkpoint, "text_encoder"), clip),
        "text_encoder_2": export.encoder(
            "T5EncoderModel", export.config_of(checkpoint, "text_encoder_2"), t5
        ),
        "transformer": export.network(checkpoint, "transformer", "FluxTransformer2DModel"),
        "vae": export.network(checkpoint, "vae", "AutoencoderKL"),
        "tokenizer": export.tokenizer(checkpoint, "tokenizer", "CLIPTokenizerFast", model_max_length=77),
        "tokenizer_2": export.tokenizer(checkpoint, "tokenizer_2", "T5TokenizerFast", model_max_length=512),
        "scheduler": export.scheduler(checkpoint),
    }
    return export.DiffusersLayout("FluxPipeline", subfolders)


FAMILY = ImageFamily(
    title="FLUX.1",
    pipeline=FluxPipeline,
    config="flux1-dev",
    recognises=lambda folder: diffusers.pipeline_class(folder) == "FluxPipeline",
    components={
        # FLUX.1 reads CLIP's pooled state before its projection.
        "text_encoder": NetworkFiles(encoders.CLIP, _clip_tensors, unused="position_ids$|^text_projection"),
        "text_encoder_2": NetworkFiles(encoders.T5, t5_tensors),
        "transformer": NetworkFiles(names.TRANSFORMER),
        "vae": NetworkFiles(names.AUTOENCODER),
        "tokenizer": TokenizerFiles(clip_tokenizer.from_vocab_and_merges),
        "tokenizer_2": TokenizerFiles(),
        "scheduler": SCHEDULER,
    },
    after_parts=_after_parts,
    for_diffusers=_for_diffusers,
    lora_pattern="(single_transformer|single|double)_blocks_",
    repository_for=_repository_for,
)
