"""A language model in a Hugging Face folder, in floats or as MLX quantized it."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from tokenizers import AddedToken, Tokenizer, processors

from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief, is_count
from jaxq.formats.checkpoint import EMBEDDING, HEAD, Checkpoint, StoredTensor, Vocabulary
from jaxq.formats.files import read_fields, read_text
from jaxq.formats.hf import mlx
from jaxq.formats.hf.config import decoder_config
from jaxq.formats.left_out import language_tensors


def open_huggingface(path: Path) -> Checkpoint:
    """Opens a folder, or one of its safetensors files."""
    folder = path if path.is_dir() else path.parent
    fields = read_fields(folder / "config.json")
    config, quantization = decoder_config(fields), mlx.config_quantization(fields)
    stored = language_tensors(mlx.open_tensors(path, quantization), path)
    tensors = {_model_name(name): tensor for name, tensor in stored.items()}
    # Old exports hold RoPE's frequencies, which transformers too recomputes from the config.
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tie_word_embeddings and HEAD in tensors:
        if EMBEDDING not in tensors:
            tensors[EMBEDDING] = tensors.pop(HEAD)
        elif _are_equal(tensors[HEAD], tensors[EMBEDDING]):
            del tensors[HEAD]
        else:
            # As in transformers, a head that was trained apart outranks the config.
            config = dataclasses.replace(config, tie_word_embeddings=False)
    return Checkpoint(
        format="safetensors" if quantization is None else "mlx",
        path=str(path),
        config=config,
        vocabulary=_vocabulary(folder, fields, config.vocab_size),
        tensors=tensors,
        about=_about(folder, fields),
    )


def _model_name(name: str) -> str:
    """A multimodal model has its decoder under `language_model`, before `model` or after it."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.spec == second.spec and all(
        np.array_equal(a.reshape(-1).view(np.uint8), b.reshape(-1).view(np.uint8))
        for a, b in zip(jax.tree.leaves(first.read()), jax.tree.leaves(second.read()), strict=True)
    )


def _about(folder: Path, config: Fields) -> dict[str, str]:
    about = config.child("general", {})
    repository = folder.absolute().parent.parent.name
    name = repository.rpartition("--")[2] if repository.startswith("models--") else folder.absolute().name
    return {"name": name, **{key: about.text(key) for key in about.values}}


def parse_tokenizer(text: str, where: object) -> Tokenizer:
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise JaxqError(f"{where}: not a valid tokenizer: {brief(str(error))}") from None


def surround(tokenizer: Tokenizer, first: int | None, last: int | None) -> None:
    """Makes the tokenizer put these tokens around every text."""
    special = {name: id for name, id in (("first", first), ("last", last)) if id is not None}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ("first", "$A", "last") if piece == "$A" or piece in special],
        special_tokens=[
            {"id": name, "ids": [id], "tokens": [tokenizer.id_to_token(id) or ""]}
            for name, id in special.items()
        ],
    )


def _vocabulary(folder: Path, config: Fields, rows: int) -> Vocabulary | None:
    if not (path := folder / "tokenizer.json").exists():
        return None
    tokenizer = parse_tokenizer(read_text(path), path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings, special_map, generation = (
        read_fields(folder / f"{name}.json", optional=True)
        for name in ("tokenizer_config", "special_tokens_map", "generation_config")
    )
    _add_declared_tokens(tokenizer, settings.child("added_tokens_decoder", {}))

    def token_ids(role: str) -> list[int]:
        named = [_named_token(tokenizer, source, f"{role}_token") for source in (settings, special_map)]
        listed = [id for source in (generation, config) for id in _listed_tokens(source, f"{role}_token_id")]
        return list(dict.fromkeys(id for id in named + listed if id is not None and id < rows))

    stops = token_ids("eos")
    bos, eos, pad = (next(iter(ids), None) for ids in (token_ids("bos"), stops, token_ids("pad")))
    # Of transformers' classes for these models, only Llama's lets the settings overrule tokenizer.json.
    if settings.text("tokenizer_class", "").startswith("Llama") and "add_bos_token" in settings:
        first, last = settings.flag("add_bos_token"), settings.flag("add_eos_token")
        surround(tokenizer, bos if first else None, eos if last else None)
    return Vocabulary(
        tokenizer_json=tokenizer.to_str(),
        chat_template=_chat_template(folder, settings),
        bos_token_id=bos,
        eos_token_id=eos,
        stop_token_ids=tuple(sorted(stops)),
        pad_token_id=pad,
    )


def _add_declared_tokens(tokenizer: Tokenizer, declared: Fields) -> None:
    """Some publishers list their newest tokens only in `tokenizer_config.json`."""
    for id in sorted(declared.values, key=lambda digits: (len(digits), digits)):
        entry = declared.child(id)
        if tokenizer.token_to_id(content := _utf8(entry, "content")) is None:
            options = {
                key: entry.flag(key) for key in ("single_word", "lstrip", "rstrip", "normalized", "special")
            }
            tokenizer.add_tokens([AddedToken(content, **options)])
            if str(tokenizer.token_to_id(content)) != id:
                raise entry.error(f"the token {brief(content)} cannot have this id in tokenizer.json")


def _named_token(tokenizer: Tokenizer, source: Fields, key: str) -> int | None:
    if isinstance(source.values.get(key), dict):
        source, key = source.child(key), "content"
    return tokenizer.token_to_id(_utf8(source, key)) if key in source else None


def _utf8(source: Fields, key: str) -> str:
    """JSON can hold half a surrogate pair, on which the tokenizers library fails."""
    return source.text(key).encode(errors="replace").decode()


def _listed_tokens(source: Fields, key: str) -> list[int]:
    """One id or several. Some configs write -1 for none."""
    value = source.values.get(key)
    return [id for id in ([value] if type(value) is int else source.items(key, int, [])) if is_count(id)]


def _chat_template(folder: Path, settings: Fields) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    if "chat_template" not in settings:
        settings = read_fields(folder / "chat_template.json", optional=True)
    if isinstance(settings.values.get("chat_template"), list):
        named = {entry.text("name"): entry.text("template") for entry in settings.children("chat_template")}
        return named.get("default")
    return settings.text("chat_template", None)
