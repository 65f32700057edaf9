"""A language model's LoRA adapter, as PEFT, mlx-lm or llama.cpp saved it.

Each reader gives the updates under the model's own names of layers. That of an embedding is stored as if the
layer multiplied one-hot vectors: `down` is `[rank, vocabulary]`.
"""

from collections.abc import Mapping
from pathlib import Path

from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats.adapters.base import (
    StoredAdapter,
    adapted_vocabulary,
    tokenizer_files_in,
    warn_of_another_base,
    with_templates,
)
from jaxq.formats.adapters.gguf import read_gguf_adapter, write_gguf_adapter
from jaxq.formats.adapters.lora import PEFT_CONFIG, PEFT_WEIGHTS, StoredLoRA
from jaxq.formats.adapters.mlx import MLX_WEIGHTS, is_mlx_config, read_mlx_adapter
from jaxq.formats.adapters.peft import read_peft_adapter
from jaxq.formats.checkpoint import Checkpoint
from jaxq.formats.files import opened, read_fields, stamping
from jaxq.formats.hub.download import locate_file
from jaxq.formats.hub.names import is_remote
from jaxq.formats.hub.shards import refuse_pickle, weight_files
from jaxq.formats.model_card import History, write_card
from jaxq.formats.staging import AnyPath, staged
from jaxq.models.language.adapters import adaptable_shapes
from jaxq.models.language.decoder import abstract_decoder


def open_adapter(source: str, base: Checkpoint, keeps_template: bool = False) -> StoredAdapter:
    """The adapter in a file, a folder or a hub repository. Raises unless each update fits a layer of `base`.

    If the base `keeps_template`, as when the user chose it, the adapter's own chat template is not used.
    """
    file = _weights_of(locate_file(source))
    with stamping():
        adapter = read_gguf_adapter(file, base) if _is_gguf(file) else _read_folder(file, base)
    _require_fit(adapter.updates, adaptable_shapes(abstract_decoder(base.config)), file)
    warn_of_another_base(adapter.trained_on, base, file)
    if keeps_template and adapter.vocabulary and base.vocabulary:
        return adapter._replace(vocabulary=with_templates(adapter.vocabulary, base.vocabulary))
    return adapter


def save_gguf_adapter(
    adapter: StoredAdapter, base: Checkpoint, out: AnyPath, overwrite: bool = False
) -> None:
    """Writes it atomically, with its model card."""
    if is_remote(out):
        raise JaxqError(f"{out}: only Orbax is written to a bucket; write the adapter to a local path")
    factors = [factor for update in adapter.updates.values() for factor in (update.down, update.up)]
    with staged(out, overwrite=overwrite, sources=[base.path, *(factor.file for factor in factors)]) as new:
        write_gguf_adapter(adapter, base, new)
    specs = [factor.spec for factor in factors]
    write_card(out, "gguf", base.path, base.about, specs, History(), is_adapter=True)


def _is_gguf(file: Path) -> bool:
    with opened(file) as stream:
        return stream.read(4) == b"GGUF"


def tokenizer_files(source: str) -> list[Path]:
    """The files from which an adapter takes its own vocabulary. A GGUF has none."""
    file = _weights_of(locate_file(source))
    return [] if _is_gguf(file) else tokenizer_files_in(file.parent)


def _read_folder(file: Path, base: Checkpoint) -> StoredAdapter:
    if not file.with_name(PEFT_CONFIG).exists():
        raise JaxqError(f"{file}: an adapter needs the {PEFT_CONFIG} that was saved beside it, for its scale")
    settings = read_fields(file.with_name(PEFT_CONFIG))
    if is_mlx_config(settings):
        updates, trained_on = read_mlx_adapter(file, settings, base.config), settings.text("model", None)
    else:
        updates = read_peft_adapter(file, settings, base)
        trained_on = settings.text("base_model_name_or_path", None)
    return StoredAdapter(updates, adapted_vocabulary(file.parent, base), trained_on)


def _weights_of(path: Path) -> Path:
    if path.name.lower() == PEFT_CONFIG:
        path = path.parent
    if path.is_dir():
        usual = [path / name for name in (PEFT_WEIGHTS, MLX_WEIGHTS) if (path / name).exists()]
        ggufs = sorted(path.glob("[!.]*.gguf", case_sensitive=False))
        if not usual and len(ggufs) > 1:
            raise JaxqError(f"{path} has several GGUF files: name the adapter's")
        return (usual or ggufs or weight_files(path))[0]
    refuse_pickle(path)
    return path


def _require_fit(
    updates: Mapping[str, StoredLoRA], shapes: Mapping[str, tuple[int, int]], file: Path
) -> None:
    if not updates:
        raise JaxqError(f"{file} updates no layer of the language model: give a LoRA for it")
    for layer, update in updates.items():
        if ".experts." in layer:
            raise JaxqError(f"{file}: {brief(layer)} is an expert's, and jaxq adapts only the other layers")
        if layer not in shapes:
            raise JaxqError(f"{file}: the model has no layer {brief(layer)}: the adapter is for another base")
        if update.shape != shapes[layer]:
            raise JaxqError(
                f"{file}: the update of {brief(layer)} is {list(update.shape)}, but the layer is "
                f"{list(shapes[layer])}: the adapter is for another base"
            )
