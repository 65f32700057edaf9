"""What a publisher says of a model: its name, base and licence, under the keys that GGUF has in `general`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.formats.configs import described_by
from jaxq.formats.files import read_text
from jaxq.formats.hub.names import CARD, LICENCE_FILE, name_of

type About = Mapping[str, Any]

HUB = "https://huggingface.co/"
# A model card's keys, each with GGUF's.
LICENCE_KEYS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(\n|$)", re.DOTALL)


def folder_about(folder: Path, config: Fields) -> dict[str, Any]:
    """A folder that jaxq wrote has all this in its config. Any other is itself the base of its copies."""
    repository = repository_of(folder)
    about = {"name": repository.partition("/")[2] if repository else folder.absolute().name}
    if "general" in config:
        return about | described_by(config.child("general")) | read_licence(folder)
    return with_base(about | read_licence(folder), folder)


def with_base(about: About, source: object) -> dict[str, Any]:
    """Names `source` as the base, unless a base is named already."""
    if "base_model.count" in about:
        return dict(about)
    base = {"name": public_name(source)}
    if repository := repository_of(source):
        owner, name = repository.split("/")
        base = {"name": name, "organization": owner, "repo_url": HUB + repository}
    return {**about, "base_model.count": 1, **{f"base_model.0.{key}": value for key, value in base.items()}}


def repository_of(path: object) -> str | None:
    """The hub repository that a path of the cache is from."""
    name = name_of(f"{path}/")
    return None if name == f"{path}/" else name


def public_name(path: object) -> str:
    """The repository, or else the last part of the path, since the folders above are private."""
    return repository_of(path) or Path(str(path)).absolute().name


def read_licence(folder: Path) -> dict[str, str]:
    """From the folder's model card. One that cannot be read does not keep the model from opening."""
    if not (folder / CARD).is_file():
        return {}
    import yaml

    try:
        found = _FRONT_MATTER.match(read_text(folder / CARD))
        values = found and yaml.load(found[1], yaml.BaseLoader)
    except (JaxqError, OSError, yaml.YAMLError, RecursionError):
        return {}
    if not isinstance(values, dict):
        return {}
    licence = {}
    for key, ours in LICENCE_KEYS.items():
        stated = values.get(key)
        texts = [text for text in (stated if isinstance(stated, list) else [stated]) if isinstance(text, str)]
        if any(texts):
            licence[ours] = ",".join(texts)
    return licence


def licence_files(source: object) -> list[Path]:
    """Those that came with the model. A lone file's neighbours may be any other project's."""
    path = Path(str(source))
    folder = path.parent if path.is_file() and repository_of(path) else path
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return [file for file in files if LICENCE_FILE.fullmatch(file.name) and file.is_file()]
