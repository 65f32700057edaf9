"""A tower that the user names, in place of the one that a language model came with."""

import dataclasses
import os
from pathlib import Path

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.formats.checkpoint import Checkpoint
from jaxq.formats.gguf.header import is_gguf
from jaxq.formats.hub.download import locate_file
from jaxq.formats.opening import open_checkpoint
from jaxq.formats.vision.checkpoint import TowerCheckpoint, find_tower, of_another_model
from jaxq.formats.vision.mmproj import open_mmproj


def with_tower(checkpoint: Checkpoint, source: str | os.PathLike[str]) -> Checkpoint:
    """`source` is an mmproj, or a whole model that has a tower, on disk or on the hub."""
    path = locate_file(source)
    tower = open_mmproj(path, checkpoint.config) if is_gguf(path) else _tower_of_model(path, checkpoint)
    return dataclasses.replace(checkpoint, open_tower=lambda: tower)


def _tower_of_model(path: Path, checkpoint: Checkpoint) -> TowerCheckpoint:
    if (open_tower := open_checkpoint(path).open_tower) is None:
        raise JaxqError(f"{path} has no vision tower that jaxq runs: give the model's mmproj file")
    tower, source, width = open_tower(), Fields({}, str(path)), checkpoint.config.hidden_size
    find_tower(tower.family.name, checkpoint.config, source)
    if tower.config.out_hidden_size != width:
        raise of_another_model(
            source, f"its vectors have {tower.config.out_hidden_size} elements, not {width}"
        )
    return tower
