"""sentence-transformers' files: `modules.json`, and the settings of each module that it lists."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.embeddings.checkpoint import POOLING_MODES, Dense, EmbeddingPipeline, Scoring, dense_name
from jaxq.formats.files import inside, parse_json, read_fields, read_text, write_json
from jaxq.formats.hf import mlx, safetensors

MODULES = "modules.json"

# Files from before version 5.4 have a flag for each mode.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TANH = ("torch.nn.modules.activation.Tanh", "torch.nn.Tanh")
_IDENTITY = ("torch.nn.modules.linear.Identity", "torch.nn.Identity")
_SIGMOID = ("torch.nn.modules.activation.Sigmoid", "torch.nn.Sigmoid")
# The names that a document's prompt may have, best first.
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_LOGITS = {"method": "forward", "method_output_name": "logits"}
_READS_PAIRS = {
    "transformer_task": "text-generation",
    "modality_config": {"text": _LOGITS, "message": _LOGITS | {"format": "flat"}},
    "module_output_name": "causal_logits",
}
_ARGUMENTS = (
    "model_args",
    "model_kwargs",
    "config_args",
    "config_kwargs",
    "tokenizer_args",
    "processor_kwargs",
)


def names_pooling(folder: Path) -> bool:
    """Rerankers have a `modules.json` too, with no pooling."""
    return "Pooling" in map(_kind, _modules(folder))


def scored_tokens(folder: Path) -> list[int]:
    """The tokens for "yes" and perhaps "no" of a language model that reranks. Other models have none."""
    modules = _modules(folder)
    if list(map(_kind, modules)) != ["Transformer", "LogitScore"]:
        return []
    settings = read_fields(_folder(folder, modules[1]) / "config.json")
    yes, no = settings.count("true_token_id"), settings.count("false_token_id", None)
    return [yes] if no is None else [yes, no]


def read_reranker(folder: Path, config: Fields, template: str | None = None) -> EmbeddingPipeline:
    """A `CrossEncoder`'s pipeline, without its dense layers. Only a decoder has a `template`."""
    for module in _modules(folder)[1 if template is None else 2 :]:
        raise module.error(f"the module {brief(module.text('type'))} is not supported in a reranker")
    general = read_fields(folder / "config_sentence_transformers.json", optional=True)
    settings = read_fields(folder / "sentence_bert_config.json", optional=True)
    _refuse_arguments(settings)
    # The library's versions have kept the activation in three places. The newest counts.
    places = [
        (general, "activation_fn"),
        (config.child("sentence_transformers", {}), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]
    place, key = next(((place, key) for place, key in places if key in place), places[0])
    place.require(key, *_SIGMOID, *_IDENTITY)
    return EmbeddingPipeline(
        prompt=_default_prompt(general),
        lowercase=settings.flag("do_lower_case"),
        max_tokens=settings.size("max_seq_length", None) or _tokenizer_limit(folder),
        pooling=("cls" if template is None else "lasttoken",),
        scoring=Scoring(sigmoid=place.text(key, _SIGMOID[0]) in _SIGMOID, template=template),
    )


def read_pipeline(folder: Path) -> tuple[EmbeddingPipeline, dict[str, StoredTensor]]:
    """The pipeline, and the tensors of its dense layers."""
    if not names_pooling(folder):
        raise JaxqError(f"{folder / MODULES} lists no Pooling module")
    transformer, pooling_module, *dense_modules = _checked_modules(folder)
    transformer.require("path", "", ".")
    normalize = bool(dense_modules) and _kind(dense_modules[-1]) == "Normalize"
    if normalize:
        _require_on_pooled(read_fields(_folder(folder, dense_modules.pop()) / "config.json", optional=True))
    dense, tensors = [], {}
    for index, module in enumerate(dense_modules):
        own = _folder(folder, module)
        dense.append(_dense(read_fields(own / "config.json")))
        for name, tensor in mlx.open_tensors(own).items():
            tensors[dense_name(index, name.removeprefix("linear."))] = tensor

    general = read_fields(folder / "config_sentence_transformers.json", optional=True)
    general.require("model_type", "SentenceTransformer")
    pooling, settings = read_fields(_folder(folder, pooling_module) / "config.json"), _settings(folder)
    if prompt := _default_prompt(general):
        pooling.require("include_prompt", True)
    pipeline = EmbeddingPipeline(
        prompt=prompt,
        prompts=_prompts(general),
        pools_prompt=pooling.flag("include_prompt", True),
        lowercase=settings.flag("do_lower_case"),
        max_tokens=settings.size("max_seq_length", None) or _tokenizer_limit(folder),
        pooling=_modes(pooling),
        dense=tuple(dense),
        normalize=normalize,
        truncate_dim=general.size("truncate_dim", None),
    )
    return pipeline, tensors


def write_pipeline(
    pipeline: EmbeddingPipeline, width: int, dense: Mapping[str, StoredTensor], folder: Path
) -> None:
    """The inverse of `read_pipeline`."""
    modes = pipeline.pooling[0] if len(pipeline.pooling) == 1 else list(pipeline.pooling)
    pooling = {
        "word_embedding_dimension": width,
        "pooling_mode": modes,
        "include_prompt": pipeline.pools_prompt,
    }
    modules: list[tuple[str, dict[str, Any]]] = [("Pooling", pooling)]
    for index, layer in enumerate(pipeline.dense):
        sizes = {
            "in_features": dense[dense_name(index, "weight")].spec.shape[1],
            "out_features": layer.out_features,
        }
        activation = (_TANH if layer.tanh else _IDENTITY)[0]
        modules.append(("Dense", sizes | {"bias": layer.bias, "activation_function": activation}))
    _write_modules(modules + [("Normalize", {})] * pipeline.normalize, folder)
    for index, layer in enumerate(pipeline.dense):
        own = {
            f"linear.{part}": dense[dense_name(index, part)] for part in ("weight", "bias")[: 1 + layer.bias]
        }
        safetensors.write_tensors(folder / f"{index + 2}_Dense/model.safetensors", own, {"format": "pt"})
    _write_settings(pipeline, {"truncate_dim": pipeline.truncate_dim}, folder)


def write_reranker(pipeline: EmbeddingPipeline, folder: Path, tokens: Sequence[int] = ()) -> None:
    """The inverse of `read_reranker`, and for a language model that of `scored_tokens`."""
    assert pipeline.scoring
    scores = [("LogitScore", dict(zip(("true_token_id", "false_token_id"), tokens, strict=False)))]
    _write_modules(scores if tokens else [], folder)
    activation = (_SIGMOID if pipeline.scoring.sigmoid else _IDENTITY)[0]
    own = _READS_PAIRS if tokens else {"transformer_task": "sequence-classification"}
    _write_settings(pipeline, {"model_type": "CrossEncoder", "activation_fn": activation}, folder, own)


def _write_modules(after_transformer: Sequence[tuple[str, dict[str, Any]]], folder: Path) -> None:
    listed = []
    for index, (kind, settings) in enumerate([("Transformer", {}), *after_transformer]):
        path = f"{index}_{kind}" if index else ""
        package = "cross_encoder.modules.logit_score" if kind == "LogitScore" else "models"
        listed.append(
            {
                "idx": index,
                "name": str(index),
                "path": path,
                "type": f"sentence_transformers.{package}.{kind}",
            }
        )
        if settings:
            (folder / path).mkdir()
            write_json(folder / path / "config.json", settings)
    (folder / MODULES).write_text(json.dumps(listed, indent=2) + "\n", encoding="utf-8")


def _write_settings(
    pipeline: EmbeddingPipeline, general: dict[str, Any], folder: Path, own: Mapping[str, Any] | None = None
) -> None:
    settings = {"max_seq_length": pipeline.max_tokens, "do_lower_case": pipeline.lowercase, **(own or {})}
    write_json(folder / "sentence_bert_config.json", settings)
    general = general | {"prompts": dict(pipeline.prompts)}
    if pipeline.prompt:
        prompts = {**pipeline.prompts, "default": pipeline.prompt}
        general |= {"prompts": prompts, "default_prompt_name": "default"}
    write_json(folder / "config_sentence_transformers.json", general)


def _modules(folder: Path) -> list[Fields]:
    if not (path := folder / MODULES).exists():
        return []
    return Fields({"modules": parse_json(read_text(path), path)}, str(path)).children("modules")


def _checked_modules(folder: Path) -> list[Fields]:
    modules = [module for module in _modules(folder) if _kind(module) != "Dropout"]
    for index, module in enumerate(modules):
        allowed = [("Transformer",), ("Pooling",), ("Dense",)][min(index, 2)]
        is_last_step = 2 <= index == len(modules) - 1
        if _kind(module) not in allowed and not (is_last_step and _kind(module) == "Normalize"):
            raise module.error(
                f"the module {brief(module.text('type'))} is not supported here: "
                "jaxq runs a Transformer, a Pooling, any Dense and a Normalize, in that order"
            )
    return modules


def _kind(module: Fields) -> str:
    """The name of one of the library's own classes, which its versions keep in different packages."""
    name = module.text("type")
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else f"custom {name}"


def _folder(folder: Path, module: Fields) -> Path:
    return inside(folder, module.text("path"), module.where)


def _settings(folder: Path) -> Fields:
    settings = read_fields(folder / "sentence_bert_config.json", optional=True)
    settings.require("transformer_task", "feature-extraction")
    settings.require("module_output_name", "token_embeddings")
    settings.require("modality_config", _PLAIN_TEXT)
    _refuse_arguments(settings)
    return settings


def _refuse_arguments(settings: Fields) -> None:
    settings.require("tokenizer_name_or_path")
    for key in ("processing_kwargs", *_ARGUMENTS):
        settings.require(key, {})


def _tokenizer_limit(folder: Path) -> int | None:
    """transformers writes a huge number where there is no limit."""
    limit = read_fields(folder / "tokenizer_config.json", optional=True).values.get("model_max_length")
    return limit if type(limit) is int and 0 < limit < 2**31 else None


def _default_prompt(general: Fields) -> str:
    name = general.text("default_prompt_name", None)
    return "" if name is None else general.child("prompts").text(name)


def _prompts(general: Fields) -> dict[str, str]:
    """As in `encode_query` and `encode_document`, the default prompt stands in for neither."""
    named = general.child("prompts", {})
    documents = (named.text(name, "") for name in _DOCUMENT_PROMPTS)
    return {"query": named.text("query", ""), "document": next(filter(None, documents), "")}


def _modes(pooling: Fields) -> tuple[str, ...]:
    if "pooling_mode" not in pooling:
        modes = [mode for flag, mode in _MODE_FLAGS.items() if pooling.flag(flag)]
    elif isinstance(pooling.values["pooling_mode"], list):
        modes = pooling.items("pooling_mode", str)
    else:
        modes = [pooling.text("pooling_mode")]
    unknown = [mode for mode in modes if mode not in POOLING_MODES]
    unknown += [key for key in pooling.unread() if pooling.values[key] and _is_unknown_flag(key)]
    if unknown:
        raise pooling.error(
            f"the pooling {brief(unknown[0])} is not supported, only {', '.join(POOLING_MODES)}"
        )
    return tuple(modes) or ("mean",)


def _is_unknown_flag(key: str) -> bool:
    return key.startswith("pooling_mode_") and key not in _MODE_FLAGS


def _dense(settings: Fields) -> Dense:
    _require_on_pooled(settings)
    settings.require("use_residual", False)
    settings.require("activation_function", *_TANH, *_IDENTITY)
    return Dense(
        out_features=settings.size("out_features"),
        bias=settings.flag("bias", True),
        tanh=settings.text("activation_function", _TANH[0]) in _TANH,
    )


def _require_on_pooled(settings: Fields) -> None:
    for key in ("module_input_name", "module_output_name"):
        settings.require(key, "sentence_embedding")
