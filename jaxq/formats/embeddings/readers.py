"""An embedding model or a reranker in a Hugging Face folder."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path

from jaxq.errors import JaxqWarning
from jaxq.fields import Fields, brief
from jaxq.formats.about import folder_about
from jaxq.formats.checkpoint import EMBEDDING, HEAD, Checkpoint
from jaxq.formats.embeddings import sentence_transformers
from jaxq.formats.embeddings.checkpoint import (
    EmbeddingCheckpoint,
    EmbeddingPipeline,
    cross_encoder_layers,
    dense_names,
)
from jaxq.formats.embeddings.encoders import encoder_config, encoder_tensors, encoder_vocabulary, find_encoder
from jaxq.formats.embeddings.pooled import with_logit_score
from jaxq.formats.files import read_fields
from jaxq.formats.hf.config import decoder_config
from jaxq.formats.hf.names import model_tensors
from jaxq.formats.hf.weights import open_weights
from jaxq.formats.tensors.other_parts import language_tensors
from jaxq.formats.tokenizers.hf import read_vocabulary
from jaxq.models.encoders.encoder import EncoderConfig
from jaxq.models.encoders.families import ENCODERS
from jaxq.models.language.config import DecoderConfig

_DECODERS = ("qwen2", "qwen3", "llama", "mistral")


def holds_embedding_model(folder: Path) -> bool:
    is_encoder = find_encoder(read_fields(folder / "config.json")) is not None
    return is_encoder or sentence_transformers.names_pooling(folder)


def open_folder(path: Path) -> EmbeddingCheckpoint:
    """Opens a folder, or one of its safetensors files."""
    folder = path if path.is_dir() else path.parent
    fields = read_fields(folder / "config.json")
    config = network_config(fields)
    if layers := scoring_layers(folder, fields):
        pipeline = sentence_transformers.read_reranker(folder, fields)
        pipeline = dataclasses.replace(pipeline, dense=cross_encoder_layers(config.hidden_size))
        return _open_network(config, path, fields, pipeline, dense_names(layers))
    if (folder / sentence_transformers.MODULES).exists():
        pipeline, dense_tensors = sentence_transformers.read_pipeline(folder)
        return _open_network(config, path, fields, pipeline, {}).with_tensors(dense_tensors)
    checkpoint = _open_network(config, path, fields, EmbeddingPipeline(pooling=("mean",)), {})
    message = f"{folder} has no modules.json to name its pooling, so its embedding is the mean of its states"
    warnings.warn(message, JaxqWarning, stacklevel=2)
    return checkpoint


def open_beside(decoder: Checkpoint, path: Path) -> EmbeddingCheckpoint:
    """What the `modules.json` of a language model makes of it: a reranker, or else an embedding model."""
    folder = path if path.is_dir() else path.parent
    if not (tokens := sentence_transformers.scored_tokens(folder)):
        return open_folder(path)
    fields = read_fields(folder / "config.json")
    if not (decoder.vocabulary and (template := decoder.vocabulary.chat_template)):
        raise fields.error("a language model that reranks needs a chat template for its pairs")
    pipeline = sentence_transformers.read_reranker(folder, fields, template)
    return with_logit_score(
        decoder, pipeline, decoder.tensors.get(HEAD) or decoder.tensors[EMBEDDING], tokens
    )


def scoring_layers(folder: Path, config: Fields) -> tuple[str, ...]:
    """The layers of a cross-encoder's head, and none for other models. Any other classifier is refused."""
    class_name = next(iter(config.items("architectures", str, [])), "")
    if not class_name.endswith("Classification") or sentence_transformers.names_pooling(folder):
        return ()
    family, labels = find_encoder(config), config.size("num_labels", len(config.child("id2label", {}).values))
    if family and family.scoring_layers and class_name.endswith("SequenceClassification") and labels == 1:
        return family.scoring_layers
    known = ", ".join(name for name, family in ENCODERS.items() if family.scoring_layers)
    raise config.error(
        f"{brief(class_name)} is a classifier or a reward model, which jaxq does not run: "
        f"it runs only cross-encoders with one label, on {known}"
    )


def network_config(fields: Fields) -> EncoderConfig | DecoderConfig:
    if family := find_encoder(fields):
        return encoder_config(family, fields)
    fields.require("is_causal", True)
    if (model_type := fields.text("model_type")) not in _DECODERS:
        known = ", ".join([*ENCODERS, *_DECODERS])
        raise fields.error(f"embeddings from {brief(model_type)} are not supported, only from {known}")
    _refuse_bidirectional_code(fields, model_type)
    return dataclasses.replace(decoder_config(fields), tie_word_embeddings=True)


def _refuse_bidirectional_code(fields: Fields, model_type: str) -> None:
    """Publishers ship a decoder's code to remove its causal mask. Those of Qwen2 keep its class's name."""
    own_class = fields.child("auto_map", {}).text("AutoModel", "").rpartition(".")[2]
    is_usual = own_class.lower() == f"{model_type}model" and model_type != "qwen2"
    if own_class and not is_usual and not fields.flag("is_causal"):
        raise fields.error(
            f"auto_map names the publisher's own {brief(own_class)}, whose tokens may see later ones, "
            'which jaxq does not run: if they do not, add "is_causal": true'
        )


def _open_network(
    config: EncoderConfig | DecoderConfig,
    path: Path,
    fields: Fields,
    pipeline: EmbeddingPipeline,
    head: Mapping[str, str],
) -> EmbeddingCheckpoint:
    folder = path if path.is_dir() else path.parent
    format, stored = open_weights(path, fields)
    if isinstance(config, EncoderConfig):
        return EmbeddingCheckpoint(
            format=format,
            path=str(path),
            config=config,
            vocabulary=encoder_vocabulary(folder, fields),
            tensors=encoder_tensors(ENCODERS[config.model_type], stored, head),
            pipeline=pipeline,
            about=folder_about(folder, fields),
        )
    # A model that was saved without its head has no `model.` before its tensors' names.
    named = {
        name if name.startswith("model.") else f"model.{name}": tensor
        for name, tensor in language_tensors(stored, path).items()
        if name != HEAD
    }
    decoder = Checkpoint(
        format=format,
        path=str(path),
        config=config,
        vocabulary=read_vocabulary(folder, fields, config.vocab_size),
        tensors=model_tensors(named, config),
        about=folder_about(folder, fields),
    )
    return EmbeddingCheckpoint.of_decoder(decoder, pipeline)
