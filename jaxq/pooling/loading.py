"""From the checkpoint of an embedding model or a reranker to the model."""

import dataclasses
import warnings
from typing import Any

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.embeddings.checkpoint import EmbeddingCheckpoint
from jaxq.formats.embeddings.pooled import as_embedding
from jaxq.formats.tensors.repack import with_float16_scales
from jaxq.formats.writing import write_embedding
from jaxq.models.encoders.encoder import EncoderConfig
from jaxq.models.encoders.families import make_encoder
from jaxq.pooling.model import EmbeddingModel
from jaxq.pooling.networks import DecoderNetwork, EncoderNetwork, Run
from jaxq.pooling.reranker import Reranker
from jaxq.runtime import weights
from jaxq.runtime.options import LoadOptions, Source
from jaxq.runtime.self_check.at_load import check_model_kernels
from jaxq.text import loading as language
from jaxq.text.converting import history_of
from jaxq.text.model import LanguageModel


def load(checkpoint: EmbeddingCheckpoint, options: LoadOptions) -> EmbeddingModel | Reranker:
    _check(checkpoint, options)
    if isinstance(checkpoint.config, EncoderConfig):
        return _model_class(checkpoint)(_encoder(checkpoint, checkpoint.config, options), checkpoint)
    if checkpoint.context < checkpoint.config.longest_context:
        options = dataclasses.replace(options, context=options.context or checkpoint.context)
    decoder = language.load(checkpoint.decoder(), options)
    network = DecoderNetwork(decoder.module, decoder.engine, decoder.context, checkpoint.pipeline.pooling)
    return _model_class(checkpoint)(network, checkpoint, decoder)


def with_pooling(model: LanguageModel) -> LanguageModel:
    """Lets a language model embed or rerank, if its files name a pooling."""
    model.make_embedding_model = _over_language_model
    return model


def _over_language_model(model: LanguageModel, run: Run | None = None) -> EmbeddingModel | Reranker:
    """The embedding model shares the language model's engine. `run` is as `DecoderNetwork` takes it."""
    checkpoint = as_embedding(model.checkpoint)
    context = min(model.context, model.options.context or checkpoint.context)
    network = DecoderNetwork(model.module, model.engine, context, checkpoint.pipeline.pooling, run)
    return _model_class(checkpoint)(network, checkpoint)


def _model_class(checkpoint: EmbeddingCheckpoint) -> type[EmbeddingModel | Reranker]:
    return Reranker if checkpoint.pipeline.scoring else EmbeddingModel


def convert(
    checkpoint: EmbeddingCheckpoint,
    out: Source,
    format: str,
    options: LoadOptions,
    overwrite: bool,
    round_scales: bool,
) -> None:
    recipe = options.recipe and options.recipe.for_format(format, checkpoint.tensors, checkpoint.config)
    checkpoint = quantized_checkpoint(checkpoint, dataclasses.replace(options, recipe=recipe))
    if round_scales:
        checkpoint = checkpoint.with_tensors(
            {name: with_float16_scales(name, t) for name, t in checkpoint.tensors.items()}
        )
    write_embedding(checkpoint, out, format, overwrite, history_of(options, round_scales))


def describe(checkpoint: EmbeddingCheckpoint) -> dict[str, Any]:
    config, pipeline, vocabulary = checkpoint.config, checkpoint.pipeline, checkpoint.vocabulary
    return {
        "kind": _model_class(checkpoint).task,
        "architecture": config.model_type,
        "layers": config.num_hidden_layers,
        "width": config.hidden_size,
        "heads": config.num_attention_heads,
        "vocabulary": config.vocab_size,
        "context": checkpoint.context,
        "prompt": pipeline.prompt or None,
        **{f"{name}_prompt": prompt or None for name, prompt in pipeline.prompts.items()},
        "pooling": ", ".join(pipeline.pooling),
        "dense_layers": len(pipeline.dense) or None,
        "normalized": pipeline.normalize,
        "embedding_width": None if pipeline.scoring else checkpoint.width,
        "tokenizer": bool(vocabulary and vocabulary.tokenizer_json),
    }


def quantized_checkpoint(checkpoint: EmbeddingCheckpoint, options: LoadOptions) -> EmbeddingCheckpoint:
    """`checkpoint` with tensors that are rounded as they are read."""
    _check(checkpoint, options)
    if isinstance(checkpoint.config, EncoderConfig):
        tensors = weights.quantized(make_encoder(checkpoint.config), checkpoint.network_tensors(), options)
    else:
        tensors = language.quantized_checkpoint(checkpoint.decoder(), options).tensors
    return checkpoint.with_tensors(tensors)


def _check(checkpoint: EmbeddingCheckpoint, options: LoadOptions) -> None:
    longest = checkpoint.config.longest_context
    if options.context and options.context > longest:
        raise JaxqError(
            f"context is {options.context}, but {checkpoint.path} was made for at most {longest} tokens"
        )


def _encoder(checkpoint: EmbeddingCheckpoint, config: EncoderConfig, options: LoadOptions) -> EncoderNetwork:
    if options.mesh_request:
        message = f"{checkpoint.path} is an encoder, which runs on one device and not on the mesh"
        warnings.warn(message, JaxqWarning, stacklevel=2)
    module = make_encoder(config, options.compute_dtype)
    tensors = weights.quantized(module, checkpoint.network_tensors(), options)
    check_model_kernels(tensors, options)
    weights.fill(module, tensors, options, checkpoint.path)
    return EncoderNetwork(module, options.context or checkpoint.context, checkpoint.pipeline.pooling)
