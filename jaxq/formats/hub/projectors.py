"""Which mmproj (the GGUF file of a vision tower) and which `mtp-` file go with a model. Only names tell."""

import posixpath
import re
from collections.abc import Collection, Sequence

_PROJECTOR = re.compile(r"(^|[._-])mmproj.*\.gguf$", re.IGNORECASE)
_GGUF_HEAD = re.compile(r"(^|/)mtp([_-][^/]*|/[^/]+)\.gguf$", re.IGNORECASE)
_SAFETENSORS_HEAD = re.compile(r"(.*[._-])?mtp([._-].*)?\.safetensors", re.IGNORECASE)
# The words of a name that do not say which model it is: its type, its shard, and what kind of file it is.
_INCIDENTAL = re.compile(
    r"(?<![a-z0-9])(mmproj|model|ggml|gguf|ud|i1|imatrix|mtp|[it]?q[0-9]\w*|b?fp?(16|32)|(mx|nv)fp4\w*"
    r"|[0-9]{5}-of-[0-9]{5})(?![a-z0-9])"
)
# Sixteen bits are all that towers are published with, and the rest are wider or rounded.
_BEST_TYPES = ("bf16", "f16", "q8_0", "f32")
# A head only guesses, and is read for every guess.
_BEST_HEAD_TYPES = ("q8_0", "q6", "q5", "q4", "bf16", "f16")


def projector_name(model: str) -> str:
    """What jaxq calls the mmproj that it writes beside a model's file."""
    return f"mmproj-{model}" if model.lower().endswith(".gguf") else f"mmproj-{model}.gguf"


def projector_for(model: str, names: Collection[str]) -> str | None:
    """Among `names`, which are paths with `/`. It lies beside `model`, or above a folder named for a type.

    A tower of the right size from another model gives nonsense and no error. So where a folder has several
    models, an mmproj must bear its model's name.
    """
    folder, file = posixpath.split(model)
    near = _gguf_files_in(_folders_near(folder), names)
    if (own := posixpath.join(folder, projector_name(file))) in near:
        return own
    projectors = [name for name in near if _PROJECTOR.search(posixpath.basename(name))]
    return _best_for(file, projectors, near, _BEST_TYPES)


def head_for(model: str, names: Collection[str]) -> str | None:
    """As `projector_for`, for a multi-token head. A GGUF one may also lie in a folder called `MTP`."""
    (folder, file), others = posixpath.split(model), sorted(set(names) - {model})
    if not file.lower().endswith(".gguf"):
        beside = (name for name in others if posixpath.dirname(name) == folder)
        return next((name for name in beside if _SAFETENSORS_HEAD.fullmatch(posixpath.basename(name))), None)
    folders = _folders_near(folder)
    folders += [posixpath.join(one, within) for one in folders for within in ("MTP", "mtp")]
    near = _gguf_files_in(folders, others)
    return _best_for(file, list(filter(_GGUF_HEAD.search, near)), near, _BEST_HEAD_TYPES)


def _folders_near(folder: str) -> list[str]:
    return [folder] if _model_of(posixpath.basename(folder)) else [folder, posixpath.dirname(folder)]


def _gguf_files_in(folders: Collection[str], names: Collection[str]) -> list[str]:
    return [name for name in names if posixpath.dirname(name) in folders and name.lower().endswith(".gguf")]


def _best_for(file: str, companions: list[str], near: list[str], best_types: Sequence[str]) -> str | None:
    def rank(name: str) -> tuple[int, str]:
        places = (place for place, kind in enumerate(best_types) if kind in name.lower())
        return next(places, len(best_types)), name

    models = {_model_of(posixpath.basename(name)) for name in near if name not in companions} - {""}
    fitting = [name for name in companions if _model_of(posixpath.basename(name)) == _model_of(file)]
    if not fitting and models <= {_model_of(file)}:
        fitting = [name for name in companions if _model_of(posixpath.basename(name)) in _model_of(file)]
    return min(fitting, key=rank, default=None)


def _model_of(file: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _INCIDENTAL.sub("", file.lower()))
