"""Writing an embedding model or a reranker as a folder that sentence-transformers opens."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import StoredTensor, Vocabulary
from jaxq.formats.embeddings import sentence_transformers
from jaxq.formats.embeddings.checkpoint import EmbeddingCheckpoint, dense_names, dense_tensors
from jaxq.formats.files import write_json
from jaxq.formats.hf.config import config_json
from jaxq.formats.hf.methods.compressed_tensors_writer import write_weights
from jaxq.formats.hf.transformers_writer import WEIGHTS, dtype_settings, widened
from jaxq.formats.tensors.model_form import Written
from jaxq.formats.tensors.views import unpacked
from jaxq.formats.tokenizers.hf import write_vocabulary
from jaxq.formats.tokenizers.tokenizer_json import parse_tokenizer
from jaxq.models.encoders.encoder import EncoderConfig
from jaxq.models.encoders.families import ENCODERS

# transformers gives BERT a pooler, whether or not the file has one.
_HEADS = (r"(.*\.)?(pooler|classifier)(\..*)?$",)
_PADDING_TOKENS = ("[PAD]", "<pad>")


def write_embedding_hf(checkpoint: EmbeddingCheckpoint, folder: Path) -> None:
    config, pipeline, network = checkpoint.config, checkpoint.pipeline, checkpoint.network_tensors()
    dense = {name: unpacked(tensor) for name, tensor in dense_tensors(checkpoint.tensors).items()}
    embedding = next(
        tensor.spec for name, tensor in network.items() if "embed" in name and len(tensor.spec.shape) == 2
    )
    if isinstance(config, EncoderConfig):
        settings, tensors = _encoder(config, widened(network), dense if pipeline.scoring else {})
    elif pipeline.scoring:
        raise JaxqError(f"{checkpoint.path} has lost the output layer that it reranks by: use --format orbax")
    else:
        settings = config_json(config, checkpoint.path)
        settings["architectures"] = [settings["architectures"][0].replace("ForCausalLM", "Model")]
        tensors = {name.removeprefix("model."): tensor for name, tensor in widened(network).items()}
    folder.mkdir()
    written = {name: Written(name, tensor, tuple(tensor.spec.shape)) for name, tensor in tensors.items()}
    settings |= write_weights(written, folder / WEIGHTS, _HEADS, pools=True)
    settings |= dtype_settings(embedding) | {"general": dict(checkpoint.about)}
    if checkpoint.vocabulary and checkpoint.vocabulary.tokenizer_json:
        inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * (
            getattr(config, "type_vocab_size", 1) > 1
        )
        own = {"model_max_length": checkpoint.context, "model_input_names": inputs}
        write_vocabulary(_with_padding(checkpoint.vocabulary, checkpoint.path), folder, checkpoint.path, own)
        (folder / "generation_config.json").unlink()
    write_json(folder / "config.json", settings)
    if pipeline.scoring:
        sentence_transformers.write_reranker(pipeline, folder)
    else:
        sentence_transformers.write_pipeline(pipeline, config.hidden_size, dense, folder)


def _encoder(
    config: EncoderConfig, network: dict[str, StoredTensor], head: dict[str, StoredTensor]
) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Its `config.json`, and its tensors by their stored names. Only a cross-encoder has a `head`."""
    family = ENCODERS[config.model_type]
    settings = family.write_config(config)
    if not head:
        return settings | {"architectures": [f"{family.class_name}Model"]}, network
    names = {ours: stored for stored, ours in dense_names(family.scoring_layers).items()}
    tensors = network | {names[name]: tensor for name, tensor in head.items()}
    settings |= {
        "architectures": [f"{family.class_name}ForSequenceClassification"],
        "id2label": {"0": "LABEL_0"},
    }
    return settings, {
        family.prefix * (not name.startswith("classifier")) + name: t for name, t in tensors.items()
    }


def _with_padding(vocabulary: Vocabulary, source: str) -> Vocabulary:
    """jaxq needs no padding token, but sentence-transformers makes no batch without one."""
    tokenizer = parse_tokenizer(vocabulary.tokenizer_json, source)
    ids = [vocabulary.pad_token_id, *map(tokenizer.token_to_id, _PADDING_TOKENS), vocabulary.eos_token_id]
    return dataclasses.replace(vocabulary, pad_token_id=next((id for id in ids if id is not None), None))
