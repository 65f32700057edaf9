"""`jaxq inspect`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxq import formats, sources
from jaxq.cli.flags import Json, print_figures
from jaxq.formats.checkpoint import StoredTensor, read_each
from jaxq.formats.files import opened
from jaxq.formats.hf import mlx
from jaxq.formats.hf.safetensors import is_safetensors
from jaxq.formats.holo import manifest as holo_manifest
from jaxq.formats.hub.names import is_remote
from jaxq.formats.opening import SIGNATURE_BYTES
from jaxq.formats.orbax import store as orbax_store
from jaxq.formats.runnable import ImagePartError
from jaxq.formats.summary import Summary, gguf_types, manifest_summary, memory_summary, totals
from jaxq.runtime.options import LoadOptions

Source = Annotated[str, typer.Argument(help="A checkpoint, a manifest, owner/name or owner/name:file.")]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a hub repository.")]

_CHECKED = "names and shapes against the model; every tensor read, with its hash where the format has one"


def inspect(path: Source, as_json: Json = False, revision: Revision = None) -> None:
    """Describe and check a checkpoint, or a manifest on its own."""
    try:
        located = formats.locate(path, revision)
    except ImagePartError:
        located = formats.locate(path, revision, as_model=False)
    summary = _image_file(located, path) or _summary(located)
    print_figures(
        summary if as_json else {name: _readable(name, value) for name, value in summary.items()}, as_json
    )


def _summary(path: Any) -> Summary:
    if not is_remote(path) and path.is_file():
        with opened(path) as file:
            start = file.read(SIGNATURE_BYTES)
        if is_safetensors(start) and not (path.parent / "config.json").exists():
            checked = "every tensor read; with no config.json beside it, there is no model to compare with"
            return _read_all("safetensors", mlx.open_tensors(path)) | {"checked": checked}
        is_json = start.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[") and not is_safetensors(start)
        if is_json and not _leads_a_checkpoint(path):
            return manifest_summary(path)
    checkpoint = sources.open_path(path, LoadOptions())
    described = sources.KINDS[checkpoint.kind].describe(checkpoint)
    is_gguf = checkpoint.format == "gguf" and Path(checkpoint.path).is_file()
    types = gguf_types(Path(checkpoint.path)) if is_gguf else {}
    return _read_all(checkpoint.format, checkpoint.tensors) | types | described | {"checked": _CHECKED}


def _leads_a_checkpoint(path: Path) -> bool:
    if path.name == holo_manifest.MANIFEST:
        return (path.parent / "b").is_dir()
    return path.name in ("config.json", orbax_store.INDEX)


def _image_file(path: Any, source: str) -> Summary | None:
    from jaxq.image.loading.single_files import recognise

    if not (file := recognise(path, source)):
        return None
    checked = "every tensor read; its names and shapes are checked when a pipeline loads it"
    described = {"holds": file.holds, "command": file.command, "checked": checked}
    return _read_all(file.format, file.tensors) | described


def _read_all(format: str, tensors: Mapping[str, StoredTensor]) -> Summary:
    for _ in read_each(tensors, "Checking"):
        pass
    summary = totals(tensor.spec for tensor in tensors.values())
    files = {Path(tensor.file) for tensor in tensors.values()}
    on_disk = summary["bytes"] if format == "orbax" else sum(file.stat().st_size for file in files)
    in_memory = memory_summary(tensor.spec for tensor in tensors.values())
    return {"format": format, **summary, "bytes": on_disk, **in_memory}


def _readable(name: str, value: Any) -> Any:
    if name == "sampling" and value:
        return ", ".join(f"{setting} {number:g}" for setting, number in value.items())
    if isinstance(value, dict):
        return "; ".join(f"{count} x {name}" for name, count in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    # A file's own text could hold a terminal's escape codes.
    if isinstance(value, str):
        return value if value.isprintable() else repr(value)
    return f"{value:,}" if isinstance(value, int) else value
