"""The model card of an output: its base, its recipe, its size, and what it was measured to lose."""

import json
import os
import re
import shutil
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from etils import epath

from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats.about import HUB, LICENCE_KEYS, About, licence_files, public_name, repository_of
from jaxq.formats.checkpoint import Spec, spec_bytes
from jaxq.formats.files import read_text
from jaxq.formats.hub.names import CARD, is_remote
from jaxq.formats.tensors.repack import kind_of

# The last line has a checksum of the others, so that a card which someone has edited is never replaced.
_MARK = "<!-- jaxq {:08x} -->\n"
_LOSS = "## Measured loss\n\n"
_NOT_MEASURED = "None was measured. For a language model, `jaxq eval MODEL --against BASE --data FILE` does."


@dataclass(frozen=True, kw_only=True)
class History:
    """How an output was made from its source. With no field set, its values are the source's.

    `scores` has figures by name for each model that was measured, on the data that `held_out` describes.
    """

    recipe: str | None = None
    method: str | None = None
    adapters: Sequence[str] = ()
    scores: Mapping[str, Mapping[str, float]] | None = None
    held_out: str = ""


# A program may have changed a loaded model's weights.
AS_LOADED = History(method="the weights of a model in memory")


def write_card(
    out: str | os.PathLike[str],
    format: str,
    source: str,
    about: About,
    specs: Iterable[Spec],
    history: History,
    *,
    is_adapter: bool = False,
    notes: Sequence[str] = (),
) -> None:
    """For an output that is in its place. A folder gets `README.md` and the licence, a file `NAME.README.md`.

    `source` is the path of the model that it was made from or, if it `is_adapter`, that it is for.
    """
    path = epath.Path(str(out) if is_remote(out) else Path(str(out)).expanduser())
    card, specs = path / CARD if path.is_dir() else path.with_name(f"{path.name}.{CARD}"), list(specs)
    if card.exists() and not is_own_card(Path(card)):
        warnings.warn(f"{card} has been edited, so it is kept in place of a new card", JaxqWarning, 2)
        return
    size = sum(map(spec_bytes, specs)) if path.is_dir() else path.stat().length
    rows = {
        "Base": _code(public_name(source)),
        "Licence": _code(about["license"]) if about.get("license") else "the base's files name none",
        "Format": f"{_code(format)}{', a LoRA adapter' * is_adapter}",
        "Recipe": _recipe(history),
        "Merged adapter": ", ".join(_code(public_name(adapter)) for adapter in history.adapters),
        "Size": f"{(_weights_on_disk(path) or size) / 1e6:,.1f} MB",
    }
    sections = [
        _front_matter(source, about, history, is_adapter),
        f"# {_code(path.name)}",
        f"Written by jaxq {metadata.version('jaxq')}.",
        _table(["", ""], [[key, value] for key, value in rows.items() if value]),
        *notes,
        "## Weights\n\n" + _weights(specs),
        _LOSS + (_NOT_MEASURED if is_adapter else _loss(source, history)),
    ]
    text = "\n\n".join(sections) + "\n\n"
    try:
        card.unlink(missing_ok=True)  # It may be a link.
        card.write_bytes(text.encode(errors="replace") + _mark(text.encode(errors="replace")))
        for file in licence_files(source) if path.is_dir() and not is_remote(out) else ():
            shutil.copyfile(file, path / file.name)
    except OSError as error:
        raise JaxqError(f"{card}: cannot be written: {error.strerror or error}") from None


def is_own_card(path: Path) -> bool:
    """Whether jaxq wrote this file, and nobody has changed it."""
    try:
        data = read_text(path).encode()
    except (JaxqError, OSError):
        return False
    end = len(data) - len(_mark(b""))
    return data[end:] == _mark(data[:end])


def _mark(text: bytes) -> bytes:
    return _MARK.format(zlib.crc32(text)).encode()


def _weights_on_disk(path: epath.Path) -> int:
    """A folder of safetensors may hold a tensor in a wider type than the checkpoint's."""
    return 0 if is_remote(path) else sum(file.stat().st_size for file in Path(path).rglob("*.safetensors"))


def _front_matter(source: str, about: About, history: History, is_adapter: bool) -> str:
    """The hub refuses a card whose `base_model` is not a repository's name. JSON's strings are YAML's too."""
    values: dict[str, object] = {key: about[ours] for key, ours in LICENCE_KEYS.items() if about.get(ours)}
    named = str(about.get("base_model.0.repo_url"))
    if base := repository_of(source) or (named.startswith(HUB) and named.removeprefix(HUB)):
        values["base_model"] = base
        if is_adapter or history.adapters or history.recipe:
            relation = "adapter" if is_adapter else "finetune" if history.adapters else "quantized"
            values["base_model_relation"] = relation
    lines = [f"{key}: {json.dumps(value)}" for key, value in (values | {"tags": ["jaxq"]}).items()]
    return "\n".join(["---", *lines, "---"])


def _recipe(history: History) -> str:
    words = [history.recipe and _code(Path(history.recipe).name), history.method]
    return ", ".join(filter(None, words)) or ("none" if history.adapters else "none: the stored values")


def _weights(specs: Sequence[Spec]) -> str:
    counts = Counter(kind_of(spec) for spec in specs if len(spec.shape) > 1)
    return _table(["Type", "Matrices"], [[kind, str(count)] for kind, count in counts.most_common()])


def _loss(source: str, history: History) -> str:
    if history.scores:
        names = list(next(iter(history.scores.values())))
        rows = [[model, *(f"{own[name]:.5g}" for name in names)] for model, own in history.scores.items()]
        return f"On {history.held_out} that calibration held out:\n\n" + _table(["", *names], rows)
    earlier = Path(source, CARD) if Path(source).is_dir() else Path(f"{source}.{CARD}")
    if history == History() and is_own_card(earlier):  # The values are the same, and so is their loss.
        return read_text(earlier).rpartition(_LOSS)[2].rpartition("\n\n")[0]
    return _NOT_MEASURED


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _code(text: object) -> str:
    """Someone else's text as a code span, in which neither Markdown nor HTML is read."""
    line = re.sub(r"[`\s\x00-\x1f]+", " ", str(text)).strip()
    return "`" + line.replace("|", "\\|") + "`"
