"""Refusing what is not a model that jaxq runs, from its settings alone, so before its weights are fetched."""

from collections.abc import Collection
from pathlib import Path

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.embeddings import readers as embeddings
from jaxq.formats.embeddings.gguf import find_gguf_encoder
from jaxq.formats.files import read_fields
from jaxq.formats.gguf.config import find_family
from jaxq.formats.hf.config import decoder_config
from jaxq.formats.hf.weights import method_settings

_ADAPTER_CONFIG = "adapter_config.json"
# What the denoisers and the text encoders of image pipelines call themselves, in GGUF and in config.json.
_IMAGE_PARTS = ("flux", "flux2", "qwen_image", "t5", "t5encoder", "clip", "clip_text_model")


class ImagePartError(JaxqError):
    """A file that is no model, but may be a part of an image pipeline."""


class AdapterError(JaxqError):
    """An adapter that was given as a model. `base` is the model that its files name."""

    base: str | None = None


def require_runnable_folder(folder: Path, weights: Collection[str], source: object) -> None:
    """`weights` names the safetensors files, which need not be there yet."""
    refuse_adapter_folder(folder, weights, source)
    config = read_fields(folder / "config.json", optional=True)
    if "model_type" not in config:
        return
    config = Fields(config.values, str(source))
    _refuse_image_part(config.text("model_type"), source)
    method_settings(folder, config)
    try:
        decoder_config(config)
    except JaxqError:
        if not embeddings.holds_embedding_model(folder):
            raise
        embeddings.network_config(config)
    embeddings.scoring_layers(folder, config)


def require_runnable_gguf(metadata: Fields, source: object) -> None:
    refuse_adapter_gguf(metadata, source)
    metadata = Fields(metadata.values, str(source))
    # stable-diffusion.cpp writes no keys at all.
    _refuse_image_part(metadata.text("general.architecture", None), source)
    if not find_gguf_encoder(metadata):
        find_family(metadata)


def refuse_adapter_folder(folder: Path, weights: Collection[str], source: object) -> None:
    """A merged model may have its adapter's files left beside its own, and an adapter its base's config."""
    has_config = (folder / "config.json").exists()
    if (folder / _ADAPTER_CONFIG).exists():
        if not has_config or all("adapter" in name for name in weights):
            settings = read_fields(folder / _ADAPTER_CONFIG).values
            # PEFT's key for the base, and mlx-lm's.
            raise _is_adapter(source, settings.get("base_model_name_or_path") or settings.get("model"))
    elif weights and not has_config and all(Path(name).stem == "pytorch_lora_weights" for name in weights):
        raise _is_adapter(source, None)


def refuse_adapter_gguf(metadata: Fields, source: object) -> None:
    if metadata.values.get("general.type") == "adapter":
        raise _is_adapter(source, metadata.values.get("general.base_model.0.repo_url"))


def _is_adapter(source: object, base: object) -> JaxqError:
    model = f"its base, {brief(base)}," if base else "its base"
    error = AdapterError(
        f"{source} is an adapter, not a whole model: give {model} as the model, and add `--adapter {source}`"
    )
    error.base = base if isinstance(base, str) else None
    return error


def _refuse_image_part(architecture: str | None, source: object) -> None:
    if architecture is None or architecture in _IMAGE_PARTS:
        raise ImagePartError(
            f"{source}: the architecture {brief(architecture)} is no language model that jaxq runs; if it is "
            f"a part of an image pipeline, `jaxq inspect {source}` prints the command that uses it"
        )
